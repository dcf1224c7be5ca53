//! The kinds of work that a part of a transfer can be.

use std::ops::Range;
use std::sync::Arc;

use super::task::{Task, WorkQueue};
use crate::memory::Bound;
use crate::steps::gpu::GpuJob;
use crate::transfer::parts::Work;

#[derive(Clone)]
pub(crate) enum PartWork {
    Host(Arc<dyn Task>),
    Gpu(Arc<GpuJob>),
    /// One piece that the submitting thread has put on a stream by itself.
    Queued {
        positions: usize,
        _kept: Kept,
    },
    /// Stands for ids that were out of range.
    Nothing,
}

/// What must live until work on a stream is done.
#[derive(Clone)]
pub(crate) enum Kept {
    Caches { _caches: [Arc<Bound>; 2] },
    Other { _value: Arc<dyn Send + Sync> },
}

impl PartWork {
    pub fn as_gpu(&self) -> Option<&Arc<GpuJob>> {
        if let Self::Gpu(job) = self { Some(job) } else { None }
    }

    pub(super) fn queue(&self) -> Option<WorkQueue> {
        match self {
            Self::Host(task) => Some(task.queue()),
            Self::Gpu(job) => Some(WorkQueue::of_gpu(job.direction())),
            Self::Queued { .. } | Self::Nothing => None,
        }
    }
}

impl Work for PartWork {
    fn pieces(&self) -> usize {
        match self {
            Self::Host(task) => task.pieces(),
            Self::Gpu(job) => job.pieces(),
            Self::Queued { .. } => 1,
            Self::Nothing => 0,
        }
    }

    fn positions(&self, job: usize, pieces: Range<usize>) -> Range<usize> {
        match self {
            Self::Host(task) => task.positions(job, pieces),
            Self::Gpu(job) => job.positions(pieces),
            Self::Queued { positions, .. } => 0..*positions,
            Self::Nothing => 0..0,
        }
    }

    fn link_bytes(&self) -> Option<u64> {
        self.as_gpu().map(|job| job.link_bytes())
    }
}
