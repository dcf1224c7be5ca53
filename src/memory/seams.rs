//! Where a large pinned pool is cut into separate registrations.

use std::ffi::OsStr;

use crate::error::{Result, error};
use crate::layout::Layout;
use crate::limits::MAX_BYTES;

const VARIABLE: &str = "KVFERRY_PIN_PIECE_BYTES";
/// Drivers have refused single registrations of hundreds of GiB. vLLM stays under their limits with this size.
const DEFAULT_PIECE_BYTES: u64 = 64 << 30;

/// The size of the pieces in which to pin a pool of `bytes`. A pool that holds a cache gives its layout, and the
/// distance from one of its buffers to the next.
///
/// The driver refuses a copy that crosses a seam. kvferry cuts its own copies there, but a caller's are not cut, so
/// seams are put between the largest parts of the cache that can be kept whole.
pub(crate) fn pin_piece_bytes(bytes: u64, cache: Option<(&Layout, u64)>) -> Result<u64> {
    let page = rustix::param::page_size() as u64;
    let most = largest_piece(std::env::var_os(VARIABLE).as_deref())?.next_multiple_of(page);
    let Some((layout, pitch)) = cache.filter(|_| bytes > most) else { return Ok(most) };
    let parts = layout.strides().iter().map(|stride| stride.bytes).chain([pitch]);
    Ok(round_to_parts(most, parts, page))
}

fn largest_piece(setting: Option<&OsStr>) -> Result<u64> {
    let Some(setting) = setting.filter(|setting| !setting.is_empty()) else { return Ok(DEFAULT_PIECE_BYTES) };
    match setting.to_string_lossy().trim().parse() {
        Ok(bytes @ 1..=MAX_BYTES) => Ok(bytes),
        _ => Err(error!(InvalidArgument, "{VARIABLE} is {setting:?}, but must be a number from 1 to {MAX_BYTES}")),
    }
}

/// Rounds `most` down to whole pages that are also a whole number of the largest of `parts` for which that can be done.
fn round_to_parts(most: u64, parts: impl Iterator<Item = u64>, page: u64) -> u64 {
    // The least common multiple, given that a page is a power of two.
    let in_whole_pages = |part: u64| part.saturating_mul(page >> part.trailing_zeros().min(page.trailing_zeros()));
    match parts.filter(|&part| part > 0 && in_whole_pages(part) <= most).max() {
        Some(part) => most - most % in_whole_pages(part),
        None => most,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_pool_is_cut_at_64_gib_or_just_below_between_blocks() {
        let most = largest_piece(None).unwrap();
        assert_eq!(round_to_parts(most, [].into_iter(), 4096), 68_719_476_736);
        // Blocks of 5 MiB in one buffer of 1 TiB.
        assert_eq!(round_to_parts(most, [2, 256, 5 << 20, 1 << 40].into_iter(), 4096), 13_107 * (5 << 20));
        // Layers of 30 GiB, each a buffer.
        assert_eq!(round_to_parts(most, [0, 2, 65_536, 30 << 30].into_iter(), 4096), 60 << 30);
        // Blocks of 41,984 bytes end on a page in fours.
        assert_eq!(round_to_parts(most, [1, 41_984].into_iter(), 4096), 409_200 * 4 * 41_984);
    }

    #[test]
    fn spaces_and_line_ends_around_a_setting_are_ignored() {
        assert_eq!(largest_piece(Some(" 4096 \r".as_ref())).unwrap(), 4096);
    }

    #[test]
    fn a_setting_that_is_no_size_is_refused() {
        for setting in ["0", "-1", "64G", "18446744073709551615"] {
            let error = largest_piece(Some(setting.as_ref())).unwrap_err();
            assert!(error.message().contains(&format!("KVFERRY_PIN_PIECE_BYTES is {setting:?}")), "{error}");
        }
    }
}
