//! Completion queues.

use std::os::fd::AsRawFd;
use std::time::Duration;

use kvferry::{CompletionQueue, ErrorKind, Order, Tier};

use crate::common::pool::submit;
use crate::common::rig::{PATIENCE, Rig, host_context, in_child, invalid};
use crate::support::{Pair, TINY, every_route, held};

const NOW: Option<Duration> = Some(Duration::ZERO);

fn is_readable(queue: &CompletionQueue, milliseconds: i32) -> bool {
    let mut watched = libc::pollfd { fd: queue.fd().unwrap().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one entry.
    unsafe { libc::poll(&mut watched, 1, milliseconds) == 1 }
}

fn reap(queue: &CompletionQueue, capacity: usize, timeout: Option<Duration>) -> Vec<(u64, Option<ErrorKind>)> {
    queue.reap(capacity, timeout).unwrap().iter().map(|each| (each.token, each.status)).collect()
}

#[test]
fn a_completion_comes_on_every_route_when_the_blocks_are_there() {
    let (rig, queue) = (Rig::shared(), CompletionQueue::new().unwrap());
    for (token, (tiers, route)) in (u64::MAX - 100..).zip(every_route()) {
        let mut pair = Pair::new(&rig, tiers, TINY);
        // Nobody keeps the handle, or polls.
        queue.watch(&submit(&rig, &[pair.copy().route(route)], Order::Unordered).unwrap(), None, token).unwrap();
        assert!(is_readable(&queue, 60_000));
        assert_eq!(reap(&queue, 8, NOW), [(token, None)]);
        pair.check_arrived(route);
    }
}

#[test]
fn each_stage_completes_with_its_own_token_and_status() {
    let (rig, queue) = (Rig::shared(), CompletionQueue::new().unwrap());
    for (tiers, route) in every_route() {
        let pair = Pair::new(&rig, tiers, TINY);
        let transfer = rig.submit(&[pair.copy().route(route).by_layer()], Order::Unordered, &held()).unwrap();
        for (stage, token) in [(None, 100), (Some(0), 10), (Some(3), 13)] {
            queue.watch(&transfer, stage, token).unwrap();
        }
        invalid(queue.watch(&transfer, Some(4), 14), &["stage", "4"]);
        assert_eq!(reap(&queue, 8, Some(Duration::from_millis(1))), []);
        transfer.ready(0, None).unwrap();
        assert_eq!(reap(&queue, 8, PATIENCE), [(10, None)], "{route}");
        drop(transfer);
        for token in [13, 100] {
            assert_eq!(reap(&queue, 1, PATIENCE), [(token, Some(ErrorKind::Cancelled))], "{route}");
        }
    }
}

#[test]
fn the_descriptor_is_readable_until_the_last_completion_is_reaped() {
    let (context, queue) = (host_context(), CompletionQueue::new().unwrap());
    let pair = Pair::new(&context, [Tier::System; 2], TINY);
    let transfer = submit(&context, &[pair.copy()], Order::Unordered).unwrap();
    transfer.wait(PATIENCE).unwrap();
    assert!(!is_readable(&queue, 0));
    for token in [7, 7, 8] {
        queue.watch(&transfer, None, token).unwrap();
    }
    invalid(queue.reap(0, NOW), &["capacity is 0"]);
    assert_eq!((reap(&queue, 2, NOW), is_readable(&queue, 0)), (vec![(7, None); 2], true));
    assert_eq!((reap(&queue, usize::MAX, NOW), is_readable(&queue, 0)), (vec![(8, None)], false));
}

#[test]
fn threads_that_watch_and_reap_at_once_get_each_token_once() {
    const EACH: u64 = 200;
    let (rig, queue) = (Rig::shared(), CompletionQueue::new().unwrap());
    let (context, queue) = (&rig.context, &queue);
    let mut tokens: Vec<u64> = std::thread::scope(|scope| {
        for thread in 0..3 {
            scope.spawn(move || {
                let pair = Pair::new(context, [Tier::System; 2], TINY);
                for token in thread * EACH..(thread + 1) * EACH {
                    let transfer = context.submit(&[pair.copy()], Order::Unordered, &held()).unwrap();
                    queue.watch(&transfer, (token % 2 == 0).then_some(0), token).unwrap();
                    transfer.ready(0, None).unwrap();
                    transfer.wait(PATIENCE).unwrap();
                }
            });
        }
        let reaper = move || Vec::from_iter((0..EACH).map(|_| reap(queue, 1, PATIENCE)[0].0));
        [(); 3].map(|()| scope.spawn(reaper)).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    tokens.sort_unstable();
    assert_eq!((tokens, is_readable(queue, 0)), (Vec::from_iter(0..3 * EACH), false));
}

#[test]
fn a_queue_takes_one_descriptor_and_can_go_before_its_transfers() {
    in_child(&[], || {
        let context = host_context();
        let mut pair = Pair::new(&context, [Tier::System; 2], TINY);
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (before, queue) = (descriptors(), CompletionQueue::new().unwrap());
        let transfer = context.submit(&[pair.copy()], Order::Unordered, &held()).unwrap();
        for token in 0..5000 {
            queue.watch(&transfer, None, token).unwrap();
        }
        assert_eq!(descriptors(), before + 1);
        drop(queue);
        assert_eq!(descriptors(), before);
        transfer.ready(0, None).unwrap();
        transfer.wait(PATIENCE).unwrap();
        pair.check_arrived("after its queue");
    });
}
