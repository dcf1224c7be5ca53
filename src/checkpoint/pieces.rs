//! Cutting an upload into pieces that each fit a staging slot. Pure.
//!
//! Pieces are worked out from their number when they are run, so a schedule's size follows the count of tensors and
//! not of bytes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::select::{Dim, Selection};
use crate::error::{Result, try_vec};

/// A gap at least this wide is skipped, and a narrower one is read through: one more system call costs about as much
/// as copying a few pages, and direct reads round up to pages at both ends.
const SKIP_BYTES: u64 = 8 << 10;

/// Bounds the time that a piece of very short runs or very small tensors takes, so that it spreads over threads and can be cancelled.
const MAX_PARTS: u64 = 1024;

/// Reads of equal length from one file, which lie end to end once staged.
#[derive(Debug)]
pub(super) struct Reads {
    pub shard: usize,
    pub offsets: Vec<u64>,
    pub length: u64,
}

impl Reads {
    pub fn bytes(&self) -> u64 {
        self.offsets.len() as u64 * self.length
    }

    /// From the first byte of the first to the end of the last.
    pub fn span(&self) -> Range<u64> {
        self.offsets[0]..self.offsets[self.offsets.len() - 1] + self.length
    }
}

/// A loop nest from staged bytes to an entry's destination.
#[derive(Debug)]
pub(super) struct Move {
    pub entry: usize,
    /// From the first staged byte.
    pub from: u64,
    /// From the entry's first destination byte.
    pub to: u64,
    pub dims: Vec<Dim>,
}

#[derive(Debug)]
pub(super) struct Piece {
    pub reads: Reads,
    pub moves: Vec<Move>,
}

/// How one selection divides: loops outside `level` take one step a piece, and loop `level` takes `steps`.
#[derive(Clone, Copy, Debug)]
struct Cut {
    level: usize,
    steps: u64,
}

#[derive(Debug)]
enum Group {
    /// One piece: a range of the file that holds these positions of `order`.
    Shared { members: Range<usize>, window: Range<u64> },
    /// The pieces of the entry at one position of `order`.
    Alone { position: usize, cut: Cut },
}

/// The pieces of a batch, numbered in the order of the files' bytes.
#[derive(Debug)]
pub(super) struct Schedule {
    /// The entries that are not empty, by file and offset.
    order: Vec<usize>,
    /// Each with the number of its first piece.
    groups: Vec<(u64, Group)>,
    pub pieces: u64,
    /// How many pieces read each shard that any reads.
    pub pieces_of_shard: BTreeMap<usize, u64>,
}

impl Schedule {
    /// No piece stages more than `capacity` bytes, which must hold the widest element.
    pub fn new(selections: &[Selection], capacity: u64) -> Result<Self> {
        let mut order = try_vec(selections.len(), "entries")?;
        order.extend((0..selections.len()).filter(|&entry| selections[entry].bytes > 0));
        order.sort_unstable_by_key(|&entry| (selections[entry].shard, selections[entry].offset, entry));
        let mut groups: Vec<(u64, Group)> = try_vec(order.len(), "entries")?;
        let mut pieces_of_shard = BTreeMap::new();
        let mut count = 0;
        for (position, &entry) in order.iter().enumerate() {
            let selection = &selections[entry];
            let (read_level, length) = read_level(selection, &selection.dims);
            let (group, pieces) = if read_level == 0 && length <= capacity {
                let bytes = selection.offset..selection.offset + length;
                if let Some((_, Group::Shared { members, window })) = groups.last_mut()
                    && selections[order[members.start]].shard == selection.shard
                    && (members.len() as u64) < MAX_PARTS
                    && bytes.start < window.end + SKIP_BYTES
                    && bytes.end - window.start <= capacity
                    && (bytes.start - window.start).is_multiple_of(selection.unit().0)
                {
                    (members.end, window.end) = (position + 1, window.end.max(bytes.end));
                    continue;
                }
                (Group::Shared { members: position..position + 1, window: bytes }, 1)
            } else {
                let cut = Cut::new(selection, capacity);
                (Group::Alone { position, cut }, cut.pieces(selection))
            };
            groups.push((count, group));
            count += pieces;
            *pieces_of_shard.entry(selection.shard).or_default() += pieces;
        }
        Ok(Self { order, groups, pieces: count, pieces_of_shard })
    }

    fn group(&self, piece: u64) -> &(u64, Group) {
        &self.groups[self.groups.partition_point(|group| group.0 <= piece) - 1]
    }

    /// The positions, in the order of the files, of the entries that some `pieces` write any part of.
    pub fn positions(&self, pieces: Range<u64>) -> Range<usize> {
        let of = |piece| match &self.group(piece).1 {
            Group::Shared { members, .. } => members.clone(),
            Group::Alone { position, .. } => *position..position + 1,
        };
        of(pieces.start).start..of(pieces.end - 1).end
    }

    /// Piece `number` of the selections that the schedule was made from.
    pub fn piece(&self, selections: &[Selection], number: u64) -> Piece {
        let (first, group) = self.group(number);
        match group {
            Group::Alone { position, cut } => {
                let entry = self.order[*position];
                cut.piece(&selections[entry], entry, number - first)
            }
            Group::Shared { members, window } => {
                let members = &self.order[members.clone()];
                let whole = |&entry: &usize| {
                    let Selection { offset, dims, .. } = &selections[entry];
                    Move { entry, from: offset - window.start, to: 0, dims: dims.clone() }
                };
                let shard = selections[members[0]].shard;
                let reads = Reads { shard, offsets: vec![window.start], length: window.end - window.start };
                Piece { reads, moves: members.iter().map(whole).collect() }
            }
        }
    }
}

/// How many of the outer `dims` step from one read to the next, and the length of a read, which spans the rest.
fn read_level(selection: &Selection, dims: &[Dim]) -> (usize, u64) {
    let mut length = selection.unit().0;
    for (level, dim) in dims.iter().enumerate().rev() {
        if dim.from - length >= SKIP_BYTES {
            return (level + 1, length);
        }
        length += (dim.extent - 1) * dim.from;
    }
    (0, length)
}

impl Cut {
    /// Takes whole loops from the inside while they fit, then as many steps of the next as do.
    fn new(selection: &Selection, capacity: u64) -> Self {
        let (read_level, _) = read_level(selection, &selection.dims);
        let (mut staged, mut reads) = (selection.unit().0, 1);
        let mut cut = Self { level: 0, steps: 1 };
        for (level, dim) in selection.dims.iter().enumerate().rev() {
            let skips = level < read_level;
            let pitch = if skips { staged } else { dim.from };
            let fitting = ((capacity - staged) / pitch + 1).min(if skips { MAX_PARTS / reads } else { u64::MAX });
            cut = Self { level, steps: fitting.min(dim.extent) };
            if fitting < dim.extent {
                break;
            }
            staged += (dim.extent - 1) * pitch;
            reads *= if skips { dim.extent } else { 1 };
        }
        cut
    }

    fn pieces(self, selection: &Selection) -> u64 {
        let outer: u64 = selection.dims[..self.level].iter().map(|dim| dim.extent).product();
        outer * selection.dims[self.level].extent.div_ceil(self.steps)
    }

    fn piece(self, selection: &Selection, entry: usize, number: u64) -> Piece {
        let mut dims = selection.dims[self.level..].to_vec();
        let per_row = dims[0].extent.div_ceil(self.steps);
        let first = number % per_row * self.steps;
        let (mut offset, mut to) = (selection.offset + first * dims[0].from, first * dims[0].to);
        dims[0].extent = self.steps.min(dims[0].extent - first);
        let mut row = number / per_row;
        for dim in selection.dims[..self.level].iter().rev() {
            offset += row % dim.extent * dim.from;
            to += row % dim.extent * dim.to;
            row /= dim.extent;
        }

        let (read_level, length) = read_level(selection, &dims);
        let mut offsets = vec![offset];
        for dim in dims[..read_level].iter_mut().rev() {
            let inner = offsets.len();
            for index in inner..inner * dim.extent as usize {
                offsets.push(offsets[index - inner] + dim.from);
            }
            dim.from = inner as u64 * length;
        }
        let reads = Reads { shard: selection.shard, offsets, length };
        Piece { reads, moves: vec![Move { entry, from: 0, to, dims }] }
    }
}
