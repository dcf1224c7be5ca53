//! How a cache miss is logged and counted.

use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use kvferry::{ContextOptions, Counter, LogLevel};

use super::*;

#[test]
fn a_miss_is_counted_and_only_a_fault_beside_it_is_logged() {
    let (lines, mut options) = (Arc::new(Mutex::new(Vec::new())), ContextOptions::default());
    let log = lines.clone();
    options.logger = Some(Arc::new(move |level, line| log.lock().unwrap().push((level, line.to_owned()))));
    let (writer, reader) = (Bench::new(), Bench::on(Context::new(None, &options).unwrap()));
    let (pool, file) = writer.filled((0, 0));
    let errors = || lines.lock().unwrap().iter().filter(|line| line.0 == LogLevel::Error).cloned().collect::<Vec<_>>();
    let counted = || {
        [Counter::Misses, Counter::ArrivedBytes, Counter::Bytes, Counter::Failures]
            .map(|counter| reader.context.counter(counter, None))
    };
    assert_eq!(reader.read_back(&file, &pool), [None; 4]);
    assert_eq!(counted(), [0, 4 * 4096, 4 * 4096, 0]);

    file.discard(&[1]).unwrap();
    assert_eq!(reader.read_back(&file, &pool), [None, Some(ErrorKind::NotFound), None, None]);
    assert_eq!((counted(), errors()), ([1, 7 * 4096, 4 * 4096, 1], vec![]));

    // One token of block 0, four that are missing, four of block 2, and two of block 3.
    let cut = |cache| Side::blocks(cache, &ALL).tokens(3..14);
    reader.copy(cut(&file), cut(&pool)).unwrap_err();
    assert_eq!(counted(), [2, 7 * 4096 + 7 * 1024, 4 * 4096, 2]);

    rules::raw(&writer).write_all_at(b"damage", rules::payload(3)).unwrap();
    reader.read_back(&file, &pool);
    assert!(matches!(&errors()[..], [(_, line)] if line.contains("block 3: it is damaged")), "{:?}", errors());
    assert_eq!(counted()[0], 3);
}

#[test]
fn every_kind_of_read_counts_its_misses_and_what_arrived() {
    let (writer, other) = (Bench::new(), Bench::new());
    let ((pool, file), spare) = (writer.filled((0, 0)), other.create(SMALL, (0, 0)));
    writer.copy(Side::blocks(&pool, &[0]), Side::blocks(&file, &[0]).tags(&[10])).unwrap();
    file.discard(&[1]).unwrap();
    let counted = |read: &dyn Fn(&Bench) -> Result<()>| {
        let reader = Bench::new();
        assert_fails(read(&reader), ErrorKind::NotFound, &[]);
        [Counter::Misses, Counter::ArrivedBytes].map(|counter| reader.context.counter(counter, None))
    };
    let all = || Side::blocks(&file, &ALL);
    let tagged = || Side::blocks(&file, &[0, 0, 2]).tags(&[10, 11, 12]);
    assert_eq!(counted(&|reader| reader.copy(tagged(), Side::blocks(&pool, &[0, 1, 2]))), [2, 4096]);
    assert_eq!(
        counted(&|reader| reader.copy(Side::slots(&file, &[0, 4, 5]), Side::slots(&pool, &[0, 1, 2]))),
        [2, 1024]
    );
    assert_eq!(counted(&|reader| reader.copy(all(), Side::blocks(&spare, &ALL))), [1, 3 * 4096]);
    assert_eq!(counted(&|reader| reader.context.checksum(&all(), Order::Unordered).map(drop)), [1, 3 * 4096]);
}
