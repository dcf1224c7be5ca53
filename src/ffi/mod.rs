//! The C ABI. Each file converts the arguments of one handle, and decides nothing.
//!
//! `preamble.txt` opens the header, and states what every function asks of its pointers.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod args;
mod buffer;
mod cache;
mod checkpoint;
mod constants;
mod context;
mod copy;
mod error;
mod file;
mod layout;
mod probe;
mod raw;
mod remote;
mod system;
mod transfer;
