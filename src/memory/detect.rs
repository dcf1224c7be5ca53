//! Finds out what a caller's pointer really is.

use std::ffi::c_void;

use rustix::io::Errno;
use rustix::mm::{MsyncFlags, msync};

use super::Tier;
use crate::cuda::{Entered, Pointee};
use crate::error::{Result, error, require, try_push};
use crate::limits::MAX_BYTES;

/// A range of memory of one kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub tier: Tier,
    pub address: u64,
    pub bytes: u64,
    /// The GPU that holds device memory.
    pub device: Option<u32>,
    /// The first byte as kernels address it, where they can address the whole range from there.
    pub device_address: Option<u64>,
    /// Where one registration ends and the next begins. A plain copy cannot cross these.
    pub seams: Vec<u64>,
}

impl Extent {
    pub fn system(address: u64, bytes: u64) -> Self {
        Self { tier: Tier::System, address, bytes, device: None, device_address: None, seams: Vec::new() }
    }

    pub fn device(ordinal: u32, address: u64, bytes: u64) -> Self {
        Self {
            tier: Tier::Device,
            device: Some(ordinal),
            device_address: Some(address),
            ..Self::system(address, bytes)
        }
    }
}

/// Examines pointers, asking the driver once for neighbours in one allocation.
pub(crate) struct Detector<'a> {
    gpu: Option<&'a Entered<'a>>,
    last: Option<(u64, Pointee)>,
}

impl<'a> Detector<'a> {
    pub fn new(gpu: Option<&'a Entered<'a>>) -> Self {
        Self { gpu, last: None }
    }

    /// What `bytes` at `address` are. A false `claim` is refused; pinned memory may pass as system memory.
    pub fn detect(&mut self, address: u64, bytes: u64, claim: Option<Tier>) -> Result<Extent> {
        require!(address != 0, "the pointer is NULL");
        require!(bytes > 0, "size is 0, but a buffer has at least one byte");
        require!(
            bytes <= MAX_BYTES && address.checked_add(bytes).is_some_and(|end| end < 1 << 63),
            "size is {bytes}, which overflows from address {address:#x}"
        );
        match claim {
            Some(tier @ (Tier::Pinned | Tier::Device)) if self.gpu.is_none() => {
                return Err(error!(NoGpu, "{tier} memory needs a context with a GPU, and this one has none"));
            }
            Some(tier @ (Tier::File | Tier::Remote)) => {
                return Err(error!(InvalidArgument, "a pointer is never {tier} memory"));
            }
            _ => {}
        }
        let found = match self.pointee(address)? {
            Some(first) => self.follow(address, bytes, &first)?,
            None => None,
        };
        let found = found.map_or_else(|| readable(address, bytes), Ok)?;
        match (claim, found.tier) {
            (Some(Tier::System), Tier::Pinned) => Ok(Extent::system(address, bytes)),
            (Some(claim), tier) if claim != tier => Err(error!(
                InvalidArgument,
                "the {bytes} bytes at {address:#x} are claimed to be {claim} memory, but are {tier} memory{}",
                if tier == Tier::System && claim == Tier::Pinned {
                    ", in whole or in part; register them first"
                } else {
                    ""
                }
            )),
            _ => Ok(found),
        }
    }

    fn pointee(&mut self, address: u64) -> Result<Option<Pointee>> {
        if let Some((asked, known)) = self.last.as_ref().filter(|(_, known)| known.range.contains(&address)) {
            // A range of mapped memory is only a reservation, which may have holes.
            if known.device_address != 0 && (known.closed || known.device.is_none()) {
                let device_address = known.device_address.wrapping_add(address.wrapping_sub(*asked));
                return Ok(Some(Pointee { device_address, ..known.clone() }));
            }
        }
        let found = self.gpu.map_or(Ok(None), |gpu| gpu.pointee(address))?;
        self.last = found.clone().map(|found| (address, found));
        Ok(found)
    }

    /// Follows the range from one registration or mapping to the next. `None` is host memory pinned only in part.
    fn follow(&mut self, address: u64, bytes: u64, first: &Pointee) -> Result<Option<Extent>> {
        let leaves = |end: u64| {
            error!(
                InvalidArgument,
                "the {bytes} bytes at {address:#x} leave their device allocation, which ends at {end:#x}"
            )
        };
        let (mut piece, mut seams, mut even) = (first.clone(), Vec::new(), first.device_address != 0);
        while piece.range.end < address + bytes {
            let seam = piece.range.end;
            piece = match self.pointee(seam)? {
                Some(next) if next.device == first.device && !piece.closed => next,
                _ if first.device.is_some() => return Err(leaves(seam)),
                _ => return Ok(None),
            };
            even &= piece.device_address == first.device_address + (seam - address);
            try_push(&mut seams, seam, "registrations")?;
        }
        let Some(ordinal) = first.device else {
            let device_address = even.then_some(first.device_address);
            return Ok(Some(Extent { tier: Tier::Pinned, device_address, seams, ..Extent::system(address, bytes) }));
        };
        // A kernel that touched such memory would ruin the context for the whole process.
        require!(
            first.device_address != 0 || self.gpu.is_none_or(|gpu| gpu.device.ordinal != ordinal),
            "the GPU's primary context cannot reach the device memory at {address:#x}; allocate it in that context, \
             or open it with cuMemSetAccess"
        );
        match self.pointee(address + bytes - 1)? {
            Some(_) => Ok(Some(Extent::device(ordinal, address, bytes))),
            None => Err(error!(InvalidArgument, "the {bytes} bytes at {address:#x} run past the mapped device memory")),
        }
    }
}

/// Ordinary host memory: mapped throughout, and readable at both ends. Device memory fails the second test.
fn readable(address: u64, bytes: u64) -> Result<Extent> {
    let start = address - address % rustix::param::page_size() as u64;
    // SAFETY: an asynchronous msync changes nothing; it only fails where pages are missing.
    let holes = unsafe { msync(start as *mut c_void, (address + bytes - start) as usize, MsyncFlags::ASYNC) }
        == Err(Errno::NOMEM);
    require!(
        !holes && !faults(address) && !faults(address + bytes - 1),
        "the {bytes} bytes at {address:#x} are not all readable host memory; check the pointer and size, and give \
         device memory to a context with its GPU"
    );
    Ok(Extent::system(address, bytes))
}

/// Whether reading one byte would fault. Where a sandbox forbids the probe, the caller is believed.
fn faults(address: u64) -> bool {
    let mut byte = 0u8;
    let local = libc::iovec { iov_base: std::ptr::from_mut(&mut byte).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: address as *mut c_void, iov_len: 1 };
    // SAFETY: the kernel checks the remote address, and writes one byte to a local.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    read < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}
