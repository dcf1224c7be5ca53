//! The rules for a guest in someone else's process.

use std::io::Read;

use kvferry::{Cache, ErrorKind, Layout, Order, Side, Tier};

use crate::common::driver::{Lane, current_context, entered, raw, sim};
use crate::common::pool::submit;
use crate::common::rig::{PATIENCE, Rig, context, eventually, host_context, in_child, process_status};
use crate::support::{Pair, TINY, every_route, held, mebibytes};

/// Takes every route to success, refusal and cancellation, with `between` run after each call.
fn tour(between: impl Fn()) {
    let context = context(|_| {});
    between();
    let lane = context.device().map(|_| Lane::new());
    for (tiers, route) in every_route() {
        let pair = Pair::new(&context, tiers, [2, 2, 2, 2, 2, 8]);
        between();
        for order in lane.iter().map(|lane| Order::On(lane.stream())).chain([Order::Unordered]) {
            let transfer = submit(&context, &[pair.copy().route(route)], order).unwrap();
            between();
            transfer.wait(PATIENCE).unwrap();
            submit(&context, &[pair.copy(), pair.copy()], order).unwrap_err();
            between();
        }
        context.submit(&[pair.copy()], Order::Unordered, &held()).unwrap().cancel().unwrap();
        drop(pair);
        between();
    }
    drop(context);
    between();
}

#[test]
fn the_callers_current_context_and_capture_mode_are_unchanged() {
    let Some(_rig) = Rig::alone().gpu() else { return };
    let exchange = |mut mode: u32| {
        assert_eq!(raw!(cuThreadExchangeStreamCaptureMode(&mut mode => *mut u32) -> u32), 0);
        mode
    };
    let unchanged = || {
        let before = current_context();
        exchange(1);
        tour(|| assert_eq!((current_context(), exchange(1)), (before, 1)));
        exchange(0);
        before
    };
    assert_eq!(unchanged(), 0);
    assert_ne!(entered(unchanged), 0);
    assert_eq!(current_context(), 0);
    if sim::present() {
        assert_eq!(sim::calls(Some(c"cuCtxSynchronize")), 0);
    }
}

#[test]
fn nothing_is_printed_and_no_signal_handler_is_installed() {
    let handlers = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let mask =
            |field| status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(field)?.trim(), 16).ok());
        // The C library claims two real-time signals with the first thread.
        ["SigCgt:", "SigIgn:"].map(|field| mask(field).map(|mask| mask as u32 & 0x7fff_ffff))
    };
    let output = in_child(&[], || {
        // The driver's own handlers are not the library's.
        drop(crate::common::driver::has_gpu().then(Lane::new));
        let before = handlers();
        print!("<<");
        tour(|| {});
        println!(">>");
        assert_eq!(handlers(), before);
    });
    if let Some(output) = output {
        assert!(String::from_utf8_lossy(&output.stdout).contains("<<>>") && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn threads_come_with_a_context_keep_to_its_count_and_go_with_it() {
    in_child(&[], || {
        let before = process_status("Threads");
        let geometry = kvferry::Geometry { blocks: 1, layers: 1, kv: 1, tokens: 1, heads: 1, dim: 1 };
        Layout::parse("nhd", kvferry::Dtype::U8, geometry).unwrap();
        assert_eq!(process_status("Threads"), before);
        // SAFETY: the set is a local, and names the core that this thread is on.
        unsafe {
            let mut one: libc::cpu_set_t = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
        }
        let mut options = kvferry::ContextOptions::default();
        // By default there is a thread for each core of the affinity mask.
        for (threads, expected) in [(0, 1), (3, 3)] {
            options.threads = threads;
            let context = kvferry::Context::new(None, &options).unwrap();
            let pair = Pair::new(&context, [Tier::System; 2], mebibytes(16));
            submit(&context, &[pair.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
            assert_eq!(process_status("Threads") - before, expected);
            drop(context);
            eventually("the threads are gone", || process_status("Threads") == before);
        }
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("libcuda"), "a context without a GPU loaded the driver");
    });
}

#[test]
fn a_forked_child_is_refused_the_parents_context_and_may_make_its_own() {
    in_child(&[], || {
        let context = host_context();
        let mut pair = Pair::new(&context, [Tier::System; 2], TINY);
        let transfer = context.submit(&[pair.copy()], Order::Unordered, &held()).unwrap();
        // SAFETY: the harness's one other thread is waiting for this one, and holds no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let old = [
                submit(&context, &[pair.copy()], Order::Unordered).map(drop),
                transfer.wait(None),
                context.drain(None),
            ];
            let refused =
                old.into_iter().all(|result| result.is_err_and(|error| error.kind() == ErrorKind::Unsupported));
            drop((transfer, context));
            let new =
                submit(&host_context(), &[pair.copy()], Order::Unordered).and_then(|transfer| transfer.wait(PATIENCE));
            // SAFETY: it only ends the child.
            unsafe { libc::_exit(i32::from(!refused) + 2 * i32::from(new.is_err())) };
        }
        let mut status = -1;
        // SAFETY: the kernel writes one local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        transfer.ready(0, None).unwrap();
        transfer.wait(PATIENCE).unwrap();
        pair.check_arrived("in the parent");
    });
}

#[test]
fn pinned_memory_stays_with_the_parent_of_a_fork() {
    in_child(&[], || {
        let Some(rig) = Rig::shared().gpu() else { return };
        let mut pair = Pair::new(&rig, [Tier::Pinned, Tier::Device], TINY);
        let (pinned, cache) = (pair.src.memory.clone(), pair.src.cache.clone());
        let (mut reader, writer) = std::io::pipe().unwrap();
        // SAFETY: the child uses nothing that another thread may hold.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let (own, options) = (host_context(), Default::default());
            let attempts = [
                own.checksum(&Side::blocks(&cache, &[0]), Order::Unordered).map(drop),
                own.memset_buffer((&pinned, 0), 1, 1, Order::Unordered, &options).map(drop),
                Cache::bind(cache.layout(), &vec![(pinned.clone(), 0); cache.layout().buffer_count() as usize])
                    .map(drop),
            ];
            let refused = attempts.iter().all(|result| result.as_ref().is_err_and(|e| e.to_string().contains("fork")));
            // The address is free for the child's own use, which freeing the parent's memory must not disturb.
            let (access, flags) =
                (libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE);
            // SAFETY: it replaces no mapping.
            let page = unsafe { libc::mmap(pinned.as_ptr().cast(), 1, access, flags, -1, 0) };
            drop((pair, cache, pinned, writer));
            // SAFETY: `msync` only asks whether the page is mapped.
            let lost = page != libc::MAP_FAILED && unsafe { libc::msync(page, 1, libc::MS_ASYNC) } != 0;
            _ = reader.read(&mut [0]);
            // SAFETY: it only ends the child.
            unsafe { libc::_exit(i32::from(!refused) + 2 * i32::from(lost)) };
        }
        pair.src.scramble();
        submit(&rig, &[pair.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        pair.check_arrived("beside a living child");
        drop(writer);
        let mut status = -1;
        // SAFETY: the kernel writes one local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    });
}
