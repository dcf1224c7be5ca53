//! Checkpoints through the public API, on files that the tests write.

mod choices;
mod command;
#[path = "../common"]
mod common {
    #[allow(dead_code)]
    pub mod driver;
}
mod faults;
mod files;
mod folders;
mod indexes;
mod load;
mod open;
mod refusals;
mod rig;
mod scales;
mod slices;
mod stream;
mod swaps;
