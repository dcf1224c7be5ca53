//! Checked copies and memsets, on buffers and on raw pointers.

use std::ptr::{null, null_mut};

use kvferry::raw::{CopyKind, round_up_16};
use kvferry::{Order, Result, Stream, Tier};

use crate::rig::{POISON, Rig, assert_refused, assert_same, cu, options, random_bytes};

const KINDS: [(CopyKind, [bool; 2]); 3] = [
    (CopyKind::HostToDevice, [false, true]),
    (CopyKind::DeviceToHost, [true, false]),
    (CopyKind::DeviceToDevice, [true, true]),
];

fn copy(rig: &Rig, src: *const u8, dst: *mut u8, bytes: u64, kind: CopyKind) -> Result<()> {
    let mut options = options();
    options.label = Some("layer\n7");
    // SAFETY: every caller's memory outlives the wait, or is expected to be refused.
    unsafe { rig.context.copy_pointers(src, dst, bytes, kind, Order::Unordered, &options) }?.wait(None)
}

#[test]
fn copies_go_between_all_tiers_but_only_in_their_stated_direction() {
    let (rig, tiers) = Rig::widest();
    let bytes = random_bytes(1, 70_000);
    let expected = [&[POISON; 5][..], &bytes[3..69_004], &[POISON; 994]].concat();
    for (&from, &to) in tiers.iter().flat_map(|from| tiers.iter().map(move |to| (from, to))) {
        let src = rig.holding(from, &bytes);
        for (kind, on_gpu) in
            KINDS.into_iter().chain([(CopyKind::Inferred, [from, to].map(|tier| tier == Tier::Device))])
        {
            let dst = rig.poisoned(to, 70_000);
            let result = copy(&rig, src.as_ptr().wrapping_add(3), dst.as_ptr().wrapping_add(5), 69_001, kind);
            if on_gpu == [from, to].map(|tier| tier == Tier::Device) {
                result.unwrap();
                assert_same(&rig.read(&dst), &expected, (from, to, kind));
            } else {
                assert_refused(result, &format!("kind is {kind}, but src is {from} memory and dst is {to} memory"));
                assert_same(&rig.read(&dst), &[POISON; 70_000], (from, to, kind));
            }
        }
        let dst = rig.poisoned(to, 70_000);
        rig.context
            .copy_buffer((&src, 3), (&dst, 5), 69_001, Order::Unordered, &options())
            .unwrap()
            .wait(None)
            .unwrap();
        assert_same(&rig.read(&dst), &expected, (from, to));
    }
}

#[test]
fn memsets_set_their_own_bytes_in_every_tier() {
    let (rig, tiers) = Rig::widest();
    for &tier in tiers {
        let buffer = rig.poisoned(tier, 5000);
        rig.context.memset_buffer((&buffer, 1), 7, 999, Order::Unordered, &options()).unwrap().wait(None).unwrap();
        // SAFETY: the range is inside the buffer, which outlives the wait.
        let set = unsafe {
            rig.context.memset_pointer(buffer.as_ptr().wrapping_add(1001), 0, 3001, Order::Unordered, &options())
        };
        set.unwrap().wait(None).unwrap();
        assert_same(
            &rig.read(&buffer),
            &[&[POISON][..], &[7; 999], &[POISON], &[0; 3001], &[POISON; 998]].concat(),
            tier,
        );
    }
}

#[test]
fn copies_and_memsets_keep_their_order_on_each_stream() {
    let Some(rig) = Rig::gpu() else { return };
    for (stream, handle) in rig.streams() {
        for tier in [Tier::System, Tier::Pinned] {
            let bytes = random_bytes(2, 4096);
            let [src, dst] = [rig.holding(tier, &bytes), rig.poisoned(tier, 4096)];
            let [first, second] = [(); 2].map(|()| rig.poisoned(Tier::Device, 4096));
            let (context, order, options) = (&rig.context, Order::On(stream), options());
            // SAFETY: the buffers outlive the stream's work.
            unsafe {
                drop(
                    context
                        .copy_pointers(src.as_ptr(), first.as_ptr(), 4096, CopyKind::HostToDevice, order, &options)
                        .unwrap(),
                );
                drop(context.memset_pointer(first.as_ptr(), 9, 96, order, &options).unwrap());
                drop(
                    context
                        .copy_pointers(first.as_ptr(), second.as_ptr(), 4096, CopyKind::DeviceToDevice, order, &options)
                        .unwrap(),
                );
                drop(
                    context
                        .copy_pointers(second.as_ptr(), dst.as_ptr(), 4096, CopyKind::DeviceToHost, order, &options)
                        .unwrap(),
                );
            }
            cu!("cuStreamSynchronize", handle);
            assert_same(&rig.read(&dst), &[&[9; 96], &bytes[96..]].concat(), (stream, tier));
        }
    }
}

/// The context has no GPU, so any use of the stream or of the driver would be an error.
#[test]
fn zero_bytes_succeed_whatever_else_is_passed() {
    let (rig, order) = (Rig::host(), Order::On(Stream::LEGACY));
    // SAFETY: no bytes are touched.
    unsafe {
        assert!(
            rig.context
                .copy_pointers(null(), null_mut(), 0, CopyKind::HostToDevice, order, &options())
                .unwrap()
                .poll()
                .unwrap()
        );
        assert!(rig.context.memset_pointer(null_mut(), 1, 0, order, &options()).unwrap().poll().unwrap());
    }
}

#[test]
fn nulls_overlap_and_overflow_are_refused_with_the_label() {
    let (rig, tiers) = Rig::widest();
    for &tier in tiers {
        let buffer = rig.holding(tier, &random_bytes(3, 4096));
        let (start, kind) = (buffer.as_ptr(), CopyKind::Inferred);
        assert_refused(copy(&rig, null(), start, 1, kind), r#""layer\n7": src: the pointer is NULL"#);
        assert_refused(copy(&rig, start, null_mut(), 1, kind), "dst: the pointer is NULL");
        assert_refused(copy(&rig, start, start, 1, kind), "overlap");
        assert_refused(copy(&rig, start, start.wrapping_add(99), 100, kind), "overlap");
        assert_refused(copy(&rig, start.wrapping_add(99), start, 100, kind), "overlap");
        assert_refused(copy(&rig, start, start.wrapping_add(100), u64::MAX, kind), "overflows");
        assert_refused(
            rig.context.copy_buffer((&buffer, 0), (&buffer, 4000), 97, Order::Unordered, &options()),
            "leave it",
        );
        assert_refused(rig.context.memset_buffer((&buffer, u64::MAX), 0, 2, Order::Unordered, &options()), "leave it");
        assert_same(&rig.read(&buffer), &random_bytes(3, 4096), tier);
        copy(&rig, start, start.wrapping_add(100), 100, kind).unwrap();
    }
}

#[test]
fn a_range_that_leaves_its_device_allocation_is_refused() {
    let Some(rig) = Rig::gpu() else { return };
    let (small, large) = (rig.poisoned(Tier::Device, 1 << 21), rig.holding(Tier::Pinned, &vec![1; 1 << 22]));
    assert_refused(
        copy(&rig, large.as_ptr(), small.as_ptr().wrapping_add(1), 1 << 21, CopyKind::Inferred),
        "dst: the 2097152 bytes",
    );
    assert_refused(
        copy(&rig, small.as_ptr(), large.as_ptr(), (1 << 21) + 1, CopyKind::Inferred),
        "leave their device allocation",
    );
    assert_same(&rig.read(&small), &vec![POISON; 1 << 21], "the device buffer");
}

#[test]
fn lengths_round_up_to_16_or_report_overflow() {
    assert_eq!([0, 1, 16, 17, u64::MAX - 15].map(|bytes| round_up_16(bytes).unwrap()), [0, 16, 16, 32, u64::MAX - 15]);
    assert_refused(round_up_16(u64::MAX - 14), "overflows");
}
