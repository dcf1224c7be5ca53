//! Calls on the caller's own pointers, with no buffer or cache to set up first.

mod batch;
mod permute;
mod plan;
mod spans;

use std::fmt;

pub use batch::Pairs;
pub use permute::{BlockForm, BlockTables};
pub use plan::BatchMode;

use crate::api::context::Context;
use crate::api::request::{Order, TransferOptions};
use crate::api::transfer::Transfer;
use crate::cuda::Entered;
use crate::error::{Error, Result, error, require};
use crate::memory::{BorrowOptions, Buffer, Detector, Tier};
use crate::plan::Direction;

/// Which way a copy between pointers must go. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CopyKind {
    /// Whichever way the pointers say.
    #[default]
    Inferred = 0,
    /// From system or pinned memory to the GPU.
    HostToDevice = 1,
    /// From the GPU to system or pinned memory.
    DeviceToHost = 2,
    /// Within the GPU.
    DeviceToDevice = 3,
}

impl CopyKind {
    fn direction(self) -> Option<Direction> {
        [None, Some(Direction::Up), Some(Direction::Down), Some(Direction::Local)][self as usize]
    }

    /// The direction between two tiers, unless it is not this kind's.
    fn check(self, src: Tier, dst: Tier) -> Result<Direction> {
        let found = match (src, dst) {
            (Tier::Device, Tier::Device) => Direction::Local,
            (Tier::Device, _) => Direction::Down,
            (_, Tier::Device) => Direction::Up,
            _ => Direction::Host,
        };
        require!(
            self.direction().is_none_or(|wanted| wanted == found),
            "kind is {self}, but src is {src} memory and dst is {dst} memory; check the order of the pointers"
        );
        Ok(found)
    }
}

impl fmt::Display for CopyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["inferred", "host to device", "device to host", "device to device"][*self as usize])
    }
}

impl TryFrom<u32> for CopyKind {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        let all = [Self::Inferred, Self::HostToDevice, Self::DeviceToHost, Self::DeviceToDevice];
        all.get(value as usize)
            .copied()
            .ok_or_else(|| error!(InvalidArgument, "kind is {value}, which names no direction"))
    }
}

/// Rounds a length up to a multiple of 16 bytes, the kernels' widest access.
pub fn round_up_16(bytes: u64) -> Result<u64> {
    let rounded = bytes.checked_next_multiple_of(16);
    rounded.ok_or_else(|| error!(InvalidArgument, "size is {bytes}, which overflows when rounded up to 16 bytes"))
}

impl Context {
    /// Copies between the caller's pointers, once they are known to be of `kind`, in range and apart.
    ///
    /// Zero bytes succeeds without a look at any other argument.
    ///
    /// # Safety
    /// Both ranges must stay valid, and `dst` writable, until the transfer ends.
    pub unsafe fn copy_pointers(
        &self,
        src: *const u8,
        dst: *mut u8,
        bytes: u64,
        kind: CopyKind,
        order: Order,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        if bytes == 0 {
            return self.nothing(options);
        }
        let check = || {
            // SAFETY: the caller vouches for both ranges.
            let (src, dst) = unsafe { (self.examine(src, bytes, "src")?, self.examine(dst, bytes, "dst")?) };
            kind.check(src.tier(), dst.tier()).map(|_| (src, dst))
        };
        let (src, dst) = check().map_err(|error| error.labelled(options.label))?;
        self.copy_buffer((&src, 0), (&dst, 0), bytes, order, options)
    }

    /// Sets `bytes` at the caller's pointer, in any memory, to `value`.
    ///
    /// # Safety
    /// As for [`Self::copy_pointers`].
    pub unsafe fn memset_pointer(
        &self,
        dst: *mut u8,
        value: u8,
        bytes: u64,
        order: Order,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        if bytes == 0 {
            return self.nothing(options);
        }
        // SAFETY: the caller vouches for the range.
        let dst = unsafe { self.examine(dst, bytes, "dst") }.map_err(|error| error.labelled(options.label))?;
        self.memset_buffer((&dst, 0), value, bytes, order, options)
    }

    /// # Safety
    /// As for [`Self::borrow`].
    unsafe fn examine(&self, pointer: *const u8, bytes: u64, name: &str) -> Result<Buffer> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.borrow(pointer.cast_mut(), bytes, BorrowOptions::default()) }.map_err(|error| error.within(name))
    }

    /// A transfer that is already done.
    pub(crate) fn nothing(&self, options: &TransferOptions<'_>) -> Result<Transfer> {
        self.batch(Order::Unordered, &TransferOptions { held: false, ..*options })?.submit()
    }
}

/// Checks that kernels can read a table of `count` 64-bit entries, and gives its address for them.
fn reach_table<T>(gpu: &Entered<'_>, table: *const T, count: u64, name: &str) -> Result<u64> {
    let check = || {
        require!(table.is_aligned(), "the table at {table:p} is not aligned to its entries of 8 bytes");
        let extent = Detector::new(Some(gpu)).detect(table as u64, count * 8, None)?;
        let address = extent.device_address.filter(|_| extent.device.is_none_or(|holder| holder == gpu.device.ordinal));
        address.ok_or_else(|| {
            error!(
                InvalidArgument,
                "the GPU cannot read the table at {table:p}; put it in this GPU's or in pinned memory"
            )
        })
    };
    check().map_err(|error| error.within(name))
}
