//! Seeded tests of selections, pieces and overlaps against element-by-element arithmetic.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fastrand::Rng;

use super::dtype::TensorDtype;
use super::header::TensorInfo;
use super::overlap::{Footprint, find_overlap};
use super::pieces::Schedule;
use super::select::{Cast, Selection};
use super::slice::Slice;

fn tensor(dtype: TensorDtype, shape: &[u64], offset: u64) -> TensorInfo {
    let bytes = shape.iter().product::<u64>() * dtype.bits() / 8;
    TensorInfo { name: "t".into(), dtype, shape: shape.into(), bytes, shard: 0, offset }
}

/// Every index of a box, the last axis fastest.
fn indices(ranges: &[Range<u64>]) -> Vec<Vec<u64>> {
    ranges.iter().fold(vec![vec![]], |outer, range| {
        outer.iter().flat_map(|outer| range.clone().map(move |index| [&outer[..], &[index]].concat())).collect()
    })
}

/// Strides that nest in a random order, with random padding.
fn random_strides(rng: &mut Rng, shape: &[u64], size: u64) -> Vec<u64> {
    let mut order: Vec<usize> = (0..shape.len()).rev().collect();
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    let (mut strides, mut span) = (vec![0; shape.len()], size);
    for axis in order {
        strides[axis] = span + size * rng.u64(0..3) * rng.u64(0..3);
        span = strides[axis] * shape[axis].max(1);
    }
    strides
}

/// The file offset that reaches each (entry, destination offset), and the bytes read.
fn run(selections: &[Selection], capacity: u64) -> (BTreeMap<(usize, u64), u64>, u64) {
    let schedule = Schedule::new(selections, capacity).unwrap();
    let (mut arrived, mut read) = (BTreeMap::new(), 0);
    for piece in (0..schedule.pieces).map(|number| schedule.piece(selections, number)) {
        let staged: Vec<u64> = piece.reads.offsets.iter().flat_map(|&at| at..at + piece.reads.length).collect();
        assert!(staged.len() as u64 <= capacity);
        read += staged.len() as u64;
        for step in piece.moves {
            let unit = selections[step.entry].unit().0;
            for index in indices(&step.dims.iter().map(|dim| 0..dim.extent).collect::<Vec<_>>()) {
                let from = step.from + index.iter().zip(&step.dims).map(|(i, dim)| i * dim.from).sum::<u64>();
                let to = step.to + index.iter().zip(&step.dims).map(|(i, dim)| i * dim.to).sum::<u64>();
                assert_eq!(from % unit, 0, "an element is staged misaligned");
                assert_eq!(staged[(from + unit - 1) as usize], staged[from as usize] + unit - 1);
                assert_eq!(arrived.insert((step.entry, to), staged[from as usize]), None, "written twice");
            }
        }
    }
    (arrived, read)
}

#[test]
fn pieces_carry_each_selected_element_to_its_place_once() {
    for seed in 0..400 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let (mut selections, mut expected, mut offset) = (Vec::new(), BTreeMap::new(), rng.u64(8..99));
        for entry in 0..rng.usize(1..6) {
            let dtype = rng.choice([TensorDtype::U8, TensorDtype::F16, TensorDtype::F32, TensorDtype::I64]).unwrap();
            let shape: Vec<u64> = (0..rng.usize(0..5)).map(|_| rng.choice([1, 2, 3, 5, 7, 3000]).unwrap()).collect();
            let ranges: Vec<Range<u64>> = Vec::from_iter(shape.iter().map(|&extent| {
                let start = rng.u64(0..extent);
                if extent < 9 && rng.bool() { 0..extent } else { start..rng.u64(start..=extent.min(start + 6)) }
            }));
            let converts = rng.bool() && matches!(dtype, TensorDtype::F16 | TensorDtype::F32);
            let (cast, size) = (if converts { Cast::To(TensorDtype::BF16) } else { Cast::None }, dtype.bits() / 8);
            let sliced: Vec<u64> = ranges.iter().map(|range| range.end - range.start).collect();
            let strides = random_strides(&mut rng, &sliced, if converts { 2 } else { size });
            for index in indices(&ranges) {
                let from = offset + size * index.iter().zip(&shape).fold(0, |sum, (i, extent)| sum * extent + i);
                let to: u64 = (0..shape.len()).map(|axis| (index[axis] - ranges[axis].start) * strides[axis]).sum();
                expected.extend((0..if converts { 1 } else { size }).map(|byte| ((entry, to + byte), from + byte)));
            }
            let tensor = tensor(dtype, &shape, offset);
            selections.push(
                Selection::new(&tensor, &Slice { ranges: &ranges, ..Slice::default() }, cast, Some(&strides)).unwrap(),
            );
            offset += if rng.u8(0..4) > 0 { tensor.bytes } else { 0 };
        }
        assert_eq!(run(&selections, rng.choice([8, 24, 100, 4096, 1 << 16]).unwrap()).0, expected);
    }
}

#[test]
fn a_column_shard_reads_only_its_runs_when_they_are_far_apart() {
    let read = |columns: u64| {
        let matrix = tensor(TensorDtype::U8, &[4, columns], 0);
        let slice = Slice { ranges: &[0..4, 0..columns / 8], ..Slice::default() };
        run(&[Selection::new(&matrix, &slice, Cast::None, None).unwrap()], 1 << 20).1
    };
    assert_eq!(read(65_536), 4 * 8192);
    assert_eq!(read(800), 3 * 800 + 100);
}

#[test]
fn small_tensors_share_pieces_and_a_huge_one_costs_no_memory() {
    let whole = |shape: u64, offset| {
        Selection::new(&tensor(TensorDtype::U8, &[shape], offset), &Slice::default(), Cast::None, None)
    };
    let small: Vec<_> = (0..1000).map(|index| whole(100, index * 100).unwrap()).collect();
    assert_eq!(Schedule::new(&small, 10_000).unwrap().pieces, 10);

    let huge = [whole(1 << 50, 8).unwrap()];
    let schedule = Schedule::new(&huge, 1 << 20).unwrap();
    let last = schedule.piece(&huge, schedule.pieces - 1);
    assert_eq!((last.reads.offsets[0], last.moves[0].to), (8 + (1 << 50) - (1 << 20), (1 << 50) - (1 << 20)));
}

#[test]
fn overlaps_are_found_exactly() {
    let mut overlapping = 0;
    for seed in 0..4000 {
        let mut rng = Rng::with_seed(seed);
        let placed = [0, 1, 2].map(|_| {
            let shape: Vec<u64> = (0..rng.usize(0..4)).map(|_| rng.u64(1..5)).collect();
            let (strides, address) = (random_strides(&mut rng, &shape, 1), rng.u64(0..40));
            let at = |index: &Vec<u64>| address + index.iter().zip(&strides).map(|(i, s)| i * s).sum::<u64>();
            let bytes: BTreeSet<u64> = indices(&Vec::from_iter(shape.iter().map(|&n| 0..n))).iter().map(at).collect();
            let selection =
                Selection::new(&tensor(TensorDtype::U8, &shape, 0), &Slice::default(), Cast::None, Some(&strides));
            (address, Footprint::new(&selection.unwrap()).unwrap(), bytes)
        });
        let shared = |(a, b): (usize, usize)| !placed[a].2.is_disjoint(&placed[b].2);
        let found = find_overlap(&mut [0, 1, 2].map(|tag| (placed[tag].0, &placed[tag].1, tag)));
        assert_eq!(found.is_some(), [(0, 1), (0, 2), (1, 2)].into_iter().any(shared), "seed {seed}");
        assert!(found.is_none_or(shared), "seed {seed}");
        overlapping += usize::from(found.is_some());
    }
    assert!((500..3500).contains(&overlapping), "{overlapping} cases overlap, so one answer is hardly tested");
}

#[test]
fn overlaps_among_columns_of_one_stride_are_found_exactly() {
    let mut overlapping = 0;
    for seed in 0..4000 {
        let mut rng = Rng::with_seed(seed);
        let placed = [0, 1, 2, 3].map(|_| {
            let (rows, width, address) = (rng.u64(1..5), rng.u64(1..5), rng.u64(0..48));
            let bytes: Vec<_> = (0..rows * width).map(|at| address + at / width * 16 + at % width).collect();
            let tensor = tensor(TensorDtype::U8, &[rows, width], 0);
            (
                address,
                Footprint::new(&Selection::new(&tensor, &Slice::default(), Cast::None, Some(&[16, 1])).unwrap())
                    .unwrap(),
                bytes,
            )
        });
        let all = || placed.iter().flat_map(|each| &each.2);
        let found = find_overlap(&mut placed.each_ref().map(|each| (each.0, &each.1, ())));
        assert_eq!(found.is_some(), BTreeSet::from_iter(all()).len() < all().count(), "seed {seed}");
        overlapping += usize::from(found.is_some());
    }
    assert!((500..3500).contains(&overlapping), "{overlapping} cases overlap, so one answer is hardly tested");
}

#[test]
fn interleaved_destinations_of_any_height_are_checked_at_once() {
    let half = tensor(TensorDtype::F16, &[1 << 40, 4], 0);
    let footprint =
        Footprint::new(&Selection::new(&half, &Slice::default(), Cast::None, Some(&[16, 2])).unwrap()).unwrap();
    assert_eq!(find_overlap(&mut [(0, &footprint, 'a'), (8, &footprint, 'b')]), None);
    assert_eq!(find_overlap(&mut [(0, &footprint, 'a'), (10, &footprint, 'b')]), Some(('a', 'b')));
}
