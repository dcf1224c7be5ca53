//! Axis strings and strides: an accepted layout prints as itself, and no copy leaves the bytes that it claims.

use std::collections::HashSet;

use arbitrary::Result;
use kvferry::limits::{MAX_BUFFERS, MAX_BYTES, MAX_EXTENT};
use kvferry::{Cache, Layout, Stride};

use super::draw::{self, AXES, Input};
use super::model::{self, CONTEXT, Window, accepted};

const WORDS: &[&str] = &["/", ":", "@", " ", "+", "-", "\u{a0}", "block", "dim", " dim ", "nhd", "UNIVERSAL"];

pub fn run(data: &[u8]) -> Result<bool> {
    let input = &mut Input::new(data);
    let dtype = draw::dtype(input)?;
    let (strides, buffer_axes) = draw_strides(input, dtype.size())?;
    let layout = match input.arbitrary()? {
        false => accepted(Layout::from_strides(&strides, dtype, buffer_axes)),
        true => {
            let along = |axis| strides.iter().filter(move |part| part.axis == axis).map(|part| part.extent);
            let geometry = draw::geometry(AXES.map(|axis| along(axis).fold(1, u64::wrapping_mul)));
            let parsed = accepted(Layout::parse(&spell(input, &strides, buffer_axes)?, dtype, geometry));
            parsed.inspect(|layout| assert_eq!(layout.geometry(), geometry))
        }
    };
    let Some(layout) = layout else { return Ok(false) };
    check_description(&layout);
    if layout.buffer_count() <= 64 && layout.buffer_bytes() <= 1 << 16 && layout.geometry().dim <= 64 {
        check_copies(input, &layout)?;
    }
    Ok(true)
}

/// Axes in any order, some split, padded, overlapping or left out.
pub fn draw_strides(input: &mut Input<'_>, element: u64) -> Result<(Vec<Stride>, usize)> {
    let mut axes = Vec::new();
    for axis in AXES {
        axes.extend(std::iter::repeat_n(axis, *input.choose(&[1, 1, 1, 1, 2, 2, 0])?));
    }
    if draw::rarely(input, 16)? {
        axes.push(*input.choose(&AXES)?);
    }
    draw::shuffle(input, &mut axes)?;
    let may_choose = axes.iter().take_while(|axis| AXES[..3].contains(axis)).count();
    let buffer_axes = input.int_in_range(0..=may_choose as u64)?;
    let buffer_axes = draw::mostly(input, buffer_axes)? as usize;
    let (mut strides, mut dense) = (Vec::new(), element);
    for (index, &axis) in axes.iter().enumerate().rev() {
        let extent = draw::extent(input, 4)?;
        let change = *input.choose(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 8, 16, -1, i64::MIN])?;
        let usual = if index < buffer_axes { 0 } else { dense.saturating_add_signed(change) };
        let bytes = draw::mostly(input, usual)?;
        dense = bytes.saturating_mul(extent).max(element);
        strides.insert(0, Stride { axis, extent, bytes });
    }
    Ok((strides, buffer_axes))
}

fn spell(input: &mut Input<'_>, strides: &[Stride], buffer_axes: usize) -> Result<String> {
    let mut text = String::new();
    for (index, Stride { axis, extent, bytes }) in strides.iter().enumerate() {
        text += if index == buffer_axes && index > 0 { " / " } else { " " };
        let spellings = [format!("{axis}:{extent}"), format!("{axis}:{extent}@{bytes}"), axis.to_string()];
        text += input.choose(&spellings)?;
    }
    let mut text = text.into_bytes();
    draw::edit(input, &mut text, WORDS)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

pub fn check_description(layout: &Layout) {
    let (dtype, extents) = (layout.dtype(), model::extents(layout));
    assert_eq!(layout.geometry(), draw::geometry(extents));
    assert!(extents.iter().all(|extent| (1..=MAX_EXTENT).contains(extent)), "{layout}");
    let (buffer, offset) = model::locate(layout, extents.map(|extent| extent - 1));
    assert_eq!((layout.buffer_count(), layout.buffer_bytes()), (buffer as u64 + 1, offset as u64 + dtype.size()));
    assert!(layout.buffer_count() <= MAX_BUFFERS && layout.buffer_bytes() <= MAX_BYTES, "{layout}");
    assert!(layout.block_bytes().checked_mul(extents[0]).is_some_and(|bytes| bytes <= MAX_BYTES), "{layout}");

    let [block, layer, kv, ..] = extents.map(|extent| extent * 2 / 3);
    let region = layout.locate(block, layer, kv).unwrap();
    assert_eq!((region.buffer as usize, region.offset as usize), model::locate(layout, [block, layer, kv, 0, 0, 0]));
    assert_eq!(accepted(layout.locate(extents[0], 0, 0)), None);
    assert_eq!(Layout::parse(&layout.to_string(), dtype, layout.geometry()).as_ref(), Ok(layout));
}

/// Each buffer is an allocation of exactly the size that the layout claims, so that AddressSanitizer sees a byte more.
fn check_copies(input: &mut Input<'_>, layout: &Layout) -> Result<()> {
    let bytes = layout.buffer_bytes();
    let mut expected: Vec<_> = (0..layout.buffer_count()).map(|seed| draw::noise(bytes as usize, seed)).collect();
    let mut buffers = expected.clone();
    let pointers: Vec<_> = buffers.iter_mut().map(|buffer| buffer.as_mut_ptr()).collect();
    // SAFETY: the buffers outlive the cache, and every transfer is awaited.
    let borrow = |bytes| unsafe { Cache::borrow(&CONTEXT, layout, &pointers, bytes, Default::default()) };
    assert!(accepted(borrow(bytes - 1)).is_none(), "{layout}");
    let (cache, window) = (borrow(bytes).unwrap(), Window::draw(input, model::extents(layout))?);
    let places = window.places(layout);
    let held: Vec<_> = places.iter().map(|&(buffer, at)| expected[buffer][at]).collect();
    assert!(window.read(&cache, None).unwrap() == held, "{layout}, {window:?}");

    let mut new = draw::noise(places.len(), u64::MAX);
    match window.copy(&cache, &mut new, true, None) {
        Ok(()) => {
            assert_eq!(places.iter().collect::<HashSet<_>>().len(), places.len(), "{layout} overlaps itself");
            places.iter().zip(new).for_each(|(&(buffer, at), byte)| expected[buffer][at] = byte);
        }
        Err(error) => assert!(error.message().contains("overlaps itself"), "{error}"),
    }
    assert!(buffers == expected, "{layout}, {window:?}");
    Ok(())
}
