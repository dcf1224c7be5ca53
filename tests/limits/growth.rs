//! Jobs at a usual size and at ten times that.

use std::fs;
use std::hint::black_box;
use std::ops::ControlFlow;

use kvferry::blockfile::{BlockFile, CreateOptions};
use kvferry::checkpoint::{Checkpoint, Entry, Upload};
use kvferry::remote::{self, Access};
use kvferry::{Cache, CacheCopy, Dtype, Order, Pattern, Side, Tier, TransferOptions};

use crate::cost::{Cost, Meter, counts_instructions};
use crate::{cache, framed, host, layout, run};

impl Meter {
    /// `job` sets up a job of the size that it is given, and measures it.
    #[track_caller]
    pub fn grows_evenly(&mut self, name: &str, usual: u64, job: impl Fn(&mut Self, u64) -> Cost) {
        let excesses = self.excesses(name, usual, job);
        assert!(excesses.is_empty(), "with ten times the {name}, the {excesses:?} grew faster than the job");
    }

    /// The measures that grow too fast when the job grows tenfold.
    fn excesses(&mut self, name: &str, usual: u64, job: impl Fn(&mut Self, u64) -> Cost) -> Vec<&'static str> {
        let [small, large] = [usual, 10 * usual].map(|size| job(self, size));
        // A table that doubles may grow sixteenfold, and a sort adds a logarithm to its share of the instructions. A
        // square grows a hundredfold, so it shows once it is a fortieth of the usual job's instructions.
        let mut measures = vec![
            ("allocations", small.allocations + 16, large.allocations, 11.0),
            ("bytes", small.peak_bytes + 4096, large.peak_bytes, 16.5),
        ];
        if let (Some(small), Some(large)) = (small.instructions, large.instructions) {
            measures.push(("instructions", small, large, 12.0));
        }
        let mut excesses = Vec::new();
        for (measure, small, large, limit) in measures {
            let times = large as f64 / small as f64;
            println!("{name}, {usual} to {}: {measure} x{times:.1}, of x{limit} at most", 10 * usual);
            if times > limit {
                excesses.push(measure);
            }
        }
        excesses
    }
}

#[test]
fn a_square_is_caught_by_each_measure() {
    let mut meter = Meter::take();
    // On another thread, as the library's work is.
    let mut excesses = |name, work: fn(u64)| {
        meter.excesses(name, 100, |meter, size| meter.cost(|| std::thread::spawn(move || work(size)).join().unwrap()))
    };
    let allocating =
        excesses("allocating square", |size| (0..size * size / 10).for_each(|_| _ = black_box(Box::new(0))));
    assert!(allocating.contains(&"allocations"), "{allocating:?}");
    let holding = excesses("holding square", |size| _ = black_box(Vec::<u8>::with_capacity((size * size) as usize)));
    assert_eq!(holding, ["bytes"]);
    let computing = excesses("computing square", |size| (0..size * size).for_each(|step| _ = black_box(step)));
    assert_eq!(computing.contains(&"instructions"), counts_instructions(), "{computing:?}");
}

fn shuffled(count: u64) -> Vec<i64> {
    let mut ids: Vec<_> = (0..count as i64).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut ids);
    ids
}

fn extents(blocks: u64) -> [u64; 6] {
    [blocks, 2, 2, 2, 2, 8]
}

#[test]
fn ids() {
    let (mut meter, context) = (Meter::take(), host());
    let pair = |blocks| ["layer_separate", "universal"].map(|axes| cache(&context, axes, Dtype::U8, extents(blocks)));
    meter.grows_evenly("block ids", 2000, |meter, count| {
        let ([src, dst], ids) = (pair(count), shuffled(count));
        meter.cost(|| run(&context, &[CacheCopy::new(Side::blocks(&src, &ids), Side::blocks(&dst, &ids))]).unwrap())
    });
    meter.grows_evenly("slots within one cache", 2000, |meter, count| {
        let ([both, _], ids) = (pair(count), shuffled(2 * count));
        let (src, dst) = ids.split_at(count as usize);
        meter.cost(|| run(&context, &[CacheCopy::new(Side::slots(&both, src), Side::slots(&both, dst))]).unwrap())
    });
    meter.grows_evenly("ids to fill, sum and verify", 1000, |meter, count| {
        let ([cache, _], ids) = (pair(count), shuffled(count));
        let (side, pattern) = (Side::blocks(&cache, &ids), Pattern::Random(1));
        meter.cost(|| {
            context.fill(&side, pattern, Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
            assert_eq!(context.checksum(&side, Order::Unordered).unwrap().len(), ids.len());
            context.verify(&side, pattern, Order::Unordered).unwrap();
        })
    });
    for (name, stages) in [("copies", 0), ("stages", 1)] {
        meter.grows_evenly(name, 300, |meter, count| {
            let ([src, dst], ids) = (pair(count), shuffled(count));
            let copy = |id| CacheCopy::new(Side::blocks(&src, id), Side::blocks(&dst, id));
            let copies: Vec<_> = ids.chunks(1).map(|id| copy(id).stage(stages * id[0] as u32)).collect();
            meter.cost(|| run(&context, &copies).unwrap())
        });
    }
}

#[test]
fn stages() {
    let (mut meter, context) = (Meter::take(), host());
    let mut held = TransferOptions::default();
    held.held = true;
    for (name, waits_for_each) in [("layers that are let go", false), ("layers that are let go and awaited", true)] {
        meter.grows_evenly(name, 300, |meter, layers| {
            let [src, dst] = [0, 1].map(|_| cache(&context, "universal", Dtype::U8, [1, layers, 2, 2, 2, 8]));
            let copy = CacheCopy::new(Side::blocks(&src, &[0]), Side::blocks(&dst, &[0])).by_layer();
            meter.cost(|| {
                let transfer = context.submit(std::slice::from_ref(&copy), Order::Unordered, &held).unwrap();
                for layer in 0..layers as u32 {
                    transfer.ready(layer, None).unwrap();
                    if waits_for_each {
                        transfer.wait_stage(layer, None).unwrap();
                    }
                }
                transfer.wait(None).unwrap();
            })
        });
    }
}

#[test]
fn buffers() {
    let (mut meter, context) = (Meter::take(), host());
    meter.grows_evenly("borrowed buffers", 1000, |meter, count| {
        let (owner, ids) = (cache(&context, "nhd", Dtype::U8, extents(count)), shuffled(count));
        let region = |block: i64, part: u64| owner.locate(block as u64, part / 2, part % 2).unwrap();
        let pointers: Vec<_> = ids.iter().flat_map(|&block| [0, 1, 2, 3].map(|part| region(block, part))).collect();
        meter.cost(|| {
            // SAFETY: `owner` outlives the cache.
            let src = unsafe { Cache::borrow(&context, owner.layout(), &pointers, 32, Default::default()) }.unwrap();
            let dst = cache(&context, "hnd", Dtype::U8, extents(count));
            run(&context, &[CacheCopy::new(Side::blocks(&src, &ids), Side::blocks(&dst, &ids))]).unwrap();
        })
    });
    meter.grows_evenly("exported buffers", 500, |meter, count| {
        let layout = layout("nhd", Dtype::U8, extents(count)).unwrap();
        meter.cost(|| {
            let pool = remote::allocate_shared(&context, &layout, Tier::System).unwrap();
            let export = remote::export(&pool, None, Access::ReadOnly).unwrap();
            assert_eq!(remote::import(&context, None, export.bytes(), &export.fds()).unwrap().layout(), &layout);
        })
    });
}

#[test]
fn blocks() {
    let (mut meter, context) = (Meter::take(), host());
    let through_a_file = |meter: &mut Meter, extents: [u64; 6], part_layers| {
        let (memory, ids) = (cache(&context, "universal", Dtype::U8, extents), shuffled(extents[0]));
        let (folder, mut options) = (tempfile::tempdir().unwrap(), CreateOptions::default());
        (options.buffered, options.part_layers) = (true, part_layers);
        meter.cost(|| {
            let file = BlockFile::create(folder.path().join("blocks"), memory.layout(), &options).unwrap();
            let (near, far) = (Side::blocks(&memory, &ids), Side::blocks(&file, &ids));
            run(&context, &[CacheCopy::new(near.clone(), far.clone())]).unwrap();
            run(&context, &[CacheCopy::new(far, near)]).unwrap();
            assert_eq!(file.list(0..extents[0]).unwrap().len(), ids.len());
            file.discard(&ids).unwrap();
        })
    };
    meter.grows_evenly("blocks in a file", 300, |meter, count| through_a_file(meter, extents(count), 0));
    meter.grows_evenly("parts in a block", 100, |meter, count| through_a_file(meter, [2, count, 2, 2, 2, 8], 1));
}

/// A model's folder, with two-byte tensors in shards of `per_shard`, named in another order than that of their bytes.
fn model(tensors: u64, per_shard: usize) -> tempfile::TempDir {
    let (folder, mut listed) = (tempfile::tempdir().unwrap(), Vec::new());
    for (shard, numbers) in shuffled(tensors).chunks(per_shard).enumerate() {
        let mut members = Vec::new();
        for (number, place) in numbers.iter().zip(shuffled(numbers.len() as u64)) {
            let (name, offsets) = (format!("model.layers.{number:06}.weight"), [2 * place, 2 * place + 2]);
            members.push(format!(r#""{name}":{{"dtype":"U8","shape":[2],"data_offsets":{offsets:?}}}"#));
            listed.push(format!(r#""{name}":"{shard}""#));
        }
        let file = framed(&format!("{{{}}}", members.join(",")), 2 * numbers.len());
        fs::write(folder.path().join(shard.to_string()), file).unwrap();
    }
    let index = format!(r#"{{"weight_map":{{{}}}}}"#, listed.join(","));
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    folder
}

#[test]
fn tensors() {
    let (mut meter, context) = (Meter::take(), host());
    let finish = |upload: Upload| upload.finish(&Default::default(), |_, _| ControlFlow::Continue(())).unwrap();
    for (name, per_shard) in [("tensors to open", usize::MAX), ("tensors to open, ten a shard", 10)] {
        meter.grows_evenly(name, 1000, |meter, count| {
            let folder = model(count, per_shard);
            meter.cost(|| assert_eq!(Checkpoint::open(&folder).unwrap().tensors().len() as u64, count))
        });
    }
    meter.grows_evenly("tensors to load", 1000, |meter, count| {
        let folder = model(count, 100);
        let checkpoint = Checkpoint::open(&folder).unwrap();
        meter.cost(|| {
            let upload = Upload::new(&context, &checkpoint);
            upload.enqueue_all(Default::default()).unwrap();
            assert_eq!(finish(upload).all().len() as u64, count);
        })
    });
    meter.grows_evenly("tensors into the columns of one matrix", 1000, |meter, count| {
        let (folder, matrix) = (model(count, 100), context.allocate(2 * count, Tier::System, &Default::default()));
        let (checkpoint, matrix) = (Checkpoint::open(&folder).unwrap(), matrix.unwrap());
        meter.cost(|| {
            let upload = Upload::new(&context, &checkpoint);
            for (column, tensor) in (0..).zip(checkpoint.tensors()) {
                upload.enqueue(&Entry::new(tensor.name()).destination(&matrix, column).strides(&[count])).unwrap();
            }
            assert_eq!(finish(upload).all().len() as u64, count);
        })
    });
}
