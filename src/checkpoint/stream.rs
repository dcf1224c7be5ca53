//! Tensors that come one by one while the next are being read.
//!
//! They are read in batches, each an ordinary transfer. A stream has no thread: each call starts the batches that the
//! window has room for by then, and the context's workers read them while the caller works.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::time::Duration;

use super::catalog::Checkpoint;
use super::entry::Wanted;
use super::pace::{Allowance, Pace};
use super::reader::PageCache;
use super::select::Selection;
use super::slabs::Span;
use super::staging;
use super::task::{LoadTask, first_failure};
use super::tensors::{Place, Tensor};
use super::window::{Window, room_for};
use crate::api::context::Context;
use crate::api::transfer::Transfer;
use crate::cuda::Stream;
use crate::error::{Error, ErrorKind, Result, error, try_collect, try_vec};
use crate::memory::Tier;

const DEFAULT_WINDOW_BYTES: u64 = 1 << 30;
/// Staging takes at most this share of the window, and so does a batch of several tensors.
const SHARES_PER_WINDOW: u64 = 8;
/// A tensor comes only when all of its batch has, so a larger window has more batches and not larger ones.
const MOST_BATCH_BYTES: u64 = 128 << 20;
const MOST_BATCH_TENSORS: usize = 4096;
/// A transfer takes some KiB that the window does not count, and an order that jumps between files has one a tensor.
const MOST_BATCHES_AHEAD: usize = 1024;

/// How a stream runs.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TensorStreamOptions {
    /// Where the tensors go. The default is the context's GPU if it has one, or else system memory.
    pub tier: Option<Tier>,
    /// The most memory for staging and for tensors that the caller has not kept, or 0 for 1 GiB.
    pub window_bytes: u64,
    /// Give the tensors in the order that they were enqueued, and not in that of their bytes.
    pub keep_order: bool,
    /// As in [`super::UploadOptions`].
    pub release_page_cache: bool,
    /// As in [`super::UploadOptions`].
    pub bypass_page_cache: bool,
}

/// The entries of an upload, in the order of the files and of the bytes in them. Dropping it stops the reads.
///
/// A tensor's memory is used again once the tensor and all its clones are dropped. As an iterator it waits for no GPU
/// work before that, so if you leave any queued, call [`Self::next_after`] instead. It ends after its first error.
pub struct TensorStream {
    context: Context,
    state: State,
    given: usize,
    total: usize,
}

enum State {
    Reading(Box<Reading>),
    Ended,
    Failed(Error),
}

/// An entry that is not being read yet.
struct Waiting {
    selection: Selection,
    wanted: Wanted,
    /// Whether no later entry reads its file.
    ends_file: bool,
}

fn in_order(selections: Vec<Selection>, wanted: Vec<Wanted>, keep_order: bool) -> Result<VecDeque<Waiting>> {
    let entry = |(selection, wanted)| Waiting { selection, wanted, ends_file: false };
    let mut entries = try_collect(selections.into_iter().zip(wanted).map(entry), "entries")?;
    if !keep_order {
        entries.sort_unstable_by_key(|entry| (entry.wanted.stored, entry.selection.offset));
    }
    let mut files_read_later = BTreeSet::new();
    for entry in entries.iter_mut().rev().filter(|entry| entry.selection.bytes > 0) {
        entry.ends_file = files_read_later.insert(entry.selection.shard);
    }
    Ok(entries.into())
}

/// Consecutive tensors from one file, which are read together.
struct Batch {
    /// Nothing once it has arrived, or if its tensors are all empty.
    transfer: Option<Transfer>,
    tensors: VecDeque<(Waiting, Span)>,
}

struct Reading {
    context: Context,
    checkpoint: Checkpoint,
    pace: Pace,
    page_cache: PageCache,
    batch_bytes: u64,
    window: Window,
    waiting: VecDeque<Waiting>,
    /// How many of those are the next batch, or 0 before that is worked out.
    next_batch_length: usize,
    /// The room that its first tensors have been given so far.
    next_batch_spans: Vec<Span>,
    batches: VecDeque<Batch>,
}

impl TensorStream {
    pub(super) fn start(
        context: &Context,
        checkpoint: &Checkpoint,
        selections: Vec<Selection>,
        wanted: Vec<Wanted>,
        tier: Tier,
        options: &TensorStreamOptions,
    ) -> Result<Self> {
        let window_bytes = if options.window_bytes == 0 { DEFAULT_WINDOW_BYTES } else { options.window_bytes };
        let share = window_bytes / SHARES_PER_WINDOW;
        let allowance = Allowance { staging_bytes: share, ahead_bytes: window_bytes };
        let pace = Pace::new(context.engine(), &selections, tier == Tier::Device, &allowance);

        let waiting = in_order(selections, wanted, options.keep_order)?;
        let total = waiting.len();
        let mut reading = Box::new(Reading {
            context: context.clone(),
            checkpoint: checkpoint.clone(),
            pace,
            page_cache: PageCache::of(options.release_page_cache, options.bypass_page_cache),
            batch_bytes: share.min(MOST_BATCH_BYTES),
            window: Window::new(context, tier, window_bytes.saturating_sub(pace.staging_bytes())),
            waiting,
            next_batch_length: 0,
            next_batch_spans: Vec::new(),
            batches: VecDeque::new(),
        });
        staging::stock_during(context.engine(), pace, || reading.find_room_for_next_batch())?;
        reading.read_ahead()?;
        Ok(Self { context: context.clone(), state: State::Reading(reading), given: 0, total })
    }

    /// Waits for the next tensor, and gives `None` after the last.
    ///
    /// The memory of tensors that were dropped before this call is written again only after the work now queued on
    /// `streams`. After a `Timeout` the stream goes on. After a failure it reads no more, and repeats the error.
    pub fn next_after(&mut self, streams: &[Stream], timeout: Option<Duration>) -> Result<Option<Tensor>> {
        self.context.engine().check_process()?;
        if !streams.is_empty() {
            self.context.engine().gpu()?;
        }
        let reading = match &mut self.state {
            State::Reading(reading) => reading,
            State::Ended => return Ok(None),
            State::Failed(error) => return Err(error.clone()),
        };
        match reading.next(streams, timeout) {
            Ok(Some(tensor)) => {
                self.given += 1;
                Ok(Some(tensor))
            }
            Ok(None) => {
                self.state = State::Ended;
                Ok(None)
            }
            Err(cause) if cause.kind() == ErrorKind::Timeout => {
                Err(error!(Timeout, "the next tensor has not arrived yet; the stream goes on"))
            }
            Err(cause) => {
                let error =
                    cause.followed_by(format_args!(" (the stream gave {} of {} tensors)", self.given, self.total));
                self.state = State::Failed(error.clone());
                Err(error)
            }
        }
    }
}

impl Iterator for TensorStream {
    type Item = Result<Tensor>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.state {
            State::Reading(_) => self.next_after(&[], None).transpose(),
            State::Ended | State::Failed(_) => None,
        }
    }
}

impl Drop for TensorStream {
    fn drop(&mut self) {
        if self.context.engine().check_process().is_err() {
            // The parent's threads were reading, and may have held any of its locks.
            std::mem::forget(std::mem::replace(&mut self.state, State::Ended));
        }
    }
}

impl fmt::Debug for TensorStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorStream").field("given", &self.given).field("total", &self.total).finish_non_exhaustive()
    }
}

impl Reading {
    fn next(&mut self, streams: &[Stream], timeout: Option<Duration>) -> Result<Option<Tensor>> {
        self.window.reclaim(streams)?;
        self.read_ahead()?;
        let Some(batch) = self.batches.front_mut() else { return Ok(None) };
        if let Some(transfer) = &batch.transfer {
            transfer.wait(timeout).map_err(|cause| match cause.kind() {
                ErrorKind::Timeout => cause,
                _ => first_failure(transfer).unwrap_or(cause),
            })?;
            batch.transfer = None;
        }
        let (Waiting { selection, wanted, .. }, span) = batch.tensors.pop_front().expect("a batch is never empty");
        if batch.tensors.is_empty() {
            self.batches.pop_front();
        }
        let place = Place { buffer: self.window.give(span), offset: 0 };
        Ok(Some(Tensor::new(wanted.name, &selection, None, place)))
    }

    /// Starts the batches that there is room for, and at least one.
    fn read_ahead(&mut self) -> Result<()> {
        loop {
            match self.start_next_batch() {
                Ok(true) => {}
                Err(cause) if self.batches.is_empty() => return Err(cause),
                // What failed is tried again, and is the caller's error only once those before it have been given.
                Ok(false) | Err(_) => return Ok(()),
            }
        }
    }

    fn count_next_batch(&self) -> usize {
        let (shard, mut bytes) = (self.waiting[0].selection.shard, 0);
        let belongs = |entry: &&Waiting| {
            bytes += room_for(entry.selection.bytes);
            entry.selection.shard == shard && bytes <= self.batch_bytes
        };
        self.waiting.iter().take(MOST_BATCH_TENSORS).take_while(belongs).count().max(1)
    }

    /// Says whether there is a next batch, and room for all of it.
    fn find_room_for_next_batch(&mut self) -> Result<bool> {
        if self.waiting.is_empty() {
            return Ok(false);
        }
        if self.next_batch_length == 0 {
            self.next_batch_length = self.count_next_batch();
        }
        for position in self.next_batch_spans.len()..self.next_batch_length {
            let bytes = room_for(self.waiting[position].selection.bytes);
            let later = self.waiting.range(position + 1..).take(MOST_BATCH_TENSORS);
            let later = later.map(|entry| room_for(entry.selection.bytes));
            let span = if self.batches.is_empty() {
                self.window.take_now(bytes, later)?
            } else if let Some(span) = self.window.take_ahead(bytes, later)? {
                span
            } else {
                return Ok(false);
            };
            self.next_batch_spans.push(span);
        }
        Ok(true)
    }

    /// Says whether it could.
    fn start_next_batch(&mut self) -> Result<bool> {
        if self.batches.len() == MOST_BATCHES_AHEAD || !self.find_room_for_next_batch()? {
            return Ok(false);
        }
        let transfer = self.submit_next_batch()?;
        let entries = self.waiting.drain(..std::mem::take(&mut self.next_batch_length));
        self.batches.push_back(Batch { transfer, tensors: entries.zip(self.next_batch_spans.drain(..)).collect() });
        Ok(true)
    }

    fn submit_next_batch(&self) -> Result<Option<Transfer>> {
        let count = self.next_batch_length;
        let (mut selections, mut targets) = (try_vec(count, "entries")?, try_vec(count, "entries")?);
        for (Waiting { selection, wanted, .. }, &span) in self.waiting.iter().zip(&self.next_batch_spans) {
            selections.push(selection.clone());
            targets.push((wanted.stored, self.window.place(span)));
        }
        if selections.iter().all(|selection| selection.bytes == 0) {
            return Ok(None);
        }
        let task =
            LoadTask::new(self.context.engine(), &self.checkpoint, selections, targets, self.pace, self.page_cache)?;
        let ends_file = self.waiting.range(..count).any(|entry| entry.ends_file);
        task.last_of_files(ends_file).submit(&self.context, self.window.gate()).map(Some)
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        let transfers = || self.batches.iter().filter_map(|batch| batch.transfer.as_ref());
        // From the last, or the workers would move on to a later batch before it is cancelled.
        transfers().rev().for_each(|transfer| _ = transfer.cancel());
        transfers().for_each(|transfer| _ = transfer.wait(None));
    }
}
