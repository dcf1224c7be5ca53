//! Finds room on the disk, for its writer and for puts that go straight to it.

use crate::error::Result;
use crate::store::index::arena::Ref;
use crate::store::index::extents::Search;
use crate::store::index::leases::Kind;
use crate::store::leases::Leases;
use crate::store::shared::Shared;

impl Shared {
    /// A draft with `bytes` of the disk in at least so many extents, or `None` if only keys that are held, or were used
    /// after `used_at`, could make room. `erase` has the retired extents erased.
    pub fn reserve_on_disk(
        &self,
        drafts: &mut Leases<&Shared>,
        (bytes, slots): (u64, usize),
        used_at: u64,
        erase: impl Fn() -> Result<()>,
    ) -> Result<Option<Ref>> {
        let mut index = self.lock()?;
        let Some(draft) = drafts.add(index.new_lease(Kind::Extents, 0, false)) else { return Ok(None) };
        loop {
            match index.extend_on_disk(draft, index.sectors_for(bytes), slots, used_at) {
                Search::Found => return Ok(Some(draft)),
                Search::NoRoom => {
                    drafts.release_last(&index);
                    return Ok(None);
                }
                Search::AwaitsErasure => {
                    drop(index);
                    erase()?;
                    index = self.lock()?;
                }
            }
        }
    }
}
