//! What the processes of a store share in memory: which keys there are, where their bytes lie, and who uses them.
//!
//! It is all records in one [`arena`], which are changed under one [`lock`], in transactions that the next holder
//! undoes if their process dies. So the code here need not care where it is killed, but must `commit` only what is
//! consistent. It does no I/O. A record's [`arena::Ref`] stays valid while the lock is held, or while a lease pins it.

pub mod arena;
#[cfg(any(test, debug_assertions))]
mod audit;
mod bins;
pub mod eviction;
pub mod extents;
pub mod feed;
mod heap;
pub mod keys;
pub mod leases;
pub mod lock;
pub mod order;
pub mod patience;
pub mod records;
pub mod rooms;
pub mod root;
pub mod spaces;
mod table;
#[cfg(test)]
mod tests;
