//! Block files: a disk tier that describes itself and proves each block that it returns.
#![allow(dead_code)]

mod device;
mod geometry;
mod header;
mod open;
mod pipeline;
mod queue;
mod record;
#[cfg(test)]
mod tests;
mod volume;

pub use device::FileCounters;
pub use header::MAX_IDENTITY_BYTES;
pub use volume::BlockState;
