//! A context's threads, and its count of transfers. It lives until the last of those is gone.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::monitor::Monitor;
use super::workers::Workers;
use crate::cuda::{Capture, Entered};
use crate::error::{Result, error};
use crate::steps::engine::Engine;
use crate::sync::{Condvar, Mutex};
use crate::transfer::events::Room;

/// Past this many pending copies, more work waits for the workers, lest the driver's queue fill and block a submit.
const MOST_PENDING: usize = 128;

pub(crate) struct Scheduler {
    pub engine: Arc<Engine>,
    pub(super) workers: Arc<Workers>,
    pub(super) monitor: Arc<Monitor>,
    /// Claims that are on a stream and not yet seen done.
    pub(super) pending: AtomicUsize,
    activity: Mutex<Activity>,
    quiet: Condvar,
}

#[derive(Default)]
struct Activity {
    transfers: usize,
    is_closed: bool,
}

/// When a wait of `timeout` that starts now gives up.
pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

impl Scheduler {
    pub fn new(engine: Arc<Engine>) -> Arc<Self> {
        let (workers, monitor, pending) = (Arc::default(), Arc::default(), AtomicUsize::new(0));
        Arc::new(Self { engine, workers, monitor, pending, activity: Mutex::default(), quiet: Condvar::new() })
    }

    /// Must come before any work is put on a stream, since nothing may fail after that.
    pub fn start_monitor(&self) -> Result<()> {
        self.monitor.start(&self.workers)
    }

    /// Keeps `held` until the graph and all its instances are gone.
    pub fn tie_to_graph(&self, gpu: &Entered<'_>, capture: Capture, held: impl Any + Send) -> Result<()> {
        gpu.on_graph_destroyed(capture, self.monitor.hold_for_graph(Box::new((held, self.engine.clone()))))
    }

    /// How much a submitting thread may put on the context's streams now.
    pub fn room(&self) -> Room {
        let pending = self.pending.load(Relaxed);
        Room::Limited { parts: MOST_PENDING.saturating_sub(pending), is_idle: pending == 0 }
    }

    pub(super) fn transfer_began(&self) {
        self.activity.lock().transfers += 1;
    }

    /// Says whether that was the last transfer of a closed context, whose threads the caller must then dismiss.
    pub(super) fn transfer_ended(&self) -> bool {
        let mut activity = self.activity.lock();
        activity.transfers -= 1;
        if activity.transfers == 0 {
            self.quiet.notify_all();
        }
        activity.transfers == 0 && activity.is_closed
    }

    pub fn drain(&self, timeout: Option<Duration>) -> Result<()> {
        self.engine.check_process()?;
        let deadline = deadline(timeout);
        let mut activity = self.activity.lock();
        while let count @ 1.. = activity.transfers {
            match deadline {
                Some(deadline) if Instant::now() >= deadline => {
                    return Err(error!(Timeout, "{count} transfers were still in flight at the deadline"));
                }
                Some(deadline) => _ = self.quiet.wait_until(&mut activity, deadline),
                None => self.quiet.wait(&mut activity),
            }
        }
        Ok(())
    }

    /// Ends the threads now if nothing is in flight, and otherwise after the last transfer.
    pub fn close(self: &Arc<Self>) {
        if self.engine.check_process().is_err() {
            // The parent's threads may have held any lock, so the child frees nothing.
            return std::mem::forget(self.clone());
        }
        let is_idle = {
            let mut activity = self.activity.lock();
            activity.is_closed = true;
            activity.transfers == 0
        };
        if is_idle {
            self.dismiss_threads();
            self.workers.join();
            self.monitor.join();
        }
    }

    pub(super) fn dismiss_threads(&self) {
        self.workers.dismiss();
        self.monitor.dismiss();
    }
}
