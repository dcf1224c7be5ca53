//! What a caller may choose when it creates or opens a block file.

/// Options of a new block file. Zero means the default.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CreateOptions<'a> {
    /// What the blocks are good for, such as a model and its revision.
    pub identity: &'a str,
    /// Layers in a part, which is the least that can be written. The default is all.
    pub part_layers: u64,
    /// Heads in a part. The default is all.
    pub part_heads: u64,
    /// Replace a file that exists. It stays whole until the new one is ready.
    pub overwrite: bool,
    /// Go through the page cache, not around it.
    pub buffered: bool,
}

/// Options for opening a block file.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions<'a> {
    /// Refuse a file that was created under another identity. The default accepts any.
    pub identity: Option<&'a str>,
    /// Only read. Any number of handles may, beside the one that writes.
    pub read_only: bool,
    /// Go through the page cache, not around it.
    pub buffered: bool,
}
