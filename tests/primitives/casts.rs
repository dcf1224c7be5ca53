//! Copies that convert. The CPU's arithmetic has its own oracle in `src/numeric`; here every route must equal it.

use kvferry::Dtype::{BF16, F8E4M3, F8E5M2, F16, F32};
use kvferry::{CacheCopy, Dtype, Order, Result, Side, Tier};

use crate::oracle::Shape;
use crate::rig::{POISON, Rig, assert_refused, assert_same, options, random_bytes};

const NHD: &str = "layer / kv block token head dim";
const UNIVERSAL: &str = "block head layer kv token dim";

fn cast(rig: &Rig, (from, to): (Shape, Shape), tiers: (Tier, Tier), bytes: &[u8], scales: &[f32]) -> Vec<u8> {
    let out = rig.poisoned(tiers.1, to.bytes());
    let (src, dst) = (from.bind(&rig.holding(tiers.0, bytes)), to.bind(&out));
    let blocks: Vec<_> = (0..from.extents[0] as i32).collect();
    let copy = CacheCopy::new(Side::blocks(&src, &blocks), Side::blocks(&dst, &blocks)).cast(scales);
    rig.context.submit(&[copy], Order::Unordered, &options()).unwrap().wait(None).unwrap();
    rig.read(&out)
}

fn pairs() -> impl Iterator<Item = (Dtype, Dtype)> {
    let all = [F32, F16, BF16, F8E4M3, F8E5M2];
    all.into_iter().flat_map(move |from| all.map(|to| (from, to))).filter(|(from, to)| from != to)
}

/// Every value of a small dtype. For F32, every BF16 value with the low bits that decide each format's rounding.
fn every_value(dtype: Dtype) -> Vec<u8> {
    match dtype.size() {
        1 => (0..=u8::MAX).collect(),
        2 => (0..=u16::MAX).flat_map(u16::to_le_bytes).collect(),
        _ => (0..=0xffffu32)
            .flat_map(|high| [0, 1, 0x1000, 0x3000, 0x8000, 0xffff].map(|low| high << 16 | low))
            .flat_map(u32::to_le_bytes)
            .collect(),
    }
}

#[test]
fn the_gpu_gives_the_cpus_bits_for_every_value() {
    let Some(rig) = Rig::gpu() else { return };
    for (from, to) in pairs() {
        let bytes = every_value(from);
        let shape = |dtype| Shape::new(NHD, dtype, [1, 1, 1, bytes.len() as u64 / from.size() / 256, 1, 256]);
        let scaled = (from.size() == 1) != (to.size() == 1);
        let tried: [&[f32]; 4] = [&[], &[0.0137], &[1e-41], &[3e38]];
        for scales in &tried[..if scaled { 4 } else { 1 }] {
            let on = |tier| cast(&rig, (shape(from), shape(to)), (tier, tier), &bytes, scales);
            assert_same(&on(Tier::Device), &on(Tier::System), (from, to, scales));
        }
    }
}

#[test]
fn every_tier_and_alignment_gives_the_same_bits_across_layouts() {
    let (rig, tiers) = Rig::widest();
    for (seed, (from, to)) in (0..).zip(pairs()) {
        for (dim, padding) in [(32, 0), (7, 1)] {
            let shape = |axes, dtype| Shape { axes, dtype, extents: [2, 2, 2, 3, 2, dim], padding };
            let bytes = random_bytes(seed, shape(NHD, from).bytes());
            let scales = if (from.size() == 1) != (to.size() == 1) { &[0.3, 2.0, 11.0, 0.01][..] } else { &[] };
            let in_place = cast(&rig, (shape(NHD, from), shape(NHD, to)), (Tier::System, Tier::System), &bytes, scales);
            let mut expected = vec![POISON; shape(UNIVERSAL, to).bytes()];
            shape(NHD, to).rearrange(&in_place, &shape(UNIVERSAL, to), &mut expected);
            for tiers in tiers.iter().flat_map(|&src| tiers.iter().map(move |&dst| (src, dst))) {
                let found = cast(&rig, (shape(NHD, from), shape(UNIVERSAL, to)), tiers, &bytes, scales);
                assert_same(&found, &expected, (seed, from, to, dim, tiers));
            }
        }
    }
}

#[test]
fn scales_are_indexed_by_the_layer_and_kv_of_the_fp8_side() {
    const ONE: u8 = 0x38;
    let (rig, tiers) = Rig::widest();
    let scales = [2.0, 3.0, 5.0, 7.0, 11.0, 13.0, 17.0, 19.0];
    let (narrow, wide) =
        (Shape::new(UNIVERSAL, F8E4M3, [1, 4, 2, 2, 2, 16]), Shape::new(NHD, F32, [1, 2, 2, 2, 2, 16]));
    for (&fp8_tier, &wide_tier) in tiers.iter().flat_map(|tier| tiers.iter().map(move |other| (tier, other))) {
        let (stored, real) = (rig.holding(fp8_tier, &vec![ONE; narrow.bytes()]), rig.poisoned(wide_tier, wide.bytes()));
        let (fp8, f32s) = (narrow.bind(&stored), wide.bind(&real));
        let (part, whole) = (Side::blocks(&fp8, &[0]).layers(1..3), Side::blocks(&f32s, &[0]));
        let run = |src: &Side<'_>, dst: &Side<'_>| {
            let copy = CacheCopy::new(src.clone(), dst.clone()).cast(&scales);
            rig.context.submit(&[copy], Order::Unordered, &options()).unwrap().wait(None).unwrap();
        };
        run(&part, &whole);
        let values = rig.read(&real);
        for ([_, layer, kv, ..], at) in wide.elements() {
            assert_eq!(
                values[at..at + 4],
                f32::to_le_bytes(scales[(2 * layer + 2 + kv) as usize]),
                "{fp8_tier} to {wide_tier}"
            );
        }
        rig.write(&stored, &vec![POISON; narrow.bytes()]);
        run(&whole, &part);
        let bytes = rig.read(&stored);
        for ([_, layer, ..], at) in narrow.elements() {
            assert_eq!(bytes[at], if (1..3).contains(&layer) { ONE } else { POISON }, "{wide_tier} to {fp8_tier}");
        }
    }
}

#[test]
fn bad_casts_are_refused_by_name_before_any_write() {
    let rig = Rig::host();
    let shape = |dtype| Shape::new(NHD, dtype, [1, 2, 2, 1, 1, 8]);
    let out = rig.poisoned(Tier::System, 256);
    let try_cast = |from, to, scales: Option<&[f32]>| -> Result<_> {
        let (src, dst) = (shape(from).bind(&rig.holding(Tier::System, &[0; 256])), shape(to).bind(&out));
        let copy = CacheCopy::new(Side::blocks(&src, &[0]), Side::blocks(&dst, &[0]));
        rig.context.submit(&[scales.map_or(copy.clone(), |scales| copy.cast(scales))], Order::Unordered, &options())
    };
    assert_refused(try_cast(F16, BF16, None), "dtype F16");
    assert_refused(try_cast(Dtype::U8, BF16, Some(&[])), "no cast from dtype U8");
    assert_refused(try_cast(F32, Dtype::F64, Some(&[])), "F64");
    assert_refused(try_cast(F16, BF16, Some(&[2.0])), "scales");
    assert_refused(try_cast(F8E4M3, BF16, Some(&[1.0; 3])), "3 scales");
    for bad in [0.0, -0.0, -1.0, f32::INFINITY, f32::NAN] {
        assert_refused(try_cast(BF16, F8E5M2, Some(&[1.0, 1.0, bad, 1.0])), &format!("scales[2] is {bad}"));
    }
    assert_same(&rig.read(&out), &[POISON; 256], "the destination");
}
