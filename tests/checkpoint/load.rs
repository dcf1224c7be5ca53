//! What arrives, in every tier, against element-by-element arithmetic.

use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use half::{bf16, f16};
use kvferry::checkpoint::{Cast, Checkpoint, Entry, TensorDtype};
use kvferry::{Counter, Order, Stream, Tier};

use crate::files::{Folder, INDEX, Stored, encode, framed, index, random};
use crate::rig::{FILE, MIB, POISON, Rig, evict, quietly, stored};

const DTYPES: [(u64, &str); 6] = [
    (4, "F4"),
    (6, "F6_E2M3 F6_E3M2"),
    (8, "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ"),
    (16, "I16 U16 F16 BF16"),
    (32, "I32 U32 F32"),
    (64, "C64 F64 I64 U64"),
];

fn every_dtype() -> Vec<Stored> {
    let of = |(bits, names): (u64, &'static str)| names.split(' ').map(move |name| random(name, name, bits, &[3, 4]));
    DTYPES.into_iter().flat_map(of).collect()
}

fn encoded(dtype: TensorDtype, value: f32) -> Vec<u8> {
    match dtype {
        TensorDtype::F16 => f16::from_f32(value).to_le_bytes().into(),
        TensorDtype::BF16 => bf16::from_f32(value).to_le_bytes().into(),
        _ => value.to_le_bytes().into(),
    }
}

fn decoded(dtype: TensorDtype, bytes: &[u8]) -> f32 {
    match dtype {
        TensorDtype::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).into(),
        TensorDtype::BF16 => bf16::from_le_bytes([bytes[0], bytes[1]]).into(),
        _ => f32::from_le_bytes(bytes[..4].try_into().unwrap()),
    }
}

fn floats(rng: &mut Rng, name: &str, dtype: TensorDtype, shape: &[u64]) -> Stored {
    let data = (0..shape.iter().product()).flat_map(|_: u64| encoded(dtype, (rng.f32() - 0.5) * 999.0)).collect();
    Stored { name: name.into(), dtype: dtype.name(), shape: shape.into(), data }
}

#[test]
fn every_dtype_and_odd_shape_loads_as_stored_and_aligned() {
    let mut tensors = every_dtype();
    tensors.extend([random("scalar", "F64", 64, &[]), random("none", "F16", 16, &[0, 1 << 62, 1 << 62])]);
    tensors.extend([random("é/重 \"q\"\n", "U8", 8, &[1]), random("", "I32", 32, &[1, 1, 3])]);
    let (_folder, checkpoint) = stored(&tensors);
    for rig in Rig::all() {
        let loaded = rig.load_all(&checkpoint, Cast::None).unwrap();
        rig.assert_holds(&loaded, &tensors);
        for tensor in loaded.all() {
            assert_eq!(
                (tensor.buffer().tier(), (tensor.buffer().as_ptr() as u64 + tensor.offset()) % 256),
                (rig.tier, 0)
            );
        }
        assert_eq!(["F32", "F4"].map(|name| loaded.get(name).unwrap().strides()), [&[16, 4][..], &[]]);
        let kept = loaded.get("I64").unwrap().clone();
        drop(loaded);
        assert_eq!(rig.bytes(&kept), random("I64", "I64", 64, &[3, 4]).data);
        assert!(rig.load(&checkpoint, &[]).unwrap().all().is_empty());
    }
}

#[test]
fn random_slices_casts_and_strides_write_their_elements_and_nothing_else() {
    const FLOATS: [TensorDtype; 3] = [TensorDtype::F16, TensorDtype::BF16, TensorDtype::F32];
    let shapes: [&[u64]; 7] = [&[], &[150_001], &[37, 5003], &[601, 130], &[5, 7, 3001], &[3, 4, 3, 4, 3, 4], &[9, 9]];
    let mut rng = Rng::with_seed(0);
    let mut tensors = vec![random("odd", "U8", 8, &[3])];
    for (dtype, shape) in FLOATS.into_iter().flat_map(|dtype| shapes.map(|shape| (dtype, shape))) {
        tensors.push(floats(&mut rng, &format!("{dtype}{shape:?}"), dtype, shape));
    }
    let (folder, checkpoint) = stored(&tensors);
    let rigs = Rig::all();
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let (mut requests, mut expected) = (Vec::new(), Vec::new());
        for number in 0..rng.usize(1..6) {
            let tensor = rng.choice(&tensors[1..]).unwrap();
            let (from, to) = (tensor.dtype.parse::<TensorDtype>().unwrap(), rng.choice(FLOATS).unwrap());
            let ranges: Vec<Range<u64>> = Vec::from_iter(tensor.shape.iter().map(|&extent| match rng.bool() {
                true => 0..extent,
                false => rng.u64(0..=extent / 3)..rng.u64(extent / 2..=extent),
            }));
            let mut order: Vec<usize> = (0..ranges.len()).rev().collect();
            if rng.bool() {
                rng.shuffle(&mut order);
            }
            let (mut strides, mut span) = (vec![0; ranges.len()], to.bits() / 8);
            for axis in order {
                strides[axis] = span + rng.u64(0..2) * rng.u64(0..2) * to.bits() / 8;
                span = strides[axis] * (ranges[axis].end - ranges[axis].start).max(1);
            }
            let offset = (expected.len() as u64).next_multiple_of(4) + 4 * rng.u64(0..3);
            expected.resize((offset + span) as usize, POISON);
            'elements: for (element, bytes) in tensor.data.chunks(from.bits() as usize / 8).enumerate() {
                let (mut rest, mut at) = (element as u64, offset);
                for axis in (0..ranges.len()).rev() {
                    let coordinate = rest % tensor.shape[axis];
                    if !ranges[axis].contains(&coordinate) {
                        continue 'elements;
                    }
                    (rest, at) = (rest / tensor.shape[axis], at + (coordinate - ranges[axis].start) * strides[axis]);
                }
                let value = encoded(to, decoded(from, bytes));
                expected[at as usize..][..value.len()].copy_from_slice(&value);
            }
            requests.push((&tensor.name, number.to_string(), ranges, to, offset, strides));
        }
        if seed == 15 {
            evict(&folder, FILE);
        }
        for rig in &rigs {
            let buffer = rig.poisoned(expected.len() as u64);
            let entries = Vec::from_iter(requests.iter().map(|(name, result, ranges, to, offset, strides)| {
                let entry = Entry::new(name).named(result).ranges(ranges).cast(Cast::To(*to));
                entry.destination(&buffer, *offset).strides(strides)
            }));
            rig.load(&checkpoint, &entries).unwrap();
            assert!(
                rig.read(&buffer, 0, buffer.bytes()) == expected,
                "seed {seed} in {} memory: {requests:?}",
                rig.tier
            );
        }
    }
}

#[test]
fn several_names_fuse_by_column_into_one_buffer() {
    let parts = ["q", "k", "v"].map(|name| random(name, "I16", 16, &[50, 8]));
    let (_folder, checkpoint) = stored(&parts);
    let expected = (0..50).flat_map(|row| parts.iter().flat_map(move |part| part.data[row * 16 + 8..][..8].to_vec()));
    for rig in Rig::all() {
        let buffer = rig.poisoned(50 * 24);
        let entry =
            |(name, offset)| Entry::new(name).ranges(&[0..50, 4..8]).destination(&buffer, offset).strides(&[24, 2]);
        let loaded = rig.load(&checkpoint, &[("q", 0), ("k", 8), ("v", 16)].map(entry)).unwrap();
        assert_eq!(rig.read(&buffer, 0, 50 * 24), Vec::from_iter(expected.clone()));
        let k = loaded.get("k").unwrap();
        assert_eq!(
            (k.buffer().as_ptr(), k.offset(), k.shape(), k.strides()),
            (buffer.as_ptr(), 8, &[50, 4][..], &[24, 2][..])
        );
    }
}

#[test]
fn packed_elements_are_sliced_between_bytes() {
    let (four, six) = (random("four", "F4", 4, &[2, 8]), random("six", "F6_E2M3", 6, &[2, 8]));
    let (_folder, checkpoint) = stored(&[four.clone(), six.clone()]);
    for rig in Rig::all() {
        let loaded =
            rig.load(&checkpoint, &["four", "six"].map(|name| Entry::new(name).ranges(&[0..2, 4..8]))).unwrap();
        assert_eq!(rig.bytes(&loaded.all()[0]), [&four.data[2..4], &four.data[6..8]].concat());
        assert_eq!(rig.bytes(&loaded.all()[1]), [&six.data[3..6], &six.data[9..12]].concat());
    }
}

#[test]
fn floats_only_converts_three_dtypes_and_passes_the_rest() {
    let converted = [TensorDtype::F16, TensorDtype::BF16, TensorDtype::F32];
    let mut tensors = every_dtype();
    tensors.retain(|tensor| !converted.contains(&tensor.dtype.parse().unwrap()));
    let (mut expected, mut rng) = (tensors.clone(), Rng::with_seed(1));
    for dtype in converted {
        let tensor = floats(&mut rng, dtype.name(), dtype, &[128]);
        let values = tensor.data.chunks(dtype.bits() as usize / 8).map(|bytes| decoded(dtype, bytes));
        let data = values.flat_map(|value| encoded(TensorDtype::F16, value)).collect();
        expected.push(Stored { dtype: "F16", data, ..tensor.clone() });
        tensors.push(tensor);
    }
    let (_folder, checkpoint) = stored(&tensors);
    for rig in Rig::all() {
        rig.assert_holds(&rig.load_all(&checkpoint, Cast::Floats(TensorDtype::F16)).unwrap(), &expected);
    }
}

#[test]
fn many_shards_of_many_small_tensors_arrive() {
    let tensors =
        Vec::from_iter((0..1500).map(|n| random(&format!("t{n}"), "U8", 8, &[[256, 512, 7, 0, 3000][n % 5]])));
    let shards = Vec::from_iter(tensors.chunks(40).enumerate().map(|(n, part)| (format!("s{n}"), encode(part))));
    let map = index(&Vec::from_iter(tensors.iter().enumerate().map(|(n, tensor)| (&*tensor.name, &*shards[n / 40].0))));
    let files = shards.iter().map(|(name, content)| (&**name, &**content)).chain([(INDEX, &*map)]);
    let folder = Folder::new(&Vec::from_iter(files));
    for rig in Rig::all() {
        rig.assert_holds(&rig.load_all(&Checkpoint::open(folder.path("")).unwrap(), Cast::None).unwrap(), &tensors);
    }
}

#[test]
fn a_tensor_many_times_the_staging_limit_arrives_cached_or_cold_with_progress() {
    let tensors = [random("odd", "U8", 8, &[5]), random("large", "BF16", 16, &[3, 2 * MIB + 1])];
    let (folder, checkpoint) = stored(&tensors);
    let total = tensors.iter().map(|tensor| tensor.data.len() as u64).sum();
    for (rig, cold) in [false, true].into_iter().flat_map(|cold| Rig::all().into_iter().map(move |rig| (rig, cold))) {
        let direct = cold && evict(&folder, FILE);
        let before = rig.context.counter(Counter::DirectIoBytes, None);
        let (upload, mut reports) = (rig.upload(&checkpoint, &["large", "odd"].map(Entry::new)).unwrap(), Vec::new());
        let report = |done, all| {
            reports.push((done, all));
            ControlFlow::Continue(())
        };
        let mut options = rig.options();
        options.bypass_page_cache = true;
        rig.assert_holds(&upload.finish(&options, report).unwrap(), &tensors);
        assert!(reports.is_sorted() && (reports[0], reports[reports.len() - 1]) == ((0, total), (total, total)));
        assert!(rig.context.counter(Counter::StagingPeakBytes, None) <= MIB);
        match rig.context.counter(Counter::DirectIoBytes, None) - before {
            read if direct => assert!(read > total * 9 / 10, "{read} of {total} bytes were read directly"),
            _ if cold => println!("skipped: the temporary folder is not on a disk with direct I/O"),
            read => assert_eq!(read, 0),
        }
    }
}

#[test]
fn the_page_cache_is_released_only_when_asked() {
    let (folder, checkpoint) = stored(&[random("t", "U8", 8, &[8 * MIB])]);
    if !evict(&folder, FILE) {
        return println!("skipped: the temporary folder is not on a disk with direct I/O");
    }
    std::fs::read(folder.path(FILE)).unwrap();
    let direct_bytes = [false, true, false].map(|release| {
        let rig = Rig::host();
        let mut options = rig.options();
        (options.release_page_cache, options.bypass_page_cache) = (release, !release);
        rig.upload(&checkpoint, &[Entry::new("t")]).unwrap().finish(&options, quietly).unwrap();
        rig.context.counter(Counter::DirectIoBytes, None)
    });
    assert_eq!(direct_bytes, [0, 0, 8 * MIB]);
}

#[test]
fn a_shard_of_a_tensor_reads_only_its_part() {
    let (_folder, checkpoint) = stored(&[random("t", "F16", 16, &[64, 16_384])]);
    for ranges in [[16..32, 0..16_384], [0..64, 4096..8192]] {
        let rig = Rig::host();
        rig.load(&checkpoint, &[Entry::new("t").ranges(&ranges)]).unwrap();
        assert_eq!(rig.context.counter(Counter::BufferedIoBytes, None), MIB / 2);
    }
}

/// A sparse file of one U8 tensor that ends with `mark`.
pub fn sparse(bytes: u64, mark: &[u8]) -> (Folder, Checkpoint) {
    let header = framed(&format!(r#"{{"t":{{"dtype":"U8","shape":[{bytes}],"data_offsets":[0,{bytes}]}}}}"#), &[]);
    let folder = Folder::new(&[(FILE, &header)]);
    let file = std::fs::File::options().write(true).open(folder.path(FILE)).unwrap();
    file.write_all_at(mark, header.len() as u64 + bytes - mark.len() as u64).unwrap();
    let checkpoint = Checkpoint::open(folder.path(FILE)).unwrap();
    (folder, checkpoint)
}

#[test]
fn offsets_past_32_bits_reach_their_bytes_on_both_sides() {
    const FAR: u64 = (1 << 32) + 4096;
    let (_folder, checkpoint) = sparse(FAR, b"mark");
    for rig in Rig::all().into_iter().filter(|rig| rig.tier != Tier::Pinned) {
        let tail = FAR - 8..FAR;
        let loaded = rig.load(&checkpoint, &[Entry::new("t").ranges(std::slice::from_ref(&tail))]).unwrap();
        assert_eq!(rig.bytes(&loaded.all()[0]), b"\0\0\0\0mark");
    }
    let (rig, last_two) = (Rig::host(), FAR - 2..FAR);
    let buffer = rig.context.allocate(FAR + 1, Tier::System, &Default::default()).unwrap();
    let entry = Entry::new("t").ranges(std::slice::from_ref(&last_two)).destination(&buffer, 0).strides(&[FAR]);
    rig.load(&checkpoint, &[entry]).unwrap();
    assert_eq!([0, FAR].map(|offset| rig.read(&buffer, offset, 1)), [b"r", b"k"]);
}

#[test]
fn a_whole_tensor_past_2_gib_brings_its_marked_tail() {
    const BYTES: u64 = (1 << 31) + 4096;
    let (_folder, checkpoint) = sparse(BYTES, b"mark");
    let rig = Rig::gpu().unwrap_or_else(Rig::host);
    let loaded = rig.load_all(&checkpoint, Cast::None).unwrap();
    assert_eq!(rig.read(loaded.all()[0].buffer(), BYTES - 5, 5), b"\0mark");
}

#[test]
fn writes_wait_for_the_callers_stream() {
    let Some(rig) = Rig::gpu() else { return };
    let tensors = [random("t", "U8", 8, &[4096])];
    let (_folder, checkpoint) = stored(&tensors);
    let (buffer, bytes) = (rig.poisoned(32 * MIB), 32 * MIB);
    let zeros = rig.context.allocate(bytes, Tier::Pinned, &Default::default()).unwrap();
    let upload = rig.upload(&checkpoint, &[Entry::new("t").destination(&buffer, 0)]).unwrap();
    let overwrite =
        |_| rig.context.copy_buffer((&zeros, 0), (&buffer, 0), bytes, Order::On(Stream::LEGACY), &Default::default());
    let earlier = Vec::from_iter((0..30).map(overwrite));
    let mut options = rig.options();
    options.after = Some(Stream::LEGACY);
    let loaded = upload.finish(&options, quietly).unwrap();
    earlier.into_iter().for_each(|transfer| transfer.unwrap().wait(None).unwrap());
    rig.assert_holds(&loaded, &tensors);
}
