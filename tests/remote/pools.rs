//! Shared host pools.

use kvferry::remote::{self, Access};
use kvferry::{Cache, ErrorKind, Order, Pattern, Tier};

use crate::model::{LAYOUTS, Shape, after_copy};
use crate::peer::{Kind, Message, Peer, Request};
use crate::{assert_fails, copy, host};

/// Copies blocks out of an import and others into it, and checks every byte of both caches.
pub fn exchange(context: &kvferry::Context, peer: &Peer, far: &Shape, imported: &Cache, tier: Tier) {
    let near = Shape::new(LAYOUTS[0], far.extents, 77);
    let (local, from, to) = (near.allocate(context, tier), far.blocks([5, 0, 7]), near.blocks([1, 2, 6]));
    copy(context, from.of(imported), to.of(&local)).unwrap();
    assert!(near.read(context, &local) == after_copy(far, &from, &near, &to), "reading {far:?}");
    let (from, to) = (near.blocks([3, 0]), far.blocks([7, 2]));
    copy(context, from.of(&local), to.of(imported)).unwrap();
    assert!(peer.dump() == after_copy(&near, &from, far, &to), "writing {far:?}");
}

pub fn assert_holds_first_contents(context: &kvferry::Context, far: &Shape, imported: &Cache) {
    let near = Shape::new(LAYOUTS[3], far.extents, 78);
    let (local, all) = (near.allocate(context, Tier::System), far.blocks(0..far.extents[0] as i64));
    copy(context, all.of(imported), all.of(&local)).unwrap();
    assert!(near.read(context, &local) == after_copy(far, &all, &near, &all), "{far:?}");
}

pub fn assert_refuses_writes(context: &kvferry::Context, peer: &Peer, far: &Shape, imported: &Cache) {
    let (local, one) = (Shape::new(LAYOUTS[0], far.extents, 79).allocate(context, Tier::System), far.blocks([1]));
    assert_fails(copy(context, one.of(&local), one.of(imported)), ErrorKind::InvalidArgument, "read-only");
    let fill = context.fill(&one.of(imported), Pattern::Constant(0), Order::Unordered, &Default::default());
    assert_fails(fill, ErrorKind::InvalidArgument, "read-only");
    assert!(peer.dump() == far.contents());
    assert_holds_first_contents(context, far, imported);
}

#[test]
fn a_context_with_no_gpu_reads_and_writes_a_pool_of_any_layout() {
    let (context, peer) = (host(), Peer::start());
    for axes in LAYOUTS {
        let far = Shape::small(axes, 1);
        let imported = peer.export(&far, Kind::Pool, Access::Writable).import(&context, None).unwrap();
        assert_eq!((imported.tier(), imported.layout()), (Tier::System, &far.layout()));
        exchange(&context, &peer, &far, &imported, Tier::System);
    }
}

#[test]
fn a_read_only_pool_cannot_be_written_or_passed_on_as_writable() {
    let (context, peer, far) = (host(), Peer::start(), Shape::small(LAYOUTS[1], 2));
    let imported = peer.export(&far, Kind::Pool, Access::ReadOnly).import(&context, None).unwrap();
    assert_refuses_writes(&context, &peer, &far, &imported);
    assert_fails(remote::export(&imported, None, Access::Writable), ErrorKind::InvalidArgument, "read-only");
    let again = remote::export(&imported, None, Access::ReadOnly).unwrap();
    assert_holds_first_contents(&context, &far, &remote::import(&context, None, again.bytes(), &again.fds()).unwrap());
}

#[test]
fn a_pool_outlives_its_exporter_and_has_no_name_in_any_folder() {
    let (context, peer, far) = (host(), Peer::start(), Shape::small(LAYOUTS[1], 3));
    let imported = peer.export(&far, Kind::Pool, Access::Writable).import(&context, None).unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", peer.id())).unwrap();
    assert!(maps.contains("/memfd:kvferry (deleted)") && !maps.contains("/dev/shm"), "{maps}");
    peer.ask(Request::Free);
    drop(peer);
    assert_holds_first_contents(&context, &far, &imported);
}

#[test]
fn old_bytes_do_not_open_a_restarted_peers_pool() {
    let far = Shape::small(LAYOUTS[0], 4);
    let [old, new] = [0; 2].map(|_| Peer::start().export(&far, Kind::Pool, Access::Writable));
    let mixed = Message { bytes: old.bytes, files: new.files };
    assert_fails(mixed.import(&host(), None), ErrorKind::InvalidArgument, "not the file that was exported");
    assert_fails(remote::import(&host(), None, &mixed.bytes, &[]), ErrorKind::InvalidArgument, "the export has 1");
}

#[test]
fn a_view_of_a_pool_is_exported_and_private_memory_is_refused() {
    let (context, whole) = (host(), Shape::small(LAYOUTS[0], 5));
    let pool = whole.filled(&context, remote::allocate_shared(&context, &whole.layout(), Tier::System).unwrap());
    let tail = Shape::new(LAYOUTS[0], [2, 3, 2, 8, 4, 32], 0);
    let (layout, start) = (tail.layout(), pool.locate(6, 0, 0).unwrap());
    // SAFETY: these are the pool's last two blocks, and it outlives the view.
    let view =
        unsafe { Cache::borrow(&context, &layout, &[start], layout.buffer_bytes(), Default::default()) }.unwrap();
    let export = remote::export(&view, None, Access::ReadOnly).unwrap();
    let seen = tail.read(&context, &remote::import(&context, None, export.bytes(), &export.fds()).unwrap());
    assert!(whole.contents().ends_with(&seen));

    let private = whole.allocate(&context, Tier::System);
    assert_fails(
        remote::export(&private, None, Access::ReadOnly),
        ErrorKind::Unsupported,
        "allocate the cache as shared",
    );
    assert_fails(
        remote::allocate_shared(&context, &layout, Tier::Device),
        ErrorKind::InvalidArgument,
        "tier is device",
    );
    assert_fails(
        remote::allocate_shared(&context, &layout, Tier::Pinned),
        ErrorKind::NoGpu,
        "needs a context with a GPU",
    );
}
