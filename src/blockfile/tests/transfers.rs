//! Whole transfers over a disk that stalls or refuses.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use super::*;
use crate::blockfile::BlockFile;
use crate::io::simulated::Call;
use crate::{Cache, CacheCopy, Context, Counter, ErrorKind, Order, Pattern, Side, Transfer};

fn fill(context: &Context, file: &Cache) {
    let filling = context.fill(&Side::blocks(file, &[0, 1]), Pattern::Random(1), Order::Unordered, &Default::default());
    filling.unwrap().wait(None).unwrap();
}

/// A file with a pattern in both its blocks, and memory to read them into.
fn filled(context: &Context) -> (Arc<SimulatedDisk>, BlockFile, Cache) {
    let disk = format_disk(small(2));
    let file = BlockFile::of_volume("simulated".into(), mount(&disk, 1).unwrap()).unwrap();
    fill(context, &file);
    let memory = Cache::allocate(context, file.layout(), Tier::System, &Default::default()).unwrap();
    (disk, file, memory)
}

fn load(context: &Context, file: &Cache, memory: &Cache) -> Transfer {
    let copy = CacheCopy::new(Side::blocks(file, &[0, 1]), Side::blocks(memory, &[0, 1]));
    context.submit(&[copy], Order::Unordered, &Default::default()).unwrap()
}

fn assert_loaded(context: &Context, transfer: Transfer, memory: &Cache) {
    transfer.wait(None).unwrap();
    context.verify(&Side::blocks(memory, &[0, 1]), Pattern::Random(1), Order::Unordered).unwrap();
}

#[test]
fn deadlines_hold_and_other_files_go_on_while_a_disk_stalls() {
    let context = Context::new(None, &Default::default()).unwrap();
    let ((disk, file, memory), (_, other, other_memory)) = (filled(&context), filled(&context));
    let (release, stall) = mpsc::channel::<()>();
    disk.inject(move |_| {
        _ = stall.recv();
        Ok(usize::MAX)
    });
    let (transfer, soon) = (load(&context, &file, &memory), Some(Duration::from_millis(10)));
    for result in [transfer.wait(soon), context.drain(soon), file.close(soon)] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Timeout);
    }
    assert_loaded(&context, load(&context, &other, &other_memory), &other_memory);
    drop(release);
    assert_loaded(&context, transfer, &memory);
    file.close(None).unwrap();
}

/// `EFAULT` is what a disk makes of pinned memory that its DMA cannot reach.
#[test]
fn direct_io_refused_at_the_first_read_or_write_falls_back_and_is_counted() {
    for (errno, writes) in
        [libc::EINVAL, libc::EOPNOTSUPP, libc::EFAULT].into_iter().flat_map(|e| [(e, false), (e, true)])
    {
        let context = Context::new(None, &Default::default()).unwrap();
        let ((disk, file, memory), mut direct) = (filled(&context), true);
        disk.inject(move |call| {
            direct &= call != Call::LeaveDirect;
            match call {
                Call::Read { length: 4096.., .. } | Call::Write { length: 4096.., .. } if direct => {
                    Err(io::Error::from_raw_os_error(errno))
                }
                _ => Ok(usize::MAX),
            }
        });
        if writes {
            fill(&context, &file);
        }
        assert_loaded(&context, load(&context, &file, &memory), &memory);
        let counters =
            [Counter::BufferedIoFallbacks, Counter::BufferedIoBytes].map(|counter| context.counter(counter, None));
        let pieces = 1 + u64::from(writes);
        assert_eq!(counters, [pieces, pieces * 2 * 8 * 4096], "errno {errno}");
    }
}
