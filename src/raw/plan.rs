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
    let sorted = |edge: fn(&Span) -> u64| {
        try_collect(spans.iter().map(edge), "pairs to check").map(|mut edges| {
            edges.sort_unstable();
            edges
        })
    };
    // Sorting bare addresses takes half as long as sorting spans, and spans of one size end in the order that they
    // start (`scatter`).
    let starts = sorted(|span| span.dst)?;
    let ends = match spans {
        [] => return Ok(()),
        [first, rest @ ..] if rest.iter().all(|span| span.bytes == first.bytes) => {
            try_collect(starts.iter().map(|start| start + first.bytes), "pairs to check")?
        }
        _ => sorted(|span| span.dst + span.bytes)?,
    };
    let writers = |byte: u64| spans.iter().filter(move |span| (span.dst..span.dst + span.bytes).contains(&byte));
    if let Some((_, &shared)) = ends.iter().zip(&starts[1..]).find(|(end, next)| end > next) {
        let mut writers = writers(shared);
        return Err(overlap("dst", writers.next_back(), writers.next()));
    }
    // Sources are usually in other memory altogether, and then none needs a search.
    for span in spans.iter().filter(|span| span.src < ends[ends.len() - 1] && starts[0] < span.src + span.bytes) {
        let next = ends.partition_point(|&end| end <= span.src);
        if starts[next] < span.src + span.bytes {
            return Err(overlap("src", Some(span), writers(starts[next]).next()));
        }
    }
    Ok(())
}

fn overlap(side: &str, span: Option<&Span>, written: Option<&Span>) -> Error {
    let Some((span, Span { index, dst, bytes, .. })) = span.zip(written) else {
        return error!(Internal, "two pairs overlap, but they cannot be found");
    };
    error!(
        InvalidArgument,
        "{side}[{}] ({} bytes at {:#x}) overlaps dst[{index}] ({bytes} bytes at {dst:#x}); the copies of a batch run in \
         any order, so put these in separate calls",
        span.index,
        span.bytes,
        if side == "src" { span.src } else { span.dst }
    )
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
                let bytes = if seed % 5 == 0 { 5 } else { rng.u64(1..10) };
                let (src, dst) = (rng.u64(0..90), rng.u64(0..90));
                Span { src, dst, bytes, for_kernels: [0; 2], index }
            };
            let spans: Vec<_> = (0..seed as usize % 6).map(span).collect();
            let (mut reads, mut writes) = ([0; 100], [0; 100]);
            for (span, byte) in spans.iter().flat_map(|span| (0..span.bytes).map(move |byte| (span, byte))) {
                reads[(span.src + byte) as usize] = 1;
                writes[(span.dst + byte) as usize] += 1;
            }
            let races = reads.iter().zip(writes).any(|(read, writes)| read + writes > 1);
            let refusal = check_overlap(&spans).err().map(|error| error.kind());
            assert_eq!(refusal, races.then_some(crate::ErrorKind::InvalidArgument), "seed {seed}");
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
