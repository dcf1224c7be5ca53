//! Allocating, borrowing and running out.

use std::sync::mpsc;

use kvferry::{AllocateOptions, Cache, CacheCopy, ErrorKind, Order, Side, Tier, limits};

use crate::common::driver::{Lane, raw, sim};
use crate::common::oracle::{Pick, Shape};
use crate::common::pool::{Pool, allocate, assert_same, layout_of, noise, read, run, submit, write};
use crate::common::rig::{
    MIB, PATIENCE, Rig, eventually, host_context, in_child, invalid, process_status, refused, scaled, skip, tiers,
};
use crate::support::{ENGINE, Pair, Releases, TINY, borrow, borrow_options, every_route, held, lend, mebibytes};

fn allocate_options(alignment: u64, numa_node: Option<u32>) -> AllocateOptions {
    let mut options = AllocateOptions::default();
    (options.alignment, options.numa_node) = (alignment, numa_node);
    options
}

#[test]
fn allocations_have_their_size_and_alignment() {
    let rig = Rig::shared();
    for &tier in tiers() {
        for (alignment, bytes) in [(0, 1), (1, 4097), (64, 100), (1 << 16, 70_000), (8 * MIB, 2 * MIB + 1)] {
            let buffer = rig.allocate(bytes, tier, &allocate_options(alignment, None)).unwrap();
            assert_eq!(
                (buffer.tier(), buffer.bytes(), buffer.device()),
                (tier, bytes, (tier == Tier::Device).then_some(0))
            );
            assert!((buffer.as_ptr() as u64).is_multiple_of(alignment.max(256)), "{buffer:?}");
            assert!(tier == Tier::Device || read(&buffer, 0, bytes).iter().all(|&byte| byte == 0));
            let data = noise(bytes as usize);
            write(&buffer, 0, &data);
            assert_same(&read(&buffer, 0, bytes), &data, tier);
        }
        let layout = layout_of(&Shape::dense(ENGINE, 1, [3, 3, 1, 1, 1, 33]));
        let cache = Cache::allocate(&rig, &layout, tier, &allocate_options(8192, None)).unwrap();
        let starts = [0, 1, 2].map(|layer| cache.locate(0, layer, 0).unwrap() as u64);
        assert!(starts.iter().all(|start| start.is_multiple_of(8192)) && starts.is_sorted_by(|a, b| a < b));
        invalid(rig.allocate(0, tier, &Default::default()), &["size is 0"]);
        invalid(rig.allocate(u64::MAX, tier, &Default::default()), &["size is 18446744073709551615"]);
        invalid(rig.allocate(64, tier, &allocate_options(48, None)), &["alignment is 48"]);
        invalid(Cache::allocate(&rig, &layout, tier, &allocate_options(1 << 63, None)), &[]);
        refused(
            rig.allocate(limits::MAX_BYTES, tier, &Default::default()),
            ErrorKind::OutOfMemory,
            &["281474976710656"],
        );
    }
    invalid(rig.allocate(64, Tier::File, &Default::default()), &["tier is file"]);
}

#[test]
fn host_memory_is_bound_to_its_numa_node() {
    let rig = Rig::shared();
    for &tier in tiers() {
        let on = |node| rig.allocate(MIB, tier, &allocate_options(0, Some(node)));
        invalid(on(u32::MAX), &["numa_node"]);
        if tier == Tier::Device {
            continue;
        }
        let (mut mode, mut mask) = (0i32, [0u64; 16]);
        // SAFETY: the kernel writes the mode, and no more of the mask than it is told there is.
        let mut policy = |address: *mut u8, flags: u64| unsafe {
            let done =
                libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, mask.as_mut_ptr(), 1024u64, address, flags);
            (done == 0).then_some((mode, mask[0]))
        };
        const AT_ADDRESS: u64 = 2;
        const ALLOWED: u64 = 4;
        let Some((_, allowed)) = policy(std::ptr::null_mut(), ALLOWED) else {
            return skip("this process may not set NUMA policies").unwrap_or(());
        };
        let buffer = on(allowed.trailing_zeros()).unwrap();
        assert_eq!(policy(buffer.as_ptr(), AT_ADDRESS), Some((libc::MPOL_BIND, 1 << allowed.trailing_zeros())));
        invalid(on(1023), &["numa_node is 1023"]);
    }
}

#[test]
fn host_allocations_ask_for_huge_pages() {
    if !std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists() {
        return skip("the kernel has no huge pages").unwrap_or(());
    }
    let buffer = allocate(&host_context(), Tier::System, 6 * MIB + 4096);
    let (address, maps) = (buffer.as_ptr() as u64, std::fs::read_to_string("/proc/self/smaps").unwrap());
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?).contains(&address))
    };
    let flags = maps.lines().skip_while(|line| holds(line) != Some(true)).find(|line| line.starts_with("VmFlags"));
    assert!(address.is_multiple_of(2 * MIB) && flags.unwrap().contains(" hg"), "{buffer:?} has {flags:?}");
}

#[test]
fn pinned_memory_is_not_rounded_up() {
    in_child(&[], || {
        let Some(rig) = Rig::shared().gpu() else { return };
        drop(allocate(&rig, Tier::Pinned, 64 * MIB));
        let (bytes, before) = (scaled(1024, 256) * MIB + 4096, process_status("VmRSS"));
        let _buffer = allocate(&rig, Tier::Pinned, bytes);
        let grown = (process_status("VmRSS") - before) * 1024;
        assert!(grown.abs_diff(bytes) <= bytes / 100, "{bytes} bytes took {grown}");
    });
}

#[test]
fn any_range_of_any_buffer_can_be_set() {
    let rig = Rig::shared();
    for &tier in tiers() {
        let mut pool = Pool::dense(&rig, tier, ENGINE, mebibytes(1));
        let set = |offset, bytes| {
            rig.memset_buffer((&pool.memory, offset), 0xa5, bytes, Order::Unordered, &Default::default())
        };
        for (offset, bytes) in [(0, 0), (1, 1), (7, 4099), (8192, 900_000)] {
            set(offset, bytes).unwrap().wait(PATIENCE).unwrap();
            pool.mirror[offset as usize..(offset + bytes) as usize].fill(0xa5);
        }
        invalid(set(1, pool.memory.bytes()), &["offset 1"]);
        invalid(set(u64::MAX, 2), &["offset"]);
        pool.check("memset");
    }
}

#[test]
fn a_pointer_is_taken_for_what_it_is_and_a_false_claim_is_refused() {
    let rig = Rig::shared();
    let releases = Releases::default();
    for &tier in tiers() {
        let memory = allocate(&rig, tier, 2 * MIB);
        assert_eq!(borrow(&rig, &memory, |_| {}).unwrap().tier(), tier);
        for &claim in tiers() {
            let before = releases.count();
            let borrowed = borrow(&rig, &memory, |options| {
                options.tier = Some(claim);
                options.release = Some(Box::new(releases.callback()));
            });
            let true_enough = claim == tier || (claim, tier) == (Tier::System, Tier::Pinned);
            match true_enough {
                true => assert_eq!(borrowed.map(|buffer| buffer.tier()), Ok(claim)),
                false => invalid(borrowed, &[&format!("claimed to be {claim}"), &format!("are {tier}")]),
            }
            assert_eq!(releases.count() - before, usize::from(true_enough));
        }
        // SAFETY: each is refused.
        let raw = |pointer, bytes| unsafe { rig.borrow(pointer, bytes, Default::default()) };
        invalid(raw(std::ptr::null_mut(), 8), &["NULL"]);
        invalid(raw(memory.as_ptr(), 0), &["size is 0"]);
        invalid(raw(memory.as_ptr(), u64::MAX), &["overflows"]);
        invalid(raw(memory.as_ptr(), 1 << 46), &["70368744177664 bytes"]);
        if tier != Tier::System {
            invalid(borrow(&rig, &memory, |options| options.register = true), &["already"]);
        }
    }
}

#[test]
fn registered_memory_is_pinned_only_while_it_is_borrowed() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let memory = allocate(&rig, Tier::System, MIB);
    let tier = || borrow(&rig, &memory, |_| {}).unwrap().tier();
    // SAFETY: the memory outlives the result.
    let register = |offset, bytes| unsafe {
        rig.borrow(memory.as_ptr().add(offset), bytes, borrow_options(|options| options.register = true))
    };
    let whole = register(0, MIB).unwrap();
    assert_eq!((whole.tier(), tier()), (Tier::Pinned, Tier::Pinned));
    drop(whole);
    let half = register(0, MIB / 2).unwrap();
    invalid(borrow(&rig, &memory, |options| options.tier = Some(Tier::Pinned)), &["in part"]);
    assert_eq!(tier(), Tier::System);
    drop(half);
    let mut unaligned =
        Pool::over(register(100, 40_001).unwrap(), Shape::dense(ENGINE, 2, TINY), vec![1, 8193, 16_385, 24_577]);
    let src = Pool::dense(&rig, Tier::Device, ENGINE, TINY);
    crate::common::pool::copy_and_check(&rig, &src, &mut unaligned, [Pick::blocks(0..8), Pick::blocks(0..8)]);
}

#[test]
fn a_failed_third_registration_is_rolled_back() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let (memory, releases) = (allocate(&rig, Tier::System, 5 << 16), Releases::default());
    // SAFETY: the memory outlives the result.
    let piece = |index: usize, register| unsafe {
        rig.borrow(memory.as_ptr().add(index << 16), 1 << 16, borrow_options(|options| options.register = register))
    };
    let in_pieces = || {
        borrow(&rig, &memory, |options| {
            (options.register, options.register_piece_bytes) = (true, 1 << 16);
            options.release = Some(Box::new(releases.callback()));
        })
    };
    // The driver refuses to register a page twice.
    let obstacle = piece(2, true).unwrap();
    refused(in_pieces(), ErrorKind::Cuda, &["pinning"]);
    drop(obstacle);
    assert_eq!([0, 1, 2, 3, 4].map(|index| piece(index, false).unwrap().tier()), [Tier::System; 5]);
    assert_eq!(releases.count(), 0);
    assert_eq!(in_pieces().unwrap().tier(), Tier::Pinned);
}

#[test]
fn a_transfer_keeps_its_caches_and_releases_each_once_before_it_ends() {
    let _rig = Rig::shared();
    let context = crate::common::rig::context(|_| {});
    let mut waiting = Vec::new();
    for (tiers, route) in every_route() {
        let (pair, releases) = (Pair::new(&context, tiers, TINY), Releases::default());
        let [src, dst] = [&pair.src, &pair.dst].map(|pool| lend(&context, pool, releases.callback()));
        let copy = CacheCopy::new(Side::blocks(&src, &pair.ids[0]), Side::blocks(&dst, &pair.ids[1])).route(route);
        waiting.push((context.submit(&[copy], Order::Unordered, &held()).unwrap(), pair, releases, route));
    }
    drop(context);
    for (transfer, mut pair, releases, route) in waiting {
        assert_eq!(releases.count(), 0, "{route}");
        transfer.ready(0, None).unwrap();
        transfer.wait(PATIENCE).unwrap();
        assert_eq!(releases.count(), 2, "{route}");
        pair.check_arrived(route);
    }
}

#[test]
fn a_forgotten_transfer_releases_its_memory_where_the_driver_may_be_called() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let (mut pair, lane) = (Pair::new(&rig, [Tier::Device, Tier::Pinned], TINY), Lane::new());
    let (sender, released) = mpsc::channel();
    let dst = lend(&rig, &pair.dst, move || {
        let query = || raw!(cuStreamQuery(1 => usize) -> u32);
        sender.send(crate::common::driver::entered(query)).unwrap();
    });
    run(&rig, pair.src.blocks(&[0, 1]), Side::blocks(&dst, &[0, 1])).unwrap();
    let gate = lane.gate();
    drop(submit(&rig, &[CacheCopy::new(pair.sides().0, Side::blocks(&dst, &pair.ids[1]))], Order::On(lane.stream())));
    drop(dst);
    assert!(released.recv_timeout(std::time::Duration::from_millis(20)).is_err(), "released while in use");
    gate.open();
    assert_eq!(released.recv_timeout(PATIENCE.unwrap()), Ok(0));
    pair.check_arrived("a forgotten transfer");
}

#[test]
fn a_release_callback_may_submit_free_the_context_or_panic() {
    let context = host_context();
    let (pair, inner) =
        (Pair::new(&context, [Tier::System; 2], mebibytes(4)), Pair::new(&context, [Tier::System; 2], TINY));
    let (last, releases) = (context.clone(), Releases::default());
    let count = releases.callback();
    let src = lend(&context, &pair.src, move || {
        let mut inner = inner;
        submit(&last, &[inner.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        inner.check_arrived("from a callback");
        drop(last);
        count();
        std::panic::resume_unwind(Box::new(()));
    });
    let copy = CacheCopy::new(Side::blocks(&src, &pair.ids[0]), pair.sides().1);
    let transfer = context.submit(&[copy], Order::Unordered, &held()).unwrap();
    drop((src, context));
    transfer.ready(0, None).unwrap();
    transfer.wait(PATIENCE).unwrap();
    eventually("the callback ran", || releases.count() == 1);
}

#[test]
fn without_address_space_allocations_and_threads_fail_cleanly() {
    in_child(&[], || {
        let context = host_context();
        let mut pair = Pair::new(&context, [Tier::System; 2], mebibytes(4));
        let limit = |bytes| {
            let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
            // SAFETY: the kernel reads one local.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
        };
        limit(process_status("VmSize") * 1024 + MIB);
        let allocated = context.allocate(8 * MIB, Tier::System, &Default::default());
        let end = submit(&context, &[pair.copy()], Order::Unordered).and_then(|transfer| transfer.wait(PATIENCE));
        limit(libc::RLIM_INFINITY);
        refused(allocated, ErrorKind::OutOfMemory, &["8388608 bytes"]);
        assert!(end.as_ref().is_err_and(|error| error.message().contains("thread")), "{end:?}");
        submit(&context, &[pair.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        pair.check_arrived("once there is memory again");
    });
}

#[test]
fn a_transfer_whose_staging_cannot_be_had_is_refused() {
    let Some(rig) = Rig::alone().simulated() else { return };
    let mut pair = Pair::new(&rig, [Tier::System, Tier::Device], TINY);
    sim::fail(Some(c"cuMemHostRegister"), 1, 2, false);
    refused(submit(&rig, &[pair.copy()], Order::Unordered), ErrorKind::OutOfMemory, &["staging"]);
    assert!(sim::recover());
    pair.dst.check("a refused transfer");
    submit(&rig, &[pair.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
    pair.check_arrived("once there is memory again");
}

#[test]
fn a_kernel_takes_the_place_of_a_ring_that_cannot_be_had() {
    let Some(rig) = Rig::alone().simulated() else { return };
    for tiers in [[Tier::Pinned, Tier::Device], [Tier::Device, Tier::Pinned]] {
        let mut pair = Pair::of(&rig, tiers, [crate::support::UNIVERSAL; 2], TINY);
        sim::fail(Some(c"cuMemAlloc"), 1, 2, false);
        submit(&rig, &[pair.copy().route(kvferry::Route::Ring)], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        assert!(sim::recover());
        pair.check_arrived(tiers);
    }
}
