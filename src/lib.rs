//! Moves an LLM's KV cache and weights between GPU memory, host memory, files and processes.

pub mod blockfile;
pub mod checkpoint;
mod error;
mod layout;
mod numeric;
pub mod remote;

pub use error::{Error, ErrorKind, Result};
pub use layout::Dtype;
