//! Where elements lie, worked out with none of the library's code, and copies that are checked against that.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Result;
use kvferry::{Cache, CacheCopy, Context, ContextOptions, Error, ErrorKind, Layout, Order, Side};

use super::draw::{self, AXES, Input};

pub static CONTEXT: LazyLock<Context> = LazyLock::new(|| {
    let mut options = ContextOptions::default();
    options.threads = 1;
    Context::new(None, &options).unwrap()
});

/// The value, or `None` for a refusal, which must be no bug and must be safe to print.
#[track_caller]
pub fn accepted<T>(result: kvferry::Result<T>) -> Option<T> {
    result.inspect_err(check_refusal).ok()
}

#[track_caller]
pub fn check_refusal(error: &Error) {
    let message = error.message();
    assert!(error.kind() != ErrorKind::Internal && !message.is_empty(), "{error:?}");
    assert!(!message.contains(char::is_control), "{error:?}");
}

pub fn extents(layout: &Layout) -> [u64; 6] {
    let along = |axis| layout.strides().iter().filter(move |part| part.axis == axis).map(|part| part.extent);
    AXES.map(|axis| along(axis).product())
}

/// The buffer and the offset of an element.
pub fn locate(layout: &Layout, mut element: [u64; 6]) -> (usize, usize) {
    let (mut buffer, mut buffers, mut offset) = (0, 1, 0);
    for (index, part) in layout.strides().iter().enumerate().rev() {
        let rest = &mut element[part.axis as usize - 1];
        let digit = *rest % part.extent;
        *rest /= part.extent;
        offset += digit * part.bytes;
        if index < layout.buffer_axes() {
            (buffer, buffers) = (buffer + digit * buffers, buffers * part.extent);
        }
    }
    (buffer as usize, offset as usize)
}

/// Every coordinate in a box, with the last axis innermost.
pub fn coordinates<const N: usize>(ranges: &[Range<u64>; N]) -> Vec<[u64; N]> {
    let mut all = vec![[0; N]];
    for (axis, range) in ranges.iter().enumerate() {
        let with = |point: [u64; N], value| std::array::from_fn(|at| if at == axis { value } else { point[at] });
        all = all.into_iter().flat_map(|point| range.clone().map(move |value| with(point, value))).collect();
    }
    all
}

/// A box of whole rows in one block.
#[derive(Debug)]
pub struct Window(pub [Range<u64>; 6]);

impl Window {
    pub fn draw(input: &mut Input<'_>, extents: [u64; 6]) -> Result<Self> {
        let mut ranges = extents.map(|extent| 0..extent);
        for range in &mut ranges[..5] {
            *range = draw::range(input, range.end)?;
        }
        ranges[0].start = ranges[0].end - 1;
        Ok(Self(ranges))
    }

    /// Copies between this box of `cache` and `dense`, which holds it in logical order.
    pub fn copy(&self, cache: &Cache, dense: &mut [u8], writing: bool, tags: Option<&[u64]>) -> kvferry::Result<()> {
        let geometry = draw::geometry(self.0.each_ref().map(|range| range.end - range.start));
        let layout = Layout::parse("operational", cache.layout().dtype(), geometry)?;
        let (pointers, bytes) = ([dense.as_mut_ptr()], dense.len() as u64);
        // SAFETY: the transfer ends before `dense` is given back.
        let local = unsafe { Cache::borrow(&CONTEXT, &layout, &pointers, bytes, Default::default()) }?;
        let [block, layers, kv, tokens, heads, _] = self.0.clone();
        let ids = [block.start as i64];
        let mut far = Side::blocks(cache, &ids).layers(layers).kv(kv).tokens(tokens).heads(heads);
        if let Some(tags) = tags {
            far = far.tags(tags);
        }
        let near = Side::blocks(&local, &[0]);
        let copy = if writing { CacheCopy::new(near, far) } else { CacheCopy::new(far, near) };
        let outcome = CONTEXT.submit(&[copy], Order::Unordered, &Default::default())?.wait(Some(PATIENCE));
        assert!(!outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Timeout), "the copy never ended");
        outcome
    }

    pub fn read(&self, cache: &Cache, tags: Option<&[u64]>) -> kvferry::Result<Vec<u8>> {
        let mut dense = vec![0; self.bytes(cache.layout())];
        self.copy(cache, &mut dense, false, tags).map(|()| dense)
    }

    pub fn bytes(&self, layout: &Layout) -> usize {
        (self.0.iter().map(|range| range.end - range.start).product::<u64>() * layout.dtype().size()) as usize
    }

    /// The buffer and the offset of each of its bytes, in logical order.
    pub fn places(&self, layout: &Layout) -> Vec<(usize, usize)> {
        let size = layout.dtype().size() as usize;
        let elements = coordinates(&self.0).into_iter().map(|element| locate(layout, element));
        elements.flat_map(|(buffer, offset)| (offset..offset + size).map(move |at| (buffer, at))).collect()
    }
}

const PATIENCE: Duration = Duration::from_secs(120);
