//! Bad calls name their cause, and change nothing.

use kvferry::store::{KeyedBlocks, Member};
use kvferry::{AllocateOptions, Cache, Codec, ErrorKind, Order, Tier};

use crate::common::rig::{MIB, Rig, invalid, refused};
use crate::rig::{Engine, Model, keys, open};

#[test]
fn bad_keys_and_blocks_are_refused_before_any_change() {
    let rig = Rig::shared();
    let store = open(&rig, MIB, 0, Codec::Lossless);
    let mut engine = Engine::whole(&rig, Tier::System, Model::SMALL, 2);
    let kv = engine.bind(&store);
    engine.put(&kv, &keys(0..1));
    let (before, options, good) = (store.stats().unwrap(), Default::default(), &keys(0..1)[0][..]);
    for (bad, cause) in [(&[][..], "keys[1] has 0 bytes"), (&[1; 65], "keys[1] has 65 bytes")] {
        let (keys, words) = ([good, bad], [cause, "1 to 64"]);
        invalid(kv.put(&KeyedBlocks::new(&keys, &[0, 1]), Order::Unordered, &options), &words);
        invalid(kv.get(&KeyedBlocks::new(&keys, &[0, 1]), Order::Unordered, &options), &words);
        invalid(kv.prefetch(&keys, &options), &words);
        invalid(kv.matched(&keys), &words);
        invalid(kv.contains(&keys), &words);
        invalid(kv.hold(&keys, &Default::default()), &words);
        invalid(kv.remove(&keys), &words);
    }
    let two = keys(0..2);
    for (blocks, cause) in
        [(&[0][..], "2 keys, but 1 blocks"), (&[0, 2], "blocks[1] is 2"), (&[-1, 0], "blocks[0] is -1")]
    {
        invalid(kv.put(&KeyedBlocks::new(&two, blocks), Order::Unordered, &options), &[cause]);
        invalid(kv.get(&KeyedBlocks::new(&two, blocks), Order::Unordered, &options), &[cause]);
    }
    invalid(kv.get(&KeyedBlocks::new(&two, &[1, 1]), Order::Unordered, &options), &["blocks[1]"]);
    let scheduler = store.bind("model", &[Member::like(engine.pool.cache.layout())], &Default::default()).unwrap();
    invalid(scheduler.put(&KeyedBlocks::new(&two, &[0, 1]), Order::Unordered, &options), &["only layouts"]);
    invalid(scheduler.get(&KeyedBlocks::new(&two, &[0, 1]), Order::Unordered, &options), &["only layouts"]);
    invalid(store.clear(Some("model")), &["32 hexadecimal"]);
    assert_eq!(store.stats().unwrap(), before);
    engine.pool.check("nothing was written");
}

#[test]
fn bad_binds_are_refused() {
    let rig = Rig::shared();
    let (store, engine) = (open(&rig, MIB, 0, Codec::Lossless), Engine::whole(&rig, Tier::System, Model::SMALL, 1));
    let (bind, member) =
        (|identity, members: &[Member<'_>]| store.bind(identity, members, &Default::default()), engine.member());
    invalid(bind("", &[member]), &["identity is empty"]);
    let long = "m".repeat(65_537);
    invalid(bind(&long, &[member]), &["65537 bytes"]);
    invalid(bind("m", &[]), &["0 caches"]);
    invalid(bind("m", &[member.named("a"), member.named("a")]), &["named \"a\""]);
    invalid(bind("m", &[member.heads(3, 4)]), &["heads is 3..5, but total_heads is 4"]);
    invalid(bind("m", &[member, member.named("b").layers(0, 1)]), &["cache \"b\"", "total_layers is 1"]);
    invalid(bind("m", &[member.layers(u64::MAX, u64::MAX)]), &["total_layers"]);
    invalid(bind("m", &[member.heads(0, 64)]), &["memory_bytes is 1048576", "one block"]);
    let mut options = AllocateOptions::default();
    options.codec = Codec::Lossless;
    let packed = Cache::allocate(&rig, engine.pool.cache.layout(), Tier::System, &options).unwrap();
    refused(bind("m", &[Member::of(&packed)]), ErrorKind::Unsupported, &["packed pools"]);
}
