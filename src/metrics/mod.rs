//! What a context counts and logs.

mod catalog;
pub mod counters;
pub mod flows;
pub mod log;
pub mod prometheus;
pub mod snapshot;
