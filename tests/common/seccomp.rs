//! Seccomp filters that make system calls fail, as a container or a file system would. Each binds the calling thread
//! and the threads that it starts from then on. A later filter's error replaces an earlier one's.
//!
//! An error from these functions means that this machine has no seccomp.

use std::io;
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};
use rustix::process::{Resource, Rlimit, setrlimit};

/// Some bits of one argument of a call, counted from 0.
#[derive(Clone, Copy)]
pub struct Flags {
    pub argument: usize,
    pub any_of: i32,
}

/// Fails `call` with `errno`: always, or only when it is given one of `flags`.
pub fn refuse(call: i64, flags: Option<Flags>, errno: i32) -> io::Result<()> {
    install(call, flags, libc::SECCOMP_RET_ERRNO | errno as u32)
}

/// Kills the process with `SIGSYS` when it comes to `call`, and leaves no core.
pub fn kill_at(call: i64) -> io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    install(call, None, libc::SECCOMP_RET_KILL_PROCESS)
}

fn install(call: i64, flags: Option<Flags>, action: u32) -> io::Result<()> {
    let step = |code: u32, k, skip_if_false| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let mut steps = vec![load(offset_of!(seccomp_data, nr))];
    match flags {
        None => steps.push(step(BPF_JMP | BPF_JEQ, call as u32, 1)),
        Some(Flags { argument, any_of }) => steps.extend([
            step(BPF_JMP | BPF_JEQ, call as u32, 3),
            load(offset_of!(seccomp_data, args) + 8 * argument),
            step(BPF_JMP | BPF_JSET, any_of as u32, 1),
        ]),
    }
    steps.extend([step(BPF_RET, action, 0), step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0)]);
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel copies the program, which outlives the call.
    let status = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
