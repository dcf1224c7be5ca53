//! The bytes themselves: the manual's test vectors, and bytes that no packer wrote.

use fastrand::Rng;
use kvferry::{Dtype, Side, Tier};
use xxhash_rust::xxh3::xxh3_64;

use crate::common::cases::{for_seeds, one_in, one_of};
use crate::common::oracle::{BLOCK, Shape};
use crate::common::pool::{Pool, assert_same, run, write};
use crate::common::rig::{Rig, scaled, tiers};
use crate::forged::{contents, forge};
use crate::pool::{Packed, SHEETS, raw};
use crate::properties::{exchange, random_pool};

const MANUAL: &str = include_str!("../../docs/packed-format.md");

/// The manual's formula for the values of a test vector.
fn vector(dtype: Dtype, count: u64, around: u64, spread: u64) -> Vec<u8> {
    let (bits, exponent_bits) = crate::values::widths(dtype);
    let mantissa_bits = bits - 1 - exponent_bits;
    let value = |index: u64| {
        let exponent = if index % 61 == 60 { 1 } else { around + index * index % 101 % spread };
        let mantissa = (index * 2_654_435_761) % (1 << mantissa_bits);
        ((index % 3 / 2) << (bits - 1)) | (exponent << mantissa_bits) | mantissa
    };
    (0..count).flat_map(|index| value(index).to_le_bytes().into_iter().take(bits / 8)).collect()
}

/// The one packet that these values make, from each tier.
fn packets_of(rig: &Rig, dtype: Dtype, values: &[u8]) -> Vec<Vec<u8>> {
    let extents = [1, 1, 1, 1, 1, values.len() as u64 / dtype.size()];
    let pack = |&tier: &Tier| {
        let src = raw(rig, tier, SHEETS, dtype, extents, &mut Rng::with_seed(0));
        let mut pool = Packed::new(rig, tiers()[tiers().len() / 2], dtype, extents, None);
        write(&src.memory, src.starts[0], values);
        run(rig, src.blocks(&[0]), Side::blocks(&pool.cache, &[0])).unwrap();
        pool.values().copy_from_slice(values);
        pool.check(tier);
        let (format, (memory, _)) = (pool.format.unwrap(), contents(&pool.cache));
        memory[..format.decode(&memory).0].to_vec()
    };
    tiers().iter().map(pack).collect()
}

#[test]
fn every_packer_gives_the_manuals_test_vectors() {
    let rig = Rig::shared();
    let table = MANUAL.split_once("| Dtype | `n` |").unwrap().1.lines().skip(2).take_while(|line| !line.is_empty());
    let rows: Vec<Vec<_>> =
        table.map(|row| row.split(['|', '`', ' ']).filter(|cell| !cell.is_empty()).collect()).collect();
    assert_eq!(rows.len(), 7);
    for row in rows {
        let (dtype, [count, around, spread]) = (row[0].parse().unwrap(), [1, 2, 3].map(|at| row[at].parse().unwrap()));
        for packet in packets_of(&rig, dtype, &vector(dtype, count, around, spread)) {
            let found = [hex::encode(&packet[..4]), packet.len().to_string(), format!("{:016x}", xxh3_64(&packet))];
            assert_eq!(found, row[4..], "{row:?}");
        }
    }
}

#[test]
fn the_manuals_whole_packet_is_that_of_its_first_vector() {
    let (rig, listing) = (Rig::shared(), MANUAL.split_once("```text\n").unwrap().1.split_once("```").unwrap().0);
    let digits: String = listing.lines().flat_map(|line| line[12..].split_whitespace()).collect();
    assert_eq!(hex::encode(&packets_of(&rig, Dtype::BF16, &vector(Dtype::BF16, 352, 120, 4))[0]), digits);
}

fn damage(rng: &mut Rng, memory: &mut [u8], primary: usize) {
    match rng.u32(..4) {
        0 => rng.fill(memory),
        1 => memory.fill(one_of(rng, &[0x01, 0x02, 0xff])),
        _ => (0..rng.usize(1..200)).for_each(|_| memory[rng.usize(..memory.len())] ^= 1 << rng.u32(..8)),
    }
    // Small numbers name granules, so chains cross, end early and go round.
    for word in memory.as_chunks_mut().0.iter_mut().rev().take(rng.usize(..400)) {
        *word = if rng.bool() { rng.u32(..40).to_le_bytes() } else { *word };
    }
    for place in memory.chunks_exact_mut(primary) {
        if one_in(rng, 3) {
            place[..4].copy_from_slice(&[one_of(rng, &[1, 2, 2, 2, 3]), rng.u8(..), rng.u8(..), rng.u8(..)]);
        } else if one_in(rng, 4) {
            place[rng.usize(primary / 2..primary)..].fill(one_of(rng, &[0, 0x80, 0xff]));
        }
    }
}

#[test]
fn any_bytes_unpack_as_the_manual_says_and_touch_nothing_else() {
    let rig = Rig::shared();
    for_seeds(7, scaled(300, 60), |rng| {
        let mut pool = random_pool(&rig, rng, true);
        exchange(&rig, rng, &mut pool, false, false);
        let Some(format) = &pool.format else { return };
        let mut memory = contents(&pool.cache).0;
        damage(rng, &mut memory, format.primary);
        let (forged, (values, rooms)) = (forge(&rig, &pool.cache, &memory), format.decode_pool(&memory, pool.sheets()));

        let (dtype, ids) = (forged.layout().dtype(), Vec::from_iter(0..pool.model.shape.extent(BLOCK) as i64));
        assert_eq!(forged.stored_bytes(&ids).unwrap().iter().sum::<u64>(), rooms.iter().sum::<u64>());
        for &tier in tiers() {
            let dst = Pool::aligned(&rig, tier, Shape::dense(SHEETS, dtype.size(), pool.extents()));
            let mut dst = crate::pool::with_values(dst, dtype, rng);
            run(&rig, Side::blocks(&forged, &ids), dst.blocks(&ids)).unwrap();
            dst.mirror[dst.starts[0] as usize..][..values.len()].copy_from_slice(&values);
            assert_same(&dst.contents(), &dst.mirror, tier);
        }
    });
}
