//! The bytes of the index file, which `docs/store-format.md` specifies. Pure.

use std::ops::Range;

use twox_hash::XxHash3_64;

use crate::error::{Result, error};
use crate::store::MAX_KEY_BYTES;
use crate::store::budgets::Budgets;
use crate::store::index::order::MOST_REUSES;
use crate::store::share::{Form, Share};
use crate::store::space::DESCRIPTION_BYTES;
use crate::store::stats::COUNTERS;

const MAGIC: [u8; 8] = *b"KVFSTORE";
pub(crate) const VERSION: u64 = 1;
/// The magic, the version and their seal, with which every format starts.
pub(crate) const PREAMBLE_BYTES: usize = 24;
pub(crate) const SECTOR_BYTES: u64 = 512;
pub(crate) const RECORD_BYTES: u64 = 128;
/// The preamble and each copy of the state have a page, so that a torn write of one spares the others.
const PAGE_BYTES: u64 = 4096;
pub(crate) const HEADER_BYTES: u64 = 3 * PAGE_BYTES;
pub(crate) const MOST_SLOTS: u64 = 1 << 26;
/// The records of one space.
pub(crate) const SPACE_PIECES: usize = 4;

/// What the two files share of a budget. The rest is for the header, the lock file, and the file system's own use.
fn shared_bytes(budget: u64) -> u64 {
    budget.saturating_sub(HEADER_BYTES + 4 * PAGE_BYTES + budget / 1024)
}

/// How long the file of blocks may be beside so many slots. It always leaves a slot for each 4 KiB.
pub(crate) fn most_sectors(budget: u64, slots: u64) -> u64 {
    let for_slots = (slots * RECORD_BYTES).max(budget / 32).max(PAGE_BYTES);
    shared_bytes(budget).saturating_sub(for_slots) / PAGE_BYTES * (PAGE_BYTES / SECTOR_BYTES)
}

/// How many slots the index file may have beside so many sectors.
pub(crate) fn most_slots(budget: u64, sectors: u64) -> u64 {
    shared_bytes(budget).saturating_sub(sectors * SECTOR_BYTES) / RECORD_BYTES
}

pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

#[inline]
fn number(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

/// Numbers, and then their checksum.
pub(crate) fn seal(numbers: &[u64]) -> Vec<u8> {
    let mut bytes: Vec<u8> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
    bytes.extend(checksum(&bytes).to_le_bytes());
    bytes
}

fn sealed_page(numbers: &[u64]) -> Vec<u8> {
    let mut page = seal(numbers);
    page.resize(PAGE_BYTES as usize, 0);
    page
}

/// The header's first page.
pub(crate) fn preamble() -> Vec<u8> {
    sealed_page(&[number(&MAGIC), VERSION])
}

pub(crate) fn unseal<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let (body, sum) = bytes.get(..8 * N + 8)?.split_at(8 * N);
    (checksum(body) == number(sum)).then(|| std::array::from_fn(|place| number(&body[8 * place..][..8])))
}

/// What the header says of the store. Its two copies are written in turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct State {
    pub generation: u64,
    pub budgets: Budgets,
    /// How many slots the file has, if none of them is being written. Then a bad record is damage, not a crash.
    pub settled_slots: Option<u64>,
    pub counts: [u64; COUNTERS],
}

impl State {
    pub fn new(budgets: Budgets) -> Self {
        Self { generation: 0, budgets, settled_slots: None, counts: [0; COUNTERS] }
    }

    /// Whether a file that has so many slots has lost some.
    pub fn is_cut_to(&self, slots: u64) -> bool {
        self.settled_slots.is_some_and(|settled| settled > slots)
    }

    pub fn offset(&self) -> u64 {
        PAGE_BYTES * (1 + self.generation % 2)
    }

    pub fn to_page(&self) -> Vec<u8> {
        let Budgets { memory_bytes, disk_bytes } = self.budgets;
        let first = [self.generation, memory_bytes, disk_bytes, self.settled_slots.unwrap_or(u64::MAX)];
        sealed_page(&[&first[..], &self.counts].concat())
    }

    /// A whole header, with this as its only state.
    pub fn to_header(&self) -> Vec<u8> {
        let mut header = preamble();
        header.resize(self.offset() as usize, 0);
        header.extend(self.to_page());
        header.resize(HEADER_BYTES as usize, 0);
        header
    }

    /// The newer of the copies that are whole.
    pub fn newest(header: &[u8]) -> Option<Self> {
        let read = |page: u64| {
            let numbers = unseal::<{ 4 + COUNTERS }>(header.get((page * PAGE_BYTES) as usize..)?)?;
            let [generation, memory_bytes, disk_bytes, slots, counts @ ..] = numbers;
            let (budgets, settled_slots) = (Budgets { memory_bytes, disk_bytes }, (slots != u64::MAX).then_some(slots));
            let state = Self { generation, budgets, settled_slots, counts };
            (state.offset() == page * PAGE_BYTES && generation < 1 << 62 && budgets.check().is_ok()).then_some(state)
        };
        [1, 2].into_iter().filter_map(read).max_by_key(|state| state.generation)
    }
}

/// Whether the header starts as an index file does. One of a newer format is refused.
pub(crate) fn has_preamble(header: &[u8]) -> Result<bool> {
    match unseal(header) {
        Some([magic, version]) if magic == number(&MAGIC) && version > VERSION => Err(error!(
            Unsupported,
            "it has format version {version}, but kvferry {} reads up to {VERSION}; upgrade kvferry, or use another \
             folder",
            crate::VERSION
        )),
        numbers => Ok(numbers == Some([number(&MAGIC), VERSION])),
    }
}

/// One slot of the index file: a piece of a space's description, or one extent of a part.
#[derive(Clone, Copy)]
pub(crate) struct Record(pub [u8; RECORD_BYTES as usize]);

const CHECK: Range<usize> = 0..6;
/// The length of a key, or [`KIND_OF_SPACE`].
const KIND: usize = 6;
const KIND_OF_SPACE: u8 = 255;
/// Whether a part is packed, or which piece of a space this is.
const VARIANT: usize = 7;
const SPACE_ID: Range<usize> = 8..16;
const PIECE: Range<usize> = 16..16 + DESCRIPTION_BYTES / SPACE_PIECES;
const SUM: Range<usize> = 16..24;
const PRIMARY_BYTES: Range<usize> = 24..28;
const TAIL_BYTES: Range<usize> = 28..32;
const SHARE: usize = 32;
const START: Range<usize> = 42..47;
const SECTORS: Range<usize> = 47..50;
const OFFSET: Range<usize> = 50..53;
const KEY: usize = 53;
/// A key's age is rewritten in place. It has a check of its own, so a torn write loses nothing else.
const USED_AT: Range<usize> = 117..125;
const REUSES: usize = 125;
const AGE_CHECK: Range<usize> = 126..128;

/// A part, as each of its records has it.
pub(crate) struct PartName<'a> {
    pub space_id: u64,
    pub key: &'a [u8],
    pub form: Form,
    pub sum: u64,
}

/// When a key was last used, and how often again.
pub(crate) type Age = (u64, u64);

impl Record {
    pub const EMPTY: Self = Self([0; RECORD_BYTES as usize]);

    fn put(&mut self, place: Range<usize>, value: u64) {
        self.0[place.clone()].copy_from_slice(&value.to_le_bytes()[..place.len()]);
    }

    #[inline]
    fn number(&self, place: Range<usize>) -> u64 {
        number(&self.0[place])
    }

    pub fn of_space(id: u64, description: &[u8], piece: usize) -> Self {
        let mut record = Self::EMPTY;
        (record.0[KIND], record.0[VARIANT]) = (KIND_OF_SPACE, piece as u8);
        record.put(SPACE_ID, id);
        record.0[PIECE].copy_from_slice(&description[piece * PIECE.len()..][..PIECE.len()]);
        record
    }

    /// It still needs [`Self::with_extent`].
    pub fn of_part(PartName { space_id, key, form, sum }: PartName<'_>, (used_at, reuses): Age) -> Self {
        let mut record = Self::EMPTY;
        (record.0[KIND], record.0[VARIANT], record.0[REUSES]) = (key.len() as u8, form.is_packed.into(), reuses as u8);
        record.put(SPACE_ID, space_id);
        record.put(SUM, sum);
        record.put(PRIMARY_BYTES, form.primary_bytes);
        record.put(TAIL_BYTES, form.tail_bytes);
        record.0[SHARE..START.start].copy_from_slice(form.share.numbers().map(u16::to_le_bytes).as_flattened());
        record.0[KEY..][..key.len()].copy_from_slice(key);
        record.put(USED_AT, used_at);
        record.put(AGE_CHECK, record.age_check());
        record
    }

    /// `offset` counts the part's sectors before these.
    pub fn with_extent(mut self, sectors: Range<u64>, offset: u64) -> Self {
        self.put(START, sectors.start);
        self.put(SECTORS, sectors.end - sectors.start);
        self.put(OFFSET, offset);
        self
    }

    /// The check covers the slot, so a record that lands in another is not believed.
    pub fn sealed_for(mut self, slot: u64) -> Self {
        self.put(CHECK, self.check(slot));
        self
    }

    fn check(&self, slot: u64) -> u64 {
        let end = if self.is_space() { self.0.len() } else { USED_AT.start };
        XxHash3_64::oneshot_with_seed(slot, &self.0[KIND..end]) & ((1 << (8 * CHECK.len())) - 1)
    }

    fn age_check(&self) -> u64 {
        checksum(&self.0[USED_AT.start..AGE_CHECK.start]) & u64::from(u16::MAX)
    }

    pub fn is_empty(&self) -> bool {
        self.0 == Self::EMPTY.0
    }

    pub fn is_space(&self) -> bool {
        self.0[KIND] == KIND_OF_SPACE
    }

    /// Nothing else may be asked of a record that is not.
    pub fn is_valid(&self, slot: u64) -> bool {
        let is_well_formed = match usize::from(self.0[KIND]) {
            1..=MAX_KEY_BYTES => self.0[VARIANT] <= 1 && !self.sectors().is_empty() && self.form().share.cells() > 0,
            _ => self.is_space() && usize::from(self.0[VARIANT]) < SPACE_PIECES,
        };
        is_well_formed && self.number(CHECK) == self.check(slot)
    }

    pub fn space_id(&self) -> u64 {
        self.number(SPACE_ID)
    }

    pub fn piece(&self) -> (usize, &[u8]) {
        (self.0[VARIANT].into(), &self.0[PIECE])
    }

    pub fn key(&self) -> &[u8] {
        &self.0[KEY..][..self.0[KIND].into()]
    }

    pub fn sum(&self) -> u64 {
        self.number(SUM)
    }

    pub fn form(&self) -> Form {
        let number = |place: usize| self.number(SHARE + 2 * place..SHARE + 2 * place + 2) as u16;
        Form {
            share: Share::from_numbers(std::array::from_fn(number)),
            is_packed: self.0[VARIANT] == 1,
            primary_bytes: self.number(PRIMARY_BYTES),
            tail_bytes: self.number(TAIL_BYTES),
        }
    }

    pub fn sectors(&self) -> Range<u64> {
        self.number(START)..self.number(START) + self.number(SECTORS)
    }

    pub fn offset(&self) -> u64 {
        self.number(OFFSET)
    }

    /// A key whose age is lost counts as the oldest.
    pub fn age(&self) -> Age {
        let (used_at, reuses) = (self.number(USED_AT), u64::from(self.0[REUSES]));
        let is_valid = self.number(AGE_CHECK) == self.age_check() && used_at < 1 << 62;
        if is_valid { (used_at, reuses.min(MOST_REUSES)) } else { (0, 0) }
    }
}
