//! Batches of copies.
