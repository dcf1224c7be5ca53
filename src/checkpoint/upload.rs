//! An upload: a batch of entries that are checked as they are enqueued, and loaded together.

use std::collections::HashMap;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::catalog::Checkpoint;
use super::entry::{self, Entry, Wanted};
use super::limits::MAX_TENSORS;
use super::overlap::find_overlap;
use super::pace::{Allowance, Pace};
use super::reader::PageCache;
use super::select::{Cast, Selection};
use super::staging;
use super::stream::{TensorStream, TensorStreamOptions};
use super::task::{LoadTask, Tally, first_failure};
use super::tensors::{self, Tensor, Tensors};
use super::text::Text;
use crate::api::context::Context;
use crate::api::transfer::Transfer;
use crate::cuda::Stream;
use crate::error::{Error, ErrorKind, Result, error, require, try_vec};
use crate::memory::Tier;
use crate::sync::Mutex;

/// Often enough for a progress bar, and for Ctrl-C to feel immediate.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

/// How an upload runs.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct UploadOptions {
    /// Where entries with no destination go. The default is the context's GPU if it has one, or else system memory.
    pub tier: Option<Tier>,
    /// Write nothing until the work now queued on this stream is done.
    pub after: Option<Stream>,
    /// Drop the files from the page cache as they are read, and bypass it for what it lacks.
    pub release_page_cache: bool,
    /// Read what the page cache lacks with direct I/O, which leaves the cache as it was. By default reads fill it, so
    /// that the ranks which load one checkpoint read the disk once between them.
    pub bypass_page_cache: bool,
}

/// A batch of tensors to load from one checkpoint. Nothing is read or written before [`Upload::finish`] or
/// [`Upload::stream`].
pub struct Upload {
    context: Context,
    checkpoint: Checkpoint,
    /// Gone once `finish` or `stream` has begun.
    entries: Mutex<Option<Entries>>,
    cancelled: AtomicBool,
}

/// Each list has one item an entry.
#[derive(Default)]
struct Entries {
    selections: Vec<Selection>,
    wanted: Vec<Wanted>,
    positions: HashMap<Text, usize>,
}

impl Upload {
    /// An empty batch, which will use the context's threads and staging.
    pub fn new(context: &Context, checkpoint: &Checkpoint) -> Self {
        let entries = Mutex::new(Some(Entries::default()));
        Self { context: context.clone(), checkpoint: checkpoint.clone(), entries, cancelled: AtomicBool::new(false) }
    }

    /// Checks an entry and adds it. A refused entry leaves the batch as it was.
    pub fn enqueue(&self, entry: &Entry<'_>) -> Result<()> {
        self.add(vec![entry::check(
            self.context.engine(),
            &self.checkpoint,
            self.checkpoint.position(entry.name)?,
            entry,
        )?])
    }

    /// Adds every tensor of the checkpoint, whole and under its own name, or none if one is refused.
    pub fn enqueue_all(&self, cast: Cast) -> Result<()> {
        let mut checked = try_vec(self.checkpoint.tensors().len(), "entries")?;
        for (stored, tensor) in self.checkpoint.tensors().iter().enumerate() {
            let entry = Entry::new(tensor.name()).cast(cast);
            checked.push(entry::check(self.context.engine(), &self.checkpoint, stored, &entry)?);
        }
        self.add(checked)
    }

    /// Loads the batch, once, and returns when every byte has arrived or nothing more will be written.
    ///
    /// `progress` runs on this thread with the bytes done and the bytes in all: at the start, about every 50 ms, and
    /// after the last byte. `Break` cancels. After a failure, the caller's destinations hold undefined bytes.
    pub fn finish(
        &self,
        options: &UploadOptions,
        mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<Tensors> {
        self.context.engine().check_process()?;
        let Entries { selections, wanted, positions } = self.entries.lock().take().ok_or_else(finished)?;
        check_overlaps(&wanted)?;
        let total = selections.iter().try_fold(0u64, |sum, selection| sum.checked_add(selection.bytes));
        let total = total.ok_or_else(|| error!(InvalidArgument, "the size of the upload overflows 64 bits"))?;
        let mut go_on = |done| progress(done, total).is_continue() && !self.cancelled.load(Relaxed);
        if !go_on(0) {
            return Err(error!(Cancelled, "the upload was cancelled before it began"));
        }

        let mut loaded = try_vec(wanted.len(), "tensors")?;
        let mut targets = try_vec(wanted.len(), "entries")?;
        let (engine, tier) = (self.context.engine(), options.tier.unwrap_or(tensors::default_tier(&self.context)));
        let tier_of = |wanted: &Wanted| wanted.destination.as_ref().map_or(tier, |(place, _)| place.buffer.tier());
        let to_gpu = wanted.iter().any(|wanted| tier_of(wanted) == Tier::Device);
        let pace = Pace::new(engine, &selections, to_gpu, &Allowance::UNLIMITED);
        let sizes = wanted.iter().zip(&selections).filter(|(wanted, _)| wanted.destination.is_none());
        let allocate = || tensors::allocate(&self.context, tier, sizes.map(|entry| entry.1.bytes));
        let mut allocated = staging::stock_during(engine, pace, allocate)?.into_iter();
        for (Wanted { stored, name, strides, destination }, selection) in wanted.into_iter().zip(&selections) {
            let place = destination.map(|given| given.0).or_else(|| allocated.next()).expect("each entry has a place");
            loaded.push(Tensor::new(name, selection, strides, place.clone()));
            targets.push((stored, place));
        }

        if total > 0 {
            let page_cache = PageCache::of(options.release_page_cache, options.bypass_page_cache);
            let task = LoadTask::new(engine, &self.checkpoint, selections, targets, pace, page_cache)?;
            let tally = task.tally();
            watch(&task.submit(&self.context, options.after)?, &tally, &mut go_on)?;
            go_on(total);
        }
        Ok(Tensors { loaded, positions })
    }

    /// Starts to read the batch, in place of [`Self::finish`], and gives its tensors one by one. No entry may have a
    /// destination. Refused arguments leave the batch as it was, and any other failure uses it up.
    pub fn stream(&self, options: &TensorStreamOptions) -> Result<TensorStream> {
        self.context.engine().check_process()?;
        let tier = options.tier.unwrap_or(tensors::default_tier(&self.context));
        tensors::check_tier(&self.context, tier)?;
        let Entries { selections, wanted, .. } = {
            let mut entries = self.entries.lock();
            let mut wanted = entries.iter().flat_map(|entries| &entries.wanted);
            if let Some(Wanted { name, .. }) = wanted.find(|wanted| wanted.destination.is_some()) {
                let remedy = "leave it out, or finish the upload instead";
                return Err(error!(InvalidArgument, "{name:?} has a destination, but a stream allocates; {remedy}"));
            }
            entries.take().ok_or_else(finished)?
        };
        if self.cancelled.load(Relaxed) {
            return Err(error!(Cancelled, "the upload was cancelled before it began"));
        }
        TensorStream::start(&self.context, &self.checkpoint, selections, wanted, tier, options)
    }

    /// From any thread: makes `finish`, now or later, stop soon with a `Cancelled` error. A stream that has started
    /// goes on until it is dropped.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    fn add(&self, checked: Vec<(Selection, Wanted)>) -> Result<()> {
        self.context.engine().check_process()?;
        let mut entries = self.entries.lock();
        let Entries { selections, wanted, positions } = entries.as_mut().ok_or_else(finished)?;
        if let Some((_, Wanted { name, .. })) = checked.iter().find(|(_, entry)| positions.contains_key(&entry.name)) {
            return Err(error!(InvalidArgument, "the result name {name:?} is repeated; give this entry another"));
        }
        let (more, count) = (checked.len(), wanted.len() + checked.len());
        require!(count <= MAX_TENSORS, "the upload would have {count} entries, but the limit is {MAX_TENSORS}");
        let reserved = selections.try_reserve(more).and(wanted.try_reserve(more)).and(positions.try_reserve(more));
        reserved.map_err(|_| error!(OutOfMemory, "out of memory for {count} entries"))?;
        for (selection, entry) in checked {
            positions.insert(entry.name.clone(), wanted.len());
            selections.push(selection);
            wanted.push(entry);
        }
        Ok(())
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").field("context", &self.context).finish_non_exhaustive()
    }
}

fn finished() -> Error {
    error!(InvalidArgument, "the upload has been finished or streamed already; make a new one")
}

/// Compares addresses, since two buffers may borrow the same memory. Host and device share one address space.
fn check_overlaps(wanted: &[Wanted]) -> Result<()> {
    let mut given = try_vec(wanted.len(), "destinations")?;
    for Wanted { name, destination, .. } in wanted {
        given.extend(destination.as_ref().map(|(place, footprint)| (place.address(), footprint, name)));
    }
    find_overlap(&mut given).map_or(Ok(()), |(first, second)| {
        Err(error!(InvalidArgument, "the destinations of {first:?} and {second:?} overlap; give each its own bytes"))
    })
}

/// Waits for the end, asking `go_on` at intervals.
fn watch(transfer: &Transfer, tally: &Tally, go_on: &mut impl FnMut(u64) -> bool) -> Result<()> {
    loop {
        match transfer.wait(Some(PROGRESS_INTERVAL)) {
            Err(cause) if cause.kind() == ErrorKind::Timeout && !go_on(tally.load(Relaxed)) => {
                transfer.cancel()?;
                return transfer.wait(None).map_err(|cause| explain(transfer).unwrap_or(cause));
            }
            Err(cause) if cause.kind() == ErrorKind::Timeout => {}
            ended => return ended.map_err(|cause| explain(transfer).unwrap_or(cause)),
        }
    }
}

/// A transfer's failure in terms of tensors.
fn explain(transfer: &Transfer) -> Option<Error> {
    let statuses = transfer.statuses(0).ok()?;
    let outcome = format!("{} of {} tensors did not arrive", statuses.iter().flatten().count(), statuses.len());
    Some(match first_failure(transfer) {
        Some(cause) => cause.followed_by(format_args!(" ({outcome})")),
        None => error!(Cancelled, "the upload was cancelled ({outcome})"),
    })
}
