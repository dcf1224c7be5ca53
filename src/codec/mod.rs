//! The lossless codec. `docs/packed-format.md` specifies its bytes, and `kernels/codec.cuh` is its twin on the GPU.

mod bits;
pub(crate) mod format;
pub(crate) mod granules;
pub(crate) mod packet;
pub(crate) mod pool;
pub(crate) mod tail;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::error::{Error, Result, error};

/// How a pool keeps its values. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// As they are.
    #[default]
    None = 0,
    /// Packed into fewer bytes, from which every bit comes back.
    Lossless = 1,
}

impl TryFrom<u32> for Codec {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        let found = [Self::None, Self::Lossless].into_iter().find(|&codec| codec as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "codec is {value}, which names no codec"))
    }
}
