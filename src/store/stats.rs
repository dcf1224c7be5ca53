//! A store's figures, which all its processes share.

use super::disk::format::{HEADER_BYTES, RECORD_BYTES, SECTOR_BYTES};
use super::index::arena::Index;
use super::index::records::space;
use super::index::root::{COUNTS, Division, FILE_SECTORS, FILE_SLOTS};

/// The index file has room for this many counters.
pub(crate) const COUNTERS: usize = 24;

/// Each value is the counter's place in the index file.
#[derive(Clone, Copy)]
pub(crate) enum Count {
    AskedKeys = 0,
    MatchedKeys = 1,
    MemoryHits = 2,
    DiskHits = 3,
    Misses = 4,
    StoredKeys = 5,
    Evictions = 6,
    MemoryEvictions = 7,
    DiskEvictions = 8,
    NoRoom = 9,
    ShedWrites = 10,
    DiskErrors = 11,
    DamagedKeys = 12,
}

/// One of a store's [`Stats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Figure {
    /// The name of its field.
    pub name: &'static str,
    /// What it is, in a sentence.
    pub help: &'static str,
    /// Whether it only ever grows.
    pub is_counter: bool,
    /// The figure.
    pub value: u64,
}

macro_rules! stats {
    (levels { $(#[doc = $level_help:literal] $level:ident,)* } counters { $(#[doc = $help:literal] $counter:ident: $count:ident,)* }) => {
        /// A store's figures at one time. The counters are those of all its processes, and outlive a restart.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $(#[doc = $level_help] pub $level: u64,)*
            $(#[doc = $help] pub $counter: u64,)*
        }

        impl Stats {
            /// Every field, by name. Later releases may add some.
            pub fn figures(&self) -> Vec<Figure> {
                let figure = |name, help: &'static str, is_counter, value| Figure { name, help: help.trim(), is_counter, value };
                vec![
                    $(figure(stringify!($level), $level_help, false, self.$level),)*
                    $(figure(stringify!($counter), $help, true, self.$counter),)*
                ]
            }

            fn of_counters(index: &Index<'_>) -> Self {
                Self { $($counter: index.root(COUNTS.nth(Count::$count as u64)),)* ..Self::default() }
            }
        }
    };
}

stats! {
    levels {
        /// The budget of the memory tier.
        memory_budget_bytes,
        /// The memory that blocks, puts in flight and the index take.
        memory_used_bytes,
        /// The blocks in the memory tier, as they are packed.
        memory_block_bytes,
        /// The memory that the index takes, for the keys of both tiers.
        index_bytes,
        /// The budget of the disk tier.
        disk_budget_bytes,
        /// The most that the store's files take now.
        disk_used_bytes,
        /// The blocks in the disk tier, as they are packed.
        disk_block_bytes,
        /// The blocks that the disk tier lacks, if it is on.
        unwritten_bytes,
        /// The spaces that have any part of a key.
        spaces,
        /// The keys that are there, in any tier.
        keys,
        /// Their values, as an engine holds them.
        raw_bytes,
        /// The same as they are packed, each counted once.
        stored_bytes,
    }
    counters {
        /// Keys that a match or a hold asked for.
        asked_keys: AskedKeys,
        /// Those of them that it counted.
        matched_keys: MatchedKeys,
        /// Keys that a get found in memory.
        memory_hits: MemoryHits,
        /// Keys that a get found only on disk.
        disk_hits: DiskHits,
        /// Keys that a get did not find.
        misses: Misses,
        /// Keys whose last part was put.
        stored_keys: StoredKeys,
        /// Keys that were evicted from their last tier.
        evictions: Evictions,
        /// Keys that were evicted from memory.
        memory_evictions: MemoryEvictions,
        /// Keys that were evicted from the disk.
        disk_evictions: DiskEvictions,
        /// Keys for which a put found no room.
        no_room: NoRoom,
        /// Keys that did not reach the disk, since it was too slow, failing or all held.
        shed_writes: ShedWrites,
        /// Reads, writes and flushes of the disk that failed.
        disk_errors: DiskErrors,
        /// Keys that were dropped, since their bytes on disk were damaged or could not be read.
        damaged_keys: DamagedKeys,
    }
}

/// One space of a store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SpaceInfo {
    /// 32 hexadecimal digits, which depend on the identity and the geometry alone.
    pub id: String,
    /// The identity, cut to 203 bytes.
    pub identity: String,
    /// The geometry of each cache, for people, cut likewise.
    pub geometry: String,
    /// The values of one key, as an engine holds them.
    pub block_bytes: u64,
    /// The keys that are there.
    pub keys: u64,
    /// Their room, each counted once.
    pub stored_bytes: u64,
    /// Its blocks in the memory tier.
    pub memory_bytes: u64,
    /// Its blocks in the disk tier.
    pub disk_bytes: u64,
}

impl SpaceInfo {
    pub(super) fn list(index: &Index<'_>) -> Vec<Self> {
        let describe = |record| {
            let description = index.description_of(record);
            Self {
                id: hex::encode(description.digest()),
                identity: description.identity(),
                geometry: description.geometry(),
                block_bytes: description.block_bytes(),
                keys: index.get(record, space::WHOLE_KEYS),
                stored_bytes: index.get(record, space::WHOLE_BYTES),
                memory_bytes: index.get(record, space::MEMORY_BYTES),
                disk_bytes: index.get(record, space::DISK_BYTES),
            }
        };
        index.spaces().map(describe).collect()
    }
}

impl Stats {
    pub(super) fn read(index: &Index<'_>) -> Self {
        let budgets = index.budgets();
        let sum = |field| index.spaces().map(|space| index.get(space, field)).sum::<u64>();
        let raw_of =
            |space| index.get(space, space::WHOLE_KEYS).saturating_mul(index.description_of(space).block_bytes());
        // Without a memory tier, most of the arrays' pages are never touched.
        let arrays = if budgets.memory_bytes > 0 { Division::of(budgets).bytes - index.heap_bytes() } else { 0 };
        let files = HEADER_BYTES + index.root(FILE_SLOTS) * RECORD_BYTES + index.root(FILE_SECTORS) * SECTOR_BYTES;
        let has_disk = budgets.disk_bytes > 0;
        Self {
            memory_budget_bytes: budgets.memory_bytes,
            memory_used_bytes: arrays + index.heap_bytes() - index.free_bytes(),
            memory_block_bytes: sum(space::MEMORY_BYTES),
            index_bytes: arrays + index.record_bytes(),
            disk_budget_bytes: budgets.disk_bytes,
            disk_used_bytes: if has_disk { files } else { 0 },
            disk_block_bytes: sum(space::DISK_BYTES),
            unwritten_bytes: if has_disk { index.unwritten_bytes() } else { 0 },
            spaces: index.spaces().count() as u64,
            keys: sum(space::WHOLE_KEYS),
            raw_bytes: index.spaces().map(raw_of).fold(0, u64::saturating_add),
            stored_bytes: sum(space::WHOLE_BYTES),
            ..Self::of_counters(index)
        }
    }

    /// The raw bytes over the stored bytes, or 1 for an empty store.
    pub fn packing_ratio(&self) -> f64 {
        if self.stored_bytes == 0 { 1.0 } else { self.raw_bytes as f64 / self.stored_bytes as f64 }
    }

    /// The figures as a page for Prometheus, each named `kvferry_store_` and its field.
    pub fn prometheus_text(&self) -> String {
        let lines = |Figure { name, help, is_counter, value }| {
            let (suffix, kind) = if is_counter { ("_total", "counter") } else { ("", "gauge") };
            let name = format!("kvferry_store_{name}{suffix}");
            format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}\n")
        };
        self.figures().into_iter().map(lines).collect()
    }
}
