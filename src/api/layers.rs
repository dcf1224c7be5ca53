//! Cuts a job that goes by layer into the parts of a transfer.

use std::ops::Range;

use crate::error::{Result, try_push};
use crate::layout::Axis;
use crate::plan::{Facts, GroupSizes, Route};
use crate::steps::job::Job;
use crate::transfer::parts::Role;

/// Layers that are one part, counted from the job's first.
pub(super) struct LayerPart {
    pub layers: Range<u64>,
    pub role: Role,
}

/// `route` and `facts` are those of the whole job. A backend, where it has one, takes `grain` layers at a time.
pub(super) fn cut(job: &Job, route: Route, facts: Option<&Facts>, grain: u64, held: bool) -> Result<Vec<LayerPart>> {
    let guide = match facts {
        Some(facts) => job.operands()[facts.direction.host_side()],
        None if job.dst.has_backend() => &job.dst,
        None => &job.src,
    };
    let is_carried = |facts: &&Facts| facts.direction.crosses_the_link() && matches!(route, Route::Plain | Route::Ring);
    let spans = facts.filter(is_carried).map(|facts| facts.spans);
    let carried = if spans.is_some() { guide.carried()? } else { guide.clone() };
    let mut sizes = GroupSizes::of(&carried.selection, spans)?;
    if held {
        // Nobody is waiting for the first layers of a save. And beside a model, a copy engine needs spans twice as long
        // on the way down as on the way up (`by_layer_beside`).
        sizes.full *= if spans.is_some() { 2 } else { 1 };
        sizes.first = sizes.full;
    }
    let groups = sizes.groups(guide.selection.window.range(Axis::Layer), grain)?;
    let is_alone = groups.len() == 1;
    let mut parts = Vec::new();
    for layers in groups {
        let role = match held {
            true if layers.end - layers.start > 1 => Role::Group,
            false if !is_alone => Role::InOrder,
            _ => Role::Plain,
        };
        try_push(&mut parts, LayerPart { layers: layers.clone(), role }, "groups of layers")?;
        for layer in layers.filter(|_| role == Role::Group) {
            try_push(&mut parts, LayerPart { layers: layer..layer + 1, role: Role::Spare }, "groups of layers")?;
        }
    }
    Ok(parts)
}
