//! Fills, verifies and checksums, in every tier.

use std::collections::HashMap;
use std::ops::Range;

use kvferry::{Dtype, ErrorKind, Order, Pattern, Side};

use crate::oracle::{self, Shape};
use crate::rig::{POISON, Rig, assert_fails, assert_refused, assert_same, options, random_bytes};

const LAYOUTS: [&str; 6] = [
    "block layer kv token head dim",
    "block layer kv / head token dim",
    "block head layer kv token dim",
    "layer / kv block token head dim",
    "layer block token head kv dim",
    "layer / kv block head dim token",
];
const PATTERNS: [Pattern; 3] = [Pattern::Constant(0x5a), Pattern::Sequence, Pattern::Random(99)];

/// Aligned rows, rows of an odd length with padding, and rows longer than a kernel's.
fn shapes() -> impl Iterator<Item = Shape> {
    let kinds = [
        (Dtype::BF16, [4, 3, 2, 4, 3, 16], 0),
        (Dtype::U8, [4, 3, 2, 3, 3, 13], 5),
        (Dtype::F32, [4, 3, 1, 2, 3, 301], 0),
    ];
    LAYOUTS
        .into_iter()
        .flat_map(move |axes| kinds.map(|(dtype, extents, padding)| Shape { axes, dtype, extents, padding }))
}

/// Poisoned memory after a fill of these blocks and layers.
fn filled(shape: &Shape, pattern: Pattern, blocks: &[i32], layers: Range<u64>) -> Vec<u8> {
    let size = shape.dtype.size();
    let mut by_address: Vec<_> = (0u64..).zip(shape.elements()).collect();
    by_address.sort_by_key(|(_, (_, offset))| *offset);
    let (mut bytes, mut passed) = (vec![POISON; shape.bytes()], HashMap::new());
    for (logical, ([block, layer, kv, ..], offset)) in by_address {
        let passed = passed.entry((block, layer, kv)).or_insert(0);
        for byte in (0..size).filter(|_| blocks.contains(&(block as i32)) && layers.contains(&layer)) {
            bytes[offset + byte as usize] = match pattern {
                Pattern::Constant(byte) => byte,
                Pattern::Random(seed) => oracle::random_byte(seed, logical * size + byte),
                _ => ((block + layer + *passed + byte) % 256) as u8,
            };
        }
        *passed += size;
    }
    bytes
}

#[test]
fn fills_write_their_pattern_and_nothing_else() {
    let (rig, tiers) = Rig::widest();
    for (shape, pattern) in shapes().flat_map(|shape| PATTERNS.map(|pattern| (shape, pattern))) {
        for layers in [0..3, 1..2] {
            let expected = filled(&shape, pattern, &[3, 1], layers.clone());
            for &tier in tiers {
                let buffer = rig.poisoned(tier, shape.bytes());
                let cache = shape.bind(&buffer);
                let side = Side::blocks(&cache, &[3, 1]).layers(layers.clone());
                rig.context.fill(&side, pattern, Order::Unordered, &options()).unwrap().wait(None).unwrap();
                assert_same(&rig.read(&buffer), &expected, (shape, pattern, tier, &layers));
                rig.context.verify(&side, pattern, Order::Unordered).unwrap();
            }
        }
    }
}

#[test]
fn verify_names_the_first_wrong_coordinate() {
    let (rig, tiers) = Rig::widest();
    for (seed, (shape, pattern)) in (0..).zip(shapes().flat_map(|shape| PATTERNS.map(|pattern| (shape, pattern)))) {
        let mut bytes = filled(&shape, pattern, &[0, 2], 1..3);
        let mut inside: Vec<_> = shape.elements().filter(|(at, _)| at[0] == 2 && at[1] >= 1).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut inside);
        inside[..2].iter().for_each(|(_, offset)| bytes[offset + shape.dtype.size() as usize - 1] ^= 0x80);
        let [block, layer, kv, token, head, dim] = inside[0].0.min(inside[1].0);
        let place = format!("block {block}, layer {layer}, kv {kv}, token {token}, head {head}, dim {dim}:");
        for &tier in tiers {
            println!("seed {seed}: {shape:?}, {pattern:?}, {tier}");
            let cache = shape.bind(&rig.holding(tier, &bytes));
            let side = Side::blocks(&cache, &[0, 2]).layers(1..3);
            assert_fails(rig.context.verify(&side, pattern, Order::Unordered), ErrorKind::Corrupt, &place);
        }
    }
}

#[test]
fn checksums_follow_the_manual_in_every_layout_and_tier() {
    let (rig, tiers) = Rig::widest();
    for (seed, shape) in (0..).zip(shapes()) {
        let (bytes, blocks) = (random_bytes(seed, shape.bytes()), [2, 0, 3, 2]);
        for (layers, heads) in [(0..3, 0..3), (1..3, 1..2)] {
            let expected = blocks.map(|block| {
                let chosen = shape
                    .elements()
                    .filter(|(at, _)| at[0] == block as u64 && layers.contains(&at[1]) && heads.contains(&at[4]));
                oracle::checksum(
                    &chosen.flat_map(|(_, at)| bytes[at..][..shape.dtype.size() as usize].to_vec()).collect::<Vec<_>>(),
                )
            });
            for &tier in tiers {
                let cache = shape.bind(&rig.holding(tier, &bytes));
                let side = Side::blocks(&cache, &blocks).layers(layers.clone()).heads(heads.clone());
                assert_eq!(
                    rig.context.checksum(&side, Order::Unordered).unwrap(),
                    expected,
                    "seed {seed}: {shape:?}, {tier}"
                );
            }
        }
    }
}

/// All-ones words make the largest products, so every carry between limbs, warps and threads is taken.
#[test]
fn a_block_that_many_threads_share_has_the_same_checksum() {
    let (rig, tiers) = Rig::widest();
    let shape = Shape::new(LAYOUTS[0], Dtype::F16, [2, 20, 2, 16, 8, 128]);
    let mut bytes = random_bytes(5, shape.bytes());
    bytes[..shape.bytes() / 2].fill(0xff);
    let expected: Vec<_> = bytes.chunks(shape.bytes() / 2).map(oracle::checksum).collect();
    for &tier in tiers {
        let cache = shape.bind(&rig.holding(tier, &bytes));
        assert_eq!(rig.context.checksum(&Side::blocks(&cache, &[0, 1]), Order::Unordered).unwrap(), expected, "{tier}");
    }
}

#[test]
fn a_cache_gives_the_published_vector() {
    let (rig, tiers) = Rig::widest();
    for &tier in tiers {
        let cache = Shape::new(LAYOUTS[0], Dtype::U8, [1, 1, 1, 1, 1, 7]).bind(&rig.holding(tier, b"kvferry"));
        assert_eq!(rig.context.checksum(&Side::blocks(&cache, &[0]), Order::Unordered).unwrap(), [0x4292399e3de8e470]);
    }
}

#[test]
fn a_checksum_on_a_stream_sees_the_fill_before_it() {
    let Some(rig) = Rig::gpu() else { return };
    let shape = Shape::new(LAYOUTS[0], Dtype::U8, [1, 4, 2, 16, 2, 64]);
    let cache = shape.bind(&rig.poisoned(kvferry::Tier::Device, shape.bytes()));
    for (seed, (stream, _)) in (0..).zip(rig.streams()) {
        let side = Side::blocks(&cache, &[0]);
        let _queued = rig.context.fill(&side, Pattern::Random(seed), Order::On(stream), &options()).unwrap();
        let expected = oracle::checksum(&filled(&shape, Pattern::Random(seed), &[0], 0..4));
        assert_eq!(rig.context.checksum(&side, Order::On(stream)).unwrap(), [expected]);
    }
}

#[test]
fn bad_ranges_and_ids_are_refused_before_any_write() {
    let (rig, tiers) = Rig::widest();
    let shape = shapes().next().unwrap();
    for &tier in tiers {
        let buffer = rig.poisoned(tier, shape.bytes());
        let cache = shape.bind(&buffer);
        for (side, words) in [
            (Side::blocks(&cache, &[0]).layers(2..4), "layers is 2..4"),
            (Side::blocks(&cache, &[0]).heads(0..u64::MAX), "heads is 0.."),
            (Side::blocks(&cache, &[0, 4]), "blocks[1] is 4"),
        ] {
            assert_refused(rig.context.fill(&side, Pattern::Sequence, Order::Unordered, &options()), words);
            assert_refused(rig.context.verify(&side, Pattern::Sequence, Order::Unordered), words);
            assert_refused(rig.context.checksum(&side, Order::Unordered), words);
        }
        assert_same(&rig.read(&buffer), &vec![POISON; shape.bytes()], tier);
    }
}
