//! A checked copy, fill or scan: what every step takes.

use std::sync::Arc;

use crate::codec::format::{Areas, Keeping};
use crate::cuda::Device;
use crate::error::Result;
use crate::layout::{Axis, Layout};
use crate::memory::{Apart, Bound, Buffer, OverflowHeap, Tier};
use crate::numeric::checksum::Sum;
use crate::numeric::pattern::Pattern;
use crate::pipeline::slots::Slot;
use crate::plan::{
    self, Direction, Facts, IdList, Nest, Nesting, Packing, SRC, Selection, Setting, Spans, Tiling, Window,
};
use crate::sync::Mutex;

/// A slot of the ring takes whole sheets.
pub(crate) const LARGEST_CARRIED_SHEET: u64 = 16 << 20;

/// What an operand's layout is laid over.
#[derive(Clone)]
pub(crate) enum Memory {
    Cache(Arc<Bound>),
    /// One piece of memory inside one allocation or registration. Whoever makes the job keeps it alive.
    Flat {
        address: u64,
        device_address: Option<u64>,
        tier: Tier,
    },
    /// Buffers whose addresses are in a table that only the GPU reads. They count as device memory.
    Table(u64),
    /// None: an "address" is a place in a fill's pattern or in a checksum's stream.
    Virtual,
}

impl Memory {
    fn within(buffer: &Buffer, offset: u64) -> Self {
        let extent = buffer.extent();
        let device_address = extent.device_address.map(|address| address + offset);
        Self::Flat { address: extent.address + offset, device_address, tier: extent.tier }
    }
}

/// One side of a job.
#[derive(Clone)]
pub(crate) struct Operand {
    pub selection: Selection,
    pub memory: Memory,
    /// One for each id, for a backend that keeps them.
    pub tags: Option<Arc<Vec<u64>>>,
    /// How the memory holds the layout's sheets as packets, if it does. No element is at the layout's address then.
    pub packets: Option<Keeping>,
}

impl Operand {
    pub fn new(selection: Selection, memory: Memory) -> Self {
        Self { selection, memory, tags: None, packets: None }
    }

    /// `selection` laid over a buffer of ours, from `offset` on.
    pub fn within(selection: Selection, buffer: &Buffer, offset: u64) -> Self {
        let extent = buffer.extent();
        assert!(offset + selection.layout.buffer_bytes() <= extent.bytes && extent.seams.is_empty());
        Self::new(selection, Memory::within(buffer, offset))
    }

    /// The same for a slot.
    pub fn in_slot(selection: Selection, slot: &Slot, offset: u64) -> Self {
        assert!(offset + selection.layout.buffer_bytes() <= slot.capacity());
        let (buffer, start) = slot.place();
        Self::within(selection, buffer, start + offset)
    }

    pub fn layout(&self) -> &Layout {
        &self.selection.layout
    }

    pub fn cache(&self) -> Option<&Bound> {
        if let Memory::Cache(cache) = &self.memory { Some(cache) } else { None }
    }

    /// Whether its bytes are in a file or another process.
    pub fn has_backend(&self) -> bool {
        self.cache().is_some_and(|cache| cache.backend.is_some())
    }

    pub fn tier(&self) -> Option<Tier> {
        match &self.memory {
            Memory::Cache(cache) => Some(cache.tier),
            Memory::Flat { tier, .. } => Some(*tier),
            Memory::Table(_) => Some(Tier::Device),
            Memory::Virtual => None,
        }
    }

    /// The address of each buffer, for the CPU and for plain copies.
    pub fn bases(&self) -> &[u64] {
        match &self.memory {
            Memory::Cache(cache) => cache.placement.bases(),
            Memory::Flat { address, .. } => std::slice::from_ref(address),
            Memory::Table(_) => &[],
            Memory::Virtual => &[0],
        }
    }

    /// The same for kernels, where they can reach the memory.
    pub(super) fn device_bases(&self) -> Option<&[u64]> {
        match &self.memory {
            Memory::Cache(cache) => cache.device_bases.as_deref(),
            Memory::Flat { device_address, .. } => device_address.as_ref().map(std::slice::from_ref),
            Memory::Table(_) | Memory::Virtual => Some(self.bases()),
        }
    }

    fn narrow(&self, part: &Window) -> Self {
        Self { selection: self.selection.narrow(part), memory: self.memory.clone(), tags: self.tags.clone(), ..*self }
    }

    pub fn is_packed(&self) -> bool {
        self.packets.is_some()
    }

    /// Where its packets lie, if it is packed.
    pub fn areas(&self) -> Option<Areas> {
        Areas::of(self.layout(), self.packets?)
    }

    /// Where its blocks lie, if it is packed and each has memory of its own.
    pub fn apart(&self) -> Option<&Apart> {
        self.cache()?.apart.as_ref()
    }

    /// What shares out its room, if it is a pool with a budget that this process writes.
    pub fn overflow_heap(&self) -> Option<&OverflowHeap> {
        self.cache()?.overflow_heap.as_ref()
    }

    /// What a copy engine or a network carries of it: all, or if it is packed the primary places of the sheets that it
    /// reaches. It must have block ids then.
    pub fn carried(&self) -> Result<Self> {
        let Some(areas) = self.areas() else { return Ok(self.clone()) };
        let (Selection { ids, window, .. }, positions) = (&self.selection, self.selection.positions());
        let (layout, memory) = match self.apart() {
            Some(Apart { primaries, .. }) => (primaries.layout.clone(), Memory::Cache(primaries.clone())),
            None => (areas.primary_layout()?, self.memory.clone()),
        };
        let mut selection = Selection::new(layout, ids.clone(), false);
        selection.window = selection.window.with(Axis::Token, positions.start as u64..positions.end as u64);
        for axis in [Axis::Layer, Axis::Kv, Axis::Head] {
            selection.window = selection.window.with(axis, window.range(axis));
        }
        Ok(Self::new(selection, memory))
    }

    /// Whether it is packed, and names all of each sheet that it reaches.
    pub fn has_whole_sheets(&self) -> bool {
        let (window, per_block) = (&self.selection.window, self.layout().extent(Axis::Token));
        let tokens = window.range(Axis::Token);
        let has_whole_blocks = tokens.start.is_multiple_of(per_block) && tokens.end.is_multiple_of(per_block);
        let has_whole_tokens = window.count(Axis::Dim) == self.layout().extent(Axis::Dim);
        self.is_packed() && self.has_block_ids() && has_whole_blocks && has_whole_tokens
    }

    /// Whether it names so much of its blocks that carrying them whole wastes little.
    fn wants_most_of_its_blocks(&self) -> bool {
        let reached = self.selection.positions().len() as u64 * self.selection.tokens_per_id();
        self.has_block_ids() && self.selection.window.count(Axis::Token) >= reached - reached / 4
    }

    /// Cuts it into tiles that each reach at most `sheets` of its sheets. It must have block ids.
    pub fn tiling_of_sheets(&self, sheets: u64) -> Tiling {
        let (selection, layout) = (&self.selection, self.layout());
        // A tiling measures a window inside one block by its own tokens.
        let is_in_one_block = selection.positions().len() == 1;
        let tokens = if is_in_one_block { selection.window.count(Axis::Token) } else { layout.extent(Axis::Token) };
        Tiling::new(selection, sheets * tokens * layout.extent(Axis::Dim) * layout.dtype().size())
    }

    /// `selection` laid over a slot that holds the selection's layout as packets.
    pub fn packed_in_slot(selection: Selection, slot: &Slot, keeping: Keeping) -> Self {
        assert!(Areas::of(&selection.layout, keeping).is_some_and(|areas| areas.bytes() <= slot.capacity()));
        let (buffer, start) = slot.place();
        Self { packets: Some(keeping), ..Self::new(selection, Memory::within(buffer, start)) }
    }

    /// Whether it names blocks, and not some of their tokens by slot.
    pub fn has_block_ids(&self) -> bool {
        self.selection.tokens_per_id() == self.layout().extent(Axis::Token)
    }
}

/// What a job does with each run.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    Copy,
    /// The scale of the window's first (layer, kv) is `scales[first]`; a layer and a kv move on by `steps`.
    Cast {
        scales: Arc<[f32]>,
        first: u64,
        steps: [u64; 2],
    },
    /// The source is virtual, or for a constant anything of the right shape.
    Fill(Pattern),
    /// Adds to a total for each position of the destination, which is virtual. With a pattern, a total is 0 unless
    /// a byte differs from it. Without, it is the checksum's sum.
    Scan {
        pattern: Option<Pattern>,
        totals: Arc<Mutex<Vec<Sum>>>,
    },
}

impl Op {
    /// A copy from `src` to `dst` elements, which converts with a scale of 1 if they differ.
    pub fn converting(src: &Layout, dst: &Layout) -> Self {
        if src.dtype() == dst.dtype() {
            Self::Copy
        } else {
            Self::Cast { scales: Arc::new([1.0]), first: 0, steps: [0; 2] }
        }
    }
}

/// Two operands of one shape, and what to do between them.
#[derive(Clone)]
pub(crate) struct Job {
    pub op: Op,
    pub src: Operand,
    pub dst: Operand,
}

impl Job {
    /// All of the job, in its own coordinates, which start at 0 on every axis.
    pub fn window(&self) -> Window {
        self.src.selection.window.at_origin()
    }

    /// The part that `part`, in the job's own coordinates, covers.
    pub fn narrow(&self, part: &Window) -> Self {
        let mut op = self.op.clone();
        if let Op::Cast { first, steps, .. } = &mut op {
            *first += part.start(Axis::Layer) * steps[0] + part.start(Axis::Kv) * steps[1];
        }
        Self { op, src: self.src.narrow(part), dst: self.dst.narrow(part) }
    }

    /// The two steps of the job through `staging`, which has the dtype of side `like`. That side's step is a copy.
    pub fn through(self, staging: Operand, like: usize) -> [Self; 2] {
        let (first, second) = if like == SRC { (Op::Copy, self.op) } else { (self.op, Op::Copy) };
        [Self { op: first, src: self.src, dst: staging.clone() }, Self { op: second, src: staging, dst: self.dst }]
    }

    pub fn operands(&self) -> [&Operand; 2] {
        [&self.src, &self.dst]
    }

    pub fn selections(&self) -> [&Selection; 2] {
        [&self.src.selection, &self.dst.selection]
    }

    /// The payload, as the destination holds it.
    pub fn bytes(&self) -> u64 {
        self.dst.selection.bytes()
    }

    pub fn nests(&self, nesting: Nesting) -> Result<Vec<Nest>> {
        plan::nests(self.selections(), nesting, if let Op::Cast { steps, .. } = self.op { steps } else { [0; 2] })
    }

    pub fn direction(&self) -> Direction {
        let (src, dst) = (self.src.tier(), self.dst.tier());
        match (src.or(dst) == Some(Tier::Device), dst.or(src) == Some(Tier::Device)) {
            (false, false) => Direction::Host,
            (false, true) => Direction::Up,
            (true, false) => Direction::Down,
            (true, true) => Direction::Local,
        }
    }

    pub fn has_device_ids(&self) -> bool {
        self.selections().iter().any(|side| side.ids.on_device())
    }

    /// Cuts the job wherever its source's slots do not follow one another in a block, and names each part by its block.
    pub fn runs_of_slots(&self) -> impl Iterator<Item = Self> {
        let (slots, count, mut start) = (&self.src.selection, self.window().count(Axis::Token), 0);
        let place = |token: u64| slots.locate(slots.window.start(Axis::Token) + token);
        std::iter::from_fn(move || {
            let (block, first) = (start < count).then(|| place(start))?;
            let end = (start..count).find(|&token| place(token) != (block, first + token - start)).unwrap_or(count);
            let mut part = self.narrow(&self.window().with(Axis::Token, start..end));
            let run = &mut part.src.selection;
            (run.ids, run.slots) = (IdList::Counting { first: block, count: 1 }, false);
            run.window = run.window.with(Axis::Token, first..first + end - start);
            start = end;
            Some(part)
        })
    }

    pub fn has_packed_side(&self) -> bool {
        self.src.is_packed() || self.dst.is_packed()
    }

    /// Whether it only finds out how long its packets would be.
    pub fn is_a_measure(&self) -> bool {
        self.dst.packets == Some(Keeping::Headers)
    }

    /// What the choice of a route between two memories depends on.
    pub fn facts(&self, device: Option<&Device>, setting: Setting) -> Result<Facts> {
        let direction = self.direction();
        let host = self.operands()[direction.host_side()];
        let (is_packed, element_bytes) = (self.has_packed_side(), host.layout().dtype().size());
        let packing = match host.areas() {
            _ if !is_packed => Packing::None,
            Some(areas)
                if direction.crosses_the_link()
                    && host.wants_most_of_its_blocks()
                    && !self.is_a_measure()
                    && areas.sheet_bytes <= LARGEST_CARRIED_SHEET =>
            {
                Packing::Sheets
            }
            _ => Packing::Scattered,
        };
        let carried = (packing == Packing::Sheets).then(|| host.carried()).transpose()?;
        let host = &carried.as_ref().unwrap_or(host).selection;
        let nests = self.nests(Nesting::Any)?;
        let spans = match device {
            Some(device) if direction.crosses_the_link() && packing != Packing::Scattered => {
                Spans::of(host, device.has_batch_copy)?
            }
            _ => Spans::default(),
        };
        Ok(Facts {
            direction,
            reachable: device.is_some()
                && (!is_packed || direction.crosses_the_link())
                && self.operands().iter().all(|side| side.device_bases().is_some()),
            packing,
            verbatim: !is_packed && matches!(self.op, Op::Copy | Op::Fill(Pattern::Constant(_))),
            device_tables: self.has_device_ids()
                || self.operands().iter().any(|side| matches!(side.memory, Memory::Table(_))),
            bytes: host.bytes(),
            whole_bytes: host.bytes(),
            run_bytes: nests.iter().map(|nest| nest.run).max().unwrap_or(0) * element_bytes,
            runs: nests.iter().map(Nest::runs).sum(),
            spans,
            setting,
        })
    }
}
