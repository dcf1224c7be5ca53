use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::error::ErrorKind;
use crate::remote::nixl::{Direction, Move};

/// Runs `test` with two sessions whose mail is being read.
fn with_pair(test: impl FnOnce(&Session, &Session)) {
    let start = || Session::start("lo", None, Duration::from_secs(30));
    let (near, far) = match start() {
        Err(missing) if missing.kind() == ErrorKind::Unsupported && std::env::var_os("KVFERRY_NIXL_LIB").is_none() => {
            return eprintln!("skipped: {missing}");
        }
        near => (near.unwrap(), start().unwrap()),
    };
    let done = AtomicBool::new(false);
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                near.read_mail();
                far.read_mail();
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(&near, &far)));
        done.store(true, Ordering::Relaxed);
        outcome
    });
    outcome.unwrap();
}

/// A port cannot be bound again for a minute, so the restart is staged: the same address under an earlier name.
#[test]
fn an_agent_that_took_over_the_address_is_not_mistaken_for_its_predecessor() {
    with_pair(|near, far| {
        let (mut earlier, name) = (far.address.clone(), near.connect(&far.address).unwrap().name);
        let at = earlier.windows(NAME_BYTES).position(|bytes| bytes == name.as_bytes()).unwrap();
        earlier[at..at + NAME_BYTES].fill(b'0');
        let refusal = near.connect(&earlier).unwrap_err();
        assert!(refusal.message().contains("restarted"), "{refusal}");
        let peer = near.connect(&far.address).unwrap();
        near.notify(&peer, true, b"hello").unwrap();
        assert_eq!(far.receive(Some(Instant::now() + far.timeout)).unwrap().message, b"hello");
    });
}

#[test]
fn memory_around_an_earlier_registration_is_registered_beside_it_and_served() {
    with_pair(|near, far| {
        let source: Arc<[u8]> = (0..=255).collect();
        let span = |start, len| Span { start: source.as_ptr() as u64 + start, len };
        let mut landing = Box::new([0u8; 256]);
        let local = Span { start: landing.as_mut_ptr() as u64, len: 256 };
        // SAFETY: each owner holds its spans.
        let regions = unsafe {
            near.register(None, &[local], landing).unwrap();
            far.register(None, &[span(100, 10)], source.clone()).unwrap();
            far.register(None, &[span(50, 206), span(0, 60)], source.clone()).unwrap()
        };
        assert_eq!(regions, [span(0, 100), span(100, 10), span(110, 146)]);
        let peer = near.connect(&far.address).unwrap();
        let keys = far.nixl().metadata(None, &regions).unwrap();
        assert_eq!(near.nixl().load(&keys).unwrap(), peer);
        let to_landing = |remote: &Span| Move { local: local.start + remote.start - regions[0].start, remote: *remote };
        let moves: Vec<_> = regions.iter().map(to_landing).collect();
        // SAFETY: nothing else uses the landing until the read has ended, and `near` keeps it after that.
        let landed = unsafe {
            let request = near.nixl().post(&peer, Direction::Read, None, &moves).unwrap();
            std::iter::repeat_with(|| near.nixl().poll(request)).flatten().next().unwrap().unwrap();
            std::slice::from_raw_parts(local.start as *const u8, 256)
        };
        assert_eq!(landed, &source[..]);
    });
}
