//! The tasks that host threads run between two memories, and the step that moves a tile into or out of staging.

pub mod admission;
pub mod host;
pub mod mover;
pub mod staged;
