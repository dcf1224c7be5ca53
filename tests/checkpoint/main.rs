//! Checkpoints through the public API, on files that the tests write.

mod files;
mod open;
