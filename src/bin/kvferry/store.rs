//! `kvferry store`: its subcommands, and how they open a store.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use kvferry::store::{SpaceInfo, Store, StoreOptions};
use kvferry::{Context, ContextOptions, ErrorKind};

use crate::{Result, size, store_clear, store_info, store_verify};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a store's budgets, use, spaces, hits and evictions
    Info(store_info::Args),
    /// Check every block that a store has on disk, and its index
    Verify(store_verify::Args),
    /// Remove the keys of one space, or of all
    Clear(store_clear::Args),
}

pub fn run(command: &Command, json: bool) -> Result {
    match command {
        Command::Info(args) => store_info::run(args, json),
        Command::Verify(args) => store_verify::run(args, json),
        Command::Clear(args) => store_clear::run(args, json),
    }
}

/// Opens a store that exists, under its own budgets. Its warnings go to stderr, now and until it is dropped.
pub fn open(folder: &Path, repair: bool) -> Result<Store> {
    let mut options = ContextOptions::default();
    options.logger = Some(Arc::new(|_, line| _ = writeln!(std::io::stderr(), "kvferry: warning: {line}")));
    let context = Context::new(None, &options)?;
    let mut options = StoreOptions::default();
    options.repair = repair;
    match Store::open(&context, folder, &options) {
        // The library's remedy is about making a store.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(format!("there is no store in {folder:?}; name the folder that the servers open").into())
        }
        opened => Ok(opened?),
    }
}

/// One line about a space. The geometry is escaped too, because it has the names of the user's caches.
pub fn describe(space: &SpaceInfo) -> String {
    let SpaceInfo { id, identity, keys, .. } = space;
    let (stored, geometry) = (size::show(space.stored_bytes), space.geometry.escape_debug());
    format!("{id} {identity:?}: {keys} keys in {stored} ({geometry})")
}

pub fn space_to_json(space: &SpaceInfo) -> serde_json::Value {
    serde_json::json!({
        "id": space.id, "identity": space.identity, "geometry": space.geometry, "block_bytes": space.block_bytes,
        "keys": space.keys, "stored_bytes": space.stored_bytes, "memory_bytes": space.memory_bytes,
        "disk_bytes": space.disk_bytes,
    })
}
