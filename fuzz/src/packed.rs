//! Packed pools with any bytes in them: they unpack as the manual's decoder says, and those values pack and come back.

use arbitrary::Result;
use kvferry::{AllocateOptions, Cache, CacheCopy, Codec, Dtype, Layout, Order, Side, Tier, remote};

use super::decoder;
use super::draw::{self, Input};
use super::model::CONTEXT;

#[path = "../../tests/packed/forged.rs"]
mod forged;

/// Each with the bits of its exponent.
const DTYPES: [(Dtype, usize); 5] =
    [(Dtype::BF16, 8), (Dtype::F16, 5), (Dtype::F32, 8), (Dtype::F8E4M3, 4), (Dtype::F8E5M2, 5)];
const BLOCKS: [i64; 2] = [0, 1];

fn copy(src: &Cache, dst: &Cache) {
    let copies = [CacheCopy::new(Side::blocks(src, &BLOCKS), Side::blocks(dst, &BLOCKS))];
    CONTEXT.submit(&copies, Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
}

/// Runs `work` with a raw cache over `values`, which are on the heap, where AddressSanitizer guards their ends.
fn over(values: &mut [u8], layout: &Layout, work: impl FnOnce(&Cache)) {
    // SAFETY: `work` waits for its transfers.
    let cache =
        unsafe { Cache::borrow(&CONTEXT, layout, &[values.as_mut_ptr()], values.len() as u64, Default::default()) };
    work(&cache.unwrap());
}

fn unpack(pool: &Cache) -> Vec<u8> {
    let mut values = vec![0xa5; pool.layout().buffer_bytes() as usize];
    over(&mut values, pool.layout(), |raw| copy(pool, raw));
    values
}

pub fn run(data: &[u8]) -> Result<bool> {
    let input = &mut Input::new(data);
    let (&(dtype, exponent_bits), count) = (input.choose(&DTYPES)?, 32 * input.int_in_range(1..=140)?);
    let count = count - input.int_in_range(0..=2)?;
    let Some(mut format) = decoder::Format::new((8 * dtype.size() as usize, exponent_bits), count as usize) else {
        return Ok(false);
    };
    let layout = Layout::parse("block dim", dtype, draw::geometry([2, 1, 1, 1, 1, count])).unwrap();
    let mut options = AllocateOptions::default();
    options.codec = Codec::Lossless;
    let roomy = Cache::allocate(&CONTEXT, &layout, Tier::System, &options).unwrap();
    if input.arbitrary()? {
        options.budget_bytes = (2 * format.packets * (format.primary + format.overflow) - 1) as u64;
    }
    let like = remote::allocate_shared_with(&CONTEXT, &layout, Tier::System, &options).unwrap();

    let (zeros, granules) = forged::contents(&like);
    format.granules = granules;
    let (mut memory, mask) = (draw::noise(zeros.len(), input.arbitrary()?), input.arbitrary::<u8>()?);
    memory.iter_mut().for_each(|byte| *byte &= mask);
    for place in memory.chunks_mut(format.primary).take(2 * format.packets) {
        place[..4].copy_from_slice(&input.arbitrary::<[u8; 4]>()?);
        place[0] %= 4;
    }
    for _ in 0..input.int_in_range(0..=64)? {
        // Counted from the end, where the links are.
        let at = (memory.len() / 4 - input.int_in_range(1..=memory.len() / 4)?) * 4;
        let word: u32 = if input.arbitrary()? { input.arbitrary()? } else { input.int_in_range(0..=40)? };
        memory[at..at + 4].copy_from_slice(&word.to_le_bytes());
    }

    let (forged, mut values) = (forged::forge(&CONTEXT, &like, &memory), format.decode_pool(&memory, 2).0);
    assert!(unpack(&forged) == values);
    copy(&forged, &roomy);
    assert!(unpack(&roomy) == values);
    over(&mut values, &layout, |raw| copy(raw, &roomy));
    assert!(unpack(&roomy) == values);
    Ok(true)
}
