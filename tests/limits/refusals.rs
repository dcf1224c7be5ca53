//! One past each limit. Huge arrays lie in memory that cannot be read, so a check that comes late crashes.

use std::fs;

use kvferry::blockfile::{BlockFile, CreateOptions, MAX_IDENTITY_BYTES};
use kvferry::checkpoint::{Checkpoint, MAX_HEADER_BYTES, MAX_NESTING, MAX_RANK, MAX_SHARDS, MAX_TENSORS};
use kvferry::limits::{MAX_BUFFERS, MAX_BYTES, MAX_COPIES, MAX_EXTENT, MAX_IDS, MAX_NESTS, MAX_SCALES, MAX_THREADS};
use kvferry::{Axis, Cache, CacheCopy, Context, ContextOptions, Dtype, Layout, Order, Pattern, Side, Stride, Tier};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::cost::Meter;
use crate::{cache, framed, host, layout, run};

/// What any refusal may spend, besides what it must read to find the excess.
const BYTES: u64 = 64 << 10;
const INSTRUCTIONS: u64 = 1_000_000;
const BYTES_FOR_EACH_READ: u64 = 24;
const INSTRUCTIONS_FOR_EACH_READ: u64 = 600;

impl Meter {
    /// The call fails, names `limit`, and stays under the caps for having read `read` bytes.
    #[track_caller]
    fn refuses<T>(&mut self, limit: u64, read: usize, call: impl Fn() -> kvferry::Result<T>) {
        let (mut error, read) = (None, read as u64);
        let cost = self.cost(|| error = call().err());
        let error = error.unwrap_or_else(|| panic!("input past {limit} was accepted"));
        println!("{cost:?}: {error}");
        assert!(error.message().contains(&limit.to_string()), "{limit} is not in: {error}");
        assert!(cost.peak_bytes <= BYTES + BYTES_FOR_EACH_READ * read, "{cost:?}");
        assert!(cost.instructions <= Some(INSTRUCTIONS + INSTRUCTIONS_FOR_EACH_READ * read), "{cost:?}");
    }
}

fn unreadable<T>(count: u64) -> &'static [T] {
    let (count, flags) = (count as usize, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the mapping is new, is never unmapped, and is of types for which zeros are values.
    unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), count * size_of::<T>(), ProtFlags::empty(), flags).unwrap();
        std::slice::from_raw_parts(start.cast(), count)
    }
}

#[test]
fn layouts_and_memory() {
    let (mut meter, context) = (Meter::take(), host());
    meter.refuses(MAX_EXTENT, 0, || layout("block", Dtype::U8, [MAX_EXTENT + 1, 1, 1, 1, 1, 1]));
    meter.refuses(MAX_BUFFERS, 0, || layout("block /", Dtype::U8, [MAX_BUFFERS + 1, 1, 1, 1, 1, 1]));
    let spanning = |bytes| Layout::from_strides(&[Stride { axis: Axis::Block, extent: 2, bytes }], Dtype::U8, 0);
    meter.refuses(MAX_BYTES, 0, || spanning(MAX_BYTES));
    assert_eq!(spanning(MAX_BYTES - 1).unwrap().buffer_bytes(), MAX_BYTES);
    assert_eq!(layout("block", Dtype::U8, [MAX_EXTENT, 1, 1, 1, 1, 1]).unwrap().buffer_bytes(), MAX_EXTENT);
    meter.refuses(MAX_BYTES, 0, || context.allocate(MAX_BYTES + 1, Tier::System, &Default::default()));

    let (most, pointers) =
        (layout("block /", Dtype::U8, [MAX_BUFFERS, 1, 1, 1, 1, 1]).unwrap(), unreadable(MAX_BUFFERS + 1));
    // SAFETY: the call is refused.
    meter.refuses(MAX_BUFFERS, 0, || unsafe { Cache::borrow(&context, &most, pointers, 1, Default::default()) });
    let mut options = ContextOptions::default();
    options.threads = MAX_THREADS as u32 + 1;
    meter.refuses(MAX_THREADS, 0, || Context::new(None, &options));
}

#[test]
fn copies() {
    let (mut meter, context) = (Meter::take(), host());
    let [half, quarter] = [Dtype::F16, Dtype::F8E4M3].map(|dtype| cache(&context, "block", dtype, [2, 1, 1, 1, 1, 1]));
    let (one, other) = (Side::blocks(&half, &[0]), Side::blocks(&half, &[1]));
    let copy = |src: &Side<'_>, dst: &Side<'_>| run(&context, &[CacheCopy::new(src.clone(), dst.clone())]);
    for many in
        [Side::blocks(&half, unreadable::<i32>(MAX_IDS + 1)), Side::slots(&half, unreadable::<i64>(MAX_IDS + 1))]
    {
        meter.refuses(MAX_IDS, 0, || copy(&many, &one));
        meter.refuses(MAX_IDS, 0, || copy(&one, &many));
        meter.refuses(MAX_IDS, 0, || context.fill(&many, Pattern::Random(0), Order::Unordered, &Default::default()));
    }
    meter.refuses(MAX_IDS, 0, || {
        context.checksum(&Side::blocks(&half, unreadable::<i32>(MAX_IDS + 1)), Order::Unordered)
    });
    let copies = vec![CacheCopy::new(one.clone(), other); MAX_COPIES as usize + 1];
    meter.refuses(MAX_COPIES, 0, || run(&context, &copies));
    let cast = [CacheCopy::new(one.clone(), Side::blocks(&quarter, &[0])).cast(unreadable(MAX_SCALES + 1))];
    meter.refuses(MAX_SCALES, 0, || run(&context, &cast));

    // A stride of 0 makes a cache of any size from one element.
    let long = cache(&context, "block token@0", Dtype::F16, [2, 1, 1, 1 << 30, 1, 1]);
    meter.refuses(MAX_EXTENT, 0, || copy(&Side::blocks(&long, &[0, 1]), &one));
    meter.refuses(MAX_EXTENT, 0, || copy(&Side::slots(&long, &[0]), &one));
    let wide = cache(&context, "layer head dim@0", Dtype::F16, [1, 1 << 7, 1, 1, 1 << 20, 1 << 20]);
    meter.refuses(MAX_BYTES, 0, || copy(&Side::blocks(&wide, &[0, 0]), &one));
    let split = |axes| cache(&context, axes, Dtype::U8, [1, 1, 1, 1, 6 * MAX_NESTS, 1]);
    let (twos, threes) = (split("head@3 head:2"), split("head@4 head:3"));
    meter.refuses(MAX_NESTS, 0, || copy(&Side::blocks(&twos, &[0]), &Side::blocks(&threes, &[0])));
}

#[test]
fn checkpoints() {
    let (mut meter, folder) = (Meter::take(), tempfile::tempdir().unwrap());
    let mut refuses = |name: &str, limit: u64, content: &[u8], length: Option<u64>| {
        let path = folder.path().join(name);
        fs::write(&path, content).unwrap();
        length.inspect(|&length| fs::File::options().write(true).open(&path).unwrap().set_len(length).unwrap());
        meter.refuses(limit, content.len(), || Checkpoint::open(&path));
    };
    let past = MAX_HEADER_BYTES + 1;
    refuses("long.safetensors", MAX_HEADER_BYTES, &past.to_le_bytes(), Some(8 + past));
    refuses("long.json", MAX_HEADER_BYTES, b"{", Some(past));
    let deep = format!("{{\"a\":{}{}}}", "[".repeat(MAX_NESTING), "]".repeat(MAX_NESTING));
    refuses("deep.safetensors", MAX_NESTING as u64, &framed(&deep, 0), None);
    refuses("deep.json", MAX_NESTING as u64, deep.as_bytes(), None);
    let ranked = format!(r#"{{"a":{{"dtype":"U8","shape":{:?},"data_offsets":[0,1]}}}}"#, [1; MAX_RANK + 1]);
    refuses("rank.safetensors", MAX_RANK as u64, &framed(&ranked, 1), None);
    let shards: Vec<_> = (0..=MAX_SHARDS).map(|shard| format!(r#""{shard}":"{shard}""#)).collect();
    refuses("shards.json", MAX_SHARDS as u64, format!(r#"{{"weight_map":{{{}}}}}"#, shards.join(",")).as_bytes(), None);
    // Members are counted before any is parsed, so these need not be tensors. One more may be the metadata.
    let members = format!(r#"{{{}"":0}}"#, r#""":0,"#.repeat(MAX_TENSORS + 1));
    refuses("many.safetensors", MAX_TENSORS as u64, &framed(&members, 0), None);
    refuses("many.json", MAX_TENSORS as u64, format!(r#"{{"weight_map":{members}}}"#).as_bytes(), None);
}

#[test]
fn block_files_and_descriptors() {
    let (mut meter, context, folder) = (Meter::take(), host(), tempfile::tempdir().unwrap());
    let identity = "x".repeat(MAX_IDENTITY_BYTES + 1);
    let create = |extents, identity, part_layers| {
        let mut options = CreateOptions::default();
        (options.identity, options.part_layers) = (identity, part_layers);
        BlockFile::create(folder.path().join("blocks"), &layout("operational", Dtype::U8, extents)?, &options)
    };
    meter.refuses(MAX_IDENTITY_BYTES as u64, 0, || create([1; 6], &identity, 0));
    meter.refuses(1 << 30, 0, || create([1, 1, 1, 1, 1, (1 << 30) + 1], "", 0));
    meter.refuses(1 << 18, 0, || create([1, (1 << 18) + 1, 1, 1, 1, 1], "", 1));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    let file = create([1; 6], &identity[1..], 0).unwrap();
    meter.refuses(MAX_IDS, 0, || file.discard(unreadable(MAX_IDS + 1)));
    meter.refuses(1 << 30, 0, || kvferry::remote::import(&context, None, unreadable((1 << 30) + 1), &[]));
}
