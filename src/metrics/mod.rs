//! What a context counts and logs.

pub mod counters;
pub mod flows;
pub mod log;
