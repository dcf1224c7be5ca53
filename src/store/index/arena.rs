//! Shared memory as records of bit fields, changed in transactions.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, compiler_fence};

use super::lock::SharedIndex;

/// A record's place, in words from the start of the arena.
pub(crate) type Ref = u64;
pub(crate) const NONE: Ref = 0;
pub(crate) const WORD_BYTES: u64 = 8;
/// The bits of a field that holds a [`Ref`], which reach 8 TiB.
pub(crate) const REF: u64 = 40;
/// The longest transaction, which makes a space, its first key and a page of buckets, has about 300 changes.
pub(super) const LOG_ENTRIES: usize = 512;

/// The start of the arena, which no transaction changes.
#[repr(C)]
pub(crate) struct Head {
    /// Tells this memory from another segment that has the same id.
    pub token: [AtomicU64; 2],
    /// The number of the member that has the lock, or 0.
    pub lock: AtomicU32,
    /// How many processes have ever joined.
    pub members: AtomicU32,
    /// Grows while the lock's holders make progress.
    pub commits: AtomicU64,
    pub(super) logged: AtomicU64,
    /// The offset and the count of the bytes that a change wrote, and what they held.
    log: [[AtomicU64; 2]; LOG_ENTRIES],
}

/// Some bits of a record.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    first_bit: u64,
    bits: u64,
}

impl Field {
    /// It must lie within eight bytes.
    pub const fn new(first_bit: u64, bits: u64) -> Self {
        assert!(first_bit % 8 + bits <= 64);
        Self { first_bit, bits }
    }

    /// An element of the array that starts with this field.
    pub const fn nth(self, index: u64) -> Self {
        Self { first_bit: self.first_bit + index * self.bits, ..self }
    }

    pub const fn first_bit(self) -> u64 {
        self.first_bit
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }
}

/// Declares fields that follow each other from a bit on, as `NAME: bits;` or `NAME: bits, count;`. `END` is the byte
/// after the last.
macro_rules! fields {
    (from $start:expr;) => {
        #[allow(dead_code, reason = "not every record is made by its size")]
        pub const END: u64 = u64::div_ceil($start, 8);
    };
    (from $start:expr; $(#[$doc:meta])* $name:ident: $bits:expr $(, $count:expr)?; $($rest:tt)*) => {
        $(#[$doc])*
        pub const $name: $crate::store::index::arena::Field = $crate::store::index::arena::Field::new($start, $bits);
        $crate::store::index::arena::fields!(from $name.first_bit() + $bits $(* $count)?; $($rest)*);
    };
}

pub(crate) use fields;

/// The index, to the holder of its lock. Dropping it commits, or in a panic undoes, what is not committed yet.
pub(crate) struct Index<'a> {
    pub(super) shared: &'a SharedIndex,
    /// False while the index is being built, and nobody else can see it.
    pub(super) is_logged: bool,
}

impl Index<'_> {
    #[inline(always)]
    fn pointer(&self, offset: u64, bytes: u64) -> *mut u8 {
        let segment = &self.shared.segment;
        assert!(offset >= size_of::<Head>() as u64 && offset + bytes <= segment.bytes(), "a record left the index");
        segment.as_ptr().wrapping_add(offset as usize)
    }

    #[inline(always)]
    fn read_word(&self, offset: u64) -> u64 {
        // SAFETY: the bytes are in the segment.
        u64::from_le(unsafe { self.pointer(offset, WORD_BYTES).cast::<u64>().read_unaligned() })
    }

    /// Writes no byte but the first `bytes`, since the next may be a block's, which a GPU is filling.
    fn write_bytes(&self, offset: u64, bytes: u64, value: u64) {
        let to = self.pointer(offset, bytes);
        for (index, byte) in value.to_le_bytes().into_iter().enumerate().take(bytes as usize) {
            // SAFETY: the bytes are in the segment, and this thread has its lock.
            unsafe { to.add(index).write_volatile(byte) };
        }
    }

    #[inline(always)]
    pub fn get(&self, record: Ref, field: Field) -> u64 {
        self.read_word(record * WORD_BYTES + field.first_bit / 8) >> (field.first_bit % 8) & field.mask()
    }

    #[inline(always)]
    pub fn is(&self, record: Ref, field: Field) -> bool {
        self.get(record, field) != 0
    }

    /// It is inlined, like all that take a field, so that the field's shifts and masks are constants (`store_open`).
    #[inline(always)]
    pub fn set(&self, record: Ref, field: Field, value: u64) {
        assert!(value <= field.mask(), "{value} does not fit in a field of the index");
        let (offset, shift) = (record * WORD_BYTES + field.first_bit / 8, field.first_bit % 8);
        let (old, bytes) = (self.read_word(offset), (shift + field.bits).div_ceil(8));
        let new = old & !(field.mask() << shift) | value << shift;
        if new == old {
            return;
        }
        if !self.is_logged {
            // SAFETY: the bytes are in the segment, of which nothing else uses any yet.
            return unsafe { self.pointer(offset, WORD_BYTES).cast::<u64>().write_unaligned(new.to_le()) };
        }
        self.log_and_write(offset, bytes, [old, new]);
    }

    #[inline(never)]
    fn log_and_write(&self, offset: u64, bytes: u64, [old, new]: [u64; 2]) {
        let head = self.shared.head();
        let count = head.logged.load(Ordering::Relaxed);
        let [place, held] = &head.log[count as usize];
        place.store(offset << 4 | bytes, Ordering::Relaxed);
        held.store(old, Ordering::Relaxed);
        head.logged.store(count + 1, Ordering::Release);
        // A kill falls between two instructions, so only the compiler could put the change before its entry.
        compiler_fence(Ordering::SeqCst);
        self.write_bytes(offset, bytes, new);
        #[cfg(test)]
        super::tests::watch(self);
    }

    #[inline(always)]
    pub fn add(&self, record: Ref, field: Field, amount: u64) {
        self.set(record, field, self.get(record, field) + amount);
    }

    #[inline(always)]
    pub fn subtract(&self, record: Ref, field: Field, amount: u64) {
        let rest = self.get(record, field).checked_sub(amount).expect("a count of the index fell below 0");
        self.set(record, field, rest);
    }

    /// The bytes of a record from byte `start` on. Do not keep them past a change of that record.
    pub fn text(&self, record: Ref, start: u64, bytes: u64) -> &[u8] {
        // SAFETY: the bytes are in the segment, and only the holder of the lock changes records.
        unsafe { std::slice::from_raw_parts(self.pointer(record * WORD_BYTES + start, bytes), bytes as usize) }
    }

    pub fn set_text(&self, record: Ref, start: u64, text: &[u8]) {
        for (index, chunk) in (0..).zip(text.chunks(WORD_BYTES as usize)) {
            let mut word = [0; WORD_BYTES as usize];
            word[..chunk.len()].copy_from_slice(chunk);
            let field = Field::new(8 * (start + index * WORD_BYTES), 8 * chunk.len() as u64);
            self.set(record, field, u64::from_le_bytes(word));
        }
    }

    /// The records of a list, each of which names the next in `link`.
    pub fn chain(&self, first: Ref, link: Field) -> impl Iterator<Item = Ref> + Clone {
        let some = |record: Ref| (record != NONE).then_some(record);
        std::iter::successors(some(first), move |&record| some(self.get(record, link)))
    }

    /// Puts a whole list in front of the one that a field of `holder` starts.
    pub fn prepend(&self, (holder, field): (Ref, Field), first: Ref, link: Field) {
        if let Some(last) = self.chain(first, link).last() {
            self.set(last, link, self.get(holder, field));
            self.set(holder, field, first);
        }
    }

    /// Takes the first record off such a list.
    pub fn pop(&self, (holder, field): (Ref, Field), link: Field) -> Option<Ref> {
        let first = self.chain(self.get(holder, field), link).next()?;
        self.set(holder, field, self.get(first, link));
        Some(first)
    }

    /// Gives a field's value, and leaves 0 in it.
    pub fn take(&self, record: Ref, field: Field) -> u64 {
        let value = self.get(record, field);
        self.set(record, field, 0);
        value
    }

    /// Keeps the changes so far, whatever becomes of this process.
    pub fn commit(&self) {
        let head = self.shared.head();
        head.logged.store(0, Ordering::Release);
        compiler_fence(Ordering::SeqCst);
        head.commits.store(head.commits.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        #[cfg(test)]
        super::tests::watch(self);
    }

    /// Undoes the changes since the last commit. If it is cut short, it can be done again.
    pub fn roll_back(&self) {
        let head = self.shared.head();
        for [place, held] in head.log[..head.logged.load(Ordering::Acquire) as usize].iter().rev() {
            let place = place.load(Ordering::Relaxed);
            self.write_bytes(place >> 4, place & 15, held.load(Ordering::Relaxed));
        }
        self.commit();
    }
}

impl Drop for Index<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.roll_back();
        } else {
            self.commit();
        }
        self.shared.unlock();
    }
}
