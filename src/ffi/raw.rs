//! Raw copies.
