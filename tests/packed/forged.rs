//! A packed pool over memory that may hold any bytes, as a damaged or hostile exporter would send it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use kvferry::remote::{self, Access, Export};
use kvferry::{Cache, Context, Dtype, Geometry, Layout, Tier};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

fn body_of(export: &Export) -> Value {
    serde_json::from_slice(&export.bytes()[20..export.bytes().len() - 8]).unwrap()
}

fn file_of(export: &Export) -> File {
    export.fds()[0].try_clone_to_owned().unwrap().into()
}

/// The memory of a shared pool, and how many granules it has if it has a budget.
pub fn contents(pool: &Cache) -> (Vec<u8>, Option<usize>) {
    let export = remote::export(pool, None, Access::ReadOnly).unwrap();
    let body = body_of(&export);
    let mut bytes = vec![0; body["memory"]["Pools"]["buffers"][0]["span"]["len"].as_u64().unwrap() as usize];
    file_of(&export).read_exact_at(&mut bytes, 0).unwrap();
    (bytes, body["granules"].as_u64().map(|count| count as usize))
}

/// A read-only pool like the shared pool `like`, whose memory is `bytes`.
pub fn forge(context: &Context, like: &Cache, bytes: &[u8]) -> Cache {
    let geometry = Geometry { blocks: 1, layers: 1, kv: 1, tokens: 1, heads: 1, dim: bytes.len() as u64 };
    let layout = Layout::parse("dim", Dtype::U8, geometry).unwrap();
    let memory = remote::allocate_shared(context, &layout, Tier::System).unwrap();
    let forged = remote::export(&memory, None, Access::Writable).unwrap();
    file_of(&forged).write_all_at(bytes, 0).unwrap();

    let genuine = remote::export(like, None, Access::ReadOnly).unwrap();
    let mut body = body_of(&genuine);
    body["memory"]["Pools"]["pools"] = body_of(&forged)["memory"]["Pools"]["pools"].take();
    let body = body.to_string().into_bytes();
    let mut descriptor = [&genuine.bytes()[..12], &(body.len() as u64).to_le_bytes(), &body].concat();
    descriptor.extend(xxh3_64(&descriptor).to_le_bytes());
    remote::import(context, None, &descriptor, &forged.fds()).unwrap()
}
