//! `kvferry doctor`: what would slow or stop kvferry on this machine, and what to do about it.

mod finding;
mod folder;
mod gpu;
mod limits;
mod locks;
mod nixl;
mod numa;
mod shared;

use std::path::{Path, PathBuf};

use kvferry::probe;
use serde_json::json;

use crate::{Result, exit_after_report, say};
use finding::{Finding, Level};

#[derive(clap::Args)]
pub struct Args {
    /// A folder that is to hold kvferry's files. It is left as it is
    folder: Option<PathBuf>,
    /// Be the second process of the NIXL check
    #[arg(long, hide = true)]
    start_agent: bool,
}

pub fn run(args: &Args, json: bool) -> Result {
    if args.start_agent {
        return nixl::start_agent();
    }
    let mut findings = gpu::check();
    findings.push(numa::check_mbind());
    findings.extend(limits::check());
    findings.extend(shared::check());
    findings.push(check_io_uring());
    findings.extend(folder::check(args.folder.as_deref()));
    findings.push(nixl::check());

    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (problems, warnings, notes) = (count(Level::Problem), count(Level::Warning), count(Level::Note));
    if json {
        let folder = args.folder.as_deref().map(Path::to_string_lossy);
        say(json!({
            "folder": folder, "findings": findings, "problems": problems, "warnings": warnings, "notes": notes,
        }))?;
    } else {
        findings.iter().try_for_each(say)?;
        say(format_args!("\nproblems: {problems}, warnings: {warnings}, notes: {notes}"))?;
    }
    if problems > 0 {
        let failed = findings.iter().filter(|finding| finding.level == Level::Problem);
        let checks: Vec<_> = failed.map(|finding| finding.check).collect();
        exit_after_report(&format!("these checks found a problem: {}", checks.join(", ")));
    }
    Ok(())
}

fn check_io_uring() -> Finding {
    match probe::io_uring() {
        Ok(()) => Finding::ok("io_uring", "this process may use io_uring"),
        Err(cause) => Finding::warning(
            "io_uring",
            format!("io_uring cannot be used, so threads read and write files, at more cost to the CPU: {cause}"),
            "allow io_uring_setup and io_uring_enter in the container's seccomp profile, and set \
             kernel.io_uring_disabled to 0, on Linux 5.6 or later",
        ),
    }
}

/// A short file of the kernel's, without its line end.
fn read_setting(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

fn read_number(path: impl AsRef<Path>) -> Option<u64> {
    read_setting(path)?.parse().ok()
}
