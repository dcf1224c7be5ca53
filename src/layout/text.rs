//! Axis strings, such as `layer / kv block token head dim`, and the presets that name common ones.

use std::fmt;

use super::{Axis, Dtype, Geometry, Layout, Stride};
use crate::error::{Result, error, require};

const PRESETS: [(&str, &str); 6] = [
    ("nhd", "block layer kv / token head dim"),
    ("hnd", "block layer kv / head token dim"),
    ("operational", "block layer kv token head dim"),
    ("fully_contiguous", "block layer kv token head dim"),
    ("universal", "block head layer kv token dim"),
    ("layer_separate", "layer / kv block token head dim"),
];

/// The inner part of a split `dim` whose extents are not given, as in paged attention's keys.
const SPLIT_DIM_BYTES: u64 = 16;

/// One word of an axis string: `axis[:extent][@stride]`.
struct Word {
    axis: Axis,
    extent: Option<u64>,
    bytes: Option<u64>,
}

impl Word {
    fn parse(text: &str) -> Result<Self> {
        fn suffix(text: &str, mark: char) -> Result<(&str, Option<u64>)> {
            let Some((rest, digits)) = text.split_once(mark) else { return Ok((text, None)) };
            let number = digits.parse().map_err(|_| error!(InvalidArgument, "{digits:?} is not a whole number"))?;
            Ok((rest, Some(number)))
        }
        let (rest, bytes) = suffix(text, '@')?;
        let (name, extent) = suffix(rest, ':')?;
        Ok(Self { axis: name.parse()?, extent, bytes })
    }
}

impl Layout {
    /// A layout from an axis string or the name of a preset.
    ///
    /// Axes run from outermost to innermost, and those before a `/` choose a buffer. `axis:N` gives the extent of one
    /// part of a split axis, and `axis@N` a stride in bytes where there is padding. The presets are `nhd`, `hnd`,
    /// `operational`, `fully_contiguous`, `universal` and `layer_separate`.
    pub fn parse(axes: &str, dtype: Dtype, geometry: Geometry) -> Result<Self> {
        let preset = PRESETS.iter().find(|(name, _)| name.eq_ignore_ascii_case(axes.trim()));
        parse(preset.map_or(axes, |(_, text)| text), dtype, geometry)
            .map_err(|error| error.within(format_args!("axes {:?}", axes.chars().take(100).collect::<String>())))
    }
}

fn parse(text: &str, dtype: Dtype, geometry: Geometry) -> Result<Layout> {
    let (outer, inner) = text.split_once('/').unwrap_or(("", text));
    require!(!inner.contains('/'), "there is more than one /");
    let buffer_axes = outer.split_whitespace().count();
    let words = outer.split_whitespace().chain(inner.split_whitespace());
    require!(words.clone().count() <= 2 * Axis::ALL.len(), "there are too many axes; each may appear twice at most");
    let mut words = words.map(Word::parse).collect::<Result<Vec<_>>>()?;
    require!(!words.is_empty(), "no axis is named");
    for axis in Axis::ALL {
        share_extent(&mut words, axis, geometry.extent(axis), dtype)?;
    }
    let mut dense = dtype.size();
    let mut strides = Vec::new();
    for (index, word) in words.iter().enumerate().rev() {
        let extent = word.extent.unwrap_or(1);
        let bytes = word.bytes.unwrap_or(if index < buffer_axes { 0 } else { dense });
        dense = bytes.saturating_mul(extent);
        strides.insert(0, Stride { axis: word.axis, extent, bytes });
    }
    Layout::from_strides(&strides, dtype, buffer_axes)
}

/// Gives each word of `axis` its extent, so that together they make `total`.
fn share_extent(words: &mut [Word], axis: Axis, total: u64, dtype: Dtype) -> Result<()> {
    require!(total > 0, "geometry.{} is 0; an axis that the cache lacks has extent 1", axis.plural());
    let mut parts: Vec<_> = words.iter_mut().filter(|word| word.axis == axis).map(|word| &mut word.extent).collect();
    require!(parts.len() <= 2, "axis {axis} appears more than twice");
    require!(!parts.is_empty() || total == 1, "axis {axis} is left out, but its extent is {total}, not 1");
    if let [None, inner @ None] = parts.as_mut_slice() {
        require!(axis == Axis::Dim, "axis {axis} is split, so give one part's extent, as in {axis}:4");
        **inner = Some(SPLIT_DIM_BYTES / dtype.size());
    }
    let given = parts.iter().filter_map(|part| **part).fold(1, u64::saturating_mul);
    let open = parts.iter_mut().find(|part| part.is_none());
    let fits = if open.is_some() { total.is_multiple_of(given) } else { total == given };
    require!(fits, "axis {axis} has extent {total}, which its parts ({given}) do not make up");
    if let Some(open) = open {
        **open = Some(total / given);
    }
    Ok(())
}

/// The axis string with every extent, and every stride that is not dense. It parses back to the same layout.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let strides = self.strides();
        for (index, &Stride { axis, extent, bytes }) in strides.iter().enumerate() {
            write!(f, "{}{axis}:{extent}", if index == 0 { "" } else { " " })?;
            let dense =
                strides.get(index + 1).map_or(self.dtype().size(), |next| next.bytes.saturating_mul(next.extent));
            if index + 1 == self.buffer_axes() {
                f.write_str(" /")?;
            } else if index >= self.buffer_axes() && bytes != dense {
                write!(f, "@{bytes}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_of_no_axes_parses_back() {
        let layout = Layout::from_strides(&[], Dtype::F32, 0).unwrap();
        assert_eq!(layout.to_string(), "dim:1");
        assert_eq!(Layout::parse("dim:1", Dtype::F32, layout.geometry()), Ok(layout));
    }
}
