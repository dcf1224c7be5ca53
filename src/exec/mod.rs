//! Runs plans. A request is checked into jobs (`request`), each job becomes a task (`submit`), and a task's pieces
//! run on streams (`gpu`) or on worker threads (`cpu`, `staged`, a store's own), while `progress` keeps the score.

mod bytes;
mod cache;
mod context;
mod counters;
mod cpu;
mod device_ids;
mod engine;
mod gpu;
#[cfg(test)]
mod host_kernel_tests;
mod job;
mod lanes;
mod launch;
mod monitor;
mod outcome;
mod plain;
mod probe;
mod progress;
mod request;
mod staged;
mod streaming;
mod submit;
mod task;
mod transfer;
mod workers;

pub use cache::Cache;
pub use context::{Context, ContextOptions, LogLevel, Logger};
pub use counters::Counter;
pub(crate) use engine::{Engine, Pending};
pub(crate) use job::{Job, Memory, Op, Operand};
pub use request::{CacheCopy, DeviceIds, Ids, Order, Side, TransferOptions};
pub(crate) use submit::Batch;
pub(crate) use task::{Queue, Store, Task, Worker};
pub use transfer::Transfer;
