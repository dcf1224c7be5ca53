//! `kvferry store info`: a store's figures, for people, scripts and Prometheus.

use std::path::PathBuf;

use clap::error::ErrorKind::ArgumentConflict;
use kvferry::store::{SpaceInfo, Stats};
use serde_json::{Map, json};

use crate::size::show;
use crate::{Result, say, store};

#[derive(clap::Args)]
pub struct Args {
    /// The store's folder
    folder: PathBuf,
    /// Print a page of metrics in Prometheus's text format
    #[arg(long)]
    prometheus: bool,
}

/// A figure that each space has.
struct Gauge {
    name: &'static str,
    help: &'static str,
    value: fn(&SpaceInfo) -> u64,
}

const SPACE_GAUGES: [Gauge; 4] = [
    Gauge { name: "keys", help: "A space's keys that are there, in any tier.", value: |space| space.keys },
    Gauge { name: "stored_bytes", help: "Their room, each counted once.", value: |space| space.stored_bytes },
    Gauge { name: "memory_bytes", help: "A space's blocks in the memory tier.", value: |space| space.memory_bytes },
    Gauge { name: "disk_bytes", help: "A space's blocks in the disk tier.", value: |space| space.disk_bytes },
];

pub fn run(args: &Args, json: bool) -> Result {
    // clap's own check misses a global flag that comes before the subcommand.
    if json && args.prometheus {
        clap::Error::raw(ArgumentConflict, "the argument '--prometheus' cannot be used with '--json'\n").exit();
    }
    let store = store::open(&args.folder, false)?;
    let (stats, spaces) = (store.stats()?, store.spaces()?);
    if args.prometheus {
        return say(prometheus_page(&stats, &spaces).trim_end());
    }
    if json {
        let figures: Map<_, _> = stats.figures().iter().map(|each| (each.name.into(), each.value.into())).collect();
        return say(json!({
            "folder": args.folder.to_string_lossy(), "stats": figures, "packing_ratio": stats.packing_ratio(),
            "spaces": spaces.iter().map(store::space_to_json).collect::<Vec<_>>(), "warnings": store.warnings(),
        }));
    }
    say(format_args!("folder    {:?}", args.folder))?;
    print_use(&stats)?;
    print_counters(&stats)?;
    spaces.iter().try_for_each(|space| say(format_args!("space     {}", store::describe(space))))
}

fn print_use(stats: &Stats) -> Result {
    let memory = tier(stats.memory_budget_bytes, stats.memory_used_bytes, stats.memory_block_bytes);
    let disk = tier(stats.disk_budget_bytes, stats.disk_used_bytes, stats.disk_block_bytes);
    say(format_args!("memory    {memory}\ndisk      {disk}"))?;
    if stats.unwritten_bytes > 0 {
        say(format_args!("unwritten {} of blocks are only in memory", show(stats.unwritten_bytes)))?;
    }
    let (raw, stored, ratio) = (show(stats.raw_bytes), show(stats.stored_bytes), stats.packing_ratio());
    say(format_args!("keys      {}, with {raw} of values in {stored} (packing ratio {ratio:.2})", stats.keys))
}

fn tier(budget_bytes: u64, used_bytes: u64, block_bytes: u64) -> String {
    if budget_bytes == 0 {
        return "off".into();
    }
    let (used, budget, blocks) = (show(used_bytes), show(budget_bytes), show(block_bytes));
    format!("{used} of {budget}{}, of which blocks take {blocks}", percent(used_bytes, budget_bytes))
}

fn percent(part: u64, whole: u64) -> String {
    if whole == 0 { String::new() } else { format!(" ({:.1}%)", 100.0 * part as f64 / whole as f64) }
}

fn print_counters(stats: &Stats) -> Result {
    let Stats { matched_keys, asked_keys, memory_hits, disk_hits, misses, stored_keys, no_room, .. } = *stats;
    let Stats { evictions, memory_evictions, disk_evictions, shed_writes, disk_errors, damaged_keys, .. } = *stats;
    say(format_args!("matches   {matched_keys} of {asked_keys} keys{}", percent(matched_keys, asked_keys)))?;
    say(format_args!("gets      {memory_hits} hits in memory, {disk_hits} hits on disk, {misses} misses"))?;
    say(format_args!("puts      {stored_keys} keys stored, {no_room} found no room"))?;
    say(format_args!(
        "evictions {evictions} from the store, {memory_evictions} from memory, {disk_evictions} from disk"
    ))?;
    say(format_args!("faults    {shed_writes} shed writes, {disk_errors} disk errors, {damaged_keys} damaged keys"))
}

fn prometheus_page(stats: &Stats, spaces: &[SpaceInfo]) -> String {
    let header = |name: &str, help: &str| format!("# HELP {name} {help}\n# TYPE {name} gauge\n");
    let mut page = stats.prometheus_text();
    page += &header("kvferry_store_packing_ratio", "The raw bytes over the stored bytes, or 1 for an empty store.");
    page += &format!("kvferry_store_packing_ratio {}\n", stats.packing_ratio());
    for Gauge { name, help, value } in SPACE_GAUGES {
        let name = format!("kvferry_store_space_{name}");
        page += &header(&name, help);
        for space in spaces {
            let identity = label_value(&space.identity);
            page += &format!("{name}{{space=\"{}\",identity=\"{identity}\"}} {}\n", space.id, value(space));
        }
    }
    page
}

/// The format has three escapes. Other control characters are spelled out, because the page may go to a terminal.
fn label_value(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '\\' | '"' | '\n' => escaped.extend(character.escape_default()),
            _ if character.is_control() => escaped += &format!("\\{}", character.escape_unicode()),
            _ => escaped.push(character),
        }
    }
    escaped
}
