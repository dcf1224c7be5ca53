//! Layouts as data.

mod dtype;

pub use dtype::Dtype;
