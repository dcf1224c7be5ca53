//! `kvferry bench`.

use serde_json::Value;

use crate::{objects, printed};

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
