//! The C ABI. Each file converts the arguments of one handle, and decides nothing.
//!
//! `preamble.txt` opens the header, and states what every function asks of its pointers. The doc comments here
//! are the header's, and `scripts/check_header_comments.py` says what they must cover.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

// The header follows this order, which the blank lines keep from rustfmt.
mod args;
mod constants;
mod error;
mod system;

mod context;
mod layout;

mod buffer;
mod cache;
mod copy;
mod transfer;

mod queue;
mod snapshot;

mod probe;
mod raw;

mod file;

mod checkpoint;
mod remote;
mod store;

mod python;
