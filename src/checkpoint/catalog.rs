//! A checkpoint: the validated list of what its files hold.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::folder::{self, Source};
use super::guide::{Gaps, Guide};
use super::header::TensorInfo;
use super::limits::{MAX_SHARDS, MAX_TENSORS};
use super::names::Names;
use super::shard::{self, Shard};
use super::text::Text;
use super::warnings::{Warnings, quoted};
use super::{index, sets};
use crate::error::{Error, ErrorKind, Result, error, require, try_collect, try_push};

/// The most parts that a wrapper is taken to put before a name, as in `base_model.model.language_model.model.`.
const PREFIX_PARTS: usize = 4;

/// How a folder is opened.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// Which of the folder's variants to read, such as `fp16` for `model.fp16.safetensors`.
    pub variant: Option<String>,
}

/// A validated index of safetensors files. It holds no payload and no open file, and clones share it.
#[derive(Clone)]
pub struct Checkpoint(Arc<Catalog>);

#[derive(Default)]
struct Catalog {
    shards: Vec<Shard>,
    tensors: Vec<TensorInfo>,
    names: Names,
    /// Each name without its first 1 to [`PREFIX_PARTS`] parts. It is made at the first miss.
    endings: OnceBox<Names>,
    metadata: Vec<(Text, Text)>,
    gaps: Gaps,
    warnings: Warnings,
}

impl Checkpoint {
    /// Reads the headers of a `.safetensors` file, of the shards that an index names, or of a model's folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &OpenOptions::default())
    }

    /// The same, with options. A variant is refused unless `path` is a folder that has it.
    pub fn open_with(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        let mut catalog = Catalog::default();
        match folder::locate(path.as_ref(), options.variant.as_deref(), &mut catalog.warnings)? {
            Source::Files(files) => catalog.read_files(&files)?,
            Source::Index { path, advice } => catalog.read_indexed(&path, &advice)?,
        }
        catalog.finish()
    }

    /// Reads the headers of safetensors files, whose order becomes that of the tensors. No name may be in two of them.
    pub fn open_files(files: &[impl AsRef<Path>]) -> Result<Self> {
        let count = files.len();
        require!(count > 0, "the list of files is empty");
        require!(count <= MAX_SHARDS, "the list has {count} files, above the limit of {MAX_SHARDS}");
        let mut catalog = Catalog::default();
        catalog.read_files(files)?;
        catalog.finish()
    }

    /// Opens what the C ABI and the command are given: one path of any kind, or several files.
    #[doc(hidden)]
    pub fn open_paths(paths: &[impl AsRef<Path>], options: &OpenOptions) -> Result<Self> {
        if let [path] = paths {
            return Self::open_with(path, options);
        }
        require!(options.variant.is_none(), "a variant chooses among a folder's files; pass the folder, not a list");
        Self::open_files(paths)
    }

    /// What the open passed over or found amiss, such as a stale index. Each is one line of text.
    pub fn warnings(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.warnings.lines().iter().map(|line| &**line)
    }

    /// Every tensor, in the order of the files and of the bytes in them.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.0.tensors
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Result<&TensorInfo> {
        Ok(&self.0.tensors[self.position(name)?])
    }

    /// The files' `__metadata__`, sorted by key. Where shards disagree, the first one's value stands.
    pub fn metadata(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        (0..self.0.metadata.len()).map(|index| self.metadata_at(index))
    }

    pub(crate) fn metadata_at(&self, index: usize) -> (&str, &str) {
        let (key, value) = &self.0.metadata[index];
        (key, value)
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        self.find(name).ok_or_else(|| self.absent(name))
    }

    /// Where the tensor with this name is among [`tensors`](Self::tensors). A miss costs no message.
    pub(super) fn find(&self, name: &str) -> Option<usize> {
        self.0.names.find(name, |position| self.0.tensors[position].name())
    }

    pub(super) fn shards(&self) -> &[Shard] {
        &self.0.shards
    }

    /// Says why a name may be absent: a tied weight is stored once, and wrappers add or drop a prefix.
    fn absent(&self, name: &str) -> Error {
        if let Some(gap) = self.0.gaps.get(name) {
            return gap.error(name, &self.0.shards);
        }
        let advice = match self.under_another_prefix(name) {
            Some(other) => format!("; did you mean {other:?}?"),
            None if name.ends_with("lm_head.weight") => "; a model with tied weights stores only its embedding".into(),
            None => String::new(),
        };
        error!(NotFound, "the checkpoint has no tensor {name:?}{advice}")
    }

    /// A stored name that is the absent `name` with a prefix added or dropped. It scans nothing, since a loader may ask
    /// for several absent names for each tensor.
    fn under_another_prefix(&self, name: &str) -> Option<&str> {
        let stored = |position: usize| self.0.tensors[position].name();
        let shorter = (1..=PREFIX_PARTS).find_map(|parts| self.find(without_prefix(name, parts)));
        let longer = || {
            let ending_at = |at: usize| without_prefix(stored(at / PREFIX_PARTS), at % PREFIX_PARTS + 1);
            let make = || Names::new(self.0.tensors.len() * PREFIX_PARTS, ending_at).map(Box::new);
            Some(self.0.endings.get_or_try_init(make).ok()?.find(name, ending_at)? / PREFIX_PARTS)
        };
        shorter.or_else(longer).map(stored)
    }
}

/// What follows the first `parts` dots, or the whole of a name that has fewer.
fn without_prefix(name: &str, parts: usize) -> &str {
    name.splitn(parts + 1, '.').nth(parts).unwrap_or(name)
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("shards", &self.0.shards).field("tensors", &self.0.tensors.len()).finish()
    }
}

impl Catalog {
    fn read_files(&mut self, files: &[impl AsRef<Path>]) -> Result<()> {
        for file in files {
            self.add(file.as_ref())?;
        }
        self.names = Names::new(self.tensors.len(), |at| self.tensors[at].name())?;
        match self.names.repeated(|at| self.tensors[at].name()) {
            Some(both) => Err(self.repetition(both)),
            None => Ok(()),
        }
    }

    /// Reads the shards that an index names. `advice` ends the message about one that is missing.
    fn read_indexed(&mut self, path: &Path, advice: &str) -> Result<()> {
        let in_index = |cause: Error| cause.within(format_args!("{path:?}"));
        let advised =
            |cause: Error| if cause.kind() == ErrorKind::NotFound { cause.followed_by(advice) } else { cause };
        let text = shard::read_index(path).and_then(index::decode).map_err(in_index)?;
        let listing = index::parse(&text).map_err(in_index)?;
        if listing.is_empty() {
            self.warnings.push(format!("{path:?}: the index lists no tensor, so no file is read"));
        }
        let mut guide = Guide::default();
        for (number, (file, listed)) in listing.iter().enumerate() {
            let start = self.tensors.len();
            self.add(&path.with_file_name(file)).map_err(advised)?;
            guide.compare(number, &self.tensors[start..], listed)?;
        }
        self.warn_of_unlisted_shards(path, listing.keys().filter_map(|file| file.to_str()));

        let name_at = |at: usize| self.tensors[at].name();
        self.names = Names::new(self.tensors.len(), name_at)?;
        let copies = self.names.copies(name_at)?;
        let mut pairs = copies.iter().flat_map(|copies| copies.windows(2));
        if let Some(pair) = pairs.find(|pair| self.tensors[pair[0]].shard == self.tensors[pair[1]].shard) {
            return Err(self.repetition([pair[0], pair[1]]));
        }
        self.gaps = guide.settle(path, copies, &mut self.tensors, &mut self.names, &mut self.warnings)?;
        Ok(())
    }

    /// An index that skips a shard of its own series may describe only some of the model.
    fn warn_of_unlisted_shards<'a>(&mut self, index: &Path, listed: impl Iterator<Item = &'a str>) {
        let sets = sets::group(listed);
        let mut unlisted = sets.iter().flat_map(|set| &set.series).filter_map(|series| series.missing());
        if let Some(shard) = unlisted.find(|shard| index.with_file_name(shard).exists()) {
            let shard = quoted(&shard);
            self.warnings.push(format!("{index:?}: the index lists no tensor in {shard}, so that file is not read"));
        }
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let in_file = |cause: Error| cause.within(format_args!("{path:?}"));
        let (shard, mut header) = Shard::open(path, self.shards.len()).map_err(in_file)?;
        let count = self.tensors.len() + header.tensors.len();
        if count.max(self.metadata.len() + header.metadata.len()) > MAX_TENSORS {
            return Err(in_file(error!(Corrupt, "the checkpoint passes the limit of {MAX_TENSORS} tensors or keys")));
        }
        let reserved =
            self.tensors.try_reserve(header.tensors.len()).and(self.metadata.try_reserve(header.metadata.len()));
        reserved.map_err(|_| error!(OutOfMemory, "out of memory for {count} tensors"))?;
        self.tensors.append(&mut header.tensors);
        // Within a file the last of a repeated key stands, as in the safetensors package.
        self.metadata.extend(header.metadata.into_iter().rev());
        try_push(&mut self.shards, shard, "shards")
    }

    /// The refusal of two tensors with one name.
    fn repetition(&self, both: [usize; 2]) -> Error {
        let ([first, second], name) = (both.map(|at| self.tensors[at].shard), self.tensors[both[0]].name());
        let (path, other) = (&self.shards[first].path, &self.shards[second].path);
        if first == second {
            error!(Corrupt, "{path:?}: the header repeats the tensor name {name:?}")
        } else if path == other {
            error!(InvalidArgument, "{path:?} is listed twice, so tensor {name:?} is repeated")
        } else {
            error!(Corrupt, "tensor {name:?} is repeated, in {path:?} and {other:?}; pass the files of one model")
        }
    }

    fn finish(mut self) -> Result<Checkpoint> {
        self.merge_metadata()?;
        Ok(Checkpoint(Arc::new(self)))
    }

    fn merge_metadata(&mut self) -> Result<()> {
        let mut order = try_collect(0..self.metadata.len(), "metadata entries")?;
        order.sort_unstable_by_key(|&at| (&*self.metadata[at].0, at));
        order.dedup_by_key(|at| &*self.metadata[*at].0);
        self.metadata = try_collect(order.into_iter().map(|at| self.metadata[at].clone()), "metadata entries")?;
        Ok(())
    }
}
