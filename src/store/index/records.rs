//! The fields of each kind of record. With one part, a key of 64 bytes takes 112, 48 and on disk 32 more.

use super::arena::{REF, fields};

/// Every allocation. Its own fields start at [`chunk::LINK`].
pub(crate) mod chunk {
    use super::{REF, fields};
    fields! {
        from 0;
        WORDS: REF;
        IS_FREE: 1;
        /// If so, the word before this chunk starts with the other's `WORDS`.
        FOLLOWS_FREE: 7;
        /// The next of whatever list the chunk is in.
        LINK: REF;
        /// The one before it in its bin.
        BACK: REF;
    }
}

/// Memory that holds a block, or some of one. The block's next room is its `LINK`.
pub(crate) mod room {
    use super::{chunk, fields};
    fields! {
        from chunk::BACK.first_bit();
        BYTES: 40;
    }
}

/// A key or a space. The next in its bucket, or among the dead, is its `LINK`.
pub(crate) mod entry {
    use super::{REF, chunk, fields};
    fields! {
        from chunk::BACK.first_bit();
        /// None, for a space.
        SPACE: REF;
        USED_AT: 64;
        OLDER: REF;
        NEWER: REF;
        /// In the order in which they were finished.
        PARTS: REF;
        /// The leases that keep it in some tier, and those of them that keep it in memory.
        PINS: 28;
        MEMORY_PINS: 28;
        TEXT_BYTES: 8;
        REUSES: 3;
        IS_WHOLE: 1;
        /// It is in neither the table nor the order, and goes with its last pin.
        IS_DEAD: 1;
        /// The disk lacks some of its parts, or its age.
        IS_DIRTY: 3;
    }
    /// The byte at which a key starts, or a space's description.
    pub const TEXT: u64 = END;
}

/// What a space has beyond an entry's fields and its description.
pub(crate) mod space {
    use super::{REF, entry, fields};
    use crate::store::space::DESCRIPTION_BYTES;
    fields! {
        from 8 * (entry::TEXT + DESCRIPTION_BYTES as u64);
        /// Names it on disk. A space that is cleared and used again has another.
        ID: 64;
        ENTRIES: 48;
        WHOLE_KEYS: 48;
        /// The room of the whole keys' parts, of all parts, and of those in each tier.
        WHOLE_BYTES: 56;
        PART_BYTES: 56;
        MEMORY_BYTES: 56;
        DISK_BYTES: 56;
        /// Extents with no sectors, whose slots hold the description.
        SLOTS: REF;
        IS_RECORDED: 8;
    }
}

/// Some layers and heads of one cache of a key. The key's next part is its `LINK`.
pub(crate) mod part {
    use super::{REF, chunk, fields};
    fields! {
        from chunk::BACK.first_bit();
        /// The checksum once it has been on disk, and until then a number that no other part has.
        SUM: 64;
        /// Its cache, first layer, end of layers, first head and end of heads.
        SHARE: 16, 5;
        PRIMARY_BYTES: 32;
        TAIL_BYTES: 32;
        ROOMS: REF;
        EXTENTS: REF;
        IS_PACKED: 8;
    }
}

/// Sectors of the file of blocks, up to the next extent's. A part's next, or the next in a bin, is its `LINK`.
pub(crate) mod extent {
    use super::{REF, chunk, fields};
    fields! {
        from chunk::BACK.first_bit();
        /// The place of its record in the index file. A free extent has `chunk::BACK` here.
        SLOT: REF;
        START: 40;
        BEFORE: REF;
        AFTER: REF;
        IS_FREE: 8;
    }
}

/// What a member has for itself, so that it can be taken back if the member dies. The next older is its `LINK`.
pub(crate) mod lease {
    use super::{REF, chunk, fields};
    fields! {
        from chunk::BACK.first_bit();
        NEWER: REF;
        MEMBER: 32;
        KIND: 4;
        /// Whether a GPU writes its rooms.
        HAS_DMA: 4;
        /// When its member was first found dead, in milliseconds of the monotonic clock.
        ORPHANED_AT: 48;
        /// The rooms or extents of a part that is not finished.
        DRAFT: REF;
        COUNT: 8;
        /// The first of `COUNT`.
        KEYS: REF;
    }
}
