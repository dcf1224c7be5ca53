//! CUDA events that cross processes.

use std::fmt;

use super::descriptor::{Descriptor, EventDescriptor};
use crate::api::context::Context;
use crate::cuda::Stream;
use crate::cuda::ipc::{IpcEvent, IpcHandle};
use crate::error::Result;

/// A point in one process's stream that another process's stream can wait for, with no host thread waiting.
///
/// The process that made it must keep it for as long as others use it.
pub struct SharedEvent {
    event: IpcEvent,
    bytes: Vec<u8>,
}

impl SharedEvent {
    /// An event on the context's GPU.
    pub fn new(context: &Context) -> Result<Self> {
        let (event, IpcHandle(handle)) = context.engine().enter()?.create_ipc_event()?;
        Ok(Self { event, bytes: EventDescriptor { handle }.to_bytes()? })
    }

    /// Opens the event whose [`Self::bytes`] another process on this machine sent.
    pub fn import(context: &Context, bytes: &[u8]) -> Result<Self> {
        let handle = IpcHandle(EventDescriptor::from_bytes(bytes)?.handle);
        let event = context.engine().enter()?.import_event(handle);
        let event =
            event.map_err(|cause| cause.within("the event must be alive, in another process on this machine"))?;
        Ok(Self { event, bytes: bytes.to_vec() })
    }

    /// Its descriptor.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Marks the work now queued on `stream`, replacing any earlier mark.
    pub fn record(&self, stream: Stream) -> Result<()> {
        self.event.record(stream)
    }

    /// Holds later work on `stream` until the work that the latest [`Self::record`] marked is done.
    pub fn wait_stream(&self, stream: Stream) -> Result<()> {
        self.event.hold(stream)
    }
}

impl fmt::Debug for SharedEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedEvent").field("device", &self.event.device.ordinal).finish_non_exhaustive()
    }
}
