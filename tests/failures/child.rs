//! Gives each sweep a process of its own, since faults strike a whole process and a bad one may end or hang it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use crate::common::driver::sim;
use crate::common::pool::{allocate, read};
use crate::common::rig::skip;
use crate::faults::{Fault, Source, system};
use crate::sweep::{Place, Sweep, Trial};
use crate::workloads::{self, Exporter, Workload};

/// Marks a child, and holds the place after which it starts.
const RESUME: &str = "KVFERRY_FAILURES_RESUME";
const MOST_BROKEN: usize = 50;
/// No one case takes this long.
const HANG: Duration = Duration::from_secs(150);

fn test_name() -> String {
    std::thread::current().name().expect("the harness names a test's thread").to_owned()
}

/// Fails the calls of `source` in each of its workloads.
pub fn sweep(source: Source, faults: &[Fault]) {
    let workloads = workloads::of(source);
    let wanted = std::env::var("KVFERRY_FAILURES").ok();
    let wanted = wanted.as_deref().map(|wanted| if wanted == "all" { "" } else { wanted });
    if let Ok(done) = std::env::var(RESUME) {
        let sweep = Sweep { source, faults, wanted };
        return inside(&sweep, &workloads, place(&done));
    }
    if !sim::present() {
        return skip("it needs the simulated driver").unwrap_or(());
    }
    if source != Source::System && !workloads::has_nixl() {
        skip::<()>("its network workloads need NIXL");
    }
    let (mut log, mut broken, start) = (Log { last: "0 0".into(), ..Log::default() }, Vec::new(), Instant::now());
    while broken.len() < MOST_BROKEN && !supervise(&mut log) {
        broken.push(log.last.clone());
    }
    let (Log { errors, right, skipped, .. }, seconds) = (log, start.elapsed().as_secs());
    let line = format!("{} workloads: {errors} failures ended in an error, {right} in a right result", workloads.len());
    std::io::stderr().write_all(format!("{}: {line}, {seconds} s\n", test_name()).as_bytes()).unwrap();
    assert!(broken.is_empty(), "these cases broke, as printed above: {broken:#?}");
    assert!(errors > 0 || skipped || wanted.is_some_and(|wanted| !wanted.is_empty()), "no call was made to fail");
}

/// What the children have printed.
#[derive(Default)]
struct Log {
    /// The place and description of the latest case.
    last: String,
    errors: usize,
    right: usize,
    skipped: bool,
}

fn place(text: &str) -> Place {
    let mut numbers = text.split(' ').map(|word| word.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

/// Runs the cases after the log's last in a child, and says whether it came through them all.
fn supervise(log: &mut Log) -> bool {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &test_name(), "--nocapture", "--quiet"]).env(RESUME, &log.last).env("RUST_BACKTRACE", "1");
    let _exporter = Exporter::serve(&mut command);
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
    std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
    loop {
        match lines.recv_timeout(HANG).as_deref() {
            Ok("error") => log.errors += 1,
            Ok("right") => log.right += 1,
            Ok("skipped") => log.skipped = true,
            Ok(line) => line.strip_prefix("case ").into_iter().for_each(|case| log.last = case.into()),
            Err(RecvTimeoutError::Timeout) => child.kill().unwrap(),
            Err(RecvTimeoutError::Disconnected) => return child.wait().unwrap().success(),
        }
    }
}

fn inside(sweep: &Sweep<'_>, workloads: &[Workload], done: Place) {
    // The library catches panics, and no case may rest on that.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        system::COUNTDOWN.stop();
        crate::faults::heap::COUNTDOWN.stop();
        report(panic);
        std::process::abort();
    }));
    if let Err(cause) = system::watch() {
        skip::<()>(&format!("failing system calls and counting mappings need a seccomp notifier: {cause}"));
        if sweep.source == Source::System {
            return println!("skipped");
        }
    }
    // The tests' own stream is made at its first use, and is no leak.
    read(&allocate(&Trial::open(Some(0)).unwrap(), kvferry::Tier::Device, 1), 0, 1);
    sweep.run(workloads, done);
}
