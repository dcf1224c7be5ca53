//! Runs `kvferry doctor` on a machine that a test has made worse, and reads its report.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::seccomp::{self, Flags};
use crate::{Output, kvferry, program};

pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    // The harness would hide `eprintln!`.
    _ = std::io::stderr().write_all(format!("skipped {test}: {why}\n").as_bytes());
}

pub struct Report(Vec<Value>);

impl Report {
    /// Checks what holds of every report.
    pub fn of(command: &mut Command) -> Self {
        let output = Output::of(command);
        let [report] = &output.objects()[..] else { panic!("{output:?}") };
        let findings = report["findings"].as_array().unwrap_or_else(|| panic!("{output:?}"));
        for finding in findings {
            let has_remedy = finding["remedy"].as_str().is_some_and(|remedy| !remedy.is_empty());
            assert_eq!(has_remedy, finding["level"] != "ok", "{finding}");
        }
        for (total, level) in [("problems", "problem"), ("warnings", "warning"), ("notes", "note")] {
            assert_eq!(report[total], findings.iter().filter(|finding| finding["level"] == level).count());
        }
        assert_eq!(output.status, Some(i32::from(report["problems"] != 0)), "{output:?}");
        Self(findings.clone())
    }

    pub fn of_folder(folder: &Path) -> Self {
        Self::of(kvferry("doctor --json").arg(folder))
    }

    /// With a system call that fails.
    pub fn refusing(call: i64, flags: Option<Flags>, errno: i32, folder: &Path) -> Option<Self> {
        // The filter binds only this thread and its children.
        let filtered = || seccomp::refuse(call, flags, errno).ok().map(|()| Self::of_folder(folder));
        let report = std::thread::scope(|scope| scope.spawn(filtered).join().unwrap());
        if report.is_none() {
            skip("this machine has no seccomp");
        }
        report
    }

    /// Of the folder `$FOLDER`, after the shell has run `setup`.
    pub fn after(setup: &str) -> Self {
        Self::in_shell(Command::new("sh"), setup)
    }

    /// The same as root of new user, mount and IPC namespaces, so that `setup` changes nothing outside them.
    pub fn in_container(setup: &str) -> Option<Self> {
        let shell = || {
            let mut command = Command::new("unshare");
            command.args(["--map-root-user", "--mount", "--ipc", "sh"]);
            command
        };
        let tried = shell().args(["-c", "mount -t tmpfs none /sys && echo 4096 > /proc/sys/kernel/shmmni"]).output();
        if !tried.is_ok_and(|output| output.status.success()) {
            skip("this machine gives no user namespaces with mounts and IPC limits of their own");
            return None;
        }
        Some(Self::in_shell(shell(), setup))
    }

    fn in_shell(mut shell: Command, setup: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script = format!("{setup}\nexec \"$0\" doctor --json \"$FOLDER\"");
        Self::of(shell.args(["-ec", &script, &program()]).env("FOLDER", folder.path()))
    }

    pub fn checks(&self) -> Vec<&str> {
        self.0.iter().map(|finding| finding["check"].as_str().unwrap()).collect()
    }

    /// The facts of a finding that must have this level, and these words in its message or its remedy.
    #[track_caller]
    pub fn expect(&self, check: &str, level: &str, words: &str) -> &Value {
        let finding = self.0.iter().find(|finding| finding["check"] == check).expect(check);
        let text = format!("{} {}", finding["message"], finding["remedy"]);
        assert!(finding["level"] == level && text.contains(words), "expected {level} and {words:?}: {finding}");
        &finding["facts"]
    }
}
