//! The format as `docs/file-format.md` gives it, and a file of version 1 that every release must open.

use kvferry::blockfile::BlockState::{Complete, Empty, Incomplete};
use xxhash_rust::xxh3::xxh3_64;

use super::*;

/// Written by kvferry 0.1.0. Never make it again.
const VERSION_1: &[u8] = include_bytes!("version-1.kvf");
const GEOMETRY: Geometry = Geometry { blocks: 4, layers: 3, kv: 2, tokens: 2, heads: 1, dim: 8 };

/// In `VERSION_1`, byte `n` of block `b`, in logical order, is `(n + 7b) % 251`.
fn version_1_contents(bench: &Bench) -> Pool {
    let mut pool = bench.pool(NHD, GEOMETRY, 0);
    for block in 0..4 {
        for (index, row) in (0..).zip(pool.rows(block)) {
            pool.set_row(
                row,
                &Vec::from_iter((16 * index..16 * index + 16).map(|n: u64| ((n + 7 * block) % 251) as u8)),
            );
        }
    }
    pool
}

#[test]
fn a_file_of_version_1_opens_and_takes_further_writes() {
    let bench = Bench::new();
    std::fs::write(bench.path(), VERSION_1).unwrap();
    let (file, pool) = (bench.open().unwrap(), version_1_contents(&bench));
    assert_eq!((file.identity(), file.part(), file.layout()), ("example/model@1", (2, 1), &layout(GEOMETRY)));
    let states = [Complete(None), Complete(Some(0xfeed_face_cafe_beef)), Incomplete(Some(0)), Empty];
    assert_eq!(file.list(0..4).unwrap(), states);
    bench.copy(Side::blocks(&pool, &[2]).layers(2..3), Side::blocks(&file, &[2]).layers(2..3).tags(&[0])).unwrap();
    assert_eq!(bench.read_back(&file, &pool), [None, None, None, Some(ErrorKind::NotFound)]);
}

/// Cuts a box into boxes of `size`, with the first axis outermost.
fn cut(whole: [(u64, u64); 4], size: [u64; 4]) -> Vec<[(u64, u64); 4]> {
    (0..4).fold(vec![whole], |boxes, axis| {
        let slices = |mut each: [(u64, u64); 4]| {
            let (start, end) = each[axis];
            (start..end).step_by(size[axis] as usize).map(move |at| {
                each[axis] = (at, end.min(at + size[axis]));
                each
            })
        };
        boxes.into_iter().flat_map(slices).collect()
    })
}

#[test]
fn a_reader_written_from_the_manual_finds_every_row() {
    let bench = Bench::new();
    let geometry = Geometry { blocks: 4, layers: 3, kv: 2, tokens: 5, heads: 3, dim: 15_001 };
    let (pool, file) = (bench.pool(HND, geometry, 1), bench.create(geometry, (2, 2)));
    bench.copy(Side::blocks(&pool, &ALL), Side::blocks(&file, &ALL).tags(&[20, 21, 22, 23])).unwrap();
    let bytes = std::fs::read(bench.path()).unwrap();
    let number = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
    assert_eq!(&bytes[..16], b"\x89KVFERRY\x01\0\0\0\x01\0\0\0");
    assert_eq!((&bytes[32..37], number(4088)), (&b"BF16\0"[..], xxh3_64(&bytes[..4088])));
    assert_eq!([48, 56, 64, 72, 80, 88, 96, 104].map(number), [4, 3, 2, 5, 3, 15_001, 2, 2]);

    let parts = cut([(0, 3), (0, 2), (0, 5), (0, 3)], [2, 2, 5, 2]);
    let chunks = Vec::from_iter(parts.into_iter().flat_map(|part| cut(part, [112, 120, 128, 136].map(number))));
    let record = |block: u64, index: usize| {
        let at = 4096 + 32 * (block as usize * (chunks.len() + 1) + index);
        let sealed =
            [&bytes[16..24], &block.to_le_bytes(), &(index as u64).to_le_bytes(), &bytes[at..at + 24]].concat();
        assert_eq!(number(at + 24), xxh3_64(&sealed));
        [at, at + 8, at + 16].map(number)
    };
    let mut at = (4096 + 4 * 32 * (chunks.len() + 1)).next_multiple_of(4096);
    for block in 0..4 {
        let [generation, tag, _] = record(block, 0);
        assert_eq!((generation >> 63, tag), (1, 20 + block));
        for (index, chunk) in chunks.iter().enumerate() {
            let rows = cut(*chunk, [1; 4]).into_iter().map(|[l, k, t, h]| pool.row([block, l.0, k.0, t.0, h.0]));
            let mut stored = rows.collect::<Vec<_>>().concat();
            stored.resize(stored.len().next_multiple_of(4096), 0);
            assert!(bytes[at..].starts_with(&stored), "block {block}, chunk {index}");
            assert_eq!(record(block, index + 1), [generation, tag, xxh3_64(&stored)]);
            at += stored.len();
        }
    }
    assert_eq!(at, bytes.len());
}
