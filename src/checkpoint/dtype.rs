//! The element types of safetensors: those of a cache, and some that only checkpoints hold.

use std::ffi::CStr;
use std::fmt;
use std::str::FromStr;

use crate::error::{Error, error};
use crate::layout::Dtype;

/// The type of a tensor's elements. Each value is also the C ABI's constant for it, and equals that of the
/// [`Dtype`] with the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum TensorDtype {
    F16 = 1,
    BF16 = 2,
    F32 = 3,
    F64 = 4,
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

/// Each dtype with its safetensors name and its width in bits.
const DTYPES: [(TensorDtype, &CStr, u64); 22] = [
    (TensorDtype::BF16, c"BF16", 16),
    (TensorDtype::F16, c"F16", 16),
    (TensorDtype::F32, c"F32", 32),
    (TensorDtype::F64, c"F64", 64),
    (TensorDtype::F8E4M3, c"F8_E4M3", 8),
    (TensorDtype::F8E5M2, c"F8_E5M2", 8),
    (TensorDtype::U8, c"U8", 8),
    (TensorDtype::I8, c"I8", 8),
    (TensorDtype::U16, c"U16", 16),
    (TensorDtype::I16, c"I16", 16),
    (TensorDtype::U32, c"U32", 32),
    (TensorDtype::I32, c"I32", 32),
    (TensorDtype::U64, c"U64", 64),
    (TensorDtype::I64, c"I64", 64),
    (TensorDtype::Bool, c"BOOL", 8),
    (TensorDtype::C64, c"C64", 64),
    (TensorDtype::F8E8M0, c"F8_E8M0", 8),
    (TensorDtype::F8E4M3Fnuz, c"F8_E4M3FNUZ", 8),
    (TensorDtype::F8E5M2Fnuz, c"F8_E5M2FNUZ", 8),
    (TensorDtype::F6E2M3, c"F6_E2M3", 6),
    (TensorDtype::F6E3M2, c"F6_E3M2", 6),
    (TensorDtype::F4, c"F4", 4),
];

impl TensorDtype {
    fn row(self) -> &'static (Self, &'static CStr, u64) {
        DTYPES.iter().find(|row| row.0 == self).expect("every dtype has a row")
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
        if shape.contains(&0) {
            return Ok(0);
        }
        let bits = shape.iter().try_fold(self.bits(), |bits, &extent| bits.checked_mul(extent));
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
        let found = DTYPES.iter().map(|row| row.0).find(|&dtype| dtype as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "dtype is {value}, which names no tensor dtype"))
    }
}

impl FromStr for TensorDtype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let names = || DTYPES.map(|row| row.0.name()).join(", ");
        let found = DTYPES.iter().find(|row| row.1.to_bytes() == name.as_bytes()).map(|row| row.0);
        found.ok_or_else(|| error!(InvalidArgument, "dtype {name:?} is unknown; the dtypes are {}", names()))
    }
}

impl fmt::Display for TensorDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_dtype_has_the_same_value_name_and_size_as_a_tensor_dtype() {
        let shared: Vec<Dtype> = (0..256).filter_map(|value| Dtype::try_from(value).ok()).collect();
        assert!(shared.len() >= 14);
        for dtype in shared {
            let tensor = TensorDtype::try_from(dtype as u32).unwrap();
            assert_eq!((tensor.name(), tensor.bits()), (dtype.name(), dtype.size() * 8));
        }
    }
}
