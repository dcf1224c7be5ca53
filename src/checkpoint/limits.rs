//! The bounds on what a checkpoint may hold.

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
/// The longest warning, in bytes.
pub(super) const MAX_WARNING_BYTES: usize = 4096;
