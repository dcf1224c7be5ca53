//! Element types.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, error};

/// The type of a cache's elements. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Dtype {
    F16 = 1,
    BF16 = 2,
    F32 = 3,
    F64 = 4,
    /// The finite-only form, PyTorch's `float8_e4m3fn`.
    F8E4M3 = 5,
    F8E5M2 = 6,
    U8 = 7,
    I8 = 8,
    U16 = 9,
    I16 = 10,
    U32 = 11,
    I32 = 12,
    U64 = 13,
    I64 = 14,
}

/// Each dtype with its safetensors name and its size, in the order of their values.
const DTYPES: [(Dtype, &str, u64); 14] = [
    (Dtype::F16, "F16", 2),
    (Dtype::BF16, "BF16", 2),
    (Dtype::F32, "F32", 4),
    (Dtype::F64, "F64", 8),
    (Dtype::F8E4M3, "F8_E4M3", 1),
    (Dtype::F8E5M2, "F8_E5M2", 1),
    (Dtype::U8, "U8", 1),
    (Dtype::I8, "I8", 1),
    (Dtype::U16, "U16", 2),
    (Dtype::I16, "I16", 2),
    (Dtype::U32, "U32", 4),
    (Dtype::I32, "I32", 4),
    (Dtype::U64, "U64", 8),
    (Dtype::I64, "I64", 8),
];

impl Dtype {
    /// Bytes in one element.
    pub const fn size(self) -> u64 {
        DTYPES[self as usize - 1].2
    }

    /// The name that safetensors gives it, such as `BF16`.
    pub const fn name(self) -> &'static str {
        DTYPES[self as usize - 1].1
    }

    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    /// Whether a cast can read and write it.
    pub(crate) fn is_castable(self) -> bool {
        self.is_fp8() || matches!(self, Self::F16 | Self::BF16 | Self::F32)
    }
}

impl TryFrom<u32> for Dtype {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self, Error> {
        let found = DTYPES.iter().find(|entry| entry.0 as u32 == value);
        found.map(|entry| entry.0).ok_or_else(|| error!(InvalidArgument, "dtype is {value}, which names no dtype"))
    }
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        DTYPES.iter().find(|entry| entry.1 == name).map(|entry| entry.0).ok_or_else(|| {
            error!(InvalidArgument, "dtype is {name:?}; use one of {}", DTYPES.map(|entry| entry.1).join(", "))
        })
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
