//! Checks a whole index, for tests: each chunk is free or is reached exactly once, and every count agrees.

use std::collections::{BTreeMap, BTreeSet};

use super::arena::{Field, Index, NONE, Ref, WORD_BYTES};
use super::bins::{BINS, Bins, bin_of};
use super::extents::{FREE_EXTENTS, SLOT_WORD};
use super::heap::{FREE_CHUNKS, LEAST_WORDS};
use super::keys::Level;
use super::leases::Kind;
use super::order::{CLASSES, CURSORS, Cursor};
use super::records::chunk::{self, LINK};
use super::records::{entry, extent, lease, part, room, space};
use super::root::{self, Division, ROOT};
use super::table::{BUCKETS_IN_A_PAGE, PAGE};
use crate::store::disk::format::{HEADER_BYTES, RECORD_BYTES, SECTOR_BYTES};
use crate::store::share;

/// The counts of a space, in the order in which [`Audit::key`] gives its share of them.
const SPACE_COUNTS: [Field; 6] =
    [space::ENTRIES, space::WHOLE_KEYS, space::WHOLE_BYTES, space::PART_BYTES, space::MEMORY_BYTES, space::DISK_BYTES];

struct Audit<'a> {
    index: &'a Index<'a>,
    /// The chunks in use that nothing has led to yet.
    unreached: BTreeSet<Ref>,
    chunk_count: usize,
    /// The extents with sectors in use whose owner has not been found yet.
    unowned: BTreeSet<Ref>,
    slots: BTreeSet<u64>,
    room_words: u64,
}

impl Index<'_> {
    /// Panics at the first thing that is wrong. It changes nothing.
    pub fn audit(&self) {
        assert!(!self.has_garbage(), "dead keys or rooms were left to be freed");
        let (unreached, unowned, slots) = Default::default();
        let mut audit = Audit { index: self, unreached, chunk_count: 0, unowned, slots, room_words: 0 };
        audit.heap();
        audit.disk();
        let (spaces, keys) = audit.table();
        audit.order(&keys);
        let pins = audit.leases();
        audit.keys_and_spaces(&spaces, &keys, &pins);
        for list in [root::RETIRED, root::ERASING] {
            audit.extents(self.root(list));
        }
        audit.slot_bits();
        assert!(audit.unreached.is_empty(), "chunks have leaked: {:?}", audit.unreached);
        assert!(audit.unowned.is_empty(), "extents have leaked: {:?}", audit.unowned);
        assert_eq!(audit.room_words, self.root(root::ROOM_WORDS), "the words of rooms");
    }
}

impl Audit<'_> {
    /// Notes the one way to a chunk, which must have at least `bytes`.
    fn reach(&mut self, chunk: Ref, bytes: u64, what: &str) {
        assert!(self.unreached.remove(&chunk), "{what} {chunk} is no chunk in use, or is reached twice");
        assert!(self.index.get(chunk, chunk::WORDS) * WORD_BYTES >= bytes, "{what} {chunk} is too short");
    }

    /// With `back`, each record must also name the one before it there.
    fn list(&self, first: Ref, link: Field, back: Option<Field>) -> Vec<Ref> {
        let list: Vec<_> = self.index.chain(first, link).take(self.chunk_count + 1).collect();
        assert!(list.len() <= self.chunk_count, "the list from {first} is a circle");
        if let Some(back) = back {
            for (&record, &before) in list.iter().zip([NONE].iter().chain(&list)) {
                assert_eq!(self.index.get(record, back), before, "the link back from {record}");
            }
        }
        list
    }

    fn heap(&mut self) {
        let index = self.index;
        let mut chunk = Division::of(index.budgets()).heap_start();
        let (end, mut free, mut follows_free) = (chunk + index.root(root::HEAP_WORDS), BTreeSet::new(), false);
        while chunk < end {
            let (words, is_free) = (index.get(chunk, chunk::WORDS), index.is(chunk, chunk::IS_FREE));
            assert!(words >= LEAST_WORDS && chunk + words <= end, "chunk {chunk} has {words} words");
            assert_eq!(index.is(chunk, chunk::FOLLOWS_FREE), follows_free, "whether chunk {chunk} follows a free one");
            if is_free {
                assert!(!follows_free, "free chunk {chunk} was not joined with the one before it");
                assert_eq!(index.get(chunk + words - 1, chunk::WORDS), words, "the last word of free chunk {chunk}");
                free.insert(chunk);
            } else {
                self.unreached.insert(chunk);
            }
            (chunk, follows_free) = (chunk + words, is_free);
        }
        assert!(!index.is(end, chunk::IS_FREE), "the word after the heap reads as a free chunk");
        let free_words: u64 = free.iter().map(|&chunk| index.get(chunk, chunk::WORDS)).sum();
        assert_eq!(free_words, index.root(root::FREE_WORDS), "the free words");
        self.chunk_count = free.len() + self.unreached.len();
        self.bins(&FREE_CHUNKS, free);
    }

    fn bins(&self, bins: &Bins, mut free: BTreeSet<Ref>) {
        for bin in 0..BINS {
            let list = self.list(self.index.root(bins.heads.nth(bin)), LINK, Some(chunk::BACK));
            let is_marked = self.index.is(ROOT, Field::new(bins.masks.first_bit() + bin, 1));
            assert_eq!(is_marked, !list.is_empty(), "the bit of bin {bin}");
            for range in list {
                assert!(free.remove(&range), "{range} is in bin {bin}, but is not free");
                assert_eq!(bin_of((bins.size_of)(self.index, range)), bin, "the bin of {range}");
            }
        }
        assert!(free.is_empty(), "free ranges are in no bin: {free:?}");
    }

    /// Walks the extents from the end of the file to its start.
    fn disk(&mut self) {
        let (index, mut free) = (self.index, BTreeSet::new());
        let all = self.list(index.root(root::LAST_EXTENT), extent::BEFORE, Some(extent::AFTER));
        self.reach(all[0], extent::END, "the last extent");
        assert!(!index.is(all[0], extent::IS_FREE), "the last extent is marked as free");
        assert_eq!(index.get(all[all.len() - 1], extent::START), 0, "the start of the first extent");
        for (&after, &own) in all.iter().zip(&all[1..]) {
            assert!(index.get(own, extent::START) < index.get(after, extent::START), "extent {own} has no sectors");
            if index.is(own, extent::IS_FREE) {
                assert!(after != all[0] && !free.contains(&after), "free extent {own} was not joined with the next");
                self.reach(own, extent::END, "free extent");
                free.insert(own);
            } else {
                self.unowned.insert(own);
            }
        }
        self.bins(&FREE_EXTENTS, free);
        let used: u64 = self.unowned.iter().map(|&own| index.sectors_of(own)).sum();
        assert_eq!(used, index.root(root::USED_SECTORS), "the used sectors");

        let [sectors, slots, budget] = [root::FILE_SECTORS, root::FILE_SLOTS, root::DISK_BUDGET].map(|f| index.root(f));
        assert!(index.get(all[0], extent::START) <= sectors, "extents lie past the end of their file");
        let bytes = sectors * SECTOR_BYTES + slots * RECORD_BYTES;
        assert!(bytes <= budget.saturating_sub(HEADER_BYTES), "the files may take {bytes} bytes of {budget}");
    }

    /// Gives the bytes of the list that starts with `first`.
    fn extents(&mut self, first: Ref) -> u64 {
        let (index, mut sectors) = (self.index, 0);
        for own in self.list(first, LINK, None) {
            self.reach(own, extent::END, "extent");
            assert!(self.unowned.remove(&own) || index.sectors_of(own) == 0, "extent {own} is not in the file");
            assert!(self.slots.insert(index.get(own, extent::SLOT)), "extent {own} shares its slot");
            sectors += index.sectors_of(own);
        }
        sectors * SECTOR_BYTES
    }

    fn slot_bits(&self) {
        let (index, count) = (self.index, self.index.root(root::SLOT_COUNT));
        let mut marked = BTreeSet::new();
        for word in 0..count.div_ceil(64) {
            let bits = index.get(index.root(root::SLOT_BITS), SLOT_WORD.nth(word));
            marked.extend(
                (0..64 - u64::from(bits.leading_zeros())).filter(|b| bits >> b & 1 == 1).map(|b| 64 * word + b),
            );
        }
        assert_eq!(marked, self.slots, "the slots that are marked, and those that extents have");
        assert!(marked.last().is_none_or(|&last| last < count.min(index.root(root::FILE_SLOTS))), "a slot is too high");
        let first_free = index.root(root::FIRST_FREE_SLOT);
        assert_eq!(marked.range(..first_free).count() as u64, first_free, "the slots before the first free one");
    }

    /// Gives the bytes of the list that starts with `first`.
    fn rooms(&mut self, first: Ref) -> u64 {
        let (list, mut bytes) = (self.list(first, LINK, None), 0);
        for (own, range) in list.into_iter().zip(self.index.rooms(first)) {
            assert!(range.start >= own * WORD_BYTES + room::END, "room {own} covers its own header");
            self.reach(own, range.end - own * WORD_BYTES, "room");
            self.room_words += self.index.get(own, chunk::WORDS);
            bytes += range.end - range.start;
        }
        bytes
    }

    /// Gives the spaces and the keys that it has.
    fn table(&mut self) -> (BTreeSet<Ref>, BTreeSet<Ref>) {
        let (index, buckets) = (self.index, self.index.root(root::BUCKETS));
        for page in 0..buckets.div_ceil(BUCKETS_IN_A_PAGE) {
            let bytes = LINK.nth(BUCKETS_IN_A_PAGE).first_bit() / 8;
            self.reach(index.get(index.root(root::PAGES), PAGE.nth(page)), bytes, "page");
        }
        let (mut spaces, mut keys) = (BTreeSet::new(), BTreeSet::new());
        for bucket in 0..buckets {
            for own in self.list(index.entries_in(bucket).next().unwrap_or(NONE), LINK, None) {
                let space = index.get(own, entry::SPACE);
                assert_eq!(index.find(space, index.name_of(own)), Some(own), "what the name of entry {own} finds");
                assert!(!index.is(own, entry::IS_DEAD), "dead entry {own} is in the table");
                let is_cleared = space != NONE && index.is(space, entry::IS_DEAD);
                assert!(!is_cleared || bucket >= index.root(root::SWEPT_BUCKET), "the sweep has passed key {own}");
                assert!(if space == NONE { &mut spaces } else { &mut keys }.insert(own), "{own} is in two buckets");
            }
        }
        assert_eq!((spaces.len() + keys.len()) as u64, index.root(root::ENTRIES), "the entries of the table");
        let listed = self.list(index.root(root::SPACES), entry::OLDER, Some(entry::NEWER));
        assert_eq!(BTreeSet::from_iter(listed), spaces, "the spaces of the list, and of the table");
        (spaces, keys)
    }

    fn order(&self, keys: &BTreeSet<Ref>) {
        let (index, mut listed) = (self.index, BTreeSet::new());
        for class in 0..CLASSES {
            let mut list = self.list(index.root(root::NEWEST.nth(class)), entry::OLDER, Some(entry::NEWER));
            list.reverse();
            let ages: Vec<_> = list.iter().map(|&key| index.get(key, entry::USED_AT)).collect();
            assert!(ages.is_sorted() && ages.last() <= Some(&index.root(root::CLOCK)), "the ages of class {class}");
            assert!(list.iter().all(|&key| index.get(key, entry::REUSES) == class), "the reuses of class {class}");
            let passed: [&[Ref]; CURSORS as usize] = std::array::from_fn(|cursor| {
                let at = index.root(root::CURSOR.nth(cursor as u64 * CLASSES + class));
                let place = list.iter().chain(&[NONE]).position(|&key| key == at);
                &list[..place.unwrap_or_else(|| panic!("cursor {cursor} has left class {class}"))]
            });
            assert!(passed[Cursor::Oldest as usize].is_empty(), "class {class} has keys before its oldest");
            for (cursor, level) in [(Cursor::Memory, Level::Memory), (Cursor::Disk, Level::Disk)] {
                let may_go = |&&key: &&Ref| !index.is(key, entry::PINS) && index.is_any_in(level, key);
                assert_eq!(passed[cursor as usize].iter().find(may_go), None, "a key that eviction has passed");
            }
            listed.extend(list);
        }
        assert_eq!(&listed, keys, "the keys of the order, and of the table");
    }

    /// Gives the pins and the memory pins of each pinned key.
    fn leases(&mut self) -> BTreeMap<Ref, [u64; 2]> {
        let (index, mut pins) = (self.index, BTreeMap::<Ref, [u64; 2]>::new());
        for own in self.list(index.root(root::LEASES), LINK, Some(lease::NEWER)) {
            let (count, draft, kind) = (index.get(own, lease::COUNT), index.get(own, lease::DRAFT), index.kind_of(own));
            self.reach(own, lease::KEYS.nth(count).first_bit() / 8, "lease");
            match kind {
                Kind::Rooms => _ = self.rooms(draft),
                Kind::Extents => _ = self.extents(draft),
                Kind::Pins | Kind::MemoryPins => assert_eq!(draft, NONE, "the draft of a lease of pins"),
            }
            for place in 0..count {
                let [all, in_memory] = pins.entry(index.get(own, lease::KEYS.nth(place))).or_default();
                *all += 1;
                *in_memory += u64::from(kind == Kind::MemoryPins);
            }
        }
        pins
    }

    /// Dead keys are reached through their pins, and cleared spaces through their keys.
    fn keys_and_spaces(&mut self, spaces: &BTreeSet<Ref>, keys: &BTreeSet<Ref>, pins: &BTreeMap<Ref, [u64; 2]>) {
        let index = self.index;
        let mut counts: BTreeMap<_, _> = spaces.iter().map(|&space| (space, [0; SPACE_COUNTS.len()])).collect();
        for &key in keys.iter().chain(pins.keys().filter(|key| !keys.contains(key))) {
            let shares = self.key(key, !keys.contains(&key), pins.get(&key).copied().unwrap_or_default());
            let sums = counts.entry(index.get(key, entry::SPACE)).or_default();
            sums.iter_mut().zip(shares).for_each(|(sum, share)| *sum += share);
        }
        let mut cleared_entries = 0;
        for (own, sums) in counts {
            self.reach(own, space::END, "space");
            let is_cleared = !spaces.contains(&own);
            assert_eq!(index.is(own, entry::IS_DEAD), is_cleared, "whether space {own} is dead");
            assert_eq!(SPACE_COUNTS.map(|field| index.get(own, field)), sums, "the counts of space {own}");
            assert!(sums[0] > 0, "space {own} has no key");
            assert!(!is_cleared || !index.is(own, space::SLOTS), "cleared space {own} has slots");
            assert_eq!(self.extents(index.get(own, space::SLOTS)), 0, "the bytes of the slots of space {own}");
            cleared_entries += if is_cleared { sums[0] } else { 0 };
        }
        assert_eq!(cleared_entries, index.root(root::CLEARED_ENTRIES), "the entries of cleared spaces");
    }

    /// Gives what it adds to each of [`SPACE_COUNTS`].
    fn key(&mut self, key: Ref, is_dead: bool, pins: [u64; 2]) -> [u64; SPACE_COUNTS.len()] {
        let index = self.index;
        self.reach(key, entry::TEXT + index.get(key, entry::TEXT_BYTES), "key");
        assert_eq!(index.is(key, entry::IS_DEAD), is_dead, "whether key {key} is dead");
        assert_eq!([entry::PINS, entry::MEMORY_PINS].map(|field| index.get(key, field)), pins, "the pins of {key}");
        assert!(pins[0] > 0 || index.is(key, entry::PARTS), "key {key} has neither a pin nor a part");
        let [mut all, mut in_memory, mut on_disk] = [0; 3];
        for own in self.list(index.get(key, entry::PARTS), LINK, None) {
            self.reach(own, part::END, "part");
            let bytes = index.form_of(own).bytes();
            let (rooms, extents) =
                (self.rooms(index.get(own, part::ROOMS)), self.extents(index.get(own, part::EXTENTS)));
            assert!(rooms == 0 || rooms == bytes, "part {own} has {bytes} bytes, but its rooms have {rooms}");
            assert!(extents == 0 || extents >= bytes, "part {own} has {bytes} bytes, but its extents have {extents}");
            assert!(if is_dead { extents == 0 } else { rooms + extents > 0 }, "part {own} is in the wrong tiers");
            all += bytes;
            in_memory += rooms;
            on_disk += extents.min(bytes);
        }
        let is_whole =
            share::cells(&index.shares_of(key)) == index.description_of(index.get(key, entry::SPACE)).cells();
        assert_eq!(index.is(key, entry::IS_WHOLE), is_whole, "whether key {key} is whole");
        let counted = u64::from(is_whole && !is_dead);
        [1, counted, counted * all, all, in_memory, on_disk]
    }
}
