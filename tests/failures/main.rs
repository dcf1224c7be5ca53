//! Fails everything once: each driver call, system call and large allocation of each workload in turn.
//!
//! By default a share of the cases runs. `KVFERRY_FAILURES=all` runs every one, and any other value those whose
//! description starts with it. It needs the simulated driver.

#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../transfers/support.rs"]
mod support;

mod census;
mod child;
mod faults;
mod sweep;
mod workloads;

use faults::{Fault, Source};

#[test]
fn any_driver_call_may_fail() {
    child::sweep(Source::Driver, &[Fault::UNKNOWN, Fault::NO_DEVICE_MEMORY]);
}

#[test]
fn any_driver_call_may_be_the_last_that_works() {
    child::sweep(Source::Driver, &[Fault::RUINED, Fault::STOPPED]);
}

#[test]
fn any_system_call_may_fail() {
    let faults = [Fault::EXHAUSTED, Fault::EXHAUSTED_FOR_GOOD, Fault::INTERRUPTED, Fault::FORBIDDEN];
    child::sweep(Source::System, &faults);
}

#[test]
fn any_allocation_the_size_of_the_input_may_fail() {
    child::sweep(Source::Heap, &[Fault::NO_HEAP, Fault::NO_HEAP_FOR_GOOD]);
}
