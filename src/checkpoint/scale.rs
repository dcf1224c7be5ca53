//! Scale tensors: which names they have, and which elements of a weight each of their values covers. Pure.

use super::dtype::TensorDtype;
use super::header::TensorInfo;
use crate::cuda::scaled::MOST_AXES;
use crate::error::{Result, error, require};
use crate::layout::Dtype;
use crate::numeric::blocks::{Blocks, ScaleFormat};

/// The side of the square blocks that DeepSeek-V3 brought in, and most block-quantized checkpoints have.
const USUAL_BLOCK: u64 = 128;
/// MXFP8 has a power of two for this many elements of a row. Its checkpoints mostly call those exponents U8.
const MICROSCALING_BLOCK: u64 = 32;
/// Words for a scale in the checkpoints of bitsandbytes, ModelOpt and TensorRT-LLM.
const SCALE_WORDS: [&str; 4] = ["absmax", "SCB", "amax", "scaling"];

/// Whether a name is that of a quantization's scale. `docs/checkpoint-entries.md` states the rule.
pub(super) fn is_scale_name(name: &str) -> bool {
    let last_part = name.rsplit('.').next().unwrap_or(name);
    let is_scale_word = |word: &str| word.ends_with("scale") || word.ends_with("scales") || SCALE_WORDS.contains(&word);
    // Diffusion models have weights called `scale_shift_table`.
    last_part.split('_').any(is_scale_word) && !last_part.contains("scale_shift")
}

/// The scales of one entry's weight.
#[derive(Clone, Debug)]
pub(super) struct Scale {
    pub tensor: TensorInfo,
    pub format: ScaleFormat,
    pub blocks: Blocks,
    /// Of the weight's first element, from the start of its file.
    pub weight_offset: u64,
}

impl Scale {
    /// `conversion` is what the entry does to the weight. With no `block`, the shapes must imply one.
    pub fn new(
        weight: &TensorInfo,
        conversion: Option<(Dtype, Dtype)>,
        tensor: &TensorInfo,
        block: Option<&[u64]>,
    ) -> Result<Self> {
        require!(
            weight.dtype.castable().is_some_and(Dtype::is_fp8),
            "a scale applies to F8_E4M3 and F8_E5M2, but the weight is {}",
            weight.dtype
        );
        require!(
            conversion.is_some_and(|(_, to)| !to.is_fp8()),
            "a scale applies as FP8 is widened; cast to F16, BF16 or F32, and not with \"floats only\""
        );
        let block = match block {
            _ if weight.bytes == 0 => Vec::new(),
            Some(block) => given_block(&weight.shape, &tensor.shape, block)?,
            None => implied_block(&weight.shape, &tensor.shape)?,
        };
        let (format, blocks) = (format_of(tensor.dtype, &block)?, Blocks::new(&weight.shape[..block.len()], &block));
        require!(blocks.axes().len() <= MOST_AXES, "its blocks cut more than {MOST_AXES} dimensions of the weight");
        Ok(Self { tensor: tensor.clone(), format, blocks, weight_offset: weight.offset })
    }
}

fn format_of(dtype: TensorDtype, block: &[u64]) -> Result<ScaleFormat> {
    let is_microscaled = matches!(block, [outer @ .., MICROSCALING_BLOCK] if outer.iter().all(|&extent| extent == 1));
    match (dtype, dtype.castable()) {
        (TensorDtype::F8E8M0, _) => Ok(ScaleFormat::E8M0),
        (TensorDtype::U8, _) if is_microscaled => Ok(ScaleFormat::E8M0),
        (_, Some(float)) if !float.is_fp8() => Ok(ScaleFormat::Float(float)),
        _ => Err(error!(InvalidArgument, "it is {dtype}, but a scale is F32, BF16, F16 or F8_E8M0")),
    }
}

/// `block` covers the last dimensions. Each index of those before, such as an expert, has scales of its own.
fn given_block(weight: &[u64], scales: &[u64], block: &[u64]) -> Result<Vec<u64>> {
    require!(
        block.len() <= weight.len(),
        "the block has {} dimensions, but the weight's shape is {weight:?}",
        block.len()
    );
    require!(!block.contains(&0), "the block {block:?} has an extent of 0");
    let whole_block = [&vec![1; weight.len() - block.len()], block].concat();
    let needed = Vec::from_iter(weight.iter().zip(&whole_block).map(|(extent, &block)| extent.div_ceil(block)));
    require!(
        needed.iter().filter(|&&count| count != 1).eq(scales.iter().filter(|&&count| count != 1)),
        "its shape is {scales:?}, but blocks of {block:?} in the weight's {weight:?} need {needed:?}"
    );
    Ok(whole_block)
}

fn implied_block(weight: &[u64], scales: &[u64]) -> Result<Vec<u64>> {
    let unclear = |why: &str| {
        error!(
            InvalidArgument,
            "its shape {scales:?} {why} the weight's {weight:?}; give the shape of a scale's block with the entry"
        )
    };
    let counts = counts_by_axis(weight, scales).ok_or_else(|| unclear("implies no blocks in"))?;
    let matrix = weight.len().saturating_sub(2);
    let has_usual_blocks =
        weight.len() >= 2 && (matrix..weight.len()).all(|axis| counts[axis] == weight[axis].div_ceil(USUAL_BLOCK));
    if seems_transposed(weight, &counts) {
        return Err(unclear("seems to be for the transpose of"));
    }
    let mut block = Vec::new();
    for (axis, (&extent, &count)) in weight.iter().zip(&counts).enumerate() {
        let even = extent.is_multiple_of(count).then(|| extent / count);
        let power_of_two = Some(extent.div_ceil(count).next_power_of_two());
        let ragged = power_of_two.filter(|&block| extent.div_ceil(block) == count);
        block.push(match (even, ragged) {
            _ if count == 1 => extent,
            _ if has_usual_blocks && axis >= matrix => USUAL_BLOCK,
            (Some(even), Some(ragged)) if even != ragged => {
                return Err(unclear(&format!("fits blocks of both {even} and {ragged} along dimension {axis} of")));
            }
            (Some(block), _) | (_, Some(block)) => block,
            (None, None) => return Err(unclear("implies no blocks in")),
        });
    }
    Ok(block)
}

/// Whether the counts have a usual meaning only once the last two are swapped. As they stand they may well divide the
/// weight, into blocks that nobody meant.
fn seems_transposed(weight: &[u64], counts: &[u64]) -> bool {
    let (&[.., rows, cols], &[.., down, across]) = (weight, counts) else { return false };
    let usual = [(rows, 1), (1, cols), (rows.div_ceil(USUAL_BLOCK), cols.div_ceil(USUAL_BLOCK))];
    usual.contains(&(across, down)) && !usual.contains(&(down, across))
}

/// How many scales there are along each dimension of the weight, if the shape says.
fn counts_by_axis(weight: &[u64], scales: &[u64]) -> Option<Vec<u64>> {
    let mut counts = scales.to_vec();
    while counts.len() > weight.len() {
        counts.remove(counts.iter().rposition(|&count| count == 1)?);
    }
    // With fewer dimensions they are one a row or one an expert. Three for a fused QKV do not cut it into thirds.
    let follows_the_weight = counts.iter().zip(weight).all(|(&count, &extent)| count == 1 || count == extent);
    if counts.contains(&0) || (counts.len() < weight.len() && !follows_the_weight) {
        return None;
    }
    counts.resize(weight.len(), 1);
    Some(counts)
}
