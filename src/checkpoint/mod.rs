//! Loading safetensors checkpoints into device or host memory.

mod catalog;
mod delivery;
mod dtype;
mod folder;
mod header;
mod index;
mod json;
mod names;
mod overlap;
mod pieces;
mod reader;
mod residency;
mod select;
mod shard;
mod task;
mod tensors;
mod text;
mod upload;

#[cfg(test)]
mod plan_tests;
#[cfg(test)]
mod reader_tests;

pub use catalog::{Checkpoint, TensorInfo};
pub use dtype::TensorDtype;
pub use select::Cast;
pub use tensors::{Tensor, Tensors};
pub use upload::{Entry, Upload, UploadOptions};

/// The largest header of a safetensors file, and the largest index, in bytes.
pub const MAX_HEADER_BYTES: u64 = 256 << 20;
/// The deepest nesting of objects and arrays in a header or an index.
pub const MAX_NESTING: usize = 32;
/// The most tensors in a checkpoint, and the most entries in an upload.
pub const MAX_TENSORS: usize = 1 << 21;
/// The most dimensions of a tensor.
pub const MAX_RANK: usize = 64;
/// The most files in a checkpoint.
pub const MAX_SHARDS: usize = 1 << 16;
