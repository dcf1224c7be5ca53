//! `docs/store-format.md`, for a store that was closed. It uses nothing of the library.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use super::decoder;

pub const HEADER_BYTES: u64 = 12_288;

pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn unseal(bytes: &[u8], count: usize) -> Option<Vec<u64>> {
    let (body, seal) = bytes[..8 * count + 8].split_at(8 * count);
    (xxh3_64(body) == number(seal)).then(|| body.chunks(8).map(number).collect())
}

/// The numbers of the newer copy.
pub fn state(index: &[u8]) -> Vec<u64> {
    assert_eq!(unseal(index, 2), Some(vec![number(b"KVFSTORE"), 1]));
    let copy = |parity: usize| unseal(&index[4096 * (1 + parity)..], 28).filter(|state| state[0] % 2 == parity as u64);
    (0..2).filter_map(copy).max().unwrap()
}

/// What the first six bytes of a record must be.
pub fn check(record: &[u8], slot: u64) -> u64 {
    xxh3_64_with_seed(&record[6..if record[6] == 255 { 128 } else { 117 }], slot) % (1 << 48)
}

fn records(index: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    let slots = (0..).zip(index[HEADER_BYTES as usize..].chunks(128));
    slots.filter(|&(slot, record)| record[6] > 0 && number(&record[..6]) == check(record, slot))
}

/// A cache's name, and its dtype's number, layers, kv, tokens, heads and dim.
pub type CacheShape<'a> = (&'a str, [u64; 6]);

pub fn digest(identity: &str, caches: &[CacheShape<'_>]) -> [u8; 16] {
    let mut fields = vec![identity.as_bytes().to_vec()];
    for (name, numbers) in caches {
        fields.extend([name.as_bytes().to_vec(), numbers.map(u64::to_le_bytes).concat()]);
    }
    let with_length = |field: &Vec<u8>| [&(field.len() as u64).to_le_bytes(), &field[..]].concat();
    xxh3_128(&Vec::from_iter(fields.iter().flat_map(with_length))).to_le_bytes()
}

/// The description of each space that has all its pieces, by its id.
pub fn spaces(index: &[u8]) -> BTreeMap<u64, Vec<u8>> {
    let pieces = records(index).filter(|(_, record)| record[6] == 255);
    let pieces = BTreeMap::from_iter(pieces.map(|(_, record)| ((number(&record[8..16]), record[7]), &record[16..126])));
    let whole = |id| (0..4).map(|piece| pieces.get(&(id, piece)).copied()).collect::<Option<Vec<_>>>();
    pieces.keys().filter_map(|&(id, _)| Some((id, whole(id)?.concat()))).collect()
}

#[derive(Clone, Debug)]
pub struct Extent {
    pub slot: u64,
    pub space_id: u64,
    pub key: Vec<u8>,
    /// The cache, the first layer, the end of the layers, the first head and the end of the heads.
    pub share: [u64; 5],
    pub is_packed: bool,
    pub sum: u64,
    pub primary_bytes: u64,
    pub tail_bytes: u64,
    pub start: u64,
    pub sectors: u64,
    pub offset: u64,
    /// The clock at its last use, and its reuses.
    pub age: (u64, u8),
}

pub fn extents(index: &[u8]) -> Vec<Extent> {
    let extent = |(slot, record): (u64, &[u8])| Extent {
        slot,
        space_id: number(&record[8..16]),
        key: record[53..][..record[6].into()].to_vec(),
        share: [32, 34, 36, 38, 40].map(|at| number(&record[at..at + 2])),
        is_packed: record[7] == 1,
        sum: number(&record[16..24]),
        primary_bytes: number(&record[24..28]),
        tail_bytes: number(&record[28..32]),
        start: number(&record[42..47]),
        sectors: number(&record[47..50]),
        offset: number(&record[50..53]),
        age: match xxh3_64(&record[117..126]) % (1 << 16) == number(&record[126..]) {
            true => (number(&record[117..125]), record[125]),
            false => (0, 0),
        },
    };
    records(index).filter(|(_, record)| record[6] <= 64).map(extent).collect()
}

/// Each part of a space, as its first extent and its bytes.
pub fn parts(index: &[u8], blocks: &[u8], digest: [u8; 16]) -> Vec<(Extent, Vec<u8>)> {
    let (spaces, extents) = (spaces(index), extents(index));
    let name = |extent: &Extent| (extent.space_id, extent.key.clone(), extent.share, extent.sum);
    let whole = |first: &Extent| {
        let (mut bytes, length) = (Vec::new(), (first.primary_bytes + first.tail_bytes) as usize);
        while bytes.len() < length {
            let is_next = |next: &&Extent| 512 * next.offset == bytes.len() as u64 && name(next) == name(first);
            let next = extents.iter().find(is_next).unwrap();
            bytes.extend(&blocks[512 * next.start as usize..][..512 * next.sectors as usize]);
        }
        assert!(bytes.drain(length..).all(|byte| byte == 0) && xxh3_64(&bytes) == first.sum);
        (first.clone(), bytes)
    };
    let is_of_space = |extent: &Extent| spaces.get(&extent.space_id).is_some_and(|space| space.starts_with(&digest));
    extents.iter().filter(|extent| extent.offset == 0 && is_of_space(extent)).map(whole).collect()
}

/// The sheets of a packed part, or `None` if a packet's overflow is not where it may be.
pub fn unpack(format: &decoder::Format, primary: &[u8], tail: &[u8]) -> Option<Vec<u8>> {
    let (packets, mut overflows) = (primary.len() / format.primary, Vec::new());
    for (packet, place) in primary.chunks(format.primary).enumerate() {
        let mut overflow = vec![0; format.overflow];
        let bytes = format.decode(&[place, &overflow].concat()).0.saturating_sub(format.primary);
        if bytes > 0 {
            let offset = Some(number(tail.get(4 * packet..4 * packet + 4)?) as usize).filter(|at| at % 16 == 0)?;
            overflow[..bytes].copy_from_slice(&tail.get(offset..offset + bytes.next_multiple_of(16))?[..bytes]);
        }
        overflows.extend(overflow);
    }
    Some(format.decode_pool(&[primary, &overflows].concat(), packets / format.packets).0)
}
