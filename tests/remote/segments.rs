//! The shared memory that UCX makes is closed to other users, and cache bytes avoid its System V part if they can.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use kvferry::remote::{self, Access};
use kvferry::{Cache, Dtype, Geometry, Layout, Order, Pattern, Side, Tier};

use crate::peer::{is_rerun, rerun};
use crate::{PATIENCE, agent, copy, host};

const SYSV: &str = "/SYSV";
const POSIX: &str = "ucx_shm_posix";
const MARK: u8 = 0xc3;
/// The kind of shared memory that the cache's bytes must pass through, as it is named in `/proc/self/maps`.
const SHARES: &str = "KVFERRY_TEST_SHARES";

#[test]
fn shared_memory_is_private_whatever_transports_the_user_chooses() {
    let Some(_nixl) = agent(None) else { return };
    for (error_handling, transports, shares) in [
        ("n", None, None),
        ("y", None, Some(POSIX)),
        ("y", Some("^cma"), Some(POSIX)),
        ("y", Some("mm,tcp,cuda_copy"), Some(POSIX)),
        ("y", Some("sysv,tcp,cuda_copy"), None),
        ("y", Some("sysv,self,cuda_copy"), Some(SYSV)),
        ("y", Some("all"), None),
    ] {
        let mut command = rerun("segments::after_copies");
        command.env("UCX_MM_ERROR_HANDLING", error_handling).env_remove("UCX_TLS");
        command.envs(transports.map(|transports| ("UCX_TLS", transports))).envs(shares.map(|kind| (SHARES, kind)));
        let status = command.status().unwrap();
        assert!(status.success(), "with UCX_MM_ERROR_HANDLING={error_handling} and UCX_TLS={transports:?}");
    }
}

#[derive(Debug)]
struct Segment {
    name: String,
    /// Unknown for a file, unless this process is privileged.
    mode: Option<u32>,
    holds_cache_bytes: bool,
}

fn sysv_mode(id: i32) -> u32 {
    let mut status = std::mem::MaybeUninit::<libc::shmid_ds>::uninit();
    // SAFETY: the kernel fills the struct, and it is read only if that succeeded.
    unsafe {
        assert_eq!(libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr()), 0);
        u32::from(status.assume_init().shm_perm.mode) & 0o777
    }
}

fn segments() -> Vec<Segment> {
    let (memory, mut found) = (File::open("/proc/self/mem").unwrap(), Vec::new());
    for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let [range, _, _, _, id, name, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        let mode = if name.contains(SYSV) {
            Some(sysv_mode(id.parse().unwrap()))
        } else if name.contains(POSIX) {
            fs::metadata(format!("/proc/self/map_files/{range}")).ok().map(|file| file.mode())
        } else {
            continue;
        };
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();
        let holds_cache_bytes = bytes.chunks_exact(64).any(|chunk| chunk == [MARK; 64]);
        found.push(Segment { name: name.into(), mode, holds_cache_bytes });
    }
    found
}

#[test]
#[ignore = "the test above runs it, in a process of its own"]
fn after_copies() {
    if !is_rerun() {
        return;
    }
    let environment: Vec<_> =
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"UCX_")).collect();
    let (context, server, client) = (host(), agent(None).unwrap(), agent(None).unwrap());
    let geometry = Geometry { blocks: 2, layers: 16, kv: 2, tokens: 16, heads: 8, dim: 128 };
    let layout = Layout::parse("universal", Dtype::BF16, geometry).unwrap();
    let [far, near] = [0, 1].map(|_| Cache::allocate(&context, &layout, Tier::System, &Default::default()).unwrap());
    let fill = context.fill(&Side::blocks(&far, &[0]), Pattern::Constant(MARK), Order::Unordered, &Default::default());
    fill.unwrap().wait(PATIENCE).unwrap();
    let export = remote::export(&far, Some(&server), Access::Writable).unwrap();
    let imported = remote::import(&context, Some(&client), export.bytes(), &[]).unwrap();
    copy(&context, Side::blocks(&imported, &[0]), Side::blocks(&near, &[0])).unwrap();
    copy(&context, Side::blocks(&near, &[0]), Side::blocks(&imported, &[1])).unwrap();
    context.verify(&Side::blocks(&far, &[1]), Pattern::Constant(MARK), Order::Unordered).unwrap();

    let (segments, shares) = (segments(), std::env::var(SHARES).ok());
    for segment in &segments {
        assert_eq!(segment.mode.unwrap_or(0) & 0o077, 0, "{segment:?} is open to others");
    }
    let carried = |kind: &str| segments.iter().any(|segment| segment.holds_cache_bytes && segment.name.contains(kind));
    assert_eq!(carried(SYSV), shares.as_deref() == Some(SYSV), "{segments:?}");
    assert!(shares.as_deref().is_none_or(carried), "shared memory was not used: {segments:?}");
    let now = std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"UCX_"));
    assert_eq!(now.collect::<Vec<_>>(), environment);
}
