//! Which keys go first, and which stay.

use kvferry::store::{Binding, HoldOptions, KeyedBlocks};
use kvferry::{Codec, Context, Order, Tier};

use crate::common::cases::for_seeds;
use crate::common::rig::{MIB, Rig};
use crate::rig::{ARRIVED, Engine, MISS, Model, NO_ROOM, Opened, ended, first_blocks, keys, open, put_as_it_is};

/// Raw blocks of 32 KiB, of which 4 MiB hold this many.
const HELD: u64 = 125;

fn small_store(context: &Context, disk: u64) -> (Opened, Engine, Binding) {
    let (store, engine) =
        (open(context, 4 * MIB, disk, Codec::None), Engine::whole(context, Tier::System, Model::SMALL, 200));
    let kv = engine.bind(&store);
    (store, engine, kv)
}

/// Puts keys that are each a prefix of their own.
fn stream(kv: &Binding, numbers: std::ops::Range<u64>) {
    numbers.for_each(|number| assert_eq!(put_as_it_is(kv, &keys(number..number + 1)), [ARRIVED]));
}

fn count(kv: &Binding, numbers: std::ops::Range<u64>) -> u64 {
    kv.contains(&keys(numbers)).unwrap().into_iter().map(u64::from).sum()
}

#[test]
fn tails_go_before_heads_whatever_was_reused_or_held() {
    let rig = Rig::shared();
    for_seeds(71, 4, |rng| {
        let (_store, _engine, kv) = small_store(&rig, 0);
        let mut holds = Vec::new();
        for _ in 0..300 {
            let first = 100 * rng.u64(..20);
            let prefix = keys(first..first + rng.u64(1..25));
            match rng.u32(..8) {
                0 => holds = vec![kv.hold(&prefix, &Default::default()).unwrap()],
                1 => {
                    _ = ended(
                        kv.get(
                            &KeyedBlocks::new(&prefix, &first_blocks(&prefix)),
                            Order::Unordered,
                            &Default::default(),
                        )
                        .unwrap(),
                    )
                }
                _ => assert_eq!(put_as_it_is(&kv, &prefix), vec![ARRIVED; prefix.len()]),
            }
            for first in (0..2000).step_by(100) {
                assert_eq!(
                    kv.matched(&keys(first..first + 25)).unwrap() as u64,
                    count(&kv, first..first + 25),
                    "at {first}"
                );
            }
        }
        drop(holds);
    });
}

#[test]
fn a_reuse_earns_a_bonus_that_is_bounded() {
    let rig = Rig::shared();
    let (_store, mut engine, kv) = small_store(&rig, 0);
    stream(&kv, 0..3);
    engine.put(&kv, &keys(3..4));
    for _ in 0..50 {
        put_as_it_is(&kv, &keys(0..1));
        engine.get(&kv, &keys(3..4));
        assert_eq!((kv.matched(&keys(1..2)), kv.contains(&keys(2..3))), (Ok(1), Ok(vec![true])));
    }
    stream(&kv, 100..100 + 2 * HELD);
    assert_eq!(kv.contains(&keys(0..4)).unwrap(), [true, false, false, true]);
    stream(&kv, 1000..1000 + 2 * HELD);
    assert_eq!(count(&kv, 0..4), 0);
}

#[test]
fn a_key_that_is_remembered_comes_back_with_a_bonus() {
    let rig = Rig::shared();
    let (_store, _engine, kv) = small_store(&rig, 0);
    stream(&kv, 0..20 + HELD);
    assert_eq!(count(&kv, 0..10), 0);
    stream(&kv, 0..10);
    stream(&kv, 1000..1010);
    stream(&kv, 2000..2000 + HELD);
    assert!(count(&kv, 0..10) >= 9 && count(&kv, 1000..1010) == 0);
}

#[test]
fn the_newest_tenth_stays_in_a_tier_full_of_favourites() {
    let rig = Rig::shared();
    let (_store, _engine, kv) = small_store(&rig, 0);
    (0..6).for_each(|_| stream(&kv, 0..HELD - 2));
    for newest in 1000..1100 {
        stream(&kv, newest..newest + 1);
        let tenth = (newest + 1 - HELD.div_ceil(10)).max(1000)..newest + 1;
        assert_eq!(count(&kv, tenth.clone()), tenth.end - tenth.start);
    }
    assert!(count(&kv, 0..HELD) > 3 * HELD / 4);
}

#[test]
fn held_keys_stay_and_a_put_that_finds_all_held_has_no_room() {
    let rig = Rig::shared();
    let (store, mut engine, kv) = small_store(&rig, 0);
    let statuses = engine.put(&kv, &keys(0..200));
    let fitting = statuses.iter().take_while(|status| status.is_none()).count();
    assert!(fitting as u64 >= HELD - 4 && statuses[fitting..].iter().all(|&status| status == NO_ROOM), "{statuses:?}");
    let hold = kv.hold(&keys(0..200), &Default::default()).unwrap();
    assert_eq!(hold.count(), fitting);
    assert_eq!(engine.put(&kv, &keys(1000..1010))[5..], [NO_ROOM; 5]);
    assert_eq!(engine.get(&kv, &keys(0..fitting as u64)), vec![ARRIVED; fitting]);
    assert!(store.stats().unwrap().no_room >= 5 + 200 - fitting as u64);
    drop(hold);
    assert_eq!(engine.put(&kv, &keys(1000..1010)), [ARRIVED; 10]);
}

#[test]
fn without_a_prefix_each_key_is_held_and_evicted_on_its_own() {
    let rig = Rig::shared();
    let (store, engine, _) = small_store(&rig, 0);
    let kv = engine.bind_without_prefix(&store);
    put_as_it_is(&kv, &keys(0..20));
    kv.remove(&keys(2..3)).unwrap();
    let hold = kv.hold(&keys(1..4), &Default::default()).unwrap();
    assert_eq!((hold.count(), hold.held().collect::<Vec<_>>()), (1, vec![true, false, true]));
    stream(&kv, 100..100 + HELD - 10);
    assert_eq!(kv.contains(&keys(0..5)).unwrap(), [false, true, false, true, false]);
    assert_eq!(count(&kv, 16..20), 4);
}

#[test]
fn a_hold_in_memory_keeps_what_a_prefetch_brings_and_a_plain_one_only_the_key() {
    let rig = Rig::shared();
    let (store, mut engine, kv) = small_store(&rig, 16 * MIB);
    let churn = |first: u64| {
        for first in (first..first + 3 * HELD).step_by(25) {
            assert_eq!(put_as_it_is(&kv, &keys(first..first + 25)), [ARRIVED; 25]);
            store.flush().unwrap();
        }
    };
    engine.put(&kv, &keys(0..8));
    let plain = kv.hold(&keys(0..9), &Default::default()).unwrap();
    churn(1000);
    assert_eq!((plain.count(), plain.count_in_memory()), (8, Ok(0)));
    let mut options = HoldOptions::default();
    options.in_memory = true;
    let kept = kv.hold(&keys(0..4), &options).unwrap();
    assert_eq!(ended(kv.prefetch(&keys(0..9), &Default::default()).unwrap())[7..], [ARRIVED, MISS]);
    assert_eq!(plain.count_in_memory(), Ok(8));
    churn(2000);
    churn(3000);
    assert_eq!((kept.count_in_memory(), plain.count_in_memory()), (Ok(4), Ok(4)));
    assert_eq!(engine.get(&kv, &keys(0..8)), [ARRIVED; 8]);
    let stats = store.stats().unwrap();
    assert_eq!((stats.memory_hits, stats.disk_hits, stats.shed_writes), (4, 4, 0));
}

#[test]
fn a_space_that_nobody_uses_ages_out_with_its_unfinished_keys() {
    let rig = Rig::shared();
    let (store, engine, kv) = small_store(&rig, 0);
    let half = store.bind("old", &[engine.member().heads(0, 4)], &Default::default()).unwrap();
    put_as_it_is(&half, &keys(0..50));
    assert_eq!(store.spaces().unwrap().len(), 1);
    stream(&kv, 0..HELD + 2);
    assert_eq!(store.spaces().unwrap().iter().map(|space| &space.identity[..]).collect::<Vec<_>>(), ["model"]);
}
