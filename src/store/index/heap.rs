//! The allocator of the arena. Records and blocks come from the one heap, so the budget covers both, in any mix.

use super::arena::{Field, Index, Ref, WORD_BYTES};
use super::bins::Bins;
use super::records::chunk::{self, FOLLOWS_FREE, IS_FREE, WORDS};
use super::root::{FREE_WORDS, HEAP_BINS, HEAP_MASKS, HEAP_WORDS, ROOM_WORDS, ROOT};

pub(super) const FREE_CHUNKS: Bins =
    Bins { heads: HEAP_BINS, masks: HEAP_MASKS, size_of: |index, chunk| index.get(chunk, WORDS) };
/// A free chunk has its links, and its size again in its last word.
pub(super) const LEAST_WORDS: u64 = chunk::END / WORD_BYTES + 1;

/// Which end of a free chunk is cut off. Records outlive blocks, so they are kept out from between them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Low,
    High,
}

impl Index<'_> {
    /// The word after the heap stays 0, which reads as a chunk that is not free.
    pub(super) fn format_heap(&self, start: Ref, words: u64) {
        self.set_root(HEAP_WORDS, words);
        self.set_root(FREE_WORDS, words);
        self.mark_free(start, words);
    }

    /// The chunk before it must be in use.
    fn mark_free(&self, chunk: Ref, words: u64) {
        self.set(chunk, WORDS, words);
        self.set(chunk, IS_FREE, 1);
        self.set(chunk, FOLLOWS_FREE, 0);
        self.set(chunk + words - 1, WORDS, words);
        self.set(chunk + words, FOLLOWS_FREE, 1);
        FREE_CHUNKS.insert(self, chunk);
    }

    /// Takes at least `words` of a free chunk that has as many.
    pub(super) fn cut(&self, free: Ref, words: u64, end: End) -> Ref {
        FREE_CHUNKS.remove(self, free);
        let (all, words) = (self.get(free, WORDS), words.max(LEAST_WORDS));
        let rest = if all - words < LEAST_WORDS { 0 } else { all - words };
        let (taken, words) = (if end == End::High { free + rest } else { free }, all - rest);
        self.set(taken, WORDS, words);
        self.set(taken, IS_FREE, 0);
        self.set(taken, FOLLOWS_FREE, 0);
        self.set(free + all, FOLLOWS_FREE, 0);
        if rest > 0 {
            self.mark_free(if end == End::High { free } else { free + words }, rest);
        }
        self.subtract(ROOT, FREE_WORDS, words);
        taken
    }

    pub(super) fn free(&self, chunk: Ref) {
        let (mut start, mut end) = (chunk, chunk + self.get(chunk, WORDS));
        assert!(!self.is(chunk, IS_FREE), "a chunk of the index was freed twice");
        self.add(ROOT, FREE_WORDS, end - start);
        if self.is(end, IS_FREE) {
            FREE_CHUNKS.remove(self, end);
            end += self.get(end, WORDS);
        }
        if self.is(chunk, FOLLOWS_FREE) {
            start -= self.get(chunk - 1, WORDS);
            FREE_CHUNKS.remove(self, start);
        }
        self.mark_free(start, end - start);
    }

    /// A record of `bytes`, counted from the start of its chunk, whose fields are all 0.
    pub(super) fn new_record(&self, bytes: u64) -> Option<Ref> {
        let words = bytes.div_ceil(WORD_BYTES).max(LEAST_WORDS);
        let record = self.cut(FREE_CHUNKS.fitting(self, words)?, words, End::Low);
        self.set(record, Field::new(chunk::LINK.first_bit(), 64 - chunk::LINK.first_bit()), 0);
        for word in 1..words {
            self.set(record, Field::new(64 * word, 64), 0);
        }
        Some(record)
    }

    pub fn heap_bytes(&self) -> u64 {
        self.root(HEAP_WORDS) * WORD_BYTES
    }

    pub fn free_bytes(&self) -> u64 {
        self.root(FREE_WORDS) * WORD_BYTES
    }

    /// What the records take of the heap.
    pub fn record_bytes(&self) -> u64 {
        self.heap_bytes() - self.free_bytes() - self.root(ROOM_WORDS) * WORD_BYTES
    }
}
