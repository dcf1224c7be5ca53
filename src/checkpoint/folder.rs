//! Which files a path stands for. docs/checkpoint-files.md states the rules.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::limits::MAX_SHARDS;
use super::sets::{self, Set};
use super::warnings::{Warnings, quoted, some_of};
use super::{index, shard, variants};
use crate::error::{Error, ErrorKind, Result, error, require};

const TRANSFORMERS_STEM: &str = "model";
const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";

/// Where a checkpoint's tensors are listed.
pub(super) enum Source {
    /// `advice` is for the end of the message, should a shard be missing.
    Index {
        path: PathBuf,
        advice: String,
    },
    Files(Vec<PathBuf>),
}

pub(super) fn locate(path: &Path, variant: Option<&str>, warnings: &mut Warnings) -> Result<Source> {
    require!(variant != Some(""), "the variant is empty; name one, such as \"fp16\", or ask for none");
    let status = path.metadata().map_err(|cause| Error::io(format_args!("cannot open {path:?}"), cause))?;
    if !status.is_dir() {
        require!(
            variant.is_none(),
            "a variant chooses among a folder's files, but {path:?} is a file; pass its folder"
        );
        return Ok(of_file(path.into()));
    }
    let names = list(path)?;
    Folder { path, names: &names, warnings }.choose(variant).map_err(|cause| cause.within(format_args!("{path:?}")))
}

fn of_file(path: PathBuf) -> Source {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        Source::Index { path, advice: String::new() }
    } else {
        Source::Files(vec![path])
    }
}

/// The folder's names, sorted. Hidden ones are left out: macOS puts a `._name` beside each file that it archives.
fn list(folder: &Path) -> Result<Vec<String>> {
    let failed = |cause| Error::io(format_args!("cannot list {folder:?}"), cause);
    let mut names = Vec::new();
    for entry in folder.read_dir().map_err(failed)? {
        let name = entry.map_err(failed)?.file_name().to_string_lossy().into_owned();
        names.extend((!name.starts_with('.')).then_some(name));
    }
    names.sort_unstable();
    Ok(names)
}

struct Folder<'a> {
    path: &'a Path,
    names: &'a [String],
    warnings: &'a mut Warnings,
}

impl<'a> Folder<'a> {
    fn choose(&mut self, variant: Option<&str>) -> Result<Source> {
        if variant.is_none()
            && let Some(path) = self.named_by_config()
        {
            return Ok(of_file(path));
        }
        let sets = sets::group(self.names.iter().map(String::as_str));
        if sets.is_empty() {
            self.refuse_pipeline(&sets)?;
            return Err(
                error!(NotFound, "the folder holds no .safetensors file{}", self.hint()).with_errno(libc::ENOENT)
            );
        }
        let (sets, other_variants) = match variant {
            // A pipeline's variants are in its components, so that is the better refusal.
            Some(variant) => {
                variants::select(sets, variant).or_else(|absent| self.refuse_pipeline(&[]).and(Err(absent)))?
            }
            None => (sets, Vec::new()),
        };
        if let Some((set, rivals)) = saved_by_library(&sets) {
            return self.read_instead_of(set, &rivals, &sets);
        }
        self.refuse_pipeline(&sets)?;

        let candidates = variants::leave_out(self.path, &sets)?;
        // The index of a variant that nobody asked for does not speak for the folder's other files.
        let has_only_indexes = candidates.iter().all(|set| set.files().next().is_none());
        let any_index_counts = variant.is_some() || candidates.len() == 1 || has_only_indexes;
        let counts = |index: &&str| any_index_counts || sets::is_plain_index(index);
        let (indexed, rest): (Vec<&Set<'a>>, Vec<_>) =
            candidates.iter().partition(|set| set.indexes.iter().any(counts));
        match indexed[..] {
            [] => {
                self.warn_of_parts_without_variant(&candidates, &other_variants);
                self.join(&candidates)
            }
            [set] => self.read_instead_of(set, &rest, &sets),
            _ => Err(error!(
                InvalidArgument,
                "the folder holds several indexes, {}; pass one of them",
                some_of(indexed.iter().map(|set| set.name()))
            )),
        }
    }

    fn warn(&mut self, line: String) {
        self.warnings.push(format!("{:?}: {line}", self.path));
    }

    fn has(&self, name: &str) -> bool {
        self.names.binary_search_by_key(&name, String::as_str).is_ok()
    }

    /// transformers reads the file that `transformers_weights` in config.json names, whatever else there is.
    fn named_by_config(&mut self) -> Option<PathBuf> {
        #[derive(Deserialize)]
        struct Config {
            transformers_weights: String,
        }
        let text = shard::read_index(&self.path.join("config.json")).ok()?;
        let name = serde_json::from_slice::<Config>(&text).ok()?.transformers_weights;
        let is_safetensors = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
        let path = index::inside_folder(&name).ok().map(|name| self.path.join(name));
        let path = path.filter(|path| is_safetensors && path.exists());
        if path.is_none() {
            let name = quoted(&name);
            self.warn(format!("config.json names the weights {name}, which is no safetensors file or index here"));
        }
        path
    }

    /// Reads `set`, and warns of the rivals that this passes over.
    fn read_instead_of(&mut self, set: &Set<'a>, rivals: &[&Set<'a>], all: &[Set<'a>]) -> Result<Source> {
        let source = self.read_set(set, all)?;
        // An index may name shards of any stem. Its faults are reported when it is read in earnest.
        let shards = match &source {
            Source::Index { path, .. } if !rivals.is_empty() => self.shards_of(path).unwrap_or_default(),
            _ => BTreeSet::new(),
        };
        let unread = rivals.iter().filter(|rival| !rival.files().any(|file| shards.contains(OsStr::new(file))));
        let unread = some_of(unread.map(|rival| rival.name()));
        if !unread.is_empty() {
            self.warn(format!("{:?} is read, and not {unread}; pass a file to choose otherwise", set.name()));
        }
        Ok(source)
    }

    /// A pipeline is several models, whose tensors' names clash. The files in its root are copies, adapters or parts.
    fn refuse_pipeline(&self, sets: &[Set<'a>]) -> Result<()> {
        if !self.has("model_index.json") && !self.has("modular_model_index.json") {
            return Ok(());
        }
        let components = self.subfolders_with_weights();
        let files = some_of(sets.iter().map(Set::name));
        let choices = match (components.is_empty(), sets.len()) {
            (true, 0 | 1) => return Ok(()),
            (true, _) => format!("one of the files {files}"),
            (false, 0) => format!("the folder of a component ({})", some_of(components)),
            (false, _) => format!("the folder of a component ({}), or a file ({files})", some_of(components)),
        };
        Err(error!(
            InvalidArgument,
            "model_index.json marks a diffusers pipeline, which is several models; pass {choices}"
        ))
    }

    fn subfolders_with_weights(&self) -> Vec<&'a str> {
        let has_weights = |name: &&str| {
            list(&self.path.join(name)).is_ok_and(|names| names.iter().any(|name| name.ends_with(".safetensors")))
        };
        self.names.iter().map(String::as_str).filter(has_weights).collect()
    }

    fn hint(&self) -> String {
        let any = |ends: &[&str]| self.names.iter().any(|name| ends.iter().any(|end| name.ends_with(end)));
        let subfolders = self.subfolders_with_weights();
        if any(&["snapshots"]) {
            "; pass one of the folders under \"snapshots\"".into()
        } else if !subfolders.is_empty() {
            format!("; pass a folder that does: {}", some_of(subfolders))
        } else if any(&[".gguf"]) {
            ", only GGUF; use the model's safetensors files".into()
        } else if any(&[".bin", ".pt", ".pth"]) {
            ", only PyTorch files; convert them to safetensors".into()
        } else {
            String::new()
        }
    }

    /// Reads a set that has an index or a single file. `save_pretrained` deletes an earlier save's shards, but neither
    /// its index nor its single file. So an index whose shards all exist is the later of the two.
    fn read_set(&mut self, set: &Set<'a>, all: &[Set<'a>]) -> Result<Source> {
        // A lone index has no rival, so it need not be parsed twice.
        let has_choice = set.single.is_some() || set.indexes.len() > 1;
        let mut stale = None;
        for &index in set.indexes.iter().filter(|_| has_choice) {
            match self.shards_of(&self.path.join(index)) {
                Ok(shards) => {
                    if let Some(single) = set.single.filter(|single| !shards.contains(OsStr::new(single))) {
                        self.warn(format!(
                            "the shards of {index:?} are read, and not {single:?}, which transformers would read; \
                             delete the older of the two, or pass one"
                        ));
                    }
                    return Ok(Source::Index { path: self.path.join(index), advice: String::new() });
                }
                Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {
                    stale = Some((index, cause));
                }
                Err(cause) => return Err(cause.within(format_args!("{index:?}"))),
            }
        }
        match (set.single, stale) {
            (None, _) => Ok(Source::Index { path: self.path.join(set.indexes[0]), advice: other_choices(set, all) }),
            (Some(single), Some((index, cause))) => {
                self.warn(format!("{single:?} is read, and not {index:?}, which seems stale: {cause}"));
                Ok(Source::Files(vec![self.path.join(single)]))
            }
            (Some(_), None) => self.join(&[set]),
        }
    }

    /// The shards that an index names, if it names any and they all exist.
    fn shards_of(&self, index: &Path) -> Result<BTreeSet<OsString>> {
        let text = index::decode(shard::read_index(index)?)?;
        let shards: BTreeSet<_> = index::parse(&text)?.into_keys().collect();
        if shards.is_empty() {
            return Err(error!(Corrupt, "it lists no tensor"));
        }
        match shards.iter().find(|shard| matches!(self.path.join(shard).try_exists(), Ok(false))) {
            Some(shard) => Err(error!(NotFound, "its shard {} is missing", quoted(&shard.to_string_lossy()))),
            None => Ok(shards),
        }
    }

    /// Reads sets that have no index as the parts of one model, as vLLM does, unless their names say otherwise.
    fn join(&mut self, sets: &[&Set<'a>]) -> Result<Source> {
        let (mut files, mut models, mut parts) = (Vec::new(), Vec::new(), Vec::new());
        for set in sets {
            if let Some(single) = set.single {
                if let Some(series) = set.series.first() {
                    let shard = series.first();
                    self.warn(format!("{single:?} is read, and not {shard:?} and its like, which have no index"));
                }
                if variants::is_whole(set) {
                    models.push(single);
                } else {
                    parts.push(single);
                }
                files.push(single);
                continue;
            }
            for series in &set.series {
                if let Some(shard) = series.missing() {
                    let missing = error!(NotFound, "the shard {shard:?} is missing; download it");
                    return Err(missing.with_errno(libc::ENOENT));
                }
                models.push(series.first());
                files.extend(series.names());
            }
        }
        require!(
            models.len() < 2,
            "the folder holds several complete sets of weights, {}, and no index; \
             pass the files of one, or delete the others",
            some_of(models)
        );
        let count = files.len();
        require!(count <= MAX_SHARDS, "the folder holds {count} shards, above the limit of {MAX_SHARDS}");
        if let ([model], [_, ..]) = (&models[..], &parts[..]) {
            let parts = some_of(parts);
            self.warn(format!(
                "the weights of {model:?} are read together with {parts}; pass files to choose otherwise"
            ));
        }
        files.sort_unstable();
        Ok(Source::Files(files.iter().map(|name| self.path.join(name)).collect()))
    }

    /// In a folder of parts, the files of one variant may be only some of the model.
    fn warn_of_parts_without_variant(&mut self, chosen: &[&Set<'a>], others: &[Set<'a>]) {
        let stems: HashSet<_> = chosen.iter().map(|set| &*set.label).collect();
        let is_covered = |set: &Set<'_>| {
            stems.contains(&*set.label) || set.stem_and_suffix().is_some_and(|(stem, _)| stems.contains(stem))
        };
        let left_out: Vec<_> = others.iter().filter(|set| !is_covered(set)).map(Set::name).collect();
        if !left_out.is_empty() {
            self.warn(format!("files that have no such variant are not read: {}", some_of(left_out)));
        }
    }
}

/// The set that transformers would read, or else the one that diffusers would, and the sets that might have been meant.
/// Adapters and copies in other formats often lie beside `model`, so its only rival is diffusers' set.
fn saved_by_library<'s, 'a>(sets: &'s [Set<'a>]) -> Option<(&'s Set<'a>, Vec<&'s Set<'a>>)> {
    let saved = |stem| sets.iter().find(|set| set.label == stem && (set.single.is_some() || !set.indexes.is_empty()));
    if let Some(model) = saved(TRANSFORMERS_STEM) {
        return Some((model, Vec::from_iter(saved(DIFFUSERS_STEM))));
    }
    let has_other_stem = |set: &&Set<'a>| set.label.split('.').next() != Some(DIFFUSERS_STEM);
    Some((saved(DIFFUSERS_STEM)?, sets.iter().filter(has_other_stem).collect()))
}

/// What else the folder offers, for when the index of `chosen` names a shard that is missing.
fn other_choices(chosen: &Set<'_>, all: &[Set<'_>]) -> String {
    let firsts = all.iter().flat_map(|set| {
        let complete = set.series.iter().filter(|series| series.missing().is_none());
        set.single.into_iter().chain(complete.map(|series| series.first()))
    });
    match some_of(firsts) {
        others if others.is_empty() => others,
        others => format!(
            ". If {:?} is stale, delete it, ask for a variant, or pass other files: the folder has {others}",
            chosen.name()
        ),
    }
}
