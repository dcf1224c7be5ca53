//! `kvferry inspect`: what a block file's header and table say. It reads no payload.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressStyle};
use kvferry::Geometry;
use kvferry::blockfile::{BlockFile, BlockState, Format, OpenOptions};
use serde::Serialize;
use serde_json::json;

use crate::{Result, say, size};

/// The table is listed this many blocks at a time, so that memory does not grow with the file.
const BATCH_BLOCKS: u64 = 1 << 16;
/// The summary shows this many tags.
const FIRST_TAGS: usize = 4;
/// The one hash that the format has.
const CHECKSUM: &str = "XXH3-64";

#[derive(clap::Args)]
pub struct Args {
    /// The block file
    file: PathBuf,
    /// First print each block that is not empty, with its state and its tag
    #[arg(long)]
    list: bool,
}

/// A block that is not empty.
#[derive(Serialize)]
struct Entry {
    block: u64,
    state: &'static str,
    /// As text, because many readers of JSON round numbers above 2^53, and tags are often hashes.
    tag: Option<String>,
}

#[derive(Default)]
struct Occupancy {
    complete: u64,
    incomplete: u64,
    damaged: u64,
    empty: u64,
    /// The tags of the complete blocks, by block.
    tags: Vec<u64>,
}

impl Occupancy {
    /// Counts a block, and describes it unless it is empty.
    fn add(&mut self, block: u64, state: BlockState) -> Result<Option<Entry>> {
        let (count, name, tag) = match state {
            BlockState::Empty => {
                self.empty += 1;
                return Ok(None);
            }
            BlockState::Complete(tag) => {
                self.tags.try_reserve(1).map_err(|_| "there is no memory to hold the file's tags")?;
                self.tags.extend(tag);
                (&mut self.complete, "complete", tag)
            }
            BlockState::Incomplete(tag) => (&mut self.incomplete, "incomplete", tag),
            _ => (&mut self.damaged, "damaged", None),
        };
        *count += 1;
        Ok(Some(Entry { block, state: name, tag: tag.map(|tag| tag.to_string()) }))
    }
}

#[derive(Serialize)]
struct Tags {
    tagged: usize,
    distinct: usize,
    first: Vec<String>,
}

impl Tags {
    fn of(mut tags: Vec<u64>) -> Self {
        let (tagged, first) = (tags.len(), tags.iter().take(FIRST_TAGS).map(u64::to_string).collect());
        tags.sort_unstable();
        tags.dedup();
        Self { tagged, distinct: tags.len(), first }
    }
}

pub fn run(args: &Args, json: bool) -> Result {
    let mut options = OpenOptions::default();
    options.read_only = true;
    let file = BlockFile::open(&args.file, &options)?;
    let format = Format::of(&file)?;
    let occupancy = scan(&file, args.list, json)?;
    if json {
        return print_json(args, &file, &format, occupancy);
    }
    print_header(args, &file, &format)?;
    print_occupancy(&file, occupancy)
}

fn scan(file: &BlockFile, list: bool, json: bool) -> Result<Occupancy> {
    let blocks = file.layout().geometry().blocks;
    let bar = if list { ProgressBar::hidden() } else { ProgressBar::new(blocks) };
    bar.set_style(ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} blocks, {eta} left")?);
    // `say` would make a system call for each of millions of lines.
    let mut out = BufWriter::new(std::io::stdout().lock());
    let mut occupancy = Occupancy::default();
    for first in (0..blocks).step_by(BATCH_BLOCKS as usize) {
        let end = blocks.min(first + BATCH_BLOCKS);
        for (block, state) in (first..).zip(file.list(first..end)?) {
            match occupancy.add(block, state)? {
                Some(entry) if list && json => writeln!(out, "{}", serde_json::to_string(&entry)?)?,
                Some(Entry { state, tag: Some(tag), .. }) if list => {
                    writeln!(out, "block     {block}: {state}, tag {tag}")?;
                }
                Some(Entry { state, .. }) if list => writeln!(out, "block     {block}: {state}")?,
                _ => {}
            }
        }
        bar.set_position(end);
    }
    out.flush()?;
    bar.finish_and_clear();
    Ok(occupancy)
}

fn print_json(args: &Args, file: &BlockFile, format: &Format, occupancy: Occupancy) -> Result {
    let (layout, (part_layers, part_heads)) = (file.layout(), file.part());
    let Geometry { blocks, layers, kv, tokens, heads, dim } = layout.geometry();
    let [chunk_layers, chunk_kv, chunk_tokens, chunk_heads] = format.chunk;
    let Occupancy { complete, incomplete, damaged, empty, tags } = occupancy;
    let checksum = json!({
        "algorithm": CHECKSUM, "chunks_per_block": format.chunks_per_block, "chunk_bytes": format.chunk_bytes,
        "chunk": { "layers": chunk_layers, "kv": chunk_kv, "tokens": chunk_tokens, "heads": chunk_heads },
    });
    say(json!({
        "file": args.file.to_string_lossy(), "version": format.version, "file_id": format!("{:016x}", format.file_id),
        "identity": file.identity(), "dtype": layout.dtype().name(), "layout": layout.to_string(), "blocks": blocks,
        "layers": layers, "kv": kv, "tokens": tokens, "heads": heads, "dim": dim, "part_layers": part_layers,
        "part_heads": part_heads, "block_bytes": layout.block_bytes(), "table_bytes": format.table_bytes,
        "file_bytes": format.file_bytes, "used_bytes": complete * layout.block_bytes(), "checksum": checksum,
        "complete": complete, "incomplete": incomplete, "damaged": damaged, "empty": empty, "tags": Tags::of(tags),
    }))
}

fn print_header(args: &Args, file: &BlockFile, format: &Format) -> Result {
    let (layout, (part_layers, part_heads)) = (file.layout(), file.part());
    let (blocks, block_size) = (layout.geometry().blocks, size::show(layout.block_bytes()));
    let (chunks, chunk_size) = (format.chunks_per_block, size::show(format.chunk_bytes as u64));
    let (file_size, table_size) = (size::show(format.file_bytes), size::show(format.table_bytes));
    say(format_args!("file      {:?}", args.file))?;
    say(format_args!("format    version {}, file id {:016x}", format.version, format.file_id))?;
    say(format_args!("identity  {:?}", file.identity()))?;
    say(format_args!("layout    {} {layout}", layout.dtype()))?;
    say(format_args!("blocks    {blocks} of {block_size}, in parts of {part_layers} layers and {part_heads} heads"))?;
    say(format_args!("size      {file_size}, of which the table is {table_size}"))?;
    say(format_args!("checksums {CHECKSUM} of each chunk of up to {chunk_size}, {chunks} to a block"))
}

fn print_occupancy(file: &BlockFile, occupancy: Occupancy) -> Result {
    let Occupancy { complete, incomplete, damaged, empty, tags } = occupancy;
    let percent = 100.0 * complete as f64 / file.layout().geometry().blocks as f64;
    let used = size::show(complete * file.layout().block_bytes());
    say(format_args!(
        "occupancy {complete} complete ({percent:.1}%, {used}), {incomplete} incomplete, {damaged} damaged, {empty} \
         empty"
    ))?;
    let Tags { tagged, distinct, first } = Tags::of(tags);
    if tagged == 0 {
        return say("tags      none on a complete block");
    }
    let more = if tagged > first.len() { ", and more that --list shows" } else { "" };
    say(format_args!("tags      on {tagged} of the complete blocks, {distinct} distinct: {}{more}", first.join(", ")))
}
