//! Values drawn from the fuzzer's bytes. Input that has run out gives the plainest choice.

use arbitrary::{Result, Unstructured};
use kvferry::{Axis, Dtype, Geometry};

pub type Input<'a> = Unstructured<'a>;

pub const AXES: [Axis; 6] = [Axis::Block, Axis::Layer, Axis::Kv, Axis::Token, Axis::Head, Axis::Dim];

/// True once in `times`.
pub fn rarely(input: &mut Input<'_>, times: u8) -> Result<bool> {
    Ok(input.int_in_range(1..=times)? == times)
}

/// A number near a power of two, where the limits and the overflows are, or any number at all.
pub fn wild(input: &mut Input<'_>) -> Result<u64> {
    match input.int_in_range(0..=72)? {
        shift @ 0..=64 => {
            Ok(1u64.checked_shl(shift).unwrap_or(0).wrapping_add_signed(*input.choose(&[0, -1, 1, -2, -8])?))
        }
        _ => input.arbitrary(),
    }
}

/// `usual`, or now and then a wild number.
pub fn mostly(input: &mut Input<'_>, usual: u64) -> Result<u64> {
    if rarely(input, 48)? { wild(input) } else { Ok(usual) }
}

/// 1 to `most`, or now and then a wild number.
pub fn extent(input: &mut Input<'_>, most: u64) -> Result<u64> {
    let usual = input.int_in_range(1..=most)?;
    mostly(input, usual)
}

/// A few of the numbers under `extent`, which is not 0.
pub fn range(input: &mut Input<'_>, extent: u64) -> Result<std::ops::Range<u64>> {
    let count = input.int_in_range(1..=extent.min(4))?;
    let end = extent - input.int_in_range(0..=extent - count)?;
    Ok(end - count..end)
}

pub fn dtype(input: &mut Input<'_>) -> Result<Dtype> {
    Ok(Dtype::try_from(input.int_in_range(1..=14u32)?).unwrap())
}

pub fn geometry([blocks, layers, kv, tokens, heads, dim]: [u64; 6]) -> Geometry {
    Geometry { blocks, layers, kv, tokens, heads, dim }
}

pub fn shuffle<T>(input: &mut Input<'_>, items: &mut [T]) -> Result<()> {
    for at in 0..items.len() {
        items.swap(at, input.int_in_range(at..=items.len() - 1)?);
    }
    Ok(())
}

/// Now and then replaces stretches of `text` with one of `words`, a number, a copy of another stretch, or any bytes.
pub fn edit(input: &mut Input<'_>, text: &mut Vec<u8>, words: &[&str]) -> Result<()> {
    for _ in 0..16 {
        if !rarely(input, 3)? {
            break;
        }
        let stretch = |input: &mut Input<'_>, most: usize| {
            let start = input.int_in_range(0..=text.len())?;
            Ok(start..start + input.int_in_range(0..=most.min(text.len() - start))?)
        };
        let new = match input.int_in_range(0..=3)? {
            0 => input.choose(words)?.as_bytes().to_vec(),
            1 => wild(input)?.to_string().into_bytes(),
            2 => text[stretch(input, 128)?].to_vec(),
            _ => input.int_in_range(0..=24).and_then(|count| input.bytes(count))?.to_vec(),
        };
        text.splice(stretch(input, 12)?, new);
    }
    Ok(())
}

/// Bytes in which a misplaced element shows.
pub fn noise(count: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; count];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
