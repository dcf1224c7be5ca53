//! Checked copies, batches, pointer-table permutes, fills, checksums and casts, through the public API.

mod batches;
mod casts;
mod copies;
mod driver_faults;
mod oracle;
mod permutes;
mod probes;
mod rig;
