//! Every set of instructions that this processor has gives the same bytes. `tests/packed` checks the best of them
//! against the manual.

use fastrand::Rng;

use super::bits::{Portable, Work};
use super::format::{Format, HEADER_BYTES};
use super::packet::{EMPTY, Pack, Packet, Unpack};
use crate::layout::Dtype;

const DTYPES: [Dtype; 5] = [Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::F8E4M3, Dtype::F8E5M2];

#[derive(Clone, Copy, Debug)]
enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Narrow,
    #[cfg(target_arch = "x86_64")]
    Wide,
}

impl Instructions {
    const ALL: &[Self] = &[
        Self::Portable,
        #[cfg(target_arch = "x86_64")]
        Self::Narrow,
        #[cfg(target_arch = "x86_64")]
        Self::Wide,
    ];

    /// `None` if the processor lacks them.
    fn run<W: Work>(self, format: &Format, work: W) -> Option<W::Output> {
        match self {
            Self::Portable => Some(work.run(Portable, format)),
            #[cfg(target_arch = "x86_64")]
            Self::Narrow => super::x86::Vectors::<false>::detect().map(|bits| bits.run(format, work)),
            #[cfg(target_arch = "x86_64")]
            Self::Wide => super::x86::Vectors::<true>::detect().map(|bits| bits.run(format, work)),
        }
    }
}

/// Values whose exponents lie near each other, some further than others.
fn values(rng: &mut Rng, format: &Format) -> Vec<u8> {
    let (mut raw, size) = (vec![0; format.raw_bytes() as usize], format.element_bytes as usize);
    rng.fill(&mut raw);
    let (centre, free_bits, outliers) = (rng.u8(..), rng.u32(..7), rng.u32(..40));
    for top in raw.iter_mut().skip(size - 1).step_by(size) {
        if rng.u32(..256) >= outliers {
            *top = centre ^ *top & (0x80 | ((1 << free_bits) - 1));
        }
    }
    raw
}

fn unpack_by_all(format: &Format, packet: &Packet, seed: u64) -> Vec<u8> {
    let unpack = |instructions: &Instructions| {
        let mut raw = vec![0xa5; format.raw_bytes() as usize];
        instructions.run(format, Unpack { packet, raw: &mut raw }).map(|()| raw)
    };
    let mut all: Vec<_> = Instructions::ALL.iter().filter_map(unpack).collect();
    all.dedup();
    assert_eq!(all.len(), 1, "seed {seed}");
    all.remove(0)
}

#[test]
fn all_instructions_pack_measure_and_unpack_alike() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let Some(format) = Format::new(DTYPES[rng.usize(..5)], 32 * rng.u64(1..=64)) else { continue };
        let raw = values(rng, &format);
        let mut expected = EMPTY;
        let length = Pack { raw: &raw, packet: &mut expected, only_header: false }.run(Portable, &format);
        for (instructions, only_header) in Instructions::ALL.iter().flat_map(|each| [(each, false), (each, true)]) {
            let (mut packet, written) = ([0xa5; size_of::<Packet>()], if only_header { HEADER_BYTES } else { length });
            if let Some(found) = instructions.run(&format, Pack { raw: &raw, packet: &mut packet, only_header }) {
                assert!(found == length && packet[..written] == expected[..written], "{instructions:?}, seed {seed}");
            }
        }
        assert!(unpack_by_all(&format, &expected, seed) == raw, "seed {seed}");

        (0..rng.usize(1..20)).for_each(|_| expected[rng.usize(..length)] = rng.u8(..));
        expected[rng.usize(length * 3 / 4..length)..][..rng.usize(..24)].fill(0);
        expected[2] = if rng.bool() { rng.u8(..) } else { expected[2] };
        unpack_by_all(&format, &expected, seed);
    }
}
