//! Descriptors that are intact, but do not describe their memory.

use kvferry::remote::{self, Access, Agent};
use kvferry::{ErrorKind, Tier};
use serde_json::{Value, json};

use crate::model::{LAYOUTS, Shape};
use crate::{agent, assert_fails, host};

fn body(bytes: &[u8]) -> Value {
    serde_json::from_slice(&bytes[20..bytes.len() - 8]).unwrap()
}

/// The descriptor with one field replaced, and a checksum to match.
fn with(bytes: &[u8], field: &str, value: &Value) -> Vec<u8> {
    let mut body = body(bytes);
    *body.pointer_mut(field).unwrap() = value.clone();
    let body = serde_json::to_vec(&body).unwrap();
    let mut bytes = [&bytes[..12], &body.len().to_le_bytes(), &body].concat();
    bytes.extend(xxhash_rust::xxh3::xxh3_64(&bytes).to_le_bytes());
    bytes
}

fn assert_refused(agents: [Option<&Agent>; 2], mut changes: Vec<(&str, Value)>) {
    let context = host();
    let export = |blocks, layers| {
        let layout = Shape::new(LAYOUTS[1], [blocks, layers, 2, 8, 4, 32], 0).layout();
        remote::export(&remote::allocate_shared(&context, &layout, Tier::System).unwrap(), agents[0], Access::ReadOnly)
            .unwrap()
    };
    changes.extend([export(9, 3), export(8, 4)].map(|larger| ("/layout", body(larger.bytes())["layout"].clone())));
    changes.push(("/layout", json!("00")));
    let good = export(8, 3);
    let import = |bytes: &[u8]| remote::import(&context, agents[1], bytes, &good.fds());
    import(&with(good.bytes(), "/writable", &json!(false))).unwrap();
    for (field, value) in changes {
        assert_fails(import(&with(good.bytes(), field, &value)), ErrorKind::Corrupt, "layout");
    }
    assert_fails(import(&good.bytes()[..100]), ErrorKind::Corrupt, "truncated");
}

#[test]
fn a_layout_that_leaves_its_pool_is_refused() {
    let changes = vec![
        ("/memory/Pools/buffers/2/span/start", json!(2 * 32768 + 1)),
        ("/memory/Pools/buffers/0/span/start", json!(u64::MAX - 1)),
        ("/memory/Pools/buffers/0/span/len", json!(1)),
        ("/memory/Pools/buffers/0/whole", json!(1)),
        ("/memory/Pools/buffers", json!([])),
    ];
    assert_refused([None, None], changes);
}

#[test]
fn a_layout_that_leaves_its_registrations_is_refused() {
    let (Some(far), Some(near)) = (agent(None), agent(None)) else { return };
    let changes = vec![
        ("/memory/Served/buffers/2/start", json!(4096)),
        ("/memory/Served/buffers/0/start", json!(u64::MAX - 1)),
        ("/memory/Served/buffers/0/len", json!(1)),
        ("/memory/Served/regions/0/len", json!(3 * 32768 - 1)),
        ("/memory/Served/regions/0/len", json!(u64::MAX)),
        ("/memory/Served/regions", json!([])),
    ];
    assert_refused([Some(&far), Some(&near)], changes);
}
