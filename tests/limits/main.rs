//! Input past each stated limit is refused at once, and cost grows no faster than the job.

mod cost;
mod growth;
mod refusals;
mod store;

use kvferry::{Cache, CacheCopy, Context, ContextOptions, Dtype, Geometry, Layout, Order, Tier};

/// One worker, so that a job's cost does not depend on the machine.
fn host() -> Context {
    let mut options = ContextOptions::default();
    options.threads = 1;
    Context::new(None, &options).unwrap()
}

fn layout(axes: &str, dtype: Dtype, [blocks, layers, kv, tokens, heads, dim]: [u64; 6]) -> kvferry::Result<Layout> {
    Layout::parse(axes, dtype, Geometry { blocks, layers, kv, tokens, heads, dim })
}

fn cache(context: &Context, axes: &str, dtype: Dtype, extents: [u64; 6]) -> Cache {
    Cache::allocate(context, &layout(axes, dtype, extents).unwrap(), Tier::System, &Default::default()).unwrap()
}

fn run(context: &Context, copies: &[CacheCopy<'_>]) -> kvferry::Result<()> {
    context.submit(copies, Order::Unordered, &Default::default())?.wait(None)
}

/// A safetensors file.
fn framed(header: &str, payload_bytes: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![7; payload_bytes]].concat()
}
