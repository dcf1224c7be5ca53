//! A caller's own file as a cache.

use std::fs::{self, File};
use std::io::Seek;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{FlockOperation, fcntl_lock};

use super::*;
use ErrorKind::{InvalidArgument, Io, Unsupported};

#[test]
fn bytes_land_at_the_layouts_offsets_and_padding_is_left_alone() {
    for flags in [0, libc::O_DIRECT] {
        let bench = Bench::new();
        fs::write(bench.path(), [0xcc; 20_000]).unwrap();
        let Ok(mut own) = File::options().read(true).write(true).custom_flags(flags).open(bench.path()) else {
            return skipped("this file system has no direct I/O");
        };
        let (pool, before) = (bench.pool(HND, SMALL, 1), rustix::fs::fcntl_getfl(&own).unwrap());
        let padded = Layout::parse("block@4160 layer kv token head dim", Dtype::BF16, SMALL).unwrap();
        let file = BlockFile::from_descriptor(own.as_fd(), 10, &padded).unwrap();
        bench.copy(Side::blocks(&pool, &[0, 1]), Side::blocks(&file, &[3, 1])).and(file.close(None)).unwrap();
        let mut expected = vec![0xcc; 20_000];
        expected[10 + 3 * 4160..][..4096].copy_from_slice(&pool.block(0));
        expected[10 + 4160..][..4096].copy_from_slice(&pool.block(1));
        assert!(fs::read(bench.path()).unwrap() == expected);
        assert_eq!((own.stream_position().unwrap(), rustix::fs::fcntl_getfl(&own).unwrap()), (0, before));
    }
}

#[test]
fn a_truncated_file_fails_by_position_and_its_lost_blocks_are_not_written_on() {
    let bench = Bench::new();
    let (pool, other) = (bench.pool("block layer kv token head dim", SMALL, 1), bench.pool(NHD, SMALL, 2));
    let plain = |name: &str| {
        fs::write(bench.folder.path().join(name), pool.bytes()).unwrap();
        let own = File::options().read(true).write(true).open(bench.folder.path().join(name)).unwrap();
        (BlockFile::from_descriptor(own.as_fd(), 0, pool.layout()).unwrap(), own)
    };
    let ((src, own), (dst, _)) = (plain("src"), plain("dst"));
    own.set_len(3 * 4096 - 1).unwrap();
    assert_eq!(bench.read_back(&src, &pool), [None, None, Some(Io), Some(Io)]);
    bench.copy(Side::blocks(&other, &ALL), Side::blocks(&dst, &ALL)).unwrap();
    assert_fails(bench.copy(Side::blocks(&src, &[2, 0]), Side::blocks(&dst, &[1, 0])), Io, &["block 2", "truncated"]);
    let found = fs::read(bench.folder.path().join("dst")).unwrap();
    assert!(found[..8192] == [pool.block(0), other.block(1)].concat());
}

#[test]
fn unfit_descriptors_and_requests_are_refused() {
    let bench = Bench::new();
    fs::write(bench.path(), [0; 4 * 4096]).unwrap();
    let wrap = |own: &File, offset, layout: &Layout| BlockFile::from_descriptor(own.as_fd(), offset, layout);
    let (own, dense) = (File::open(bench.path()).unwrap(), layout(SMALL));
    assert_fails(wrap(&own, 1, &dense), InvalidArgument, &["16384 bytes", "offset 1"]);
    assert_fails(wrap(&own, u64::MAX, &dense), InvalidArgument, &["offset"]);
    assert_fails(wrap(&own, 0, &Layout::parse("nhd", Dtype::BF16, SMALL).unwrap()), InvalidArgument, &["32 buffers"]);
    let appending = File::options().read(true).append(true).open(bench.path()).unwrap();
    assert_fails(wrap(&appending, 0, &dense), InvalidArgument, &["O_APPEND"]);
    assert_fails(wrap(&File::open(&bench.folder).unwrap(), 0, &dense), InvalidArgument, &["no regular file"]);

    let file = wrap(&own, 0, &dense).unwrap();
    assert_fails(bench.fill(&Side::blocks(&file, &[0]), Pattern::Sequence), InvalidArgument, &["read-only"]);
    let tagged = Side::blocks(&file, &[0]).tags(&[1]);
    assert_fails(bench.context.checksum(&tagged, Order::Unordered), InvalidArgument, &["no tags"]);
    assert_fails(file.list(0..1), Unsupported, &["plain bytes"]);
}

/// How many descriptors this process has for the file.
fn descriptors_of(bench: &Bench) -> usize {
    let links = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    links.filter(|link| *link == bench.path()).count()
}

/// Asks through a descriptor that stays open, since closing one would itself drop the lock.
fn is_locked(own: &File) -> bool {
    let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the call writes only to `lock`.
    assert_eq!(unsafe { libc::fcntl(own.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) }, 0);
    lock.l_type != libc::F_UNLCK as libc::c_short
}

#[test]
fn the_callers_record_lock_outlasts_the_cache_and_no_descriptors_pile_up() {
    let bench = Bench::new();
    fs::write(bench.path(), [0; 20_000]).unwrap();
    let Ok(own) = File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(bench.path()) else {
        return skipped("this file system has no direct I/O");
    };
    // The odd offset makes it open the file once more, without direct I/O.
    let use_once = || {
        let file = BlockFile::from_descriptor(own.as_fd(), 1, &layout(SMALL)).unwrap();
        bench.fill(&Side::blocks(&file, &ALL), Pattern::Sequence).and(file.close(None)).unwrap();
    };
    fcntl_lock(&own, FlockOperation::LockExclusive).unwrap();
    for _ in 0..20 {
        use_once();
        assert_fails(BlockFile::from_descriptor(own.as_fd(), 1 << 20, &layout(SMALL)), InvalidArgument, &["extend"]);
        assert!(is_locked(&own));
    }
    assert!(descriptors_of(&bench) <= 5, "{} are open", descriptors_of(&bench));
    fcntl_lock(&own, FlockOperation::Unlock).unwrap();
    use_once();
    assert_eq!(descriptors_of(&bench), 1);
}

/// Takes a lock on ten bytes that belongs to the open file, and so lasts until its last descriptor is closed.
fn try_lock_range(file: &File, start: i64) -> bool {
    let lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: start, l_len: 10, l_pid: 0 };
    // SAFETY: the call only reads `lock`.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) == 0 }
}

#[test]
fn a_neighbours_lock_neither_keeps_our_descriptor_open_nor_hides_the_callers_lock() {
    let bench = Bench::new();
    fs::write(bench.path(), [0; 20_000]).unwrap();
    let (own, neighbour) = (rules::raw(&bench), rules::raw(&bench));
    assert!(try_lock_range(&neighbour, 100));
    // A descriptor that stayed open would keep the caller's `flock`, after the caller had closed its own.
    drop(BlockFile::from_descriptor(own.as_fd(), 0, &layout(SMALL)).unwrap());
    assert_eq!(descriptors_of(&bench), 2);

    for start in [0, 200] {
        let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: start, l_len: 10, l_pid: 0 };
        // SAFETY: the call only reads `lock`.
        let set = |lock: &libc::flock| assert_eq!(unsafe { libc::fcntl(own.as_raw_fd(), libc::F_SETLK, lock) }, 0);
        set(&lock);
        drop(BlockFile::from_descriptor(own.as_fd(), 0, &layout(SMALL)).unwrap());
        assert!(!try_lock_range(&neighbour, start), "the lock at {start} was dropped");
        lock.l_type = libc::F_UNLCK as _;
        set(&lock);
    }
}

#[test]
fn a_descriptor_that_was_kept_for_a_lock_is_not_used_again_once_it_appends() {
    let bench = Bench::new();
    fs::write(bench.path(), [0; 20_000]).unwrap();
    let (first, second) = (rules::raw(&bench), rules::raw(&bench));
    fcntl_lock(&first, FlockOperation::LockExclusive).unwrap();
    drop(BlockFile::from_descriptor(first.as_fd(), 0, &layout(SMALL)).unwrap());
    rustix::fs::fcntl_setfl(&first, rustix::fs::OFlags::APPEND).unwrap();
    let file = BlockFile::from_descriptor(second.as_fd(), 0, &layout(SMALL)).unwrap();
    let pool = bench.pool(NHD, SMALL, 1);
    bench.copy(Side::blocks(&pool, &ALL), Side::blocks(&file, &ALL)).unwrap();
    assert_eq!(second.metadata().unwrap().len(), 20_000);
    assert_eq!(bench.read_back(&file, &pool), [None; 4]);
}
