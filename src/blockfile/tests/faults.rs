//! A disk that fails, and bytes that change on it.

use std::io;

use super::*;
use crate::blockfile::volume::BlockState;
use crate::error::{ErrorKind, error};
use crate::io::simulated::Call;

/// A file in which block `n` holds content `n` under tag `n`.
fn filled(dimensions: Dimensions) -> (Arc<SimulatedDisk>, Volume) {
    let disk = format_disk(dimensions);
    let volume = mount(&disk, 1).unwrap();
    (0..dimensions.blocks).for_each(|block| write(&volume, &whole(&volume, block, Some(block)), block).unwrap());
    (disk, volume)
}

/// Reads every block, and returns those that failed. The others must be right.
fn failures(volume: &Volume) -> Vec<(u64, crate::Error)> {
    let accesses: Vec<_> = (0..volume.header.dimensions.blocks).map(|block| whole(volume, block, None)).collect();
    let judge = |(block, result): (u64, Result<Found>)| {
        result.map(|found| assert!(found.is(block), "block {block} is wrong")).err().map(|cause| (block, cause))
    };
    (0..).zip(read_all(volume, &accesses)).filter_map(judge).collect()
}

fn os_error<T>(code: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(code))
}

#[test]
fn a_flipped_bit_anywhere_is_noticed_and_harms_one_block_at_most() {
    let (disk, _) = filled(Dimensions { dim: 9, part_heads: 2, chunk: [1, 2, 2, 2], ..small(2) });
    let length = disk.state().cached.len();
    for at in 0..length {
        disk.state().cached[at] ^= 1 << (at % 8);
        if let Ok(volume) = mount(&disk, 1) {
            let failed = failures(&volume);
            assert!(matches!(&failed[..], [(_, cause)] if cause.kind() == ErrorKind::Corrupt), "byte {at}: {failed:?}");
        } else {
            assert!(at < 8192, "damage to payload byte {at} refused the whole file");
        }
        disk.state().cached[at] ^= 1 << (at % 8);
    }
}

#[test]
fn a_block_moved_with_its_records_is_refused() {
    let (disk, volume) = filled(small(3));
    let geometry = &volume.geometry;
    for offset in [|g: &Geometry, block| g.record_offset(block, 0), |g: &Geometry, block| g.chunk_offset(block, 0)] {
        let [first, second] = [0, 1].map(|block| offset(geometry, block) as usize);
        disk.state().cached.copy_within(first..second, second);
    }
    assert!(matches!(&failures(&volume)[..], [(1, _)]));
    assert_eq!(volume.list(1..3).unwrap(), [BlockState::Damaged, BlockState::Complete(Some(2))]);
}

#[test]
fn short_and_interrupted_calls_are_finished() {
    let disk = format_disk(small(3));
    let mut rng = fastrand::Rng::with_seed(1);
    disk.inject(move |_| if rng.bool() { os_error(libc::EINTR) } else { Ok(rng.usize(1..30)) });
    let volume = mount(&disk, 1).unwrap();
    (0..3).for_each(|block| write(&volume, &whole(&volume, block, None), block).unwrap());
    assert_eq!(failures(&volume), []);
}

#[test]
fn a_bad_sector_fails_its_block_alone() {
    let (disk, volume) = filled(small(3));
    let bad = volume.geometry.chunk_offset(1, 7);
    disk.inject(move |call| match call {
        Call::Read { offset, length } if (offset..offset + length as u64).contains(&bad) => os_error(libc::EIO),
        _ => Ok(usize::MAX),
    });
    let failed = failures(&volume);
    assert!(matches!(&failed[..], [(1, cause)] if cause.message().contains("os error 5")), "{failed:?}");
}

#[test]
fn a_write_that_fails_at_any_call_says_so_and_spares_other_blocks() {
    for (code, calls) in
        [Some(libc::EIO), Some(libc::ENOSPC), None].into_iter().flat_map(|c| (0..6).map(move |n| (c, n)))
    {
        let (disk, volume) = filled(small(3));
        let mut seen = 0;
        disk.inject(move |_| {
            seen += 1;
            if seen == calls + 1 { code.map_or(Ok(0), os_error) } else { Ok(usize::MAX) }
        });
        assert_eq!(write(&volume, &whole(&volume, 1, None), 99).unwrap_err().kind(), ErrorKind::Io);
        let failed: Vec<_> = failures(&volume).into_iter().map(|(block, _)| block).collect();
        assert_eq!(failed, if calls == 0 { vec![] } else { vec![1u64] }, "{code:?} at call {calls}");
    }
}

#[test]
fn a_file_truncated_while_open_fails_its_last_blocks() {
    let (disk, volume) = filled(small(3));
    disk.state().cached.truncate(volume.geometry.chunk_offset(2, 3) as usize + 100);
    let failed = failures(&volume);
    assert!(matches!(&failed[..], [(2, cause)] if cause.message().contains("truncated")), "{failed:?}");
}

#[test]
fn a_failed_flush_is_never_forgotten() {
    let (disk, volume) = filled(small(1));
    disk.inject(|_| os_error(libc::EIO));
    let first = volume.flush().unwrap_err();
    disk.state().fault = None;
    assert_eq!(volume.flush(), Err(first));
}

#[test]
fn a_listing_reads_no_payload() {
    let (disk, volume) = filled(small(4));
    volume.discard([0].into_iter()).unwrap();
    write(&volume, &part(1, 0, 1, Some(8)), 8).unwrap();
    write(&volume, &whole(&volume, 2, None), 9).unwrap();
    let payload = volume.geometry.chunk_offset(0, 0);
    disk.inject(move |call| match call {
        Call::Read { offset, length } if offset + length as u64 <= payload => Ok(usize::MAX),
        _ => os_error(libc::EIO),
    });
    use BlockState::*;
    assert_eq!(volume.list(0..4).unwrap(), [Empty, Incomplete(Some(8)), Complete(None), Complete(Some(3))]);
}

#[test]
fn a_tag_that_returns_does_not_revive_its_old_parts() {
    let (_, volume) = filled(small(1));
    write(&volume, &part(0, 0, 0, Some(5)), 5).unwrap();
    write(&volume, &part(0, 0, 0, Some(0)), 0).unwrap();
    assert!(read(&volume, &part(0, 0, 0, Some(0))).unwrap().is(0));
    assert!(read(&volume, &part(0, 1, 1, Some(0))).is_err_and(|cause| cause.message().contains("incomplete")));
}

#[test]
fn writes_that_are_stopped_before_they_begin_lose_nothing() {
    let (_, volume) = filled(small(3));
    let accesses = [0, 1, 2].map(|block| whole(&volume, block, None));
    let stop = |_: &Cell, _: &mut [u8]| Err(error!(Cancelled, "stop"));
    assert_eq!(write_all(&volume, &accesses, &stop), Err(error!(Cancelled, "stop")));
    assert_eq!(failures(&volume), []);
}
