//! How a cache's values are cut into packets, and where each packet lies.
//!
//! A sheet is the values of one block, layer, head and kv. Each of its packets has a fixed place in the primary area,
//! which holds nearly all of real data, and one in the overflow area for the rest. So no length is needed to find a
//! packet or to start a copy engine, and writers of different sheets share no byte.

use std::ops::RangeInclusive;

use crate::error::Result;
use crate::layout::{Axis, Dtype, Layout};
use crate::limits::MAX_EXTENT;

pub(crate) const VERSION: u32 = 1;
pub(crate) const HEADER_BYTES: usize = 4;
pub(crate) const MOST_VALUES: usize = 2048;
pub(crate) const MOST_RAW_BYTES: usize = 4096;
/// A packet has whole groups of this many values, so that each plane of bits is whole words.
const GROUP: u64 = 32;
/// Places are aligned for the GPU's widest access.
pub(crate) const ALIGNMENT: u64 = 16;
/// A real cache's exponents take 2.8 bits, and in about one packet of ten more than this (`packed_size`).
const PRIMARY_EXPONENT_BITS: u64 = 3;
/// The most that headers, links and padding may add to data that does not shrink.
const MOST_GROWTH_PERCENT: u64 = 3;
/// Smaller packets may fit a sheet with less padding.
const MOST_EXTRA_PACKETS: u64 = 8;

/// Under a budget, overflow lies in granules: a payload, and then a link to the next. Most real overflows fit in one of
/// the least size, and a warp reads one of the largest at once.
const GRANULE_SIZES: RangeInclusive<u64> = 64..=128;
pub(crate) const LINK_BYTES: u64 = 4;

/// The packets of one dtype and size of sheet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub element_bytes: u64,
    pub exponent_bits: u64,
    /// In each packet. Zeros fill up a sheet's last.
    pub values: u64,
    /// In each sheet.
    pub packets: u64,
    /// The size that wastes least on a packet that is kept raw.
    pub granule_bytes: u64,
}

impl Format {
    /// `None` where packing would gain nothing, so that the values are kept raw.
    pub fn new(dtype: Dtype, sheet_values: u64) -> Option<Self> {
        let exponent_bits = match dtype {
            Dtype::BF16 | Dtype::F32 => 8,
            Dtype::F16 | Dtype::F8E5M2 => 5,
            Dtype::F8E4M3 => 4,
            _ => return None,
        };
        let element_bytes = dtype.size();
        // A sheet's primary places are one row of a layout, and the kernels count its values in 31 bits.
        if sheet_values > MAX_EXTENT / element_bytes {
            return None;
        }
        let fewest = sheet_values.div_ceil((MOST_RAW_BYTES as u64 / element_bytes).min(MOST_VALUES as u64));
        (fewest..=fewest + MOST_EXTRA_PACKETS).find_map(|packets| {
            let values = sheet_values.div_ceil(packets).next_multiple_of(GROUP);
            let with_granule = |granule_bytes| Self { element_bytes, exponent_bits, values, packets, granule_bytes };
            let formats = GRANULE_SIZES.step_by(LINK_BYTES as usize).map(with_granule);
            let format = formats.min_by_key(|format| format.chained_bytes(format.longest()));
            format.filter(|format| format.is_worthwhile(sheet_values * element_bytes))
        })
    }

    fn is_worthwhile(&self, sheet_bytes: u64) -> bool {
        let most_room = self.primary_bytes() + self.overflow_bytes().max(self.chained_bytes(self.longest()));
        let can_shrink = self.packets * self.primary_bytes() < sheet_bytes;
        can_shrink && 100 * self.packets * most_room <= (100 + MOST_GROWTH_PERCENT) * sheet_bytes
    }

    /// The values of a packet, unpacked.
    pub fn raw_bytes(&self) -> u64 {
        self.values * self.element_bytes
    }

    /// The length of a packet that is kept raw. No other is longer.
    pub fn longest(&self) -> u64 {
        HEADER_BYTES as u64 + self.raw_bytes()
    }

    /// A packet's place in the primary area.
    pub fn primary_bytes(&self) -> u64 {
        let bits = 8 * self.element_bytes - self.exponent_bits + PRIMARY_EXPONENT_BITS;
        (self.values * bits / 8).next_multiple_of(ALIGNMENT)
    }

    /// Its place in the overflow area.
    pub fn overflow_bytes(&self) -> u64 {
        (self.longest() - self.primary_bytes()).next_multiple_of(ALIGNMENT)
    }

    pub fn granule_payload(&self) -> u64 {
        self.granule_bytes - LINK_BYTES
    }

    /// How many granules the overflow of a packet of this length takes.
    pub fn granules(&self, length: u64) -> u64 {
        length.saturating_sub(self.primary_bytes()).div_ceil(self.granule_payload())
    }

    /// Their bytes, and those of the head of their chain.
    fn chained_bytes(&self, length: u64) -> u64 {
        LINK_BYTES + self.granules(length) * self.granule_bytes
    }
}

/// How a piece of memory keeps packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keeping {
    /// Each has its two places, so there is room for any data.
    Places,
    /// Each has its primary place, and they share this many granules. The head of each one's chain follows those.
    Granules(u32),
    /// Only their headers, which say how much room they would take.
    Headers,
    /// As `Places`, but each block has two areas of its own, which may lie anywhere.
    Apart,
    /// As `Apart`, but a block's second area is its [tail](super::tail). It is only read.
    Tails,
}

/// The layout of a packed pool with these extents: sheet after sheet, as if each were unpacked.
pub(crate) fn sheet_layout(dtype: Dtype, extent: impl Fn(Axis) -> u64) -> Result<Layout> {
    let axes = [Axis::Block, Axis::Layer, Axis::Head, Axis::Kv, Axis::Token, Axis::Dim];
    Layout::dense(dtype, &axes.map(|axis| (axis, extent(axis))))
}

/// Where the packets of some blocks lie in one piece of memory: the primary area, and then the overflow area.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Areas {
    pub format: Format,
    pub keeping: Keeping,
    /// Blocks, layers, heads and kv, which is also the order of the sheets.
    pub extents: [u64; 4],
    /// A sheet's values, unpacked.
    pub sheet_bytes: u64,
}

impl Areas {
    pub const AXES: [Axis; 4] = [Axis::Block, Axis::Layer, Axis::Head, Axis::Kv];

    /// For the dtype and geometry of `layout`.
    pub fn of(layout: &Layout, keeping: Keeping) -> Option<Self> {
        let sheet_values = layout.extent(Axis::Token) * layout.extent(Axis::Dim);
        let (format, extents) =
            (Format::new(layout.dtype(), sheet_values)?, Self::AXES.map(|axis| layout.extent(axis)));
        Some(Self { format, keeping, extents, sheet_bytes: sheet_values * format.element_bytes })
    }

    /// The primary area as plain bytes, with a sheet as one token.
    pub fn primary_layout(&self) -> Result<Layout> {
        let mut axes: Vec<_> = Self::AXES.into_iter().zip(self.extents).collect();
        axes.push((Axis::Dim, self.format.packets * self.format.primary_bytes()));
        Layout::dense(Dtype::U8, &axes)
    }

    pub fn packets(&self) -> u64 {
        self.extents.iter().product::<u64>() * self.format.packets
    }

    pub fn packets_in_a_block(&self) -> u64 {
        self.packets() / self.extents[0]
    }

    /// What each packet has of the primary area.
    pub fn place_bytes(&self) -> u64 {
        if self.keeping == Keeping::Headers { HEADER_BYTES as u64 } else { self.format.primary_bytes() }
    }

    /// Where the overflow area starts.
    pub fn primary_bytes(&self) -> u64 {
        self.packets() * self.place_bytes()
    }

    /// Where the overflow area ends, and the heads of any chains start.
    pub fn heads_start(&self) -> u64 {
        let overflow_bytes = match self.keeping {
            Keeping::Places | Keeping::Apart => self.packets() * self.format.overflow_bytes(),
            Keeping::Granules(count) => u64::from(count) * self.format.granule_bytes,
            Keeping::Headers | Keeping::Tails => 0,
        };
        self.primary_bytes() + overflow_bytes
    }

    pub fn bytes(&self) -> u64 {
        let has_heads = matches!(self.keeping, Keeping::Granules(_));
        self.heads_start() + if has_heads { self.packets() * LINK_BYTES } else { 0 }
    }

    /// The room that a packet of this length takes.
    pub fn stored_bytes(&self, length: usize) -> u64 {
        let primary = self.format.primary_bytes();
        match self.keeping {
            Keeping::Granules(_) => primary + self.format.chained_bytes(length as u64),
            _ => primary.max(length as u64),
        }
    }

    /// The number of the first packet of the sheet that starts at this offset when all are unpacked.
    pub fn first_packet(&self, offset: u64) -> u64 {
        offset / self.sheet_bytes * self.format.packets
    }

    /// The offsets of a packet's two places. The second counts only where each packet has one.
    pub fn places(&self, packet: u64) -> [u64; 2] {
        [packet * self.place_bytes(), self.primary_bytes() + packet * self.format.overflow_bytes()]
    }
}
