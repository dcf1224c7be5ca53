//! Stream capture.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUgraph, CUuserObject_flags, CUuserObjectRetain_flags};

use super::driver::call;
use super::{Entered, Stream};
use crate::error::{Result, error};

/// The graph that a stream is being captured into.
#[derive(Clone, Copy)]
pub(crate) struct Capture(CUgraph);

type Notice = Box<dyn FnOnce() + Send>;

unsafe extern "C" fn graph_destroyed(notice: *mut c_void) {
    // SAFETY: `on_graph_destroyed` leaked this box, and the driver calls this once.
    let notice = unsafe { Box::from_raw(notice.cast::<Notice>()) };
    _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(notice));
}

impl Entered<'_> {
    pub fn capture_of(&self, stream: Stream) -> Result<Option<Capture>> {
        let (mut status, mut graph) = (0, null_mut());
        // SAFETY: the pointers are to locals, and the driver takes NULL for the outputs that are not wanted.
        unsafe {
            call!(
                self.driver_to_queue(),
                "examining the stream",
                stream_get_capture_info(stream.raw(), &mut status, null_mut(), &mut graph, null_mut(), null_mut())
            )
        }?;
        match status {
            0 => Ok(None),
            1 => Ok(Some(Capture(graph))),
            _ => Err(error!(Cuda, "the stream's graph capture has already been invalidated; end it first")),
        }
    }

    /// Refuses a stream that is being captured, where `what` would tie the graph to work outside it.
    pub fn refuse_capture(&self, stream: Stream, what: &str) -> Result<()> {
        match self.capture_of(stream)? {
            None => Ok(()),
            Some(_) => Err(error!(Unsupported, "the stream is being captured, and {what} cannot be part of a graph")),
        }
    }

    /// Runs `notice` once the graph and all its instances are gone. It runs on a driver thread, and must not call CUDA.
    pub fn on_graph_destroyed(&self, capture: Capture, notice: Notice) -> Result<()> {
        let (driver, notice, mut object) = (self.driver(), Box::into_raw(Box::new(notice)).cast(), null_mut());
        let unordered = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as c_uint;
        let moved = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as c_uint;
        // SAFETY: the object's one reference goes to the graph or is released, so the notice runs exactly once.
        unsafe {
            call!(
                driver,
                "tying memory to a graph",
                user_object_create(&mut object, notice, graph_destroyed, 1, unordered)
            )
            .inspect_err(|_| graph_destroyed(notice))?;
            call!(driver, "tying memory to a graph", graph_retain_user_object(capture.0, object, 1, moved))
                .inspect_err(|_| _ = (driver.user_object_release)(object, 1))
        }
    }
}
