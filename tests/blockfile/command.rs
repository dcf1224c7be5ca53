//! `kvferry verify`.

use std::os::unix::fs::FileExt;
use std::process::Command;

use serde_json::{Value, json};

use super::*;

/// Whether it succeeded, and all that it printed on stdout and on stderr.
pub fn verify(bench: &Bench, arguments: &[&str]) -> (bool, String, String) {
    let program = std::env::var("KVFERRY_BIN").unwrap_or(env!("CARGO_BIN_EXE_kvferry").into());
    let output = Command::new(program).arg("verify").arg(bench.path()).args(arguments).output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_sound_file_passes_and_its_identity_stays_text() {
    let (bench, mut options) = (Bench::new(), parts((0, 0)));
    options.identity = "a \"model\"\x1b[2J\n";
    let file = BlockFile::create(bench.path(), &layout(SMALL), &options).unwrap();
    bench.fill(&Side::blocks(&file, &[0, 3, 2]), Pattern::Sequence).unwrap();
    let (passed, text, _) = verify(&bench, &[]);
    assert!(
        passed && text.contains("3 good, 1 empty, 0 bad") && text.contains("BF16") && !text.contains('\x1b'),
        "{text}"
    );
    let report: Value = serde_json::from_str(&verify(&bench, &["--json"]).1).unwrap();
    assert_eq!(
        [&report["identity"], &report["good"], &report["bad"]],
        [&json!(options.identity), &json!(3), &json!([])]
    );
    assert!(!verify(&bench, &["--identity", "another"]).0);
}

#[test]
fn bad_blocks_are_listed_with_their_reasons() {
    let bench = Bench::new();
    let (_pool, file) = bench.filled((2, 0));
    bench.fill(&Side::blocks(&file, &[0]).layers(0..2).tags(&[1]), Pattern::Sequence).unwrap();
    rules::raw(&bench).write_all_at(b"damage", 8192 + 3 * 8192).unwrap();
    let (passed, text, complaint) = verify(&bench, &[]);
    assert!(!passed && text.contains("block 0: it is incomplete") && text.contains("block 3: it is damaged"), "{text}");
    assert!(complaint.contains("2 of 4 blocks are bad"), "{complaint}");
    let (passed, text, _) = verify(&bench, &["--json"]);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(
        !passed && report["bad"][0]["block"] == 0 && report["bad"][1]["block"] == 3 && report["good"] == 2,
        "{text}"
    );
}

#[test]
fn another_kind_of_file_fails_in_words() {
    let bench = Bench::new();
    std::fs::write(bench.path(), "").unwrap();
    let (passed, text, complaint) = verify(&bench, &["--json"]);
    assert!(!passed && complaint.contains("not a kvferry block file"), "{complaint}");
    assert!(serde_json::from_str::<Value>(&text).unwrap()["error"].is_string());
}
