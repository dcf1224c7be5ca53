//! Cases.

pub const CASES: &[super::Case] = &[];
