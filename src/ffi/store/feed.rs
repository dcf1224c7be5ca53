//! The feed of changes to the keys of a space.

use std::mem::MaybeUninit;

use super::binding::kvf_binding;
use super::keys::KVF_MAX_KEY_BYTES;
use crate::ffi::args::{Growable, fill, given, out_array};
use crate::ffi::constants::kvf_status;
use crate::ffi::error::{guard, kvf_error};
use crate::store::{Event, EventKind};

/// The key's last part came.
pub const KVF_KEY_STORED: u32 = 1;
/// The key left its last tier, or was removed or found damaged.
pub const KVF_KEY_EVICTED: u32 = 2;
/// The whole space was cleared. The event has no key.
pub const KVF_KEY_CLEARED: u32 = 3;
const _: () = assert!(
    KVF_KEY_STORED == EventKind::Stored as u32
        && KVF_KEY_EVICTED == EventKind::Evicted as u32
        && KVF_KEY_CLEARED == EventKind::Cleared as u32
);

/// One change to the keys of a space.
#[repr(C)]
pub struct kvf_key_event {
    /// A KVF_KEY_*. Later releases may add kinds.
    pub kind: u32,
    /// How many bytes of `key` count.
    pub length: u32,
    /// The key, and then zeros.
    pub key: [u8; 64],
}

/// What kvf_binding_feed read.
#[repr(C)]
pub struct kvf_feed_info {
    pub size: usize,
    /// How many events it stored. If that is the capacity, there may be more.
    pub count: usize,
    /// Where the next call goes on.
    pub cursor: u64,
    /// 1 if changes since the given cursor are lost, some of which may have been this space's, and otherwise 0.
    pub has_dropped: u32,
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for kvf_feed_info {
    const FIRST_SIZE: usize = 32;
}

fn convert(event: &Event) -> kvf_key_event {
    let mut key = [0; KVF_MAX_KEY_BYTES];
    key[..event.key.len()].copy_from_slice(&event.key);
    kvf_key_event { kind: event.kind as u32, length: event.key.len() as u32, key }
}

/// Lists what any process has stored or evicted in the space of `binding`, oldest first. It does not wait. The
/// store keeps only its latest changes, and says when a reader has missed some.
///
/// - `cursor`: one that an earlier call gave, or 0 for when the first of the present processes opened the store.
///   The keys that it found then make no events.
/// - `events`, `capacity`: the caller's array.
/// - `info`: receives how many there are, and the next cursor. The caller sets its `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_binding_feed(
    binding: Option<&kvf_binding>,
    cursor: u64,
    events: *mut kvf_key_event,
    capacity: usize,
    info: *mut kvf_feed_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let room = out_array(events, capacity, "events")?;
        fill(info, "info", || {
            let feed = given(binding, "binding")?.binding.feed(cursor, capacity)?;
            for (out, event) in room.iter_mut().zip(&feed.events) {
                out.write(convert(event));
            }
            let (count, has_dropped) = (feed.events.len(), feed.has_dropped.into());
            Ok(kvf_feed_info { size: 0, count, cursor: feed.cursor, has_dropped, reserved: 0 })
        })
    })
}
