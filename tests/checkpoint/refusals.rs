//! Entries and batches that are refused, before any write.

use kvferry::checkpoint::{Cast, Entry, TensorDtype};
use kvferry::{BorrowOptions, ErrorKind, Tier};

use crate::files::{random, refused};
use crate::load::sparse;
use crate::rig::{POISON, Rig, quietly, stored};

#[test]
fn a_bad_entry_is_refused_by_name_and_leaves_the_batch_usable() {
    let tensors = [random("w", "F32", 32, &[4, 6]), random("ids", "I64", 64, &[2]), random("packed", "F4", 4, &[2, 6])];
    let (_folder, checkpoint) = stored(&tensors);
    let backwards = [std::ops::Range { start: 3, end: 1 }];
    for rig in Rig::all() {
        let (buffer, upload) = (rig.poisoned(96), rig.upload(&checkpoint, &[]).unwrap());
        let (w, to_half) = (|| Entry::new("w"), Cast::To(TensorDtype::F16));
        let cases = [
            (Entry::new("lm_head.weight"), "\"lm_head.weight\"", "tied"),
            (w().ranges(&[0..4, 2..7]), "\"w\"", "ranges[1] is 2..7"),
            (w().ranges(&backwards), "\"w\"", "ranges[0] is 3..1"),
            (w().ranges(&[0..1, 0..1, 0..1]), "\"w\"", "3 ranges"),
            (w().cast(Cast::To(TensorDtype::I8)), "\"w\"", "cannot cast F32 to I8"),
            (w().cast(Cast::Floats(TensorDtype::F64)), "\"w\"", "cannot cast F32 to F64"),
            (Entry::new("ids").cast(to_half), "\"ids\"", "floats only"),
            (w().strides(&[24, 4]), "\"w\"", "need a destination"),
            (w().destination(&buffer, 1), "\"w\"", "has 96 bytes"),
            (w().destination(&buffer, u64::MAX), "\"w\"", "has 96 bytes"),
            (w().destination(&buffer, 0).strides(&[28, 4]), "\"w\"", "spans 108"),
            (w().destination(&buffer, 0).strides(&[4]), "\"w\"", "2 dimensions"),
            (w().destination(&buffer, 0).strides(&[0, 4]), "\"w\"", "overlaps itself"),
            (w().destination(&buffer, 0).strides(&[20, 4]), "\"w\"", "overlaps itself"),
            (w().destination(&buffer, 0).strides(&[u64::MAX, 4]), "\"w\"", "overflows"),
            (w().destination(&buffer, 1).cast(to_half), "\"w\"", "multiples of 2"),
            (Entry::new("packed").ranges(&[0..2, 1..3]), "\"packed\"", "split a byte"),
            (Entry::new("packed").destination(&buffer, 0).strides(&[3, 1]), "\"packed\"", "cannot have strides"),
        ];
        for (entry, name, cause) in cases {
            refused(upload.enqueue(&entry), &[name, cause]);
        }
        refused(upload.enqueue_all(to_half), &["\"ids\"", "I64"]);
        upload.enqueue(&w()).unwrap();
        refused(upload.enqueue(&Entry::new("ids").named("w")), &["\"w\" is repeated"]);
        refused(upload.enqueue_all(Cast::None), &["\"w\" is repeated"]);

        let loaded = upload.finish(&rig.options(), quietly).unwrap();
        rig.assert_holds(&loaded, &tensors[..1]);
        refused(loaded.get("ids"), &["\"ids\""]);
        refused(upload.enqueue(&Entry::new("ids")), &["finished or streamed already"]);
        refused(upload.finish(&rig.options(), quietly), &["finished or streamed already"]);
        assert_eq!(rig.read(&buffer, 0, 96), [POISON; 96]);
    }
}

#[test]
fn overlapping_or_read_only_destinations_are_refused_through_any_handle() {
    let (_folder, checkpoint) = stored(&[random("a", "U8", 8, &[8]), random("b", "U8", 8, &[8])]);
    for rig in Rig::all() {
        let buffer = rig.poisoned(32);
        let alias = |read_only| {
            let mut options = BorrowOptions::default();
            options.read_only = read_only;
            // SAFETY: `buffer` outlives its aliases.
            unsafe { rig.context.borrow(buffer.as_ptr().wrapping_add(7), 16, options) }.unwrap()
        };
        let (writable, read_only) = (alias(false), alias(true));
        let entries = [Entry::new("b").destination(&writable, 0), Entry::new("a").destination(&buffer, 0)];
        refused(rig.load(&checkpoint, &entries), &["\"a\" and \"b\" overlap"]);
        refused(rig.load(&checkpoint, &[Entry::new("a").destination(&read_only, 0)]), &["read-only"]);
        assert_eq!(rig.read(&buffer, 0, 32), [POISON; 32]);
    }
}

#[test]
fn memory_that_cannot_be_had_is_refused() {
    let (_folder, checkpoint) = sparse(15 << 40, b"x");
    for rig in Rig::all() {
        assert_eq!(refused(rig.load_all(&checkpoint, Cast::None), &["allocating"]).kind(), ErrorKind::OutOfMemory);
    }
    let rig = Rig { tier: Tier::Device, ..Rig::host() };
    assert_eq!(refused(rig.load_all(&checkpoint, Cast::None), &["GPU"]).kind(), ErrorKind::NoGpu);
    if let Some(gpu) = Rig::gpu() {
        let (buffer, head) = (gpu.poisoned(8), 0..8);
        let entry = Entry::new("t").ranges(std::slice::from_ref(&head)).destination(&buffer, 0);
        refused(Rig::host().load(&checkpoint, &[entry]), &["no GPU"]);
    }
}
