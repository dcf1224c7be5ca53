//! Addresses, patterns and the checksum, worked out from the manual one byte at a time.

use kvferry::{Buffer, Cache, Dtype, Geometry, Layout};

const AXES: [&str; 6] = ["block", "layer", "kv", "token", "head", "dim"];

/// Block, layer, kv, token, head and dim.
pub type At = [u64; 6];

/// A dense array whose axes are in the order of `axes`, with `padding` bytes after each turn of the token axis.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub axes: &'static str,
    pub dtype: Dtype,
    pub extents: At,
    pub padding: u64,
}

impl Shape {
    pub fn new(axes: &'static str, dtype: Dtype, extents: At) -> Self {
        Self { axes, dtype, extents, padding: 0 }
    }

    pub fn geometry(&self) -> Geometry {
        let [blocks, layers, kv, tokens, heads, dim] = self.extents;
        Geometry { blocks, layers, kv, tokens, heads, dim }
    }

    /// Each axis's stride, and the size of the whole.
    fn strides(&self) -> (At, u64) {
        let (mut strides, mut bytes) = ([0; 6], self.dtype.size());
        for axis in self.axes.split(' ').rev().filter_map(|name| AXES.iter().position(|axis| *axis == name)) {
            strides[axis] = bytes + if AXES[axis] == "token" { self.padding } else { 0 };
            bytes = strides[axis] * self.extents[axis];
        }
        (strides, bytes)
    }

    pub fn bytes(&self) -> usize {
        self.strides().1 as usize
    }

    /// Every element in logical order, with its offset.
    pub fn elements(&self) -> impl Iterator<Item = (At, usize)> + use<> {
        let (extents, (strides, _)) = (self.extents, self.strides());
        (0..extents.iter().product()).map(move |mut index: u64| {
            let mut at = [0; 6];
            for axis in (0..6).rev() {
                (at[axis], index) = (index % extents[axis], index / extents[axis]);
            }
            (at, at.iter().zip(strides).map(|(at, stride)| at * stride).sum::<u64>() as usize)
        })
    }

    /// Copies the elements of `bytes`, which has this shape, into `out`, which has shape `to`.
    pub fn rearrange(&self, bytes: &[u8], to: &Self, out: &mut [u8]) {
        let size = self.dtype.size() as usize;
        for ((_, from), (_, to)) in self.elements().zip(to.elements()) {
            out[to..to + size].copy_from_slice(&bytes[from..from + size]);
        }
    }

    /// A cache over `buffer`, cut into equal parts where the axes choose among several.
    pub fn bind(&self, buffer: &Buffer) -> Cache {
        let axes = self.axes.replace("token", &format!("token@{}", self.strides().0[3]));
        let layout = Layout::parse(&axes, self.dtype, self.geometry()).unwrap();
        let (count, pitch) = (layout.buffer_count(), self.bytes() as u64 / layout.buffer_count());
        Cache::bind(&layout, &(0..count).map(|index| (buffer.clone(), index * pitch)).collect::<Vec<_>>()).unwrap()
    }
}

const GOLDEN: u64 = 0x9e3779b97f4a7c15;

fn stir(x: u64, multiplier: u64) -> u64 {
    x.wrapping_mul(multiplier) ^ x.wrapping_mul(multiplier) >> 32
}

fn mix(x: u64) -> u64 {
    [GOLDEN, 0xbf58476d1ce4e5b9, 0x94d049bb133111eb].into_iter().fold(x, stir)
}

pub fn random_byte(seed: u64, at: u64) -> u8 {
    (mix(mix(u64::MAX - seed).wrapping_add(at / 8)) >> (at % 8 * 8)) as u8
}

pub fn checksum(bytes: &[u8]) -> u64 {
    let sum = (0u64..).zip(bytes).fold(0u128, |sum, (at, &byte)| {
        let key = if at % 16 < 8 { mix(at / 16 + 1) } else { stir(mix(at / 16 + 1), GOLDEN) };
        sum.wrapping_add((u128::from(byte) << (at % 8 * 8)) * u128::from(key))
    });
    mix(mix(mix(u64::MAX - bytes.len() as u64) ^ sum as u64) ^ (sum >> 64) as u64)
}
