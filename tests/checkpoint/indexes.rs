//! Indexes that disagree with their shards.

use kvferry::ErrorKind;
use kvferry::checkpoint::{Checkpoint, Entry};

use crate::choices::{assert_warns, filled, values};
use crate::files::{Folder, INDEX, index, refused};
use crate::rig::{FILE, Rig};

const A: &str = "model-00001-of-00003.safetensors";
const B: &str = "model-00002-of-00003.safetensors";
const C: &str = "model-00003-of-00003.safetensors";

/// Each shard has a tensor that is named after it and listed rightly, and then those given. Values are shard numbers.
fn open(stored: [&[&str]; 3], listed: &[(&str, &str)]) -> (Folder, kvferry::Result<Checkpoint>) {
    let [a, b, c] =
        [("a", 1), ("b", 2), ("c", 3)].map(|(own, at)| filled(&[&[own], stored[at - 1]].concat(), at as u8));
    let listed = index(&[&[("a", A), ("b", B), ("c", C)], listed].concat());
    let folder = Folder::new(&[(A, &a), (B, &b), (C, &c), (INDEX, &listed)]);
    let checkpoint = Checkpoint::open(folder.path(""));
    (folder, checkpoint)
}

/// One tensor in every choice of shards, with every claim that an index can make about it.
#[test]
fn the_shards_say_what_there_is_and_the_index_chooses_among_copies() {
    let shards = [A, B, C];
    for mask in 0..8 {
        let holders = Vec::from_iter((0..3).filter(|shard| mask >> shard & 1 == 1));
        for claim in [None, Some(0), Some(1), Some(2)] {
            let stored = [0, 1, 2].map(|shard| if holders.contains(&shard) { &["t"][..] } else { &[] });
            let (_folder, checkpoint) = open(stored, &Vec::from_iter(claim.map(|shard| ("t", shards[shard]))));
            let checkpoint = checkpoint.unwrap();
            let (source, warning, causes) = match (claim, &holders[..]) {
                (Some(shard), _) if holders.contains(&shard) => (Some(shard), None, vec![]),
                (None, []) => (None, None, vec!["no tensor"]),
                (None, [only]) => (Some(*only), None, vec![]),
                (Some(shard), []) => (None, Some("no shard has"), vec!["the index puts", shards[shard]]),
                (Some(_), [only]) => (Some(*only), Some("another shard"), vec![]),
                (_, [first, second, ..]) => (None, Some("chooses none"), vec![shards[*first], shards[*second]]),
            };
            let mut expected = Vec::from_iter(["a=1", "b=2", "c=3"].map(String::from));
            if let Some(shard) = source {
                expected.insert(shard + 1, format!("t={}", shard + 1));
            } else {
                let asked = Rig::host().load(&checkpoint, &[Entry::new("t")]);
                assert_eq!(refused(asked, &causes).kind(), ErrorKind::NotFound);
            }
            assert_eq!(values(&checkpoint), expected.join(" "), "stored in {holders:?}, listed in {claim:?}");
            match warning {
                Some(words) => assert_warns(&checkpoint, &[&[INDEX, words, "\"t\""]]),
                None => assert_warns(&checkpoint, &[]),
            }
        }
    }
}

#[test]
fn an_index_does_not_excuse_a_header_that_repeats_a_name() {
    refused(open([&["t"], &["t", "t"], &[]], &[("t", A)]).1, &[B, "repeats", "\"t\""]);
}

#[test]
fn a_shard_that_the_index_skips_is_named() {
    let folder = Folder::new(&[(A, &filled(&["a"], 1)), (B, &filled(&["b"], 2)), (INDEX, &index(&[("a", A)]))]);
    let checkpoint = Checkpoint::open(folder.path("")).unwrap();
    assert_eq!(values(&checkpoint), "a=1");
    assert_warns(&checkpoint, &[&[B, "not read"]]);
}

#[test]
fn warnings_stay_short_however_many_and_long_the_names() {
    let names = Vec::from_iter((0..1000).map(|number| format!("{number}{}", "é\u{1b}".repeat(500))));
    let checkpoint = open([&[], &[], &[]], &Vec::from_iter(names.iter().map(|name| (&**name, A)))).1.unwrap();
    assert_warns(&checkpoint, &[&["no shard has", "\"0é"]]);
    refused(checkpoint.tensor(&names[999]), &["the index puts", A]);

    let long = names.concat();
    let folder = Folder::new(&[(FILE, &filled(&["x"], 1)), (INDEX, &index(&[(&long, A), (&long, B)]))]);
    let beside_a_bad_index = Checkpoint::open(folder.path("")).unwrap();
    assert_warns(&beside_a_bad_index, &[&["repeats"]]);
    assert!(checkpoint.warnings().chain(beside_a_bad_index.warnings()).all(|line| line.len() <= 4096));
}
