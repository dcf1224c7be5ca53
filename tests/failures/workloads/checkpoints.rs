//! Checkpoints, from opening to the last tensor.

#[allow(dead_code)]
#[path = "../../checkpoint/files.rs"]
pub mod files;

use std::ops::ControlFlow;

use kvferry::checkpoint::{Cast, Checkpoint, Entry, TensorDtype, TensorStreamOptions, Upload, UploadOptions};
use kvferry::{Result, Stream, Tier};
use rustix::fs::{Advice, fadvise};

use super::{List, TIERS, check_left_alone, slowly};
use crate::common::pool::{Pool, read};
use crate::support::UNIVERSAL;
use crate::sweep::Trial;
use files::{Folder, INDEX, Stored, encode, index, random};

const SHARDS: [&str; 2] = ["1.safetensors", "2.safetensors"];

pub fn add(list: &mut List) {
    for tier in TIERS {
        list.add(format!("a checkpoint into {tier} memory"), move |trial| load(trial, tier, false));
        list.add(format!("a cold checkpoint into {tier} memory"), move |trial| load(trial, tier, true));
        list.add(format!("a stream into {tier} memory"), move |trial| stream(trial, tier));
    }
}

/// One tensor in several pieces, one cast, and one slice into the caller's own buffer.
fn load(trial: &Trial<'_>, tier: Tier, cold: bool) -> Result<()> {
    let (long, sliced) = (random("long", "U8", 8, &[150_000]), random("sliced", "U8", 8, &[4, 8]));
    let narrow = Stored { data: vec![0x80, 0x3f, 0x40, 0xc0], ..random("narrow", "BF16", 16, &[2]) };
    let folder = Folder::new(&[
        (SHARDS[0], &encode(std::slice::from_ref(&long))),
        (SHARDS[1], &encode(&[narrow, sliced.clone()])),
        (INDEX, &index(&[("long", SHARDS[0]), ("narrow", SHARDS[1]), ("sliced", SHARDS[1])])),
    ]);
    for file in SHARDS.iter().filter(|_| cold).map(|name| std::fs::File::open(folder.path(name)).unwrap()) {
        file.sync_all().unwrap();
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    }
    let (mut own, mut options) = (Pool::dense(&trial.bench, tier, UNIVERSAL, [1; 6]), UploadOptions::default());
    (options.tier, options.release_page_cache) = (Some(tier), cold);
    let tensors = slowly(|| {
        trial.risk(|context| {
            let upload = Upload::new(context, &Checkpoint::open(folder.path(""))?);
            upload.enqueue(&Entry::new("long"))?;
            upload.enqueue(&Entry::new("narrow").cast(Cast::To(TensorDtype::F32)))?;
            upload.enqueue(&Entry::new("sliced").ranges(&[1..3, 2..4]).destination(&own.memory, 0))?;
            upload.finish(&options, |_, _| ControlFlow::Continue(()))
        })
    });
    if let Ok(tensors) = &tensors {
        let bytes =
            |name| tensors.get(name).map(|tensor| read(tensor.buffer(), tensor.offset(), tensor.bytes())).unwrap();
        assert!(bytes("long") == long.data);
        assert_eq!(bytes("narrow"), [1.0f32, -3.0].map(f32::to_le_bytes).concat());
        own.mirror[..4].copy_from_slice(&[10, 11, 18, 19].map(|at| sliced.data[at]));
        own.check("a slice");
    }
    check_left_alone(&mut own);
    tensors.map(drop)
}

/// More tensors than the window holds. The first of every three is kept, and the others' memory is used again.
fn stream(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let tensors = Vec::from_iter((0..7).map(|number| random(&number.to_string(), "U8", 8, &[30_000])));
    let folder = Folder::new(&[(SHARDS[0], &encode(&tensors))]);
    let (mut kept, mut options) = (Vec::new(), TensorStreamOptions::default());
    (options.tier, options.window_bytes) = (Some(tier), 256 << 10);
    let streams = if tier == Tier::System { &[][..] } else { &[Stream::LEGACY] };
    let streamed = slowly(|| {
        trial.risk(|context| {
            let upload = Upload::new(context, &Checkpoint::open(folder.path(SHARDS[0]))?);
            upload.enqueue_all(Cast::None)?;
            let (mut stream, mut count) = (upload.stream(&options)?, 0);
            while let Some(tensor) = stream.next_after(streams, None)? {
                kept.extend((count % 3 == 0).then_some(tensor));
                count += 1;
            }
            assert_eq!(count, tensors.len());
            Ok(())
        })
    });
    for (tensor, expected) in kept.iter().zip(tensors.iter().step_by(3)) {
        assert!(read(tensor.buffer(), tensor.offset(), tensor.bytes()) == expected.data);
    }
    streamed
}
