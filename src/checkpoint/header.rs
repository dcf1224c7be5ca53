//! The header of one safetensors file: parsed, and checked against the file's length.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};

use super::dtype::TensorDtype;
use super::json::{self, Members, Object, Str};
use super::limits::{MAX_HEADER_BYTES, MAX_RANK, MAX_TENSORS};
use super::text::Text;
use crate::error::{Result, error};

/// Bytes of the length that starts a file.
pub(super) const PREFIX: u64 = 8;

/// A tensor as a checkpoint stores it.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub(super) name: Text,
    pub(super) dtype: TensorDtype,
    pub(super) shape: Box<[u64]>,
    pub(super) bytes: u64,
    pub(super) shard: usize,
    /// From the start of the file.
    pub(super) offset: u64,
}

impl TensorInfo {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> TensorDtype {
        self.dtype
    }

    /// Its extents, outermost first. A scalar has none.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The size of its data.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

/// What a header says. The tensors are in the order of their bytes.
#[derive(Default)]
pub(super) struct Header {
    pub tensors: Vec<TensorInfo>,
    pub metadata: Vec<(Text, Text)>,
}

/// Names the files that people most often have in place of a checkpoint, from their first bytes.
pub(super) fn impostor(start: &[u8]) -> Option<&'static str> {
    const KNOWN: [(&[u8], &str); 8] = [
        (
            b"version https://git-lfs",
            "a Git LFS pointer, not the data; run `git lfs pull`, or download the file itself",
        ),
        (b"GGUF", "a GGUF file; use the model's safetensors files"),
        (b"PK\x03\x04", "a zip archive, such as a PyTorch .bin or .pt file; convert it to safetensors"),
        (b"\x80\x02\x8a\x0a", "a PyTorch pickle; convert it to safetensors"),
        (b"\x89HDF", "an HDF5 file; convert it to safetensors"),
        (b"\x1f\x8b\x08", "compressed with gzip; decompress it"),
        (b"<!doctype html", "an HTML page, probably saved by a failed download; download the file again"),
        (b"<html", "an HTML page, probably saved by a failed download; download the file again"),
    ];
    let start = start.trim_ascii_start();
    let matches = |magic: &[u8]| start.get(..magic.len()).is_some_and(|start| start.eq_ignore_ascii_case(magic));
    KNOWN.iter().find(|known| matches(known.0)).map(|known| known.1)
}

/// The length of the header of a file of `file_bytes` bytes that begins with `start`.
pub(super) fn length(start: &[u8], file_bytes: u64) -> Result<u64> {
    let stated = start.first_chunk().map(|&prefix| u64::from_le_bytes(prefix));
    let room = file_bytes.saturating_sub(PREFIX);
    // A true length may spell one of the magic numbers, so they only explain a length that cannot be true.
    Err(match (stated, impostor(start)) {
        (Some(length @ 1..=MAX_HEADER_BYTES), _) if length <= room => return Ok(length),
        (_, Some(impostor)) => error!(Corrupt, "the file is {impostor}"),
        (None, _) if file_bytes == 0 => error!(Corrupt, "the file is empty; download it again"),
        (None, _) => error!(Corrupt, "the file is truncated to {file_bytes} bytes; download it again"),
        (Some(0), _) => error!(Corrupt, "the header is empty, as in an unfinished download; download the file again"),
        (Some(length @ 1..=MAX_HEADER_BYTES), _) => error!(
            Corrupt,
            "the file is truncated: its header is {length} bytes, but only {room} follow; download it again"
        ),
        (Some(length), _) => error!(
            Corrupt,
            "the header length is {length} bytes, above the limit of {MAX_HEADER_BYTES}; is this a safetensors file?"
        ),
    })
}

/// Parses `header`, that of shard number `shard`, which is `file_bytes` long.
pub(super) fn parse(header: &[u8], shard: usize, file_bytes: u64) -> Result<Header> {
    let payload = PREFIX + header.len() as u64;
    let mut reader = Reader { header: Header::default(), shard, payload, seen_metadata: false };
    json::read(header, "header", &mut reader)?;
    let mut header = reader.header;
    header.tensors.sort_unstable_by(|a, b| (a.offset, a.bytes, a.name()).cmp(&(b.offset, b.bytes, b.name())));
    check_tiling(&header.tensors, payload, file_bytes)?;
    Ok(header)
}

/// The format demands that the tensors cover the rest of the file exactly.
fn check_tiling(tensors: &[TensorInfo], payload: u64, file_bytes: u64) -> Result<()> {
    let (mut end, mut previous) = (payload, "");
    for TensorInfo { name, offset, bytes, .. } in tensors {
        if *offset < end {
            let repeated = if **name == *previous { ", whose name it repeats" } else { "" };
            return Err(error!(Corrupt, "the data of tensor {name:?} overlaps that of {previous:?}{repeated}"));
        }
        if *offset > end {
            return Err(error!(Corrupt, "there is a gap of {} bytes before the data of tensor {name:?}", offset - end));
        }
        (end, previous) = (offset + bytes, name);
    }
    if let Some(cut) = tensors.iter().find(|tensor| tensor.offset + tensor.bytes > file_bytes) {
        return Err(error!(
            Corrupt,
            "the file is truncated in tensor {:?}: it has {file_bytes} of its {end} bytes; download it again", cut.name
        ));
    }
    match file_bytes - end {
        0 => Ok(()),
        extra => Err(error!(Corrupt, "the file has {extra} trailing bytes after its last tensor; download it again")),
    }
}

struct Reader {
    header: Header,
    shard: usize,
    payload: u64,
    seen_metadata: bool,
}

impl<'de> Members<'de> for Reader {
    const WHAT: &'static str = "an object of tensors";

    fn member<A: MapAccess<'de>>(&mut self, key: Cow<'de, str>, map: &mut A) -> Result<(), A::Error> {
        if key == "__metadata__" {
            if std::mem::replace(&mut self.seen_metadata, true) {
                return Err(A::Error::duplicate_field("__metadata__"));
            }
            return map.next_value_seed(Metadata(&mut self.header.metadata));
        }
        let named = |cause: &dyn fmt::Display| A::Error::custom(format_args!("tensor {key:?}: {cause}"));
        let record = map.next_value().map_err(|cause| named(&cause))?;
        let tensor = self.tensor(&key, record).map_err(|cause| named(&cause))?;
        json::push(&mut self.header.tensors, tensor, MAX_TENSORS, "tensors")
    }
}

impl Reader {
    fn tensor(&self, name: &str, record: Record<'_>) -> Result<TensorInfo> {
        let Record { dtype: Str(dtype), shape: Shape(shape), data_offsets: [begin, end] } = record;
        let dtype: TensorDtype = dtype.parse()?;
        let bytes = dtype.bytes_of(&shape).map_err(|why| error!(Corrupt, "the size of {dtype} {shape:?} {why}"))?;
        if end.checked_sub(begin) != Some(bytes) {
            return Err(error!(
                Corrupt,
                "the size of shape {shape:?} in dtype {dtype} is {bytes} bytes, but data_offsets is [{begin}, {end}]"
            ));
        }
        let last = self.payload.checked_add(end).ok_or_else(|| error!(Corrupt, "offset {end} overflows 64 bits"))?;
        Ok(TensorInfo { name: name.into(), dtype, shape: shape.into(), bytes, shard: self.shard, offset: last - bytes })
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object with dtype, shape and data_offsets")]
struct Record<'a> {
    #[serde(borrow)]
    dtype: Str<'a>,
    shape: Shape,
    data_offsets: [u64; 2],
}

/// A list of at most [`MAX_RANK`] extents.
struct Shape(Vec<u64>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Shape(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a shape")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut extents: A) -> Result<Self, A::Error> {
        while let Some(extent) = extents.next_element()? {
            json::push(&mut self.0, extent, MAX_RANK, "dimensions")?;
        }
        Ok(self)
    }
}

/// The value of `__metadata__`: strings by name, or null.
struct Metadata<'a>(&'a mut Vec<(Text, Text)>);

impl<'de> Members<'de> for Metadata<'_> {
    const WHAT: &'static str = "__metadata__ to be an object of strings";

    fn member<A: MapAccess<'de>>(&mut self, key: Cow<'de, str>, map: &mut A) -> Result<(), A::Error> {
        let Str(value) =
            map.next_value().map_err(|cause| A::Error::custom(format_args!("metadata {key:?}: {cause}")))?;
        json::push(self.0, ((*key).into(), (*value).into()), MAX_TENSORS, "metadata entries")
    }
}

impl<'de> DeserializeSeed<'de> for Metadata<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Metadata<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::WHAT)
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_some<D: Deserializer<'de>>(mut self, deserializer: D) -> Result<(), D::Error> {
        Object(&mut self).deserialize(deserializer)
    }
}
