//! Loading safetensors checkpoints into device or host memory.

mod catalog;
mod delivery;
mod dtype;
mod entry;
mod folder;
mod guide;
mod header;
mod index;
mod json;
mod limits;
mod names;
mod overlap;
mod pace;
mod pieces;
mod reader;
mod residency;
mod scale;
mod scaling;
mod select;
mod sets;
mod shard;
mod slabs;
mod slice;
mod staging;
mod stamp;
mod stream;
mod task;
mod tensors;
mod text;
mod upload;
mod variants;
mod warnings;
mod window;

#[cfg(test)]
mod plan_tests;
#[cfg(test)]
mod reader_tests;

pub use catalog::{Checkpoint, OpenOptions};
pub use dtype::TensorDtype;
pub use entry::Entry;
pub use header::TensorInfo;
pub use limits::{MAX_HEADER_BYTES, MAX_NESTING, MAX_RANK, MAX_SHARDS, MAX_TENSORS};
pub use select::Cast;
pub use stream::{TensorStream, TensorStreamOptions};
pub use tensors::{Tensor, Tensors};
pub use upload::{Upload, UploadOptions};
