//! `kvferry store verify`: reads all that a store has on disk, and may drop what is damaged.

use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kvferry::store::{Store, Verification};
use serde_json::json;

use crate::{Result, exit_after_report, say, size, store};

#[derive(clap::Args)]
pub struct Args {
    /// The store's folder
    folder: PathBuf,
    /// Drop the keys that are damaged, and mend the index, even one that no server can open
    #[arg(long)]
    repair: bool,
}

pub fn run(args: &Args, json: bool) -> Result {
    let store = store::open(&args.folder, args.repair)?;
    let Verification { parts, bytes, damaged_parts, damaged_records, .. } = check(&store, args.repair)?;
    let warnings = store.warnings().to_vec();
    // Exiting would skip its destructor, which closes the store cleanly.
    drop(store);

    let is_damaged = damaged_parts + damaged_records > 0;
    let damage = format!("{damaged_parts} parts and {damaged_records} records of the index");
    if json {
        say(json!({
            "folder": args.folder.to_string_lossy(), "parts": parts, "bytes": bytes, "damaged_parts": damaged_parts,
            "damaged_records": damaged_records, "repaired": is_damaged && args.repair, "warnings": warnings,
        }))?;
    } else {
        say(format_args!("folder    {:?}", args.folder))?;
        say(format_args!("checked   the index, and {parts} parts of keys in {}", size::show(bytes)))?;
        match (is_damaged, args.repair) {
            (false, _) if warnings.is_empty() => say("result    no damage")?,
            (false, _) => say("result    no damage beyond what the warnings tell")?,
            (true, false) => say(format_args!("result    {damage} are damaged"))?,
            (true, true) => say(format_args!("result    {damage} were damaged, and are dropped or mended"))?,
        }
    }
    if is_damaged && !args.repair {
        exit_after_report(&format!("{damage} are damaged; `kvferry store verify --repair` drops or mends them"));
    }
    Ok(())
}

fn check(store: &Store, repair: bool) -> Result<Verification> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let advance = |done_bytes, total_bytes| {
        bar.set_length(total_bytes);
        bar.set_position(done_bytes);
    };
    Ok(store.verify(repair, advance)?)
}
