//! What a test runs on, and with whom it shares the process.

use std::fmt::Debug;
use std::io::Write;
use std::process::{Command, Output};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use kvferry::{Context, ContextOptions, ErrorKind, Result, Tier};

use super::driver::{has_gpu, sim};

/// Longer than any transfer here takes, so that a hang fails its test.
pub const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
pub const MIB: u64 = 1 << 20;
const CHILD: &str = "KVFERRY_TEST_CHILD";

/// Freeing GPU memory waits for every stream, so a test that stalls one, captures or counts must run alone.
static PROCESS: RwLock<()> = RwLock::new(());

/// A context on the GPU if there is one, and a claim on the process.
pub struct Rig {
    pub context: Context,
    _claim: (Option<RwLockReadGuard<'static, ()>>, Option<RwLockWriteGuard<'static, ()>>),
}

impl Rig {
    pub fn shared() -> Self {
        let claim = PROCESS.read().unwrap_or_else(|poisoned| poisoned.into_inner());
        Self { context: context(|_| {}), _claim: (Some(claim), None) }
    }

    pub fn alone() -> Self {
        let claim = PROCESS.write().unwrap_or_else(|poisoned| poisoned.into_inner());
        // Earlier tests' threads may still be freeing memory, which waits for a stall and may spoil a capture.
        let began = Instant::now();
        while has_gpu() && has_library_threads() && began.elapsed() < Duration::from_secs(2) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Self { context: context(|_| {}), _claim: (None, Some(claim)) }
    }

    /// Itself if there is a GPU. Otherwise the test is skipped.
    pub fn gpu(self) -> Option<Self> {
        if has_gpu() { Some(self) } else { skip("it needs a GPU") }
    }

    /// Itself unless compute-sanitizer is watching, which is slow on gigabytes and may make launches wait.
    pub fn unwatched(self) -> Option<Self> {
        if is_brief() { skip("it does not run under compute-sanitizer") } else { Some(self) }
    }

    /// Itself on the simulated driver. Otherwise the test is skipped.
    pub fn simulated(self) -> Option<Self> {
        if sim::present() { Some(self) } else { skip("it needs the simulated driver") }
    }
}

impl std::ops::Deref for Rig {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

fn has_library_threads() -> bool {
    let name = |task: std::fs::DirEntry| std::fs::read(task.path().join("comm")).unwrap_or_default();
    std::fs::read_dir("/proc/self/task").unwrap().flatten().any(|task| name(task).starts_with(b"kvferry"))
}

fn test_name() -> String {
    std::thread::current().name().expect("the harness names a test's thread").to_owned()
}

/// Says so past the harness, which hides what a passing test prints.
pub fn skip<T>(why: &str) -> Option<T> {
    _ = std::io::stderr().write_all(format!("skipped {}: {why}\n", test_name()).as_bytes());
    None
}

/// A context on the GPU if there is one.
pub fn context(set: impl FnOnce(&mut ContextOptions)) -> Context {
    let required = std::env::var("KVFERRY_REQUIRE_GPU").is_ok_and(|value| value == "1");
    assert!(has_gpu() || !required, "KVFERRY_REQUIRE_GPU is set, but there is no GPU");
    let mut options = ContextOptions::default();
    set(&mut options);
    Context::new(has_gpu().then_some(0), &options).unwrap()
}

pub fn host_context() -> Context {
    Context::new(None, &ContextOptions::default()).unwrap()
}

/// The tiers that this machine has.
pub fn tiers() -> &'static [Tier] {
    &[Tier::System, Tier::Pinned, Tier::Device][..if has_gpu() { 3 } else { 1 }]
}

pub fn tier_pairs() -> impl Iterator<Item = [Tier; 2]> {
    tiers().iter().flat_map(|&src| tiers().iter().map(move |&dst| [src, dst]))
}

/// Whether compute-sanitizer is watching, which makes kernels a hundred times slower.
pub fn is_brief() -> bool {
    std::env::var_os("KVFERRY_SANITIZER").is_some()
}

/// `full` on a real GPU or with none, and `reduced` on the simulated driver or under compute-sanitizer.
pub fn scaled<T>(full: T, reduced: T) -> T {
    if sim::present() || is_brief() { reduced } else { full }
}

/// Runs the calling test again in a process of its own, where this calls `body`. Gives the parent what it printed.
pub fn in_child(environment: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    if is_brief() {
        return skip("it needs a process of its own");
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &test_name(), "--nocapture", "--test-threads=2"])
        .env(CHILD, "1")
        .envs(environment.iter().copied())
        .output()
        .unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains("1 passed"), "{}\n{out}\n{err}", output.status);
    err.lines().filter(|line| line.starts_with("skipped")).for_each(|line| _ = writeln!(std::io::stderr(), "{line}"));
    Some(output)
}

/// Checks that a call failed with `kind`, in a message that holds each of `words`.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.expect_err(&format!("expected {kind:?} with {words:?}"));
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.message().contains(word), "{word:?} is missing from: {error}");
    }
}

#[track_caller]
pub fn invalid<T: Debug>(result: Result<T>, words: &[&str]) {
    refused(result, ErrorKind::InvalidArgument, words);
}

/// Waits for something that another thread brings about.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(20), "it never came true that {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// A figure of `/proc/self/status`, such as `Threads`, or `VmRSS` in KiB.
pub fn process_status(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).expect(field);
    line.split_whitespace().next().unwrap().parse().unwrap()
}
