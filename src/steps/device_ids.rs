//! Ids that the caller keeps on the GPU, for routes that must know them on the host.

use std::sync::Arc;

use super::engine::Engine;
use super::job::{Job, Operand};
use crate::cuda::{Entered, Stream};
use crate::error::{Error, Result, error, require, try_vec};
use crate::layout::Axis;
use crate::memory::{Detector, Tier};
use crate::plan::{IdList, Selection};

const PADDING: i64 = -1;

/// A job whose ids have been brought to the host.
pub(crate) struct Fetched {
    job: Job,
    /// Each side's ids as they were on the GPU, padding and bad ones too.
    ids: [Option<Vec<i64>>; 2],
}

/// A stretch of such a job.
pub(crate) enum Stretch<'a> {
    /// Tokens whose ids are good on both sides.
    Good(&'a Job),
    /// A destination position that an id out of range fails.
    Bad(usize, Error),
}

impl Engine {
    /// Checks that the GPU can read the ids, and gives their address for kernels.
    pub fn check_device_ids(&self, address: u64, count: u64, wide: bool) -> Result<u64> {
        if count == 0 {
            return Ok(0);
        }
        let (gpu, width) = (self.enter()?, if wide { 8 } else { 4 });
        require!(address.is_multiple_of(width), "the ids at {address:#x} are not aligned to their {width} bytes");
        let extent = Detector::new(Some(&gpu)).detect(address, count * width, None)?;
        let readable = extent.device.is_none_or(|holder| holder == gpu.device.ordinal);
        extent.device_address.filter(|_| readable).ok_or_else(|| {
            let place = if extent.tier == Tier::Device { "on another GPU" } else { "in pageable host memory" };
            error!(InvalidArgument, "the ids are said to be on the device, but are {place}")
        })
    }

    /// The ids as they are once the work now queued on `after` is done.
    pub fn fetch_ids(&self, gpu: &Entered<'_>, ids: &IdList, after: Option<Stream>) -> Result<Option<Vec<i64>>> {
        let &IdList::Device { address, count, wide } = ids else { return Ok(None) };
        let mut fetched = try_vec::<i64>(count as usize, "ids")?;
        fetched.resize(count as usize, 0);
        after.map_or(Ok(()), |stream| gpu.record(stream)?.wait(Some(gpu)))?;
        let bytes = count * if wide { 8 } else { 4 };
        // Pinned ids may lie in several registrations, which one copy cannot span.
        let (seams, mut start) = (Detector::new(Some(gpu)).detect(address, bytes, None)?.seams, address);
        for end in seams.into_iter().chain([address + bytes]) {
            // SAFETY: the ids were checked to be readable, and the vector has room for wide ones.
            unsafe { self.copy_now(gpu, fetched.as_mut_ptr() as u64 + (start - address), start, end - start) }?;
            start = end;
        }
        if !wide {
            for index in (0..fetched.len()).rev() {
                fetched[index] = i64::from((fetched[index / 2] >> (32 * (index % 2))) as i32);
            }
        }
        Ok(Some(fetched))
    }

    /// Brings both sides' ids to the host.
    pub fn fetch_job(&self, gpu: &Entered<'_>, mut job: Job, after: Option<Stream>) -> Result<Fetched> {
        let fetched =
            [self.fetch_ids(gpu, &job.src.selection.ids, after)?, self.fetch_ids(gpu, &job.dst.selection.ids, after)?];
        for (operand, ids) in [&mut job.src, &mut job.dst].into_iter().zip(&fetched) {
            ids.as_ref().map_or(Ok(()), |ids| adopt(operand, ids))?;
        }
        Ok(Fetched { job, ids: fetched })
    }
}

impl Fetched {
    /// Cuts out the tokens that a kernel would skip, and visits the rest and the failures in order.
    pub fn each_stretch(&self, mut visit: impl FnMut(Stretch<'_>) -> Result<()>) -> Result<()> {
        let Self { job, ids: fetched } = self;
        let (whole, sides) = (job.window(), job.selections());
        let (mut start, mut token, count) = (0, 0, whole.count(Axis::Token));
        while token < count {
            let at = sides.map(|side| side.window.start(Axis::Token) + token);
            let positions = [0, 1].map(|side| (at[side] / sides[side].tokens_per_id()) as usize);
            let left = [0, 1].map(|side| sides[side].tokens_per_id() - at[side] % sides[side].tokens_per_id());
            let ids = [0, 1].map(|side| fetched[side].as_ref().map_or(0, |ids| ids[positions[side]]));
            let limits = sides.map(|side| Selection::id_limit(&side.layout, side.slots));
            let next = count.min(token + left[0].min(left[1]));
            let bad = (0..2).find(|&side| ids[side] as u64 >= limits[side]);
            let end = if bad.is_some() { token } else { next };
            if (bad.is_some() || next == count) && start < end {
                visit(Stretch::Good(&job.narrow(&whole.with(Axis::Token, start..end))))?;
            }
            if let Some(side) = bad {
                start = next;
                if !ids.contains(&PADDING) {
                    let unit = if sides[side].slots { "slots" } else { "blocks" };
                    let name = format!("{}_{unit}", ["src", "dst"][side]);
                    let error = IdList::out_of_range(&name, positions[side], ids[side], limits[side], unit);
                    visit(Stretch::Bad(positions[1], error))?;
                }
            }
            token = next;
        }
        Ok(())
    }
}

/// Gives an operand its fetched ids. Bad ones become 0, and are never reached.
fn adopt(operand: &mut Operand, ids: &[i64]) -> Result<()> {
    let limit = Selection::id_limit(operand.layout(), operand.selection.slots);
    let mut adopted = try_vec(ids.len(), "ids")?;
    adopted.extend(ids.iter().map(|&id| if (id as u64) < limit { id as u32 } else { 0 }));
    operand.selection.ids = IdList::Host(Arc::new(adopted));
    Ok(())
}
