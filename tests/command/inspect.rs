//! `kvferry inspect`. Offsets and hashes here come from `docs/file-format.md`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvferry::blockfile::{BlockFile, CreateOptions};
use kvferry::{Context, Dtype, Geometry, Layout, Order, Pattern, Side};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Output, assert_fails_calmly_into_a_closed_pipe, kvferry};

/// 8 blocks of 32 KiB, each in two parts of one chunk.
fn create(path: &Path, identity: &str) -> BlockFile {
    let geometry = Geometry { blocks: 8, layers: 2, kv: 2, tokens: 16, heads: 4, dim: 64 };
    let mut options = CreateOptions::default();
    (options.identity, options.part_layers) = (identity, 1);
    BlockFile::create(path, &Layout::parse("universal", Dtype::BF16, geometry).unwrap(), &options).unwrap()
}

fn fill(blocks: &Side) {
    let context = Context::new(None, &Default::default()).unwrap();
    context.fill(blocks, Pattern::Random(7), Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
}

fn inspect(path: &Path, flags: &str) -> Output {
    let output = Output::of(kvferry(&format!("inspect {flags}")).arg(path));
    assert_eq!((output.status, output.stderr.as_str()), (Some(0), ""), "{output:?}");
    output
}

fn counts(summary: &Value) -> [u64; 4] {
    ["complete", "incomplete", "damaged", "empty"].map(|state| summary[state].as_u64().unwrap())
}

#[test]
fn it_shows_the_header_and_a_block_in_each_state() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache.kvf");
    let file = create(&path, "model@1");
    fill(&Side::blocks(&file, &[0, 1, 2]).tags(&[u64::MAX, 0, u64::MAX]));
    fill(&Side::blocks(&file, &[3]));
    fill(&Side::blocks(&file, &[5]).tags(&[9]).layers(0..1));
    file.close(None).unwrap();
    File::options().write(true).open(&path).unwrap().write_all_at(b"junk", 4096 + 6 * 3 * 32).unwrap();
    let before = fs::read(&path).unwrap();
    let file_id = u64::from_le_bytes(before[16..24].try_into().unwrap());

    let most = "18446744073709551615";
    let summary = json!({
        "file": path, "version": 1, "file_id": format!("{file_id:016x}"), "identity": "model@1", "dtype": "BF16",
        "layout": "block:8 layer:2 kv:2 token:16 head:4 dim:64", "blocks": 8, "layers": 2, "kv": 2, "tokens": 16,
        "heads": 4, "dim": 64, "part_layers": 1, "part_heads": 4, "block_bytes": 32768, "table_bytes": 4096,
        "file_bytes": before.len(), "used_bytes": 4 * 32768, "complete": 4, "incomplete": 1, "damaged": 1, "empty": 2,
        "checksum": {
            "algorithm": "XXH3-64", "chunks_per_block": 2, "chunk_bytes": 16384,
            "chunk": { "layers": 1, "kv": 2, "tokens": 16, "heads": 4 },
        },
        "tags": { "tagged": 3, "distinct": 2, "first": [most, "0", most] },
    });
    assert_eq!(inspect(&path, "--json").objects(), std::slice::from_ref(&summary));
    assert_eq!(
        inspect(&path, "--json --list").objects(),
        [
            json!({ "block": 0, "state": "complete", "tag": most }),
            json!({ "block": 1, "state": "complete", "tag": "0" }),
            json!({ "block": 2, "state": "complete", "tag": most }),
            json!({ "block": 3, "state": "complete", "tag": null }),
            json!({ "block": 5, "state": "incomplete", "tag": "9" }),
            json!({ "block": 6, "state": "damaged", "tag": null }),
            summary,
        ]
    );
    let (text, listed) = (inspect(&path, "").stdout, inspect(&path, "--list").stdout);
    assert!(text.contains("4 complete (50.0%, 128.00 KiB), 1 incomplete, 1 damaged, 2 empty"), "{text}");
    assert!(listed.ends_with(&text) && listed.contains("5: incomplete, tag 9\n"), "{listed}");
    assert!(fs::read(&path).unwrap() == before);
}

#[test]
fn it_runs_beside_a_writer() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache.kvf");
    let (file, done) = (create(&path, ""), AtomicBool::new(false));
    let outputs: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            for tag in (0..).take_while(|_| !done.load(Relaxed)) {
                fill(&Side::blocks(&file, &[1, 2]).tags(&[tag, tag]));
                file.discard(&[2]).unwrap();
            }
        });
        let outputs = (0..20).map(|_| Output::of(kvferry("inspect --json").arg(&path))).collect();
        done.store(true, Relaxed);
        outputs
    });
    for output in outputs {
        assert_eq!(output.status, Some(0), "{output:?}");
        let [complete, incomplete, damaged, empty] = counts(&output.objects()[0]);
        assert!(complete + incomplete + empty == 8 && damaged == 0 && empty >= 6, "{output:?}");
    }
}

/// A sparse file of blocks of one byte. Those in `written` are complete, and have their own id as their tag.
fn write_sparse_file(path: &Path, blocks: u64, written: &[u64]) {
    const FILE_ID: u64 = 77;
    let bytes_of = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let mut header = b"\x89KVFERRY\x01\0\0\0\x01\0\0\0".to_vec();
    header.extend(bytes_of(&[FILE_ID, 0]));
    header.extend(b"F8_E4M3\0\0\0\0\0\0\0\0\0");
    header.extend(bytes_of(&[blocks, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]));
    header.resize(4088, 0);
    header.extend(xxh3_64(&header).to_le_bytes());
    let file = File::create(path).unwrap();
    file.set_len(4096 + (blocks * 64).next_multiple_of(4096) + blocks * 4096).unwrap();
    file.write_all_at(&header, 0).unwrap();
    for &block in written {
        for record in 0..2 {
            let seal = xxh3_64(&bytes_of(&[FILE_ID, block, record, 1 << 63, block, 0]));
            file.write_all_at(&bytes_of(&[1 << 63, block, 0, seal]), 4096 + block * 64 + record * 32).unwrap();
        }
    }
}

#[test]
fn a_file_of_millions_of_blocks_has_a_short_summary() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache.kvf");
    let written = [0, 65_535, 65_536, 1_000_000, 2_000_002];
    write_sparse_file(&path, 2_000_003, &written);
    let mut objects = inspect(&path, "--json --list").objects();
    assert_eq!(counts(&objects.pop().unwrap()), [5, 0, 0, 1_999_998]);
    assert_eq!(objects, written.map(|block| json!({ "block": block, "state": "complete", "tag": block.to_string() })));
    let text = inspect(&path, "").stdout;
    assert!(text.ends_with("5 distinct: 0, 65535, 65536, 1000000, and more that --list shows\n"), "{text}");
}

#[test]
fn bad_input_is_an_error_that_names_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    create(&at("good"), "").close(None).unwrap();
    let good = fs::read(at("good")).unwrap();
    let with_byte = |offset: usize, byte: u8| [&good[..offset], &[byte], &good[offset + 1..]].concat();
    fs::write(at("empty"), "").unwrap();
    fs::write(at("text"), "hello, world").unwrap();
    fs::write(at("short header"), &good[..100]).unwrap();
    fs::write(at("short payload"), &good[..good.len() - 1]).unwrap();
    fs::write(at("newer"), with_byte(8, 2)).unwrap();
    fs::write(at("flipped"), with_byte(48, 9)).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, at("pipe"), rustix::fs::Mode::RWXU).unwrap();
    for (name, cause) in [
        ("missing", "No such file"),
        (".", "not a regular file"),
        ("pipe", "not a regular file"),
        ("empty", "not a kvferry block file"),
        ("text", "not a kvferry block file"),
        ("short header", "truncated"),
        ("short payload", "truncated"),
        ("newer", "version 2"),
        ("flipped", "header is damaged"),
    ] {
        let output = Output::of(kvferry("inspect --json").arg(at(name)));
        let objects = output.objects();
        let message = objects[0]["error"].as_str().unwrap();
        assert!(output.status == Some(1) && message.contains(cause) && message.contains(name), "{output:?}");
    }
}

#[test]
fn a_path_and_an_identity_stay_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(OsStr::from_bytes(b"a\x1b[2J\n\xff.kvf"));
    let identity = "b\x1b]0;\u{9b}\x07\r\n\"";
    create(&path, identity).close(None).unwrap();
    let text = inspect(&path, "").stdout;
    assert!(text.lines().count() == 9 && !text.replace('\n', "").contains(char::is_control), "{text:?}");
    let objects = inspect(&path, "--json").objects();
    assert_eq!([&objects[0]["file"], &objects[0]["identity"]], [&*path.to_string_lossy(), identity]);
}

#[test]
fn a_closed_pipe_is_no_panic() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache.kvf");
    write_sparse_file(&path, 4, &[1]);
    for arguments in ["inspect", "inspect --list", "inspect --list --json"] {
        assert_fails_calmly_into_a_closed_pipe(kvferry(arguments).arg(&path));
    }
}
