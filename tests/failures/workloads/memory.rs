//! Contexts, buffers and caches, from their making to their freeing.

use kvferry::{AllocateOptions, Cache, DeviceInfo, Order, Pattern, Route, Side, Tier};

use super::{EXTENTS, List, tiers};
use crate::common::oracle::Shape;
use crate::common::pool::{allocate, layout_of, read, submit};
use crate::common::rig::PATIENCE;
use crate::support::{ENGINE, Releases, borrow};
use crate::sweep::Trial;

pub fn add(list: &mut List) {
    list.add("a context's whole life", |trial| {
        let layout = layout_of(&Shape::dense(ENGINE, 2, EXTENTS));
        trial.risk(|_| {
            let context = Trial::open(trial.bench.device())?;
            let allocate = |&tier| Cache::allocate(&context, &layout, tier, &Default::default());
            let caches = tiers().iter().rev().map(allocate).collect::<Result<Vec<_>, _>>()?;
            let side = |at: usize| Side::blocks(&caches[at], &[0, 1]);
            context.fill(&side(0), Pattern::Random(1), Order::Unordered, &Default::default())?.wait(PATIENCE)?;
            for (to, route) in (1..caches.len()).zip([Route::Ring, Route::Staged]) {
                let copy = kvferry::CacheCopy::new(side(0), side(to)).route(route);
                submit(&context, &[copy], Order::Unordered)?.wait(PATIENCE)?;
            }
            (0..caches.len()).try_for_each(|at| context.verify(&side(at), Pattern::Random(1), Order::Unordered))
        })
    });
    list.add_on_gpu("describing the GPU", |trial| {
        trial.risk(|_| DeviceInfo::query(0)).map(|info| assert_eq!(info.name, "Simulated GPU"))
    });
    for &tier in tiers() {
        list.add(format!("allocating {tier} memory"), move |trial| {
            let mut options = AllocateOptions::default();
            (options.alignment, options.numa_node) = (1 << 16, (tier != Tier::Device).then_some(0));
            let buffer = trial.risk(|context| context.allocate(tier, 5000, &options))?;
            assert_eq!((buffer.tier(), buffer.as_ptr() as usize % (1 << 16)), (tier, 0));
            assert!(read(&buffer, 0, 5000) == [0; 5000] || tier == Tier::Device);
            Ok(())
        });
    }
    for (tier, register) in tiers()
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
