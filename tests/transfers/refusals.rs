//! Bad input gets an error that names its cause, and writes nothing.

use std::ops::Range;

use kvferry::{
    Cache, CacheCopy, Context, ContextOptions, DeviceIds, Dtype, ErrorKind, Geometry, Layout, Order, Route, Side,
    Stream, Tier, limits,
};

use crate::common::driver::{has_gpu, sim};
use crate::common::oracle::{Pick, Shape};
use crate::common::pool::{Listed, Pool, allocate, layout_of, run, submit};
use crate::common::rig::{PATIENCE, Rig, host_context, in_child, invalid, refused, skip, tier_pairs};
use crate::support::{ENGINE, Pair, TINY, UNIVERSAL, borrow, held, options, routes};

#[test]
fn a_bad_copy_refuses_the_whole_transfer() {
    let rig = Rig::shared();
    for tiers in tier_pairs() {
        let Pair { src, dst, .. } = &Pair::new(&rig, tiers, TINY);
        let other = |element, extents| Pool::aligned(&rig, tiers[0], Shape::dense(ENGINE, element, extents));
        let unequal = [[8, 3, 2, 4, 2, 32], [8, 4, 1, 4, 2, 32], [8, 4, 2, 4, 1, 32], [8, 4, 2, 4, 2, 16]];
        let ([layers, kv, heads, dim], floats) = (unequal.map(|extents| other(2, extents)), other(4, TINY));
        let (from, to) = (|| src.blocks(&[0, 1]), || dst.blocks(&[2, 3]));
        let cases: [(Side<'_>, Side<'_>, &[&str]); 21] = [
            (from(), dst.blocks(&[2, 8]), &["dst_blocks[1] is 8, but the cache has 8 blocks (0 to 7)"]),
            (src.blocks(&[-1, 0]), to(), &["src_blocks[0] is -1"]),
            (src.blocks(&[0, 1i64 << 32]), to(), &["src_blocks[1] is 4294967296"]),
            (from(), dst.blocks(&[2, i64::MIN]), &["dst_blocks[1] is -9223372036854775808"]),
            (Side::slots(&src.cache, &[32]), Side::slots(&dst.cache, &[0]), &["src_slots[0] is 32", "32 slots"]),
            (from(), dst.blocks(&[2]), &["8 tokens", "4 tokens"]),
            (from(), dst.blocks(&[0i32; 0]), &["8 tokens", "0 tokens"]),
            (from(), Side::slots(&dst.cache, &[0, 1]), &["8 tokens", "2 tokens"]),
            (layers.blocks(&[0, 1]), to(), &["3 layers", "4 layers"]),
            (kv.blocks(&[0, 1]), to(), &["1 kv", "2 kv"]),
            (heads.blocks(&[0, 1]), to(), &["1 heads", "2 heads"]),
            (dim.blocks(&[0, 1]), to(), &["dim 16", "dim 32"]),
            (floats.blocks(&[0, 1]), to(), &["F32", "BF16", "cast"]),
            (from().layers(0..2), to(), &["2 layers", "4 layers"]),
            (from().layers(1..5), to(), &["src_layers is 1..5", "4 layers"]),
            (from(), to().heads(1..3), &["dst_heads is 1..3"]),
            (from(), to().kv(0..u64::MAX), &["dst_kv is 0..18446744073709551615"]),
            (from().tokens(1..9), to(), &["src_tokens is 1..9", "8 tokens"]),
            (from().heads(Range { start: 2, end: 1 }), to().heads(0..0), &["src_heads is 2..1"]),
            (from(), dst.blocks(&[2, 2]), &["dst_blocks[0]", "dst_blocks[1]", "race"]),
            (from(), to().tags(&[1, 2]), &["dst_tags"]),
        ];
        for (from, to, words) in cases {
            let copies = [CacheCopy::new(src.blocks(&[7]), dst.blocks(&[7])), CacheCopy::new(from, to)];
            invalid(submit(&rig, &copies, Order::Unordered), &[words, &["copies[1]"]].concat());
        }
        rig.drain(PATIENCE).unwrap();
        dst.check("refused transfers");
    }
}

#[test]
fn a_cache_that_leaves_its_buffers_is_refused() {
    let rig = Rig::shared();
    let layout = layout_of(&Shape::dense("kv / block dim", 2, [4, 1, 2, 1, 1, 8]));
    let buffer = allocate(&rig, Tier::System, 128);
    let bind =
        |offsets: &[u64]| Cache::bind(&layout, &offsets.iter().map(|&at| (buffer.clone(), at)).collect::<Vec<_>>());
    bind(&[0, 64]).unwrap();
    invalid(bind(&[0, 65]), &["buffers[1] has 63 bytes", "needs 64"]);
    invalid(bind(&[u64::MAX, 0]), &["buffers[0]", "offset"]);
    invalid(bind(&[0]), &["1 buffers", "has 2"]);
    // SAFETY: both are refused.
    let borrow =
        |second, bytes| unsafe { Cache::borrow(&rig, &layout, &[buffer.as_ptr(), second], bytes, Default::default()) };
    invalid(borrow(std::ptr::null_mut(), 64), &["buffers[1]", "NULL"]);
    invalid(borrow(buffer.as_ptr(), 63), &["buffers[0] has 63 bytes"]);
    if has_gpu() {
        let mixed = [(buffer.clone(), 0), (allocate(&rig, Tier::Device, 64), 0)];
        invalid(Cache::bind(&layout, &mixed), &["buffers[1] is device memory"]);
    }
}

#[test]
fn a_destination_that_overlaps_itself_or_is_read_only_is_refused() {
    let context = host_context();
    let src = Pool::dense(&context, Tier::System, UNIVERSAL, TINY);
    let mut shape = src.shape.clone();
    shape.parts[4].stride -= 2;
    let overlapping = Pool::aligned(&context, Tier::System, shape);
    invalid(run(&context, src.blocks(&[0]), overlapping.blocks(&[0])), &["overlaps itself", "token"]);
    overlapping.check("an overlapping destination");

    let mut dst = Pool::dense(&context, Tier::System, UNIVERSAL, TINY);
    let sealed = borrow(&context, &src.memory, |options| options.read_only = true).unwrap();
    let cache = Cache::bind(src.cache.layout(), &[(sealed.clone(), src.starts[0])]).unwrap();
    invalid(run(&context, dst.blocks(&[0]), Side::blocks(&cache, &[0])), &["read-only"]);
    invalid(context.memset_buffer((&sealed, 0), 0, 1, Order::Unordered, &Default::default()), &["read-only"]);
    run(&context, Side::blocks(&cache, &[1]), dst.blocks(&[2])).unwrap();
    dst.expect_blocks(&src, &[1], &[2]);
    [&src, &dst].iter().for_each(|pool| pool.check("a read-only cache"));
}

#[test]
fn a_route_that_cannot_serve_is_refused_not_replaced() {
    let rig = Rig::shared();
    for tiers in tier_pairs() {
        let pair = Pair::new(&rig, tiers, TINY);
        for route in [Route::Cpu, Route::Plain, Route::Kernel, Route::Ring, Route::Staged, Route::File, Route::Remote] {
            let copy = pair.copy().route(route);
            if routes(tiers).contains(&route) {
                assert_eq!(rig.explain(&copy, Order::Unordered).unwrap().route, route);
            } else {
                refused(rig.explain(&copy, Order::Unordered), ErrorKind::Unsupported, &[&route.to_string()]);
                let copies =
                    [CacheCopy::new(pair.src.blocks(&[0]).layers(0..0), pair.dst.blocks(&[0]).layers(0..0)), copy];
                refused(
                    submit(&rig, &copies, Order::Unordered),
                    ErrorKind::Unsupported,
                    &[&route.to_string(), "demanded"],
                );
            }
        }
        pair.dst.check("refused routes");
    }
}

#[test]
fn ids_that_the_gpu_cannot_read_are_refused() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let pair = Pair::new(&rig, [Tier::Device, Tier::Pinned], TINY);
    let (pageable, device) = ([0i64; 8], allocate(&rig, Tier::Device, 64));
    let at = |offset| device.as_ptr().wrapping_add(offset).cast_const().cast();
    for (ids, count, words) in [
        (pageable.as_ptr(), 8, "pageable"),
        (std::ptr::null(), 8, "NULL"),
        (at(4), 4, "aligned"),
        (at(0), 1 << 24, "bytes at"),
        (at(0), u64::MAX, "limit"),
    ] {
        // SAFETY: the ids are refused before they are read.
        let ids = unsafe { DeviceIds::from_i64(ids, count) };
        invalid(run(&rig, pair.src.blocks(ids), pair.sides().1), &["src_blocks", words]);
    }
    let pick = Pick { on_device: true, ..Pick::blocks(0..8) };
    let listed = Listed::new(&rig, &pick);
    for route in [Route::Plain, Route::Ring] {
        let copy = CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1).route(route);
        refused(submit(&rig, &[copy], Order::Unordered), ErrorKind::Unsupported, &["ids"]);
    }
    pair.dst.check("refused ids");
}

#[test]
fn requests_past_the_limits_are_refused() {
    let context = host_context();
    let pair = Pair::new(&context, [Tier::System; 2], TINY);
    let copies = vec![pair.copy(); limits::MAX_COPIES as usize + 1];
    invalid(submit(&context, &copies, Order::Unordered), &["65537 copies", "limit"]);
    // With strides of 0, two bytes pass for a vast source.
    let vast = |axes, blocks, tokens, dim| {
        let layout = Layout::parse(axes, Dtype::BF16, Geometry { blocks, layers: 1, kv: 1, tokens, heads: 1, dim });
        Cache::bind(&layout.unwrap(), &[(pair.src.memory.clone(), 0)]).unwrap()
    };
    let (long, wide) = (vast("block@0 token@0", 4, 1 << 30, 1), vast("token@0 dim@0", 1, 1 << 16, 1 << 30));
    invalid(run(&context, Side::blocks(&long, &[0, 1]), pair.sides().1), &["2147483648 tokens", "limit"]);
    invalid(run(&context, Side::slots(&long, &[0]), pair.sides().1), &["src_slots", "limit"]);
    invalid(run(&context, Side::blocks(&wide, &[0; 4]), pair.sides().1), &["overflows"]);
    let with = |threads, staging_bytes| {
        let mut options = ContextOptions::default();
        (options.threads, options.staging_bytes) = (threads, staging_bytes);
        Context::new(None, &options)
    };
    invalid(with(u32::MAX, 0), &["threads is 4294967295"]);
    invalid(with(0, 4096), &["staging_bytes is 4096"]);
}

#[test]
fn a_null_stream_names_the_default_streams() {
    // SAFETY: NULL is refused.
    invalid(unsafe { Stream::from_raw(std::ptr::null_mut()) }, &["NULL", "LEGACY", "PER_THREAD"]);
}

#[test]
fn a_context_without_a_gpu_says_so() {
    let (rig, context) = (Rig::shared(), host_context());
    for tier in [Tier::Pinned, Tier::Device] {
        refused(context.allocate(64, tier, &Default::default()), ErrorKind::NoGpu, &[&tier.to_string(), "GPU"]);
    }
    let pair = Pair::new(&context, [Tier::System; 2], TINY);
    refused(borrow(&context, &pair.src.memory, |options| options.register = true), ErrorKind::NoGpu, &["GPU"]);
    for order in [Order::On(Stream::LEGACY), Order::After(Stream::PER_THREAD)] {
        refused(submit(&context, &[pair.copy()], order), ErrorKind::NoGpu, &["GPU"]);
    }
    invalid(context.submit(&[pair.copy()], Order::On(Stream::LEGACY), &held()), &["held"]);
    if has_gpu() {
        let device = Pool::dense(&rig, Tier::Device, ENGINE, TINY);
        refused(run(&context, device.blocks(&[0]), pair.dst.blocks(&[0])), ErrorKind::NoGpu, &["GPU 0"]);
        refused(Context::new(Some(4096), &Default::default()), ErrorKind::NoGpu, &["device is 4096"]);
    } else {
        refused(Context::new(Some(0), &Default::default()), ErrorKind::NoGpu, &["driver"]);
    }
    pair.dst.check("no GPU");
}

fn check_unusable_driver(setting: (&str, &str), words: &[&str]) {
    if !sim::present() {
        return skip("it needs the simulated driver").unwrap_or(());
    }
    in_child(&[setting], || {
        refused(Context::new(Some(0), &Default::default()), ErrorKind::NoGpu, words);
        let context = host_context();
        let mut pair = Pair::new(&context, [Tier::System; 2], TINY);
        submit(&context, &[pair.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        pair.check_arrived("without a usable driver");
    });
}

#[test]
fn an_old_driver_is_named_and_the_host_still_works() {
    check_unusable_driver(("KVFERRY_SIMGPU_VERSION", "12020"), &["12.2", "12.4"]);
}

#[test]
fn a_missing_driver_function_is_named_and_the_host_still_works() {
    check_unusable_driver(("KVFERRY_SIMGPU_HIDE", "cuLaunchKernel"), &["cuLaunchKernel"]);
}

#[test]
fn an_empty_transfer_succeeds_without_the_driver() {
    let rig = Rig::alone();
    let calls = || if sim::present() { sim::calls(None) } else { 0 };
    for tiers in tier_pairs() {
        let pair = Pair::new(&rig, tiers, TINY);
        let (before, (src, dst)) = (calls(), pair.sides());
        let none = CacheCopy::new(pair.src.blocks(&[0i32; 0]), pair.dst.blocks(&[0i64; 0]));
        let no_layers = CacheCopy::new(src.clone().layers(4..4), dst.clone().layers(0..0));
        let no_tokens = CacheCopy::new(src.tokens(3..3), dst.tokens(32..32));
        for copies in [&[][..], &[none], &[no_layers, no_tokens]] {
            for order in [Order::Unordered, Order::After(Stream::LEGACY), Order::On(Stream::LEGACY)] {
                let transfer = rig.submit(copies, order, &options(|options| options.nonblocking = true)).unwrap();
                assert_eq!((transfer.poll(), transfer.wait(None), transfer.cancel()), (Ok(true), Ok(()), Ok(())));
            }
        }
        assert_eq!(calls(), before, "{tiers:?}");
        pair.dst.check("empty transfers");
    }
}
