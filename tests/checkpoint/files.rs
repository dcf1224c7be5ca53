//! Writing safetensors files and folders.

use std::path::PathBuf;

use serde_json::json;

pub const INDEX: &str = "model.safetensors.index.json";

/// A tensor to store.
#[derive(Clone)]
pub struct Stored {
    pub name: String,
    pub dtype: &'static str,
    pub shape: Vec<u64>,
    pub data: Vec<u8>,
}

/// A tensor of random bytes, which depend on its name.
pub fn random(name: &str, dtype: &'static str, bits: u64, shape: &[u64]) -> Stored {
    let mut data = vec![0; (shape.iter().fold(bits, |bits, extent| bits * extent) / 8) as usize];
    fastrand::Rng::with_seed(name.bytes().fold(1, |seed: u64, byte| seed.wrapping_mul(131) ^ u64::from(byte)))
        .fill(&mut data);
    Stored { name: name.into(), dtype, shape: shape.into(), data }
}

pub fn framed(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// The header is not padded, so the payload lies at any alignment.
pub fn encode(tensors: &[Stored]) -> Vec<u8> {
    let (mut members, mut data) = (Vec::new(), Vec::new());
    for Stored { name, dtype, shape, data: bytes } in tensors {
        let record = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        members.push(format!("{}:{record}", json!(name)));
        data.extend_from_slice(bytes);
    }
    members.reverse();
    framed(&format!("{{{}}}", members.join(",")), &data)
}

pub fn index(weight_map: &[(&str, &str)]) -> Vec<u8> {
    let members: Vec<_> =
        weight_map.iter().map(|(name, shard)| format!("  {}: {}", json!(name), json!(shard))).collect();
    format!("{{\"metadata\": {{\"total_size\": 1}},\n\"weight_map\": {{\n{}\n}}}}\n", members.join(",\n")).into()
}

/// A temporary folder.
pub struct Folder(pub tempfile::TempDir);

impl Folder {
    pub fn new(files: &[(&str, &[u8])]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, content) in files {
            std::fs::create_dir_all(folder.path(name).parent().unwrap()).unwrap();
            std::fs::write(folder.path(name), content).unwrap();
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

/// Asserts that `result` is an error whose message holds all the words and no control character.
#[track_caller]
pub fn refused<T>(result: kvferry::Result<T>, words: &[&str]) -> kvferry::Error {
    let Err(error) = result else { panic!("accepted, where {words:?} was expected") };
    assert!(words.iter().all(|word| error.message().contains(word)), "{words:?} is not in: {error}");
    assert!(!error.message().contains(char::is_control), "{error:?}");
    error
}
