//! The kernels' address arithmetic, as `tests/host_kernels` builds it for the host, against the transfer tests' oracle.

#[path = "../../tests/common/cases.rs"]
#[allow(dead_code)]
mod cases;
#[path = "../../tests/common/oracle.rs"]
#[allow(dead_code)]
mod oracle;

use cases::{Case, Size, for_seeds, one_of};
use kvferry_host_kernels as _;
use oracle::{Pick, Shape, each_row};

use super::job::{Job, Memory, Op, Operand};
use super::kernel::describe;
use crate::cuda::Walk;
use crate::layout::{Axis, Dtype, Layout, Stride};
use crate::plan::{DST, IdList, Nesting, SRC, Selection};

#[repr(C)]
#[derive(Default)]
struct Row {
    src: u64,
    dst: u64,
    elements: u32,
    scale: u32,
    position: u32,
}

unsafe extern "C" {
    fn kvferry_host_locate(walk: *const Walk, words: *const u32, index: u64, row: *mut Row);
    safe fn kvferry_host_walk_size() -> u64;
}

fn locate(walk: &Walk, words: &[u32], index: u64) -> Row {
    let mut row = Row::default();
    // SAFETY: the walk's ids, tables and report are the test's own host memory. A row's addresses are not followed.
    unsafe { kvferry_host_locate(walk, words.as_ptr(), index, &mut row) };
    row
}

/// A side of a copy, with the memory that its kernel parameters point to.
struct Prepared {
    operand: Operand,
    /// Made-up addresses, far enough apart to tell the buffers from each other.
    table: Vec<u64>,
    _ids: (Vec<i32>, Vec<i64>),
}

impl Prepared {
    fn new(shape: &Shape, pick: &Pick) -> Self {
        let dtype = [Dtype::U8, Dtype::F16, Dtype::F32, Dtype::F64][shape.element.ilog2() as usize];
        let strides = shape.parts.iter().map(|part| Stride {
            axis: Axis::ALL[part.axis],
            extent: part.extent,
            bytes: part.stride,
        });
        let layout = Layout::from_strides(&strides.collect::<Vec<_>>(), dtype, shape.choosers).unwrap();
        let (narrow, wide): (Vec<_>, _) = (pick.ids.iter().map(|&id| id as i32).collect(), pick.ids.clone());
        let address = if pick.narrow { narrow.as_ptr() as u64 } else { wide.as_ptr() as u64 };
        let ids = match pick.on_device {
            true => IdList::Device { address, count: wide.len() as u64, wide: !pick.narrow },
            false => IdList::checked(wide.iter().copied(), u32::MAX.into(), "", "").unwrap(),
        };
        let mut selection = Selection::new(layout, ids, pick.slots);
        for (axis, range) in Axis::ALL.into_iter().zip(&pick.ranges) {
            range.iter().for_each(|range| selection.restrict(axis, range.clone(), "").unwrap());
        }
        let table = (0..shape.buffers()).map(|buffer| (buffer + 1) << 44).collect();
        Self { operand: Operand::new(selection, Memory::Virtual), table, _ids: (narrow, wide) }
    }

    fn anchor(&self) -> (u64, u64) {
        if let [base] = self.table[..] { (base, 0) } else { (0, self.table.as_ptr() as u64) }
    }
}

/// Gives `visit` every launch of a copy.
fn each_launch(sides: &[Prepared; 2], nesting: Nesting, most_words: usize, mut visit: impl FnMut(Walk, &[u32])) {
    let job = Job { op: Op::Copy, src: sides[SRC].operand.clone(), dst: sides[DST].operand.clone() };
    for nest in job.nests(nesting).unwrap() {
        describe(&job, &nest, sides.each_ref().map(Prepared::anchor), most_words, |walk, words| {
            assert!(words.count <= most_words, "{} words do not fit in {most_words}", words.count);
            let mut written = vec![0; words.count];
            words.write(&job, &mut written);
            visit(walk, &written);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn the_parameters_have_one_size_in_both_languages() {
    assert_eq!(kvferry_host_walk_size(), size_of::<Walk>() as u64);
}

#[test]
fn a_launchs_rows_are_the_oracles_elements() {
    for_seeds(500, 1500, |rng| {
        let size = if rng.u32(..40) == 0 { Size::ManyIds } else { Size::Small };
        let mut case = Case::random(rng, size);
        if rng.bool() {
            case.put_ids_on_device(rng);
        }
        let ([src, dst], picks) = (&case.shapes, &case.copies[0]);
        let sides = [SRC, DST].map(|side| Prepared::new(&case.shapes[side], &picks[side]));
        let (rows, mut expected) = ([src.row(), dst.row()], Vec::new());
        let failed = each_row((src, &picks[SRC]), (dst, &picks[DST]), |row| {
            let (from, to) = (sides[SRC].table[row.src.0] + row.src.1, sides[DST].table[row.dst.0] + row.dst.1);
            expected.extend(rows[SRC].iter().zip(&rows[DST]).map(|(a, b)| (to + b, from + a, row.position as u32)));
        });
        let (mut found, mut report) = (Vec::new(), vec![0u8; failed.len()]);
        let nesting = one_of(rng, &[Nesting::Interleaved, Nesting::Following(SRC), Nesting::Following(DST)]);
        each_launch(&sides, nesting, one_of(rng, &[4, 7, 512, 7900]), |mut walk, words| {
            (walk.report, walk.last_report) = (report.as_mut_ptr() as u64, report.len() as u32 - 1);
            for row in (0..walk.rows).map(|index| locate(&walk, words, index)) {
                let offsets = (0..u64::from(row.elements)).map(|index| index * src.element);
                found.extend(offsets.map(|offset| (row.dst + offset, row.src + offset, row.position)));
            }
        });
        found.sort_unstable();
        expected.sort_unstable();
        assert!(found == expected, "{case}");
        assert_eq!(report, failed.into_iter().map(u8::from).collect::<Vec<_>>(), "{case}");
    });
}

#[test]
fn rows_and_offsets_past_31_bits_are_exact() {
    // Each row is one byte. The first has the most rows that 32-bit division serves, and the others need 64 bits.
    for extents in [
        [2, 3, 1, 32_749, 33, 331],
        [2, 2, 2, 1 << 16, 64, 65],
        [3, 77, 2, 700_001, 13, 999],
        [1, 1, 1, 3, (1 << 31) - 1, 3],
    ] {
        let src = Shape::dense("dim head token kv layer block", 1, extents);
        let dst = Shape::dense("block layer kv token head dim", 1, extents);
        let (blocks, total) = (0..extents[0] as i64, extents.iter().product::<u64>());
        let sides =
            [Prepared::new(&src, &Pick::blocks(blocks.clone().rev())), Prepared::new(&dst, &Pick::blocks(blocks))];
        let mut launches = 0;
        each_launch(&sides, Nesting::Following(DST), 512, |walk, words| {
            launches += 1;
            assert_eq!(walk.rows, total);
            let mut rng = fastrand::Rng::with_seed(total);
            let edges = [1, 1 << 31, 1 << 32, total - 1].into_iter().flat_map(|edge| edge - 1..=edge);
            for index in edges.filter(|&index| index < total).chain((0..20_000).map(|_| rng.u64(..total))) {
                let (mut at, mut rest) = ([0; 6], index);
                for axis in (0..6).rev() {
                    (at[axis], rest) = (rest % extents[axis], rest / extents[axis]);
                }
                at[0] = extents[0] - 1 - at[0];
                let row = locate(&walk, words, index);
                let expected = (sides[SRC].table[0] + src.locate(at).1, sides[DST].table[0] + index, 1);
                assert_eq!((row.src, row.dst, row.elements), expected, "row {index} of {extents:?}");
            }
        });
        assert_eq!(launches, 1);
    }
}
