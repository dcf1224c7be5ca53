//! From staged bytes to their destinations, as jobs for the planner that moves blocks.

use super::pieces::Piece;
use super::select::{Dim, Selection};
use super::tensors::Place;
use crate::error::{Result, try_push};
use crate::layout::{Axis, Dtype, Layout, Stride};
use crate::memory::{Buffer, Tier};
use crate::pipeline::slots::Slot;
use crate::plan;
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Memory, Op, Operand};
use crate::steps::kernel::Launcher;
use crate::steps::scaled;

/// The axes that stand for a tensor's loops, which have no meaning of their own. Further loops become further jobs.
const AXES: [Axis; 4] = [Axis::Layer, Axis::Kv, Axis::Head, Axis::Dim];

/// A loop nest from staged bytes into a buffer.
pub(super) struct Delivery<'a> {
    from: u64,
    buffer: &'a Buffer,
    to: u64,
    dims: Vec<Dim>,
    dtypes: (Dtype, Dtype),
    /// If so, `scaling.rs` delivers it.
    is_scaled: bool,
}

impl<'a> Delivery<'a> {
    /// A piece's moves, with those joined that continue one another on both sides, as small tensors mostly do.
    pub fn of(piece: &Piece, selections: &[Selection], place: impl Fn(usize) -> &'a Place) -> Vec<Self> {
        let mut deliveries = Vec::<Self>::new();
        for step in &piece.moves {
            let Place { buffer, offset } = place(step.entry);
            let dtypes = selections[step.entry].conversion.unwrap_or((Dtype::U8, Dtype::U8));
            let is_scaled = selections[step.entry].scale.is_some();
            let next =
                Self { from: step.from, buffer, to: offset + step.to, dims: step.dims.clone(), dtypes, is_scaled };
            if !deliveries.last_mut().is_some_and(|last| last.absorb(&next)) {
                deliveries.push(next);
            }
        }
        deliveries
    }

    fn absorb(&mut self, next: &Self) -> bool {
        let (Some(first), Some(second)) = (self.run(), next.run()) else { return false };
        let (from, to) = (self.dtypes.0.size(), self.dtypes.1.size());
        // Separate allocations may lie side by side, but one copy cannot span them.
        let continues = (self.dtypes, self.is_scaled, self.buffer.extent())
            == (next.dtypes, next.is_scaled, next.buffer.extent())
            && (self.from + first * from, self.to + first * to) == (next.from, next.to);
        if continues {
            self.dims = vec![Dim { extent: first + second, from, to }];
        }
        continues
    }

    /// The count of elements, if they are contiguous on both sides.
    fn run(&self) -> Option<u64> {
        let (from, to) = (self.dtypes.0.size(), self.dtypes.1.size());
        let grown = |run: u64, dim: &Dim| ((dim.from, dim.to) == (run * from, run * to)).then_some(run * dim.extent);
        self.dims.iter().rev().try_fold(1, grown)
    }

    /// Whether it only copies all `staged` bytes to one range of host memory, so that they can be read there.
    pub fn is_plain_copy_to_host(&self, staged: u64) -> bool {
        self.buffer.tier() != Tier::Device && self.dtypes.0 == Dtype::U8 && self.run() == Some(staged)
    }

    /// Of the first byte that it writes.
    pub fn address(&self) -> u64 {
        self.buffer.as_ptr() as u64 + self.to
    }

    /// What it writes.
    pub fn bytes(&self) -> u64 {
        self.dims.iter().map(|dim| dim.extent).product::<u64>() * self.dtypes.1.size()
    }

    /// Adds the jobs that do it, from bytes staged at `staged` in `slot`. One that has a scale adds none.
    pub fn add_jobs(&self, slot: &Slot, staged: u64, jobs: &mut Vec<Job>) -> Result<()> {
        if self.is_scaled {
            return Ok(());
        }
        self.split(&self.dims, slot, (staged + self.from, self.address()), jobs)
    }

    fn split(&self, dims: &[Dim], slot: &Slot, (from, address): (u64, u64), jobs: &mut Vec<Job>) -> Result<()> {
        if dims.len() > AXES.len() {
            let at = |index: u64| (from + index * dims[0].from, address + index * dims[0].to);
            return (0..dims[0].extent).try_for_each(|index| self.split(&dims[1..], slot, at(index), jobs));
        }
        let (src, dst) = (layout(self.dtypes.0, dims, |dim| dim.from)?, layout(self.dtypes.1, dims, |dim| dim.to)?);
        let tier = self.buffer.tier();
        let memory = Memory::Flat { address, device_address: (tier == Tier::Device).then_some(address), tier };
        let job = Job {
            op: Op::converting(&src, &dst),
            src: Operand::in_slot(plan::Selection::whole(src), slot, from),
            dst: Operand::new(plan::Selection::whole(dst), memory),
        };
        try_push(jobs, job, "parts of a tensor")
    }
}

/// Before an upload is accepted: loads the kernels that these selections need to reach the GPU. One run of bytes that
/// is not cast needs none.
pub(super) fn prepare<'a>(engine: &Engine, selections: impl Iterator<Item = &'a Selection>) -> Result<()> {
    let (mut prepared, mut has_scales) = (Vec::new(), false);
    let is_one_run = |selection: &Selection| matches!(selection.dims[..], [] | [Dim { from: 1, to: 1, .. }]);
    for selection in selections.filter(|selection| selection.conversion.is_some() || !is_one_run(selection)) {
        let dtypes = selection.conversion.unwrap_or((Dtype::U8, Dtype::U8));
        if selection.scale.is_some() {
            has_scales = true;
        } else if !prepared.contains(&dtypes) {
            prepared.push(dtypes);
            let (src, dst) = (Layout::dense(dtypes.0, &[(Axis::Dim, 1)])?, Layout::dense(dtypes.1, &[(Axis::Dim, 1)])?);
            let side = |layout| Operand::new(plan::Selection::whole(layout), Memory::Virtual);
            let sample = Job { op: Op::converting(&src, &dst), src: side(src), dst: side(dst) };
            Launcher::prepare(engine, &engine.enter()?, &sample)?;
        }
    }
    if has_scales { scaled::prepare(engine) } else { Ok(()) }
}

fn layout(dtype: Dtype, dims: &[Dim], stride: impl Fn(&Dim) -> u64) -> Result<Layout> {
    let named = AXES[AXES.len() - dims.len()..].iter().zip(dims);
    let strides = Vec::from_iter(named.map(|(&axis, dim)| Stride { axis, extent: dim.extent, bytes: stride(dim) }));
    Layout::from_strides(&strides, dtype, 0)
}
