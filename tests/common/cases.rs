//! Seeded random layouts and copies. Like the oracle, this uses nothing of the library.

use std::fmt;

use fastrand::Rng;

use super::oracle::{BLOCK, DIM, Extents, HEAD, KV, LAYER, Part, Pick, Shape, TOKEN};

/// Copies from one cache to another, none of which race.
pub struct Case {
    pub shapes: [Shape; 2],
    pub copies: Vec<[Pick; 2]>,
}

/// What kind of case to draw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// Kilobytes, with every oddity.
    Small,
    /// More ids than one launch carries.
    ManyIds,
    /// About this many bytes, in rows as long as a model's.
    Bytes(u64),
}

pub fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn one_in(rng: &mut Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}

/// Any order of axes, with splits, buffers and padding. `long_rows` keeps `dim` whole, dense and innermost.
pub fn shape(rng: &mut Rng, element: u64, extents: Extents, long_rows: bool) -> Shape {
    let mut parts = Vec::new();
    let rows = long_rows || !one_in(rng, 4);
    for (axis, extent) in extents.into_iter().enumerate() {
        let divisors: Vec<_> = (1..=extent.min(64)).filter(|&by| extent.is_multiple_of(by)).collect();
        let inner = one_of(rng, &divisors);
        if one_in(rng, 5) && !(axis == DIM && long_rows) {
            parts.extend([inner, extent / inner].map(|extent| Part { axis, extent, stride: 0 }));
        } else if extent > 1 || axis == DIM || rng.bool() {
            parts.push(Part { axis, extent, stride: 0 });
        }
    }
    // The parts are in logical order, so leaving a tail alone makes long runs as common as short ones.
    let kept = if rows { one_of(rng, &[1, 1, 1, 2, 3, 5]).min(parts.len()) } else { 0 };
    let shuffled = parts.len() - kept;
    rng.shuffle(&mut parts[..shuffled]);
    let mut choosers = 0;
    for index in 0..parts.len() {
        if parts[index].axis <= KV && one_in(rng, 3) {
            let part = parts.remove(index);
            parts.insert(choosers, part);
            choosers += 1;
        }
    }
    let (padded, mut stride) = (one_in(rng, 3), element);
    for part in parts[choosers..].iter_mut().rev() {
        if padded && one_in(rng, 3) && (stride >= 16 || !long_rows && one_in(rng, 3)) {
            stride += one_of(rng, &[1, element, element, 4, 8, 16, 64]);
        }
        part.stride = stride;
        stride *= part.extent;
    }
    // Strides need not fall from left to right.
    if one_in(rng, 6) && !long_rows {
        rng.shuffle(&mut parts[choosers..]);
    }
    Shape { element, parts, choosers }
}

impl Case {
    pub fn random(rng: &mut Rng, size: Size) -> Self {
        let large = matches!(size, Size::Bytes(_));
        let element = one_of(rng, if large { &[2, 4, 8] } else { &[1, 1, 2, 2, 4, 8] });
        let (layers, kv, heads, dim) = match size {
            Size::Small if one_in(rng, 8) => (1, 1, rng.u64(1..3), one_of(rng, &[132, 260, 584, 656, 2049, 5000])),
            Size::Small => (rng.u64(1..5), rng.u64(1..3), rng.u64(1..5), one_of(rng, &[1, 2, 3, 4, 8, 12, 16, 33, 64])),
            Size::ManyIds => (rng.u64(1..3), 1, 1, one_of(rng, &[1, 4, 6])),
            Size::Bytes(_) => (one_of(rng, &[3, 8, 20]), 2, one_of(rng, &[2, 5, 8]), one_of(rng, &[80, 128, 256])),
        };
        let window = [0, layers, kv, 0, heads, dim];
        let block_sizes: &[u64] = match size {
            Size::Small => &[1, 2, 3, 4, 6, 8, 16],
            Size::ManyIds => &[1, 2, 3],
            Size::Bytes(_) => &[16, 16, 48, 256],
        };
        let mut extents = [window; 2];
        for side in &mut extents {
            side[TOKEN] = one_of(rng, block_sizes);
            for axis in [LAYER, KV, HEAD] {
                side[axis] += if one_in(rng, if large { 8 } else { 4 }) { rng.u64(1..3) } else { 0 };
            }
        }
        if rng.bool() {
            extents[1][TOKEN] = extents[0][TOKEN];
        }
        let count = if one_in(rng, 3) { rng.u64(2..5) } else { 1 };
        let whole = (1..).map(|n| n * extents[0][TOKEN]).find(|n| n.is_multiple_of(extents[1][TOKEN])).unwrap();
        let mut copies = Vec::new();
        for _ in 0..count {
            let tokens = match size {
                Size::Small => rng.u64(1..30),
                Size::ManyIds => one_of(rng, &[300, 2000, 9000, 20_000]) / count + rng.u64(..9),
                Size::Bytes(bytes) => (bytes / count).div_ceil(layers * kv * heads * dim * element),
            };
            let tokens = if one_in(rng, 3) { tokens } else { tokens.next_multiple_of(whole) };
            copies.push([0, 1].map(|side| pick(rng, &mut extents[side], window, tokens, large)));
        }
        let shapes = [0, 1].map(|side| {
            extents[side][BLOCK] += rng.u64(..3);
            scatter(rng, copies.iter_mut().map(|copy| &mut copy[side]), extents[side]);
            shape(rng, element, extents[side], large)
        });
        for [src, _] in &mut copies {
            if one_in(rng, 4) {
                let at = rng.usize(..src.ids.len());
                src.ids[at] = one_of(rng, &src.ids);
            }
        }
        Self { shapes, copies }
    }

    /// Moves the ids of one or both sides to the GPU, and in half the cases makes some of them padding or bad.
    pub fn put_ids_on_device(&mut self, rng: &mut Rng) {
        let spoiled = rng.bool();
        for copy in &mut self.copies {
            for &side in one_of(rng, &[&[0][..], &[1], &[0, 1]]) {
                let (pick, shape) = (&mut copy[side], &self.shapes[side]);
                pick.on_device = true;
                let limit = (shape.extent(BLOCK) * if pick.slots { shape.extent(TOKEN) } else { 1 }) as i64;
                // The last is a valid id in its low 32 bits.
                let bad = [-1, -1, -1, -2, limit, i32::MAX.into(), i32::MIN.into(), i64::MIN, 1 << 32];
                for _ in 0..if spoiled { rng.usize(..4) } else { 0 } {
                    let at = rng.usize(..pick.ids.len());
                    pick.ids[at] = one_of(rng, &bad[..if pick.narrow { 7 } else { 9 }]);
                }
            }
        }
    }
}

/// Names `tokens` tokens in blocks that nothing has used yet, which it adds to `extents`.
fn pick(rng: &mut Rng, extents: &mut Extents, window: Extents, tokens: u64, large: bool) -> Pick {
    let slots = one_in(rng, if large { 8 } else { 4 });
    let mut pick = Pick { slots, narrow: rng.bool(), ..Pick::default() };
    for axis in [LAYER, KV, HEAD] {
        let start = rng.u64(..=extents[axis] - window[axis]);
        pick.ranges[axis] = (extents[axis] > window[axis] || one_in(rng, 8)).then_some(start..start + window[axis]);
    }
    let (per_block, per_id) = (extents[TOKEN], if slots { 1 } else { extents[TOKEN] });
    let lead = if one_in(rng, 4) { rng.u64(..=2 * per_id) } else { 0 };
    let count = (lead + tokens).div_ceil(per_id) + u64::from(one_in(rng, 8));
    pick.ranges[TOKEN] = (count * per_id > tokens).then_some(lead..lead + tokens);
    let blocks = (count * per_id).div_ceil(per_block);
    let first = extents[BLOCK] * per_block / per_id;
    pick.ids = (first as i64..).take((blocks * per_block / per_id) as usize).collect();
    if rng.bool() {
        rng.shuffle(&mut pick.ids);
    }
    pick.ids.truncate(count as usize);
    extents[BLOCK] += blocks;
    pick
}

/// Usually renumbers the blocks at random. Neighbours stay neighbours otherwise, which lets runs join.
fn scatter<'a>(rng: &mut Rng, picks: impl Iterator<Item = &'a mut Pick>, extents: Extents) {
    let mut order: Vec<_> = (0..extents[BLOCK] as i64).collect();
    if !one_in(rng, 3) {
        rng.shuffle(&mut order);
    }
    for pick in picks {
        let per_block = if pick.slots { extents[TOKEN] as i64 } else { 1 };
        pick.ids.iter_mut().for_each(|id| *id = order[(*id / per_block) as usize] * per_block + *id % per_block);
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [src, dst] = &self.shapes;
        writeln!(f, "{}-byte elements\n  src {}\n  dst {}", src.element, src.text(), dst.text())?;
        self.copies.iter().flatten().try_for_each(|pick| {
            let brief = Pick { ids: pick.ids.iter().copied().take(24).collect(), ..pick.clone() };
            writeln!(f, "  {} ids: {brief:?}", pick.ids.len())
        })
    }
}

/// Runs `test` on `count` seeds that start from `family`, or on `KVFERRY_SEED` alone. A failure prints its seed.
///
/// `KVFERRY_SEEDS` multiplies the count.
pub fn for_seeds(family: u64, count: u64, mut test: impl FnMut(&mut Rng)) {
    struct Tell(u64);
    impl Drop for Tell {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("replay with KVFERRY_SEED={}", self.0);
            }
        }
    }
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("a whole number"));
    let first = family * 1_000_000;
    let seeds = number("KVFERRY_SEED")
        .map_or(first..first + count * number("KVFERRY_SEEDS").unwrap_or(1), |seed| seed..seed + 1);
    for seed in seeds {
        let _tell = Tell(seed);
        test(&mut Rng::with_seed(seed));
    }
}
