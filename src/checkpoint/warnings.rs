//! What an open tells its caller. Each kind of finding gives one line of bounded size, whatever the files hold.

use super::limits::MAX_WARNING_BYTES;
use super::text::Text;

/// How many names a message shows, and how many characters of each.
const SHOWN_NAMES: usize = 5;
const SHOWN_CHARACTERS: usize = 200;

#[derive(Default)]
pub(super) struct Warnings(Vec<Text>);

impl Warnings {
    /// `line` has names only as [`quoted`] or `{:?}` gives them, so that it holds no control character.
    pub fn push(&mut self, mut line: String) {
        if line.len() > MAX_WARNING_BYTES {
            line.truncate(line.floor_char_boundary(MAX_WARNING_BYTES - "...".len()));
            line.push_str("...");
        }
        self.0.push(line.as_str().into());
    }

    pub fn lines(&self) -> &[Text] {
        &self.0
    }
}

/// A name from a file, escaped, and cut if it is long.
pub(super) fn quoted(name: &str) -> String {
    match name.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &name[..end]),
        None => format!("{name:?}"),
    }
}

/// The first few of `names`, and a count of the rest.
pub(super) fn some_of<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = names.into_iter();
    let shown = names.by_ref().take(SHOWN_NAMES).map(quoted).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
