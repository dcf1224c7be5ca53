//! Element types.

use std::ffi::CStr;
use std::fmt;
use std::str::FromStr;

use crate::error::{Error, error};

/// Hands a macro each dtype with its value, its safetensors name and its size, in the order of their values.
macro_rules! with_dtypes {
    ($declare:ident) => {
        $declare! {
            F16 = 1, c"F16", 2;
            BF16 = 2, c"BF16", 2;
            F32 = 3, c"F32", 4;
            F64 = 4, c"F64", 8;
            /// The finite-only form, PyTorch's `float8_e4m3fn`.
            F8E4M3 = 5, c"F8_E4M3", 1;
            F8E5M2 = 6, c"F8_E5M2", 1;
            U8 = 7, c"U8", 1;
            I8 = 8, c"I8", 1;
            U16 = 9, c"U16", 2;
            I16 = 10, c"I16", 2;
            U32 = 11, c"U32", 4;
            I32 = 12, c"I32", 4;
            U64 = 13, c"U64", 8;
            I64 = 14, c"I64", 8;
        }
    };
}

pub(crate) use with_dtypes;

macro_rules! declare {
    ($($(#[$doc:meta])* $name:ident = $value:literal, $text:literal, $size:literal;)+) => {
        /// The type of a cache's elements. Each value is also the C ABI's constant for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum Dtype {
            $($(#[$doc])* $name = $value,)+
        }

        const DTYPES: &[(Dtype, &str, u64)] = &[$((Dtype::$name, text($text), $size),)+];
    };
}

with_dtypes!(declare);

const fn text(name: &CStr) -> &str {
    match name.to_str() {
        Ok(name) => name,
        Err(_) => panic!("a dtype's name is ASCII"),
    }
}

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
            error!(
                InvalidArgument,
                "dtype is {name:?}; use one of {}",
                DTYPES.iter().map(|entry| entry.1).collect::<Vec<_>>().join(", ")
            )
        })
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
