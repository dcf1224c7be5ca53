//! Caches of other processes.
