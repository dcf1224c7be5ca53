//! Copies between raw pointers.
