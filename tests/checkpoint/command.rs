//! `kvferry load`.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::choices::filled;
use crate::files::{Folder, INDEX, encode, index, random};
use crate::rig::FILE;

fn load(folder: &Folder, arguments: &[&str]) -> (bool, String, String) {
    load_paths(&[folder.path("")], arguments)
}

/// Whether it succeeded, and what it printed on each stream.
fn load_paths(paths: &[PathBuf], arguments: &[&str]) -> (bool, String, String) {
    let program = std::env::var("KVFERRY_BIN").unwrap_or(env!("CARGO_BIN_EXE_kvferry").into());
    let output = std::process::Command::new(program).arg("load").args(paths).args(arguments).output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

fn model() -> Folder {
    Folder::new(&[(FILE, &encode(&[random("w\u{1b}[2J\n", "F32", 32, &[2, 3]), random("ids", "I64", 64, &[1])]))])
}

#[test]
fn lists_tensors_with_their_names_as_text() {
    let (passed, text, _) = load(&model(), &["--list"]);
    assert!(passed && text.contains(r"w\u{1b}[2J\n") && text.ends_with("2 tensors, 32 B\n"), "{text}");
    let lines: Vec<Value> = load(&model(), &["--list", "--json"]).1.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(lines[0], json!({"name": "w\u{1b}[2J\n", "dtype": "F32", "shape": [2, 3], "bytes": 24}));
    assert_eq!(lines[2], json!({"tensors": 2, "bytes": 32, "metadata": {}, "warnings": []}));
}

#[test]
fn reports_what_it_loaded() {
    let (passed, text, complaints) = load(&model(), &[]);
    assert!(passed && text.starts_with("loaded 2 tensors, 32 B, to ") && complaints.is_empty(), "{text}{complaints}");
    let report: Value = load(&model(), &["--json", "--device", "cpu", "--dtype", "bf16"]).1.parse().unwrap();
    assert_eq!([&report["tensors"], &report["bytes"], &report["device"]], [&json!(2), &json!(20), &json!("cpu")]);
}

#[test]
fn a_cast_leaves_scales_as_stored() {
    let tensors = [random("w.weight", "F32", 32, &[8]), random("w.input_scale", "F32", 32, &[])];
    let text = load(&Folder::new(&[(FILE, &encode(&tensors))]), &["--json", "--dtype", "f16"]).1;
    assert_eq!(text.parse::<Value>().unwrap()["bytes"], 8 * 2 + 4);
}

#[test]
fn prints_warnings_and_has_them_in_its_json() {
    let folder = Folder::new(&[(FILE, &filled(&["x"], 1)), (INDEX, &index(&[("x", "gone\u{1b}.safetensors")]))]);
    for arguments in [&["--json"][..], &["--json", "--list"]] {
        let (passed, text, complaints) = load(&folder, arguments);
        let report: Value = text.lines().last().unwrap().parse().unwrap();
        let warning = report["warnings"][0].as_str().unwrap();
        assert!(passed && warning.contains(r"gone\u{1b}.safetensors"), "{warning}");
        assert_eq!(complaints, format!("kvferry: warning: {warning}\n"));
    }
}

#[test]
fn takes_a_variant_or_several_files() {
    let folder = Folder::new(&[(FILE, &filled(&["x"], 1)), ("model.fp16.safetensors", &filled(&["y", "z"], 2))]);
    assert!(load(&folder, &["--variant", "fp16", "--bypass-page-cache"]).1.starts_with("loaded 2 tensors"));
    let files = [folder.path("model.fp16.safetensors"), folder.path(FILE)];
    let (passed, text, _) = load_paths(&files, &["--list"]);
    assert!(passed && text.lines().map(|line| line.chars().last().unwrap()).eq("yzxB".chars()), "{text}");
    let (passed, _, complaints) = load_paths(&files, &["--variant", "fp16"]);
    assert!(!passed && complaints.contains("pass the folder"), "{complaints}");
}

#[test]
fn fails_with_the_cause() {
    let (passed, _, complaints) = load(&Folder::new(&[(FILE, b"GGUF\x03\0\0\0")]), &[]);
    assert!(!passed && complaints.contains("GGUF"), "{complaints}");
    for [option, value] in [["--device", "cuda:4096"], ["--device", "tpu"], ["--dtype", "I8"]] {
        let (passed, text, complaints) = load(&model(), &[option, value]);
        assert!(!passed && text.is_empty() && !complaints.is_empty(), "{option} {value}");
    }
}
