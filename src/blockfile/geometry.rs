//! Where each byte of a block lies in a file. Pure arithmetic, specified in `docs/file-format.md`.

use std::ops::Range;

use crate::error::{Result, require, try_vec};
use crate::layout::Dtype;

/// The alignment of every section and chunk, which suits direct I/O on any common disk.
pub(super) const PAGE: u64 = 4096;
/// Bytes in one record of the table.
pub(super) const RECORD: u64 = 32;
/// New files cut their parts into chunks of at most this size. Neighbours move together, so smaller chunks cost only
/// records, and spare a read of a few layers the rest of the block.
pub(super) const CHUNK_BYTES: u64 = 256 << 10;
/// The most chunks in a block.
const MAX_CHUNKS: u64 = 1 << 18;
/// The largest chunk, and so the largest `dim` row.
const MAX_CHUNK_BYTES: u64 = 1 << 30;

pub(super) const LAYER: usize = 0;
pub(super) const KV: usize = 1;
pub(super) const TOKEN: usize = 2;
pub(super) const HEAD: usize = 3;

/// Extents along layer, kv, token and head.
pub(super) type Extents = [u64; 4];

/// A box of rows within a block: ranges along layer, kv, token and head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Region(pub [Range<u64>; 4]);

impl Region {
    pub fn whole(extents: Extents) -> Self {
        Self(extents.map(|extent| 0..extent))
    }

    pub fn extents(&self) -> Extents {
        self.0.each_ref().map(|range| range.end - range.start)
    }

    /// The rows in both, if there are any.
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let both: [_; 4] = std::array::from_fn(|axis| {
            self.0[axis].start.max(other.0[axis].start)..self.0[axis].end.min(other.0[axis].end)
        });
        both.iter().all(|range| !range.is_empty()).then_some(Self(both))
    }
}

/// A read or write of one file block. It moves every chunk that holds some of `region`.
#[derive(Clone, Debug)]
pub(super) struct Access {
    pub block: u64,
    pub region: Region,
    /// The tag to store, or to expect.
    pub tag: Option<u64>,
}

/// The numbers in a header from which everything else follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Dimensions {
    pub dtype: Dtype,
    pub blocks: u64,
    pub block: Extents,
    pub dim: u64,
    pub part_layers: u64,
    pub part_heads: u64,
    pub chunk: Extents,
}

impl Dimensions {
    /// Sets `chunk` to the largest even cut of a part, outermost axes first, that fits `limit` bytes or is one row.
    pub fn with_chunks_of(mut self, limit: u64) -> Self {
        self.chunk = [1; 4];
        let mut rows = limit / self.dim.saturating_mul(self.dtype.size()).max(1);
        for (axis, extent) in self.part().into_iter().enumerate().rev() {
            let extent = extent.max(1);
            let cuts = extent.div_ceil(rows.max(1));
            self.chunk[axis] = extent.div_ceil(cuts);
            rows /= extent;
        }
        self
    }

    /// The fewest layers whose every multiple starts a chunk.
    pub fn read_layers(&self) -> u64 {
        let is_even = self.part_layers == self.block[LAYER] || self.part_layers.is_multiple_of(self.chunk[LAYER]);
        if is_even { self.chunk[LAYER] } else { self.part_layers }
    }

    /// All the rows of the chunks that hold some of `region`, which is not empty.
    pub fn widen(&self, region: &Region) -> Region {
        Region(std::array::from_fn(|axis| {
            let (part, chunk, rows) = (self.part()[axis], self.chunk[axis], &region.0[axis]);
            let chunk_start = |row: u64| row - row % part % chunk;
            let end = (chunk_start(rows.end - 1) + chunk).min(rows.end.next_multiple_of(part));
            chunk_start(rows.start)..end.min(self.block[axis])
        }))
    }

    fn part(&self) -> Extents {
        [self.part_layers, self.block[KV], self.block[TOKEN], self.part_heads]
    }
}

/// A dense box of rows that is stored, and proved, as one.
#[derive(Clone, Debug)]
pub(super) struct Chunk {
    pub region: Region,
    /// From the start of its block.
    pub offset: u64,
    /// Without padding.
    pub bytes: usize,
}

impl Chunk {
    /// Bytes with padding.
    pub fn stored(&self) -> usize {
        self.bytes.next_multiple_of(PAGE as usize)
    }
}

/// Checked dimensions, and the offsets that follow from them.
#[derive(Debug)]
pub(super) struct Geometry {
    pub dimensions: Dimensions,
    pub chunks: Vec<Chunk>,
    block_stride: u64,
    payload_start: u64,
    pub file_bytes: u64,
}

impl Geometry {
    pub fn new(dimensions: Dimensions) -> Result<Self> {
        check(&dimensions)?;
        let chunks = cut(&dimensions)?;
        let block_stride = chunks.iter().map(|chunk| chunk.stored() as u64).sum::<u64>();
        let blocks = u128::from(dimensions.blocks);
        let table = (blocks * (chunks.len() as u128 + 1) * u128::from(RECORD)).next_multiple_of(PAGE.into());
        let file_bytes = u128::from(PAGE) + table + blocks * u128::from(block_stride);
        require!(
            file_bytes <= i64::MAX as u128,
            "{blocks} blocks of {block_stride} bytes are more than a file can hold; use fewer blocks"
        );
        Ok(Self { dimensions, chunks, block_stride, payload_start: PAGE + table as u64, file_bytes: file_bytes as u64 })
    }

    /// Records in a block's entry: its own, then one for each chunk.
    pub fn entry_records(&self) -> usize {
        self.chunks.len() + 1
    }

    pub fn record_offset(&self, block: u64, record: usize) -> u64 {
        PAGE + (block * self.entry_records() as u64 + record as u64) * RECORD
    }

    /// The zeros between the last record and the first block.
    pub fn table_padding(&self) -> Range<u64> {
        self.record_offset(self.dimensions.blocks, 0)..self.payload_start
    }

    /// Where the payloads stop sharing a page with the table, if the page cache has pages of `page_bytes`.
    pub fn end_of_table_pages(&self, page_bytes: u64) -> u64 {
        self.payload_start.next_multiple_of(page_bytes)
    }

    pub fn chunk_offset(&self, block: u64, chunk: usize) -> u64 {
        self.payload_start + block * self.block_stride + self.chunks[chunk].offset
    }

    pub fn largest_chunk(&self) -> usize {
        self.chunks[0].stored()
    }

    pub fn whole(&self) -> Region {
        Region::whole(self.dimensions.block)
    }

    /// The numbers of the chunks that hold some of `region`, in file order.
    pub fn chunks_in(&self, region: &Region) -> Vec<usize> {
        (0..self.chunks.len()).filter(|&chunk| self.chunks[chunk].region.overlap(region).is_some()).collect()
    }

    /// Refuses a write of anything but whole parts, and an untagged write of only some of them.
    pub fn check_write(&self, region: &Region, tagged: bool) -> Result<()> {
        let Dimensions { block, part_layers, part_heads, .. } = self.dimensions;
        for (axis, name) in [(KV, "kv"), (TOKEN, "tokens")] {
            let (range, extent) = (&region.0[axis], block[axis]);
            require!(
                *range == (0..extent),
                "the write covers {name} {range:?} of a file block, which is written with all of its {name} \
                 (0..{extent}) at once"
            );
        }
        for (axis, name, step) in [(LAYER, "layers", part_layers), (HEAD, "heads", part_heads)] {
            let range = &region.0[axis];
            require!(
                range.start.is_multiple_of(step) && (range.end.is_multiple_of(step) || range.end == block[axis]),
                "the write covers {name} {range:?}, but the file stores parts of {step} {name}; write whole parts, \
                 or create the file with a smaller part_{name}"
            );
        }
        require!(
            tagged || *region == self.whole(),
            "the write covers only layers {:?} and heads {:?} of each file block and has no tags; give each block a \
             tag, so that parts of different contents cannot be mixed",
            region.0[LAYER],
            region.0[HEAD]
        );
        Ok(())
    }
}

fn check(dimensions: &Dimensions) -> Result<()> {
    let Dimensions { dtype, blocks, block, dim, part_layers, part_heads, chunk } = *dimensions;
    require!(
        blocks > 0 && dim > 0 && !block.contains(&0),
        "a block file cannot be empty, but blocks is {blocks}, dim is {dim}, and layers, kv, tokens and heads are \
         {block:?}"
    );
    for (name, part, extent) in [("layers", part_layers, block[LAYER]), ("heads", part_heads, block[HEAD])] {
        require!((1..=extent).contains(&part), "part_{name} is {part}, but a block has {extent} {name}");
    }
    let part = dimensions.part();
    require!(
        (0..4).all(|axis| (1..=part[axis]).contains(&chunk[axis])),
        "a chunk of {chunk:?} does not fit a part of {part:?}"
    );
    let bytes = chunk.into_iter().fold(dim.saturating_mul(dtype.size()), u64::saturating_mul);
    require!(
        bytes <= MAX_CHUNK_BYTES,
        "{chunk:?} rows of dim {dim} exceed the {MAX_CHUNK_BYTES} bytes of a chunk; use a smaller dim and more heads"
    );
    Ok(())
}

/// `range` in steps of `step`, the last of which may be short.
fn steps(range: &Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    let end = range.end;
    range.clone().step_by(step as usize).map(move |start| start..end.min(start.saturating_add(step)))
}

/// `region` cut into boxes of `size`, with the layer outermost.
fn tiles(region: &Region, size: Extents) -> impl Iterator<Item = Region> + use<> {
    let [layers, kvs, tokens, heads] = region.0.clone();
    let planes = steps(&layers, size[LAYER]).flat_map(move |l| steps(&kvs, size[KV]).map(move |k| (l.clone(), k)));
    let rows = planes.flat_map(move |(l, k)| steps(&tokens, size[TOKEN]).map(move |t| (l.clone(), k.clone(), t)));
    rows.flat_map(move |(l, k, t)| steps(&heads, size[HEAD]).map(move |h| Region([l.clone(), k.clone(), t.clone(), h])))
}

fn cut(dimensions: &Dimensions) -> Result<Vec<Chunk>> {
    let (part, chunk) = (dimensions.part(), dimensions.chunk);
    let along = |(axis, extent): (usize, u64)| {
        extent / part[axis] * part[axis].div_ceil(chunk[axis]) + (extent % part[axis]).div_ceil(chunk[axis])
    };
    let count = dimensions.block.into_iter().enumerate().map(along).fold(1, u64::saturating_mul);
    require!(
        count <= MAX_CHUNKS,
        "a block of {:?} layers, kv, tokens and heads needs more than {MAX_CHUNKS} chunks; use larger parts or \
         smaller blocks",
        dimensions.block
    );
    let mut chunks = try_vec(count as usize, "chunks")?;
    let mut offset = 0;
    for region in tiles(&Region::whole(dimensions.block), part).flat_map(|rows| tiles(&rows, chunk)) {
        let bytes = region.extents().iter().product::<u64>() * dimensions.dim * dimensions.dtype.size();
        chunks.push(Chunk { region, offset, bytes: bytes as usize });
        offset += bytes.next_multiple_of(PAGE);
    }
    Ok(chunks)
}
