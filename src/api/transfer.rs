//! The handle of a submitted transfer.

use std::fmt;
use std::os::fd::OwnedFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use crate::cuda::Stream;
use crate::error::{Error, ErrorKind, Result, error};
use crate::schedule::progress::{End, Progress};

/// What a transfer came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferInfo {
    /// The payload that arrived, as the destinations hold it.
    pub arrived_bytes: u64,
    /// From the submit until its first piece started or was queued on the GPU, or until its end if none did.
    pub queued: Duration,
    /// From then until its end was seen.
    pub running: Duration,
}

/// Copies that were submitted together. It keeps their caches alive until it ends.
///
/// Dropping it neither waits nor cancels, except that stages which are still held are cancelled. A transfer that was
/// captured into a graph refuses every call.
#[must_use = "only a wait tells whether the blocks arrived"]
pub struct Transfer(Option<Arc<Progress>>);

// No panic leaves its state half changed, and options that name a transfer must stay unwind safe.
impl UnwindSafe for Transfer {}
impl RefUnwindSafe for Transfer {}

impl Transfer {
    pub(crate) fn running(progress: Arc<Progress>) -> Self {
        Self(Some(progress))
    }

    pub(super) fn captured() -> Self {
        Self(None)
    }

    pub(crate) fn progress(&self) -> Result<&Arc<Progress>> {
        let progress = self.0.as_ref().ok_or_else(|| {
            error!(Unsupported, "the transfer was captured into a graph; wait for the stream that replays it")
        })?;
        progress.engine().check_process().map(|()| progress)
    }

    /// `false` while it is in flight, `true` once everything has arrived, or its error once it has ended otherwise.
    pub fn poll(&self) -> Result<bool> {
        self.progress()?.poll_end().map_or(Ok(false), |end| end.result.map(|()| true))
    }

    /// Waits for the end, and fails if any position did not arrive. A `Timeout` is not an end.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.progress()?.wait(timeout)
    }

    /// Holds later work on `stream` until everything has arrived. It returns the failures known by then.
    ///
    /// The host waits, for `timeout` at most, until the last GPU step is queued.
    pub fn wait_stream(&self, stream: Stream, timeout: Option<Duration>) -> Result<()> {
        self.progress()?.hold_stream(None, stream, timeout)
    }

    /// Lets a held stage go: after the work now queued on a stream, or with `None` at once.
    pub fn ready(&self, stage: u32, after: Option<Stream>) -> Result<()> {
        self.progress()?.ready(stage, after)
    }

    /// As [`Self::wait`], for one stage.
    pub fn wait_stage(&self, stage: u32, timeout: Option<Duration>) -> Result<()> {
        self.progress()?.wait_stage(stage, timeout)
    }

    /// As [`Self::wait_stream`], for one stage.
    pub fn wait_stage_stream(&self, stage: u32, stream: Stream, timeout: Option<Duration>) -> Result<()> {
        self.progress()?.hold_stream(Some(stage), stream, timeout)
    }

    /// Drops the pieces that have not started. The rest run on, so wait before reusing the memory.
    pub fn cancel(&self) -> Result<()> {
        self.progress().map(|progress| progress.cancel())
    }

    /// After the end: for each destination id of a copy, `None` if it arrived or was padding, or else why not.
    pub fn statuses(&self, copy: usize) -> Result<Vec<Option<ErrorKind>>> {
        self.progress()?.with_outcome(|outcome| outcome.statuses(copy))
    }

    /// After the end: the whole error of one position that did not arrive.
    pub fn reason(&self, copy: usize, position: usize) -> Result<Option<Error>> {
        self.progress()?.with_outcome(|outcome| outcome.reason(copy, position))
    }

    /// After the end, however that came: its bytes and its times.
    pub fn info(&self) -> Result<TransferInfo> {
        let Some(End { arrived_bytes, queued, running, .. }) = self.progress()?.poll_end() else {
            return Err(error!(Busy, "the transfer has not ended; wait for it before asking for its bytes and times"));
        };
        Ok(TransferInfo { arrived_bytes, queued, running })
    }

    /// Runs `call` with whether everything arrived: before any waiter sees the end, or now if that has come.
    pub(crate) fn on_end(&self, call: Box<dyn FnOnce(bool) + Send>) -> Result<()> {
        self.progress().map(|progress| progress.add_hook(Box::new(|result| call(result.is_ok())), true))
    }

    /// As [`Self::on_end`], for a call that nobody waits for. The GPU is not watched any more closely for its sake.
    pub(crate) fn on_end_unhurried(&self, call: Box<dyn FnOnce(bool) + Send>) -> Result<()> {
        self.progress().map(|progress| progress.add_hook(Box::new(|result| call(result.is_ok())), false))
    }

    /// A new non-blocking eventfd that becomes readable when the transfer ends.
    ///
    /// It takes two descriptors until then. A [`crate::CompletionQueue`] takes one for any number of transfers.
    pub fn event_fd(&self) -> Result<OwnedFd> {
        let progress = self.progress()?;
        let failed = |cause: std::io::Error| Error::io("making an eventfd", cause);
        let theirs =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|cause| failed(cause.into()))?;
        let ours = theirs.try_clone().map_err(failed)?;
        progress.add_signal(None, Box::new(move |_| _ = rustix::io::write(&ours, &1u64.to_ne_bytes())))?;
        Ok(theirs)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        match self.progress() {
            Ok(progress) => progress.cancel_held(),
            Err(_) => std::mem::forget(self.0.take()),
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("captured", &self.0.is_none()).finish_non_exhaustive()
    }
}
