//! A flush that runs as a transfer.

use std::ops::Range;
use std::sync::Arc;

use super::BlockFile;
use crate::api::context::Context;
use crate::api::request::{Order, TransferOptions};
use crate::api::transfer::Transfer;
use crate::error::{ErrorKind, Result};
use crate::metrics::flows::Flow;
use crate::plan::Route;
use crate::schedule::task::{Task, WorkQueue, Worker};

impl BlockFile {
    /// Starts a [`Self::flush`] on a thread of `context`, as a transfer of one position and no bytes.
    ///
    /// It covers the writes that have ended when it starts. To cover one in flight, name it in `options.after`.
    pub fn start_flush(&self, context: &Context, order: Order, options: &TransferOptions<'_>) -> Result<Transfer> {
        let submit = || {
            // Refuses a file that is closed, or that was opened before a fork.
            self.store.lease()?;
            let mut batch = context.batch(order, options)?;
            batch.add_task(Arc::new(FlushTask(self.clone())), Route::File, Flow::Flush, 1, 0)?;
            batch.submit()
        };
        submit().map_err(|error| error.labelled(options.label))
    }
}

struct FlushTask(BlockFile);

impl Task for FlushTask {
    fn queue(&self) -> WorkQueue {
        WorkQueue::of_flushes(Arc::as_ptr(&self.0.store).addr())
    }

    fn pieces(&self) -> usize {
        1
    }

    fn positions(&self, _job: usize, pieces: Range<usize>) -> Range<usize> {
        pieces
    }

    fn run(&self, _piece: usize, _worker: &Worker<'_>) -> Result<()> {
        match self.0.flush() {
            // A close has begun since the submit. Its flush covers the same writes, and closing again gives its result.
            Err(error) if error.kind() == ErrorKind::InvalidArgument => self.0.close(None),
            result => result,
        }
    }
}
