//! Tells Python which of its objects the library has finished with, without taking the GIL.

use super::{Runtime, Ticket};
use crate::ffi::args::free;
use crate::ffi::transfer::kvf_transfer;
use crate::sync::{Condvar, Mutex, without_host_signals};

/// The addresses of the tickets that have come back, until Python takes them.
pub(super) struct Returned {
    tickets: Mutex<Vec<usize>>,
    grown: Condvar,
}

impl Returned {
    pub fn new() -> Self {
        Self { tickets: Mutex::new(Vec::new()), grown: Condvar::new() }
    }
}

/// Python may free the ticket as soon as it is listed, so this takes only its address.
fn give_back(runtime: &Runtime, ticket: usize) {
    if runtime.process.is_current() {
        runtime.returned.tickets.lock().push(ticket);
        runtime.returned.grown.notify_one();
    }
}

/// A kvf_release_callback.
pub(super) unsafe extern "C" fn release(ticket: *const Ticket) {
    // SAFETY: Python keeps a ticket until it has come back.
    give_back(unsafe { (*ticket).runtime }, ticket.addr());
}

/// As kvf_transfer_free, and gives the ticket back once the transfer has ended.
pub(super) unsafe extern "C" fn free_transfer(ticket: *const Ticket, transfer: Box<kvf_transfer>) {
    // SAFETY: Python keeps a ticket until it has come back.
    let (runtime, address) = (unsafe { (*ticket).runtime }, ticket.addr());
    if transfer.0.on_end(Box::new(move |_| give_back(runtime, address))).is_err() {
        // It was captured, so it has no end. Whoever replays the graph keeps what that reads.
        give_back(runtime, address);
    }
    free(Some(transfer));
}

/// The address of a ticket that has come back, or 0.
pub(super) extern "C" fn take_returned(runtime: &Runtime) -> usize {
    runtime.returned.tickets.lock().pop().unwrap_or(0)
}

/// Blocks until a ticket has come back.
pub(super) extern "C" fn await_returned(runtime: &Runtime) {
    let Returned { tickets, grown } = &runtime.returned;
    without_host_signals(|| grown.wait_while(&mut tickets.lock(), |tickets| tickets.is_empty()));
}
