//! A ring of the latest changes to which keys there are.

use super::arena::{Index, Ref, WORD_BYTES, fields};
use super::records::entry::SPACE;
use super::root::{EVENT_COUNT, EVENTS, FIRST_EVENT, NEXT_EVENT, ROOT};
use super::table::DIGEST_START;
use crate::store::MAX_KEY_BYTES;
use crate::store::space::Digest;

fields! {
    from 0;
    KIND: 2;
    KEY_BYTES: 7;
    /// The low bits of the start of its space's digest.
    SPACE_BITS: 55;
}

pub(super) const EVENT_WORDS: u64 = (END + MAX_KEY_BYTES as u64) / WORD_BYTES;

/// What became of a key. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// Its last part came.
    Stored = 1,
    /// It left its last tier, or was removed or found damaged.
    Evicted = 2,
    /// The whole space was cleared. The event has no key.
    Cleared = 3,
}

/// One change to the keys of a space.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// To which key.
    pub key: Vec<u8>,
}

/// The changes since a cursor, oldest first.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Feed {
    /// The changes.
    pub events: Vec<Event>,
    /// Where the next call goes on.
    pub cursor: u64,
    /// Whether changes since the cursor are lost, some of which may have been this space's.
    pub has_dropped: bool,
}

fn space_bits(digest_start: u64) -> u64 {
    digest_start & ((1 << 55) - 1)
}

impl Index<'_> {
    fn event_at(&self, number: u64) -> Ref {
        self.root(EVENTS) + (number - self.root(FIRST_EVENT)) % self.root(EVENT_COUNT) * EVENT_WORDS
    }

    /// `entry` is the key, or the space that was cleared.
    pub(super) fn announce(&self, kind: EventKind, entry: Ref) {
        let event = self.event_at(self.root(NEXT_EVENT));
        let (space, key) = match kind {
            EventKind::Cleared => (entry, &[][..]),
            _ => (self.get(entry, SPACE), self.name_of(entry)),
        };
        self.set(event, KIND, kind as u64);
        self.set(event, KEY_BYTES, key.len() as u64);
        self.set(event, SPACE_BITS, space_bits(self.get(space, DIGEST_START)));
        self.set_text(event, END, key);
        self.add(ROOT, NEXT_EVENT, 1);
    }

    /// At most `capacity` events of one space. Cursor 0 is the time at which the store's memory was made.
    pub fn feed(&self, space: &Digest, cursor: u64, capacity: usize) -> Feed {
        let (first, next) = (self.root(FIRST_EVENT), self.root(NEXT_EVENT));
        let kept = first.max(next.saturating_sub(self.root(EVENT_COUNT)));
        let cursor = if cursor == 0 { first } else { cursor };
        let has_dropped = !(kept..=next).contains(&cursor);
        let mut feed = Feed { events: Vec::new(), cursor: if has_dropped { kept } else { cursor }, has_dropped };
        let wanted = space_bits(u128::from_le_bytes(*space) as u64);
        while feed.cursor < next && feed.events.len() < capacity {
            let event = self.event_at(feed.cursor);
            if self.get(event, SPACE_BITS) == wanted {
                // A shorter list is an answer too, since the cursor says where it ends.
                if !feed.events.is_empty() && feed.events.try_reserve(1).is_err() {
                    break;
                }
                let kind =
                    [EventKind::Stored, EventKind::Evicted, EventKind::Cleared][self.get(event, KIND) as usize - 1];
                feed.events.push(Event { kind, key: self.text(event, END, self.get(event, KEY_BYTES)).to_vec() });
            }
            feed.cursor += 1;
        }
        feed
    }
}
