//! The one executor under every route that stages its bytes: tiles pass through a chain of steps, over a window of
//! slots, and each step leaves a fence for the next.

pub mod chain;
pub mod fence;
pub mod slots;
