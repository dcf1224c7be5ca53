//! Contexts, buffers and caches, from their making to their freeing.

use kvferry::{AllocateOptions, Cache, CacheCopy, DeviceInfo, Order, Pattern, Result, Route, Side, Tier};

use super::{EXTENTS, List, TIERS};
use crate::common::oracle::Shape;
use crate::common::pool::{allocate, layout_of, read, submit};
use crate::common::rig::PATIENCE;
use crate::support::{ENGINE, Releases, borrow};
use crate::sweep::Trial;

pub fn add(list: &mut List) {
    list.add("the whole life of a context on the GPU", |trial| {
        life(trial, Some(0), &[Tier::Device, Tier::Pinned, Tier::System])
    });
    list.add("the whole life of a context with no GPU", |trial| life(trial, None, &[Tier::System]));
    list.add("describing the GPU", |trial| {
        trial.risk(|_| DeviceInfo::query(0)).map(|info| assert_eq!(info.name, "Simulated GPU"))
    });
    for tier in TIERS {
        list.add(format!("allocating {tier} memory"), move |trial| {
            let mut options = AllocateOptions::default();
            (options.alignment, options.numa_node) = (1 << 16, Some(0));
            // Neither the GPU nor a container lets memory be bound.
            options.numa_node.take_if(|_| tier == Tier::Device || !can_bind(trial));
            let buffer = trial.risk(|context| context.allocate(5000, tier, &options))?;
            assert_eq!((buffer.tier(), buffer.as_ptr() as usize % (1 << 16)), (tier, 0));
            assert!(read(&buffer, 0, 5000) == [0; 5000] || tier == Tier::Device);
            Ok(())
        });
    }
    for (tier, register) in TIERS
        .iter()
        .flat_map(|&tier| [(tier, false)].into_iter().chain((tier == Tier::Pinned).then_some((Tier::System, true))))
    {
        list.add(format!("borrowing {tier} memory{}", if register { " to pin it" } else { "" }), move |trial| {
            let (memory, releases) = (allocate(&trial.bench, tier, 3 << 16), Releases::default());
            let found = trial.risk(|context| {
                let borrowed = borrow(context, &memory, |options| {
                    (options.register, options.register_piece_bytes) = (register, 1 << 16);
                    options.release = Some(Box::new(releases.callback()));
                });
                borrowed.map(|buffer| buffer.tier())
            });
            assert_eq!(releases.count(), usize::from(found.is_ok()));
            found.map(|found| assert_eq!(found, if register { Tier::Pinned } else { tier }))
        });
    }
}

fn can_bind(trial: &Trial<'_>) -> bool {
    let mut options = AllocateOptions::default();
    options.numa_node = Some(0);
    trial.bench.allocate(1, Tier::System, &options).is_ok()
}

/// Fills a cache in the first tier, and copies it to the others.
fn life(trial: &Trial<'_>, device: Option<u32>, tiers: &[Tier]) -> Result<()> {
    let layout = layout_of(&Shape::dense(ENGINE, 2, EXTENTS));
    trial.risk(|_| {
        let context = Trial::open(device)?;
        let allocate = |&tier| Cache::allocate(&context, &layout, tier, &Default::default());
        let caches = tiers.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let side = |at: usize| Side::blocks(&caches[at], &[0, 1]);
        context.fill(&side(0), Pattern::Random(1), Order::Unordered, &Default::default())?.wait(PATIENCE)?;
        for (to, route) in (1..caches.len()).zip([Route::Ring, Route::Staged]) {
            submit(&context, &[CacheCopy::new(side(0), side(to)).route(route)], Order::Unordered)?.wait(PATIENCE)?;
        }
        (0..caches.len()).try_for_each(|at| context.verify(&side(at), Pattern::Random(1), Order::Unordered))
    })
}
