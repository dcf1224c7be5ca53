//! The integer mixer behind checksum keys and random fills. Callers store checksums, so it can never change.

pub(super) const MULTIPLIERS: [u64; 3] = [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];

/// One bijective round. The shift is 32 because a GPU, whose registers are 32 bits wide, gets that one for free.
#[inline(always)]
pub(super) fn round(x: u64, multiplier: u64) -> u64 {
    let product = x.wrapping_mul(multiplier);
    product ^ (product >> 32)
}

/// A bijection that spreads every input bit over the output, and maps only zero to zero.
#[inline(always)]
pub(super) fn mix(x: u64) -> u64 {
    round(round(round(x, MULTIPLIERS[0]), MULTIPLIERS[1]), MULTIPLIERS[2])
}
