//! The disk tier: its folder and format, the reading of both when a store opens, and its one writer.

pub mod contents;
pub mod files;
pub mod folder;
pub mod format;
pub mod name;
mod parts;
pub mod records;
mod reserve;
pub mod resize;
pub mod restore;
pub mod writer;
