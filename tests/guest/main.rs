//! The library in a host process that is short of resources, full of signals, or calls back into it.
//!
//! `fork.c` beside this has forks among busy threads.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../common/seccomp.rs"]
mod seccomp;
#[allow(dead_code)]
#[path = "../transfers/support.rs"]
mod support;

mod callbacks;
mod containers;
mod cores;
mod frees;
mod limits;
mod seams;
mod signals;
mod work;
