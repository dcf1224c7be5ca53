//! Pins the staging of a context's first load to the GPU, for which the link would otherwise wait (`load_tmpfs`).

use std::thread;

use super::pace::{Pace, SLOTS};
use crate::steps::engine::Engine;
use crate::sync::without_host_signals;

/// Does `work`, and meanwhile pins the staging of all the load's threads if the context has none yet.
pub(super) fn stock_during<T>(engine: &Engine, pace: Pace, work: impl FnOnce() -> T) -> T {
    if !pace.to_gpu || pace.busy_threads < 2 || engine.staging.peak() > 0 {
        return work();
    }
    let (staging, builder) = (&engine.staging, thread::Builder::new().name("kvferry-pin".into()));
    thread::scope(|scope| {
        let stock = || staging.stock(pace.slot_bytes, SLOTS, pace.busy_threads);
        // If no thread can be started, the workers pin their own.
        _ = without_host_signals(|| builder.spawn_scoped(scope, stock));
        work()
    })
}
