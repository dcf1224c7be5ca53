//! Checks a batch of pointer pairs, and chooses how it runs. Pure: no I/O, no driver.

use crate::error::{Error, Result, error, try_collect};
use crate::plan::Direction;

/// How a batch of pointer pairs is copied. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BatchMode {
    /// The kernel for many short pairs, and otherwise the driver.
    #[default]
    Auto = 0,
    /// The driver's batch call, or single copies where it is missing or fails.
    BatchOrSingle = 1,
    /// One driver copy for each pair.
    Single = 2,
    /// The driver's batch call, or an error.
    BatchOnly = 3,
    /// This library's kernel. Every pair must be in device or pinned memory.
    Kernel = 4,
}

impl TryFrom<u32> for BatchMode {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        let all = [Self::Auto, Self::BatchOrSingle, Self::Single, Self::BatchOnly, Self::Kernel];
        let found = all.into_iter().find(|&mode| mode as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "mode is {value}, which names no batch mode"))
    }
}

/// The driver spends 1 to 2.5 µs on a copy, in which the link carries about this much (`scatter`).
const LONG_PAIR: u64 = 128 << 10;

impl BatchMode {
    /// What `Auto` means for `count` pairs from host arrays, of `bytes` in all.
    pub(super) fn automatic(count: u64, bytes: u64, direction: Direction, reachable: bool) -> Self {
        match count {
            1 => Self::Single,
            // Long pairs fill the link from a copy engine, which leaves the multiprocessors to the model.
            _ if reachable && (direction == Direction::Local || bytes / count < LONG_PAIR) => Self::Kernel,
            _ => Self::BatchOrSingle,
        }
    }
}

/// A pair, or the part of one that lies between two seams of pinned memory. It is never empty.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub src: u64,
    pub dst: u64,
    pub bytes: u64,
    /// The source and the destination as kernels address them, or 0 where they cannot.
    pub for_kernels: [u64; 2],
    /// Its pair's place in the caller's arrays.
    pub index: usize,
}

/// Refuses a batch in which a destination shares a byte with another, or with any source.
pub(super) fn check_overlap(spans: &[Span]) -> Result<()> {
    let overlap = |side: &str, span: &Span, written: &Span| {
        let (start, Span { index, dst, bytes, .. }) = (if side == "src" { span.src } else { span.dst }, written);
        Err(error!(
            InvalidArgument,
            "{side}[{}] ({} bytes at {start:#x}) overlaps dst[{index}] ({bytes} bytes at {dst:#x}); the copies of a \
             batch run in any order, so put these in separate calls",
            span.index,
            span.bytes
        ))
    };
    let mut written = try_collect(spans.iter().map(|span| (span.dst, span)), "pairs to check")?;
    written.sort_unstable_by_key(|&(start, _)| start);
    let end = |&(start, span): &(u64, &Span)| start + span.bytes;
    if let Some(near) = written.windows(2).find(|near| end(&near[0]) > near[1].0) {
        return overlap("dst", near[1].1, near[0].1);
    }
    // Sources are usually in other memory altogether, and then none needs a search (`scatter`).
    let hull = written.first().map_or(0, |first| first.0)..written.last().map_or(0, end);
    for span in spans.iter().filter(|span| span.src < hull.end && hull.start < span.src + span.bytes) {
        let before = written.partition_point(|&(start, _)| start < span.src + span.bytes);
        if let Some(nearest) = written[..before].last().filter(|nearest| end(nearest) > span.src) {
            return overlap("src", span, nearest.1);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_agrees_with_counting_the_uses_of_each_byte() {
        let mut refused = 0;
        for seed in 0..4000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let span = |index| {
                let (src, dst, bytes) = (rng.u64(0..90), rng.u64(0..90), rng.u64(1..10));
                Span { src, dst, bytes, for_kernels: [0; 2], index }
            };
            let spans: Vec<_> = (0..seed as usize % 6).map(span).collect();
            let (mut reads, mut writes) = ([0; 100], [0; 100]);
            for (span, byte) in spans.iter().flat_map(|span| (0..span.bytes).map(move |byte| (span, byte))) {
                reads[(span.src + byte) as usize] = 1;
                writes[(span.dst + byte) as usize] += 1;
            }
            let races = reads.iter().zip(writes).any(|(read, writes)| read + writes > 1);
            assert_eq!(check_overlap(&spans).is_err(), races, "seed {seed}");
            refused += u32::from(races);
        }
        assert!((1000..3000).contains(&refused), "only one outcome was tried: {refused} refused");
    }

    #[test]
    fn auto_leaves_long_and_pageable_pairs_to_the_driver() {
        assert_eq!(BatchMode::automatic(1, 64, Direction::Up, true), BatchMode::Single);
        assert_eq!(BatchMode::automatic(100, 100 << 12, Direction::Up, true), BatchMode::Kernel);
        assert_eq!(BatchMode::automatic(100, 100 << 12, Direction::Up, false), BatchMode::BatchOrSingle);
        assert_eq!(BatchMode::automatic(100, 100 << 20, Direction::Down, true), BatchMode::BatchOrSingle);
        assert_eq!(BatchMode::automatic(100, 100 << 20, Direction::Local, true), BatchMode::Kernel);
    }
}
