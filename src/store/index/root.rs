//! The record that all others are found from, and how an arena is divided.

use super::arena::{Field, Head, Index, NONE, REF, Ref, WORD_BYTES, fields};
use super::bins::{BINS, MASKS};
use super::feed::EVENT_WORDS;
use super::order::{CLASSES, CURSORS};
use super::records::{extent, room};
use super::table::BUCKETS_IN_A_PAGE;
use crate::store::budgets::Budgets;
use crate::store::disk::format::{MOST_SLOTS, RECORD_BYTES, SECTOR_BYTES};
use crate::store::stats::{COUNTERS, Count};

pub(crate) const ROOT: Ref = size_of::<Head>() as u64 / WORD_BYTES;

fields! {
    from 0;
    MEMORY_BUDGET: 64;
    DISK_BUDGET: 64;
    SEED: 64;
    /// Counts each byte that is stored, and each use of a key.
    CLOCK: 64;
    COUNTS: 64, COUNTERS as u64;
    FIRST_EVENT: 64;
    NEXT_EVENT: 64;
    /// For an erasure and for a flush: the last ticket that was drawn, that was served, and that failed.
    WANTED: 64, 2;
    SERVED: 64, 2;
    FAILED: 64, 2;
    /// Grows while the disk is being written.
    PROGRESS: 64;
    /// Counts the states that were written to the index file.
    GENERATION: 64;
    LAST_ERRNO: 32;
    /// For each tier, the share of recent reuses that it missed.
    MISSED_SHARE: 32, 2;

    /// Where each array starts, and how many elements it has.
    EVENTS: REF;
    EVENT_COUNT: REF;
    GHOSTS: REF;
    GHOST_COUNT: REF;
    PAGES: REF;
    PAGE_COUNT: REF;
    SLOT_BITS: REF;
    SLOT_COUNT: REF;

    HEAP_WORDS: REF;
    FREE_WORDS: REF;
    ROOM_WORDS: REF;
    HEAP_BINS: REF, BINS;
    HEAP_MASKS: REF, MASKS;

    BUCKETS: REF;
    ENTRIES: REF;
    /// Those of cleared spaces, and the bucket that the search for them has reached.
    CLEARED_ENTRIES: REF;
    SWEPT_BUCKET: REF;
    NEWEST: REF, CLASSES;
    CURSOR: REF, CLASSES * CURSORS;
    SPACES: REF;
    LEASES: REF;
    /// What is still to be freed, since one transaction might not do.
    DEAD_KEYS: REF;
    DEAD_ROOMS: REF;

    DISK_BINS: REF, BINS;
    DISK_MASKS: REF, MASKS;
    /// The extent after the last that is used.
    LAST_EXTENT: REF;
    /// Extents whose records are to be erased, and those for which that has begun.
    RETIRED: REF;
    ERASING: REF;
    /// Direct I/O takes multiples of this many sectors.
    GRAIN: REF;
    USED_SECTORS: REF;
    /// The lengths that the two files may have reached.
    FILE_SECTORS: REF;
    FILE_SLOTS: REF;
    /// No slot before this one is free.
    FIRST_FREE_SLOT: REF;
    /// Whether the index file says that its records may be torn.
    IS_MARKED_OPEN: 8;
    /// Set while dirty keys lie behind the cursor of the disk's writer, and if so whether clean ones are wanted too.
    NEEDS_RESCAN: 8;
    NEEDS_REWRITE: 8;
    /// Set from a failed flush of the file of blocks until what it may have lost is written again.
    HAS_LOST_WRITES: 8;
}

/// Enough for the root and a few records.
const LEAST_BYTES: u64 = 32 << 10;
/// Less than a key takes with one part in one tier.
const LEAST_KEY_BYTES: u64 = 128;
/// More than it takes on disk.
const MOST_KEY_BYTES: u64 = 320;

/// The sizes of an arena and its arrays. They take under 1% of a memory budget of 16 MiB or more.
pub(crate) struct Division {
    pub bytes: u64,
    events: u64,
    ghosts: u64,
    pages: u64,
    pub slots: u64,
}

impl Division {
    pub fn of(Budgets { memory_bytes, disk_bytes }: Budgets) -> Self {
        let slots = (disk_bytes / (SECTOR_BYTES + RECORD_BYTES)).min(MOST_SLOTS);
        // Without a memory tier, only the pages that the index comes to use are touched.
        let bytes = if memory_bytes > 0 { memory_bytes } else { (4 << 20) + slots * MOST_KEY_BYTES };
        let page = rustix::param::page_size() as u64;
        let bytes = (bytes / page * page).max(LEAST_BYTES.next_multiple_of(page));
        Self {
            bytes,
            events: (bytes / 400 / (EVENT_WORDS * WORD_BYTES))
                .clamp(16, if memory_bytes > 0 { 1 << 16 } else { 1 << 13 }),
            ghosts: (bytes / 800).min(if memory_bytes > 0 { 1 << 21 } else { 1 << 18 }),
            pages: bytes / LEAST_KEY_BYTES / BUCKETS_IN_A_PAGE,
            slots: slots.min(bytes / extent::END),
        }
    }

    /// The words of each array, in order.
    fn arrays(&self) -> [u64; 4] {
        let bits = [64 * EVENT_WORDS * self.events, 16 * self.ghosts, REF * self.pages, self.slots + 64];
        bits.map(|bits| bits.div_ceil(64))
    }

    pub(super) fn heap_start(&self) -> Ref {
        ROOT + END.div_ceil(WORD_BYTES) + self.arrays().iter().sum::<u64>()
    }

    /// What is left for records and blocks, before the last words, which end the heap.
    pub fn heap_bytes(&self) -> u64 {
        self.bytes - (self.heap_start() + 2) * WORD_BYTES
    }

    /// The most that one key's parts can have of it.
    pub fn largest_block(&self) -> u64 {
        const RECORDS_BYTES: u64 = 4096;
        self.heap_bytes().saturating_sub(spare_bytes(self.heap_bytes()) + RECORDS_BYTES + room::END)
    }
}

/// What blocks leave free of a heap, so that a hold seldom has to evict for its lease.
pub(super) fn spare_bytes(heap_bytes: u64) -> u64 {
    1024 + (heap_bytes / 512).min(1 << 20)
}

impl Index<'_> {
    #[inline(always)]
    pub fn root(&self, field: Field) -> u64 {
        self.get(ROOT, field)
    }

    #[inline(always)]
    pub fn set_root(&self, field: Field, value: u64) {
        self.set(ROOT, field, value);
    }

    pub fn count(&self, what: Count, amount: u64) {
        let counter = COUNTS.nth(what as u64);
        self.set_root(counter, self.root(counter).wrapping_add(amount));
    }

    pub fn budgets(&self) -> Budgets {
        Budgets { memory_bytes: self.root(MEMORY_BUDGET), disk_bytes: self.root(DISK_BUDGET) }
    }

    /// Makes an empty index in a zeroed arena of the size that the budgets' [`Division`] has.
    pub fn format(&self, budgets: Budgets, grain_sectors: u64, seed: u64, first_event: u64) {
        let division = Division::of(budgets);
        let counts = [division.events, division.ghosts, division.pages, division.slots];
        let places = [(EVENTS, EVENT_COUNT), (GHOSTS, GHOST_COUNT), (PAGES, PAGE_COUNT), (SLOT_BITS, SLOT_COUNT)];
        let mut next = ROOT + END.div_ceil(WORD_BYTES);
        for (((start, length), count), words) in places.into_iter().zip(counts).zip(division.arrays()) {
            self.set_root(start, next);
            self.set_root(length, count);
            next += words;
        }
        self.set_root(MEMORY_BUDGET, budgets.memory_bytes);
        self.set_root(DISK_BUDGET, budgets.disk_bytes);
        self.set_root(SEED, seed);
        self.set_root(GRAIN, grain_sectors);
        self.set_root(FIRST_EVENT, first_event);
        self.set_root(NEXT_EVENT, first_event);
        self.format_heap(division.heap_start(), division.heap_bytes() / WORD_BYTES);
        self.add_bucket();
        self.set_root(LAST_EXTENT, self.new_record(extent::END).unwrap_or(NONE));
    }
}
