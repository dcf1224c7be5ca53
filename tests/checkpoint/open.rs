//! What opens, and what is refused by cause.

use kvferry::ErrorKind;
use kvferry::checkpoint::{Checkpoint, MAX_HEADER_BYTES, MAX_NESTING, MAX_RANK, MAX_SHARDS, TensorDtype};

use crate::files::{Folder, INDEX, encode, framed, index, random, refused};

const A: &str = "model-00001-of-00002.safetensors";
const B: &str = "model-00002-of-00002.safetensors";

fn holding(names: &[&str]) -> Vec<u8> {
    encode(&Vec::from_iter(names.iter().map(|name| random(name, "F32", 32, &[2]))))
}

fn open_file(content: &[u8]) -> kvferry::Result<Checkpoint> {
    Checkpoint::open(Folder::new(&[("w.safetensors", content)]).path("w.safetensors"))
}

fn open_folder(files: &[(&str, &[u8])]) -> kvferry::Result<Checkpoint> {
    Checkpoint::open(Folder::new(files).path(""))
}

fn names(checkpoint: kvferry::Result<Checkpoint>) -> Vec<String> {
    checkpoint.unwrap().tensors().iter().map(|tensor| tensor.name().into()).collect()
}

#[test]
fn lists_tensors_in_storage_order_with_metadata() {
    let header = r#" {"b\né\u0000":{"dtype":"F4","shape":[2,3],"data_offsets":[8,11],"later":[{}]},
        "__metadata__":{"z":"1","format":"p\"t"},"none":{"dtype":"F16","shape":[0,4],"data_offsets":[8,8]},
        "scalar":{"dtype":"C64","shape":[],"data_offsets":[0,8]}}   "#;
    let checkpoint = open_file(&framed(header, &[0; 11])).unwrap();
    let listed = checkpoint.tensors().iter().map(|t| (t.name(), t.dtype(), t.shape(), t.bytes()));
    assert_eq!(
        Vec::from_iter(listed),
        [
            ("scalar", TensorDtype::C64, &[][..], 8),
            ("none", TensorDtype::F16, &[0, 4], 0),
            ("b\né\0", TensorDtype::F4, &[2, 3], 3)
        ]
    );
    assert_eq!(Vec::from_iter(checkpoint.metadata()), [("format", "p\"t"), ("z", "1")]);
    assert!(names(open_file(&framed(r#"{"__metadata__":null}"#, &[]))).is_empty());
}

#[test]
fn an_absent_tensor_is_named_with_the_likely_reason() {
    let checkpoint = open_file(&holding(&["model.embed.weight"])).unwrap();
    assert_eq!(refused(checkpoint.tensor("lm_head.weight"), &["lm_head.weight", "tied"]).kind(), ErrorKind::NotFound);
    refused(checkpoint.tensor("embed.weight"), &["did you mean \"model.embed.weight\""]);
    refused(checkpoint.tensor("base_model.model.model.embed.weight"), &["did you mean \"model.embed.weight\""]);
    assert!(!refused(checkpoint.tensor("bed.weight"), &[]).message().contains("did you mean"));
}

#[test]
fn other_formats_are_named() {
    let cases: [(&[u8], &str); 7] = [
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 9\r\n", "LFS"),
        (b"GGUF\x03\0\0\0\0\0\0\0", "GGUF"),
        (b"PK\x03\x04\0\0\x08\x08\0\0", "PyTorch"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF", "pickle"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"", "empty"),
        (&[0; 100], "unfinished"),
    ];
    for (content, word) in cases {
        assert_eq!(refused(open_file(content), &[word, "w.safetensors"]).kind(), ErrorKind::Corrupt);
    }
    refused(open_folder(&[(INDEX, cases[0].0)]), &["LFS", INDEX]);
}

#[test]
fn every_truncation_and_any_trailing_byte_is_refused() {
    let content = holding(&["x", "y"]);
    for length in 1..content.len() {
        refused(open_file(&content[..length]), &["truncated"]);
    }
    refused(open_file(&content[..content.len() - 1]), &["\"y\""]);
    refused(open_file(&[&content[..], &[0]].concat()), &["1 trailing"]);
}

#[test]
fn a_bad_record_is_refused_by_name() {
    let record = |name: &str, dtype: &str, shape: &str, offsets: &str| {
        format!(r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]}}"#)
    };
    let after_good = |bad: String| format!("{},{bad}", record("good", "U8", "4", "0,4"));
    let cases = [
        (record("t", "F32", "3", "0,8"), "is 12 bytes"),
        (record("t", "F32", "2", "8,0"), "[8, 0]"),
        (record("t", "F32", "4294967296,4294967296", "0,0"), "overflows"),
        (record("t", "U8", "4294967296,4294967296,0", "0,0"), "overflows"),
        (record("t", "U8", "1", "18446744073709551614,18446744073709551615"), "overflows"),
        (record("t", "F4", "3", "0,2"), "whole number"),
        (record("t", "F3\\u001b", "2", "0,8"), "unknown"),
        (record("t", "F32", "-2", "0,8"), "-2"),
        (record("t", "F32", "2.5", "0,8"), "2.5"),
        (record("t", "F32", "2", "0"), "length 1"),
        (record("t", "U8", &["1"; MAX_RANK + 1].join(","), "0,1"), "limit of 64 dimensions"),
        (r#""t":{"dtype":"U8","shape":[8]}"#.into(), "data_offsets"),
        (r#""t":7"#.into(), "an object with dtype"),
        (r#""__metadata__":{"t":7}"#.into(), "metadata"),
        (after_good(record("t", "U8", "6", "2,8")), "overlaps"),
        (after_good(record("t", "U8", "2", "6,8")), "gap of 2"),
        (format!("{},{}", record("t", "U8", "8", "0,8"), record("t", "I8", "8", "0,8")), "repeats"),
        (format!("{},{}", record("t", "U8", "4", "0,4"), record("\\u0074", "U8", "4", "4,8")), "repeats"),
    ];
    for (members, word) in cases {
        refused(open_file(&framed(&format!("{{{members}}}"), &[0; 8])), &["\"t\"", word]);
    }
    refused(open_file(&framed("[]", &[])), &["an object of tensors"]);
    refused(open_file(&framed("{} {}", &[])), &["not valid JSON"]);
    refused(open_file(b"\x02\0\0\0\0\0\0\0{\xff"), &["UTF-8"]);
}

#[test]
fn the_last_of_a_repeated_metadata_key_stands_as_in_safetensors() {
    let checkpoint = open_file(&framed(r#"{"__metadata__":{"k":"1","a":"2","k":"3"}}"#, &[])).unwrap();
    assert_eq!(Vec::from_iter(checkpoint.metadata()), [("a", "2"), ("k", "3")]);
}

#[test]
fn limits_hold_at_their_edges() {
    let nested = |depth: usize| {
        let (open, close) = ("[".repeat(depth - 2), "]".repeat(depth - 2));
        framed(&format!(r#"{{"[\\\"[":{{"dtype":"U8","shape":[],"data_offsets":[0,1],"x":{open}{close}}}}}"#), &[0])
    };
    assert_eq!(names(open_file(&nested(MAX_NESTING))), ["[\\\"["]);
    refused(open_file(&nested(MAX_NESTING + 1)), &["nesting"]);
    refused(open_folder(&[(INDEX, &[b'['; 1 << 20])]), &["nesting"]);

    let folder = Folder::new(&[("w.safetensors", &(MAX_HEADER_BYTES + 1).to_le_bytes()), (INDEX, b"{")]);
    for name in ["w.safetensors", INDEX] {
        std::fs::File::options().write(true).open(folder.path(name)).unwrap().set_len(1 << 30).unwrap();
        refused(Checkpoint::open(folder.path(name)), &["above the limit"]);
    }
    let numbers: Vec<String> = (0..=MAX_SHARDS).map(|number| number.to_string()).collect();
    let many = index(&Vec::from_iter(numbers.iter().map(|number| (&**number, &**number))));
    refused(open_folder(&[(INDEX, &many)]), &["limit of 65536 shards"]);
}

#[test]
fn the_index_decides_however_it_was_saved() {
    let plain = String::from_utf8(index(&[("x", A), ("y", &format!("./{B}"))])).unwrap();
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let stale = encode(&[random("x", "U8", 8, &[9]), random("y", "U8", 8, &[1]), random("unlisted", "U8", 8, &[1])]);
    for content in [plain.as_bytes(), windows.as_bytes(), &little, &big] {
        let others = ("consolidated.safetensors", &holding(&["other"])[..]);
        let folder = Folder::new(&[(INDEX, content), (A, &holding(&["x"])), (B, &stale), others]);
        assert_eq!(names(Checkpoint::open(folder.path(""))), ["x", "y", "unlisted"]);
        assert_eq!(Checkpoint::open(folder.path(INDEX)).unwrap().tensor("x").unwrap().dtype(), TensorDtype::F32);
    }
}

#[test]
fn a_bad_index_is_refused_by_cause() {
    let with = |content: &[u8]| open_folder(&[(INDEX, content), (A, &holding(&["x"]))]);
    assert_eq!(refused(with(&index(&[("x", A), ("y", B)])), &[B, "missing"]).kind(), ErrorKind::NotFound);
    refused(with(&index(&[("x", A), ("x", B)])), &["repeats", "\"x\""]);
    for escape in ["../w.safetensors", "sub/../../w.safetensors", "/w.safetensors"] {
        refused(with(&index(&[("x", escape)])), &["outside", escape]);
    }
    refused(with(&index(&[("x", "")])), &["not a file name"]);
    refused(with(br#"{"weight_map": {"x": 3}}"#), &["\"x\""]);
    refused(with(br#"{"weight_map": {"x": "mod"#), &["truncated"]);
    refused(with(br#"{"hidden_size": 4}"#), &["weight_map"]);
    refused(with(b"\r\n"), &["empty"]);
}

#[test]
fn a_hub_snapshot_opens_through_its_links() {
    let folder =
        Folder::new(&[("blobs/1", &index(&[("x", A)])), ("blobs/2", &holding(&["x"])), ("snapshots/s/c", b"")]);
    for (blob, name) in [("1", INDEX), ("2", A)] {
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), folder.path("snapshots/s").join(name)).unwrap();
    }
    assert_eq!(names(Checkpoint::open(folder.path("snapshots/s"))), ["x"]);
    assert_eq!(names(Checkpoint::open(folder.path("snapshots/s").join(INDEX))), ["x"]);
    refused(Checkpoint::open(folder.path("")), &["under \"snapshots\""]);
    std::fs::remove_file(folder.path("blobs/2")).unwrap();
    refused(Checkpoint::open(folder.path("snapshots/s")), &[A, "link to"]);
}

#[test]
fn a_folder_with_no_index_opens_only_when_it_is_whole_and_unambiguous() {
    let (x, y) = (&holding(&["x"])[..], &holding(&["y"])[..]);
    assert_eq!(names(open_folder(&[("model.safetensors", x), ("model.fp16.safetensors", x)])), ["x"]);
    assert_eq!(names(open_folder(&[("adapter.safetensors", x), ("._adapter.safetensors", b"junk")])), ["x"]);
    assert_eq!(names(open_folder(&[(A, x), (B, y)])), ["x", "y"]);
    assert_eq!(names(open_folder(&[("m-0-of-2.safetensors", x), ("m-1-of-2.safetensors", y)])), ["x", "y"]);
    assert_eq!(names(open_folder(&[("unet.safetensors.index.json", &index(&[("y", B)])), (B, y)])), ["y"]);
    refused(open_folder(&[(A, x)]), &[B, "missing"]);
    refused(open_folder(&[(B, y)]), &[A, "missing"]);
    refused(open_folder(&[(A, x), (B, x)]), &["repeated", A, B]);
    refused(open_folder(&[("a.safetensors.index.json", b""), ("b.safetensors.index.json", b"")]), &["several"]);
    refused(open_folder(&[("pytorch_model.bin", b"")]), &["PyTorch"]);
    refused(open_folder(&[]), &["no .safetensors"]);
}

#[test]
fn what_is_not_a_file_is_refused_without_waiting() {
    let folder = Folder::new(&[]);
    assert_eq!(refused(Checkpoint::open(folder.path("no\nsuch")), &["no\\nsuch"]).kind(), ErrorKind::NotFound);
    rustix::fs::mkfifoat(rustix::fs::CWD, folder.path("pipe"), rustix::fs::Mode::RWXU).unwrap();
    refused(Checkpoint::open(folder.path("pipe")), &["not a regular file"]);
}
