//! Limits on a request, far above real use. Input past one is refused.

/// The largest extent of an axis, and the most tokens in one copy.
pub const MAX_EXTENT: u64 = 2_147_483_647;
/// The most buffers in one cache.
pub const MAX_BUFFERS: u64 = 67_108_864;
/// The most bytes in one buffer, layout or copy (256 TiB).
pub const MAX_BYTES: u64 = 281_474_976_710_656;
/// The most ids on one side of a copy.
pub const MAX_IDS: u64 = 67_108_864;
/// The most copies in one transfer.
pub const MAX_COPIES: u64 = 65_536;
/// The most scales in one cast.
pub const MAX_SCALES: u64 = 4096;
/// The most loop nests in one copy. Only split axes that the two sides cut differently need more than a few.
pub const MAX_NESTS: u64 = 65_536;
/// The most worker threads of one kind in a context.
pub const MAX_THREADS: u64 = 1024;
