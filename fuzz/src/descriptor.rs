//! Descriptors with any body and a good checksum: an import reaches only memory that its descriptor was sent with.
//!
//! There is no agent, so nothing connects anywhere. A served descriptor's layout is checked before its agent is missed.

use std::os::fd::BorrowedFd;
use std::sync::LazyLock;

use arbitrary::Result;
use kvferry::remote::{self, Access, Export, SharedEvent};
use kvferry::{Cache, Dtype, Layout, Stride, Tier};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::draw::{self, Input};
use super::layout::{check_description, draw_strides};
use super::model::{self, CONTEXT, Window, accepted, check_refusal};

/// A whole number of pages on every machine.
const POOL_BYTES: u64 = 1 << 16;
const WORDS: &[&str] = &["{", "}", "[", "]", "\"", ",", "null", "true", "-1", "\\u001b", "00", "ff", "\"Device\""];

struct Pool {
    contents: Vec<u8>,
    /// How its descriptor names its file.
    id: Value,
    /// Read-only, then writable.
    exports: [Export; 2],
}

static POOLS: LazyLock<[Pool; 2]> = LazyLock::new(|| {
    [0, 1].map(|seed| {
        let layout = Layout::parse("dim", Dtype::U8, draw::geometry([1, 1, 1, 1, 1, POOL_BYTES])).unwrap();
        let cache = remote::allocate_shared(&CONTEXT, &layout, Tier::System).unwrap();
        let mut contents = draw::noise(POOL_BYTES as usize, seed);
        Window(model::extents(&layout).map(|extent| 0..extent)).copy(&cache, &mut contents, true, None).unwrap();
        let exports = [Access::ReadOnly, Access::Writable].map(|access| remote::export(&cache, None, access).unwrap());
        Pool { contents, id: body_of(exports[0].bytes()).unwrap()["memory"]["Pools"]["pools"][0].clone(), exports }
    })
});

fn body_of(descriptor: &[u8]) -> Option<Value> {
    serde_json::from_slice(&descriptor[20..descriptor.len() - 8]).ok()
}

fn stored(dtype: Dtype, strides: &[Stride], buffer_axes: usize) -> String {
    let mut bytes = vec![dtype as u8, strides.len() as u8, buffer_axes as u8];
    for part in strides {
        bytes.extend([&[part.axis as u8][..], &part.extent.to_le_bytes(), &part.bytes.to_le_bytes()].concat());
    }
    hex::encode(bytes)
}

fn draw_body(input: &mut Input<'_>) -> Result<(Value, Option<Layout>)> {
    let dtype = draw::dtype(input)?;
    let (strides, buffer_axes) = draw_strides(input, dtype.size())?;
    let layout = Layout::from_strides(&strides, dtype, usize::from(buffer_axes as u8)).ok();
    let (count, bytes) = layout.as_ref().map_or((1, 1), |layout| (layout.buffer_count(), layout.buffer_bytes()));
    let (mut spans, mut parts) = (Vec::new(), Vec::new());
    for _ in 0..draw::mostly(input, count)?.min(32) {
        // At the very end of the pool, or a byte to either side of that.
        let start = POOL_BYTES.saturating_sub(bytes).wrapping_add_signed(*input.choose(&[0, 0, 0, -1, -64, 1])?);
        let len = bytes - u64::from(draw::rarely(input, 16)?);
        spans.push(json!({"start": draw::mostly(input, start)?, "len": draw::mostly(input, len)?}));
        parts.push(json!({"whole": draw::extent(input, 2)?.wrapping_sub(1), "span": spans.last()}));
    }
    let memory = match input.int_in_range(0..=5)? {
        4 => {
            let allocations = json!([{"Ipc": "00".repeat(64)}, {"Mapped": [draw::wild(input)?]}]);
            json!({"Device": {"lease": POOLS[0].id, "allocations": allocations, "buffers": parts}})
        }
        5 => {
            let seam = POOL_BYTES - input.int_in_range(0..=64)?;
            let [a, b, c] = [seam, seam, POOL_BYTES - seam].map(|usual| draw::mostly(input, usual));
            let regions = json!([{"start": draw::mostly(input, 0)?, "len": a?}, {"start": b?, "len": c?}]);
            json!({"Served": {"address": "", "keys": "", "gpu": null, "regions": regions, "buffers": spans}})
        }
        _ => json!({"Pools": {"pools": [POOLS[0].id, POOLS[1].id], "buffers": parts}}),
    };
    let writable: bool = input.arbitrary()?;
    Ok((json!({"layout": stored(dtype, &strides, buffer_axes), "writable": writable, "memory": memory}), layout))
}

fn frame(input: &mut Input<'_>, magic: &[u8], body: &[u8]) -> Result<Vec<u8>> {
    let (version, length) = (draw::mostly(input, 1)? as u32, draw::mostly(input, body.len() as u64)?);
    let mut bytes = [magic, &version.to_le_bytes(), &length.to_le_bytes(), body].concat();
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes.truncate(draw::mostly(input, u64::MAX)? as usize);
    Ok(bytes)
}

pub fn run(data: &[u8]) -> Result<bool> {
    let input = &mut Input::new(data);
    if draw::rarely(input, 32)? {
        let mut body = json!({"handle": "00".repeat(64)}).to_string().into_bytes();
        draw::edit(input, &mut body, WORDS)?;
        assert!(accepted(SharedEvent::import(&CONTEXT, &frame(input, b"KVFEVENT", &body)?)).is_none());
        return Ok(false);
    }
    let (drawn, layout) = draw_body(input)?;
    let mut body = drawn.to_string().into_bytes();
    draw::edit(input, &mut body, WORDS)?;
    let (bytes, may_write) = (frame(input, b"KVFCACHE", &body)?, !draw::rarely(input, 4)?);
    let mut fds: Vec<BorrowedFd<'_>> = POOLS.iter().map(|pool| pool.exports[usize::from(may_write)].fds()[0]).collect();
    fds.truncate(draw::mostly(input, if drawn["memory"]["Served"].is_null() { 2 } else { 0 })? as usize);
    match remote::import(&CONTEXT, None, &bytes, &fds) {
        Ok(cache) => {
            assert!(may_write || cache.is_read_only());
            check_import(input, &cache, body_of(&bytes)).map(|()| true)
        }
        Err(error) => {
            check_refusal(&error);
            if error.message().contains("needs one") && body_of(&bytes).as_ref() == Some(&drawn) {
                check_served(&layout.unwrap(), &drawn["memory"]["Served"]);
            }
            Ok(false)
        }
    }
}

fn check_import(input: &mut Input<'_>, cache: &Cache, body: Option<Value>) -> Result<()> {
    let layout = cache.layout();
    check_description(layout);
    // Serde also takes a struct as an array, and skips a field that this parser would refuse.
    let start = |part: &Value| Some((part["whole"].as_u64()? as usize, part["span"]["start"].as_u64()? as usize));
    let parts = body.as_ref().and_then(|body| body["memory"]["Pools"]["buffers"].as_array());
    let Some(starts) = parts.and_then(|parts| parts.iter().map(start).collect::<Option<Vec<_>>>()) else {
        return Ok(());
    };
    assert_eq!(starts.len() as u64, layout.buffer_count());
    assert!(starts.iter().all(|&(_, start)| start as u64 + layout.buffer_bytes() <= POOL_BYTES), "{layout}");
    if layout.geometry().dim <= 64 {
        let window = Window::draw(input, model::extents(layout))?;
        let byte = |(buffer, at): (usize, usize)| POOLS[starts[buffer].0].contents[starts[buffer].1 + at];
        let mut expected: Vec<_> = window.places(layout).into_iter().map(byte).collect();
        assert!(window.read(cache, None).unwrap() == expected, "{layout}, {window:?}");
        // The same bytes again, so that the pools stay as they were.
        let written = accepted(window.copy(cache, &mut expected, true, None));
        assert!(written.is_none() || !cache.is_read_only());
    }
    Ok(())
}

/// Every byte of every buffer lies in a region.
fn check_served(layout: &Layout, served: &Value) {
    let spans = |name: &str| -> Vec<[u128; 2]> {
        let span = |span: &Value| ["start", "len"].map(|field| span[field].as_u64().unwrap().into());
        served[name].as_array().unwrap().iter().map(span).collect()
    };
    let (regions, buffers) = (spans("regions"), spans("buffers"));
    assert_eq!(buffers.len() as u64, layout.buffer_count());
    for [start, _] in buffers {
        let step = |at, &[first, len]: &[u128; 2]| if (first..first + len).contains(&at) { first + len } else { at };
        let reached = regions.iter().fold(start, step);
        assert!((start + u128::from(layout.buffer_bytes())..=u64::MAX.into()).contains(&reached), "{served}");
    }
}
