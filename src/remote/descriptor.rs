//! The bytes that describe an exported cache or event. Pure.
//!
//! `magic (8) | version (4) | body length (8) | body | XXH3-64 of all before it (8)`, little-endian. The frame never
//! changes, so that a reader can tell a newer descriptor from a damaged one. The body is JSON: descriptors are
//! made once, and whoever debugs a deployment can read one.

use std::{fmt, io};

use serde::de::{DeserializeOwned, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::error::{Error, Result, error, require, try_vec};
use crate::layout::Layout;
use crate::parsing;

/// Version 2 brought packed pools. Nothing else is written with it, so that older readers refuse only those.
const VERSION: u32 = 2;
const HEADER: usize = 20;
const TRAILER: usize = 8;
/// Far above the 60 bytes or so that each buffer of a cache takes.
const MAX_BYTES: usize = 1 << 30;

/// A range of addresses or offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Span {
    pub start: u64,
    pub len: u64,
}

impl Span {
    /// Saturates, so that a span that wraps lies inside no real one.
    pub fn end(self) -> u64 {
        self.start.saturating_add(self.len)
    }

    pub fn contains(self, inner: Span) -> bool {
        self.start <= inner.start && inner.end() <= self.end() && self.end() < u64::MAX
    }
}

/// Tells one open file from any other, so that a descriptor is never paired with another export's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// Where one of the cache's buffers lies: in which pool or allocation, and where in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Part {
    pub whole: usize,
    pub span: Span,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Allocation {
    /// From `cuMemAlloc`: its IPC handle.
    Ipc(#[serde(with = "hex")] [u8; 64]),
    /// From `cuMemMap`: the sizes of consecutive mappings, each of which takes the next file descriptor.
    Mapped(Vec<u64>),
}

/// Device memory on this machine. The first file descriptor is the lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct OnDevice {
    pub lease: FileId,
    #[serde(deserialize_with = "list")]
    pub allocations: Vec<Allocation>,
    #[serde(deserialize_with = "list")]
    pub buffers: Vec<Part>,
}

/// Memory that a NIXL agent serves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Served {
    #[serde(with = "hex")]
    pub address: Vec<u8>,
    #[serde(with = "hex")]
    pub keys: Vec<u8>,
    pub gpu: Option<u32>,
    /// The registrations, sorted and disjoint. One move cannot span two.
    #[serde(deserialize_with = "list")]
    pub regions: Vec<Span>,
    #[serde(deserialize_with = "list")]
    pub buffers: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Memory {
    /// Shared host pools, one file descriptor each.
    Pools {
        pools: Vec<FileId>,
        #[serde(deserialize_with = "list")]
        buffers: Vec<Part>,
    },
    Device(OnDevice),
    Served(Served),
}

impl Memory {
    /// How many file descriptors travel with the bytes.
    pub fn file_count(&self) -> usize {
        let files = |each: &Allocation| if let Allocation::Mapped(sizes) = each { sizes.len() } else { 0 };
        match self {
            Self::Pools { pools, .. } => pools.len(),
            Self::Device(memory) => 1 + memory.allocations.iter().map(files).sum::<usize>(),
            Self::Served(_) => 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CacheDescriptor {
    #[serde(with = "hex")]
    pub layout: Vec<u8>,
    pub writable: bool,
    pub memory: Memory,
    /// The version of the packed format, for a packed pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packed: Option<u32>,
    /// How many granules its packets share, if it has a budget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granules: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct EventDescriptor {
    #[serde(with = "hex")]
    pub handle: [u8; 64],
}

pub(super) trait Descriptor: Serialize + DeserializeOwned {
    const MAGIC: &[u8; 8];
    const OF: &str;

    fn version(&self) -> u32 {
        1
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut measure = Measure(0);
        let unfit = |cause| error!(Internal, "cannot encode a descriptor: {cause}");
        serde_json::to_writer(&mut measure, self).map_err(unfit)?;
        let count = HEADER + measure.0 + TRAILER;
        require!(count <= MAX_BYTES, "the descriptor would take {count} bytes, over {MAX_BYTES}; export fewer buffers");
        let mut bytes = try_vec(count, "bytes of descriptor")?;
        bytes.extend([Self::MAGIC, &self.version().to_le_bytes()[..], &(measure.0 as u64).to_le_bytes()].concat());
        serde_json::to_writer(&mut bytes, self).map_err(unfit)?;
        bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
        Ok(bytes)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let count = bytes.len();
        require!(count <= MAX_BYTES, "the descriptor has {count} bytes, but the limit is {MAX_BYTES}");
        let damaged =
            |how: String| error!(Corrupt, "the descriptor {how}; pass the exported bytes whole and unchanged");
        if !bytes.starts_with(&Self::MAGIC[..count.min(8)]) {
            return Err(damaged(format!("does not begin like that of {}", Self::OF)));
        }
        let parts = bytes.split_first_chunk::<HEADER>().and_then(|(head, rest)| Some((head, rest.split_last_chunk()?)));
        let Some((&[.., v0, v1, v2, v3, l0, l1, l2, l3, l4, l5, l6, l7], (body, sum))) = parts else {
            return Err(damaged(format!("is truncated: it has {count} bytes")));
        };
        let stated = u64::from_le_bytes([l0, l1, l2, l3, l4, l5, l6, l7]);
        if stated != body.len() as u64 {
            let whole = stated.saturating_add((HEADER + TRAILER) as u64);
            return Err(damaged(format!("is truncated or altered: it has {count} bytes, but says {whole}")));
        }
        if XxHash3_64::oneshot(&bytes[..count - TRAILER]) != u64::from_le_bytes(*sum) {
            return Err(damaged("fails its checksum".into()));
        }
        let version = u32::from_le_bytes([v0, v1, v2, v3]);
        if !(1..=VERSION).contains(&version) {
            return Err(error!(
                Unsupported,
                "the descriptor has version {version}, but this kvferry reads up to version {VERSION}; upgrade it"
            ));
        }
        let malformed = |cause: serde_json::Error| damaged(format!("is malformed ({:?})", cause.to_string()));
        parsing::run(|| serde_json::from_slice(body), malformed)
    }
}

impl Descriptor for CacheDescriptor {
    const MAGIC: &[u8; 8] = b"KVFCACHE";
    const OF: &str = "a cache";

    fn version(&self) -> u32 {
        if self.packed.is_some() { 2 } else { 1 }
    }
}

impl Descriptor for EventDescriptor {
    const MAGIC: &[u8; 8] = b"KVFEVENT";
    const OF: &str = "an event";
}

/// Counts what is written to it.
struct Measure(usize);

impl io::Write for Measure {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a list that may be too long for the memory that is left.
fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    struct Items<T>(Vec<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Vec<T>, A::Error> {
            while let Some(item) = items.next_element()? {
                parsing::push(&mut self.0, item, "entries of a descriptor")?;
            }
            Ok(self.0)
        }
    }

    input.deserialize_seq(Items(Vec::new()))
}

pub(super) fn leaves_memory(layout: &Layout, buffer: usize) -> Error {
    error!(Corrupt, "the descriptor's layout \"{layout}\" leaves its memory, in buffer {buffer}; export the cache anew")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    const BODY: &str = r#"{"layout":"01ff","writable":true,"memory":{"Pools":{"pools":[{"device":1,"inode":2}],"buffers":[{"whole":0,"span":{"start":3,"len":4}}]}}}"#;

    fn frame(magic: &[u8; 8], version: u32, body: &[u8]) -> Vec<u8> {
        let mut bytes = [magic, &version.to_le_bytes()[..], &(body.len() as u64).to_le_bytes(), body].concat();
        bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
        bytes
    }

    fn sample() -> Vec<u8> {
        frame(b"KVFCACHE", 1, BODY.as_bytes())
    }

    #[test]
    fn version_1_keeps_its_meaning() {
        let buffers = vec![Part { whole: 0, span: Span { start: 3, len: 4 } }];
        let memory = Memory::Pools { pools: vec![FileId { device: 1, inode: 2 }], buffers };
        let descriptor = CacheDescriptor { layout: vec![1, 255], writable: true, memory, packed: None, granules: None };
        assert_eq!(descriptor.to_bytes().unwrap(), sample());
        assert_eq!(CacheDescriptor::from_bytes(&sample()).unwrap(), descriptor);
    }

    #[test]
    fn every_truncation_extension_and_flipped_bit_is_refused() {
        let good = sample();
        let mut bad: Vec<_> = (0..good.len()).map(|len| good[..len].to_vec()).collect();
        bad.push([&good[..], &[0]].concat());
        for bit in 0..good.len() * 8 {
            bad.push(good.clone());
            bad.last_mut().unwrap()[bit / 8] ^= 1 << (bit % 8);
        }
        for bytes in bad {
            assert_eq!(CacheDescriptor::from_bytes(&bytes).unwrap_err().kind(), ErrorKind::Corrupt);
        }
    }

    #[test]
    fn a_newer_version_and_another_kind_are_named() {
        let newer = CacheDescriptor::from_bytes(&frame(b"KVFCACHE", 3, b"anything")).unwrap_err();
        assert_eq!(newer.kind(), ErrorKind::Unsupported);
        assert!(newer.message().contains("version 3"));
        assert!(EventDescriptor::from_bytes(&sample()).unwrap_err().message().contains("an event"));
    }

    #[test]
    fn a_span_that_wraps_is_inside_nothing() {
        let wraps = Span { start: 8, len: u64::MAX };
        assert!(!Span { start: 0, len: 64 }.contains(wraps) && !wraps.contains(wraps));
    }
}
