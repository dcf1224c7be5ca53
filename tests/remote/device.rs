//! Device memory, pinned pools and events of another process.

use std::ffi::c_void;
use std::sync::LazyLock;
use std::time::Duration;

use kvferry::remote::{self, Access, SharedEvent};
use kvferry::{
    BorrowOptions, Buffer, Cache, CacheCopy, Context, ErrorKind, Layout, Order, Pattern, Side, Stream, Tier,
};
use libloading::Library;

use crate::model::{LAYOUTS, Shape};
use crate::peer::{Kind, Peer, Request};
use crate::pools::{assert_holds_first_contents, assert_refuses_writes, exchange};
use crate::{PATIENCE, assert_fails, gpu, host};

/// The granularity of `cuMemMap`.
const PIECE: u64 = 2 << 20;
const ON_DEVICE: [Kind; 3] = [Kind::Device, Kind::DeviceSlices, Kind::Mapped];

// SAFETY: the library has loaded the same driver already.
static DRIVER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// Calls the driver. Every argument is a pointer or an integer, passed as 64 bits.
macro_rules! cuda {
    ($name:literal $(, $argument:expr)*) => {{
        let function = DRIVER.get::<unsafe extern "C" fn($(cuda!(@word $argument)),*) -> u32>($name).unwrap();
        assert_eq!(function($($argument as u64),*), 0, $name);
    }};
    (@word $argument:expr) => { u64 };
}

pub fn is_simulated() -> bool {
    // SAFETY: the symbol is only looked up.
    unsafe { DRIVER.get::<*const c_void>("simgpu_live") }.is_ok()
}

fn make_current() {
    let mut context = 0u64;
    // SAFETY: the pointer is to a local.
    unsafe {
        cuda!("cuDevicePrimaryCtxRetain", &raw mut context, 0);
        cuda!("cuCtxPushCurrent_v2", context);
    }
}

/// Three buffers of 1 MiB.
fn shape(seed: u64) -> Shape {
    Shape::new(LAYOUTS[1], [16, 3, 2, 16, 8, 128], seed)
}

fn bind_from(layout: &Layout, buffer: &Buffer, start: u64) -> Cache {
    let places = (0..layout.buffer_count()).map(|index| (buffer.clone(), start + index * layout.buffer_bytes()));
    Cache::bind(layout, &places.collect::<Vec<_>>()).unwrap()
}

/// As PyTorch's default allocator gives it: in the middle of a larger allocation.
pub fn slices(context: &Context, layout: &Layout) -> Cache {
    bind_from(layout, &context.allocate(20 << 20, Tier::Device, &Default::default()).unwrap(), (5 << 20) + 512)
}

/// As its expandable segments do: over several mappings, with seams inside buffers. The memory is never freed.
pub fn mapped(context: &Context, layout: &Layout, shareable: bool) -> Cache {
    make_current();
    // CUmemAllocationProp: pinned, the handle type, on device 0. CUmemAccessDesc: device 0 may read and write.
    let (properties, access) = ([1u32, shareable.into(), 1, 0, 0, 0, 0, 0], [1u32, 0, 3]);
    let (mut base, mut handle) = (0u64, 0u64);
    // SAFETY: the pointers are to locals, and the memory stays mapped.
    let buffer = unsafe {
        cuda!("cuMemAddressReserve", &raw mut base, 8 * PIECE, 0, 0, 0);
        for piece in 0..4 {
            cuda!("cuMemCreate", &raw mut handle, PIECE, &raw const properties, 0);
            cuda!("cuMemMap", base + piece * PIECE, PIECE, 0, handle, 0);
            cuda!("cuMemRelease", handle);
        }
        cuda!("cuMemSetAccess", base, 4 * PIECE, &raw const access, 1);
        context.borrow(base as *mut u8, 4 * PIECE, Default::default()).unwrap()
    };
    bind_from(layout, &buffer, 2 * PIECE - 4096)
}

pub fn fill_late(context: &Context, cache: &Cache, value: u8) -> SharedEvent {
    extern "C" fn dawdle(_: *mut c_void) {
        std::thread::sleep(Duration::from_millis(500));
    }
    let (event, order) = (SharedEvent::new(context).unwrap(), Order::On(Stream::LEGACY));
    let fill =
        |value| context.fill(&Side::blocks(cache, &[0]), Pattern::Constant(value), order, &Default::default()).unwrap();
    // The first launch may wait for the stream while its kernel is loaded.
    fill(!value).wait(PATIENCE).unwrap();
    make_current();
    // SAFETY: 1 is the legacy stream, and the function takes no data.
    unsafe { cuda!("cuLaunchHostFunc", 1, dawdle as *const (), 0) };
    drop(fill(value));
    event.record(Stream::LEGACY).unwrap();
    event
}

#[test]
fn two_processes_exchange_blocks_through_device_memory() {
    let Some(context) = gpu() else { return };
    let peer = Peer::start();
    for (kind, far) in ON_DEVICE.into_iter().zip((1..).map(shape)) {
        let descriptor = peer.export(&far, kind, Access::Writable);
        assert_fails(descriptor.import(&host(), None), ErrorKind::NoGpu, "this context has none");
        // A second import of the same memory comes and goes without closing the first.
        let [imported, second] = [0; 2].map(|_| descriptor.import(&context, None).unwrap());
        drop(second);
        assert_eq!((imported.tier(), imported.device()), (Tier::Device, Some(0)), "{kind:?}");
        exchange(&context, &peer, &far, &imported, Tier::Device);
        let read_only = peer.export(&far, kind, Access::ReadOnly).import(&context, None).unwrap();
        assert_refuses_writes(&context, &peer, &far, &read_only);
    }
}

#[test]
fn two_processes_pin_one_pool_and_a_third_context_needs_no_gpu() {
    let Some(context) = gpu() else { return };
    let (peer, far) = (Peer::start(), shape(1));
    let descriptor = peer.export(&far, Kind::PinnedPool, Access::Writable);
    assert_holds_first_contents(&host(), &far, &descriptor.import(&host(), None).unwrap());
    let imported = descriptor.import(&context, None).unwrap();
    assert_eq!(imported.tier(), Tier::Pinned);
    exchange(&context, &peer, &far, &imported, Tier::Device);
    let read_only = peer.export(&far, Kind::PinnedPool, Access::ReadOnly).import(&context, None).unwrap();
    eprintln!("a read-only pool is imported as {} memory", read_only.tier());
    assert_refuses_writes(&context, &peer, &far, &read_only);
}

#[test]
fn freed_device_memory_stays_its_importers_and_a_dead_exporters_is_refused() {
    let Some(context) = gpu() else { return };
    let (peer, far) = (Peer::start(), shape(1));
    let imported = peer.export(&far, Kind::Device, Access::Writable).import(&context, None).unwrap();
    peer.ask(Request::Free);
    assert_holds_first_contents(&context, &far, &imported);
    drop(imported);

    let old = peer.export(&far, Kind::Device, Access::Writable);
    drop(peer);
    let restarted = Peer::start();
    let mut new = restarted.export(&shape(2), Kind::Device, Access::Writable);
    assert_fails(old.import(&context, None), ErrorKind::Remote, "has exited");
    new.bytes = old.bytes;
    assert_fails(new.import(&context, None), ErrorKind::InvalidArgument, "not the file that was exported");
}

#[test]
fn borrowed_device_memory_is_released_when_the_last_holder_of_its_lease_lets_go() {
    let Some(context) = gpu() else { return };
    let (layout, (release, released)) = (Shape::small(LAYOUTS[0], 0).layout(), std::sync::mpsc::channel());
    let memory = context.allocate(layout.buffer_bytes(), Tier::Device, &Default::default()).unwrap();
    let mut options = BorrowOptions::default();
    options.release = Some(Box::new(move || release.send(()).unwrap()));
    // SAFETY: `memory` outlives the release.
    let cache = unsafe { Cache::borrow(&context, &layout, &[memory.as_ptr()], memory.bytes(), options) }.unwrap();
    let export = remote::export(&cache, None, Access::ReadOnly).unwrap();
    let held = export.fds()[0].try_clone_to_owned().unwrap();
    drop((cache, export));
    assert!(released.recv_timeout(Duration::from_millis(50)).is_err());
    drop(held);
    released.recv_timeout(PATIENCE.unwrap()).unwrap();
}

#[test]
fn memory_that_cannot_be_exported_is_refused_with_the_remedy() {
    let Some(context) = gpu() else { return };
    let cache = mapped(&context, &shape(0).layout(), false);
    assert_fails(remote::export(&cache, None, Access::ReadOnly), ErrorKind::Unsupported, "POSIX_FILE_DESCRIPTOR");
}

#[test]
fn an_event_orders_a_consumer_after_a_producer_in_another_process() {
    let Some(context) = gpu() else { return };
    let (peer, far) = (Peer::start(), shape(1));
    let imported = peer.export(&far, Kind::Device, Access::ReadOnly).import(&context, None).unwrap();
    let local = far.allocate(&context, Tier::Device);
    let copies = [CacheCopy::new(Side::blocks(&imported, &[0]), Side::blocks(&local, &[3]))];
    let fetch =
        || context.submit(&copies, Order::On(Stream::LEGACY), &Default::default()).unwrap().wait(PATIENCE).unwrap();
    fetch();

    let bytes = peer.ask(Request::FillLate(0x5a)).bytes;
    assert_fails(SharedEvent::import(&context, &bytes[1..]), ErrorKind::Corrupt, "descriptor");
    let event = SharedEvent::import(&context, &bytes).unwrap();
    event.wait_stream(Stream::LEGACY).unwrap();
    fetch();
    context.verify(&Side::blocks(&local, &[3]), Pattern::Constant(0x5a), Order::Unordered).unwrap();
}

#[test]
fn events_need_a_gpu() {
    assert_fails(SharedEvent::new(&host()), ErrorKind::NoGpu, "this context has none");
}
