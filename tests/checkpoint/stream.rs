//! Streams: their order, their window, their failures, and when their memory is used again.

use std::collections::HashSet;
use std::time::Duration;

use fastrand::Rng;
use kvferry::checkpoint::{Cast, Checkpoint, Entry, Tensor, TensorStream, TensorStreamOptions};
use kvferry::{Counter, ErrorKind, Tier};

use crate::common::driver::Lane;
use crate::files::{Folder, Stored, encode, random, refused};
use crate::rig::{FILE, MIB, Rig, evict, quietly, stored};

const KIB: u64 = 1 << 10;

fn of_sizes(sizes: impl IntoIterator<Item = u64>) -> Vec<Stored> {
    sizes.into_iter().enumerate().map(|(number, bytes)| random(&format!("t{number}"), "U8", 8, &[bytes])).collect()
}

fn options(rig: &Rig, window_bytes: u64) -> TensorStreamOptions {
    let mut options = TensorStreamOptions::default();
    (options.tier, options.window_bytes) = (Some(rig.tier), window_bytes);
    options
}

fn stream(rig: &Rig, checkpoint: &Checkpoint, window_bytes: u64) -> TensorStream {
    let upload = rig.upload(checkpoint, &[]).unwrap();
    upload.enqueue_all(Cast::None).unwrap();
    upload.stream(&options(rig, window_bytes)).unwrap()
}

/// What the context has read once all that was started has ended.
fn bytes_read(rig: &Rig) -> u64 {
    rig.context.drain(None).unwrap();
    rig.context.counter(Counter::BufferedIoBytes, None)
}

#[test]
fn every_tensor_keeps_its_bytes_for_as_long_as_it_is_held() {
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let mut size = || {
            let most = [1, 300, 40 * KIB, 700 * KIB][rng.usize(..4)];
            rng.u64(..most)
        };
        let tensors = of_sizes((0..60).map(|_| size()));
        let (_folder, checkpoint) = stored(&tensors);
        for rig in Rig::all() {
            let (window_bytes, mut held, mut names) = (1 << rng.u32(8..24), Vec::<Tensor>::new(), Vec::new());
            let check = |tensor: &Tensor| {
                let expected = tensors.iter().find(|stored| stored.name == tensor.name()).unwrap();
                assert!(rig.bytes(tensor) == expected.data, "seed {seed}: {} in {} memory", tensor.name(), rig.tier);
                assert_eq!((tensor.buffer().as_ptr() as u64 + tensor.offset()) % 256, 0, "seed {seed}");
            };
            for tensor in stream(&rig, &checkpoint, window_bytes).map(Result::unwrap) {
                names.push(tensor.name().to_owned());
                held.push(tensor);
                while !held.is_empty() && rng.u8(..5) < 2 {
                    check(&held.swap_remove(rng.usize(..held.len())));
                }
            }
            held.iter().for_each(check);
            assert!(names.iter().eq(checkpoint.tensors().iter().map(|tensor| tensor.name())), "seed {seed}");
        }
    }
}

#[test]
fn the_reads_fill_the_window_and_no_more_whether_tensors_are_kept_or_not() {
    let (window_bytes, each, count) = (4 * MIB, 100 * KIB, 120);
    let (_folder, checkpoint) = stored(&of_sizes([each; 120]));
    for (rig, keeps) in [false, true].into_iter().flat_map(|keeps| Rig::all().into_iter().map(move |rig| (rig, keeps)))
    {
        let (before, mut kept, mut places) = (bytes_read(&rig), Vec::new(), HashSet::new());
        for (number, tensor) in (1..).zip(stream(&rig, &checkpoint, window_bytes).map(Result::unwrap)) {
            let ahead = bytes_read(&rig) - before - number * each;
            let staging = rig.context.counter(Counter::StagingPeakBytes, None);
            assert!(ahead + each + staging <= window_bytes, "{ahead} bytes ahead of tensor {number}");
            assert!(ahead >= (window_bytes / 2).min((count - number) * each), "{ahead} ahead of tensor {number}");
            places.insert(tensor.buffer().as_ptr());
            kept.extend(keeps.then_some(tensor));
        }
        assert!(keeps || places.len() as u64 * each <= window_bytes, "{} places", places.len());
    }
}

#[test]
fn a_tensor_larger_than_the_window_comes_alone() {
    let (rig, tensors) = (Rig::host(), of_sizes([KIB, 3 * MIB, KIB]));
    let (_folder, checkpoint) = stored(&tensors);
    let mut read_by_then = Vec::new();
    for (tensor, expected) in stream(&rig, &checkpoint, MIB).map(Result::unwrap).zip(&tensors) {
        read_by_then.push(bytes_read(&rig));
        assert!(rig.bytes(&tensor) == expected.data);
    }
    assert_eq!(read_by_then, [KIB, 3 * MIB + KIB, 3 * MIB + 2 * KIB]);
}

#[test]
fn small_tensors_share_allocations_though_the_window_is_full() {
    // It is full of the large tensor that was given last, or of those that are read ahead of the kept ones.
    for first in [2 * MIB, 256] {
        let (_folder, checkpoint) = stored(&of_sizes([first].into_iter().chain([256; 8000])));
        let kept = Vec::from_iter(stream(&Rig::host(), &checkpoint, MIB).map(Result::unwrap));
        let pages: HashSet<u64> = kept.iter().map(|tensor| tensor.buffer().as_ptr() as u64 / 4096).collect();
        assert!(pages.len() < kept.len() / 12, "{} pages after a tensor of {first} bytes", pages.len());
    }
}

#[test]
fn an_order_that_jumps_between_files_does_not_start_a_transfer_for_every_tensor_at_once() {
    let (rig, tensors) = (Rig::host(), of_sizes([8; 3000]));
    let (first, second) = tensors.split_at(1500);
    let folder = Folder::new(&[("a", &encode(first)), ("b", &encode(second))]);
    let checkpoint = Checkpoint::open_files(&[folder.path("a"), folder.path("b")]).unwrap();
    let order = Vec::from_iter(first.iter().zip(second).flat_map(<[_; 2]>::from));
    let upload = rig.upload(&checkpoint, &Vec::from_iter(order.iter().map(|tensor| Entry::new(&tensor.name)))).unwrap();
    let mut options = options(&rig, 0);
    options.keep_order = true;
    let stream = upload.stream(&options).unwrap();
    assert!(bytes_read(&rig) < 8 * 1500);
    assert!(stream.map(|tensor| rig.bytes(&tensor.unwrap())).eq(order.iter().map(|tensor| tensor.data.clone())));
}

#[test]
fn the_page_cache_is_released_behind_the_reads_and_not_ahead_of_them() {
    let (folder, checkpoint) = stored(&of_sizes([4 * MIB; 6]));
    if !evict(&folder, FILE) {
        return println!("skipped: the temporary folder is not on a disk with direct I/O");
    }
    std::fs::read(folder.path(FILE)).unwrap();
    let direct_bytes = [(); 2].map(|()| {
        let rig = Rig::host();
        let (upload, mut options) = (rig.upload(&checkpoint, &[]).unwrap(), options(&rig, MIB));
        options.release_page_cache = true;
        upload.enqueue_all(Cast::None).unwrap();
        assert_eq!(upload.stream(&options).unwrap().map(Result::unwrap).count(), 6);
        rig.context.counter(Counter::DirectIoBytes, None)
    });
    assert_eq!(direct_bytes, [0, 24 * MIB]);
}

#[test]
fn a_failure_comes_after_the_tensors_before_it_and_says_how_many_there_were() {
    let tensors = of_sizes([KIB; 4]);
    let folder = Folder::new(&[("a", &encode(&tensors[..3])), ("b", &encode(&tensors[3..]))]);
    let checkpoint = Checkpoint::open_files(&[folder.path("a"), folder.path("b")]).unwrap();
    std::fs::remove_file(folder.path("b")).unwrap();
    for rig in Rig::all() {
        let mut stream = stream(&rig, &checkpoint, 0);
        let given = Vec::from_iter(stream.by_ref().take(3).map(Result::unwrap));
        let error = refused(stream.next().unwrap(), &["t3", "missing", "gave 3 of 4"]);
        assert_eq!((error.kind(), stream.next_after(&[], None).unwrap_err()), (ErrorKind::NotFound, error));
        assert!(stream.next().is_none());
        assert!(given.iter().zip(&tensors).all(|(tensor, expected)| rig.bytes(tensor) == expected.data));
    }
}

#[test]
fn a_file_that_changes_midway_gives_no_tensor_of_its_new_bytes() {
    let (rig, tensors) = (Rig::host(), of_sizes([MIB; 6]));
    let (folder, checkpoint) = stored(&tensors);
    let mut stream = stream(&rig, &checkpoint, MIB);
    assert!(rig.bytes(&stream.next().unwrap().unwrap()) == tensors[0].data);
    std::fs::write(folder.path(FILE), encode(&of_sizes([MIB; 7]))).unwrap();
    refused(stream.next().unwrap(), &["changed", "gave 1 of 6"]);
}

#[test]
fn an_entry_with_a_destination_is_refused_and_the_upload_can_still_finish() {
    let (rig, tensors) = (Rig::host(), of_sizes([KIB]));
    let (_folder, checkpoint) = stored(&tensors);
    let buffer = rig.poisoned(KIB);
    let upload = rig.upload(&checkpoint, &[Entry::new("t0").destination(&buffer, 0)]).unwrap();
    refused(upload.stream(&options(&rig, 0)), &["t0", "destination"]);
    rig.assert_holds(&upload.finish(&rig.options(), quietly).unwrap(), &tensors);
    refused(upload.stream(&options(&rig, 0)), &["finished"]);
}

#[test]
fn memory_is_written_again_only_after_the_work_that_reads_it() {
    let (each, count) = (64 * KIB, 40);
    let tensors = of_sizes([each; 40]);
    let (_folder, checkpoint) = stored(&tensors);
    for rig in Rig::all().into_iter().filter(|rig| rig.tier != Tier::System) {
        let (lane, parameters) = (Lane::new(), rig.poisoned(each * count));
        let mut stream = stream(&rig, &checkpoint, MIB);
        // Another test's free waits for every stream and holds up the driver, so the stall must end by itself.
        let mut gate = Some(lane.stall(Duration::from_millis(500)));
        let mut to = parameters.as_ptr();
        loop {
            match stream.next_after(&[lane.stream()], Some(Duration::from_millis(50))) {
                Ok(Some(tensor)) => {
                    lane.copy(to, tensor.buffer().as_ptr(), each as usize);
                    to = to.wrapping_add(each as usize);
                }
                Ok(None) => break,
                Err(error) if error.kind() == ErrorKind::Timeout => drop(gate.take()),
                Err(error) => panic!("{error}"),
            }
        }
        lane.synchronize();
        let expected = Vec::from_iter(tensors.iter().flat_map(|tensor| tensor.data.iter().copied()));
        assert!(rig.read(&parameters, 0, each * count) == expected, "in {} memory", rig.tier);
    }
}
