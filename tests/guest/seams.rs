//! Our own pinned pools are registered in pieces, here of 64 KiB in place of 64 GiB. The driver, real or simulated,
//! refuses a copy that crosses from one piece to the next.

use kvferry::remote::{self, Access};
use kvferry::{Cache, CacheCopy, Context, Layout, Order, Pattern, Side, Tier};

use crate::common::driver::{copy_now, cu};
use crate::common::oracle::Shape;
use crate::common::pool::{Pool, allocate, assert_same, layout_of, submit};
use crate::common::rig::{PATIENCE, Rig, in_child, invalid};
use crate::support::routes;
use crate::work::{PARTS, Work};

const VARIABLE: &str = "KVFERRY_PIN_PIECE_BYTES";
const PIECE: u64 = 64 << 10;

fn with_pieces_of(bytes: u64, body: impl FnOnce(&Context)) {
    in_child(&[(VARIABLE, &bytes.to_string())], || {
        if let Some(rig) = Rig::shared().gpu() {
            body(&rig);
        }
    });
}

/// The sizes of the registrations that cover a range, as the driver tells them.
fn registrations(start: *mut u8, bytes: u64) -> Vec<u64> {
    const RANGE_SIZE: u32 = 12;
    let (mut sizes, mut offset) = (Vec::new(), 0);
    while offset < bytes {
        let mut size = 0u64;
        let (mut attribute, mut output, address) = (RANGE_SIZE, &raw mut size, start as u64 + offset);
        cu!(cuPointerGetAttributes(1 => u32, &mut attribute => *mut u32, &mut output => *mut *mut u64, address => u64));
        assert!(size > 0, "the memory at offset {offset} is not pinned");
        sizes.push(size);
        offset += size;
    }
    sizes
}

/// A pinned cache from each call that makes one.
fn pinned_pools(context: &Context, layout: &Layout) -> [(&'static str, Cache); 3] {
    let pageable = remote::allocate_shared(context, layout, Tier::System).unwrap();
    let export = remote::export(&pageable, None, Access::Writable).unwrap();
    [
        ("private", Cache::allocate(context, layout, Tier::Pinned, &Default::default()).unwrap()),
        ("shared", remote::allocate_shared(context, layout, Tier::Pinned).unwrap()),
        ("imported", remote::import(context, None, export.bytes(), &export.fds()).unwrap()),
    ]
}

#[test]
fn pools_are_pinned_in_pieces_and_blocks_cross_the_seams_by_every_route() {
    const BLOCK: usize = 41_984;
    const IDS: [i64; 12] = [0, 1, 2, 3, 4, 5, 9, 7, 11, 6, 8, 10];
    with_pieces_of(PIECE, |context| {
        let shape = Shape::dense("block layer dim", 1, [12, 2, 1, 1, 1, BLOCK as u64 / 2]);
        for (kind, pool) in pinned_pools(context, &layout_of(&shape)) {
            let (start, side) = (pool.locate(0, 0, 0).unwrap(), Side::blocks(&pool, &IDS));
            let sizes = registrations(start, 12 * BLOCK as u64);
            assert_eq!((pool.tier(), sizes.len(), sizes[0]), (Tier::Pinned, 8, PIECE), "{kind}: {sizes:?}");
            for &route in routes([Tier::Device, Tier::Pinned]) {
                let [src, mut back] = [0, 1].map(|_| Pool::aligned(context, Tier::Device, shape.clone()));
                let copies = [(src.blocks(&IDS), side.clone()), (side.clone(), back.blocks(&IDS))];
                for copy in copies.map(|(from, to)| CacheCopy::new(from, to).route(route)) {
                    submit(context, &[copy], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
                }
                // SAFETY: the pool is host memory of this size, and no transfer is in flight.
                let found = unsafe { std::slice::from_raw_parts(start, 12 * BLOCK) };
                let expected = &src.mirror[src.starts[0] as usize..][..12 * BLOCK];
                assert_same(found, expected, format_args!("{kind}, {route}"));
                back.expect_blocks(&src, &IDS, &IDS);
                back.check(format_args!("{kind}, {route}"));
            }
            for pattern in [Pattern::Constant(7), Pattern::Random(1)] {
                context.fill(&side, pattern, Order::Unordered, &Default::default()).unwrap().wait(PATIENCE).unwrap();
                context.verify(&side, pattern, Order::Unordered).unwrap();
            }
        }
    });
}

#[test]
fn seams_fall_between_blocks_so_that_the_callers_own_copies_of_them_work() {
    const BLOCK: u64 = 3 * PIECE;
    with_pieces_of(7 * PIECE, |context| {
        let device = allocate(context, Tier::Device, BLOCK);
        let blocks = |count| layout_of(&Shape::dense("block layer dim", 1, [count, 3, 1, 1, 1, PIECE]));
        for (kind, pool) in pinned_pools(context, &blocks(5)) {
            assert_eq!(
                registrations(pool.locate(0, 0, 0).unwrap(), 5 * BLOCK),
                [2 * BLOCK, 2 * BLOCK, BLOCK],
                "{kind}"
            );
            for block in 0..5 {
                copy_now(device.as_ptr(), pool.locate(block, 0, 0).unwrap(), BLOCK as usize);
            }
        }
        let fitting = layout_of(&Shape::dense("block dim", 1, [7, 1, 1, 1, 1, PIECE]));
        for (kind, pool) in pinned_pools(context, &fitting) {
            assert_eq!(registrations(pool.locate(0, 0, 0).unwrap(), 7 * PIECE), [7 * PIECE], "{kind}");
        }
    });
}

#[test]
fn files_checkpoints_and_staging_work_with_memory_in_pieces() {
    with_pieces_of(PIECE, |context| {
        for tiers in [[Tier::Pinned; 2], [Tier::Device, Tier::Pinned], [Tier::Pinned, Tier::Device]] {
            let folder = tempfile::tempdir().unwrap();
            let mut work = Work::new(context, tiers, folder.path());
            for (name, part) in PARTS {
                part(&mut work, context).expect(name);
            }
            let mut options = kvferry::checkpoint::UploadOptions::default();
            options.tier = Some(Tier::Pinned);
            let go_on = |_, _| std::ops::ControlFlow::Continue(());
            let tensors = work.upload(context).unwrap().finish(&options, go_on).unwrap();
            work.check_loaded(&tensors);
            assert_eq!(registrations(tensors.get("w").unwrap().buffer().as_ptr(), 3 << 20), [PIECE; 48]);
        }
    });
}

#[test]
fn a_piece_size_of_zero_is_refused() {
    with_pieces_of(0, |context| invalid(context.allocate(PIECE, Tier::Pinned, &Default::default()), &[VARIABLE]));
}
