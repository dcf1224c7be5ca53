//! Tells Python which of its objects the library has finished with, without taking the GIL.

use std::sync::atomic::Ordering::AcqRel;

use super::{Runtime, Ticket};
use crate::ffi::args::{UserData, free};
use crate::ffi::transfer::kvf_transfer;
use crate::sync::{Condvar, Mutex, without_host_signals};

/// The addresses of the tickets that came back after their handles were freed, until Python takes them.
pub(super) struct Returned {
    tickets: Mutex<Vec<usize>>,
    grown: Condvar,
}

impl Returned {
    pub fn new() -> Self {
        Self { tickets: Mutex::new(Vec::new()), grown: Condvar::new() }
    }
}

/// A kvf_release_callback.
pub(super) unsafe extern "C" fn release(ticket: *const Ticket) {
    // SAFETY: Python keeps a ticket until it has come back, which is at this swap at the earliest.
    let (runtime, is_overdue) = unsafe { ((*ticket).runtime, (*ticket).half_ended.swap(true, AcqRel)) };
    if is_overdue && runtime.process.is_current() {
        runtime.returned.tickets.lock().push(ticket.addr());
        runtime.returned.grown.notify_one();
    }
}

/// Follows the free of a loan's handle. Says whether the ticket has come back; if not, it is listed when it does.
pub(super) unsafe extern "C" fn settle(ticket: *const Ticket) -> bool {
    // SAFETY: Python keeps a ticket at least until this swap.
    unsafe { (*ticket).half_ended.swap(true, AcqRel) }
}

/// As kvf_transfer_free, and gives the ticket back once the transfer has ended.
pub(super) unsafe extern "C" fn free_transfer(ticket: *mut Ticket, transfer: Box<kvf_transfer>) {
    let lent = UserData(ticket.cast());
    // SAFETY: the ticket is given back once, since a hook that is refused never runs.
    let hook = move |_| unsafe { release(lent.get().cast()) };
    if transfer.0.on_end_unhurried(Box::new(hook)).is_err() {
        // It was captured, so it has no end. Whoever replays the graph keeps what that reads.
        // SAFETY: as above.
        unsafe { release(ticket) };
    }
    free(Some(transfer));
}

/// The address of a listed ticket, or 0.
pub(super) extern "C" fn take_returned(runtime: &Runtime) -> usize {
    runtime.returned.tickets.lock().pop().unwrap_or(0)
}

/// Blocks until a ticket is listed.
pub(super) extern "C" fn await_returned(runtime: &Runtime) {
    let Returned { tickets, grown } = &runtime.returned;
    without_host_signals(|| grown.wait_while(&mut tickets.lock(), |tickets| tickets.is_empty()));
}
