//! Headers, and the cutting of blocks into chunks.

use xxhash_rust::xxh3::xxh3_64;

use super::*;
use crate::blockfile::record::{Place, Record, Version};
use crate::error::ErrorKind;

/// Opens a small file after changing its header and making the checksum fit.
fn open_with(at: usize, bytes: &[u8]) -> Result<Volume> {
    let disk = format_disk(small(2));
    {
        let page = &mut disk.state().cached;
        page[at..at + bytes.len()].copy_from_slice(bytes);
        let checksum = xxh3_64(&page[..4088]);
        page[4088..4096].copy_from_slice(&checksum.to_le_bytes());
    }
    mount(&disk, 1)
}

#[test]
fn newer_files_are_refused_with_both_values() {
    for (at, words) in [(8, "version 2, but this kvferry reads up to version 1"), (12, "2 groups"), (32, "dtype")] {
        let cause = open_with(at, &2u32.to_le_bytes()).err().unwrap();
        assert!(cause.kind() == ErrorKind::Unsupported && cause.message().contains(words), "{cause}");
    }
}

#[test]
fn a_header_that_claims_huge_sizes_is_refused() {
    for at in [24].into_iter().chain((48..144).step_by(8)) {
        for number in [1 << 20, 1 << 32, 1 << 62, u64::MAX] {
            let cause = open_with(at, &u64::to_le_bytes(number)).err().unwrap();
            assert_eq!(cause.kind(), ErrorKind::Corrupt, "{number} at {at}: {cause}");
        }
    }
    for at in (48..144).step_by(8) {
        assert_eq!(open_with(at, &[0; 8]).err().unwrap().kind(), ErrorKind::Corrupt, "0 at {at}");
    }
    assert_eq!(open_with(48, &[0xff; 96]).err().unwrap().kind(), ErrorKind::Corrupt);
}

#[test]
fn a_sealed_record_that_holds_a_tag_without_its_bit_is_damaged() {
    let place = Place { file_id: 1, block: 2, index: 3 };
    let decoded = |generation: u64, tag: u64| {
        let seal = xxh3_64([1, 2, 3, generation, tag, 0].map(u64::to_le_bytes).as_flattened());
        place.decode([generation, tag, 0, seal].map(u64::to_le_bytes).as_flattened().try_into().unwrap())
    };
    assert_eq!(decoded(7, 5), Record::Damaged);
    assert_eq!(decoded(7 | 1 << 63, 5), Record::Sealed { version: Version::new(7, Some(5)), checksum: 0 });
}

#[test]
fn a_file_cut_at_any_length_is_refused() {
    let bytes = format_disk(small(1)).state().cached.clone();
    for length in (0..bytes.len()).step_by(509).chain([7, 8, 4096, bytes.len() - 1]) {
        let cause = mount(&SimulatedDisk::new(bytes[..length].to_vec()), 1).err().unwrap();
        assert!(cause.message().contains(if length < 8 { "not a kvferry" } else { "truncated" }), "{length}: {cause}");
    }
}

#[test]
fn chunks_hold_each_row_once_and_keep_within_parts_and_the_limit() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let block = [rng.u64(1..9), rng.u64(1..3), rng.u64(1..9), rng.u64(1..7)];
        let (part_layers, part_heads) = (rng.u64(1..=block[0]), rng.u64(1..=block[3]));
        let (dim, limit) = (rng.u64(1..50), 1 << rng.u32(3..14));
        let dimensions = Dimensions { block, dim, part_layers, part_heads, ..small(1) }.with_chunks_of(limit);
        let mut rows = std::collections::HashSet::new();
        for chunk in Geometry::new(dimensions).unwrap().chunks {
            assert!(chunk.bytes as u64 <= limit.max(dim), "seed {seed}");
            let [layers, kvs, tokens, heads] = chunk.region.0;
            assert_eq!(layers.start / part_layers, (layers.end - 1) / part_layers, "seed {seed}");
            assert_eq!(heads.start / part_heads, (heads.end - 1) / part_heads, "seed {seed}");
            for (layer, kv) in layers.flat_map(|layer| kvs.clone().map(move |kv| (layer, kv))) {
                for (token, head) in tokens.clone().flat_map(|token| heads.clone().map(move |head| (token, head))) {
                    assert!(rows.insert([layer, kv, token, head]), "seed {seed}");
                }
            }
        }
        assert_eq!(rows.len() as u64, block.iter().product::<u64>(), "seed {seed}");
    }
}

#[test]
fn a_widened_region_is_the_rows_of_its_chunks_and_the_read_grain_cuts_none() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let block = [rng.u64(1..12), rng.u64(1..3), rng.u64(1..9), rng.u64(1..7)];
        let (part_layers, part_heads) = (rng.u64(1..=block[0]), rng.u64(1..=block[3]));
        let dimensions = Dimensions { block, dim: 8, part_layers, part_heads, ..small(1) };
        let geometry = Geometry::new(dimensions.with_chunks_of(1 << rng.u32(3..12))).unwrap();
        let region = Region(block.map(|extent| {
            let start = rng.u64(..extent);
            start..rng.u64(start + 1..=extent)
        }));
        let chunks = geometry.chunks_in(&region);
        let [first, last] = [chunks[0], chunks[chunks.len() - 1]].map(|chunk| &geometry.chunks[chunk].region.0);
        let expected = Region(std::array::from_fn(|axis| first[axis].start..last[axis].end));
        assert_eq!(geometry.dimensions.widen(&region), expected, "seed {seed}");
        let grain = geometry.dimensions.read_layers();
        let mut layers = geometry.chunks.iter().map(|chunk| &chunk.region.0[0]);
        assert!(layers.all(|layers| layers.start / grain == (layers.end - 1) / grain), "seed {seed}");
    }
}
