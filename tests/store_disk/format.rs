//! The format as `docs/store-format.md` gives it, and a store of version 1 that every release must open.

use kvferry::Codec;
use xxhash_rust::xxh3::xxh3_64;

use super::reader::{self, CacheShape, number};
use super::*;

/// Written by kvferry 0.1.0, with [`write_examples`]. Never make it again.
const VERSION_1: [(&str, &[u8]); 2] =
    [(INDEX, include_bytes!("version-1/kvferry.index")), (BLOCKS, include_bytes!("version-1/kvferry.blocks"))];
const IDENTITY: &str = "example/model@1";
/// The first is too small to pack.
const CACHES: [CacheShape<'_>; 2] = [("scales", [3, 2, 2, 2, 2, 1]), ("values", [2, 2, 2, 2, 2, 256])];
const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::BF16];
const WHOLE_KEYS: [&[u8]; 5] = [b"packed", b"by heads", b"by layers", b"raw", &[0xff; 64]];

/// Layers and heads.
type Shard = [Range<u64>; 2];
const ALL: Shard = [0..2, 0..2];

/// A shard of one cache, in the order layer, head, kv, token, dim. The first head is noise, and so needs a tail.
fn values(key: &[u8], cache: usize, [layers, heads]: Shard) -> Vec<u8> {
    let [_, _, kv, tokens, _, dim] = CACHES[cache].1;
    let byte = |layer: u64, head: u64, place: u64| {
        let noise = xxh3_64(&[key, &[cache as u64, layer, head, place].map(u64::to_le_bytes).concat()].concat()) as u8;
        if head == 1 && place % 2 == 1 { noise & 0x80 | 0x3f } else { noise }
    };
    let cell = |layer, head| (0..kv * tokens * dim * DTYPES[cache].size()).map(move |place| byte(layer, head, place));
    layers.flat_map(|layer| heads.clone().flat_map(move |head| cell(layer, head))).collect()
}

/// Binds one block of each cache.
fn bound<T>(on: (&Bench, &Store), shard: &Shard, blocks: &mut [Vec<u8>; 2], work: impl FnOnce(Binding) -> T) -> T {
    let ((bench, store), [layers, heads], [scales, values]) = (on, shard.clone(), blocks);
    let layout = |cache: usize| {
        let ([_, _, kv, tokens, _, dim], [layers, heads]) =
            (CACHES[cache].1, shard.clone().map(|run| run.count() as u64));
        let geometry = Geometry { blocks: 1, layers, kv, tokens, heads, dim };
        Layout::parse("block layer head kv token dim", DTYPES[cache], geometry).unwrap()
    };
    over(&bench.context, &layout(0), scales, |scales| {
        over(&bench.context, &layout(1), values, |values| {
            let member = |(cache, name)| Member::of(cache).named(name).layers(layers.start, 2).heads(heads.start, 2);
            let members = [(values, "values"), (scales, "scales")].map(member);
            work(store.bind(IDENTITY, &members, &Default::default()).unwrap())
        })
    })
}

fn put(on: (&Bench, &Store), key: &[u8], shard: Shard) {
    bound(on, &shard, &mut [0, 1].map(|cache| values(key, cache, shard.clone())), |kv| {
        kv.put(&KeyedBlocks::new(&[key], &[0]), Order::Unordered, &Default::default())?.wait(PATIENCE)
    })
    .unwrap();
}

fn assert_arrives(on: (&Bench, &Store), key: &[u8], shard: Shard) {
    let expected = [0, 1].map(|cache| values(key, cache, shard.clone()));
    let mut blocks = expected.each_ref().map(|block| vec![0; block.len()]);
    bound(on, &shard, &mut blocks, |kv| {
        kv.get(&KeyedBlocks::new(&[key], &[0]), Order::Unordered, &Default::default())?.wait(PATIENCE)
    })
    .unwrap();
    assert!(blocks == expected, "{key:?}");
}

fn write_examples(bench: &Bench) {
    let store = bench.open(MIB, MIB).unwrap();
    let shards: [(&[u8], Shard); 6] = [
        (b"packed", ALL),
        (b"by heads", [0..2, 0..1]),
        (b"by heads", [0..2, 1..2]),
        (b"by layers", [0..1, 0..2]),
        (b"by layers", [1..2, 0..2]),
        (b"half", [0..2, 1..2]),
    ];
    shards.into_iter().for_each(|(key, shard)| put((bench, &store), key, shard));
    put((bench, &store), WHOLE_KEYS[4], ALL);
    assert_arrives((bench, &store), b"packed", ALL);
    store.close().unwrap();
    let mut options = StoreOptions::default();
    options.codec = Codec::None;
    put((bench, &Store::open(&bench.context, &bench.folder, &options).unwrap()), b"raw", ALL);
}

fn version_1() -> Bench {
    let bench = Bench::new();
    VERSION_1.into_iter().for_each(|(name, bytes)| fs::write(bench.path(name), bytes).unwrap());
    bench
}

#[test]
fn a_store_of_version_1_opens_whole_and_takes_further_parts() {
    let bench = version_1();
    let store = bench.reopen().unwrap();
    let (stats, found) = (store.stats().unwrap(), store.verify(false, |_, _| {}).unwrap());
    assert_eq!((stats.keys, stats.stored_keys, stats.memory_hits, stats.disk_budget_bytes), (5, 5, 1, MIB));
    assert_eq!((found.parts, found.damaged_parts, found.damaged_records, store.warnings()), (16, 0, 0, &[][..]));
    put((&bench, &store), b"half", [0..2, 0..1]);
    for key in WHOLE_KEYS.into_iter().chain([&b"half"[..]]) {
        [[1..2, 0..1], ALL].into_iter().for_each(|shard| assert_arrives((&bench, &store), key, shard));
    }
}

#[test]
fn a_reader_that_follows_the_manual_finds_every_value() {
    let written = Bench::new();
    write_examples(&written);
    for bench in [written, version_1()] {
        let [index, blocks] = [INDEX, BLOCKS].map(|name| fs::read(bench.path(name)).unwrap());
        let slots = (index.len() as u64 - reader::HEADER_BYTES) / 128;
        assert_eq!(reader::state(&index)[1..10], [MIB, MIB, slots, 0, 0, 1, 0, 0, 5]);

        let (digest, spaces) =
            (reader::digest(IDENTITY, &CACHES), Vec::from_iter(reader::spaces(&index).into_values()));
        let [description] = &spaces[..] else { panic!("there are {} spaces", spaces.len()) };
        let text = |at: usize| str::from_utf8(&description[at + 1..][..description[at].into()]).unwrap();
        assert_eq!((number(&description[16..24]), number(&description[24..32]), text(32)), (8, 64 + 8192, IDENTITY));
        assert!(text(236).starts_with("scales: F32 layers=2 kv=2 tokens=2 heads=2 dim=1; values: BF16"));

        let (format, mut kinds) = (decoder::Format::new((16, 8), 512).unwrap(), BTreeMap::new());
        for (part, bytes) in reader::parts(&index, &blocks, digest) {
            let (primary, tail) = bytes.split_at(part.primary_bytes as usize);
            let found = if part.is_packed { reader::unpack(&format, primary, tail).unwrap() } else { bytes.clone() };
            let [cache, first_layer, end_layer, first_head, end_head] = part.share;
            assert!(found == values(&part.key, cache as usize, [first_layer..end_layer, first_head..end_head]));
            assert!(part.age.0 > 0 && part.age.1 == u8::from(part.key == b"packed"), "{part:?}");
            *kinds.entry((part.is_packed, !tail.is_empty())).or_insert(0) += 1;
        }
        assert_eq!(Vec::from_iter(kinds), [((false, false), 9), ((true, false), 2), ((true, true), 5)]);
    }
}

#[test]
fn it_also_finds_parts_that_lie_in_several_extents() {
    let bench = Bench::new();
    let store = bench.open(0, MIB).unwrap();
    let [small, large] = [3000, 50_000].map(|bytes| bench.space(&store, bytes));
    small.put_durably(0..300);
    small.scheduler().unwrap().remove(&Vec::from_iter(names(0..300).into_iter().step_by(2))).unwrap();
    large.put_durably(0..8);
    let [index, blocks] = [INDEX, BLOCKS].map(|name| fs::read(bench.path(name)).unwrap());
    let parts = reader::parts(&index, &blocks, reader::digest("model", &[("", [7, 1, 1, 1, 1, 50_000])]));
    assert!(parts.len() == 8 && parts.iter().all(|(part, bytes)| *bytes == large.block(number(&part.key))));
    assert!(reader::extents(&index).iter().any(|extent| extent.offset > 0));
}
