//! Finds out what each pointer in a batch's host arrays is, asking the driver once for each allocation.

use std::collections::BTreeMap;
use std::ops::Range;

use super::CopyKind;
use super::plan::{Span, check_overlap};
use crate::cuda::Entered;
use crate::error::{Result, error, require, try_vec};
use crate::limits::MAX_BYTES;
use crate::memory::{Detector, Tier};
use crate::plan::{DST, Direction, SRC};
use crate::steps::engine::Engine;

/// A batch from host arrays that has passed every check.
pub(super) struct Spans {
    pub spans: Vec<Span>,
    pub bytes: u64,
    /// `Local` only if every pair is, and `Down` only if every other pair is that.
    pub direction: Direction,
}

/// Memory of one kind, in which any range is valid.
#[derive(Clone)]
struct Area {
    range: Range<u64>,
    tier: Tier,
    /// The start of the range as kernels address it.
    device_address: Option<u64>,
}

impl Area {
    fn holds(&self, address: u64, bytes: u64) -> bool {
        self.range.contains(&address) && bytes <= self.range.end - address
    }
}

struct Atlas<'a> {
    engine: &'a Engine,
    gpu: &'a Entered<'a>,
    detector: Detector<'a>,
    /// Whole allocations and registrations, by their start.
    known: BTreeMap<u64, Area>,
    /// Each side's latest area, which nearly always holds its next pointer too (`scatter`).
    latest: [Area; 2],
    /// Where the present pair crosses from one registration to the next, as offsets into it.
    seams: Vec<u64>,
}

impl Atlas<'_> {
    /// The tier of a range, and its address for kernels or 0.
    #[inline]
    fn find(&mut self, side: usize, address: u64, bytes: u64) -> Result<(Tier, u64)> {
        if !self.latest[side].holds(address, bytes) {
            let known = self.known.range(..=address).next_back().filter(|(_, area)| area.holds(address, bytes));
            self.latest[side] = match known {
                Some((_, area)) => area.clone(),
                None => self.explore(address, bytes)?,
            };
        }
        let Area { range, tier, device_address } = &self.latest[side];
        Ok((*tier, device_address.map_or(0, |start| start + (address - range.start))))
    }

    fn explore(&mut self, address: u64, bytes: u64) -> Result<Area> {
        let extent = self.detector.detect(address, bytes, None)?;
        self.engine.check_reach(extent.device, "memory")?;
        let mut area =
            Area { range: address..address + bytes, tier: extent.tier, device_address: extent.device_address };
        if !extent.seams.is_empty() {
            self.seams.extend(extent.seams.iter().map(|seam| seam - address));
            // Left empty, so that a later range in it is explored, and its seams found, again.
            area.range.end = address;
        } else if let Some(start) = extent.device_address
            && let Some(whole) = self.gpu.pointee(address)?.filter(|whole| whole.closed || whole.device.is_none())
        {
            area = Area { device_address: Some(start - (address - whole.range.start)), range: whole.range, ..area };
            self.known.insert(area.range.start, area.clone());
        }
        Ok(area)
    }
}

impl Spans {
    /// Checks each (source, destination, size), and all of them against each other. Empty pairs are left out.
    pub fn check(
        engine: &Engine,
        gpu: &Entered<'_>,
        pairs: impl ExactSizeIterator<Item = [u64; 3]>,
        kind: CopyKind,
    ) -> Result<Self> {
        let nowhere = Area { range: 0..0, tier: Tier::System, device_address: None };
        let (detector, latest) = (Detector::new(Some(gpu)), [nowhere.clone(), nowhere]);
        let mut atlas = Atlas { engine, gpu, detector, known: BTreeMap::new(), latest, seams: Vec::new() };
        let mut all = Self { spans: try_vec(pairs.len(), "pairs")?, bytes: 0, direction: Direction::Local };
        for (index, [src, dst, bytes]) in pairs.enumerate().filter(|(_, [.., bytes])| *bytes > 0) {
            let (from, src_for_kernels) =
                atlas.find(SRC, src, bytes).map_err(|error| error.within(format_args!("src[{index}]")))?;
            let (to, dst_for_kernels) =
                atlas.find(DST, dst, bytes).map_err(|error| error.within(format_args!("dst[{index}]")))?;
            all.direction = match (
                all.direction,
                kind.check(from, to).map_err(|error| error.within(format_args!("pair {index}")))?,
            ) {
                (so_far, Direction::Local) => so_far,
                (Direction::Local | Direction::Down, Direction::Down) => Direction::Down,
                _ => Direction::Up,
            };
            all.bytes += bytes;
            require!(all.bytes <= MAX_BYTES, "the sizes up to pair {index} overflow the limit of {MAX_BYTES} bytes");
            all.add(
                Span { src, dst, bytes, for_kernels: [src_for_kernels, dst_for_kernels], index },
                &mut atlas.seams,
            )?;
        }
        check_overlap(&all.spans).map(|()| all)
    }

    /// Adds a pair, cut at its seams, since one driver copy cannot cross them.
    #[inline]
    fn add(&mut self, pair: Span, seams: &mut Vec<u64>) -> Result<()> {
        if seams.is_empty() && self.spans.len() < self.spans.capacity() {
            self.spans.push(pair);
            return Ok(());
        }
        seams.sort_unstable();
        seams.dedup();
        self.spans.try_reserve(seams.len() + 1).map_err(|_| error!(OutOfMemory, "out of memory for the pairs"))?;
        let mut start = 0;
        for end in seams.drain(..).chain([pair.bytes]) {
            let for_kernels = pair.for_kernels.map(|address| if address == 0 { 0 } else { address + start });
            self.spans.push(Span {
                src: pair.src + start,
                dst: pair.dst + start,
                bytes: end - start,
                for_kernels,
                ..pair
            });
            start = end;
        }
        Ok(())
    }

    /// The first pair with a side that kernels cannot address.
    pub fn unreachable(&self) -> Option<usize> {
        self.spans.iter().find(|span| span.for_kernels.contains(&0)).map(|span| span.index)
    }
}
