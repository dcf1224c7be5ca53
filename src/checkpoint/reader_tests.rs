//! The reader on real files.

use std::io::Write;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, OFlags};

use super::pieces::Reads;
use super::reader::{PageCache, Reader, SLACK};
use super::residency::Residency;
use super::shard::Shard;

const BYTES: usize = 3 << 20;

struct Fixture {
    file: tempfile::NamedTempFile,
    content: Vec<u8>,
    shard: Shard,
}

impl Fixture {
    fn new() -> Self {
        let header = format!(r#"{{"t":{{"dtype":"U8","shape":[{BYTES}],"data_offsets":[0,{BYTES}]}}}}"#);
        let mut content = [&header.len().to_le_bytes(), header.as_bytes(), &vec![0; BYTES]].concat();
        fastrand::Rng::with_seed(1).fill(&mut content[8 + header.len()..]);
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&content).unwrap();
        file.as_file().sync_all().unwrap();
        let shard = Shard::open(file.path(), 0).unwrap().0;
        Self { file, content, shard }
    }

    /// Stages reads into a slot that starts `skew` bytes past a page, and checks them. Says whether they were direct.
    fn check(&self, reader: &Reader, offsets: &[u64], length: u64, skew: usize) -> bool {
        let staged_bytes = offsets.len() * length as usize;
        let mut memory = vec![0; staged_bytes + SLACK as usize + 8192];
        let aligned = memory.as_ptr().align_offset(4096) + skew;
        let slot = &mut memory[aligned..][..staged_bytes + SLACK as usize];
        let reads = Reads { shard: 0, offsets: offsets.into(), length };
        let staged = reader.stage(&self.shard, &reads, true, slot).unwrap();
        let expected = offsets.iter().flat_map(|&at| &self.content[at as usize..][..length as usize]);
        assert!(slot[staged.start..][..staged_bytes].iter().eq(expected), "{reads:?}");
        assert_eq!(staged.start % 8, 0);
        staged.direct
    }

    fn on_a_disk(&self) -> bool {
        let on_disk = rustix::fs::fstatfs(self.file.as_file()).unwrap().f_type != libc::TMPFS_MAGIC
            && self.shard.reopen(OFlags::DIRECT).is_ok();
        if !on_disk {
            println!("skipped: the temporary folder is not on a disk with direct I/O");
        }
        on_disk
    }
}

#[test]
fn direct_reads_of_any_alignment_land_end_to_end() {
    let fixture = Fixture::new();
    let (reader, on_disk) = (Reader::open(&fixture.shard, PageCache::Bypass).unwrap(), fixture.on_a_disk());
    let end = fixture.content.len() as u64;
    for length in [1, 8, 4095, 4096, 4097, 70_001] {
        for offsets in [&[4096][..], &[4104], &[4095], &[end - length], &[4095, 100_001, 1 << 20, end - length]] {
            assert!(fixture.check(&reader, offsets, length, 0) || !on_disk);
        }
    }
}

#[test]
fn a_refused_direct_read_falls_back_for_good() {
    let fixture = Fixture::new();
    let reader = Reader::open(&fixture.shard, PageCache::Bypass).unwrap();
    // No disk takes memory at an odd address.
    match fixture.check(&reader, &[5000, 90_000], 9000, 1) {
        true => println!("skipped: this file system accepts misaligned direct reads"),
        false => assert!(reader.direct_refused()),
    }
}

#[test]
fn residency_follows_the_page_cache_and_release_empties_it() {
    let fixture = Fixture::new();
    if !fixture.on_a_disk() {
        return;
    }
    let (file, range) = (fixture.file.as_file(), 1 << 20..2 << 20);
    let mapped = Residency::new(&fixture.shard, file);
    if !matches!(mapped, Residency::Mapped(_)) {
        return println!("skipped: this kernel does not report what is cached");
    }
    assert!(!mapped.is_cold(range.clone()));
    Reader::open(&fixture.shard, PageCache::Bypass).unwrap().release(0..fixture.shard.bytes);
    assert!(mapped.is_cold(range.clone()));

    let probed = Residency::probed(&fixture.shard);
    // A quick disk can finish the read that a probe starts before the probe looks again.
    assert!((0..20).any(|_| probed.is_cold(range.clone())));
    rustix::fs::fadvise(file, 0, None, Advice::Sequential).unwrap();
    file.read_exact_at(&mut vec![0; BYTES], 0).unwrap();
    assert!(!probed.is_cold(range.clone()) && !mapped.is_cold(range));
}

#[test]
fn a_file_truncated_while_open_is_an_error_on_both_paths() {
    let fixture = Fixture::new();
    let reader = Reader::open(&fixture.shard, PageCache::Bypass).unwrap();
    fixture.check(&reader, &[0], 8, 0);
    fixture.file.as_file().set_len(10_000).unwrap();
    let mut memory = vec![0; 1 << 16];
    let aligned = memory.as_ptr().align_offset(4096);
    for cold in [false, true] {
        let reads = Reads { shard: 0, offsets: vec![8192], length: 8192 };
        let refusal = reader.stage(&fixture.shard, &reads, cold, &mut memory[aligned..]).unwrap_err();
        assert!(refusal.message().contains("truncated from"), "{refusal}");
    }
    assert!(reader.check_unchanged(&fixture.shard).is_err());
}
