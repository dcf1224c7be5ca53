//! Host memory in which each block lies wherever its keeper found room, as one side of a job.

use std::sync::Arc;

use crate::codec::format::{Areas, Keeping, sheet_layout};
use crate::error::{Result, error, try_collect};
use crate::layout::{Axis, Layout};
use crate::memory::{Apart, Bound, Buffer, Release, Releaser, tail};
use crate::plan::Selection;
use crate::steps::job::{Memory, Operand};

/// A buffer, and an offset in it.
pub(crate) type Place<'a> = (&'a Buffer, u64);

/// All of some blocks, each of which has the sheets of one block of `like`. The caller keeps their buffers until
/// `release` runs.
///
/// Each block has two places. With `keeping` they are its two areas, and otherwise the first has its values.
pub(crate) fn operand(
    like: &Layout,
    keeping: Option<Keeping>,
    blocks: &[[Place<'_>; 2]],
    release: Option<Release>,
) -> Result<Operand> {
    let count = blocks.len() as u64;
    let sheets = sheet_layout(like.dtype(), |axis| if axis == Axis::Block { count } else { like.extent(axis) })?;
    let mut bound = match keeping {
        Some(keeping) => packed(&sheets, keeping, blocks)?,
        None => with_a_buffer_each(&sheets, blocks)?,
    };
    bound.release = Releaser::new(release);
    let selection = Selection::whole(bound.layout.clone());
    Ok(Operand { packets: keeping, ..Operand::new(selection, Memory::Cache(Arc::new(bound))) })
}

/// `dense` has its blocks outermost.
fn with_a_buffer_each(dense: &Layout, blocks: &[[Place<'_>; 2]]) -> Result<Bound> {
    let mut strides = dense.strides().to_vec();
    strides[0].bytes = 0;
    let layout = Layout::from_strides(&strides, dense.dtype(), 1)?;
    Bound::new(&layout, blocks.iter().map(|&[(buffer, offset), _]| tail(buffer, offset, &layout)))
}

fn packed(sheets: &Layout, keeping: Keeping, blocks: &[[Place<'_>; 2]]) -> Result<Bound> {
    let areas = Areas::of(sheets, keeping).ok_or_else(|| error!(Internal, "blocks that are kept raw have packets"))?;
    let primaries = with_a_buffer_each(&areas.primary_layout()?, blocks)?;
    let on_host = |(buffer, offset): Place<'_>| buffer.extent().address + offset;
    let on_device = |(buffer, offset): Place<'_>| buffer.extent().device_address.unwrap_or_default() + offset;
    let is_reachable = blocks.iter().flatten().all(|(buffer, _)| buffer.extent().device_address.is_some());
    // No step looks at the one base of such a cache, but each asks whether it has one.
    let mut bound = Bound::bare(sheets, primaries.tier, vec![0])?;
    bound.device_bases = is_reachable.then(|| vec![0]);
    bound.packets = Some(keeping);
    bound.apart = Some(Apart {
        areas: try_collect(blocks.iter().map(|places| places.map(on_host)), "blocks")?.into(),
        device_areas: try_collect(blocks.iter().map(|places| places.map(on_device)), "blocks")?,
        primaries: Arc::new(primaries),
    });
    Ok(bound)
}
