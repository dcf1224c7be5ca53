//! The six axes, and sizes along them.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, error};

/// One of the six coordinates of a cache's element. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Axis {
    /// A page of tokens, which an id names.
    Block = 1,
    /// A layer of the model.
    Layer = 2,
    /// Keys, then values.
    Kv = 3,
    /// A token inside its block.
    Token = 4,
    /// A KV head.
    Head = 5,
    /// An element of a head's row.
    Dim = 6,
}

impl Axis {
    /// Every axis, in logical order.
    pub(crate) const ALL: [Self; 6] = [Self::Block, Self::Layer, Self::Kv, Self::Token, Self::Head, Self::Dim];
    /// The axes inside a block, in logical order.
    pub(crate) const INNER: [Self; 5] = [Self::Layer, Self::Kv, Self::Token, Self::Head, Self::Dim];

    pub(crate) const fn index(self) -> usize {
        self as usize - 1
    }

    pub(crate) fn chooses_buffers(self) -> bool {
        matches!(self, Self::Block | Self::Layer | Self::Kv)
    }

    fn name(self) -> &'static str {
        ["block", "layer", "kv", "token", "head", "dim"][self.index()]
    }

    /// The word for several, as arguments spell it.
    pub(crate) fn plural(self) -> &'static str {
        ["blocks", "layers", "kv", "tokens", "heads", "dim"][self.index()]
    }

    /// An extent as errors give it: `512 blocks (0 to 511)`.
    pub(crate) fn counted(self, extent: u64) -> String {
        match extent {
            0 => format!("no {}", self.plural()),
            _ => format!("{extent} {} (0 to {})", self.plural(), extent - 1),
        }
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Axis {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|axis| axis.name() == name).ok_or_else(|| {
            error!(InvalidArgument, "{name:?} is not an axis; the axes are block, layer, kv, token, head and dim")
        })
    }
}

impl TryFrom<u32> for Axis {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|&axis| axis as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "axis is {value}, which names no axis"))
    }
}

/// One axis of a layout, or one part of a split axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride {
    /// Which axis.
    pub axis: Axis,
    /// How many coordinates it has.
    pub extent: u64,
    /// Bytes from one coordinate to the next; 0 for an axis that chooses a buffer.
    pub bytes: u64,
}

/// The extent of every axis. An axis that a cache lacks has extent 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// Blocks in the cache.
    pub blocks: u64,
    /// Layers of the model.
    pub layers: u64,
    /// 2 for keys and values, 1 for one of them or for MLA.
    pub kv: u64,
    /// Tokens in a block.
    pub tokens: u64,
    /// KV heads.
    pub heads: u64,
    /// Elements in a head's row.
    pub dim: u64,
}

impl Geometry {
    pub(crate) fn extent(&self, axis: Axis) -> u64 {
        [self.blocks, self.layers, self.kv, self.tokens, self.heads, self.dim][axis.index()]
    }
}
