//! What each fuzz target does with its input, and what must then hold.
//!
//! Each `run` builds a nearly valid input, damages it, and repairs its checksums, so that no corpus is needed. It
//! returns whether the library accepted the input, and panics on a finding. `tests/fuzz` runs them on seeded bytes.

pub mod blockfile;
pub mod checkpoint;
#[allow(dead_code)]
#[path = "../../tests/packed/decoder.rs"]
mod decoder;
pub mod descriptor;
mod draw;
pub mod layout;
mod model;
pub mod packed;
pub mod store;
