//! Packed pools, through the public API, against the transfers' oracle and a decoder that follows the manual.
//!
//! With a GPU, real or simulated, what one side packs is unpacked by the other. `KVFERRY_SEED` replays one seeded case.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;

mod budget;
mod decoder;
mod forged;
mod format;
mod network;
mod others;
mod pool;
mod properties;
mod refusals;
mod values;
