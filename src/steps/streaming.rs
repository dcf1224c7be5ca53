//! The CPU's copy loops, with streaming stores where the processor has them.

use std::ptr::copy_nonoverlapping;

use crate::plan::Runs;

/// Copies runs of `bytes`. After a call with `stream`, [`fence`] must come before another thread reads them.
///
/// # Safety
/// Each run must be valid on both sides, and no destination may overlap a source.
pub(super) unsafe fn copy(runs: Runs, bytes: usize, stream: bool) {
    // SAFETY: the caller vouches for the runs.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if stream && x86::copy(runs, bytes) {
            return;
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = stream;
        match bytes {
            1 => copy_each(runs, 1),
            2 => copy_each(runs, 2),
            4 => copy_each(runs, 4),
            8 => copy_each(runs, 8),
            16 => copy_each(runs, 16),
            _ => copy_each(runs, bytes),
        }
    }
}

/// Streams one run.
///
/// # Safety
/// As for [`copy`].
pub(super) unsafe fn copy_one(src: *const u8, dst: *mut u8, bytes: usize) {
    let run = Runs { addresses: [src as u64, dst as u64], count: 1, ..Runs::default() };
    // SAFETY: the caller vouches for the run.
    unsafe { copy(run, bytes, true) }
}

/// Inlined, so that a constant length becomes one move instead of a call.
#[inline(always)]
unsafe fn copy_each(runs: Runs, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    runs.pairs().for_each(|[src, dst]| unsafe { copy_nonoverlapping(src as *const u8, dst as *mut u8, bytes) });
}

/// Makes this thread's streaming stores visible to others.
pub(super) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::ptr::copy_nonoverlapping;

    use crate::plan::{DST, Runs};

    const LINE: usize = 64;
    /// From this length on, streaming the middle of a run pays for copying its ragged ends the usual way.
    const RAGGED_RUN: usize = 1024;

    // These take whole lines only: checking each run for ragged ends would slow short runs (`cpu_permute`).
    macro_rules! streamer {
        ($name:ident, $feature:literal, $vector:ty, $load:ident, $store:ident) => {
            #[target_feature(enable = $feature)]
            unsafe fn $name(runs: Runs, lines: usize) {
                for [src, dst] in runs.pairs() {
                    let (src, dst) = (src as *const $vector, dst as *mut $vector);
                    for at in 0..lines * (LINE / size_of::<$vector>()) {
                        // SAFETY: the vector lies inside the run, whose destination is aligned.
                        unsafe { $store(dst.add(at), $load(src.add(at))) };
                    }
                }
            }
        };
    }

    streamer!(with_avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512);
    streamer!(with_avx, "avx", __m256i, _mm256_loadu_si256, _mm256_stream_si256);
    streamer!(with_sse, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128);

    /// Streams the runs if they are whole cache lines or long, and says whether it did.
    pub unsafe fn copy(runs: Runs, bytes: usize) -> bool {
        let whole_lines = ((runs.addresses[DST] | runs.strides[DST]) as usize | bytes).is_multiple_of(LINE);
        // SAFETY: the caller vouches for the runs.
        unsafe {
            if whole_lines {
                stream_lines(runs, bytes / LINE);
            } else if bytes >= RAGGED_RUN {
                runs.pairs().for_each(|[src, dst]| copy_ragged(src as *const u8, dst as *mut u8, bytes));
            } else {
                return false;
            }
        }
        true
    }

    /// Streams the whole lines of a run, and copies its ends the usual way. The run must be at least a line long.
    unsafe fn copy_ragged(src: *const u8, dst: *mut u8, bytes: usize) {
        let head = dst.addr().wrapping_neg() % LINE;
        let lines = (bytes - head) / LINE;
        let end = head + lines * LINE;
        // SAFETY: all three parts lie inside the run, and the middle one's destination is aligned.
        unsafe {
            copy_nonoverlapping(src, dst, head);
            let addresses = [src.add(head) as u64, dst.add(head) as u64];
            stream_lines(Runs { addresses, count: 1, ..Runs::default() }, lines);
            copy_nonoverlapping(src.add(end), dst.add(end), bytes - end);
        }
    }

    unsafe fn stream_lines(runs: Runs, lines: usize) {
        // SAFETY: each instruction set is detected before its use; the caller vouches for the runs.
        unsafe {
            if is_x86_feature_detected!("avx512f") {
                with_avx512(runs, lines);
            } else if is_x86_feature_detected!("avx") {
                with_avx(runs, lines);
            } else {
                with_sse(runs, lines);
            }
        }
    }
}
