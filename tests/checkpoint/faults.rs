//! Uploads that stop midway.

use std::ffi::{c_char, c_int};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::SystemTime;

use kvferry::checkpoint::{Cast, Entry, TensorDtype};
use kvferry::{BorrowOptions, ErrorKind, Tier};

use crate::files::{random, refused};
use crate::load::sparse;
use crate::rig::{FILE, MIB, POISON, Rig, quietly, stored};

#[test]
fn a_file_that_changes_after_opening_fails_by_file_and_tensor() {
    type Change = fn(&std::fs::File, &std::path::Path) -> std::io::Result<()>;
    let changes: [(Change, &str); 3] = [
        (|file, _| file.set_len(MIB), "truncated"),
        (|file, _| file.set_modified(SystemTime::UNIX_EPOCH), "changed"),
        (|_, path| std::fs::remove_file(path), "missing"),
    ];
    for (change, word) in changes {
        let (folder, checkpoint) = stored(&[random("large", "U8", 8, &[2 * MIB])]);
        change(&std::fs::File::options().write(true).open(folder.path(FILE)).unwrap(), &folder.path(FILE)).unwrap();
        for rig in Rig::all() {
            refused(rig.load_all(&checkpoint, Cast::None), &[FILE, "\"large\"", word, "1 of 1 tensors did not arrive"]);
        }
    }
}

#[test]
fn a_cancel_before_the_start_writes_nothing() {
    let (_folder, checkpoint) = stored(&[random("t", "U8", 8, &[64])]);
    for rig in Rig::all() {
        let buffer = rig.poisoned(64);
        let upload = || rig.upload(&checkpoint, &[Entry::new("t").destination(&buffer, 0)]).unwrap();
        let cancelled = upload();
        cancelled.cancel();
        for result in
            [cancelled.finish(&rig.options(), quietly), upload().finish(&rig.options(), |_, _| ControlFlow::Break(()))]
        {
            assert_eq!(refused(result, &["cancelled"]).kind(), ErrorKind::Cancelled);
        }
        assert_eq!(rig.read(&buffer, 0, 64), [POISON; 64]);
    }
}

/// The load is far too long to end before its second report.
#[test]
fn a_cancel_or_a_truncation_midway_stops_the_load_and_lets_the_memory_go() {
    const BYTES: u64 = 8 << 30;
    for truncate in [false, true] {
        let (rig, (folder, checkpoint), holder) = (Rig::host(), sparse(BYTES, b"x"), Arc::new(()));
        let memory = rig.context.allocate(BYTES, Tier::System, &Default::default()).unwrap();
        let (mut options, held) = (BorrowOptions::default(), holder.clone());
        options.release = Some(Box::new(move || drop(held)));
        // SAFETY: `memory` outlives the borrow.
        let borrowed = unsafe { rig.context.borrow(memory.as_ptr(), BYTES, options) }.unwrap();
        let upload = rig.upload(&checkpoint, &[Entry::new("t").destination(&borrowed, 0)]).unwrap();
        drop(borrowed);
        let result = upload.finish(&rig.options(), |done, _| {
            match (done > 0, truncate) {
                (true, true) => std::fs::File::create(folder.path(FILE)).map(drop).unwrap(),
                (true, false) => upload.cancel(),
                (false, _) => {}
            }
            ControlFlow::Continue(())
        });
        refused(result, &[if truncate { "truncated" } else { "cancelled" }, "1 of 1 tensors did not arrive"]);
        assert_eq!((rig.read(&memory, BYTES - 1, 1), Arc::strong_count(&holder)), (vec![0], 1));
    }
}

/// The simulated driver's controls act on the whole process, so this runs alone in a child.
#[test]
fn each_driver_call_may_fail_without_a_leak_or_a_wrong_byte() {
    const ALONE: &str = "KVFERRY_TEST_ALONE";
    // SAFETY: a driver has no harmful initialiser, and these are the signatures in simgpu.h.
    let controls = unsafe {
        libloading::Library::new("libcuda.so.1").map(|driver| &*Box::leak(Box::new(driver))).and_then(|driver| {
            let fail = *driver.get::<extern "C" fn(*const c_char, u64, c_int, c_int)>(b"simgpu_fail")?;
            let recover = *driver.get::<extern "C" fn() -> c_int>(b"simgpu_recover")?;
            Ok((fail, recover, *driver.get::<extern "C" fn(*const c_char) -> i64>(b"simgpu_live")?))
        })
    };
    let Ok((fail, recover, live)) = controls else { return println!("skipped: it needs the simulated driver") };
    if std::env::var_os(ALONE).is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.args(["--exact", std::thread::current().name().unwrap()]).env(ALONE, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    }

    let tensors = [random("plain", "U8", 8, &[200_000]), random("cast", "F32", 32, &[100])];
    let (_folder, checkpoint) = stored(&tensors);
    let (cast, reference) = (Cast::Floats(TensorDtype::BF16), Rig::host());
    let expected =
        Vec::from_iter(reference.load_all(&checkpoint, cast).unwrap().all().iter().map(|t| reference.bytes(t)));
    for function in [
        c"cuMemAlloc",
        c"cuMemHostRegister",
        c"cuMemcpyAsync",
        c"cuLaunchKernel",
        c"cuEventRecord",
        c"cuStreamCreateWithPriority",
    ] {
        for nth in 1.. {
            let rig = Rig::gpu().unwrap();
            fail(function.as_ptr(), nth, 2, 0);
            let first = rig.load_all(&checkpoint, cast);
            let failed = recover() == 1;
            // It does without a ring, and without the staging that it pins ahead of need.
            let may_do_without = function == c"cuMemHostRegister"
                || nth > 1 && ![c"cuMemcpyAsync", c"cuLaunchKernel", c"cuEventRecord"].contains(&function);
            assert!(first.is_err() == failed || first.is_ok() && may_do_without, "call {nth} of {function:?}");
            let loaded = first.or_else(|_| rig.load_all(&checkpoint, cast)).unwrap();
            assert!(loaded.all().iter().map(|tensor| rig.bytes(tensor)).eq(expected.iter().cloned()));
            rig.context.drain(None).unwrap();
            drop((loaded, rig));
            assert_eq!([c"device_allocations", c"registrations"].map(|kind| live(kind.as_ptr())), [0, 0]);
            if !failed {
                assert!(nth > 1, "{function:?} is never called");
                break;
            }
        }
    }
}
