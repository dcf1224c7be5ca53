//! Batches on a driver whose batch call is missing or fails. The simulated driver's controls act on a whole process, so
//! each test runs again alone in a child.

use std::ffi::{CStr, c_char};
use std::process::Command;

use kvferry::raw::{BatchMode, BlockForm};
use kvferry::{Counter, DeviceInfo, DriverInfo, ErrorKind, Tier};

use crate::batches::{MODES, Scatter, queue};
use crate::permutes::Blocks;
use crate::rig::{DRIVER, Rig, assert_fails, cu};

const NOT_SUPPORTED: i32 = 801;
const SIZES: [u64; 3] = [300_000, 200_001, 150_000];

/// The rig in the child, where the symbols in `hidden` are gone. In the parent it runs the child and gives `None`.
fn alone(hidden: &str) -> Option<Rig> {
    alone_with("KVFERRY_SIMGPU_HIDE", hidden)
}

fn alone_with(variable: &str, value: &str) -> Option<Rig> {
    if std::env::var_os("KVFERRY_TEST_CHILD").is_some() {
        return Rig::gpu();
    }
    if !DeviceInfo::query(0).is_ok_and(|device| device.name == "Simulated GPU") {
        println!("skipped: it needs the simulated driver");
        return None;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args([std::thread::current().name().unwrap(), "--exact"]).env("KVFERRY_TEST_CHILD", "1");
    let output = child.env(variable, value).env("KVFERRY_SIMGPU_DELAY_US", "300").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}{}", String::from_utf8_lossy(&output.stderr));
    None
}

fn fail(function: &CStr, nth: u64) {
    // SAFETY: the type is the one in simgpu.h.
    unsafe { DRIVER.get::<extern "C" fn(*const c_char, u64, i32, i32)>("simgpu_fail") }.unwrap()(
        function.as_ptr(),
        nth,
        NOT_SUPPORTED,
        0,
    );
}

fn calls(function: &CStr) -> u64 {
    // SAFETY: the type is the one in simgpu.h.
    unsafe { DRIVER.get::<extern "C" fn(*const c_char) -> u64>("simgpu_calls") }.unwrap()(function.as_ptr())
}

/// Runs every mode on every stream. Unless the batch call works, `BatchOnly` must fail with `refusal`.
fn try_every_mode(rig: &Rig, before_each: impl Fn(), refusal: Option<ErrorKind>) {
    for (mode, (stream, handle)) in MODES.into_iter().flat_map(|mode| rig.streams().map(|stream| (mode, stream))) {
        let scatter = Scatter::new(rig, [Tier::Pinned, Tier::Device], &SIZES, 1, 1);
        let counts =
            || [rig.context.counter(Counter::BatchFallbacks, None), calls(c"cuMemcpyAsync"), calls(c"cuLaunchKernel")];
        let before = counts();
        before_each();
        let queued = queue(rig, &scatter.pairs(), mode, stream);
        let after = counts();
        cu!("cuStreamSynchronize", handle);
        let expected = match mode {
            BatchMode::Auto | BatchMode::BatchOrSingle if refusal.is_some() => [1, 3, 0],
            BatchMode::Single => [0, 3, 0],
            BatchMode::Kernel => [0, 0, 2],
            _ => [0, 0, 0],
        };
        assert_eq!([0, 1, 2].map(|count| after[count] - before[count]), expected, "{mode:?} on {stream:?}");
        match refusal.filter(|_| mode == BatchMode::BatchOnly) {
            Some(kind) => {
                assert_fails(queued, kind, "batch call");
                scatter.assert_untouched(rig);
            }
            None => scatter.assert_arrived(rig, (mode, stream, queued.unwrap())),
        }
    }
}

#[test]
fn with_the_batch_call_of_cuda_13() {
    let Some(rig) = alone("cuMemcpyBatchAsync") else { return };
    assert!(DriverInfo::query().unwrap().batch_copy);
    try_every_mode(&rig, || {}, None);
}

#[test]
fn with_the_batch_call_of_cuda_12() {
    let Some(rig) = alone("cuMemcpyBatchAsync_v2") else { return };
    assert!(DriverInfo::query().unwrap().batch_copy);
    try_every_mode(&rig, || {}, None);
}

#[test]
fn with_no_batch_call() {
    let Some(rig) = alone("cuMemcpyBatchAsync,cuMemcpyBatchAsync_v2") else { return };
    assert!(!DriverInfo::query().unwrap().batch_copy);
    try_every_mode(&rig, || {}, Some(ErrorKind::Unsupported));
}

#[test]
fn with_the_batch_call_turned_off() {
    let Some(rig) = alone_with("KVFERRY_NO_BATCH_COPY", "1") else { return };
    assert!(!DriverInfo::query().unwrap().batch_copy);
    try_every_mode(&rig, || {}, Some(ErrorKind::Unsupported));
}

#[test]
fn with_a_failing_batch_call() {
    let Some(rig) = alone("") else { return };
    try_every_mode(&rig, || fail(c"cuMemcpyBatchAsync", 1), Some(ErrorKind::Cuda));
}

#[test]
fn a_failure_midway_says_what_arrived_and_leaves_nothing_in_flight() {
    let Some(rig) = alone("") else { return };
    let scatter = Scatter::new(&rig, [Tier::Device, Tier::Pinned], &[100, 200, 300], 1, 2);
    let first_two = Scatter {
        sizes: vec![100, 200, 0],
        ..Scatter::new(&rig, [Tier::Device, Tier::Pinned], &[100, 200, 300], 1, 2)
    };
    queue(&rig, &first_two.pairs(), BatchMode::Single, rig.stream()).unwrap().wait(None).unwrap();
    fail(c"cuMemcpyAsync", 3);
    assert_fails(queue(&rig, &scatter.pairs(), BatchMode::Single, rig.stream()), ErrorKind::Cuda, "before pair 2");
    assert_eq!(rig.read(&scatter.to), rig.read(&first_two.to));
    assert_eq!(rig.context.counter(Counter::Failures, None), 1);
}

#[test]
fn a_permute_neither_allocates_nor_waits() {
    let Some(rig) = alone("") else { return };
    let blocks = Blocks::new(
        &rig,
        [BlockForm::NhdStack, BlockForm::Universal],
        kvferry::Dtype::F16,
        [2, 2, 2, 4, 2, 8],
        Tier::Device,
    );
    let counts = || {
        [c"cuMemAlloc", c"cuMemHostRegister", c"cuStreamSynchronize", c"cuEventSynchronize", c"cuMemcpyAsync"]
            .map(calls)
    };
    let before = counts();
    let transfer = blocks.queue(&rig, rig.stream()).unwrap();
    assert_eq!(counts(), before);
    transfer.wait(None).unwrap();
    blocks.assert_arrived(&rig);
}
