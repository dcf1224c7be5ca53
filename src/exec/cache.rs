//! A layout bound to its buffers.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::{Context, Engine, Store};
use crate::cuda::Entered;
use crate::error::{Result, error, require, try_collect, try_push, try_vec};
use crate::layout::{Layout, Placement};
use crate::memory::{AllocateOptions, BorrowOptions, Buffer, Detector, Extent, Releaser, Scratch, Tier};
use crate::sync::{Mutex, Process};

/// Keeps the widest accesses aligned in every buffer of a cache that we allocate.
const BUFFER_ALIGNMENT: u64 = 256;

/// A layout bound to memory, checked once so that no index in range can leave it. Clones share it.
///
/// A cache in host memory serves every context, and one in device memory every context of its GPU.
#[derive(Clone)]
pub struct Cache(Arc<Bound>);

struct Bound {
    layout: Layout,
    tier: Tier,
    device: Option<u32>,
    read_only: bool,
    placement: Placement,
    /// Each buffer as kernels address it, where they can address all.
    device_bases: Option<Vec<u64>>,
    /// `device_bases` in the memory of each GPU that has used the cache.
    tables: Mutex<Vec<(u32, Scratch)>>,
    seams: Vec<u64>,
    store: Option<Arc<dyn Store>>,
    buffers: Vec<Buffer>,
    bound_in: Process,
    _release: Releaser,
}

impl Bound {
    /// `extents` yields each buffer in turn, starting where the layout does.
    fn new(layout: &Layout, extents: impl ExactSizeIterator<Item = Result<Extent>>) -> Result<Self> {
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

    fn bare(layout: &Layout, tier: Tier, bases: Vec<u64>) -> Result<Self> {
        Ok(Self {
            layout: layout.clone(),
            tier,
            device: None,
            read_only: false,
            placement: Placement::new(layout, bases)?,
            device_bases: None,
            tables: Mutex::default(),
            seams: Vec::new(),
            store: None,
            buffers: Vec::new(),
            bound_in: Process::current(),
            _release: Releaser::new(None),
        })
    }
}

/// The part of `buffer` from `offset` on, with only the seams that one buffer of `layout` reaches.
fn tail(buffer: &Buffer, offset: u64, layout: &Layout) -> Result<Extent> {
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

impl Cache {
    /// Binds `layout` to one buffer for each of its own, each with the offset where the layout starts in it.
    pub fn bind(layout: &Layout, buffers: &[(Buffer, u64)]) -> Result<Self> {
        let bound = Bound::new(layout, buffers.iter().map(|(buffer, offset)| tail(buffer, *offset, layout)))?;
        let buffers = try_collect(buffers.iter().map(|(buffer, _)| buffer.clone()), "buffers")?;
        Ok(Self(Arc::new(Bound { read_only: buffers.iter().any(Buffer::is_read_only), buffers, ..bound })))
    }

    /// Allocates every buffer of `layout`, in one allocation.
    pub fn allocate(context: &Context, layout: &Layout, tier: Tier, options: &AllocateOptions) -> Result<Self> {
        let count = layout.buffer_count();
        let pitch = layout.buffer_bytes().checked_next_multiple_of(options.alignment.max(BUFFER_ALIGNMENT));
        let bytes = pitch.and_then(|pitch| pitch.checked_mul(count - 1)?.checked_add(layout.buffer_bytes()));
        let (pitch, bytes) = pitch.zip(bytes).ok_or_else(|| error!(InvalidArgument, "the cache's size overflows"))?;
        let buffer = context.allocate_for(Some((layout, pitch)), bytes, tier, options)?;
        let bound = Bound::new(layout, (0..count as usize).map(|index| tail(&buffer, index as u64 * pitch, layout)))?;
        Ok(Self(Arc::new(Bound { buffers: vec![buffer], ..bound })))
    }

    /// Binds `layout` to the caller's own pointers, each to `bytes` bytes. The release callback runs once for all.
    ///
    /// # Safety
    /// The memory must stay valid, and be writable unless `read_only` is set, until the cache and every transfer that
    /// uses it are gone.
    pub unsafe fn borrow(
        context: &Context,
        layout: &Layout,
        pointers: &[*mut u8],
        bytes: u64,
        options: BorrowOptions,
    ) -> Result<Self> {
        require!(!options.register, "register is set, but it applies to buffers; borrow those, then bind them");
        let gpu = context.engine().enter_if_any()?;
        let mut detector = Detector::new(gpu.as_ref());
        let bound =
            Bound::new(layout, pointers.iter().map(|&pointer| detector.detect(pointer as u64, bytes, options.tier)))?;
        Ok(Self(Arc::new(Bound { read_only: options.read_only, _release: Releaser::new(options.release), ..bound })))
    }

    /// See [`Buffer::check_present`].
    pub(super) fn check_present(&self, name: fmt::Arguments<'_>) -> Result<()> {
        let doubtful = if self.0.bound_in.is_current() { &[][..] } else { &self.0.buffers };
        doubtful.iter().try_for_each(|buffer| buffer.check_present(name))
    }

    /// A cache whose bytes `store` keeps. `layout` gives its dtype and geometry.
    pub(crate) fn stored(layout: &Layout, store: Arc<dyn Store>) -> Result<Self> {
        let mut bound = Bound::bare(layout, store.tier(), Vec::new())?;
        if let Some(identity) = store.identity() {
            bound.placement = bound.placement.known_as(identity);
        }
        Ok(Self(Arc::new(Bound { read_only: store.is_read_only(), store: Some(store), ..bound })))
    }

    /// How its elements are arranged.
    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// Where it lives. Host buffers that are not all pinned count as system memory.
    pub fn tier(&self) -> Tier {
        self.0.tier
    }

    /// The GPU that holds a cache in device memory.
    pub fn device(&self) -> Option<u32> {
        self.0.device
    }

    /// Whether it is refused as a destination.
    pub fn is_read_only(&self) -> bool {
        self.0.read_only
    }

    /// The address of a (block, layer, kv) region's first element.
    pub fn locate(&self, block: u64, layer: u64, kv: u64) -> Result<*mut u8> {
        let region = self.layout().locate(block, layer, kv)?;
        let base = self.placement().bases().get(region.buffer as usize).ok_or_else(|| {
            error!(Unsupported, "a {} cache cannot be addressed directly; copy its blocks into memory", self.tier())
        })?;
        Ok((base + region.offset) as *mut u8)
    }

    pub(crate) fn placement(&self) -> &Placement {
        &self.0.placement
    }

    /// The buffers that it holds: one for an allocated cache, and none for borrowed pointers.
    pub(crate) fn buffers(&self) -> &[Buffer] {
        &self.0.buffers
    }

    pub(crate) fn store(&self) -> Option<&Arc<dyn Store>> {
        self.0.store.as_ref()
    }

    /// The store, if it is a `T`.
    pub(crate) fn store_as<T: Store>(&self) -> Option<Arc<T>> {
        (self.store()?.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    pub(super) fn device_bases(&self) -> Option<&[u64]> {
        self.0.device_bases.as_deref()
    }

    pub(super) fn seams(&self) -> &[u64] {
        &self.0.seams
    }

    /// Where kernels find `bases`, which are this cache's. The first call for a GPU uploads them.
    pub(super) fn table(&self, bases: &[u64], engine: &Engine, gpu: &Entered<'_>) -> Result<u64> {
        let mut tables = self.0.tables.lock();
        if let Some((_, table)) = tables.iter().find(|(ordinal, _)| *ordinal == gpu.device.ordinal) {
            return Ok(table.address());
        }
        let bytes = size_of_val(bases) as u64;
        let table = engine.scratch.take(gpu, Tier::Device, bytes)?;
        let address = table.address();
        // SAFETY: both ranges have `bytes` bytes.
        unsafe { engine.copy_now(gpu, address, bases.as_ptr() as u64, bytes) }?;
        tables.push((gpu.device.ordinal, table));
        Ok(address)
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cache({} {} \"{}\")", self.tier(), self.layout().dtype(), self.layout())
    }
}
