//! Transfers between memories, through the public API, against an oracle.
//!
//! With a GPU, real or simulated, they cover every tier; without one, system memory. `KVFERRY_SEED` replays one seeded
//! case, `KVFERRY_SEEDS=N` draws N times as many, and `KVFERRY_SANITIZER` shortens the run.

#[path = "../common/mod.rs"]
mod common;

mod by_layer;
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
mod stages;
mod steady;
mod support;
mod transposes;
