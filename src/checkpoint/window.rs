//! Decides whether a stream has room for one more tensor, and allocates and frees its slabs.
//!
//! A window counts the tensors that are read ahead, the free bytes of the slabs, and the tensor that was given last,
//! which a loop still holds when it asks for the next. Older ones that the caller keeps have left it.

use super::slabs::{SMALL_SLAB_BYTES, Slabs, Span, largest_slab_for};
use super::tensors::{ALIGNMENT, Place, allocate_slab};
use crate::api::context::Context;
use crate::cuda::{OwnedStream, Stream, Urgency};
use crate::error::{Result, error};
use crate::memory::{Buffer, Tier};

/// Slabs are at most this share of the window, so that one which is half used wastes little of it.
const SLABS_PER_WINDOW: u64 = 4;
/// However full the window is, small tensors may share a slab of this share of it, up to [`SMALL_SLAB_BYTES`].
const SMALL_SLABS_PER_WINDOW: u64 = 16;

/// The bytes that a tensor takes in a slab.
pub(super) fn room_for(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(ALIGNMENT)
}

pub(super) struct Window {
    context: Context,
    tier: Tier,
    /// What staging leaves of the caller's window.
    bytes: u64,
    slabs: Slabs,
    ahead_bytes: u64,
    last_given: Option<Span>,
    /// Waits for the GPU work that may still use the free bytes.
    gate: Option<OwnedStream>,
}

impl Window {
    pub fn new(context: &Context, tier: Tier, bytes: u64) -> Self {
        let (context, slabs) = (context.clone(), Slabs::default());
        Self { context, tier, bytes, slabs, ahead_bytes: 0, last_given: None, gate: None }
    }

    /// What a write into the spans must follow.
    pub fn gate(&self) -> Option<Stream> {
        self.gate.as_ref().map(OwnedStream::get)
    }

    fn used_bytes(&self) -> u64 {
        self.ahead_bytes + self.slabs.free_bytes() + self.last_given.map_or(0, |span| span.bytes)
    }

    /// With less room than this, each small tensor would get an allocation, and a page, of its own.
    fn least_room(&self) -> u64 {
        SMALL_SLAB_BYTES.min(self.bytes / SMALL_SLABS_PER_WINDOW)
    }

    /// Takes back the tensors that have been dropped, whose last uses are queued on `streams` by now.
    pub fn reclaim(&mut self, streams: &[Stream]) -> Result<()> {
        // Before the streams are followed, since a tensor that is dropped later may have later work queued on it.
        let returned = self.slabs.take_returned();
        if !returned.is_empty() && !streams.is_empty() {
            self.follow(streams)?;
        }
        for span in returned {
            self.last_given.take_if(|last| *last == span);
            self.slabs.free(span);
        }
        while self.used_bytes() > self.bytes && self.slabs.drop_an_empty_slab() {}
        Ok(())
    }

    /// Makes the gate wait for the work now queued on `streams`.
    fn follow(&mut self, streams: &[Stream]) -> Result<()> {
        let gpu = self.context.engine().enter()?;
        let gate = match &self.gate {
            Some(gate) => gate.get(),
            None => self.gate.insert(gpu.create_stream(Urgency::Bulk)?).get(),
        };
        for &stream in streams {
            if gpu.capture_of(stream)?.is_some() {
                return Err(error!(Unsupported, "the stream is capturing a graph; load before the capture"));
            }
            gpu.order_after(gate, stream)?;
        }
        Ok(())
    }

    /// Room for a tensor that the caller does not need yet, if the window has it. `later` are the sizes that follow.
    pub fn take_ahead(&mut self, bytes: u64, later: impl Iterator<Item = u64>) -> Result<Option<Span>> {
        if self.ahead_bytes + bytes > self.bytes {
            return Ok(None);
        }
        if let Some(span) = self.take_free(bytes) {
            return Ok(Some(span));
        }
        let excess = (self.used_bytes() + bytes.max(self.least_room())).saturating_sub(self.bytes);
        // A free waits for the GPU, so while the reads have work enough, it is better to wait for a hole.
        let is_running_short = self.ahead_bytes < self.bytes / 2;
        if excess > 0 && !(is_running_short && excess <= self.slabs.empty_bytes()) {
            return Ok(None);
        }
        self.take_new(bytes, later).map(Some)
    }

    /// Room for a tensor that the caller waits for, past the window if need be.
    pub fn take_now(&mut self, bytes: u64, later: impl Iterator<Item = u64>) -> Result<Span> {
        if let Some(span) = self.take_free(bytes) {
            return Ok(span);
        }
        self.take_new(bytes, later).or_else(|_| {
            // The memory is nearly full, and may still have room for this one alone.
            while self.slabs.drop_an_empty_slab() {}
            self.take_new(bytes, std::iter::empty())
        })
    }

    /// Room in a slab that exists.
    fn take_free(&mut self, bytes: u64) -> Option<Span> {
        self.slabs.take(bytes).inspect(|span| self.ahead_bytes += span.bytes)
    }

    /// Room in a new slab, for which empty ones make way.
    fn take_new(&mut self, bytes: u64, later: impl Iterator<Item = u64>) -> Result<Span> {
        let needed = bytes.max(self.least_room());
        while self.used_bytes() + needed > self.bytes && self.slabs.drop_an_empty_slab() {}
        let room = self.bytes.saturating_sub(self.used_bytes()).clamp(self.least_room(), self.bytes / SLABS_PER_WINDOW);
        self.slabs.add(allocate_slab(&self.context, self.tier, slab_bytes(bytes, room, later))?);
        Ok(self.take_free(bytes).expect("the new slab suits it"))
    }

    /// Where a tensor that has been given room is to be written.
    pub fn place(&self, span: Span) -> Place {
        self.slabs.place(span)
    }

    /// The memory of a tensor that goes to the caller.
    pub fn give(&mut self, span: Span) -> Buffer {
        self.ahead_bytes -= span.bytes;
        self.last_given = Some(span);
        self.slabs.lend(span)
    }
}

/// The size of a slab for `first` and those of the `later` tensors that can share it, within `room`. It ends with a
/// tensor, so that it wastes nothing if the caller keeps them all.
fn slab_bytes(first: u64, room: u64, later: impl Iterator<Item = u64>) -> u64 {
    let most = largest_slab_for(first).min(room);
    if most <= first {
        return first;
    }
    let mut sum = first;
    for bytes in later.filter(|&bytes| bytes <= most && most <= largest_slab_for(bytes)) {
        if sum + bytes > most {
            break;
        }
        sum += bytes;
    }
    sum
}
