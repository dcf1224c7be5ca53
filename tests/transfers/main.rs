//! Transfers between memories, through the public API, against an oracle.
//!
//! With a GPU, real or simulated, they cover every tier; without one, system memory. `KVFERRY_SEED` replays one seeded
//! case, `KVFERRY_SEEDS=N` draws N times as many, and `KVFERRY_SANITIZER` shortens the run.

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../common/seccomp.rs"]
mod seccomp;

mod by_layer;
mod chains;
mod completions;
mod driver_faults;
mod driver_rules;
mod engines;
mod graphs;
mod guest;
mod heap;
mod large;
mod layouts;
mod memory;
mod observing;
mod ordering;
mod properties;
mod races;
mod refusals;
mod scheduling;
mod short_runs;
mod snapshots;
mod stages;
mod steady;
mod support;
mod transposes;
