//! The store, shared by real processes that are killed and stopped.
//!
//! Each test starts itself again as [`peer`]s, which make the [`calls`] that it sends them. In a debug build they audit
//! the index when they open it, when they take it over from a dead process, and once a second.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;

mod calls;
mod deaths;
mod dictionary;
mod model;
mod peer;
mod server;
mod sharing;
mod soak;
mod stops;
mod values;
