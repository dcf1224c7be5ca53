//! Arithmetic on elements.
