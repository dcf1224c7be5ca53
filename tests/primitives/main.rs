//! Checked copies, batches, pointer-table permutes, fills, checksums and casts, through the public API.

/// A copy of `base` with some fields changed, for structs that are `non_exhaustive`.
macro_rules! with {
    ($base:expr, $($field:ident = $value:expr),+) => {{
        let mut changed = $base;
        $(changed.$field = $value;)+
        changed
    }};
}

mod batches;
mod casts;
mod copies;
mod driver_faults;
mod oracle;
mod permutes;
mod probes;
mod rig;
