//! Copies through NIXL, between two agents of this process on loopback.
//!
//! Its system calls are UCX's, so only the driver and the heap fail here.

use kvferry::remote::{self, Access, Agent};
use kvferry::{CacheCopy, Order, Result, Side, Tier};

use super::{EXTENTS, End, List, judge, slowly};
use crate::common::pool::{run, submit};
use crate::faults::heap::LARGE;
use crate::support::{Pair, UNIVERSAL};
use crate::sweep::Trial;

pub fn add_small(list: &mut List) {
    list.add("a read through NIXL", read);
    list.add("a write through NIXL", write);
}

pub fn add_large(list: &mut List) {
    list.add("many buffers through NIXL", |trial| {
        let extents = [LARGE as u64 / 8, 1, 1, 1, 1, 2];
        let mut pair = Pair::of(&trial.bench, [Tier::System; 2], ["block / dim", "block dim"], extents);
        let [server, client] = agents();
        trial.risk(|context| {
            let export = remote::export(&pair.src.cache, Some(&server), Access::ReadOnly)?;
            let far = remote::import(context, Some(&client), export.bytes(), &[])?;
            run(context, Side::blocks(&far, &pair.ids[0]), pair.sides().1)
        })?;
        pair.check_arrived("through NIXL");
        Ok(())
    });
}

fn agents() -> [Agent; 2] {
    [0; 2].map(|_| Agent::new("lo", &Default::default()).unwrap())
}

fn read(trial: &Trial<'_>) -> Result<()> {
    let (mut pair, [server, client]) = (Pair::new(&trial.bench, [Tier::System, Tier::Device], EXTENTS), agents());
    let export = remote::export(&pair.src.cache, Some(&server), Access::ReadOnly).unwrap();
    let far = remote::import(&trial.bench, Some(&client), export.bytes(), &[]).unwrap();
    let copies = [CacheCopy::new(Side::blocks(&far, &pair.ids[0]), pair.sides().1)];
    let end = slowly(|| trial.risk(|context| Ok(End::of(&submit(context, &copies, Order::Unordered)?, 1))));
    judge(&mut pair, end)
}

fn write(trial: &Trial<'_>) -> Result<()> {
    let mut pair = Pair::of(&trial.bench, [Tier::Device, Tier::System], [UNIVERSAL; 2], EXTENTS);
    let [server, client] = agents();
    let export = remote::export(&pair.dst.cache, Some(&server), Access::Writable).unwrap();
    let far = remote::import(&trial.bench, Some(&client), export.bytes(), &[]).unwrap();
    let copies = [CacheCopy::new(pair.sides().0, Side::blocks(&far, &pair.ids[1]))];
    let end = slowly(|| trial.risk(|context| Ok(End::of(&submit(context, &copies, Order::Unordered)?, 1))));
    judge(&mut pair, end)
}
