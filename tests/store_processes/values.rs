//! The spaces and keys of these tests, and the bytes that belong under each key.
//!
//! A cell is one head of one layer. It starts with the version that was put, and the rest follows from that, so a
//! reader can check any cell by itself, whichever writer's part it came from.

use fastrand::Rng;
use kvferry::{Dtype, Geometry, Layout};
use serde::{Deserialize, Serialize};

/// The layers, heads, tokens and dim of each space, whose blocks have 32 bytes, 2 KiB, 32 KiB and 192 KiB.
pub const SPACES: [[u64; 4]; 4] = [[1, 1, 1, 8], [2, 4, 4, 16], [4, 2, 16, 64], [2, 6, 32, 128]];
/// The blocks of an engine, and so the most keys in a put or a get.
pub const BLOCKS: usize = 16;

/// What one process has of a space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shard {
    pub space: usize,
    /// The first, and how many.
    pub layers: [u64; 2],
    pub heads: [u64; 2],
}

impl Shard {
    pub fn whole(space: usize) -> Self {
        Self { space, layers: [0, SPACES[space][0]], heads: [0, SPACES[space][1]] }
    }

    /// The whole space, or half of its layers or heads.
    pub fn random(rng: &mut Rng, space: usize) -> Self {
        let (whole, choice) = (Self::whole(space), rng.u8(..4));
        let mut half = |[_, all]: [u64; 2]| [all / 2 * rng.u64(..2), all.div_ceil(2)];
        match choice {
            0 => Self { layers: half(whole.layers), ..whole },
            1 => Self { heads: half(whole.heads), ..whole },
            _ => whole,
        }
    }

    pub fn layout(&self) -> Layout {
        let [_, _, tokens, dim] = SPACES[self.space];
        let geometry =
            Geometry { blocks: BLOCKS as u64, layers: self.layers[1], kv: 2, tokens, heads: self.heads[1], dim };
        Layout::parse("block layer head kv token dim", Dtype::BF16, geometry).unwrap()
    }

    /// Each layer and head, in the order of the layout.
    pub fn cells(self) -> impl Iterator<Item = [u64; 2]> {
        let all = |[first, count]: [u64; 2]| first..first + count;
        all(self.layers).flat_map(move |layer| all(self.heads).map(move |head| [layer, head]))
    }

    fn cell_bytes(&self) -> usize {
        (4 * SPACES[self.space][2] * SPACES[self.space][3]) as usize
    }

    pub fn block_bytes(&self) -> usize {
        self.cell_bytes() * self.cells().count()
    }

    /// Most cells pack well, and the others overflow, so parts differ in size.
    fn cell(&self, key: u32, [layer, head]: [u64; 2], version: u32) -> Vec<u8> {
        let names = [self.space as u64, key.into(), layer, head, version.into()];
        let mut rng = Rng::with_seed(names.into_iter().fold(0, |seed, name| Rng::with_seed(seed ^ name).u64(..)));
        let mut bytes = vec![0; self.cell_bytes()];
        rng.fill(&mut bytes);
        if rng.u8(..8) > 0 {
            bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x80 | 0x3f);
        }
        bytes[..4].copy_from_slice(&version.to_le_bytes());
        bytes
    }

    pub fn block(&self, key: u32, version: u32) -> Vec<u8> {
        self.cells().map(|cell| self.cell(key, cell, version)).collect::<Vec<_>>().concat()
    }

    /// The version of each cell of a block. It panics at a wrong byte.
    pub fn versions(&self, key: u32, block: &[u8]) -> Vec<u32> {
        let check = |(cell, bytes): ([u64; 2], &[u8])| {
            let version = u32::from_le_bytes(bytes[..4].try_into().unwrap());
            assert!(bytes == self.cell(key, cell, version), "key {key} has wrong bytes in cell {cell:?} of {self:?}");
            version
        };
        self.cells().zip(block.chunks(self.cell_bytes())).map(check).collect()
    }
}

/// Keys of 4 to 64 bytes.
pub fn names(keys: &[u32]) -> Vec<Vec<u8>> {
    keys.iter().map(|key| key.to_le_bytes().into_iter().cycle().take(4 + *key as usize * 7 % 61).collect()).collect()
}
