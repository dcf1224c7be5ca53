//! Permutes between tables of pointers.

use std::ptr::null;

use kvferry::raw::BlockForm::{HndOperational, HndStack, NhdOperational, NhdStack, Universal};
use kvferry::raw::{BlockForm, BlockTables};
use kvferry::{Buffer, Dtype, Geometry, Result, Stream, Tier, Transfer};

use crate::oracle::{At, Shape};
use crate::rig::{POISON, Rig, assert_refused, assert_same, cu, options, random_bytes};

/// Blocks of two forms, whose pieces lie in reverse order with a gap of one element between them.
pub struct Blocks {
    tables: BlockTables,
    src_table: Buffer,
    _dst_table: Buffer,
    _from: Buffer,
    to: Buffer,
    expected: Vec<u8>,
}

impl Blocks {
    pub fn new(rig: &Rig, forms: [BlockForm; 2], dtype: Dtype, extents: At, tier: Tier) -> Self {
        let [from, to] = forms.map(|form| match form {
            Universal => Shape::new("block head layer kv token dim", dtype, extents),
            NhdStack | NhdOperational => Shape::new("block layer kv token head dim", dtype, extents),
            _ => Shape::new("block layer kv head token dim", dtype, extents),
        });
        let (bytes, mut converted) = (random_bytes(extents[5], from.bytes()), vec![0; to.bytes()]);
        from.rearrange(&bytes, &to, &mut converted);
        let pieces = forms
            .map(|form| extents[..if matches!(form, NhdStack | HndStack) { 3 } else { 1 }].iter().product::<u64>());
        let gap = vec![POISON; dtype.size() as usize];
        let spread = |dense: &[u8], pieces: u64| {
            dense.rchunks(dense.len() / pieces as usize).flat_map(|piece| [piece, &gap].concat()).collect::<Vec<_>>()
        };
        let expected = spread(&converted, pieces[1]);
        let (src, dst) = (rig.holding(tier, &spread(&bytes, pieces[0])), rig.poisoned(Tier::Device, expected.len()));
        let [src_table, dst_table] = [(&src, pieces[0]), (&dst, pieces[1])].map(|(buffer, pieces)| {
            let entry = |piece| buffer.as_ptr() as u64 + piece * buffer.bytes() / pieces;
            rig.table(tier, &(0..pieces).rev().map(entry).collect::<Vec<_>>())
        });
        let ([src_form, dst_form], geometry) = (forms, from.geometry());
        let (from_table, to_table) = (src_table.as_ptr().cast(), dst_table.as_ptr().cast());
        let tables = BlockTables::new((from_table, src_form), (to_table, dst_form), dtype, geometry);
        Self { tables, src_table, _dst_table: dst_table, _from: src, to: dst, expected }
    }

    pub fn queue(&self, rig: &Rig, stream: Stream) -> Result<Transfer> {
        permute(rig, &self.tables, stream)
    }

    #[track_caller]
    pub fn assert_arrived(&self, rig: &Rig) {
        assert_same(&rig.read(&self.to), &self.expected, self.tables);
    }
}

fn permute(rig: &Rig, tables: &BlockTables, stream: Stream) -> Result<Transfer> {
    // SAFETY: every caller keeps its blocks until the stream is done, or expects a refusal.
    unsafe { rig.context.permute(tables, stream, &options()) }
}

const SMALL: At = [3, 2, 2, 4, 3, 16];

#[test]
fn every_form_converts_to_every_other_in_every_dtype() {
    let Some(rig) = Rig::gpu() else { return };
    let forms = [NhdStack, HndStack, Universal, NhdOperational, HndOperational];
    for forms in forms.into_iter().flat_map(|from| forms.map(|to| [from, to])) {
        for dtype in [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64] {
            for (extents, tier) in [(SMALL, Tier::Device), ([2, 3, 1, 5, 2, 7], Tier::Pinned), ([1; 6], Tier::Device)] {
                let blocks = Blocks::new(&rig, forms, dtype, extents, tier);
                blocks.queue(&rig, rig.stream()).unwrap().wait(None).unwrap();
                blocks.assert_arrived(&rig);
            }
        }
    }
}

#[test]
fn tables_are_read_in_stream_order() {
    let Some(rig) = Rig::gpu() else { return };
    let busy = rig.poisoned(Tier::Device, 16 << 20);
    for (stream, handle) in rig.streams() {
        let blocks = Blocks::new(&rig, [HndStack, Universal], Dtype::BF16, SMALL, Tier::Device);
        let entries = rig.read(&blocks.src_table);
        let later = rig.holding(Tier::Device, &entries);
        rig.write(&blocks.src_table, &entries[..8].repeat(entries.len() / 8));
        cu!("cuMemsetD8Async", busy.as_ptr(), 0, busy.bytes(), handle);
        cu!("cuMemcpyAsync", blocks.src_table.as_ptr(), later.as_ptr(), entries.len(), handle);
        drop(blocks.queue(&rig, stream).unwrap());
        cu!("cuStreamSynchronize", handle);
        blocks.assert_arrived(&rig);
    }
}

#[test]
fn a_permute_can_be_captured() {
    let Some(rig) = Rig::gpu() else { return };
    let blocks = Blocks::new(&rig, [Universal, NhdStack], Dtype::F32, SMALL, Tier::Device);
    rig.replay(
        || drop(blocks.queue(&rig, rig.stream()).unwrap()),
        |_, launch| {
            rig.write(&blocks.to, &vec![POISON; blocks.expected.len()]);
            launch();
            blocks.assert_arrived(&rig);
        },
    );
}

/// The context has no GPU, so any use of the stream or of the driver would be an error.
#[test]
fn an_extent_of_zero_succeeds_without_the_driver() {
    for axis in 0..6 {
        let mut extents = SMALL;
        extents[axis] = 0;
        let geometry = Shape::new("", Dtype::F16, extents).geometry();
        let tables = BlockTables::new((null(), NhdStack), (null(), Universal), Dtype::F16, geometry);
        assert!(permute(&Rig::host(), &tables, Stream::LEGACY).unwrap().poll().unwrap());
    }
}

#[test]
fn bad_tables_and_sizes_are_refused_before_any_write() {
    let Some(rig) = Rig::gpu() else { return };
    let blocks = Blocks::new(&rig, [NhdStack, Universal], Dtype::F16, SMALL, Tier::Device);
    let (good, pageable) = (blocks.tables, [0u64; 12]);
    for (tables, words) in [
        (with!(good, src = null()), "src: the pointer is NULL"),
        (with!(good, dst = null()), "dst: the pointer is NULL"),
        (with!(good, src = pageable.as_ptr().cast()), "src: the GPU cannot read the table"),
        (with!(good, dst = good.src.cast()), "the same table"),
        (with!(good, geometry = Geometry { blocks: 1 << 22, ..good.geometry }), "leave their device allocation"),
        (with!(good, geometry = Geometry { tokens: 1 << 30, dim: 1 << 30, ..good.geometry }), "overflows"),
        (with!(good, geometry = Geometry { heads: u64::MAX, ..good.geometry }), "axis head"),
    ] {
        assert_refused(permute(&rig, &tables, rig.stream()), words);
    }
    assert_same(&rig.read(&blocks.to), &vec![POISON; blocks.expected.len()], "the destination");
}
