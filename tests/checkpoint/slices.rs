//! Views, steps and ranks' shards, against lists of the stored elements' numbers.

use std::ops::Range;

use fastrand::Rng;
use kvferry::Counter;
use kvferry::checkpoint::{Cast, Entry, TensorDtype};

use crate::files::{random, refused};
use crate::rig::{Rig, stored};

/// A random part of a tensor.
#[derive(Debug)]
pub struct Part {
    view: Vec<u64>,
    ranges: Vec<Range<u64>>,
    steps: Vec<u64>,
    shard: Option<(usize, u64, u64)>,
    pub shape: Vec<u64>,
    /// The stored tensor's flat index for each of the part's elements, in row-major order.
    pub elements: Vec<usize>,
}

impl Part {
    pub fn random(rng: &mut Rng, stored: &[u64]) -> Self {
        let mut view = if rng.u8(..4) == 0 { vec![stored.iter().product()] } else { stored.to_vec() };
        while !view.is_empty() && rng.bool() {
            let axis = rng.usize(..view.len());
            let factor = rng.choice(Vec::from_iter((1..9).filter(|factor| view[axis] % factor == 0))).unwrap();
            view[axis] /= factor;
            view.insert(axis + rng.usize(..2), factor);
        }
        let (mut ranges, mut steps, mut kept) = (Vec::new(), Vec::new(), Vec::<Vec<u64>>::new());
        for &extent in &view {
            let start = rng.u64(..extent);
            let range = if rng.bool() { 0..extent } else { start..rng.u64(start + 1..=extent) };
            let step = rng.choice([1, 1, 1, 1, 2, 3, 131]).unwrap();
            kept.push(range.clone().step_by(step).collect());
            ranges.push(range);
            steps.push(step as u64);
        }
        let mut shard = None;
        if !view.is_empty() && rng.bool() {
            let axis = rng.usize(..view.len());
            let ranks = rng.choice(Vec::from_iter((1..9).filter(|ranks| kept[axis].len() % ranks == 0))).unwrap();
            let rank = rng.usize(..ranks);
            kept[axis] = kept[axis].chunks(kept[axis].len() / ranks).nth(rank).unwrap().to_vec();
            shard = Some((axis, rank as u64, ranks as u64));
        }
        let mut elements = vec![0];
        for (&extent, kept) in view.iter().zip(&kept) {
            let inner = |outer: usize| kept.iter().map(move |&at| outer * extent as usize + at as usize);
            elements = elements.into_iter().flat_map(inner).collect();
        }
        Self { shape: kept.iter().map(|kept| kept.len() as u64).collect(), view, ranges, steps, shard, elements }
    }

    pub fn of<'a>(&'a self, entry: Entry<'a>) -> Entry<'a> {
        let entry = entry.view(&self.view).ranges(&self.ranges).steps(&self.steps);
        match self.shard {
            Some((axis, rank, ranks)) => entry.shard(axis, rank, ranks),
            None => entry,
        }
    }
}

#[test]
fn random_views_steps_and_shards_give_their_elements_in_every_tier() {
    let tensors = [
        random("bytes", "U8", 8, &[48, 1500]),
        random("fused", "BF16", 16, &[3 * 4 * 8, 40]),
        random("wide", "I64", 64, &[6, 2, 2400]),
        random("scalar", "F32", 32, &[]),
    ];
    let (_folder, checkpoint) = stored(&tensors);
    for rig in Rig::all() {
        for seed in 0..120 {
            let tensor = &tensors[seed % tensors.len()];
            let part = Part::random(&mut Rng::with_seed(seed as u64), &tensor.shape);
            let loaded = rig.load(&checkpoint, &[part.of(Entry::new(&tensor.name))]).unwrap();
            let size = tensor.data.len() / tensor.shape.iter().product::<u64>() as usize;
            let expected = part.elements.iter().flat_map(|element| &tensor.data[element * size..][..size]);
            assert_eq!(loaded.all()[0].shape(), part.shape, "seed {seed}");
            assert!(rig.bytes(&loaded.all()[0]).iter().eq(expected), "seed {seed} in {} memory", rig.tier);
        }
    }
}

#[test]
fn a_shard_and_a_step_read_only_their_own_rows() {
    let (_folder, checkpoint) = stored(&[random("w", "U8", 8, &[64, 16_384])]);
    let rig = Rig::host();
    rig.load(&checkpoint, &[Entry::new("w").steps(&[2]).shard(0, 3, 4)]).unwrap();
    assert_eq!(rig.context.counter(Counter::BufferedIoBytes, None), 8 * 16_384);
}

#[test]
fn packed_elements_are_cut_between_bytes_only() {
    let tensors = [random("four", "F4", 4, &[4, 12]), random("six", "F6_E2M3", 6, &[2, 8])];
    let (_folder, checkpoint) = stored(&tensors);
    for rig in Rig::all() {
        let bytes = |entry| rig.load(&checkpoint, &[entry]).map(|loaded| rig.bytes(&loaded.all()[0]));
        let picked =
            |tensor: usize, places: &[usize]| Vec::from_iter(places.iter().map(|&at| tensors[tensor].data[at]));
        assert_eq!(bytes(Entry::new("four").steps(&[2]).shard(1, 1, 3)).unwrap(), picked(0, &[2, 3, 14, 15]));
        assert_eq!(bytes(Entry::new("four").view(&[24, 2]).steps(&[10])).unwrap(), picked(0, &[0, 10, 20]));
        assert_eq!(bytes(Entry::new("six").shard(1, 1, 2)).unwrap(), picked(1, &[3, 4, 5, 9, 10, 11]));
        refused(bytes(Entry::new("four").shard(1, 0, 4)), &["\"four\"", "split a byte"]);
        refused(bytes(Entry::new("four").steps(&[1, 2])), &["split a byte"]);
        refused(bytes(Entry::new("six").shard(1, 0, 4)), &["split a byte"]);
    }
}

#[test]
fn what_does_not_fit_the_tensor_is_refused_by_its_cause() {
    let (_folder, checkpoint) = stored(&[random("w", "F16", 16, &[6, 4]), random("empty", "F16", 16, &[0, 4])]);
    let (rig, w) = (Rig::host(), || Entry::new("w"));
    for (entry, cause) in [
        (w().view(&[5, 5]), "does not have the 24 elements"),
        (w().view(&[]), "does not have the 24 elements"),
        (w().view(&[(1 << 63) + 12, 2]), "does not have the 24 elements"),
        (w().view(&[1; 65]), "the limit is 64"),
        (w().view(&[24]).ranges(&[0..1, 0..1]), "2 ranges, but the shape is [24]"),
        (w().steps(&[1, 0]), "steps[1] is 0"),
        (w().steps(&[1, 1, 1]), "3 steps"),
        (w().shard(2, 0, 2), "axis is 2"),
        (w().shard(0, 2, 2), "rank is 2, but there are 2 ranks"),
        (w().shard(0, 0, 0), "there are 0 ranks"),
        (w().shard(0, 0, 4), "dimension 0 of the shape [6, 4] does not divide among 4 ranks"),
        (w().steps(&[2]).shard(0, 0, 2), "dimension 0 of the shape [3, 4] does not divide"),
    ] {
        refused(rig.upload(&checkpoint, &[entry]), &["tensor \"w\"", cause]);
    }
    let extremes = [w().steps(&[u64::MAX, u64::MAX]), Entry::new("empty").view(&[0, 1 << 63]).shard(1, 1, 2)];
    let loaded = rig.load(&checkpoint, &extremes).unwrap();
    assert_eq!([loaded.all()[0].shape(), loaded.all()[1].shape()], [[1, 1], [0, 1 << 62]]);
}

#[test]
fn a_cast_of_floats_can_leave_scales_alone() {
    let scales = "weight_scale weight_scale_inv weight_scale_2 input_scale k_scale weight_global_scale scale scales \
        scale_weight qscale_act gate_up_proj_scale_inv w13_blockscale weight.absmax weight._scale input_scale_ub \
        weights_scaling_factor weight_quantizer._amax SCB";
    let others = "weight bias upscale.weight scale.bias scale_shift_table scaler";
    let names = Vec::from_iter(scales.split(' ').chain(others.split(' ')).map(|name| format!("layer.{name}")));
    let (_folder, checkpoint) = stored(&Vec::from_iter(names.iter().map(|name| random(name, "F32", 32, &[1]))));
    let left_alone = |cast| {
        let loaded = Rig::host().load_all(&checkpoint, cast).unwrap();
        let as_stored = loaded.all().iter().filter(|tensor| tensor.dtype() == TensorDtype::F32);
        Vec::from_iter(as_stored.map(|tensor| tensor.name()["layer.".len()..].to_owned())).join(" ")
    };
    assert_eq!(left_alone(Cast::FloatsExceptScales(TensorDtype::F16)), scales);
    assert_eq!(left_alone(Cast::Floats(TensorDtype::F16)), "");
}
