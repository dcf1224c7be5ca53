//! What file names say: which belong together, and whether a numbered shard is missing.

use std::collections::BTreeMap;

use super::limits::MAX_SHARDS;

/// The files that share a label. A label is a name without its extension and its shard number, such as `model`,
/// `model.fp16` or `llama-3.1`. Only the rest of the folder shows whether what follows its last dot is a variant.
#[derive(Default)]
pub(super) struct Set<'a> {
    pub label: String,
    /// In the order in which diffusers tries their spellings.
    pub indexes: Vec<&'a str>,
    pub single: Option<&'a str>,
    pub series: Vec<Series<'a>>,
}

/// Shards whose names differ only in their number, sorted by name.
pub(super) struct Series<'a>(Vec<Numbered<'a>>);

/// A name such as `model-00001-of-00002.fp16.safetensors`.
struct Numbered<'a> {
    name: &'a str,
    /// `model-`
    before: &'a str,
    number: usize,
    /// `-of-00002.fp16.safetensors`
    after: &'a str,
    total: usize,
    /// `.fp16`
    variant: &'a str,
}

/// The sets that the names make, sorted by label. Names of other kinds of file are ignored.
pub(super) fn group<'a>(sorted_names: impl IntoIterator<Item = &'a str>) -> Vec<Set<'a>> {
    let mut sets: BTreeMap<String, Set<'a>> = BTreeMap::new();
    let mut series: BTreeMap<_, Vec<Numbered<'a>>> = BTreeMap::new();
    for name in sorted_names {
        if let Some(label) = label_of_index(name) {
            sets.entry(label).or_default().indexes.push(name);
        } else if let Some(shard) = Numbered::parse(name) {
            series.entry((shard.before, shard.after)).or_default().push(shard);
        } else if let Some(label) = name.strip_suffix(".safetensors") {
            sets.entry(label.into()).or_default().single = Some(name);
        }
    }
    for shards in series.into_values() {
        sets.entry(shards[0].label()).or_default().series.push(Series(shards));
    }
    for set in sets.values_mut() {
        set.indexes.sort_by_key(|name| name.ends_with(".index.json"));
    }
    sets.into_iter().map(|(label, set)| Set { label, ..set }).collect()
}

/// Whether an index's name has no place for a variant.
pub(super) fn is_plain_index(name: &str) -> bool {
    name.ends_with(".safetensors.index.json")
}

/// A variant's index is `model.safetensors.index.fp16.json`. Older diffusers wrote `model.safetensors.fp16.index.json`.
fn label_of_index(name: &str) -> Option<String> {
    let (stem, rest) = name.strip_suffix(".json")?.rsplit_once(".safetensors.")?;
    if rest == "index" {
        return Some(stem.into());
    }
    let variant = rest.strip_prefix("index.").or(rest.strip_suffix(".index"))?;
    Some(format!("{stem}.{variant}"))
}

impl<'a> Numbered<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (start, end) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let before = start.trim_end_matches(|c: char| c.is_ascii_digit());
        let (total, variant) = end.split_at(end.find('.').unwrap_or(end.len()));
        let total = total.parse().ok().filter(|total| (1..=MAX_SHARDS).contains(total))?;
        let number = start[before.len()..].parse().ok()?;
        Some(Self { name, before, number, after: &name[start.len()..], total, variant })
    }

    /// Some models repeat the extension, as in `model.safetensors-00001-of-00002.safetensors`.
    fn label(&self) -> String {
        let stem = self.before.trim_end_matches(['-', '_', '.']);
        format!("{}{}", stem.strip_suffix(".safetensors").unwrap_or(stem), self.variant)
    }
}

impl<'a> Series<'a> {
    pub fn first(&self) -> &'a str {
        self.0[0].name
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.0.iter().map(|shard| shard.name)
    }

    /// The name of the first shard that is not there. Most tools count from 1, and some from 0.
    pub fn missing(&self) -> Option<String> {
        let mut numbers: Vec<_> = self.0.iter().map(|shard| shard.number).collect();
        numbers.sort_unstable();
        // The lowest number shows the padding.
        let &Numbered { name, before, after, total, .. } = self.0.iter().min_by_key(|shard| shard.number)?;
        let width = name.len() - before.len() - after.len();
        let first = numbers[0].min(1);
        let missing = (first..first + total).find(|number| numbers.binary_search(number).is_err())?;
        Some(format!("{before}{missing:0width$}{after}"))
    }
}

impl<'a> Set<'a> {
    /// The label's two sides of its last dot, such as `model` and `fp16`.
    pub fn stem_and_suffix(&self) -> Option<(&str, &str)> {
        self.label.rsplit_once('.')
    }

    /// The safetensors files that bear the label.
    pub fn files(&self) -> impl Iterator<Item = &'a str> {
        self.single.into_iter().chain(self.series.iter().flat_map(Series::names))
    }

    /// A file that stands for the set in a message.
    pub fn name(&self) -> &'a str {
        self.indexes.iter().copied().chain(self.files()).next().expect("a set is made for a file")
    }
}
