//! What makes a space of keys, and what one binding has of it. Pure.

use std::fmt::Write;
use std::ops::Range;

use twox_hash::XxHash3_128;

use super::share::{Form, Share};
use crate::codec::format::{Format, sheet_layout};
use crate::codec::tail;
use crate::error::{Result, require};
use crate::layout::{Axis, Layout};

pub(crate) type Digest = [u8; 16];

pub(crate) const DESCRIPTION_BYTES: usize = 440;
const CELLS: Range<usize> = 16..24;
const BLOCK_BYTES: Range<usize> = 24..32;
/// Each of these has a length, and then as much of its text as fits. Only the digest covers all of it.
const IDENTITY: Range<usize> = 32..236;
const GEOMETRY: Range<usize> = 236..DESCRIPTION_BYTES;

/// A part's two sizes are kept in 32 bits each.
const MOST_PART_BYTES: u64 = 3 << 30;

/// A space as the index and the disk keep it.
#[derive(Clone)]
pub(crate) struct Description<Bytes = [u8; DESCRIPTION_BYTES]>(pub Bytes);

impl Description {
    /// `caches` are in the order of their names.
    pub fn new(identity: &str, caches: &[Shape]) -> Self {
        let (mut spelled, mut geometry) = (Vec::new(), String::new());
        let mut spell = |bytes: &[u8]| spelled.extend((bytes.len() as u64).to_le_bytes().iter().chain(bytes));
        spell(identity.as_bytes());
        for Shape { name, like, whole, .. } in caches {
            let (dtype, layers, heads) = (like.dtype(), whole.layer_count(), whole.head_count());
            let [kv, tokens, dim] = [Axis::Kv, Axis::Token, Axis::Dim].map(|axis| like.extent(axis));
            spell(name.as_bytes());
            spell([dtype as u64, layers, kv, tokens, heads, dim].map(u64::to_le_bytes).as_flattened());
            let (before, colon) =
                (if geometry.is_empty() { "" } else { "; " }, if name.is_empty() { "" } else { ": " });
            _ = write!(
                geometry,
                "{before}{name}{colon}{dtype} layers={layers} kv={kv} tokens={tokens} heads={heads} dim={dim}"
            );
        }
        let mut bytes = [0; DESCRIPTION_BYTES];
        bytes[..CELLS.start].copy_from_slice(&XxHash3_128::oneshot(&spelled).to_le_bytes());
        bytes[CELLS].copy_from_slice(&caches.iter().map(|cache| cache.whole.cells()).sum::<u64>().to_le_bytes());
        let block_bytes: u64 = caches.iter().map(|cache| cache.primary_bytes(&cache.whole, false)).sum();
        bytes[BLOCK_BYTES].copy_from_slice(&block_bytes.to_le_bytes());
        for (place, text) in [(IDENTITY, identity), (GEOMETRY, &geometry)] {
            let length = text.floor_char_boundary(place.len() - 1);
            bytes[place.start] = length as u8;
            bytes[place.start + 1..][..length].copy_from_slice(&text.as_bytes()[..length]);
        }
        Self(bytes)
    }
}

impl<Bytes: AsRef<[u8]>> Description<Bytes> {
    fn array<const N: usize>(&self, start: usize) -> [u8; N] {
        std::array::from_fn(|place| self.0.as_ref()[start + place])
    }

    fn text(&self, place: Range<usize>) -> String {
        let (length, text) = (usize::from(self.0.as_ref()[place.start]), &self.0.as_ref()[place][1..]);
        String::from_utf8_lossy(&text[..length.min(text.len())]).into_owned()
    }

    pub fn digest(&self) -> Digest {
        self.array(0)
    }

    /// The pairs of a layer and a head, over all its caches, that a whole key has.
    pub fn cells(&self) -> u64 {
        u64::from_le_bytes(self.array(CELLS.start))
    }

    /// The values of a whole key, unpacked.
    pub fn block_bytes(&self) -> u64 {
        u64::from_le_bytes(self.array(BLOCK_BYTES.start))
    }

    pub fn identity(&self) -> String {
        self.text(IDENTITY)
    }

    pub fn geometry(&self) -> String {
        self.text(GEOMETRY)
    }
}

/// One cache of a space.
pub(crate) struct Shape {
    pub name: String,
    /// The engine's layout, which has the layers and heads of `own`.
    pub like: Layout,
    pub own: Share,
    pub whole: Share,
    /// `None` where packing gains nothing.
    pub format: Option<Format>,
}

impl Shape {
    /// `layers` and `heads` are each the first that `like` has, and how many there are in all.
    pub fn new(number: u16, name: &str, like: &Layout, layers: [u64; 2], heads: [u64; 2]) -> Result<Self> {
        let place = |axis: Axis, [first, total]: [u64; 2]| {
            let (count, name) = (like.extent(axis), axis.plural());
            let end = first.saturating_add(count);
            require!(end <= total, "{name} is {first}..{end}, but total_{name} is {total}");
            require!(total <= u16::MAX.into(), "total_{name} is {total}, but the limit is {}", u16::MAX);
            Ok(([first as u16, end as u16], [0, total as u16]))
        };
        let ((layers, all_layers), (heads, all_heads)) = (place(Axis::Layer, layers)?, place(Axis::Head, heads)?);
        let shape = Self {
            name: name.to_owned(),
            like: like.clone(),
            own: Share { cache: number, layers, heads },
            whole: Share { cache: number, layers: all_layers, heads: all_heads },
            format: Format::new(like.dtype(), like.extent(Axis::Token) * like.extent(Axis::Dim)),
        };
        let bytes = (like.block_bytes() / shape.own.cells()).saturating_mul(shape.whole.cells());
        require!(bytes <= MOST_PART_BYTES, "a block has {bytes} bytes, but a store's limit is {MOST_PART_BYTES}");
        Ok(shape)
    }

    /// The layout of one block that has just this share.
    pub fn layout_of(&self, share: &Share) -> Result<Layout> {
        sheet_layout(self.like.dtype(), |axis| match axis {
            Axis::Block => 1,
            Axis::Layer => share.layer_count(),
            Axis::Head => share.head_count(),
            _ => self.like.extent(axis),
        })
    }

    /// How many packets a share has, if it is packed.
    pub fn packets(&self, share: &Share) -> u64 {
        self.format.map_or(0, |format| share.cells() * self.like.extent(Axis::Kv) * format.packets)
    }

    pub fn primary_bytes(&self, share: &Share, is_packed: bool) -> u64 {
        match self.format.filter(|_| is_packed) {
            Some(format) => self.packets(share) * format.primary_bytes(),
            None => self.like.block_bytes() / self.own.cells() * share.cells(),
        }
    }

    /// The most that a share can take.
    pub fn most_bytes(&self, share: &Share, is_packed: bool) -> u64 {
        let tail = self.format.filter(|_| is_packed).map(|format| tail::longest(&format, self.packets(share)));
        self.primary_bytes(share, is_packed) + tail.unwrap_or(0)
    }

    /// Whether these bytes can be unpacked as a part of this cache without leaving them.
    pub fn is_sound(&self, form: &Form, bytes: &[u8]) -> bool {
        let fits = self.whole.common(&form.share) == Some(form.share)
            && form.primary_bytes == self.primary_bytes(&form.share, form.is_packed);
        let (primary, tail) = bytes.split_at(form.primary_bytes as usize);
        fits && (!form.is_packed || self.format.is_some_and(|format| tail::is_sound(&format, primary, tail)))
    }
}
