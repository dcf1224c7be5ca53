//! A queue whose room is reserved for all that will ever pass through it.

use smallvec::{Array, SmallVec};

use crate::error::{Result, try_grow};

pub(super) struct Fifo<A: Array> {
    items: SmallVec<A>,
    head: usize,
}

impl<A: Array> Default for Fifo<A> {
    fn default() -> Self {
        Self { items: SmallVec::new(), head: 0 }
    }
}

impl<A: Array<Item: Copy>> Fifo<A> {
    pub fn new(room: usize) -> Result<Self> {
        let mut items = SmallVec::new();
        try_grow(&mut items, room, "copies")?;
        Ok(Self { items, head: 0 })
    }

    pub fn push(&mut self, item: A::Item) {
        debug_assert!(self.items.len() < self.items.capacity(), "too little room was reserved");
        self.items.push(item);
    }

    pub fn front(&self) -> Option<A::Item> {
        self.items.get(self.head).copied()
    }

    pub fn pop(&mut self) -> Option<A::Item> {
        self.front().inspect(|_| self.head += 1)
    }
}
