//! The element types of safetensors: those of a cache, and some that only checkpoints hold.

use std::ffi::CStr;
use std::fmt;
use std::str::FromStr;

use crate::error::{Error, error};
use crate::layout::{Dtype, with_dtypes};

/// Declares [`TensorDtype`] from the list of a cache's dtypes.
macro_rules! declare {
    ($($(#[$doc:meta])* $name:ident = $value:literal, $text:literal, $size:literal;)+) => {
        /// The type of a tensor's elements. Each value is also the C ABI's constant for it, and equals that of the
        /// [`Dtype`] with the same name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum TensorDtype {
            $($(#[$doc])* $name = $value,)+
            // The gap leaves `Dtype` room to grow.
            Bool = 64,
            C64 = 65,
            F8E8M0 = 66,
            F8E4M3Fnuz = 67,
            F8E5M2Fnuz = 68,
            F6E2M3 = 69,
            F6E3M2 = 70,
            F4 = 71,
        }

        const SHARED: &[(TensorDtype, &CStr, u64)] = &[$((TensorDtype::$name, $text, $size * 8),)+];
    };
}

with_dtypes!(declare);

/// The dtypes that no cache holds, each with its safetensors name and its width in bits.
const OWN: [(TensorDtype, &CStr, u64); 8] = [
    (TensorDtype::Bool, c"BOOL", 8),
    (TensorDtype::C64, c"C64", 64),
    (TensorDtype::F8E8M0, c"F8_E8M0", 8),
    (TensorDtype::F8E4M3Fnuz, c"F8_E4M3FNUZ", 8),
    (TensorDtype::F8E5M2Fnuz, c"F8_E5M2FNUZ", 8),
    (TensorDtype::F6E2M3, c"F6_E2M3", 6),
    (TensorDtype::F6E3M2, c"F6_E3M2", 6),
    (TensorDtype::F4, c"F4", 4),
];

/// Every dtype likewise.
fn rows() -> impl Iterator<Item = &'static (TensorDtype, &'static CStr, u64)> {
    SHARED.iter().chain(&OWN)
}

impl TensorDtype {
    fn row(self) -> &'static (Self, &'static CStr, u64) {
        rows().find(|row| row.0 == self).expect("every dtype has a row")
    }

    /// Bits in one element. Elements narrower than a byte are packed.
    pub fn bits(self) -> u64 {
        self.row().2
    }

    /// The name that safetensors gives it, such as `BF16`.
    pub fn name(self) -> &'static str {
        self.c_name().to_str().unwrap_or_default()
    }

    pub(crate) fn c_name(self) -> &'static CStr {
        self.row().1
    }

    /// The same type as casts know it, if they can read and write it.
    pub(super) fn castable(self) -> Option<Dtype> {
        Dtype::try_from(self as u32).ok().filter(|dtype| dtype.is_castable())
    }

    /// The bytes that a tensor of this shape takes, or why it cannot be stored.
    pub(super) fn bytes_of(self, shape: &[u64]) -> Result<u64, &'static str> {
        // In this order, as in the safetensors package: an extent of 0 excuses only the overflows after it.
        let bits = shape.iter().chain(&[self.bits()]).try_fold(1u64, |bits, &extent| bits.checked_mul(extent));
        match bits {
            None => Err("overflows 64 bits"),
            Some(bits) if bits % 8 != 0 => Err("is not a whole number of bytes"),
            Some(bits) => Ok(bits / 8),
        }
    }
}

impl TryFrom<u32> for TensorDtype {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self, Error> {
        let found = rows().map(|row| row.0).find(|&dtype| dtype as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "dtype is {value}, which names no tensor dtype"))
    }
}

impl FromStr for TensorDtype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let names = || rows().map(|row| row.0.name()).collect::<Vec<_>>().join(", ");
        let found = rows().find(|row| row.1.to_bytes() == name.as_bytes()).map(|row| row.0);
        found.ok_or_else(|| error!(InvalidArgument, "dtype {name:?} is unknown; the dtypes are {}", names()))
    }
}

impl fmt::Display for TensorDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
