//! A layout bound to its buffers: what a cache is, to the code that moves its bytes.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::buffer::{Buffer, Releaser, Tier};
use super::detect::Extent;
use super::overflow::OverflowHeap;
use super::scratch::Scratch;
use crate::codec::Codec;
use crate::codec::format::Keeping;
use crate::error::{Result, require, try_collect, try_push, try_vec};
use crate::layout::{Layout, Placement};
use crate::sync::{Mutex, Process};

pub(crate) struct Bound {
    pub layout: Layout,
    pub tier: Tier,
    pub device: Option<u32>,
    pub read_only: bool,
    pub codec: Codec,
    /// How its one buffer holds packets, if it does. A codec keeps some dtypes and shapes raw.
    pub packets: Option<Keeping>,
    /// Where this process writes it, and they share granules.
    pub overflow_heap: Option<OverflowHeap>,
    /// Where its packets lie instead, if each block has memory of its own.
    pub apart: Option<Apart>,
    /// Held to change part of a packet, since two threads may each have a part of one.
    pub partial_writes: Mutex<()>,
    pub placement: Placement,
    /// Each buffer as kernels address it, where they can address all.
    pub device_bases: Option<Vec<u64>>,
    /// `device_bases` in the memory of each GPU that has used the cache.
    tables: Mutex<Vec<(u32, Scratch)>>,
    pub seams: Vec<u64>,
    /// What keeps the bytes, where they are not in this process's memory.
    pub backend: Option<Arc<dyn Any + Send + Sync>>,
    /// One for an allocated cache, and none for borrowed pointers.
    pub buffers: Vec<Buffer>,
    bound_in: Process,
    pub release: Releaser,
}

/// Packed blocks that each have two areas of their own.
pub(crate) struct Apart {
    pub areas: Arc<[[u64; 2]]>,
    /// The same as kernels address them, where the cache has `device_bases`.
    pub device_areas: Vec<[u64; 2]>,
    /// The primary areas as plain bytes, with a buffer for each block.
    pub primaries: Arc<Bound>,
}

impl Bound {
    /// `extents` yields each buffer in turn, starting where the layout does.
    pub fn new(layout: &Layout, extents: impl ExactSizeIterator<Item = Result<Extent>>) -> Result<Self> {
        let (count, needed) = (extents.len(), layout.buffer_bytes());
        let buffers = layout.buffer_count();
        require!(count as u64 == buffers, "{count} buffers were given, but layout \"{layout}\" has {buffers}");
        let (mut bases, mut device_bases) = (try_vec(count, "buffers")?, try_vec(count, "buffers")?);
        let (mut tier, mut device, mut seams) = (Tier::Pinned, None, Vec::new());
        for (index, extent) in extents.enumerate() {
            let extent = extent.map_err(|error| error.within(format_args!("buffers[{index}]")))?;
            let bytes = extent.bytes;
            require!(bytes >= needed, "buffers[{index}] has {bytes} bytes, but layout \"{layout}\" needs {needed}");
            require!(
                index == 0 || extent.device == device,
                "buffers[{index}] is {} memory and buffers[0] is {tier} memory, but a cache lies in host memory or on \
                 one GPU",
                extent.tier
            );
            (tier, device) = (if tier == Tier::System { tier } else { extent.tier }, extent.device);
            bases.push(extent.address);
            device_bases.extend(extent.device_address);
            extent.seams.into_iter().try_for_each(|seam| try_push(&mut seams, seam, "registrations"))?;
        }
        seams.sort_unstable();
        seams.dedup();
        let device_bases = (device_bases.len() == count).then_some(device_bases);
        Ok(Self { device, device_bases, seams, ..Self::bare(layout, tier, bases)? })
    }

    pub fn bare(layout: &Layout, tier: Tier, bases: Vec<u64>) -> Result<Self> {
        Ok(Self {
            layout: layout.clone(),
            tier,
            device: None,
            read_only: false,
            codec: Codec::None,
            packets: None,
            overflow_heap: None,
            apart: None,
            partial_writes: Mutex::default(),
            placement: Placement::new(layout, bases)?,
            device_bases: None,
            tables: Mutex::default(),
            seams: Vec::new(),
            backend: None,
            buffers: Vec::new(),
            bound_in: Process::current(),
            release: Releaser::new(None),
        })
    }

    /// See [`Buffer::check_present`].
    pub fn check_present(&self, name: fmt::Arguments<'_>) -> Result<()> {
        let doubtful = if self.bound_in.is_current() { &[][..] } else { &self.buffers };
        doubtful.iter().try_for_each(|buffer| buffer.check_present(name))
    }

    /// The backend, if it is a `T`.
    pub fn backend_as<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.backend.clone()?.downcast().ok()
    }

    /// Where the kernels of GPU `ordinal` find `device_bases`. The first call for a GPU has `upload` put them there.
    pub fn table(&self, ordinal: u32, upload: impl FnOnce() -> Result<Scratch>) -> Result<u64> {
        let mut tables = self.tables.lock();
        if let Some((_, table)) = tables.iter().find(|(holder, _)| *holder == ordinal) {
            return Ok(table.address());
        }
        let table = upload()?;
        let address = table.address();
        tables.push((ordinal, table));
        Ok(address)
    }
}

/// The part of `buffer` from `offset` on, with only the seams that one buffer of `layout` reaches.
pub(crate) fn tail(buffer: &Buffer, offset: u64, layout: &Layout) -> Result<Extent> {
    buffer.check_present("buffer")?;
    let whole = buffer.extent();
    require!(offset <= whole.bytes, "its offset is {offset}, but it has {} bytes", whole.bytes);
    let device_address = whole.device_address.map(|address| address + offset);
    let address = whole.address + offset;
    let [first, end] =
        [address, address + layout.buffer_bytes()].map(|at| whole.seams.partition_point(|&seam| seam < at));
    let seams = try_collect(whole.seams[first..end].iter().copied(), "registrations")?;
    Ok(Extent { address, bytes: whole.bytes - offset, device_address, seams, ..*whole })
}
