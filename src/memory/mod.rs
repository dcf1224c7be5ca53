//! Allocators, borrowed memory and staging.

mod buffer;
mod cgroup;
mod deferred;
mod detect;
mod file_limit;
mod host;
mod numa;
mod room;
mod scratch;
mod seams;
mod staging;

pub(crate) use buffer::Releaser;
pub use buffer::{AllocateOptions, BorrowOptions, Buffer, Release, Tier};
pub(crate) use deferred::Deferred;
pub(crate) use detect::{Detector, Extent};
pub(crate) use file_limit::check_size_limit;
pub(crate) use room::check_room;
pub(crate) use scratch::{Scratch, ScratchPool};
pub(crate) use seams::pin_piece_bytes;
pub(crate) use staging::{Slot, Staging};
