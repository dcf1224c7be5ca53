//! Whether NIXL loads and starts an agent.
//!
//! That is tried in a second process, because UCX logs to stdout, and may abort on a machine that it does not like.

use std::io;
use std::process::{Command, Output};

use kvferry::remote::Agent;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::{Finding, shared};
use crate::Result;

const PATIENCE_SECONDS: u32 = 30;

pub fn check() -> Finding {
    // A kernel without System V IPC has no segments to leave.
    if shared::check_removal().is_err_and(|cause| cause.raw_os_error() != Some(libc::ENOSYS)) {
        let message = "NIXL was not tried, because shmctl is refused, and UCX would leave System V segments behind";
        return Finding::note("nixl", message, "allow shmctl in the container's seccomp profile");
    }
    let cause = match run_second_process() {
        Ok(output) if output.status.success() => return Finding::ok("nixl", "NIXL starts an agent on loopback"),
        Ok(output) => cause_of_failure(&output),
        Err(cause) => format!("no process could be started to try it: {cause}"),
    };
    match cause.strip_prefix("NIXL is not installed: ") {
        Some(remedy) => Finding::note("nixl", "NIXL is not found; only transfers over a network need it", remedy),
        None => Finding::warning(
            "nixl",
            format!("NIXL starts no agent on loopback: {cause}"),
            "check the UCX_ and NIXL_ variables and this process's limits; `kvferry bench --case remote` shows NIXL's \
             own log",
        ),
    }
}

fn run_second_process() -> io::Result<Output> {
    Command::new(std::env::current_exe()?).args(["doctor", "--start-agent"]).output()
}

fn cause_of_failure(output: &Output) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr);
    match stderr.lines().rev().find_map(|line| line.strip_prefix("kvferry: ")) {
        Some(message) => message.to_owned(),
        None => format!("the process that tried it ended with {}", output.status),
    }
}

/// What the second process does.
pub fn start_agent() -> Result {
    // A crash must leave no core in the working folder, which may be the one that is being checked.
    _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // SAFETY: it takes only a number. The signal ends this process if NIXL hangs.
    unsafe { libc::alarm(PATIENCE_SECONDS) };
    Agent::new("lo", &Default::default())?;
    Ok(())
}
