//! Transfers between memories, through the public API, against an oracle.
//!
//! With a GPU, real or simulated, they cover every tier; without one, system memory. `KVFERRY_SEED` replays one seeded
//! case, `KVFERRY_SEEDS=N` draws N times as many, and `KVFERRY_SANITIZER` shortens the run.

#[path = "../common/mod.rs"]
mod common;

mod properties;
