//! The only code that calls the CUDA driver.

pub(crate) mod batch;
mod device;
mod driver;
mod graph;
pub(crate) mod ipc;
mod kernel;
mod memory;
pub(crate) mod packing;
mod params;
pub(crate) mod scaled;
mod stream;

pub(crate) use device::{Device, Entered, pci_address};
pub use device::{DeviceInfo, DriverInfo};
pub(crate) use graph::Capture;
pub(crate) use kernel::{Grid, Kernel};
pub(crate) use memory::{Pointee, Registration};
pub(crate) use params::{AxisMap, Divisor, IdForm, Loop, Side, Step, Tile, Walk, WalkKernel};
pub use stream::Stream;
pub(crate) use stream::{Event, Origin, OwnedStream, Urgency, Wait};
