//! Packed pools through NIXL, between two agents of this process on loopback.

use fastrand::Rng;
use kvferry::remote::{self, Access, Agent};
use kvferry::{Cache, Context, Dtype, ErrorKind, Side, Tier};

use crate::common::cases::for_seeds;
use crate::common::oracle::Shape;
use crate::common::pool::{Pool, run, write};
use crate::common::rig::{Rig, refused, skip};
use crate::pool::{Packed, SHEETS, raw};
use crate::properties::{exchange_through, random_pool};
use crate::values::{Distribution, fill_with, widths};

fn agents() -> Option<[Agent; 2]> {
    if std::env::var_os("KVFERRY_NIXL_LIB").is_none() {
        return skip("it needs NIXL");
    }
    Some([0; 2].map(|_| Agent::new("lo", &Default::default()).unwrap()))
}

fn reach(context: &Context, [server, client]: &[Agent; 2], cache: &Cache) -> Cache {
    let export = remote::export(cache, Some(server), Access::Writable).unwrap();
    remote::import(context, Some(client), export.bytes(), &[]).unwrap()
}

#[test]
fn any_write_and_any_read_of_a_peers_pool_match_the_oracle() {
    let (rig, Some(agents)) = (Rig::shared(), agents()) else { return };
    for_seeds(9, 40, |rng| {
        let mut pool = random_pool(&rig, rng, false);
        let far = reach(&rig, &agents, &pool.cache);
        for is_read in [false, false, true, false, true] {
            exchange_through(&rig, rng, &far, &mut pool, is_read, false);
        }
    });
}

#[test]
fn a_pool_of_many_tiles_crosses_between_packed_pools_and_from_a_raw_one() {
    let (rig, Some(agents)) = (Rig::shared(), agents()) else { return };
    let (extents, ids) = ([6, 16, 2, 16, 8, 128], [4, 1, 5, 0, 3, 2]);
    let src = raw(&rig, Tier::System, "layer / kv block token head dim", Dtype::BF16, extents, &mut Rng::with_seed(1));
    let mut pools = [0; 3].map(|_| Packed::new(&rig, Tier::System, Dtype::BF16, extents, None));
    let far = reach(&rig, &agents, &pools[1].cache);
    let route = [&reach(&rig, &agents, &src.cache), &pools[0].cache, &far, &pools[2].cache];
    route.windows(2).try_for_each(|pair| run(&rig, Side::blocks(pair[0], &ids), Side::blocks(pair[1], &ids))).unwrap();
    for pool in &mut pools {
        pool.model.expect_blocks(&src, &ids, &ids);
        pool.check("through NIXL");
    }
}

/// What this process has received over TCP.
fn received_bytes() -> u64 {
    let of_socket = |descriptor: i32| {
        // SAFETY: the struct is all numbers, and the call writes no more than its size, whatever the descriptor is.
        unsafe {
            let (mut info, mut size) = ([0u64; 32], 256);
            libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut size);
            // `tcpi_bytes_received`
            info[16]
        }
    };
    (0..1024).map(of_socket).sum()
}

#[test]
fn the_packed_bytes_are_what_travels() {
    let (rig, Some(agents)) = (Rig::alone(), agents()) else { return };
    let (extents, ids) = ([4, 16, 2, 16, 8, 128], [0, 1, 2, 3]);
    let mut near = Pool::aligned(&rig, Tier::System, Shape::dense(SHEETS, 2, extents));
    fill_with(&mut Rng::with_seed(2), Distribution::Wide(2), widths(Dtype::BF16), &mut near.mirror);
    write(&near.memory, 0, &near.mirror);
    let far = reach(&rig, &agents, &Packed::new(&rig, Tier::System, Dtype::BF16, extents, None).cache);
    for [src, dst] in [[&near.cache, &far], [&far, &near.cache]] {
        let before = received_bytes();
        run(&rig, Side::blocks(src, &ids), Side::blocks(dst, &ids)).unwrap();
        let share = (received_bytes() - before) as f64 / near.shape.span() as f64;
        assert!((0.68..0.72).contains(&share), "{share} of the raw bytes travelled");
    }
    near.check("after a round trip");
}

#[test]
fn a_pool_with_a_budget_is_not_served() {
    let (rig, Some([agent, _])) = (Rig::shared(), agents()) else { return };
    let pool = Packed::chained(&rig, Tier::System, Dtype::BF16, [2, 1, 1, 16, 1, 128]).cache;
    refused(remote::export(&pool, Some(&agent), Access::ReadOnly), ErrorKind::Unsupported, &["budget", "no agent"]);
}
