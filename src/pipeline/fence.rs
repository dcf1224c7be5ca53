//! The end of work that has been started, wherever it runs.

use crate::cuda::{Entered, Event, Stream};
use crate::error::Result;

/// Work that a disk or a peer is doing.
pub(crate) trait Completion: Send {
    /// Whether [`Self::wait`] would return at once.
    fn is_done(&mut self) -> bool;

    fn wait(&mut self) -> Result<()>;
}

#[derive(Default)]
#[must_use]
pub(crate) enum Fence {
    #[default]
    Passed,
    Gpu(Event),
    Io(Box<dyn Completion>),
}

impl Fence {
    /// Whether the work is over. If so, the fence becomes `Passed`, and a failure of the work is told this once.
    pub fn poll(&mut self, gpu: Option<&Entered<'_>>) -> Result<bool> {
        let is_over = match (&mut *self, gpu) {
            (Self::Passed, _) => return Ok(true),
            (Self::Gpu(event), Some(gpu)) => event.is_done(gpu)?,
            (Self::Gpu(event), None) => event.was_seen_done(),
            (Self::Io(completion), _) => completion.is_done(),
        };
        if is_over {
            self.wait(gpu)?;
        }
        Ok(is_over)
    }

    /// Waits for the work, after which the fence is `Passed`.
    pub fn wait(&mut self, gpu: Option<&Entered<'_>>) -> Result<()> {
        match std::mem::take(self) {
            Self::Passed => Ok(()),
            Self::Gpu(event) => event.wait(gpu),
            Self::Io(mut completion) => completion.wait(),
        }
    }

    /// Holds later work on `stream`, which is one of ours, until the fence. The host waits only for I/O.
    pub fn hold(&mut self, gpu: &Entered<'_>, stream: Stream) -> Result<()> {
        match self {
            Self::Gpu(event) if event.is_on(stream) => Ok(()),
            Self::Gpu(event) => gpu.hold(stream, event),
            _ => self.wait(Some(gpu)),
        }
    }
}
