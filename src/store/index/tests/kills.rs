//! Stands in for a kill at each instruction: after each change, a second member takes over a copy of the arena.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::{check_nothing_leaks, new_index};
use crate::store::index::arena::{Head, Index};
use crate::store::index::lock::SharedIndex;

#[derive(Default)]
pub struct Tally {
    pub kills: usize,
    pub longest_transaction: usize,
}

struct Watcher {
    heir: SharedIndex,
    /// The records as of the last commit.
    committed: Vec<u8>,
    tally: Tally,
}

thread_local! {
    /// Empty while it is at work, since it changes an index too.
    static WATCHER: Cell<Option<Watcher>> = const { Cell::new(None) };
}

fn records<'a>(index: &'a Index<'_>) -> &'a [u8] {
    let start = size_of::<Head>() as u64;
    index.text(0, start, index.shared.segment.bytes() - start)
}

pub fn after_each_change(index: &Index<'_>, work: impl FnOnce()) -> Tally {
    index.commit();
    let (heir, committed) = (new_index(index.budgets(), 2, 1), records(index).to_vec());
    WATCHER.set(Some(Watcher { heir, committed, tally: Tally::default() }));
    work();
    WATCHER.take().unwrap().tally
}

/// The arena calls it after each change and each commit.
pub fn watch(index: &Index<'_>) {
    let Ok(Some(mut watcher)) = WATCHER.try_with(Cell::take) else { return };
    let changes = index.shared.head().logged.load(Relaxed) as usize;
    if changes > 0 {
        let heir = take_over(&watcher.heir, index);
        heir.roll_back();
        assert!(records(&heir) == watcher.committed, "rolling back {changes} changes does not give the last commit");
        watcher.tally.kills += 1;
        watcher.tally.longest_transaction = watcher.tally.longest_transaction.max(changes);
    } else if records(index) != watcher.committed {
        watcher.committed.copy_from_slice(records(index));
        let heir = take_over(&watcher.heir, index);
        heir.audit();
        heir.reap();
        check_nothing_leaks(&heir);
    }
    WATCHER.set(Some(watcher));
}

/// Copies the arena with its log, and takes the lock of the copy without waiting to find its holder dead.
fn take_over<'a>(heir: &'a SharedIndex, dead: &Index<'_>) -> Index<'a> {
    let from = &dead.shared.segment;
    // SAFETY: the segments have one size, and only this thread uses them.
    unsafe { heir.segment.as_ptr().copy_from(from.as_ptr(), from.bytes() as usize) };
    if heir.head().logged.load(Relaxed) > 0 {
        return Index { shared: heir, is_logged: true };
    }
    heir.head().lock.store(0, Relaxed);
    heir.lock().unwrap()
}
