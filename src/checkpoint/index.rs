//! `model.safetensors.index.json`: which shard holds each tensor.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path, PathBuf};

use serde::de::{Error as _, IgnoredAny, MapAccess};

use super::json::{self, Members, Object, Str};
use super::{MAX_SHARDS, MAX_TENSORS, header};
use crate::error::{Result, error, require};

#[derive(Default)]
pub(super) struct Index {
    /// By path inside the folder.
    pub shards: BTreeMap<PathBuf, Listed>,
    /// Each tensor's shard, by its id.
    pub tensors: HashMap<Box<str>, usize>,
}

/// A shard as the index lists it.
#[derive(Clone, Copy)]
pub(super) struct Listed {
    pub id: usize,
    pub tensors: usize,
}

pub(super) fn parse(bytes: &[u8]) -> Result<Index> {
    let bytes = decode(bytes)?;
    if bytes.trim_ascii().is_empty() {
        return Err(error!(Corrupt, "the index is empty; download it again"));
    }
    if let Some(impostor) = header::impostor(&bytes) {
        return Err(error!(Corrupt, "the index is {impostor}"));
    }
    let mut top = Top(None);
    json::read(&bytes, "index", &mut top)?;
    let absent =
        || error!(Corrupt, "the file has no \"weight_map\", so it is not a safetensors index; pass its folder");
    top.0.ok_or_else(absent)
}

/// Editors on Windows add a byte-order mark, and PowerShell writes UTF-16.
fn decode(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => return Ok(rest.into()),
    };
    let units = rest.as_chunks().0.iter().map(|&pair| unit(pair));
    let text: Result<String, _> = char::decode_utf16(units).collect();
    Ok(text.map_err(|cause| error!(Corrupt, "the index is not valid UTF-16: {cause}"))?.into_bytes().into())
}

/// The check is on the spelling alone: a Hugging Face snapshot is made of links that lead out of its folder.
fn inside_folder(shard: &str) -> Result<PathBuf> {
    let parts = || Path::new(shard).components().filter(|part| *part != Component::CurDir);
    if !parts().all(|part| matches!(part, Component::Normal(_))) {
        return Err(error!(
            Corrupt,
            "the index names the shard {shard:?}, which may lie outside its folder; use a relative path without \"..\""
        ));
    }
    match parts().next() {
        Some(_) => Ok(parts().collect()),
        None => Err(error!(Corrupt, "the index names the shard {shard:?}, which is not a file name")),
    }
}

struct Top(Option<Index>);

impl<'de> Members<'de> for Top {
    const WHAT: &'static str = "an object with a \"weight_map\"";

    fn member<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error> {
        match (key, &self.0) {
            ("weight_map", None) => map.next_value_seed(Object(self.0.insert(Index::default()))),
            ("weight_map", Some(_)) => Err(A::Error::duplicate_field("weight_map")),
            _ => map.next_value().map(|IgnoredAny| ()),
        }
    }
}

impl<'de> Members<'de> for Index {
    const WHAT: &'static str = "\"weight_map\" to be an object of file names";

    fn member<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error> {
        let named = |cause: &dyn std::fmt::Display| A::Error::custom(format_args!("tensor {key:?}: {cause}"));
        let Str(shard) = map.next_value().map_err(|cause| named(&cause))?;
        self.add(key, &shard).map_err(|cause| named(&cause))
    }
}

impl Index {
    fn add(&mut self, name: &str, shard: &str) -> Result<()> {
        let (id, count) = (self.shards.len(), self.tensors.len());
        require!(count < MAX_TENSORS, "the index passes the limit of {MAX_TENSORS} tensors");
        let listed = self.shards.entry(inside_folder(shard)?).or_insert(Listed { id, tensors: 0 });
        require!(listed.id < MAX_SHARDS, "the index passes the limit of {MAX_SHARDS} shards");
        listed.tensors += 1;
        self.tensors.try_reserve(1).map_err(|_| error!(OutOfMemory, "out of memory for {count} names"))?;
        require!(self.tensors.insert(name.into(), listed.id).is_none(), "the index repeats this name");
        Ok(())
    }
}
