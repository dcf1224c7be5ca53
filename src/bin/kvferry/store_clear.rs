//! `kvferry store clear`: removes the keys of one space, or of all.

use std::path::PathBuf;

use kvferry::store::SpaceInfo;
use serde_json::json;

use crate::{Result, say, store};

/// With fewer, an identity such as `8b` or `70b` that is not in the store could name another space.
const LEAST_ID_DIGITS: usize = 4;
/// A store keeps only so much of an identity, so a longer one cannot be compared whole.
const KEPT_IDENTITY_BYTES: usize = 203;

#[derive(clap::Args)]
pub struct Args {
    /// The store's folder
    folder: PathBuf,
    /// The space to clear: its id, the first 4 or more digits of that, or its identity
    #[arg(long, value_name = "SPACE", conflicts_with = "all")]
    space: Option<String>,
    /// Clear every space
    #[arg(long)]
    all: bool,
}

pub fn run(args: &Args, json: bool) -> Result {
    let store = store::open(&args.folder, false)?;
    let spaces = store.spaces()?;
    let cleared = match &args.space {
        Some(name) => {
            let space = choose(&spaces, name)?;
            store.clear(Some(&space.id))?;
            std::slice::from_ref(space)
        }
        None if args.all => {
            store.clear(None)?;
            &spaces
        }
        None => return Err(format!("name a space with --space, or give --all; {}", choices(&spaces)).into()),
    };
    if json {
        return say(json!({
            "folder": args.folder.to_string_lossy(), "warnings": store.warnings(),
            "cleared": cleared.iter().map(store::space_to_json).collect::<Vec<_>>(),
        }));
    }
    if cleared.is_empty() {
        return say("cleared   nothing: the store is empty");
    }
    cleared.iter().try_for_each(|space| say(format_args!("cleared   {}", store::describe(space))))
}

/// A whole id always wins, so that every space can be named whatever the identities are.
fn choose<'a>(spaces: &'a [SpaceInfo], name: &str) -> Result<&'a SpaceInfo> {
    let digits = name.to_ascii_lowercase();
    if let Some(space) = spaces.iter().find(|space| space.id == digits) {
        return Ok(space);
    }
    let is_named = |space: &&SpaceInfo| {
        space.identity == name || (digits.len() >= LEAST_ID_DIGITS && space.id.starts_with(&digits))
    };
    let named: Vec<_> = spaces.iter().filter(is_named).collect();
    let refusal = match named[..] {
        [space] => return Ok(space),
        [] if name.len() > KEPT_IDENTITY_BYTES => format!(
            "a store keeps only the first {KEPT_IDENTITY_BYTES} bytes of an identity, so give the space's id; {}",
            choices(spaces)
        ),
        [] => format!("there is no space {name:?}; {}", choices(spaces)),
        _ => format!("{name:?} names {} spaces; give the id of one:{}", named.len(), lines(named)),
    };
    Err(refusal.into())
}

fn choices(spaces: &[SpaceInfo]) -> String {
    if spaces.is_empty() { "the store is empty".into() } else { format!("the store has:{}", lines(spaces)) }
}

fn lines<'a>(spaces: impl IntoIterator<Item = &'a SpaceInfo>) -> String {
    spaces.into_iter().map(|space| format!("\n  {}", store::describe(space))).collect()
}
