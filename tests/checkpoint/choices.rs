//! Seeing which files an open chose, and what it said about them.

use kvferry::checkpoint::{Cast, Checkpoint};

use crate::files::{Stored, encode};
use crate::rig::Rig;

/// A file of one-byte tensors that all have this value, by which a test tells whose copy it got.
pub fn filled(names: &[&str], value: u8) -> Vec<u8> {
    let tensor = |name: &&str| Stored { name: (*name).into(), dtype: "U8", shape: vec![], data: vec![value] };
    encode(&Vec::from_iter(names.iter().map(tensor)))
}

/// Loads what [`filled`] wrote, and gives it in order, as in "x=1 y=2".
pub fn values(checkpoint: &Checkpoint) -> String {
    let rig = Rig::host();
    let loaded = rig.load_all(checkpoint, Cast::None).unwrap();
    Vec::from_iter(loaded.all().iter().map(|tensor| format!("{}={}", tensor.name(), rig.bytes(tensor)[0]))).join(" ")
}

/// Asserts that there is a warning for each list of words, which holds them all, and no other warning.
#[track_caller]
pub fn assert_warns(checkpoint: &Checkpoint, expected: &[&[&str]]) {
    let lines = Vec::from_iter(checkpoint.warnings());
    assert_eq!(lines.len(), expected.len(), "{lines:#?}");
    for (line, words) in lines.iter().zip(expected) {
        assert!(words.iter().all(|word| line.contains(word)), "{words:?} is not in: {line}");
        assert!(!line.contains(char::is_control), "{line:?}");
    }
}
