//! Runs transfers: the threads, the events on streams, and those who wait. Every decision is the machine's.
//!
//! Locks are taken in this order: the workers', a transfer's, and then the monitor's or the scheduler's.

mod end;
#[cfg(all(test, feature = "model-check"))]
mod model;
mod monitor;
mod pending;
pub mod progress;
mod queueing;
pub mod scheduler;
pub mod task;
mod wait;
pub mod work;
mod workers;
