//! Bytes in one tier, owned or borrowed.

use std::any::Any;
use std::fmt;
use std::mem::{replace, take};
use std::sync::Arc;

use super::host::Mapping;
use super::room::{check_room, check_room_to_pin};
use super::{Deferred, Detector, Extent};
use crate::codec::Codec;
use crate::cuda::{Entered, Registration};
use crate::error::{Error, Result, error, require, try_push};
use crate::limits::MAX_BYTES;
use crate::sync::Mutex;

const MAX_ALIGNMENT: u64 = 1 << 30;
/// What the driver guarantees.
const DEVICE_ALIGNMENT: u64 = 256;

/// Where bytes live. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// Ordinary, pageable host memory.
    System = 1,
    /// Page-locked host memory, which every GPU can address.
    Pinned = 2,
    /// One GPU's memory.
    Device = 3,
    /// A file. Only a cache has this tier.
    File = 4,
    /// Another process's memory, reached through NIXL. Only a cache has this tier.
    Remote = 5,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["system", "pinned", "device", "file", "remote"][*self as usize - 1])
    }
}

impl TryFrom<u32> for Tier {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        let all = [Self::System, Self::Pinned, Self::Device, Self::File, Self::Remote];
        let found = all.into_iter().find(|&tier| tier as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "tier is {value}, which names no tier"))
    }
}

/// How to allocate.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AllocateOptions {
    /// A power of two up to 1 GiB, or 0 for the tier's own: a page on the host, 256 bytes on the GPU.
    pub alignment: u64,
    /// The NUMA node that host memory comes from. Where the system forbids the choice, the context logs a warning.
    pub numa_node: Option<u32>,
    /// How a cache in host memory keeps its values. A buffer takes none.
    pub codec: Codec,
    /// The most memory that a pool with a codec takes, or 0 for room for any data. Under a smaller budget, a block that
    /// finds no room fails alone with `NoRoom`, and keeps what it held.
    pub budget_bytes: u64,
}

/// Runs once, after the last use of borrowed memory, on any thread. It does not run if the borrow is refused.
pub type Release = Box<dyn FnOnce() + Send>;

/// How to borrow the caller's memory.
#[derive(Default)]
#[non_exhaustive]
pub struct BorrowOptions {
    /// What the memory is claimed to be, or `None` to take it for what it is.
    pub tier: Option<Tier>,
    /// Refuse to write it.
    pub read_only: bool,
    /// Pin ordinary host memory for as long as it is borrowed.
    pub register: bool,
    /// With `register`, pin this many bytes a call, for drivers that refuse a huge range; 0 pins all at once.
    pub register_piece_bytes: u64,
    /// What to do once the memory is no longer used.
    pub release: Option<Release>,
}

/// Bytes in system, pinned or device memory. Clones share them.
#[derive(Clone)]
pub struct Buffer(Arc<Held>);

/// Fields drop in this order, so that memory is unpinned before it is given back.
struct Held {
    extent: Extent,
    read_only: bool,
    registrations: Vec<Registration>,
    owner: Box<dyn Any + Send + Sync>,
    release: Releaser,
}

impl Drop for Held {
    fn drop(&mut self) {
        Deferred::offer(|| {
            (take(&mut self.registrations), replace(&mut self.owner, Box::new(())), self.release.take())
        });
    }
}

/// The owner of some bytes of another buffer.
struct Part {
    _lease: Box<dyn Send + Sync>,
    whole: Buffer,
}

/// Runs a release callback when it is dropped.
pub(crate) struct Releaser(Mutex<Option<Release>>);

impl Releaser {
    pub fn new(release: Option<Release>) -> Self {
        Self(Mutex::new(release))
    }

    fn take(&mut self) -> Self {
        Self::new(self.0.get_mut().take())
    }
}

impl Drop for Releaser {
    fn drop(&mut self) {
        if self.0.get_mut().is_some() {
            Deferred::offer(|| self.take());
        }
        if let Some(release) = self.0.get_mut().take() {
            _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(release));
        }
    }
}

impl Buffer {
    /// Host memory comes zeroed. Pinned memory is one registration, whose pages `threads` may touch.
    pub(crate) fn allocate(
        gpu: Option<&Entered<'_>>,
        tier: Tier,
        bytes: u64,
        options: &AllocateOptions,
        threads: usize,
    ) -> Result<Self> {
        Self::allocate_in_pieces(gpu, tier, bytes, options, threads, 0)
    }

    /// The same, but pinned memory is registered `piece_bytes` at a time, unless that is 0.
    pub(crate) fn allocate_in_pieces(
        gpu: Option<&Entered<'_>>,
        tier: Tier,
        bytes: u64,
        options: &AllocateOptions,
        threads: usize,
        piece_bytes: u64,
    ) -> Result<Self> {
        let AllocateOptions { alignment, numa_node, .. } = *options;
        require!((1..=MAX_BYTES).contains(&bytes), "size is {bytes}, but a buffer has 1 to {MAX_BYTES} bytes");
        require!(
            alignment == 0 || alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT,
            "alignment is {alignment}, but it must be a power of two up to {MAX_ALIGNMENT}"
        );
        match tier {
            Tier::System => {
                let mapping = Mapping::new(bytes, alignment, numa_node)?;
                Ok(Self::new(Extent::system(mapping.address(), bytes), Vec::new(), mapping, BorrowOptions::default()))
            }
            Tier::Pinned => {
                let gpu = needed(gpu, tier)?;
                let mut mapping = Mapping::new(bytes, alignment, numa_node)?;
                check_room(bytes, tier, mapping.node())?;
                mapping.withhold_from_forks()?;
                mapping.touch(threads);
                // SAFETY: the buffer keeps the mapping until after the registration.
                let (extent, registrations) = unsafe { register(gpu, mapping.address(), bytes, piece_bytes, false) }?;
                Ok(Self::new(extent, registrations, mapping, BorrowOptions::default()))
            }
            Tier::Device => {
                let gpu = needed(gpu, tier)?;
                require!(numa_node.is_none(), "numa_node is set, but it applies only to host memory");
                let memory = gpu.allocate(bytes + alignment.saturating_sub(DEVICE_ALIGNMENT))?;
                let address = memory.address().next_multiple_of(alignment.max(1));
                Ok(Self::new(
                    Extent::device(gpu.device.ordinal, address, bytes),
                    Vec::new(),
                    memory,
                    BorrowOptions::default(),
                ))
            }
            Tier::File | Tier::Remote => Err(error!(InvalidArgument, "tier is {tier}; use system, pinned or device")),
        }
    }

    /// Borrows memory, keeping `owner` until after its last use.
    ///
    /// # Safety
    /// The memory must stay valid until `owner` is dropped and the release callback, if any, has run.
    pub(crate) unsafe fn borrow(
        gpu: Option<&Entered<'_>>,
        address: u64,
        bytes: u64,
        options: BorrowOptions,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let mut detector = Detector::new(gpu);
        let (extent, registrations) = if options.register {
            let gpu = needed(gpu, Tier::Pinned)?;
            require!(options.tier != Some(Tier::Device), "register is set, but only host memory can be registered");
            let tier = detector.detect(address, bytes, None)?.tier;
            require!(
                tier == Tier::System,
                "the memory at {address:#x} is {tier} memory already; borrow it without register"
            );
            check_room_to_pin(address, bytes)?;
            // SAFETY: the caller vouches for the memory.
            unsafe { register(gpu, address, bytes, options.register_piece_bytes, options.read_only) }?
        } else {
            (detector.detect(address, bytes, options.tier)?, Vec::new())
        };
        Ok(Self::new(extent, registrations, owner, options))
    }

    fn new(
        extent: Extent,
        registrations: Vec<Registration>,
        owner: impl Any + Send + Sync,
        options: BorrowOptions,
    ) -> Self {
        let (owner, read_only, release) = (Box::new(owner), options.read_only, Releaser::new(options.release));
        Self(Arc::new(Held { extent, read_only, registrations, owner, release }))
    }

    /// Some of its bytes, as a buffer that keeps this one, and `lease`, until its last clone is dropped.
    pub(crate) fn part(&self, offset: u64, bytes: u64, lease: impl Send + Sync + 'static) -> Self {
        assert!(offset + bytes <= self.bytes() && !self.is_read_only());
        let mut extent = self.extent().clone();
        (extent.address, extent.bytes) = (extent.address + offset, bytes);
        extent.device_address = extent.device_address.map(|address| address + offset);
        extent.seams.retain(|&seam| extent.address < seam && seam < extent.address + bytes);
        Self::new(extent, Vec::new(), Part { _lease: Box::new(lease), whole: self.clone() }, BorrowOptions::default())
    }

    /// The first byte: a host address, or a device address for device memory.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.extent.address as *mut u8
    }

    /// Its size.
    pub fn bytes(&self) -> u64 {
        self.0.extent.bytes
    }

    /// Where it lives.
    pub fn tier(&self) -> Tier {
        self.0.extent.tier
    }

    /// The GPU that holds device memory.
    pub fn device(&self) -> Option<u32> {
        self.0.extent.device
    }

    /// Whether writes to it are refused.
    pub fn is_read_only(&self) -> bool {
        self.0.read_only
    }

    /// Refuses pinned memory that stayed behind in the parent of a fork. `name` says what it is.
    pub(crate) fn check_present(&self, name: impl fmt::Display) -> Result<()> {
        let whole = self.0.owner.downcast_ref().map_or(self, |part: &Part| &part.whole);
        if whole.0.owner.downcast_ref().is_some_and(Mapping::is_absent) {
            return Err(error!(Unsupported, "the {name} is pinned, which a fork leaves behind; use a shared pool"));
        }
        Ok(())
    }

    /// Why allocated memory is not bound to the NUMA node that was asked for.
    pub(crate) fn numa_warning(&self) -> Option<&str> {
        self.0.owner.downcast_ref().and_then(Mapping::numa_warning)
    }

    pub(crate) fn extent(&self) -> &Extent {
        &self.0.extent
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes of {} memory at {:p})", self.bytes(), self.tier(), self.as_ptr())
    }
}

fn needed<'a, 'b>(gpu: Option<&'a Entered<'b>>, tier: Tier) -> Result<&'a Entered<'b>> {
    gpu.ok_or_else(|| error!(NoGpu, "{tier} memory needs a context with a GPU, and this one has none"))
}

/// Pins a range piece by piece. If a piece fails, those before it are unpinned again.
///
/// # Safety
/// The range must stay mapped until the registrations are dropped.
unsafe fn register(
    gpu: &Entered<'_>,
    address: u64,
    bytes: u64,
    piece: u64,
    read_only: bool,
) -> Result<(Extent, Vec<Registration>)> {
    let page = rustix::param::page_size() as u64;
    let (end, piece) = (address + bytes, if piece == 0 { bytes + page } else { piece.min(MAX_BYTES) });
    let (mut start, mut registrations) = (address, Vec::new());
    while start < end {
        // Seams fall between pages, since a page belongs to one registration.
        let stop = end.min((start + piece).next_multiple_of(page));
        // SAFETY: the caller vouches for the range.
        try_push(&mut registrations, unsafe { gpu.register(start, stop - start, read_only) }?, "registrations")?;
        start = stop;
    }
    Ok((Detector::new(Some(gpu)).detect(address, bytes, Some(Tier::Pinned))?, registrations))
}
