//! Reads, writes and notifications through NIXL.

use std::time::Duration;

use kvferry::remote::{self, Access, Agent, MAX_MESSAGE_BYTES};
use kvferry::{Cache, CacheCopy, Context, Dtype, ErrorKind, Layout, Order, Pattern, Side, Tier, TransferOptions};

use crate::model::{LAYOUTS, Shape, after_copy, apply};
use crate::peer::{Kind, Peer, Request, is_rerun, rerun};
use crate::pools::{assert_holds_first_contents, assert_refuses_writes, exchange};
use crate::{PATIENCE, agent, assert_fails, copy, gpu, host, submit};

/// Random ranges and ids between `far` and a local cache of another layout, block size and head count, both ways.
fn exchange_at_random(context: &Context, agent: &Agent, peer: &Peer, far: &Shape, tier: Tier, rounds: usize) {
    let imported = peer.export(far, Kind::Served, Access::Writable).import(context, Some(agent)).unwrap();
    let (mut random, mut theirs) = (fastrand::Rng::with_seed(far.seed), far.contents());
    let [blocks, layers, kv, tokens, heads, dim] = far.extents;
    for _ in 0..rounds {
        let per_block = random.choice([4, 12, 16, 64]).unwrap();
        let mut up_to = |most| if random.bool() { most } else { random.usize(1..=most) };
        let count = [layers, kv, blocks * tokens, heads].map(&mut up_to);
        let extents = [count[2].div_ceil(per_block) + 1, layers, kv, per_block, count[3] + random.usize(..2), dim];
        let near = Shape::new(random.choice(LAYOUTS).unwrap(), extents, random.u64(..));
        let (local, mut ours) = (near.allocate(context, tier), near.contents());

        let (there, here) = (far.random_pick(count, &mut random), near.random_pick(count, &mut random));
        copy(context, there.of(&imported), here.of(&local)).unwrap();
        apply((far, &there, &theirs), (&near, &here, &mut ours));
        assert!(near.read(context, &local) == ours, "from {far:?} {there:?} to {near:?} {here:?}");

        let (there, here) = (far.random_pick(count, &mut random), near.random_pick(count, &mut random));
        copy(context, here.of(&local), there.of(&imported)).unwrap();
        apply((&near, &here, &ours), (far, &there, &mut theirs));
        assert!(peer.dump() == theirs, "from {near:?} {here:?} to {far:?} {there:?}");
    }
}

fn seeds() -> impl Iterator<Item = u64> {
    std::env::var("KVFERRY_SEED").map_or(1, |seed| seed.parse().unwrap())..
}

#[test]
fn layouts_head_ranges_and_block_sizes_may_differ() {
    let Some(agent) = agent(None) else { return };
    let peer = Peer::start();
    for (axes, seed) in LAYOUTS.into_iter().zip(seeds()) {
        exchange_at_random(&host(), &agent, &peer, &Shape::new(axes, [5, 3, 2, 8, 4, 32], seed), Tier::System, 6);
    }
}

#[test]
fn copies_and_single_blocks_larger_than_a_slot_arrive() {
    let Some(agent) = agent(None) else { return };
    let peer = Peer::start();
    let shapes = [
        (0, [2, 9, 2, 16, 8, 256]),
        (1, [12, 3, 2, 16, 4, 256]),
        (2, [2, 1, 2, 150, 2, 2048]),
        (3, [3, 5, 2, 16, 8, 512]),
    ];
    for ((layout, extents), seed) in shapes.into_iter().zip(seeds()) {
        exchange_at_random(&host(), &agent, &peer, &Shape::new(LAYOUTS[layout], extents, seed), Tier::System, 3);
    }
}

#[test]
fn blocks_cross_between_a_peer_and_the_gpu() {
    let (Some(context), Some(agent)) = (gpu(), agent(None)) else { return };
    let (peer, far) = (Peer::start(), Shape::new(LAYOUTS[1], [12, 3, 2, 16, 4, 128], 1));
    exchange_at_random(&context, &agent, &peer, &far, Tier::Device, 3);
}

#[test]
fn copies_by_layer_go_from_and_to_a_peer_held_or_not() {
    let Some(agent) = agent(None) else { return };
    let (peer, far) = (Peer::start(), Shape::new(LAYOUTS[0], [8, 6, 2, 16, 8, 256], 1));
    let near = Shape::new(LAYOUTS[1], far.extents, 2);
    let (there, here) = (far.blocks([5, 0, 7, 2, 3]), near.blocks([1, 2, 6, 0, 4]));
    for (context, tier) in [(host(), Tier::System)].into_iter().chain(gpu().map(|context| (context, Tier::Device))) {
        for (reads, held) in [(true, false), (true, true), (false, false), (false, true)] {
            let imported = peer.export(&far, Kind::Served, Access::Writable).import(&context, Some(&agent)).unwrap();
            let (local, mut options) = (near.allocate(&context, tier), TransferOptions::default());
            options.held = held;
            let (theirs, ours) = (there.of(&imported), here.of(&local));
            let copy = if reads { CacheCopy::new(theirs, ours) } else { CacheCopy::new(ours, theirs) };
            let transfer = context.submit(&[copy.by_layer()], Order::Unordered, &options).unwrap();
            for layer in 0..6 {
                if held {
                    transfer.ready(layer, None).unwrap();
                }
                transfer.wait_stage(layer, PATIENCE).unwrap();
            }
            transfer.wait(PATIENCE).unwrap();
            match reads {
                true => {
                    assert!(near.read(&context, &local) == after_copy(&far, &there, &near, &here), "{tier}, {held}")
                }
                false => assert!(peer.dump() == after_copy(&near, &here, &far, &there), "{tier}, {held}"),
            }
        }
    }
}

#[test]
fn a_peer_serves_device_memory() {
    let (Some(context), Some(agent)) = (gpu(), agent(None)) else { return };
    if crate::device::is_simulated() {
        return eprintln!("skipped: UCX needs a real driver to serve device memory");
    }
    let (peer, far) = (Peer::start(), Shape::small(LAYOUTS[1], 1));
    let imported = peer.export(&far, Kind::ServedFromGpu, Access::Writable).import(&context, Some(&agent)).unwrap();
    exchange(&context, &peer, &far, &imported, Tier::Device);
}

#[test]
fn a_remote_cache_is_checked_and_cast_but_not_filled_addressed_or_passed_on() {
    let Some(agent) = agent(None) else { return };
    let (context, peer, far) = (host(), Peer::start(), Shape::small(LAYOUTS[1], 2));
    let descriptor = peer.export(&far, Kind::Served, Access::Writable);
    assert_fails(descriptor.import(&context, None), ErrorKind::InvalidArgument, "the import needs one");
    let (imported, twin) = (descriptor.import(&context, Some(&agent)).unwrap(), far.allocate(&context, Tier::System));
    let sums = |cache| context.checksum(&Side::blocks(cache, &[6, 1]).heads(1..3), Order::Unordered).unwrap();
    assert_eq!(sums(&imported), sums(&twin));

    let wide = Layout::parse(LAYOUTS[1], Dtype::F32, far.layout().geometry()).unwrap();
    let (wide, all) = (Cache::allocate(&context, &wide, Tier::System, &Default::default()).unwrap(), far.blocks(0..8));
    let cast = CacheCopy::new(all.of(&imported), all.of(&wide)).cast(&[]);
    context.submit(&[cast], Order::Unordered, &Default::default()).unwrap().wait(PATIENCE).unwrap();
    let contents = far.contents();
    // SAFETY: the buffers lie end to end, and hold this many elements.
    let floats = unsafe { std::slice::from_raw_parts(wide.locate(0, 0, 0).unwrap().cast::<f32>(), contents.len()) };
    for (found, expected) in floats.iter().zip(contents.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16))) {
        assert!(*found == expected || found.is_nan() && expected.is_nan());
    }

    let (one, other) = (Side::blocks(&imported, &[0]), Side::blocks(&imported, &[1]));
    let fill = context.fill(&one, Pattern::Constant(0), Order::Unordered, &Default::default());
    assert_fails(fill, ErrorKind::Unsupported, "a remote cache cannot be filled");
    assert_fails(imported.locate(0, 0, 0), ErrorKind::Unsupported, "a remote cache cannot be addressed");
    assert_fails(copy(&context, one, other), ErrorKind::Unsupported, "go through memory");
    assert_fails(remote::export(&imported, None, Access::ReadOnly), ErrorKind::Unsupported, "cannot be exported");
    assert!(peer.dump() == contents);
}

#[test]
fn a_read_only_import_refuses_writes() {
    let Some(agent) = agent(None) else { return };
    let (context, peer, far) = (host(), Peer::start(), Shape::small(LAYOUTS[0], 3));
    let imported = peer.export(&far, Kind::Served, Access::ReadOnly).import(&context, Some(&agent)).unwrap();
    assert_refuses_writes(&context, &peer, &far, &imported);
}

#[test]
fn two_agents_import_from_each_other_more_than_once() {
    let (Some(left), Some(right), context) = (agent(None), agent(None), host()) else { return };
    for (seed, (from, to)) in (0..).zip([(&left, &right), (&right, &left), (&left, &right)]) {
        let shape = Shape::small(LAYOUTS[2], seed);
        let cache = shape.allocate(&context, Tier::System);
        for access in [Access::ReadOnly, Access::Writable] {
            let export = remote::export(&cache, Some(from), access).unwrap();
            assert_holds_first_contents(
                &context,
                &shape,
                &remote::import(&context, Some(to), export.bytes(), &[]).unwrap(),
            );
            assert_fails(
                remote::import(&context, Some(from), export.bytes(), &[]),
                ErrorKind::InvalidArgument,
                "itself",
            );
        }
    }
}

#[test]
fn a_notification_follows_its_transfer_and_says_how_it_ended() {
    let Some(agent) = agent(None) else { return };
    let (context, peer, far) = (host(), Peer::start(), Shape::small(LAYOUTS[0], 4));
    let imported = peer.export(&far, Kind::Served, Access::Writable).import(&context, Some(&agent)).unwrap();
    let (near, all) = (Shape::small(LAYOUTS[0], 5), far.blocks(0..8));
    let local = near.allocate(&context, Tier::System);
    let mut held = kvferry::TransferOptions::default();
    held.held = true;
    let hold =
        || context.submit(&[CacheCopy::new(all.of(&local), all.of(&imported))], Order::Unordered, &held).unwrap();

    let (write, cancelled) = (hold(), hold());
    remote::notify(&imported, Some(&write), b"written").unwrap();
    remote::notify(&imported, Some(&cancelled), b"\0given up").unwrap();
    remote::notify(&imported, None, b"").unwrap();
    assert_eq!(peer.ask(Request::Receive).bytes, b"\x01");
    cancelled.cancel().unwrap();
    assert_eq!(peer.ask(Request::Receive).bytes, b"\0\0given up");
    write.ready(0, None).unwrap();
    assert_eq!(peer.ask(Request::Receive).bytes, b"\x01written");
    assert!(peer.dump() == near.contents());

    assert_fails(remote::notify(&imported, None, &[0; MAX_MESSAGE_BYTES + 1]), ErrorKind::InvalidArgument, "the limit");
    assert_fails(remote::notify(&local, None, b""), ErrorKind::InvalidArgument, "system memory");
    assert_fails(agent.receive(Some(Duration::from_millis(5))), ErrorKind::Timeout, "no notification");

    let read = submit(&context, all.of(&imported), all.of(&local)).unwrap();
    remote::notify(&imported, Some(&read), &[7; MAX_MESSAGE_BYTES]).unwrap();
    drop((read, imported, agent));
    assert_eq!(peer.ask(Request::Receive).bytes[1..], [7; MAX_MESSAGE_BYTES], "every handle was freed early");
}

#[test]
fn a_device_that_does_not_exist_is_named() {
    let Some(_nixl) = agent(None) else { return };
    assert_fails(Agent::new("nosuch0", &Default::default()), ErrorKind::Remote, "\"nosuch0\"");
}

#[test]
fn an_empty_path_for_nixl_is_refused() {
    assert_fails(Agent::with_nixl_library("lo", "", &Default::default()), ErrorKind::InvalidArgument, "is empty");
}

#[test]
fn with_no_nixl_the_error_says_how_to_install_it() {
    let mut command = rerun("network::without_nixl");
    command.env_remove("PATH").env_remove("HOME").env_remove("PYTHONPATH").env_remove("VIRTUAL_ENV");
    assert!(command.env_remove("CONDA_PREFIX").env("KVFERRY_NIXL_LIB", "/no/such/nixl.so").status().unwrap().success());
}

#[test]
#[ignore = "run in a process of its own"]
fn without_nixl() {
    match is_rerun().then(|| Agent::with_nixl_library("lo", "/nor/this.so", &Default::default())) {
        Some(Err(error)) => {
            let words = ["pip install --no-deps nixl-cu12", "KVFERRY_NIXL_LIB", "/no/such/nixl.so", "/nor/this.so"];
            assert!(
                error.kind() == ErrorKind::Unsupported && words.iter().all(|words| error.message().contains(words)),
                "{error}"
            );
        }
        _ => eprintln!("skipped: NIXL is installed for the whole system"),
    }
}

#[test]
fn nothing_listens_until_asked_and_then_only_on_the_chosen_device() {
    let Some(_nixl) = agent(None) else { return };
    let (peer, far) = (Peer::start(), Shape::small(LAYOUTS[0], 6));
    let read = |name: &str| std::fs::read_to_string(format!("/proc/{}/{name}", peer.id())).unwrap_or_default();
    let listening = || {
        let files = std::fs::read_dir(format!("/proc/{}/fd", peer.id())).unwrap();
        let files: Vec<_> = files.filter_map(|entry| entry.ok()?.path().read_link().ok()).collect();
        let table = read("net/tcp") + &read("net/tcp6");
        let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let own = rows.filter(|row| row[3] == "0A" && files.contains(&format!("socket:[{}]", row[9]).into()));
        own.map(|row| row[1].split(':').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    // The standard signals: glibc takes two above them for its threads.
    let caught = || read("status").lines().find(|line| line.starts_with("SigCgt")).unwrap().to_owned().split_off(17);
    peer.export(&far, Kind::Pool, Access::ReadOnly);
    let handlers = caught();
    assert_eq!(listening(), [""; 0]);
    peer.export(&far, Kind::Served, Access::ReadOnly);
    assert_eq!(listening(), ["0100007F"]);
    assert_eq!(caught(), handlers);
    peer.ask(Request::CloseAgent);
    assert_eq!(listening(), [""; 0]);
}
