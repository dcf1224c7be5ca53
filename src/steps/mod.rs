//! What can be done to a job's bytes: by a kernel, a copy engine or the CPU. Nothing here knows of transfers.

pub mod copy_engine;
pub mod cpu;
pub mod device_ids;
pub mod engine;
pub mod gpu;
#[cfg(test)]
mod host_kernel_tests;
pub mod job;
pub mod kernel;
pub mod lanes;
mod packing_cpu;
pub mod packing_gpu;
mod packing_totals;
mod report;
pub(crate) mod scaled;
mod streaming;
