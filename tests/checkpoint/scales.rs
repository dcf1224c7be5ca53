//! FP8 widened by a tensor of scales. The oracle decodes each format from its definition, and rounds with `half`.

use fastrand::Rng;
use half::{bf16, f16};
use kvferry::checkpoint::{Cast, Checkpoint, Entry, TensorDtype};
use kvferry::{Counter, ErrorKind, Tier};

use crate::files::{Folder, Stored, encode, random, refused};
use crate::rig::{MIB, POISON, Rig, evict, quietly, stored};
use crate::slices::Part;

const WIDE: [TensorDtype; 3] = [TensorDtype::BF16, TensorDtype::F16, TensorDtype::F32];
const SCALE_DTYPES: [(&str, u64); 4] = [("F32", 32), ("BF16", 16), ("F16", 16), ("F8_E8M0", 8)];

fn value(tensor: &Stored, index: usize) -> f32 {
    let (data, byte) = (&tensor.data, i32::from(tensor.data[index]));
    let pair = || u16::from_le_bytes([data[2 * index], data[2 * index + 1]]);
    let sign = if byte < 128 { 1.0 } else { -1.0 };
    match (tensor.dtype, byte >> 3 & 15, byte & 7) {
        ("F32", ..) => f32::from_le_bytes(data[4 * index..][..4].try_into().unwrap()),
        ("BF16", ..) => bf16::from_bits(pair()).to_f32(),
        ("F16", ..) => f16::from_bits(pair()).to_f32(),
        ("F8_E8M0" | "U8", ..) if byte == 255 => f32::NAN,
        ("F8_E8M0" | "U8", ..) => 2f64.powi(byte - 127) as f32,
        ("F8_E5M2", ..) => f16::from_bits((byte as u16) << 8).to_f32(),
        (_, 15, 7) => f32::NAN,
        (_, 0, fraction) => sign * fraction as f32 / 512.0,
        (_, exponent, fraction) => sign * (8 + fraction) as f32 * 2f32.powi(exponent - 10),
    }
}

/// A weight, its scales, and the block that shares one, with an extent for each dimension.
struct Scaled {
    weight: Stored,
    scales: Stored,
    block: Vec<u64>,
}

impl Scaled {
    /// Random bits, and so NaNs, infinities, zeros and subnormals, in both tensors.
    fn new(number: usize, shape: &[u64], scales: &[u64], block: &[u64]) -> Self {
        let (dtype, bits) = SCALE_DTYPES[number % 4];
        let weight = random(&format!("{number}.weight"), ["F8_E4M3", "F8_E4M3", "F8_E5M2"][number % 3], 8, shape);
        Self { weight, scales: random(&format!("{number}.scale"), dtype, bits, scales), block: block.into() }
    }

    fn entry(&self, dtype: TensorDtype) -> Entry<'_> {
        Entry::new(&self.weight.name).scale(&self.scales.name).cast(Cast::To(dtype))
    }

    fn expected(&self, dtype: TensorDtype, element: usize) -> Vec<u8> {
        let (mut rest, mut scale, mut stride) = (element as u64, 0, 1);
        for (&extent, &block) in self.weight.shape.iter().zip(&self.block).rev() {
            scale += rest % extent / block * stride;
            (rest, stride) = (rest / extent, stride * extent.div_ceil(block));
        }
        let real = value(&self.weight, element) * value(&self.scales, scale as usize);
        match (dtype, real.is_nan()) {
            (TensorDtype::F32, true) => vec![0xff, 0xff, 0xff, 0x7f],
            (TensorDtype::F32, false) => real.to_le_bytes().into(),
            (_, true) => vec![0xff, 0x7f],
            (TensorDtype::F16, false) => f16::from_f32(real).to_le_bytes().into(),
            (_, false) => bf16::from_f32(real).to_le_bytes().into(),
        }
    }

    fn whole(&self, dtype: TensorDtype) -> Vec<u8> {
        (0..self.weight.data.len()).flat_map(|element| self.expected(dtype, element)).collect()
    }
}

/// Every other case has its scales in a file of their own.
fn in_two_files(cases: &[Scaled]) -> (Folder, Checkpoint) {
    let mut files = [Vec::new(), Vec::new()];
    for (number, case) in cases.iter().enumerate() {
        files[0].push(case.weight.clone());
        files[number % 2].push(case.scales.clone());
    }
    let folder = Folder::new(&[("a.safetensors", &encode(&files[0])), ("b.safetensors", &encode(&files[1]))]);
    let checkpoint = Checkpoint::open_files(&[folder.path("a.safetensors"), folder.path("b.safetensors")]).unwrap();
    (folder, checkpoint)
}

/// The shapes of a weight and its scales, and the block that they imply.
const IMPLIED: [[&[u64]; 3]; 17] = [
    [&[576, 300], &[5, 3], &[128, 128]],
    [&[192, 256], &[2, 2], &[128, 128]],
    [&[40, 56], &[], &[40, 56]],
    [&[40, 56], &[1], &[40, 56]],
    [&[48, 48], &[48], &[1, 48]],
    [&[9, 20_000], &[9, 1], &[1, 20_000]],
    [&[40, 56], &[1, 56], &[40, 1]],
    [&[100, 640], &[100, 20], &[1, 32]],
    [&[12, 70], &[12, 3], &[1, 32]],
    [&[30, 90], &[10, 30], &[3, 3]],
    [&[3, 130, 260], &[3, 2, 3], &[1, 128, 128]],
    [&[4, 6, 10], &[4], &[1, 6, 10]],
    [&[4, 6, 10], &[4, 6], &[1, 1, 10]],
    [&[256, 384], &[2, 1, 3, 1], &[128, 128]],
    [&[], &[1], &[]],
    // These two have more scales than a slot has room for.
    [&[3, 30_000], &[3, 30_000], &[1, 1]],
    [&[3, 30_000], &[1, 30_000], &[3, 1]],
];

fn implied_cases() -> Vec<Scaled> {
    IMPLIED
        .iter()
        .enumerate()
        .map(|(number, [shape, scales, block])| Scaled::new(number, shape, scales, block))
        .collect()
}

#[test]
fn each_usual_shape_of_scales_is_applied_in_every_tier() {
    let mut cases = implied_cases();
    // MXFP8, as checkpoints mostly store it.
    cases.push(Scaled { scales: random("exponents", "U8", 8, &[5, 2]), ..Scaled::new(17, &[5, 64], &[], &[1, 32]) });
    let (_folder, checkpoint) = in_two_files(&cases);
    for dtype in WIDE {
        let expected = Vec::from_iter(cases.iter().map(|case| case.whole(dtype)));
        // The scales come too, so that pieces mix scaled moves with others.
        let entries = Vec::from_iter(cases.iter().flat_map(|case| [case.entry(dtype), Entry::new(&case.scales.name)]));
        for rig in Rig::all() {
            let loaded = rig.load(&checkpoint, &entries).unwrap();
            for (case, expected) in cases.iter().zip(&expected) {
                let (name, tier) = (&case.weight.name, rig.tier);
                assert!(rig.bytes(loaded.get(name).unwrap()) == *expected, "{name} as {dtype} in {tier} memory");
                assert!(rig.bytes(loaded.get(&case.scales.name).unwrap()) == case.scales.data);
            }
        }
    }
}

#[test]
fn every_weight_meets_every_kind_of_scale() {
    let edges = [0.0, -0.0, 1e-45, 1e-39, 1.2e-8, 0.1, -3.0, 146.3, 3e38, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let scales: [Vec<u8>; 4] = [
        edges.iter().flat_map(|edge| edge.to_le_bytes()).collect(),
        edges.iter().flat_map(|&edge| bf16::from_f32(edge).to_le_bytes()).collect(),
        edges.iter().flat_map(|&edge| f16::from_f32(edge * 8.0).to_le_bytes()).collect(),
        vec![0, 1, 2, 100, 111, 126, 127, 128, 140, 253, 254, 255],
    ];
    let mut cases = Vec::from_iter((0..12).map(|number| Scaled::new(number, &[12, 256], &[12], &[1, 256])));
    for (number, case) in cases.iter_mut().enumerate() {
        (case.weight.data, case.scales.data) = ((0..12 * 256).map(|at| at as u8).collect(), scales[number % 4].clone());
    }
    let (_folder, checkpoint) = in_two_files(&cases);
    for rig in Rig::all() {
        for dtype in WIDE {
            let loaded = rig.load(&checkpoint, &Vec::from_iter(cases.iter().map(|case| case.entry(dtype)))).unwrap();
            for (case, tensor) in cases.iter().zip(loaded.all()) {
                assert!(rig.bytes(tensor) == case.whole(dtype), "{} as {dtype} in {} memory", tensor.name(), rig.tier);
            }
        }
    }
}

#[test]
fn scales_follow_their_elements_through_views_steps_shards_and_strides() {
    let mut cases = implied_cases();
    cases.push(Scaled::new(17, &[5, 7, 11, 13], &[3, 3, 3, 3], &[2, 3, 5, 6]));
    let (_folder, checkpoint) = in_two_files(&cases);
    for rig in Rig::all() {
        for seed in 0..180 {
            let (mut rng, case) = (Rng::with_seed(seed), &cases[seed as usize % cases.len()]);
            let (part, dtype) = (Part::random(&mut rng, &case.weight.shape), rng.choice(WIDE).unwrap());
            let mut order = Vec::from_iter((0..part.shape.len()).rev());
            if rng.bool() {
                rng.shuffle(&mut order);
            }
            let (mut strides, size) = (vec![0; order.len()], dtype.bits() / 8);
            let (mut span, offset) = (size, size * rng.u64(..3));
            for axis in order {
                strides[axis] = span + size * u64::from(rng.u8(..4) == 0);
                span = strides[axis] * part.shape[axis];
            }
            let mut expected = vec![POISON; (offset + span + 16) as usize];
            for (number, &element) in part.elements.iter().enumerate() {
                let (mut rest, mut at) = (number as u64, offset);
                for (extent, stride) in part.shape.iter().zip(&strides).rev() {
                    (at, rest) = (at + rest % extent * stride, rest / extent);
                }
                expected[at as usize..][..size as usize].copy_from_slice(&case.expected(dtype, element));
            }
            let buffer = rig.poisoned(expected.len() as u64);
            let entry = part.of(case.entry(dtype)).scale_block(&case.block).destination(&buffer, offset);
            rig.load(&checkpoint, &[entry.strides(&strides)]).unwrap();
            assert!(rig.read(&buffer, 0, buffer.bytes()) == expected, "seed {seed} in {} memory", rig.tier);
        }
    }
}

#[test]
fn the_ranks_shards_of_columns_make_up_the_whole() {
    let cases = [Scaled::new(0, &[200, 2400], &[2, 19], &[128, 128])];
    let (_folder, checkpoint) = in_two_files(&cases);
    let whole = cases[0].whole(TensorDtype::BF16);
    for rig in Rig::all() {
        for rank in 0..8 {
            let loaded = rig.load(&checkpoint, &[cases[0].entry(TensorDtype::BF16).shard(1, rank, 8)]).unwrap();
            let expected = whole.chunks(2 * 300).skip(rank as usize).step_by(8).flatten();
            assert!(rig.bytes(&loaded.all()[0]).iter().eq(expected), "rank {rank} in {} memory", rig.tier);
        }
    }
}

#[test]
fn scales_are_read_directly_too_and_within_the_staging_budget() {
    let cases = [0, 1].map(|number| Scaled::new(4 * number + number % 2, &[256, 4096], &[256, 128], &[1, 32]));
    let (folder, checkpoint) = in_two_files(&cases);
    let expected = cases.each_ref().map(|case| case.whole(TensorDtype::BF16));
    for rig in Rig::all().into_iter().filter(|rig| rig.tier != Tier::Pinned) {
        _ = ["a.safetensors", "b.safetensors"].map(|name| evict(&folder, name));
        let mut options = rig.options();
        options.release_page_cache = true;
        let upload = rig.upload(&checkpoint, &cases.each_ref().map(|case| case.entry(TensorDtype::BF16))).unwrap();
        let loaded = upload.finish(&options, quietly).unwrap();
        let stored: usize = cases.iter().map(|case| case.weight.data.len() + case.scales.data.len()).sum();
        let count = |counter| rig.context.counter(counter, None);
        assert_eq!(count(Counter::DirectIoBytes) + count(Counter::BufferedIoBytes), stored as u64);
        assert!(count(Counter::StagingPeakBytes) <= MIB);
        assert!(loaded.all().iter().map(|tensor| rig.bytes(tensor)).eq(expected.clone()), "in {} memory", rig.tier);
    }
}

#[test]
fn a_file_of_scales_that_has_changed_fails_the_load_by_name() {
    let cases = [0, 1].map(|number| Scaled::new(number, &[8, 8], &[8], &[1, 8]));
    let (folder, checkpoint) = in_two_files(&cases);
    std::fs::write(folder.path("b.safetensors"), b"short").unwrap();
    for rig in Rig::all() {
        let entries = cases.each_ref().map(|case| case.entry(TensorDtype::F32));
        refused(rig.load(&checkpoint, &entries), &["scale \"1.scale\"", "b.safetensors", "truncated"]);
    }
}

#[test]
fn a_scale_that_does_not_fit_is_refused_by_name_and_cause() {
    let (_folder, checkpoint) = stored(&[
        random("w", "F8_E4M3", 8, &[6, 192]),
        random("half", "F16", 16, &[6, 192]),
        random("deep", "F8_E4M3", 8, &[3; 9]),
        random("empty", "F8_E4M3", 8, &[0, 4]),
        random("one", "F32", 32, &[]),
        random("none", "F32", 32, &[0, 1]),
        random("fused", "F32", 32, &[3]),
        random("columns", "F32", 32, &[192]),
        random("groups", "F32", 32, &[6, 2]),
        random("many", "F32", 32, &[7, 1]),
        random("corners", "F32", 32, &[2; 9]),
        random("bytes", "U8", 8, &[6, 1]),
        random("turned", "F32", 32, &[1, 6]),
        random("turned_blocks", "F32", 32, &[2, 1]),
    ]);
    let widened = |name| Entry::new(name).cast(Cast::To(TensorDtype::BF16));
    let (rig, w) = (Rig::host(), || widened("w"));
    for (entry, words) in [
        (w().scale("fused"), ["scale \"fused\"", "implies no blocks", "give the shape"]),
        (w().scale("columns"), ["scale \"columns\"", "implies no blocks", "[6, 192]"]),
        (w().scale("none"), ["scale \"none\"", "implies no blocks", "[0, 1]"]),
        (w().scale("many"), ["scale \"many\"", "implies no blocks", "[7, 1]"]),
        (w().scale("turned"), ["scale \"turned\"", "transpose", "give the shape"]),
        (w().scale("turned_blocks"), ["scale \"turned_blocks\"", "transpose", "give the shape"]),
        (w().scale("groups"), ["scale \"groups\"", "both 96 and 128", "give the shape"]),
        (w().scale("groups").scale_block(&[64]), ["scale \"groups\"", "[6, 2]", "need [6, 3]"]),
        (w().scale("groups").scale_block(&[1, 0]), ["scale \"groups\"", "[1, 0]", "extent of 0"]),
        (w().scale("groups").scale_block(&[1, 1, 96]), ["scale \"groups\"", "3 dimensions", "[6, 192]"]),
        (w().scale("bytes"), ["scale \"bytes\"", "is U8", "F8_E8M0"]),
        (w().scale_block(&[1, 96]), ["tensor \"w\"", "block", "needs a scale"]),
        (w().scale("one").cast(Cast::None), ["scale \"one\"", "widened", "cast to F16"]),
        (w().scale("one").cast(Cast::To(TensorDtype::F8E5M2)), ["scale \"one\"", "widened", "cast to F16"]),
        (w().scale("one").cast(Cast::Floats(TensorDtype::F16)), ["scale \"one\"", "widened", "floats only"]),
        (widened("half").scale("one"), ["tensor \"half\"", "scale \"one\"", "the weight is F16"]),
        (widened("deep").scale("corners"), ["tensor \"deep\"", "scale \"corners\"", "more than 8 dimensions"]),
    ] {
        assert_eq!(refused(rig.upload(&checkpoint, &[entry]), &words).kind(), ErrorKind::InvalidArgument);
    }
    let absent = refused(rig.upload(&checkpoint, &[w().scale("absent")]), &["tensor \"w\"", "\"absent\""]);
    assert_eq!(absent.kind(), ErrorKind::NotFound);
    let accepted = [w().scale("groups").scale_block(&[96]), widened("empty").scale("none")];
    assert_eq!(rig.load(&checkpoint, &accepted).unwrap().all().len(), 2);
}
