//! An index as a guide to files: the shards say which tensors there are, and the index chooses among copies.

use std::collections::HashMap;
use std::path::Path;

use super::header::TensorInfo;
use super::index::Listed;
use super::names::Names;
use super::shard::Shard;
use super::text::Text;
use super::warnings::{Warnings, some_of};
use crate::error::{Error, Result, error, try_collect, try_push};

/// How an index and its shards compare.
#[derive(Default)]
pub(super) struct Guide {
    /// For each stored tensor, whether the index puts it in its shard.
    is_assigned: Vec<bool>,
    /// The names that the index puts in a shard which lacks them, each with that shard.
    unmet: Vec<(Text, usize)>,
}

/// Why a name that an index or its shards have gives no tensor. The numbers are those of shards.
#[derive(Clone, Copy)]
pub(super) enum Gap {
    NotStored { listed_in: usize },
    Undecided { copies_in: [usize; 2] },
}

pub(super) type Gaps = HashMap<Text, Gap>;

impl Gap {
    pub fn error(self, name: &str, shards: &[Shard]) -> Error {
        match self {
            Self::NotStored { listed_in } => error!(
                NotFound,
                "the index puts tensor {name:?} in {:?}, but neither that shard nor another has it",
                shards[listed_in].path
            ),
            Self::Undecided { copies_in: [first, second] } => error!(
                NotFound,
                "tensor {name:?} is in both {:?} and {:?}, and the index chooses neither; \
                 pass the file whose copy you want",
                shards[first].path,
                shards[second].path
            ),
        }
    }
}

impl Guide {
    /// Notes what shard number `shard` stores, and what the index lists for it. Shards come in order.
    pub fn compare(&mut self, shard: usize, stored: &[TensorInfo], listed: &Listed<'_>) -> Result<()> {
        let name_at = |position: usize| &*listed[position];
        let names = Names::new(listed.len(), name_at)?;
        let mut is_met = try_collect(listed.iter().map(|_| false), "names")?;
        for tensor in stored {
            let position = names.find(tensor.name(), name_at);
            if let Some(position) = position {
                is_met[position] = true;
            }
            try_push(&mut self.is_assigned, position.is_some(), "tensors")?;
        }
        for position in (0..listed.len()).filter(|&position| !is_met[position]) {
            try_push(&mut self.unmet, (name_at(position).into(), shard), "names")?;
        }
        Ok(())
    }

    /// Leaves in `tensors` and `names` one copy of each name at most, and gives the names that have none. `copies`
    /// comes from [`Names::copies`].
    pub fn settle(
        self,
        index: &Path,
        copies: Vec<Vec<usize>>,
        tensors: &mut Vec<TensorInfo>,
        names: &mut Names,
        warnings: &mut Warnings,
    ) -> Result<Gaps> {
        let mut gaps = Gaps::new();
        let undecided = self.drop_copies(copies, tensors, names, &mut gaps)?;
        let (mut misplaced, mut not_stored) = (Vec::new(), Vec::new());
        for (name, shard) in &self.unmet {
            if names.find(name, |at| tensors[at].name()).is_some() {
                try_push(&mut misplaced, name.clone(), "names")?;
            } else if !gaps.contains_key(name) {
                insert(&mut gaps, name, Gap::NotStored { listed_in: *shard })?;
                try_push(&mut not_stored, name.clone(), "names")?;
            }
        }
        for (which, what) in [
            (not_stored, "the index lists tensors that no shard has"),
            (misplaced, "tensors are read from another shard than the index says"),
            (undecided, "tensors are left out, since several shards have them and the index chooses none"),
        ] {
            if !which.is_empty() {
                warnings.push(format!("{index:?}: {what}: {}", some_of(which.iter().map(|name| &**name))));
            }
        }
        Ok(gaps)
    }

    /// Of a name with several copies, keeps the one that the index chooses. Gives the names for which it chooses none.
    fn drop_copies(
        &self,
        all_copies: Vec<Vec<usize>>,
        tensors: &mut Vec<TensorInfo>,
        names: &mut Names,
        gaps: &mut Gaps,
    ) -> Result<Vec<Text>> {
        let mut undecided = Vec::new();
        if all_copies.is_empty() {
            return Ok(undecided);
        }
        let mut is_kept = try_collect(tensors.iter().map(|_| true), "tensors")?;
        for copies in all_copies {
            for &at in &copies {
                is_kept[at] = self.is_assigned[at];
            }
            if !copies.iter().any(|&at| self.is_assigned[at]) {
                let (first, second) = (&tensors[copies[0]], &tensors[copies[1]]);
                insert(gaps, &first.name, Gap::Undecided { copies_in: [first.shard, second.shard] })?;
                try_push(&mut undecided, first.name.clone(), "names")?;
            }
        }
        let mut is_kept = is_kept.into_iter();
        tensors.retain(|_| is_kept.next() == Some(true));
        *names = Names::new(tensors.len(), |at| tensors[at].name())?;
        Ok(undecided)
    }
}

fn insert(gaps: &mut Gaps, name: &Text, gap: Gap) -> Result<()> {
    gaps.try_reserve(1).map_err(|_| error!(OutOfMemory, "out of memory for {} names", gaps.len() + 1))?;
    gaps.insert(name.clone(), gap);
    Ok(())
}
