//! A transfer's state, as a pure machine: an event goes in, and actions come out. It has no thread, lock or clock.

pub mod events;
mod fifo;
pub mod ledger;
pub mod machine;
#[cfg(test)]
mod machine_tests;
pub mod outcome;
pub mod parts;
