//! The memory that a store's processes share.
//!
//! It is a System V segment that is marked for removal from the start. Linux lets others attach it by its id all the
//! same, and frees it with the last of them, however that ends. Its size does not depend on `/dev/shm`, and no process
//! has to answer for another to get it.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;

use rustix::mm::{Advice, madvise};

use crate::error::{Error, Result};
use crate::sync::{Inherited, Process, without_host_signals};

/// The least that one more thread is started to touch.
const TOUCH_SHARE: u64 = 64 << 20;

/// Keeps a fork from falling between a mapping and the advice that children are not to get it.
static MAPPING: Inherited<()> = Inherited::new(());

pub(crate) struct Segment {
    id: i32,
    address: usize,
    bytes: u64,
    process: Process,
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn status(id: i32) -> io::Result<libc::shmid_ds> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: the kernel fills the struct unless it fails.
    match unsafe { libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr()) } {
        // SAFETY: it has.
        0 => Ok(unsafe { status.assume_init() }),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Segment {
    /// Zeroed memory that only the user `owner` may attach.
    pub fn create(bytes: u64, owner: u32) -> Result<Self> {
        let failed = |cause| {
            Error::io(format_args!("cannot make {bytes} bytes of System V shared memory"), cause)
                .followed_by("; lower memory_bytes, or raise kernel.shmmax and kernel.shmall (see `kvferry doctor`)")
        };
        let segment = MAPPING.with(|()| Self::map_new(bytes).and_then(Self::prepare)).map_err(failed)?;
        // Root may be the first to open another user's store.
        if owner != rustix::process::geteuid().as_raw() {
            segment.give_to(owner).map_err(failed)?;
        }
        Ok(segment)
    }

    pub fn attach(id: i32) -> io::Result<Self> {
        MAPPING.with(|()| Self::map(id).and_then(Self::prepare))
    }

    /// A kill between its first and its last system call leaves an id behind, but no page.
    fn map_new(bytes: u64) -> io::Result<Self> {
        let flags = libc::IPC_CREAT | libc::SHM_NORESERVE | 0o600;
        // SAFETY: no memory is passed.
        let id = checked(unsafe { libc::shmget(libc::IPC_PRIVATE, bytes as usize, flags) })?;
        let mapped = Self::map(id);
        // SAFETY: no memory is passed.
        checked(unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) }).and(mapped)
    }

    /// Its size is not known yet.
    fn map(id: i32) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that nothing uses.
        let address = unsafe { libc::shmat(id, std::ptr::null(), 0) };
        if address as isize == -1 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { id, address: address as usize, bytes: 0, process: Process::current() })
    }

    fn prepare(mut self) -> io::Result<Self> {
        self.bytes = status(self.id)?.shm_segsz as u64;
        // SAFETY: the range is this mapping, and neither advice changes its contents.
        unsafe {
            // A forked child would keep the memory from going back to the system.
            madvise(self.as_ptr().cast(), self.bytes as usize, Advice::LinuxDontFork)?;
            _ = madvise(self.as_ptr().cast(), self.bytes as usize, Advice::LinuxHugepage);
        }
        Ok(self)
    }

    fn give_to(&self, owner: u32) -> io::Result<()> {
        let mut status = status(self.id)?;
        status.shm_perm.uid = owner;
        // SAFETY: the struct is whole.
        checked(unsafe { libc::shmctl(self.id, libc::IPC_SET, &raw mut status) }).map(drop)
    }

    pub fn id(&self) -> i32 {
        self.id
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Faults the pages in from several threads. Pinning would do it from one, which is most of its cost.
    pub fn touch(&self, threads: usize) {
        let share = self.bytes.div_ceil(threads as u64).next_multiple_of(TOUCH_SHARE);
        let touch = move |start: u64| {
            for offset in (start..self.bytes.min(start + share)).step_by(rustix::param::page_size()) {
                // SAFETY: the byte is in the segment. Other processes may be using it, so it is only read.
                unsafe { self.as_ptr().add(offset as usize).read_volatile() };
            }
        };
        std::thread::scope(|scope| {
            for start in (share..self.bytes).step_by(share as usize) {
                // Pages that no thread could be started for fault when they are pinned.
                _ = without_host_signals(|| std::thread::Builder::new().spawn_scoped(scope, move || touch(start)));
            }
            touch(0);
        });
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: nothing refers to the mapping any more.
            unsafe { libc::shmdt(self.address as *const c_void) };
        }
    }
}
