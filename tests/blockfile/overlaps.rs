//! Writes, reads and discards of one block at the same time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvferry::blockfile::BlockState::{Complete, Empty};

use super::*;

/// One block of 1 MiB, which takes long enough to write for two writers to meet.
const LARGE: Geometry = Geometry { blocks: 1, dim: 4096, ..SMALL };
const ROUNDS: u64 = 60;

fn tagged<'a>(side: Side<'a>, tag: &'a Option<u64>) -> Side<'a> {
    if tag.is_some() { side.tags(tag.as_slice()) } else { side }
}

#[test]
fn after_two_saves_of_one_tag_the_block_is_there() {
    let bench = Bench::new();
    let (pool, file) = (bench.pool(NHD, LARGE, 1), bench.create(LARGE, (1, 0)));
    for round in 0..ROUNDS {
        // The second is of the whole block, or of half of it.
        let saves = [0..4, 0..4 - round % 2 * 2].map(|layers| {
            let block = |cache| Side::blocks(cache, &[0]).layers(layers.clone());
            bench.submit(block(&pool), block(&file).tags(&[round / 4])).unwrap()
        });
        saves.iter().for_each(|save| save.wait(None).unwrap());
        assert_eq!(bench.read_back(&file, &pool), [None], "round {round}");
    }
}

#[test]
fn after_two_saves_of_different_blocks_one_of_them_is_there() {
    let bench = Bench::new();
    let (pools, file) = ([1, 2].map(|seed| bench.pool(NHD, LARGE, seed)), bench.create(LARGE, (0, 0)));
    for round in 0..ROUNDS {
        let tags = if round % 2 == 0 { [Some(0), Some(1)] } else { [None, None] };
        let saves = [0, 1].map(|which| {
            bench.submit(Side::blocks(&pools[which], &[0]), tagged(Side::blocks(&file, &[0]), &tags[which])).unwrap()
        });
        saves.iter().for_each(|save| save.wait(None).unwrap());
        let found = bench.pool(NHD, LARGE, 3);
        bench.copy(Side::blocks(&file, &[0]), Side::blocks(&found, &[0])).unwrap();
        let winner = pools.iter().position(|pool| pool.bytes() == found.bytes()).unwrap();
        assert_eq!(file.list(0..1).unwrap(), [Complete(tags[winner])]);
    }
}

#[test]
fn a_discard_beside_a_save_leaves_the_block_whole_or_empty() {
    let bench = Bench::new();
    let (pool, file) = (bench.pool(NHD, LARGE, 1), bench.create(LARGE, (0, 0)));
    for round in 0..ROUNDS {
        let save = bench.submit(Side::blocks(&pool, &[0]), Side::blocks(&file, &[0])).unwrap();
        while file.list(0..1).unwrap() == [Empty] && !save.poll().unwrap() {
            std::thread::yield_now();
        }
        file.discard(&[0]).and(save.wait(None)).unwrap();
        assert_eq!(file.list(0..1).unwrap(), [Empty], "round {round}");
    }
}

/// Runs `reads` while another thread saves block 0 again and again, as `(pool, tag)` says for each round.
fn beside_a_writer(bench: &Bench, pools: &[Pool], choice: fn(u64) -> (usize, u64), reads: impl FnOnce(&BlockFile)) {
    let (file, done) = (bench.create(LARGE, (0, 0)), AtomicBool::new(false));
    let save = |round| {
        let (pool, tag) = choice(round);
        bench.copy(Side::blocks(&pools[pool], &[0]), Side::blocks(&file, &[0]).tags(&[tag])).unwrap();
    };
    save(0);
    let reader = BlockFile::open(bench.path(), &read_only()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (1..).take_while(|_| !done.load(Relaxed)).for_each(save));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| reads(&reader)));
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_block_that_is_saved_again_under_its_tag_never_misses() {
    let bench = Bench::new();
    let pools = [bench.pool(NHD, LARGE, 1)];
    beside_a_writer(
        &bench,
        &pools,
        |_| (0, 9),
        |reader| {
            (0..ROUNDS).for_each(|_| assert_eq!(bench.read_back(reader, &pools[0]), [None]));
        },
    );
}

#[test]
fn a_block_that_is_replaced_during_a_read_is_a_miss() {
    // The second writer breaks the promise that equal tags mean equal bytes.
    for choice in [|round| (round as usize % 2, round), |round| (round as usize % 2, 9)] {
        let bench = Bench::new();
        let (pools, found) = ([1, 2].map(|seed| bench.pool(NHD, LARGE, seed)), bench.pool(NHD, LARGE, 3));
        beside_a_writer(&bench, &pools, choice, |reader| {
            for _ in 0..2000 {
                match bench.copy(Side::blocks(reader, &[0]), Side::blocks(&found, &[0])) {
                    Ok(()) => assert!(pools.iter().any(|pool| pool.bytes() == found.bytes())),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::NotFound, "{error}"),
                }
            }
        });
    }
}

#[test]
fn verify_finds_no_fault_in_a_block_that_is_being_written() {
    let bench = Bench::new();
    let pools = [1, 2].map(|seed| bench.pool(NHD, LARGE, seed));
    beside_a_writer(
        &bench,
        &pools,
        |round| (round as usize % 2, round),
        |_| {
            let saw_a_change = (0..50).any(|_| {
                let (passed, report, _) = command::verify(&bench, &["--json"]);
                assert!(passed, "{report}");
                report.contains(r#""changed":1"#)
            });
            assert!(saw_a_change, "no run met the writer");
        },
    );
}

/// On a file system with blocks larger than 4 KiB, these blocks share a page with the table.
#[test]
fn blocks_written_side_by_side_are_flushed() {
    let (bench, geometry) = (Bench::new(), Geometry { blocks: 4, dim: 1024, ..SMALL });
    let (pool, file) = (bench.pool(NHD, geometry, 1), bench.create(geometry, (0, 0)));
    for _ in 0..ROUNDS {
        let saves =
            ALL.map(|block| bench.submit(Side::blocks(&pool, &[block]), Side::blocks(&file, &[block])).unwrap());
        saves.iter().try_for_each(|save| save.wait(None)).and(file.flush()).unwrap();
    }
    assert_eq!(bench.read_back(&file, &pool), [None; 4]);
}
