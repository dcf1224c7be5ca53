//! How much a store may take of each tier.

use super::disk::format::{SECTOR_BYTES, most_sectors};
use super::index::root::Division;
use crate::error::{Result, require};

/// What the index can address.
const MOST_MEMORY_BYTES: u64 = 1 << 42;
const MOST_DISK_BYTES: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Budgets {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

impl Budgets {
    pub fn check(self) -> Result<()> {
        let Self { memory_bytes, disk_bytes } = self;
        require!(memory_bytes > 0 || disk_bytes > 0, "memory_bytes and disk_bytes are both 0; give one tier a budget");
        require!(
            memory_bytes <= MOST_MEMORY_BYTES,
            "memory_bytes is {memory_bytes}, but the limit is {MOST_MEMORY_BYTES}"
        );
        require!(disk_bytes <= MOST_DISK_BYTES, "disk_bytes is {disk_bytes}, but the limit is {MOST_DISK_BYTES}");
        Ok(())
    }

    /// What the memory tier has for blocks and their records.
    pub fn memory_for_blocks(self) -> u64 {
        let division = Division::of(self);
        if division.bytes > self.memory_bytes { 0 } else { division.largest_block() }
    }

    /// Refuses a tier that is on, but cannot hold one block of `bytes`.
    pub fn check_block(self, bytes: u64) -> Result<()> {
        let on_disk = most_sectors(self.disk_bytes, 0) * SECTOR_BYTES;
        let tiers =
            [("memory_bytes", self.memory_bytes, self.memory_for_blocks()), ("disk_bytes", self.disk_bytes, on_disk)];
        for (name, budget, room) in tiers {
            require!(
                budget == 0 || room >= bytes,
                "{name} is {budget}, which leaves {room} bytes beside the index, too small for one block of {bytes}; \
                 raise that budget, or set it to 0 to turn the tier off"
            );
        }
        Ok(())
    }
}
