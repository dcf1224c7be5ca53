//! Leases of this process's that are given back together.

use std::ops::Deref;

use super::index::arena::{Index, Ref};
use super::index::leases::{Kind, MOST_PINS_IN_A_LEASE};
use super::shared::Shared;
use crate::error::Result;

/// Dropping it takes the index's lock, so declare it before any guard of that. The last lease goes first.
pub(crate) struct Leases<Store: Deref<Target = Shared>> {
    store: Store,
    list: Vec<Ref>,
    /// How many more pins the last lease has room for.
    free_pins: usize,
}

impl<Store: Deref<Target = Shared>> Leases<Store> {
    pub fn new(store: Store) -> Self {
        Self { store, list: Vec::new(), free_pins: 0 }
    }

    pub fn add(&mut self, lease: Option<Ref>) -> Option<Ref> {
        self.list.extend(lease);
        lease
    }

    /// A lease with room for a pin, of `wanted` that may still come. It may evict, so look the key up afterwards.
    pub fn room_to_pin(&mut self, index: &Index<'_>, kind: Kind, wanted: usize) -> Option<Ref> {
        if self.free_pins == 0 {
            let pins = wanted.min(MOST_PINS_IN_A_LEASE);
            self.add(index.new_lease(kind, pins, false))?;
            self.free_pins = pins;
        }
        self.list.last().copied()
    }

    /// Notes that the lease from [`Self::room_to_pin`] has one more pin.
    pub fn count_pin(&mut self) {
        self.free_pins -= 1;
    }

    /// Leaves the giving back to another owner.
    pub fn keep_all(&mut self) {
        self.list.clear();
    }

    pub fn release_last(&mut self, index: &Index<'_>) {
        self.list.pop().into_iter().for_each(|lease| index.release(lease));
    }

    pub fn release(&mut self, index: &Index<'_>) {
        self.list.drain(..).rev().for_each(|lease| index.release(lease));
    }

    fn release_all(&mut self) -> Result<()> {
        let mut index = self.store.lock()?;
        while let Some(lease) = self.list.pop() {
            index.release(lease);
            index = index.make_way(self.list.len() * MOST_PINS_IN_A_LEASE + MOST_PINS_IN_A_LEASE - 1)?;
        }
        Ok(())
    }
}

impl<Store: Deref<Target = Shared>> Drop for Leases<Store> {
    fn drop(&mut self) {
        // A forked child leaves its parent's leases alone.
        if !self.list.is_empty() && self.store.index.presence.check_process().is_ok() && self.release_all().is_err() {
            self.store.local.lock().unreleased.append(&mut self.list);
        }
    }
}
