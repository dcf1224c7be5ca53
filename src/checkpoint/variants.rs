//! Telling a variant, such as `unet.fp16.safetensors`, from a name with a dot, such as `layer.0.safetensors`.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use super::header::TensorInfo;
use super::sets::{Set, is_plain_index};
use super::shard::Shard;
use super::warnings::{quoted, some_of};
use crate::error::{Result, error};

/// The stems under which transformers, diffusers, PEFT and Mistral save the whole of a model.
const MODEL_STEMS: [&str; 4] = ["model", "diffusion_pytorch_model", "adapter_model", "consolidated"];

/// Suffixes that mean a variant under any stem.
const USUAL_VARIANTS: [&str; 9] = ["fp32", "fp16", "bf16", "fp8", "int8", "ema", "non_ema", "no_ema", "nonema"];

/// Whether the set's names say that it is a model by itself, and not a part of one.
pub(super) fn is_whole(set: &Set<'_>) -> bool {
    let stem = evident_variant(set).map_or(&*set.label, |(stem, _)| stem);
    !set.series.is_empty() || MODEL_STEMS.contains(&stem)
}

/// The set's stem and variant, if its names alone show it to be one.
pub(super) fn evident_variant<'s>(set: &'s Set<'_>) -> Option<(&'s str, &'s str)> {
    let has_variants_index = set.indexes.iter().any(|name| !is_plain_index(name));
    set.stem_and_suffix().filter(|(_, suffix)| has_variants_index || USUAL_VARIANTS.contains(suffix))
}

/// The sets of `variant`, labelled by their stems alone, and the other sets.
pub(super) fn select<'a>(sets: Vec<Set<'a>>, variant: &str) -> Result<(Vec<Set<'a>>, Vec<Set<'a>>)> {
    let ending = format!(".{variant}");
    let (mut chosen, others): (Vec<_>, Vec<_>) = sets.into_iter().partition(|set| set.label.ends_with(&ending));
    if chosen.is_empty() {
        let suffixes: BTreeSet<_> = others.iter().filter_map(Set::stem_and_suffix).map(|(_, suffix)| suffix).collect();
        let remedy = if suffixes.is_empty() { "none".into() } else { format!("none, or for {}", some_of(suffixes)) };
        let (variant, held) = (quoted(variant), some_of(others.iter().map(Set::name)));
        let absent = error!(NotFound, "the folder has no variant {variant}, only {held}; ask for {remedy}");
        return Err(absent.with_errno(libc::ENOENT));
    }
    for set in &mut chosen {
        set.label.truncate(set.label.len() - ending.len());
    }
    Ok((chosen, others))
}

/// Leaves out each set that is a variant of another. `sets` is sorted by label.
pub(super) fn leave_out<'s, 'a>(folder: &Path, sets: &'s [Set<'a>]) -> Result<Vec<&'s Set<'a>>> {
    // A download of "*.json" brings the indexes of variants that were not wanted.
    let has_files = |set: &Set<'_>| set.files().next().is_some();
    let any_has_files = sets.iter().any(has_files);
    let is_stray = |set: &Set<'_>| any_has_files && !has_files(set) && evident_variant(set).is_some();
    let mut sets: Vec<_> = sets.iter().filter(|set| !is_stray(set)).collect();

    let mut by_stem: BTreeMap<&str, Vec<&Set<'a>>> = BTreeMap::new();
    for set in &sets {
        if let Some((stem, _)) = set.stem_and_suffix() {
            by_stem.entry(stem).or_default().push(set);
        }
    }
    let mut variants = HashSet::new();
    for (stem, suffixed) in by_stem {
        if let Ok(plain) = sets.binary_search_by_key(&stem, |set| &set.label) {
            variants.extend(variants_of(folder, sets[plain], suffixed).into_iter().map(|set| &set.label));
        }
    }
    sets.retain(|set| !variants.contains(&set.label));
    refuse_rivals(&sets)?;
    Ok(sets)
}

/// Those of `suffixed` that are variants of `plain`. Where the names leave it open, a tensor in common shows it.
fn variants_of<'s, 'a>(folder: &Path, plain: &Set<'a>, suffixed: Vec<&'s Set<'a>>) -> Vec<&'s Set<'a>> {
    let is_evident = |set: &&Set<'_>| evident_variant(set).is_some();
    let (mut variants, doubtful): (Vec<_>, Vec<_>) = suffixed.into_iter().partition(is_evident);
    if !doubtful.is_empty() {
        let names: HashSet<_> = tensors_of(folder, plain).map(|tensor| tensor.name).collect();
        let overlaps = |set: &&Set<'_>| tensors_of(folder, set).any(|tensor| names.contains(tensor.name()));
        variants.extend(doubtful.into_iter().filter(overlaps));
    }
    variants
}

/// A broken file gives none. It then stays among the chosen, whose opening reports it.
fn tensors_of(folder: &Path, set: &Set<'_>) -> impl Iterator<Item = TensorInfo> {
    set.files().filter_map(|name| Shard::open(&folder.join(name), 0).ok()).flat_map(|(_, header)| header.tensors)
}

fn refuse_rivals(sets: &[&Set<'_>]) -> Result<()> {
    let mut by_stem: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (stem, variant) in sets.iter().filter_map(|set| evident_variant(set)) {
        by_stem.entry(stem).or_default().push(variant);
    }
    match by_stem.into_iter().find(|(_, variants)| variants.len() > 1) {
        Some((stem, variants)) => Err(error!(
            InvalidArgument,
            "the folder holds {stem:?} only as the variants {}; ask for one variant",
            some_of(variants)
        )),
        None => Ok(()),
    }
}
