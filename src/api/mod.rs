//! The public types, and the checks and choices that turn a request into the parts of a transfer.

mod allocation;
pub(crate) mod apart;
pub(crate) mod batch;
mod bytes;
pub mod cache;
pub mod context;
mod direct;
mod layers;
pub mod packed;
mod probe;
pub mod queue;
pub mod request;
mod shared_reads;
pub mod transfer;
