//! KV blocks under keys, within a budget of memory and of disk, for every process on one machine.
//!
//! ```
//! use kvferry::store::{KeyedBlocks, Member, Store, StoreOptions};
//! use kvferry::{Cache, Context, Dtype, Geometry, Layout, Order, Tier};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let context = Context::new(None, &Default::default())?;
//! let geometry = Geometry { blocks: 8, layers: 4, kv: 2, tokens: 16, heads: 8, dim: 64 };
//! let layout = Layout::parse("layer / kv block token head dim", Dtype::BF16, geometry)?;
//! let engine = Cache::allocate(&context, &layout, Tier::System, &Default::default())?;
//!
//! let store = Store::open(&context, &folder, &StoreOptions::with_budgets(64 << 20, 256 << 20))?;
//! let kv = store.bind("my-model@1", &[Member::of(&engine)], &Default::default())?;
//! let keys = [b"first", b"other"];
//! kv.put(&KeyedBlocks::new(&keys, &[5, 2]), Order::Unordered, &Default::default())?.wait(None)?;
//!
//! let held = kv.hold(&keys, &Default::default())?;
//! let found = KeyedBlocks::new(&keys[..held.count()], &[0, 1][..held.count()]);
//! kv.get(&found, Order::Unordered, &Default::default())?.wait(None)?;
//! # assert_eq!(held.count(), 2);
//! store.close()?;
//! # Ok::<(), kvferry::Error>(())
//! ```

mod backlog;
mod binding;
mod budgets;
mod disk;
mod drafts;
mod fetch;
mod get;
mod handle;
mod hold;
mod index;
mod leases;
mod open;
mod presence;
mod put;
mod save;
mod scope;
mod segment;
mod session;
mod share;
mod shared;
mod space;
mod stats;
#[cfg(test)]
mod tests;
mod verify;
mod wishes;

pub use binding::{Binding, KeyedBlocks};
pub use handle::{BindOptions, Member, Store};
pub use hold::{Hold, HoldOptions};
pub use index::feed::{Event, EventKind, Feed};
pub use open::StoreOptions;
pub use stats::{Figure, SpaceInfo, Stats};
pub use verify::Verification;

/// The longest key, in bytes.
pub const MAX_KEY_BYTES: usize = 64;
/// The most keys in one call.
pub const MAX_KEYS: usize = 1 << 24;
/// The most caches under one key.
pub const MAX_MEMBERS: usize = 1024;
/// The longest identity, or name of a cache, in bytes.
pub const MAX_IDENTITY_BYTES: usize = 65_536;
