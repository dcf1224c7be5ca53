//! Allocators, borrowed memory, and layouts bound to them.

mod bound;
mod buffer;
mod cgroup;
mod deferred;
mod detect;
mod file_limit;
mod host;
mod numa;
mod overflow;
mod room;
mod scratch;
mod seams;

pub(crate) use bound::{Apart, Bound, tail};
pub(crate) use buffer::Releaser;
pub use buffer::{AllocateOptions, BorrowOptions, Buffer, Release, Tier};
pub(crate) use deferred::Deferred;
pub(crate) use detect::{Detector, Extent};
pub(crate) use file_limit::check_size_limit;
pub(crate) use numa::try_binding;
pub(crate) use overflow::{OverflowHeap, Shortfall, WriteTurn};
pub(crate) use room::{check_room, limits_and_free_swap};
pub(crate) use scratch::{Scratch, ScratchPool};
pub(crate) use seams::pin_piece_bytes;
