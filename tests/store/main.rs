//! The store, through the public API, in one process. `KVFERRY_SEED` replays one seeded case.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../packed/decoder.rs"]
mod decoder;
#[allow(dead_code)]
#[path = "../packed/values.rs"]
mod values;

mod budgets;
mod eviction;
mod keys;
mod ordering;
mod refusals;
mod rig;
mod trips;
