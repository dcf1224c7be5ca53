//! The store, through the public API, in one process. `KVFERRY_SEED` replays one seeded case.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;
