//! `model.safetensors.index.json`: which shard holds each tensor.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use serde::de::{Error as _, IgnoredAny, MapAccess};

use super::header;
use super::json::{self, Members, Object, Str};
use super::limits::{MAX_SHARDS, MAX_TENSORS};
use super::names::Names;
use crate::error::{Result, error, require, try_vec};

/// The names of the tensors that an index assigns to one shard.
pub(super) type Listed<'a> = Vec<Cow<'a, str>>;

#[derive(Default)]
struct Index<'a> {
    shards: BTreeMap<OsString, Listed<'a>>,
    tensors: usize,
}

/// Each shard's tensors, by its path inside the folder. `text` comes from [`decode`].
pub(super) fn parse(text: &[u8]) -> Result<BTreeMap<OsString, Listed<'_>>> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    if text.trim_ascii().is_empty() {
        return Err(error!(Corrupt, "the index is empty; download it again"));
    }
    if let Some(impostor) = header::impostor(text) {
        return Err(error!(Corrupt, "the index is {impostor}"));
    }
    let mut top = Top(None);
    json::read(text, "index", &mut top)?;
    let absent =
        || error!(Corrupt, "the file has no \"weight_map\", so it is not a safetensors index; pass its folder");
    let index = top.0.ok_or_else(absent)?;
    let mut all = try_vec(index.tensors, "names")?;
    all.extend(index.shards.values().flatten());
    match Names::new(all.len(), |at| all[at])?.repeated(|at| all[at]) {
        Some([at, _]) => Err(error!(Corrupt, "the index repeats the tensor name {:?}", all[at])),
        None => Ok(index.shards),
    }
}

/// An index file as UTF-8. Editors on Windows add a byte-order mark, and PowerShell writes UTF-16.
pub(super) fn decode(bytes: Vec<u8>) -> Result<Vec<u8>> {
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        _ => return Ok(bytes),
    };
    let mut text = try_vec(rest.len() / 2 * 3, "bytes of index")?;
    for character in char::decode_utf16(rest.as_chunks().0.iter().map(|&pair| unit(pair))) {
        let character = character.map_err(|cause| error!(Corrupt, "the index is not valid UTF-16: {cause}"))?;
        text.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
    }
    Ok(text)
}

/// The check is on the spelling alone: a Hugging Face snapshot is made of links that lead out of its folder.
pub(super) fn inside_folder(shard: &str) -> Result<OsString> {
    let parts = || Path::new(shard).components().filter(|part| *part != Component::CurDir);
    if !parts().all(|part| matches!(part, Component::Normal(_))) {
        return Err(error!(
            Corrupt,
            "the index names the shard {shard:?}, which may lie outside its folder; use a relative path without \"..\""
        ));
    }
    match parts().next() {
        Some(_) => Ok(parts().collect::<PathBuf>().into()),
        None => Err(error!(Corrupt, "the index names the shard {shard:?}, which is not a file name")),
    }
}

struct Top<'a>(Option<Index<'a>>);

impl<'de> Members<'de> for Top<'de> {
    const WHAT: &'static str = "an object with a \"weight_map\"";

    fn member<A: MapAccess<'de>>(&mut self, key: Cow<'de, str>, map: &mut A) -> Result<(), A::Error> {
        match (&*key, &self.0) {
            ("weight_map", None) => map.next_value_seed(Object(self.0.insert(Index::default()))),
            ("weight_map", Some(_)) => Err(A::Error::duplicate_field("weight_map")),
            _ => map.next_value().map(|IgnoredAny| ()),
        }
    }
}

impl<'de> Members<'de> for Index<'de> {
    const WHAT: &'static str = "\"weight_map\" to be an object of file names";

    fn member<A: MapAccess<'de>>(&mut self, key: Cow<'de, str>, map: &mut A) -> Result<(), A::Error> {
        let named = |cause: &dyn std::fmt::Display| A::Error::custom(format_args!("tensor {key:?}: {cause}"));
        let Str(shard) = map.next_value().map_err(|cause| named(&cause))?;
        let listed = self.shard(&shard).map_err(|cause| named(&cause))?;
        json::push(listed, key, MAX_TENSORS, "tensors")
    }
}

impl<'a> Index<'a> {
    /// The list that one more tensor of this shard goes into.
    fn shard(&mut self, shard: &str) -> Result<&mut Listed<'a>> {
        let path = inside_folder(shard)?;
        self.tensors += 1;
        require!(self.tensors <= MAX_TENSORS, "the index passes the limit of {MAX_TENSORS} tensors");
        let has_room = self.shards.len() < MAX_SHARDS || self.shards.contains_key(&path);
        require!(has_room, "the index passes the limit of {MAX_SHARDS} shards");
        Ok(self.shards.entry(path).or_default())
    }
}
