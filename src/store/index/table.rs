//! Finds keys and spaces by their bytes. The table grows by one bucket at a time, so no transaction is long.

use twox_hash::XxHash3_64;

use super::arena::{Field, Index, NONE, REF, Ref};
use super::records::chunk::LINK;
use super::records::entry::{SPACE, TEXT, TEXT_BYTES};
use super::root::{BUCKETS, ENTRIES, PAGE_COUNT, PAGES, ROOT, SEED};

pub(super) const BUCKETS_IN_A_PAGE: u64 = 96;
/// An element of the array of pages.
pub(super) const PAGE: Field = Field::new(0, REF);
/// The start of a space's digest.
pub(super) const DIGEST_START: Field = Field::new(8 * TEXT, 64);

impl Index<'_> {
    pub fn name_of(&self, entry: Ref) -> &[u8] {
        self.text(entry, TEXT, self.get(entry, TEXT_BYTES))
    }

    /// It depends on the space's digest alone, so it outlives the space's record.
    pub(super) fn hash(&self, space: Ref, name: &[u8]) -> u64 {
        let of_space = if space == NONE { 0 } else { self.get(space, DIGEST_START) };
        XxHash3_64::oneshot_with_seed(self.root(SEED) ^ of_space, name)
    }

    pub(super) fn hash_of(&self, entry: Ref) -> u64 {
        self.hash(self.get(entry, SPACE), self.name_of(entry))
    }

    /// The field that starts a bucket's list.
    fn bucket(&self, number: u64) -> (Ref, Field) {
        (self.get(self.root(PAGES), PAGE.nth(number / BUCKETS_IN_A_PAGE)), LINK.nth(number % BUCKETS_IN_A_PAGE))
    }

    fn bucket_for(&self, hash: u64) -> (Ref, Field) {
        let count = self.root(BUCKETS);
        let mask = count.next_power_of_two() - 1;
        self.bucket(if hash & mask < count { hash & mask } else { hash & (mask >> 1) })
    }

    /// A table that grows moves entries only to later buckets.
    pub fn entries_in(&self, bucket: u64) -> impl Iterator<Item = Ref> {
        let (page, head) = self.bucket(bucket);
        self.chain(self.get(page, head), LINK)
    }

    /// A key of `space`, or with `NONE` a space by its digest.
    pub fn find(&self, space: Ref, name: &[u8]) -> Option<Ref> {
        let (page, head) = self.bucket_for(self.hash(space, name));
        let mut entries = self.chain(self.get(page, head), LINK);
        entries.find(|&entry| self.get(entry, SPACE) == space && self.name_of(entry) == name)
    }

    /// Adds a record of `bytes` under a name that is not there.
    pub(super) fn new_entry(&self, space: Ref, name: &[u8], bytes: u64) -> Option<Ref> {
        let entry = self.new_record(bytes)?;
        self.set(entry, SPACE, space);
        self.set(entry, TEXT_BYTES, name.len() as u64);
        self.set_text(entry, TEXT, name);
        self.prepend(self.bucket_for(self.hash(space, name)), entry, LINK);
        self.add(ROOT, ENTRIES, 1);
        if 2 * self.root(ENTRIES) > 3 * self.root(BUCKETS) {
            self.add_bucket();
        }
        Some(entry)
    }

    pub(super) fn remove_entry(&self, entry: Ref) {
        let mut holder = self.bucket_for(self.hash_of(entry));
        while self.get(holder.0, holder.1) != entry {
            holder = (self.get(holder.0, holder.1), LINK);
        }
        self.set(holder.0, holder.1, self.take(entry, LINK));
        self.subtract(ROOT, ENTRIES, 1);
    }

    /// For an index that is being built, so that no entry has to be moved later.
    pub fn reserve_buckets(&self, entries: u64) {
        (self.root(BUCKETS)..(2 * entries).div_ceil(3)).for_each(|_| self.add_bucket());
    }

    /// Splits the bucket whose turn it is. If there is no room for that, the lists grow longer until there is.
    pub(super) fn add_bucket(&self) {
        let count = self.root(BUCKETS);
        if count.is_multiple_of(BUCKETS_IN_A_PAGE) {
            let (number, bytes) = (count / BUCKETS_IN_A_PAGE, LINK.nth(BUCKETS_IN_A_PAGE).first_bit() / 8);
            let Some(page) = (number < self.root(PAGE_COUNT)).then(|| self.new_record(bytes)).flatten() else { return };
            self.set(self.root(PAGES), PAGE.nth(number), page);
        }
        self.set_root(BUCKETS, count + 1);
        let Some(level) = count.checked_ilog2() else { return };
        let (page, head) = self.bucket(count - (1 << level));
        let mut next = self.take(page, head);
        while next != NONE {
            let entry = next;
            next = self.take(entry, LINK);
            self.prepend(self.bucket_for(self.hash_of(entry)), entry, LINK);
        }
    }
}
