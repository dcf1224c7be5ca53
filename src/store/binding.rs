//! The handle of one space of keys, with this process's caches.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::hold::{Hold, HoldOptions};
use super::index::feed::Feed;
use super::scope::Scope;
use super::stats::Count;
use super::wishes::Wish;
use super::{MAX_KEY_BYTES, MAX_KEYS, get, put};
use crate::api::context::Context;
use crate::api::request::{Ids, Order, TransferOptions};
use crate::api::transfer::Transfer;
use crate::error::{Result, require, try_collect, try_vec};

/// Keys, and the engine's block for each.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct KeyedBlocks<'a, Key> {
    keys: &'a [Key],
    blocks: Ids<'a>,
    by_layer: bool,
}

impl<'a, Key: AsRef<[u8]>> KeyedBlocks<'a, Key> {
    /// The ids must be on the host. Each names a block of every cache of the binding.
    pub fn new(keys: &'a [Key], blocks: impl Into<Ids<'a>>) -> Self {
        Self { keys, blocks: blocks.into(), by_layer: false }
    }

    /// Gives each layer a stage of its own: layer `n` of this process's caches is stage `n`.
    pub fn by_layer(self) -> Self {
        Self { by_layer: true, ..self }
    }

    fn check(&self) -> Result<Call<'a>> {
        Ok(Call { keys: checked(self.keys)?, blocks: Some(self.blocks), by_layer: self.by_layer })
    }
}

/// A call whose keys are checked. A prefetch has no blocks.
pub(super) struct Call<'a> {
    pub keys: Vec<&'a [u8]>,
    pub blocks: Option<Ids<'a>>,
    pub by_layer: bool,
}

fn checked<Key: AsRef<[u8]>>(keys: &[Key]) -> Result<Vec<&[u8]>> {
    require!(keys.len() <= MAX_KEYS, "there are {} keys, but the limit is {MAX_KEYS}", keys.len());
    let keys = try_collect(keys.iter().map(AsRef::as_ref), "keys")?;
    for (position, length) in keys.iter().map(|key| key.len()).enumerate() {
        require!(
            (1..=MAX_KEY_BYTES).contains(&length),
            "keys[{position}] has {length} bytes, but a key has 1 to {MAX_KEY_BYTES}; pass a hash of the prefix"
        );
    }
    Ok(keys)
}

/// One space of a store. A key is 1 to 64 bytes, and the keys of a call are in the order of their prefix.
///
/// Any call fails with `Busy` if a process was stopped in the microseconds for which it had the store's index.
#[derive(Clone)]
pub struct Binding {
    scope: Arc<Scope>,
    context: Context,
}

// A panic undoes what it had begun to change.
impl UnwindSafe for Binding {}
impl RefUnwindSafe for Binding {}

impl Binding {
    pub(super) fn new(scope: Scope, context: Context) -> Self {
        Self { scope: Arc::new(scope), context }
    }

    /// The [`super::SpaceInfo::id`] of its space.
    pub fn space(&self) -> String {
        hex::encode(self.scope.description.digest())
    }

    /// Stores this process's layers and heads of each block under its key. A key that is there is only touched.
    ///
    /// The transfer ends when the engine may reuse its blocks, and every process can find the parts. It is one copy,
    /// with a position for each key, which fails with `NoRoom` if all that could be evicted is held.
    pub fn put<Key: AsRef<[u8]>>(
        &self,
        blocks: &KeyedBlocks<'_, Key>,
        order: Order,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        let submit = |call| put::submit(&self.scope, &self.context, &call, order, options);
        blocks.check().and_then(submit).map_err(|error| error.labelled(options.label))
    }

    /// Brings each key into its block, from the nearest tier. What comes from the disk is verified, and kept in memory.
    ///
    /// A position fails with `NotFound` for a miss, or with `Corrupt` for a damaged key, which is dropped. The others
    /// arrive. Keys are looked up now, or with `options.after` when the transfer starts.
    pub fn get<Key: AsRef<[u8]>>(
        &self,
        blocks: &KeyedBlocks<'_, Key>,
        order: Order,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        let submit = |call| get::submit(&self.scope, &self.context, &call, order, options);
        blocks.check().and_then(submit).map_err(|error| error.labelled(options.label))
    }

    /// Verifies keys into the memory tier: this process's layers and heads, or all if it has no cache.
    ///
    /// Positions fail as those of [`Self::get`] do, or with `NoRoom`.
    pub fn prefetch<Key: AsRef<[u8]>>(&self, keys: &[Key], options: &TransferOptions<'_>) -> Result<Transfer> {
        let submit = |keys| {
            let call = Call { keys, blocks: None, by_layer: false };
            get::submit(&self.scope, &self.context, &call, Order::Unordered, options)
        };
        checked(keys).and_then(submit).map_err(|error| error.labelled(options.label))
    }

    /// How many leading keys are there. It does not count as a use of them.
    pub fn matched<Key: AsRef<[u8]>>(&self, keys: &[Key]) -> Result<usize> {
        let count = self.look_up(&checked(keys)?, true)?.len();
        let index = self.scope.session.lock()?;
        index.count(Count::AskedKeys, keys.len() as u64);
        index.count(Count::MatchedKeys, count as u64);
        Ok(count)
    }

    /// Whether each key is there.
    pub fn contains<Key: AsRef<[u8]>>(&self, keys: &[Key]) -> Result<Vec<bool>> {
        self.look_up(&checked(keys)?, false)
    }

    fn look_up(&self, keys: &[&[u8]], stops_at_a_miss: bool) -> Result<Vec<bool>> {
        const KEYS_AT_ONCE: usize = 4096;
        let mut found = try_vec(keys.len(), "keys")?;
        for keys in keys.chunks(KEYS_AT_ONCE) {
            let index = self.scope.session.lock()?;
            let space = self.scope.space(&index);
            for is_there in keys.iter().map(|key| index.whole_key(space, key).is_some()) {
                if stops_at_a_miss && !is_there {
                    return Ok(found);
                }
                found.push(is_there);
            }
        }
        Ok(found)
    }

    /// Keeps the leading keys that are there from being evicted, or without a prefix all that are there.
    pub fn hold<Key: AsRef<[u8]>>(&self, keys: &[Key], options: &HoldOptions) -> Result<Hold> {
        Hold::new(&self.scope, &checked(keys)?, options)
    }

    /// Durably removes keys, held or not, and voids their puts in flight. A key that is not there is no error.
    ///
    /// If the disk fails, the keys are gone all the same, but may be back after a restart.
    pub fn remove<Key: AsRef<[u8]>>(&self, keys: &[Key]) -> Result<()> {
        let (keys, session) = (checked(keys)?, &self.scope.session);
        let mut index = session.lock()?;
        for (turn, key) in keys.into_iter().enumerate() {
            index = index.make_way(turn)?;
            if let Some(key) = self.scope.space(&index).and_then(|space| index.find(space, key)) {
                index.drop_key(key);
            }
        }
        session.ask(index, Wish::Erasure)
    }

    /// The same for all keys of the space, at a cost that does not depend on their number.
    pub fn clear(&self) -> Result<()> {
        self.scope.session.clear(Some(&self.scope.description.digest()))
    }

    /// What any process stored or evicted in this space since `cursor`, up to `capacity` events.
    ///
    /// Cursor 0 is when the first of the present processes opened the store. The keys that it found make no events.
    pub fn feed(&self, cursor: u64, capacity: usize) -> Result<Feed> {
        Ok(self.scope.session.lock()?.feed(&self.scope.description.digest(), cursor, capacity))
    }
}

impl fmt::Debug for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Binding").field("identity", &self.scope.description.identity()).finish_non_exhaustive()
    }
}
