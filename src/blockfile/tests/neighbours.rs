//! What one use of a file does to another: a writer to a reader, a discard to a read, and payloads to the table.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::*;
use crate::ErrorKind;
use crate::blockfile::{BlockFile, BlockState};
use crate::io::channel::Device;

/// A disk that calls `after` with the offset of each read or write, and the bytes of a read.
struct Watched<F> {
    disk: Arc<SimulatedDisk>,
    after: F,
}

impl<F: Fn(u64, Option<&mut [u8]>) + Send + Sync> Device for Watched<F> {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        self.disk.read(bytes, offset).inspect(|_| (self.after)(offset, Some(bytes)))
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        self.disk.write(bytes, offset).inspect(|_| (self.after)(offset, None))
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.sync()
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }
}

fn watched(
    disk: &Arc<SimulatedDisk>,
    caching: Caching,
    after: impl Fn(u64, Option<&mut [u8]>) + Send + Sync + 'static,
) -> Arc<Channel> {
    Arc::new(Channel::new(Arc::new(Watched { disk: disk.clone(), after }), caching))
}

#[test]
fn a_read_that_a_writer_overtakes_is_a_miss() {
    // Under another tag, under none, and against the promise of a tag: all of the block, or one part.
    for (rewrite, is_whole) in [(Some(2), true), (None, true), (Some(1), true), (Some(1), false)] {
        let disk = format_disk(small(1));
        let (writer, mut reader) = (mount(&disk, 1).unwrap(), mount(&disk, 1).unwrap());
        write(&writer, &whole(&writer, 0, Some(1)), 1).unwrap();
        let access = if is_whole { whole(&writer, 0, rewrite) } else { part(0, 1, 1, rewrite) };
        let overtaken = AtomicBool::new(false);
        reader.devices.payload = watched(&disk, Caching::Direct, move |_, _| {
            if !overtaken.swap(true, Relaxed) {
                write(&writer, &access, 2).unwrap();
            }
        });
        let error = read(&reader, &whole(&reader, 0, None)).err().unwrap();
        assert!(error.is_miss() && error.message().contains("written again"), "{error}");
    }
}

#[test]
fn a_kill_loses_no_block_that_is_being_saved_again_and_mixes_none() {
    for content in [1, 2] {
        for fatal_call in 0..30 {
            let disk = format_disk(small(1));
            let volume = mount(&disk, 1).unwrap();
            let block = whole(&volume, 0, Some(7));
            write(&volume, &block, 1).unwrap();
            let mut calls = 0..;
            disk.inject(
                move |_| if calls.next() < Some(fatal_call) { Ok(usize::MAX) } else { Err(io::Error::other("")) },
            );
            _ = write(&volume, &block, content);
            disk.state().fault = None;
            match read(&volume, &block) {
                Ok(found) => assert!(found.is(1) || found.is(content), "call {fatal_call}"),
                Err(error) => assert!(content == 2 && error.is_miss(), "call {fatal_call}: {error}"),
            }
        }
    }
}

#[test]
fn a_record_that_is_read_half_written_is_no_damage() {
    let disk = format_disk(small(1));
    let mut volume = mount(&disk, 1).unwrap();
    write(&volume, &whole(&volume, 0, None), 1).unwrap();
    let reads = AtomicU64::new(0);
    volume.devices.table = watched(&disk, Caching::Buffered, move |_, bytes| {
        if reads.fetch_add(1, Relaxed).is_multiple_of(2) {
            bytes.unwrap()[..8].fill(0xff);
        }
    });
    assert!(read(&volume, &whole(&volume, 0, None)).unwrap().is(1));
    assert_eq!(volume.list(0..1).unwrap(), [BlockState::Complete(None)]);
    disk.state().cached[PAGE as usize + 20] ^= 1;
    assert_eq!(read(&volume, &whole(&volume, 0, None)).err().unwrap().kind(), ErrorKind::Corrupt);
}

#[test]
fn a_read_does_not_wait_for_the_end_of_a_long_discard() {
    const BLOCKS: u64 = 8000;
    let disk = format_disk(Dimensions { block: [1; 4], chunk: [1; 4], ..small(BLOCKS) });
    let mut volume = mount(&disk, 1).unwrap();
    write(&volume, &whole(&volume, 0, None), 1).unwrap();
    let (discarded, was_read) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
    let (count, hurry) = (discarded.clone(), was_read.clone());
    volume.devices.table = watched(&disk, Caching::Buffered, move |_, bytes_read| {
        if bytes_read.is_none() && !hurry.load(Relaxed) {
            count.fetch_add(1, Relaxed);
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    let file = BlockFile::of_volume("simulated".into(), volume).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| file.discard(&Vec::from_iter(1..BLOCKS as i64)).unwrap());
        while discarded.load(Relaxed) == 0 {
            std::thread::yield_now();
        }
        let found = file.store.with_volume(|volume| read(volume, &whole(volume, 0, None)));
        was_read.store(true, Relaxed);
        assert!(found.unwrap().is(1));
    });
    assert!(discarded.load(Relaxed) < BLOCKS - 1, "the read came after the whole discard");
}

#[test]
fn no_direct_write_touches_a_page_that_holds_records() {
    for page_bytes in [16 << 10, 64 << 10] {
        let disk = format_disk(small(4));
        let mut volume = mount(&disk, 1).unwrap();
        let lowest = Arc::new(AtomicU64::new(u64::MAX));
        let seen = lowest.clone();
        volume.devices.page_bytes = page_bytes;
        volume.devices.payload = watched(&disk, Caching::Direct, move |offset, bytes_read| {
            if bytes_read.is_none() {
                seen.fetch_min(offset, Relaxed);
            }
        });
        (0..4).for_each(|block| write(&volume, &whole(&volume, block, None), block).unwrap());
        assert_eq!(lowest.load(Relaxed), page_bytes);
        assert!((0..4).all(|block| read(&volume, &whole(&volume, block, None)).unwrap().is(block)));
    }
}
