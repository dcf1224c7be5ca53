//! Real processes that exchange blocks: through shared pools, through NIXL on loopback, and through the GPU.

mod descriptors;
mod device;
mod faults;
mod links;
mod model;
mod network;
mod peer;
mod pools;
mod segments;

use std::time::Duration;

use kvferry::remote::{Agent, AgentOptions};
use kvferry::{CacheCopy, Context, Error, ErrorKind, Order, Side, Transfer};

/// For waits that must end. Only a failing test takes this long.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

/// Names a network device to use in place of loopback.
const DEVICE: &str = "KVFERRY_TEST_DEVICE";

fn host() -> Context {
    Context::new(None, &Default::default()).unwrap()
}

/// A context on GPU 0, or `None` after saying that the test is skipped.
fn gpu() -> Option<Context> {
    let required = std::env::var_os("KVFERRY_REQUIRE_GPU").is_some_and(|value| value == "1");
    Context::new(Some(0), &Default::default()).inspect_err(|cause| skip(required, cause)).ok()
}

/// An agent on loopback, or `None` after saying that the test is skipped.
fn agent(timeout: Option<Duration>) -> Option<Agent> {
    let mut options = AgentOptions::default();
    options.timeout = timeout;
    let required =
        |cause: &Error| std::env::var_os("KVFERRY_NIXL_LIB").is_some() || cause.kind() != ErrorKind::Unsupported;
    Agent::new(std::env::var(DEVICE).as_deref().unwrap_or("lo"), &options)
        .inspect_err(|cause| skip(required(cause), cause))
        .ok()
}

fn skip(required: bool, cause: &dyn std::fmt::Display) {
    assert!(!required, "{cause}");
    // Past the harness's capture, so that it shows for a test that passes.
    let line = format!("skipped: {}: {cause}\n", std::thread::current().name().unwrap_or_default());
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}

fn submit(context: &Context, src: Side<'_>, dst: Side<'_>) -> kvferry::Result<Transfer> {
    context.submit(&[CacheCopy::new(src, dst)], Order::Unordered, &Default::default())
}

fn copy(context: &Context, src: Side<'_>, dst: Side<'_>) -> kvferry::Result<()> {
    submit(context, src, dst)?.wait(PATIENCE)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: kvferry::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "expected {kind:?} with {words:?}, got {error:?}");
}
