//! A checkpoint: the validated list of what its files hold.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::folder::{self, Source};
use super::header::TensorInfo;
use super::index::{self, Listed};
use super::limits::MAX_TENSORS;
use super::names::Names;
use super::shard::{self, Shard};
use super::text::Text;
use crate::error::{Result, error, try_collect, try_push};

/// A validated index of safetensors files. It holds no payload and no open file, and clones share it.
#[derive(Clone)]
pub struct Checkpoint(Arc<Catalog>);

#[derive(Default)]
struct Catalog {
    shards: Vec<Shard>,
    tensors: Vec<TensorInfo>,
    names: Names,
    metadata: Vec<(Text, Text)>,
}

impl Checkpoint {
    /// Reads the headers of a `.safetensors` file, of the shards that an index names, or of a model's folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut catalog = Catalog::default();
        match folder::locate(path.as_ref())? {
            Source::Files(files) => files.iter().try_for_each(|file| catalog.add(file, None))?,
            Source::Index(path) => {
                let in_index = |cause: crate::error::Error| cause.within(format_args!("{path:?}"));
                let text = shard::read_index(&path).and_then(index::decode).map_err(in_index)?;
                for (file, listed) in index::parse(&text).map_err(in_index)? {
                    catalog.add(&path.with_file_name(file), Some(listed))?;
                }
            }
        }
        catalog.number_tensors()?;
        catalog.merge_metadata()?;
        Ok(Self(Arc::new(catalog)))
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
        self.0.names.find(name, |position| self.0.tensors[position].name()).ok_or_else(|| self.absent(name))
    }

    pub(super) fn shards(&self) -> &[Shard] {
        &self.0.shards
    }

    /// Says why a name may be absent: a tied weight is stored once, and wrappers add or drop a prefix.
    fn absent(&self, name: &str) -> crate::error::Error {
        let prefixed = |long: &str, short: &str| long.strip_suffix(short).is_some_and(|prefix| prefix.ends_with('.'));
        let mut names = self.tensors().iter().map(TensorInfo::name);
        let advice = match names.find(|other| prefixed(other, name) || prefixed(name, other)) {
            Some(other) => format!("; did you mean {other:?}?"),
            None if name.ends_with("lm_head.weight") => "; a model with tied weights stores only its embedding".into(),
            None => String::new(),
        };
        error!(NotFound, "the checkpoint has no tensor {name:?}{advice}")
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("shards", &self.0.shards).field("tensors", &self.0.tensors.len()).finish()
    }
}

/// Drops the tensors that an index does not assign to their shard.
fn keep_listed(tensors: &mut Vec<TensorInfo>, listed: &Listed<'_>) -> Result<()> {
    let name_at = |position: usize| &*listed[position];
    let names = Names::new(listed.len(), name_at)?;
    let mut found = try_collect(listed.iter().map(|_| false), "names")?;
    tensors.retain(|tensor| names.find(tensor.name(), name_at).inspect(|&at| found[at] = true).is_some());
    match found.iter().position(|found| !found).map(name_at) {
        Some(name) => Err(error!(NotFound, "the index puts tensor {name:?} in this file, which lacks it")),
        None => Ok(()),
    }
}

impl Catalog {
    /// Adds a file's tensors: all of them, or those that an index assigns to it.
    fn add(&mut self, path: &Path, assigned: Option<Listed<'_>>) -> Result<()> {
        let in_file = |cause: crate::error::Error| cause.within(format_args!("{path:?}"));
        let (shard, mut header) = Shard::open(path, self.shards.len()).map_err(in_file)?;
        if let Some(listed) = assigned {
            keep_listed(&mut header.tensors, &listed).map_err(in_file)?;
        }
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

    fn number_tensors(&mut self) -> Result<()> {
        let name_at = |position: usize| self.tensors[position].name();
        let names = Names::new(self.tensors.len(), name_at)?;
        if let Some(both) = names.repeated(name_at) {
            let ([first, second], name) = (both.map(|at| &self.shards[self.tensors[at].shard].path), name_at(both[0]));
            return Err(match first == second {
                true => error!(Corrupt, "{first:?}: the header repeats the tensor name {name:?}"),
                false => error!(Corrupt, "tensor {name:?} is repeated, in {first:?} and {second:?}; pass one file"),
            });
        }
        self.names = names;
        Ok(())
    }

    fn merge_metadata(&mut self) -> Result<()> {
        let mut order = try_collect(0..self.metadata.len(), "metadata entries")?;
        order.sort_unstable_by_key(|&at| (&*self.metadata[at].0, at));
        order.dedup_by_key(|at| &*self.metadata[*at].0);
        self.metadata = try_collect(order.into_iter().map(|at| self.metadata[at].clone()), "metadata entries")?;
        Ok(())
    }
}
