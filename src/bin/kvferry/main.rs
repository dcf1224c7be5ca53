//! The command-line tool.

mod bench;
mod demo;
mod doctor;
mod info;
mod inspect;
mod load;
mod size;
mod store;
mod store_clear;
mod store_info;
mod store_verify;
mod verify;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Moves an LLM's KV cache and weights between GPU memory, host memory, files and processes.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// Print JSON, one object a line
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Offload a Llama-shaped cache into another layout, wipe it, restore it and check it (the default)
    Demo,
    /// Show the driver, the GPUs and what this machine can do
    Info,
    /// Find what would slow or stop kvferry on this machine, and say what to do about it
    Doctor(doctor::Args),
    /// Measure each route beside the hardware's limit
    Bench(bench::Args),
    /// Load a safetensors checkpoint
    Load(load::Args),
    /// Show a block file's header, its tags and how full it is
    Inspect(inspect::Args),
    /// Check every block of a block file
    Verify(verify::Args),
    /// Show, check or clear a store, also while servers use it
    #[command(subcommand)]
    Store(store::Command),
}

/// Prints a line. Unlike `println!`, a closed pipe is an error and not a panic.
fn say(line: impl std::fmt::Display) -> Result {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}

/// Fails after a report that tells of the failure. With `--json`, returning an error would print a second object.
fn exit_after_report(failure: &str) -> ! {
    _ = writeln!(std::io::stderr(), "kvferry: {failure}");
    std::process::exit(1)
}

fn main() -> ExitCode {
    let Cli { json, command } = Cli::parse();
    let done = match command.unwrap_or(Command::Demo) {
        Command::Demo => demo::run(json),
        Command::Info => info::run(json),
        Command::Doctor(args) => doctor::run(&args, json),
        Command::Bench(args) => bench::run(&args, json),
        Command::Load(args) => load::run(&args, json),
        Command::Inspect(args) => inspect::run(&args, json),
        Command::Verify(args) => verify::run(&args, json),
        Command::Store(command) => store::run(&command, json),
    };
    let Err(error) = done else { return ExitCode::SUCCESS };
    if json {
        _ = say(serde_json::json!({ "error": error.to_string() }));
    }
    _ = writeln!(std::io::stderr(), "kvferry: {error}");
    ExitCode::FAILURE
}
