//! Sizes on the command line. The grammar has its own tests in `src/bin/kvferry/size.rs`.

use crate::{Output, kvferry};

/// Loads a checkpoint of one tensor of 8 MiB.
fn load_with_staging(size: &str) -> Output {
    let header = br#"{"w":{"dtype":"F32","shape":[2097152],"data_offsets":[0,8388608]}}"#;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], header, &vec![0; 8 << 20]].concat()).unwrap();
    Output::of(kvferry("load --json --device cpu --dtype f16 --staging-mib").arg(size).arg(path))
}

#[test]
fn staging_is_in_mib_unless_it_has_a_unit() {
    for size in ["1", "+1", "001", "1MiB", " 1024 k ", "1_048_576 B", "1.048576mb"] {
        let output = load_with_staging(size);
        assert_eq!(output.status, Some(0), "{size}: {output:?}");
        let peak = output.objects()[0]["staging_peak_bytes"].as_u64().unwrap();
        assert!((1..=1 << 20).contains(&peak), "{size}: {peak}");
    }
    for size in ["4294967295", "1.5T", "18446744073709551615B"] {
        let output = load_with_staging(size);
        assert_eq!(output.status, Some(0), "{size}: {output:?}");
    }
}

#[test]
fn a_bad_size_is_a_wrong_command_line_that_names_the_cause() {
    for (size, cause) in [
        ("0", "the least is 1 MiB"),
        ("1MB", "the least is 1 MiB"),
        ("", "empty"),
        ("-5G", "negative"),
        ("-5", "negative"),
        ("1,5G", "comma is ambiguous"),
        ("NaN", "starts with a number"),
        ("17592186044416", "too large"),
        ("3 parsecs", "not a unit"),
    ] {
        let output = load_with_staging(size);
        assert!(output.status == Some(2) && output.stdout.is_empty() && output.stderr.contains(cause), "{output:?}");
    }
}
