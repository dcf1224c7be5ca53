//! Lets a thread that must not stall drop what may be the last reference to memory.
//!
//! The driver waits for every stream when it frees or unpins, and a release callback may do anything. Only the drop
//! itself knows whether it is the last, so it is the drop that steps aside.

use std::cell::RefCell;

use crate::sync::thread_local;

/// What is still to be freed. Dropping it frees each in the order that they came.
#[derive(Default)]
pub(crate) struct Deferred(Vec<Box<dyn Send>>);

thread_local! {
    static GATHERED: RefCell<Option<Deferred>> = const { RefCell::new(None) };
}

impl Deferred {
    /// Drops `holder`, but for the buffers and release callbacks that nothing else holds.
    pub fn from_dropping<T>(holder: T) -> Self {
        let swap = |new| GATHERED.try_with(|gathered| gathered.replace(new)).ok().flatten();
        swap(Some(Self::default()));
        drop(holder);
        swap(None).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For a destructor: inside [`Self::from_dropping`], keeps what `take` gives. Otherwise it is not called.
    pub(super) fn offer<T: Send + 'static>(take: impl FnOnce() -> T) {
        _ = GATHERED.try_with(|gathered| {
            if let Some(Self(list)) = gathered.borrow_mut().as_mut()
                && list.try_reserve(1).is_ok()
            {
                list.push(Box::new(take()));
            }
        });
    }
}
