//! Gathers the copies of a transfer that each want a few layers of what a backend reads as one, so that it reads once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::error::{Result, error, try_push};
use crate::layout::Axis;
use crate::schedule::task::Backend;
use crate::steps::job::{Job, Operand};

pub(super) struct SharedRead {
    pub backend: Arc<dyn Backend>,
    pub jobs: Vec<Job>,
    /// The copy and the stage of each job.
    pub owners: Vec<(u32, u32)>,
}

/// The cache, its grains of layers, the tokens, and the first id.
type Key = (usize, Range<u64>, Range<u64>, u64);

#[derive(Default)]
pub(super) struct SharedReads {
    pub reads: Vec<SharedRead>,
    /// The latest of `reads` with each key.
    places: Option<HashMap<Key, usize>>,
}

/// Whether the job goes into memory, and wants only a part of some grain of layers.
pub(super) fn reads_part_of_a_grain(job: &Job, grain: u64) -> bool {
    let Range { start, end } = job.src.selection.window.range(Axis::Layer);
    let ends_inside = !end.is_multiple_of(grain) && end < job.src.layout().extent(Axis::Layer);
    !job.dst.has_backend() && (!start.is_multiple_of(grain) || ends_inside)
}

fn have_same_ids(a: &Operand, b: &Operand) -> bool {
    a.selection.slots == b.selection.slots && a.selection.ids == b.selection.ids && a.tags == b.tags
}

impl SharedReads {
    pub fn add(&mut self, backend: Arc<dyn Backend>, job: Job, copy: u32, stage: u32) -> Result<()> {
        let (source, grain) = (&job.src.selection, backend.layer_grain(false));
        let layers = source.window.range(Axis::Layer);
        let grains = layers.start / grain..layers.end.div_ceil(grain);
        let key = (Arc::as_ptr(&backend).addr(), grains, source.window.range(Axis::Token), source.ids.get(0));
        let places = self.places.get_or_insert_default();
        let place = match places.get(&key) {
            Some(&place) if have_same_ids(&self.reads[place].jobs[0].src, &job.src) => place,
            _ => {
                places.try_reserve(1).map_err(|_| error!(OutOfMemory, "out of memory for the list of copies"))?;
                try_push(&mut self.reads, SharedRead { backend, jobs: Vec::new(), owners: Vec::new() }, "copies")?;
                places.insert(key, self.reads.len() - 1);
                self.reads.len() - 1
            }
        };
        try_push(&mut self.reads[place].jobs, job, "copies")?;
        try_push(&mut self.reads[place].owners, (copy, stage), "copies")
    }
}
