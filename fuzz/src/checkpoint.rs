//! Checkpoint headers, judged beside the `safetensors` crate, and indexes, beside a plain JSON parser.

use std::collections::BTreeMap;
use std::fs;
use std::ops::{ControlFlow, Range};
use std::path::Path;

use arbitrary::Result;
use kvferry::checkpoint::{Checkpoint, Entry, Tensor, TensorDtype, Tensors, Upload};
use safetensors::{SafeTensorError, SafeTensors};
use serde_json::Value;

use super::draw::{self, Input};
use super::model::{CONTEXT, accepted, check_refusal};

const NAMES: &[&str] = &["a", "b", "c", "d", "e.weight", "", "\\u0061", "\\u0000", "\\u001b[2J", "é", "__metadata__"];
const WORDS: &[&str] = &[
    "{",
    "}",
    "[",
    "]",
    "\"",
    ",",
    ":",
    "\\",
    "null",
    "-0",
    "1e2",
    "\\ud800",
    "\u{feff}",
    "\"dtype\":",
    "\"x\":[[{}]],",
    "\"k\":\"v\",",
];
/// Shards of the index's folder, with the tensors that they hold. Each tensor's one byte is its shard's number.
const SHARDS: [(&str, &[&str]); 4] = [("0", &["a", "b"]), ("1", &["b", "c"]), ("sub/2", &["d"]), ("../3", &["a", "é"])];

pub fn run(data: &[u8]) -> Result<bool> {
    let (input, folder) = (&mut Input::new(data), tempfile::tempdir().unwrap());
    if draw::rarely(input, 4)? { index(input, folder.path()) } else { header(input, folder.path()) }
}

fn file_of(header: &[u8], payload: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, payload].concat()
}

fn draw_file(input: &mut Input<'_>) -> Result<Vec<u8>> {
    let dtypes: Vec<_> = (0..128).filter_map(|value| TensorDtype::try_from(value).ok()).collect();
    let (mut members, mut end) = (Vec::new(), 0u64);
    for _ in 0..input.int_in_range(0..=4)? {
        let (name, dtype, mut shape) = (input.choose(NAMES)?, input.choose(&dtypes)?, Vec::new());
        for _ in 0..input.int_in_range(0..=4)? {
            shape.push(if draw::rarely(input, 12)? { 0 } else { draw::extent(input, 6)? });
        }
        let bytes = shape.iter().fold(dtype.bits(), |bits, &extent| bits.wrapping_mul(extent)) / 8;
        let offsets = [draw::mostly(input, end)?, draw::mostly(input, end.wrapping_add(bytes))?];
        members.push(format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":{offsets:?}}}"#));
        end = offsets[1];
    }
    if input.arbitrary()? {
        members.push(format!(r#""__metadata__":{{"{}":"1","{}":"2"}}"#, input.choose(NAMES)?, input.choose(NAMES)?));
    }
    draw::shuffle(input, &mut members)?;
    let mut header = format!("{{{}}}", members.join(",")).into_bytes();
    draw::edit(input, &mut header, WORDS)?;
    let mut file = file_of(&header, &draw::noise(draw::mostly(input, end)? as usize % (1 << 16), 0));
    file[..8].copy_from_slice(&draw::mostly(input, header.len() as u64)?.to_le_bytes());
    Ok(file)
}

fn header(input: &mut Input<'_>, folder: &Path) -> Result<bool> {
    let (file, path) = (draw_file(input)?, folder.join("model.safetensors"));
    fs::write(&path, &file).unwrap();
    let (ours, theirs) = match (Checkpoint::open(&path), SafeTensors::deserialize(&file)) {
        (Ok(ours), Ok(theirs)) => (ours, theirs),
        (Err(error), theirs) => {
            check_refusal(&error);
            // The crate lets the last of a repeated name win, and takes `{"F16": null}` for a dtype.
            let stricter = ["the limit of", "invalid type: map"].iter().any(|words| error.message().contains(words));
            assert!(theirs.is_err() || stricter || repeats_a_name(&file), "only kvferry refuses: {error}");
            return Ok(false);
        }
        // It also parses the numbers and strings of fields that it then ignores.
        (Ok(_), Err(SafeTensorError::InvalidHeaderDeserialization(cause))) if !cause.is_data() => return Ok(true),
        (Ok(_), Err(error)) => panic!("only safetensors refuses: {error}"),
    };
    let metadata = SafeTensors::read_metadata(&file).unwrap().1.metadata().clone().unwrap_or_default();
    let metadata: BTreeMap<_, _> = metadata.iter().map(|(key, value)| (&**key, &**value)).collect();
    assert!(ours.metadata().eq(metadata));
    let loaded = load_all(&ours);
    assert_eq!(loaded.all().len(), theirs.len());
    for tensor in loaded.all() {
        let view = theirs.tensor(tensor.name()).unwrap();
        assert_eq!(tensor.dtype().name(), view.dtype().to_string());
        assert!(tensor.shape().iter().map(|&extent| extent as usize).eq(view.shape().iter().copied()));
        assert_eq!(bytes_of(tensor), view.data());
        check_slice(input, &ours, tensor)?;
    }
    Ok(true)
}

fn repeats_a_name(file: &[u8]) -> bool {
    struct Members;
    impl<'de> serde::de::Visitor<'de> for Members {
        type Value = bool;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a header")
        }

        fn visit_map<A: serde::de::MapAccess<'de>>(self, mut map: A) -> Result<bool, A::Error> {
            let (mut names, mut repeats) = (std::collections::HashSet::<String>::new(), false);
            while let Some((name, serde::de::IgnoredAny)) = map.next_entry()? {
                repeats |= !names.insert(name);
            }
            Ok(repeats)
        }
    }
    serde::Deserializer::deserialize_map(&mut serde_json::Deserializer::from_slice(&file[8..]), Members).unwrap()
}

fn finish(upload: &Upload) -> Tensors {
    upload.finish(&Default::default(), |_, _| ControlFlow::Continue(())).unwrap()
}

fn load_all(checkpoint: &Checkpoint) -> Tensors {
    let upload = Upload::new(&CONTEXT, checkpoint);
    upload.enqueue_all(Default::default()).unwrap();
    finish(&upload)
}

fn bytes_of(tensor: &Tensor) -> &[u8] {
    assert!(tensor.offset() + tensor.bytes() <= tensor.buffer().bytes());
    // SAFETY: the range lies in the tensor's buffer, which is host memory.
    unsafe {
        std::slice::from_raw_parts(tensor.buffer().as_ptr().add(tensor.offset() as usize), tensor.bytes() as usize)
    }
}

/// A slice that is accepted holds the same bits as that part of the whole tensor.
fn check_slice(input: &mut Input<'_>, checkpoint: &Checkpoint, whole: &Tensor) -> Result<()> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for &extent in whole.shape() {
        let range = if extent == 0 { 0..0 } else { draw::range(input, extent)? };
        ranges.push(draw::mostly(input, range.start)?..draw::mostly(input, range.end)?);
    }
    let upload = Upload::new(&CONTEXT, checkpoint);
    if accepted(upload.enqueue(&Entry::new(whole.name()).ranges(&ranges))).is_none() {
        return Ok(());
    }
    let (loaded, width) = (finish(&upload), whole.dtype().bits());
    let mut elements = if ranges.iter().any(Range::is_empty) { vec![] } else { vec![0] };
    for (range, extent) in ranges.iter().zip(whole.shape()) {
        elements = elements.iter().flat_map(|outer| range.clone().map(move |at| outer * extent + at)).collect();
    }
    let bit = |tensor, at: u64| bytes_of(tensor)[at as usize / 8] >> (at % 8) & 1;
    let expected = elements.iter().flat_map(|element| element * width..(element + 1) * width).map(|at| bit(whole, at));
    let slice = &loaded.all()[0];
    assert!(expected.eq((0..slice.bytes() * 8).map(|at| bit(slice, at))), "{ranges:?} of {whole:?}");
    Ok(())
}

fn index(input: &mut Input<'_>, root: &Path) -> Result<bool> {
    let folder = root.join("model");
    fs::create_dir_all(folder.join("sub")).unwrap();
    for (number, (shard, names)) in SHARDS.iter().enumerate() {
        let member = |(at, name)| format!(r#""{name}":{{"dtype":"U8","shape":[],"data_offsets":[{at},{}]}}"#, at + 1);
        let header = format!("{{{}}}", names.iter().enumerate().map(member).collect::<Vec<_>>().join(","));
        fs::write(folder.join(shard), file_of(header.as_bytes(), &vec![number as u8; names.len()])).unwrap();
    }
    let text = draw_index(input, root)?;
    let bytes = match (input.int_in_range(0..=5)?, str::from_utf8(&text)) {
        (1, _) => ["\u{feff}".as_bytes(), &text].concat(),
        (2, Ok(text)) => [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect(),
        (3, Ok(text)) => [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_be_bytes).collect(),
        _ => text.clone(),
    };
    fs::write(folder.join("model.safetensors.index.json"), bytes).unwrap();
    let Some(checkpoint) = accepted(Checkpoint::open(&folder)) else { return Ok(false) };
    let loaded = load_all(&checkpoint);
    let sources = loaded.all().iter().map(|tensor| (tensor.name(), SHARDS[usize::from(bytes_of(tensor)[0])].0));
    let sources: BTreeMap<_, _> = sources.collect();
    assert!(!sources.values().any(|shard| shard.starts_with("..")), "a shard outside the folder was read");
    if let Ok(parsed) = serde_json::from_slice::<Value>(&text) {
        let listed = parsed["weight_map"].as_object().unwrap().iter();
        let listed = listed.map(|(name, shard)| (&**name, shard.as_str().unwrap().trim_start_matches("./")));
        assert_eq!(sources, expected_sources(&listed.collect()));
    }
    Ok(true)
}

/// Each tensor of the shards that an index names, with the shard that gives it: the index's choice, or the only one.
fn expected_sources(listed: &BTreeMap<&str, &str>) -> BTreeMap<&'static str, &'static str> {
    let mut holders: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (shard, names) in SHARDS.into_iter().filter(|(shard, _)| listed.values().any(|named| named == shard)) {
        for name in names {
            holders.entry(name).or_default().push(shard);
        }
    }
    let source = |name: &str, shards: &[&'static str]| match shards {
        [only] => Some(*only),
        _ => shards.iter().copied().find(|shard| listed.get(name) == Some(shard)),
    };
    holders.into_iter().filter_map(|(name, shards)| Some((name, source(name, &shards)?))).collect()
}

/// Edits can make no path of their own: only the whole names below have a slash, and none leads out of `root`.
fn draw_index(input: &mut Input<'_>, root: &Path) -> Result<Vec<u8>> {
    let absolute = root.join("3").display().to_string();
    let paths = ["0", "1", "sub/2", "../3", "./0", "sub/../0", "sub", &absolute];
    let mut members = Vec::new();
    for _ in 0..input.int_in_range(0..=3)? {
        let (shard, names) = input.choose(&SHARDS)?;
        let usual = paths.iter().position(|path| path == shard).unwrap();
        let path = if draw::rarely(input, 4)? { input.choose_index(paths.len())? } else { usual };
        members.push(format!(r#""{}":{}"#, input.choose(names)?, char::from(0x10 + path as u8)));
    }
    let mut text = format!(r#"{{"metadata":{{"total_size":3}},"weight_map":{{{}}}}}"#, members.join(",")).into_bytes();
    draw::edit(input, &mut text, WORDS)?;
    let expand = |(at, &byte): (usize, &u8)| match byte {
        0x10..0x18 => format!("\"{}\"", paths[usize::from(byte - 0x10)]).into_bytes(),
        b'/' | 0xfe | 0xff => vec![b'_'],
        b'f' | b'F' if text[..at].ends_with(b"2") => vec![b'e'],
        _ => vec![byte],
    };
    Ok(text.iter().enumerate().flat_map(expand).collect())
}
