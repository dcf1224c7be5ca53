//! The command as `docs/command.md` gives it. `load` and `verify` are tested beside checkpoints and block files.

mod bench;
mod doctor;
mod doctor_folder;
mod doctor_gpu;
mod inspect;
mod report;
#[allow(dead_code)]
#[path = "../common/seccomp.rs"]
mod seccomp;
mod sizes;
mod store;

use std::process::Command;

use serde_json::Value;

#[derive(Debug)]
struct Output {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Output {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    fn objects(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn program() -> String {
    std::env::var("KVFERRY_BIN").unwrap_or(env!("CARGO_BIN_EXE_kvferry").into())
}

fn kvferry(arguments: &str) -> Command {
    let mut command = Command::new(program());
    command.args(arguments.split_whitespace());
    command
}

fn run(arguments: &str) -> Output {
    Output::of(&mut kvferry(arguments))
}

/// What a run that must succeed prints.
fn printed(arguments: &str) -> String {
    let output = run(arguments);
    assert_eq!(output.status, Some(0), "{output:?}");
    output.stdout
}

fn objects(arguments: &str) -> Vec<Value> {
    printed(arguments).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs `command` with a stdout that nobody reads, as after `| head`.
fn assert_fails_calmly_into_a_closed_pipe(command: &mut Command) {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = Output::of(command.stdout(writer));
    // A child that another test is starting may hold the reader for a moment, and then the write succeeds.
    let failed_calmly = output.status == Some(1) && output.stderr.starts_with("kvferry: Broken pipe");
    assert!(failed_calmly || output.status == Some(0), "{output:?}");
}

#[test]
fn a_failure_exits_with_1_and_is_also_json() {
    let output = run("bench --describe --json --case nothing");
    assert_eq!(output.status, Some(1), "{output:?}");
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let message = report["error"].as_str().unwrap();
    assert!(message.starts_with("there is no case \"nothing\""), "{message}");
    assert_eq!(output.stderr, format!("kvferry: {message}\n"));
}

#[test]
fn a_wrong_command_line_exits_with_2_and_prints_no_json() {
    for arguments in ["--json bench --list --describe", "--json bench --blocks 0", "--json load", "--json nothing"] {
        let output = run(arguments);
        assert!(output.status == Some(2) && output.stdout.is_empty() && !output.stderr.is_empty(), "{output:?}");
    }
}
