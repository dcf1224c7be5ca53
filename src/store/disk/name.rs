//! How a key is found again by those who must not pin it while they wait for the disk.

use arrayvec::ArrayVec;

use crate::store::MAX_KEY_BYTES;
use crate::store::index::arena::{Index, Ref};
use crate::store::index::records::{entry, part};
use crate::store::space::Digest;

/// A key, as it can be found again.
pub(crate) struct Name {
    pub space: Digest,
    pub key: ArrayVec<u8, MAX_KEY_BYTES>,
    pub used_at: u64,
}

impl Name {
    pub fn of(index: &Index<'_>, key: Ref) -> Self {
        Self {
            space: index.description_of(index.get(key, entry::SPACE)).digest(),
            key: index.name_of(key).iter().copied().collect(),
            used_at: index.get(key, entry::USED_AT),
        }
    }

    pub fn find(&self, index: &Index<'_>) -> Option<Ref> {
        index.find(index.space(&self.space)?, &self.key)
    }

    /// The key and its part with this number, if they are still there.
    pub fn find_part(&self, index: &Index<'_>, part: Ref, sum: u64) -> Option<Ref> {
        self.find(index).filter(|&key| index.parts_of(key).any(|own| own == part && index.get(own, part::SUM) == sum))
    }
}
