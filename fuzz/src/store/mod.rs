//! Stores with forged headers, records, parts and tails: each is refused unchanged, or opens and works.

mod forge;
#[allow(dead_code)]
#[path = "../../../tests/store_disk/reader.rs"]
mod reader;

use std::fs;
use std::time::Duration;

use arbitrary::Result;
use kvferry::store::{Binding, KeyedBlocks, Member, Store, StoreOptions};
use kvferry::{Cache, ErrorKind, Layout, Order, Transfer};

use super::decoder;
use super::draw::{self, Input};
use super::model::{CONTEXT, accepted, check_refusal};
use forge::{DISK_BYTES, Forgery, IDENTITY, KEYS, MEMORY_BYTES};

const FILES: [&str; 2] = ["kvferry.index", "kvferry.blocks"];

fn finish(transfer: kvferry::Result<Transfer>) -> Result<(), ErrorKind> {
    let ended = transfer.and_then(|transfer| transfer.wait(Some(Duration::from_secs(50))));
    let ended = ended.inspect_err(check_refusal).map_err(|cause| cause.kind());
    assert_ne!(ended, Err(ErrorKind::Timeout));
    ended
}

/// A binding over one block, which is on the heap, where AddressSanitizer guards its ends.
struct Engine {
    kv: Binding,
    block: Vec<u8>,
}

impl Engine {
    fn bind(store: &Store, forgery: &Forgery) -> Option<Self> {
        let geometry = draw::geometry([1, 2, 1, 1, 2, forgery.dim]);
        let layout = Layout::parse("block layer head dim", forgery.dtype, geometry).unwrap();
        let mut block = vec![0; 4 * forgery.sheet_bytes()];
        // SAFETY: the block outlives the binding, and each transfer is waited for.
        let cache =
            unsafe { Cache::borrow(&CONTEXT, &layout, &[block.as_mut_ptr()], block.len() as u64, Default::default()) };
        let kv = accepted(store.bind(IDENTITY, &[Member::of(&cache.unwrap())], &Default::default()))?;
        Some(Self { kv, block })
    }

    fn get(&mut self, key: u8) -> Result<Vec<u8>, ErrorKind> {
        self.block.fill(0xa5);
        finish(self.kv.get(&KeyedBlocks::new(&[[key]], &[0]), Order::Unordered, &Default::default()))?;
        Ok(self.block.clone())
    }

    /// Gives what it put.
    fn put(&mut self, key: u8) -> Result<Vec<u8>, ErrorKind> {
        let values = draw::noise(self.block.len(), key.into());
        self.block.copy_from_slice(&values);
        finish(self.kv.put(&KeyedBlocks::new(&[[key]], &[0]), Order::Unordered, &Default::default())).map(|()| values)
    }
}

pub fn run(data: &[u8]) -> Result<bool> {
    let input = &mut Input::new(data);
    let mut options = match input.int_in_range(0..=3)? {
        0 => StoreOptions::with_budgets(*input.choose(&[0, MEMORY_BYTES])?, DISK_BYTES >> input.int_in_range(0..=4)?),
        _ => StoreOptions::default(),
    };
    let (prefetches, forgery) = (input.arbitrary::<bool>()?, Forgery::draw(input)?);
    // Flushes cost nothing there.
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let files = FILES.map(|name| folder.path().join(name)).into_iter().zip([&forgery.index, &forgery.blocks]);
    files.clone().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());

    let opened = accepted(Store::open(&CONTEXT, &folder, &options));
    let (is_accepted, is_whole) = (opened.is_some(), forgery.is_honest && options.disk_bytes.is_none());
    assert!(is_accepted || !forgery.is_honest);
    assert!(is_accepted || files.clone().all(|(path, bytes)| fs::read(path).unwrap() == *bytes));
    options.repair = true;
    let Some(store) = opened.or_else(|| accepted(Store::open(&CONTEXT, &folder, &options))) else { return Ok(false) };
    assert!(store.stats().unwrap().spaces == store.spaces().unwrap().len() as u64);
    let found = Engine::bind(&store, &forgery).map(|engine| exercise(engine, &forgery, is_whole, prefetches));
    assert!(found.is_some() || !is_whole);
    assert_eq!(store.verify(true, |_, _| {}).unwrap().damaged_records, 0);
    store.close().unwrap();

    let store = Store::open(&CONTEXT, &folder, &StoreOptions::default()).unwrap();
    let verified = store.verify(false, |_, _| {}).unwrap();
    assert_eq!((verified.damaged_parts, verified.damaged_records), (0, 0));
    if let Some((found, mut engine)) = found.zip(Engine::bind(&store, &forgery)) {
        for (key, before) in (0..).zip(found) {
            let after = engine.get(key).ok();
            // Where forged parts overlap, another may come first now.
            assert!(after == before || !is_whole && (after.is_none() || key < KEYS), "key {key} has changed");
        }
    }
    Ok(is_accepted)
}

/// Gets each key, and puts it again with one more. It gives what each then holds.
fn exercise(mut engine: Engine, forgery: &Forgery, is_whole: bool, prefetches: bool) -> Vec<Option<Vec<u8>>> {
    let keys = Vec::from_iter((0..KEYS).map(|key| [key]));
    assert!(engine.kv.matched(&keys).unwrap() == keys.len() || !is_whole);
    if prefetches {
        _ = finish(engine.kv.prefetch(&keys, &Default::default()));
    }
    for (key, values) in (0..).zip(&forgery.values) {
        let found = engine.get(key);
        assert!(!is_whole || found.as_ref().ok() == values.as_ref(), "key {key}: {:?}", found.err());
    }
    let put_again = |key: u8| {
        let was_absent = key == KEYS && engine.kv.remove(&[[key]]).is_ok();
        let (put, found) = (engine.put(key), engine.get(key));
        assert!(!is_whole || put.is_ok() && found.is_ok(), "key {key}: {:?}, {:?}", put.err(), found.err());
        assert!(!was_absent || found.is_err() || found == put, "a new key has wrong bytes");
        found.ok()
    };
    (0..=KEYS).map(put_again).collect()
}
