//! Keys that are kept from eviction.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::index::arena::{Index, Ref};
use super::index::keys::Level;
use super::index::leases::{Kind, MOST_PINS_IN_A_LEASE};
use super::leases::Leases;
use super::scope::Scope;
use super::session::Session;
use super::share;
use super::stats::Count;
use crate::error::{Result, error, try_vec};

/// Options of [`super::Binding::hold`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HoldOptions {
    /// Also keep the keys in the memory tier: those that are there now, and those that a prefetch or a get brings.
    pub in_memory: bool,
}

/// Pins on those of a call's keys that are there.
pub(super) struct Pinned {
    /// By position.
    pub keys: Vec<Option<Ref>>,
    _leases: Leases<Session>,
}

impl Pinned {
    /// `visit` is told of each key as it is pinned.
    pub fn new(
        scope: &Scope,
        names: &[&[u8]],
        (kind, stops_at_a_miss): (Kind, bool),
        mut visit: impl FnMut(&Index<'_>, usize, Ref),
    ) -> Result<Self> {
        let (mut leases, mut keys) = (Leases::new(scope.session.clone()), try_vec(names.len(), "keys")?);
        keys.resize(names.len(), None);
        let (mut index, mut present) = (scope.session.lock()?, try_vec(names.len(), "keys")?);
        for turn in 0..names.len() {
            index = index.make_way(turn)?;
            let position = scope.position_to_pin(turn, names.len());
            match index.whole_key(scope.space(&index), names[position]) {
                Some(_) => present.push(position),
                None if stops_at_a_miss => break,
                None => {}
            }
        }
        // All leases come before the first pin. Otherwise the later ones might find only this call's keys to evict.
        let no_room = || error!(NoRoom, "its memory is full of held keys; end some holds, or raise memory_bytes");
        let mut made = Vec::new();
        for positions in present.chunks(MOST_PINS_IN_A_LEASE) {
            let lease = leases.add(index.new_lease(kind, positions.len(), false));
            made.push(lease.ok_or_else(|| scope.session.blame(no_room()))?);
        }
        for (turn, position) in present.into_iter().enumerate() {
            index = index.make_way(turn)?;
            keys[position] = index.whole_key(scope.space(&index), names[position]);
            match keys[position] {
                Some(key) => {
                    index.pin(made[turn / MOST_PINS_IN_A_LEASE], key);
                    visit(&index, position, key);
                }
                None if stops_at_a_miss => break,
                None => {}
            }
        }
        drop(index);
        Ok(Self { keys, _leases: leases })
    }
}

/// Keeps keys from being evicted until it is dropped, or its process ends. They can still be removed.
#[must_use = "the keys are held only for as long as it lives"]
pub struct Hold {
    pinned: Pinned,
    count: usize,
    scope: Arc<Scope>,
}

// A panic undoes what it had begun to change.
impl UnwindSafe for Hold {}
impl RefUnwindSafe for Hold {}

impl Hold {
    pub(super) fn new(scope: &Arc<Scope>, keys: &[&[u8]], options: &HoldOptions) -> Result<Self> {
        let kind = if options.in_memory { Kind::MemoryPins } else { Kind::Pins };
        let pinned = Pinned::new(scope, keys, (kind, scope.is_prefix), |_, _, _| ())?;
        let count = pinned.keys.iter().take_while(|key| key.is_some()).count();
        let index = scope.session.lock()?;
        index.count(Count::AskedKeys, keys.len() as u64);
        index.count(Count::MatchedKeys, count as u64);
        drop(index);
        Ok(Self { pinned, count, scope: scope.clone() })
    }

    /// How many leading keys it holds.
    pub fn count(&self) -> usize {
        self.count
    }

    /// For each key, whether it is held. Without a prefix, keys after a miss are held too.
    pub fn held(&self) -> impl ExactSizeIterator<Item = bool> {
        self.pinned.keys.iter().map(Option::is_some)
    }

    /// How many leading keys a get would now find in memory. Under [`HoldOptions::in_memory`], they stay there.
    pub fn count_in_memory(&self) -> Result<usize> {
        let (index, wanted) = (self.scope.session.lock()?, self.scope.wanted());
        let is_in_memory = |key: &Ref| {
            let (parts, shares): (Vec<_>, _) = (index.parts_of(*key).collect(), index.shares_of(*key));
            let mut takes = wanted.iter().flat_map(|&share| share::sources(share, &shares).unwrap_or_default());
            !index.is_void(*key) && takes.all(|(place, _)| index.is_in(Level::Memory, parts[place]))
        };
        Ok(self.pinned.keys.iter().map_while(|&key| key).take_while(is_in_memory).count())
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").field("count", &self.count).finish_non_exhaustive()
    }
}
