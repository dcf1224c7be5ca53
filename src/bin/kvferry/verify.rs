//! `kvferry verify`: reads every block that a block file holds, and lists the bad ones.

use std::path::PathBuf;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use kvferry::blockfile::{BlockFile, BlockState, OpenOptions};
use kvferry::{Cache, CacheCopy, Context, ContextOptions, ErrorKind, Geometry, Layout, Order, Side, Tier};
use serde::Serialize;
use serde_json::json;

use crate::{Result, exit_after_report, say};

/// Blocks are read into about this much memory at a time, and never more than this many.
const BATCH_BYTES: u64 = 128 << 20;
const BATCH_BLOCKS: u64 = 16_384;
/// Enough for any file but one of very long rows.
const STAGING_BYTES: u64 = 256 << 20;
/// A block that stays incomplete for this long is not in the middle of a write.
const WRITE_PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The block file
    file: PathBuf,
    /// Fail unless the file was created under this identity
    #[arg(long, value_name = "TEXT")]
    identity: Option<String>,
}

#[derive(Serialize)]
struct Bad {
    block: i64,
    reason: String,
}

impl Bad {
    fn new(block: i64, error: &kvferry::Error) -> Self {
        let reason = error.message().rsplit(&format!("block {block}: ")).next().unwrap_or_default();
        Self { block, reason: reason.into() }
    }
}

#[derive(Default)]
struct Findings {
    good: u64,
    empty: u64,
    /// Blocks that another handle wrote or discarded while they were being checked.
    changed: u64,
    bad: Vec<Bad>,
}

pub fn run(args: &Args, json: bool) -> Result {
    let mut options = OpenOptions::default();
    (options.identity, options.read_only) = (args.identity.as_deref(), true);
    let file = BlockFile::open(&args.file, &options)?;
    let (layout, (part_layers, part_heads)) = (file.layout(), file.part());
    let Geometry { blocks, layers, kv, tokens, heads, dim } = layout.geometry();
    if !json {
        say(format_args!("file      {:?}\nidentity  {:?}", args.file, file.identity()))?;
        say(format_args!("layout    {} {layout}", layout.dtype()))?;
        let size = HumanBytes(layout.block_bytes());
        say(format_args!("blocks    {blocks} of {size}, in parts of {part_layers} layers and {part_heads} heads"))?;
    }
    let Findings { good, empty, changed, bad } = check(&file)?;
    let failure = (!bad.is_empty()).then(|| format!("{} of {blocks} blocks are bad; write them again", bad.len()));
    if !json {
        bad.iter().try_for_each(|Bad { block, reason }| say(format_args!("bad       block {block}: {reason}")))?;
        say(format_args!("result    {good} good, {empty} empty, {} bad", bad.len()))?;
        if changed > 0 {
            say(format_args!("changed   {changed} not checked, because a writer changed them meanwhile"))?;
        }
        return failure.map_or(Ok(()), |failure| Err(failure.into()));
    }
    say(json!({
        "file": args.file.to_string_lossy(), "identity": file.identity(), "dtype": layout.dtype().name(),
        "layout": layout.to_string(), "blocks": blocks, "layers": layers, "kv": kv, "tokens": tokens, "heads": heads,
        "dim": dim, "part_layers": part_layers, "part_heads": part_heads, "good": good, "empty": empty, "bad": bad,
        "changed": changed,
    }))?;
    if let Some(failure) = failure {
        exit_after_report(&failure);
    }
    Ok(())
}

fn check(file: &BlockFile) -> Result<Findings> {
    let (layout, geometry) = (file.layout(), file.layout().geometry());
    let mut options = ContextOptions::default();
    options.staging_bytes = STAGING_BYTES.max(2 * geometry.dim * layout.dtype().size());
    let context = Context::new(None, &options)?;
    let batch = (BATCH_BYTES / layout.block_bytes()).clamp(1, BATCH_BLOCKS.min(geometry.blocks));
    let scratch = Layout::parse("operational", layout.dtype(), Geometry { blocks: batch, ..geometry })?;
    let scratch = Cache::allocate(&context, &scratch, Tier::System, &Default::default())?;
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} blocks, {eta} left")?;
    let (bar, mut findings) = (ProgressBar::new(geometry.blocks).with_style(style), Findings::default());
    let mut incomplete = Vec::new();
    for first in (0..geometry.blocks).step_by(batch as usize) {
        let states = file.list(first..geometry.blocks.min(first + batch))?;
        let written = (first as i64..).zip(&states).filter(|(_, state)| **state != BlockState::Empty);
        let ids: Vec<i64> = written.map(|(block, _)| block).collect();
        let places: Vec<i64> = (0..ids.len() as i64).collect();
        let copy = CacheCopy::new(Side::blocks(file, &ids), Side::blocks(&scratch, &places));
        let transfer = context.submit(&[copy], Order::Unordered, &Default::default())?;
        // Each position tells its own failure.
        _ = transfer.wait(None);
        findings.empty += (states.len() - ids.len()) as u64;
        for (position, &block) in ids.iter().enumerate() {
            match transfer.reason(0, position)? {
                None => findings.good += 1,
                Some(error) if error.kind() == ErrorKind::NotFound => {
                    let number = block as u64;
                    let revision = file.revision(number)?;
                    match file.list(number..number + 1)?[0] {
                        BlockState::Complete(_) | BlockState::Empty => findings.changed += 1,
                        _ => incomplete.push((Bad::new(block, &error), revision)),
                    }
                }
                Some(error) if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Io) => {
                    findings.bad.push(Bad::new(block, &error));
                }
                Some(error) => return Err(error.into()),
            }
        }
        bar.inc(states.len() as u64);
    }
    if !incomplete.is_empty() {
        std::thread::sleep(WRITE_PATIENCE);
    }
    for (bad, revision) in incomplete {
        if file.revision(bad.block as u64)? == revision {
            findings.bad.push(bad);
        } else {
            findings.changed += 1;
        }
    }
    findings.bad.sort_by_key(|bad| bad.block);
    bar.finish_and_clear();
    Ok(findings)
}
