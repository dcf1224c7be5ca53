//! File I/O for every format: a `channel` is an open file under the one policy for direct I/O, and a `queue` keeps
//! several of its reads or writes in flight, with a `ring` or with threads.

pub mod channel;
pub mod queue;
pub mod ring;
#[cfg(test)]
pub mod simulated;
