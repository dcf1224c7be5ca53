//! Which files a path stands for.

use std::path::{Path, PathBuf};

use super::limits::MAX_SHARDS;
use crate::error::{Error, Result, error};

/// Where a checkpoint's tensors are listed.
pub(super) enum Source {
    Index(PathBuf),
    /// Files that give all their tensors.
    Files(Vec<PathBuf>),
}

pub(super) fn locate(path: &Path) -> Result<Source> {
    let status = path.metadata().map_err(|cause| Error::io(format_args!("cannot open {path:?}"), cause))?;
    if status.is_dir() {
        choose(path, &list(path)?).map_err(|cause| cause.within(format_args!("{path:?}")))
    } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        Ok(Source::Index(path.into()))
    } else {
        Ok(Source::Files(vec![path.into()]))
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

fn choose(folder: &Path, names: &[String]) -> Result<Source> {
    let ending = |end: &str| names.iter().map(String::as_str).filter(|name| name.ends_with(end)).collect::<Vec<_>>();
    let (indexes, files) = (ending(".safetensors.index.json"), ending(".safetensors"));
    if indexes.contains(&"model.safetensors.index.json") {
        return Ok(Source::Index(folder.join("model.safetensors.index.json")));
    }
    if files.contains(&"model.safetensors") {
        return Ok(Source::Files(vec![folder.join("model.safetensors")]));
    }
    match (&indexes[..], files.len()) {
        ([index], _) => Ok(Source::Index(folder.join(index))),
        ([_, ..], _) => Err(error!(InvalidArgument, "the folder holds several indexes, {indexes:?}; pass one of them")),
        ([], 0) => {
            Err(error!(NotFound, "the folder holds no .safetensors file{}", hint(names)).with_errno(libc::ENOENT))
        }
        ([], 1..=MAX_SHARDS) => {
            check_numbering(&files)?;
            Ok(Source::Files(files.iter().map(|name| folder.join(name)).collect()))
        }
        ([], count) => Err(error!(InvalidArgument, "the folder holds {count} shards, above the limit of {MAX_SHARDS}")),
    }
}

fn hint(names: &[String]) -> &'static str {
    let any = |ends: &[&str]| names.iter().any(|name| ends.iter().any(|end| name.ends_with(end)));
    if any(&["snapshots"]) {
        "; pass one of the folders under \"snapshots\""
    } else if any(&[".gguf"]) {
        ", only GGUF; use the model's safetensors files"
    } else if any(&[".bin", ".pt", ".pth"]) {
        ", only PyTorch files; convert them to safetensors"
    } else {
        ""
    }
}

/// With no index, only the names (`model-00001-of-00003`) can show that a shard is missing.
fn check_numbering(sorted_files: &[&str]) -> Result<()> {
    let mut checked = None;
    for name in sorted_files {
        let Some((start, total)) = name.trim_end_matches(".safetensors").rsplit_once("-of-") else { continue };
        let stem = start.trim_end_matches(|c: char| c.is_ascii_digit());
        let (Ok(count @ 1..=MAX_SHARDS), true) = (total.parse(), stem != start) else { continue };
        if checked.replace((stem, total)) == Some((stem, total)) {
            continue;
        }
        // The first name in sorted order has the lowest number, which shows the padding.
        let width = start.len() - stem.len();
        let shard = |number: usize| format!("{stem}{number:0width$}-of-{total}.safetensors");
        let present = |number: &usize| sorted_files.binary_search(&&*shard(*number)).is_ok();
        let first = usize::from(!present(&0));
        if let Some(missing) = (first..first + count).find(|number| !present(number)) {
            return Err(
                error!(NotFound, "the shard {:?} is missing; download it", shard(missing)).with_errno(libc::ENOENT)
            );
        }
    }
    Ok(())
}
