//! `kvferry bench`.

use serde_json::Value;

use crate::{Output, kvferry, objects, printed};

/// The cases of release 0.1, in its order. Scripts read this list.
const RELEASED_CASES: &str = "permute offload onboard duplex pageable pageable_offload pageable_duplex pin_alloc \
    cpu_permute routes permute_worst beside_decode scatter scatter_device checksum cast batches file_write file_read \
    file_offload file_onboard remote remote_short_runs imported_permute imported_onboard";

fn names(cases: &[Value]) -> Vec<&str> {
    cases.iter().map(|case| case["case"].as_str().unwrap()).collect()
}

#[test]
fn the_list_holds_the_released_names_and_nothing_but_names() {
    let text = printed("bench --list");
    let released: Vec<_> = RELEASED_CASES.split(' ').collect();
    assert_eq!(text.lines().filter(|name| released.contains(name)).collect::<Vec<_>>(), released);
    let listed: Vec<String> = serde_json::from_str(&printed("bench --list --json")).unwrap();
    assert_eq!(text, listed.join("\n") + "\n");
}

#[test]
fn every_listed_case_has_a_description_of_its_own() {
    let cases = objects("bench --describe --json");
    assert_eq!(names(&cases), printed("bench --list").lines().collect::<Vec<_>>());

    let text = printed("bench --describe");
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(lines.len(), 3 * cases.len(), "{text}");
    for (case, lines) in cases.iter().zip(lines.chunks(3)) {
        let [name, measures, limit] = ["case", "measures", "limit"].map(|key| case[key].as_str().unwrap());
        assert_eq!(lines[0].split(' ').next(), Some(name));
        assert_eq!(case["needs_gpu"], lines[0].contains("needs a GPU"), "{name}");
        assert_eq!(case["on_request"], lines[0].contains("only when named"), "{name}");
        assert_eq!(lines[1..], [format!("  {measures}"), format!("  Limit: {limit}")]);
        assert_eq!(cases.iter().filter(|other| other["measures"] == measures).count(), 1, "{name}");
    }
}

#[test]
fn named_cases_are_described_alone() {
    let cases = objects("bench --describe --json --case routes --case cpu_permute");
    assert_eq!(names(&cases), ["cpu_permute", "routes"]);
    assert_eq!([&cases[0]["needs_gpu"], &cases[0]["on_request"]], [false, false]);
    assert_eq!([&cases[1]["needs_gpu"], &cases[1]["on_request"]], [true, true]);
}

#[test]
fn a_result_has_the_documented_fields() {
    let results = objects("bench --json --case cpu_permute --blocks 1");
    assert_eq!(names(&results), ["cpu_permute"]);
    let [gbps, limit, ratio] = ["gbps", "limit_gbps", "ratio"].map(|key| results[0][key].as_f64().unwrap());
    assert!((gbps / limit / ratio - 1.0).abs() < 1e-9, "{results:?}");
    assert_eq!(results[0]["wrong_bytes"], 0);
    assert!(results[0]["machine"].as_str().unwrap().ends_with(" cores"), "{results:?}");
}

fn replay(text: &str, arguments: &str) -> Output {
    let trace = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&trace, text).unwrap();
    Output::of(kvferry(&format!("bench --json {arguments} --trace")).arg(trace.path()))
}

fn shares(output: &Output) -> Vec<[f64; 3]> {
    assert_eq!(output.status, Some(0), "{output:?}");
    output.objects().iter().map(|line| ["blocks", "ratio", "lru"].map(|key| line[key].as_f64().unwrap())).collect()
}

#[test]
fn a_trace_counts_leading_hits_however_it_was_saved() {
    let lines = [r#"{"hash_ids": [1, 2, 3]}"#, r#"{"timestamp": 5, "hash_ids": [1, 2, 4]}"#, r#"{"hash_ids": [9, 2]}"#];
    let clean = lines.join("\n");
    let texts = [
        clean.clone(),
        format!("\u{feff}{}\r\n\r\n", lines.join("\r\n\r\n")),
        clean.replace('2', "\"two\"").replace('1', "-1"),
    ];
    for text in texts {
        assert_eq!(shares(&replay(&text, "--trace-blocks 40")), [[40.0, 0.25, 0.25]], "{text}");
    }
}

#[test]
fn a_prefix_that_comes_back_after_others_beats_lru_in_a_small_store() {
    let request = |first: u64| format!("{{\"hash_ids\": {:?}}}\n", Vec::from_iter(first..first + 10));
    // Ten requests lie between two uses of the first prefix, and the small store holds nine.
    let trace: String = (0..440).map(|turn| request(if turn % 11 == 0 { 0 } else { 10 * turn })).collect();
    let [small, ample] = shares(&replay(&trace, "--trace-blocks 90 --trace-blocks 200"))[..] else { panic!() };
    assert!(small[1] > 0.08 && small[2] == 0.0, "{small:?}");
    assert_eq!(ample, [200.0, 39.0 / 440.0, 39.0 / 440.0]);
}

#[test]
fn a_bad_trace_is_refused_by_its_line() {
    let cases = [
        ("{\"hash_ids\": [1]}\n{\"ids\": [1]}", "missing field `hash_ids` at line 2"),
        ("{\"hash_ids\": [1.5]}", "whole number"),
        ("{\"hash_ids\": [1", "line 1"),
        ("\n", "names no block"),
    ];
    for (text, cause) in cases {
        let output = replay(text, "");
        assert!(output.status == Some(1) && output.stderr.contains(cause), "{output:?}");
    }
}

#[test]
fn the_stores_cases_find_every_key() {
    let results = objects("bench --json --case store_match --case store_open --blocks 1");
    assert_eq!(names(&results), ["store_match", "store_open"]);
    assert!(results.iter().all(|line| line["wrong_bytes"] == 0 && line["keys"] == 8192), "{results:?}");
}
