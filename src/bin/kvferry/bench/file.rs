//! Blocks to and from a block file, beside the best plain direct I/O of the same bytes on the same disk.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use kvferry::blockfile::BlockFile;
use kvferry::{Buffer, CacheCopy, Counter, Order, Side, Tier};

use super::timing::{middle, once};
use super::{Bench, Case, LAYER_SEPARATE, Line};
use crate::Result;

pub const CASES: &[Case] = &[
    Case::host(
        "file_write",
        "Blocks in host memory to a block file under TMPDIR, through its flush.",
        WRITE_LIMIT,
        |bench| measure(bench, "file_write", Tier::System, true),
    ),
    Case::host(
        "file_read",
        "Blocks in an uncached block file under TMPDIR to host memory, verified.",
        READ_LIMIT,
        |bench| measure(bench, "file_read", Tier::System, false),
    ),
    Case::gpu(
        "file_offload",
        "Blocks on the GPU to a block file under TMPDIR, through its flush.",
        WRITE_LIMIT,
        |bench| measure(bench, "file_offload", Tier::Device, true),
    )
    .on_request(),
    Case::gpu(
        "file_onboard",
        "Blocks in an uncached block file under TMPDIR to the GPU, verified.",
        READ_LIMIT,
        |bench| measure(bench, "file_onboard", Tier::Device, false),
    )
    .on_request(),
];

const WRITE_LIMIT: &str = "The fastest plain direct writes from host memory to the same disk, through fdatasync.";
pub const READ_LIMIT: &str = "The fastest plain direct reads from the same disk to host memory.";

/// The request sizes and depths among which the limit is sought.
const SIZES: [usize; 4] = [256 << 10, 1 << 20, 4 << 20, 16 << 20];
const DEPTHS: [usize; 3] = [1, 4, 16];
/// So many of the best are timed again, in turn with the block file, because a disk's speed drifts.
const FINALISTS: usize = 2;
const ROUNDS: usize = 7;

/// A file with no format, which threads read or write in order with direct I/O.
struct Plain {
    file: File,
    memory: Buffer,
}

impl Plain {
    /// `None` where direct I/O is refused.
    fn new(bench: &Bench, path: &Path, bytes: u64) -> Result<Option<Self>> {
        let created = File::create_new(path)?;
        let opened = File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path);
        fs::remove_file(path)?;
        let Ok(file) = opened else { return Ok(None) };
        // Only to match the block file; the first write below allocates what this does not.
        _ = rustix::fs::fallocate(&created, rustix::fs::FallocateFlags::empty(), 0, bytes);
        let mut plain = Self { file, memory: bench.context.allocate(bytes, Tier::System, &Default::default())? };
        fastrand::fill(plain.split().1);
        plain.time(true, (SIZES[1], DEPTHS[1]))?;
        Ok(Some(plain))
    }

    fn split(&mut self) -> (&File, &mut [u8]) {
        // SAFETY: the buffer is host memory of this size, which nothing else uses.
        (&self.file, unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr(), self.memory.bytes() as usize) })
    }

    fn time(&mut self, writes: bool, (size, depth): (usize, usize)) -> Result<f64> {
        let (file, memory) = self.split();
        let requests = Mutex::new((0..).step_by(size).zip(memory.chunks_mut(size)));
        let next = || requests.lock().ok()?.next();
        let serve = || {
            std::iter::from_fn(next).try_for_each(|(at, bytes)| {
                if writes { file.write_all_at(bytes, at) } else { file.read_exact_at(bytes, at) }
            })
        };
        once(|| {
            std::thread::scope(|scope| {
                let threads: Vec<_> = (0..depth).map(|_| scope.spawn(serve)).collect();
                threads
                    .into_iter()
                    .try_for_each(|thread| -> Result { Ok(thread.join().map_err(|_| "a thread panicked")??) })
            })?;
            Ok(if writes { file.sync_data() } else { Ok(()) }?)
        })
    }

    /// The fastest sizes and depths.
    fn sweep(&mut self, writes: bool) -> Result<Vec<(usize, usize)>> {
        let mut timed = Vec::new();
        for setting in SIZES.into_iter().flat_map(|size| DEPTHS.map(|depth| (size, depth))) {
            timed.push((self.time(writes, setting)?, setting));
        }
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(timed.into_iter().take(FINALISTS).map(|(_, setting)| setting).collect())
    }
}

/// `TMPDIR` if it is set, and otherwise the usual place that is on a disk.
pub fn folder() -> PathBuf {
    let is_disk = |folder: &&str| rustix::fs::statfs(*folder).is_ok_and(|found| found.f_type != libc::TMPFS_MAGIC);
    let usual = ["/tmp", "/var/tmp"].into_iter().find(is_disk).filter(|_| std::env::var_os("TMPDIR").is_none());
    usual.map_or_else(std::env::temp_dir, PathBuf::from)
}

fn measure(bench: &Bench, case: &str, tier: Tier, writes: bool) -> Result<Vec<Line>> {
    let (context, folder) = (&bench.context, folder());
    let (src, dst) = (bench.pool(LAYER_SEPARATE, tier)?, bench.pool(LAYER_SEPARATE, tier)?);
    let path = folder.join(format!("kvferry-bench-{}", std::process::id()));
    let file = BlockFile::create(&path, src.cache.layout(), &Default::default())?;
    let cached = File::open(&path);
    // With no name, the file is gone however the run ends.
    fs::remove_file(&path)?;
    let (cached, mut ids) = (cached?, src.ids.clone());
    fastrand::Rng::with_seed(0).shuffle(&mut ids);
    let copy =
        |src, dst| context.submit(&[CacheCopy::new(src, dst)], Order::Unordered, &Default::default())?.wait(None);
    let write = || once(|| Ok(copy(src.side(), Side::blocks(&file, &ids)).and_then(|()| file.flush())?));
    let read = || {
        dst.poison()?;
        rustix::fs::fadvise(&cached, 0, None, rustix::fs::Advice::DontNeed)?;
        once(|| Ok(copy(Side::blocks(&file, &ids), dst.side())?))
    };

    let counts =
        || [Counter::BufferedIoBytes, Counter::ThreadIoFallbacks].map(|counter| context.counter(counter, None));
    let before = counts();
    src.randomize()?;
    write().and_then(|_| read())?;
    if writes {
        src.randomize()?;
    }
    let plain = if counts()[0] == before[0] { Some(path.as_path()) } else { None };
    let (seconds, best) = race(bench, plain, src.payload(), writes, || if writes { write() } else { read() })?;
    if writes {
        read()?;
    }

    let line = beside_the_disk(case, src.payload(), seconds, best.filter(|_| counts()[0] == before[0]));
    let line = Line { wrong_bytes: dst.wrong_bytes(&src)?, ..line };
    Ok(vec![line.note("folder", folder.to_string_lossy()).note("io_uring", counts()[1] == before[1])])
}

/// The seconds of the best plain direct I/O, with its request size and depth.
pub type Best = (f64, (usize, usize));

/// Times `ours` in turn with plain direct I/O of `bytes` in a new file at `plain`, if that is given and allowed.
pub fn race(
    bench: &Bench,
    plain: Option<&Path>,
    bytes: u64,
    writes: bool,
    mut ours: impl FnMut() -> Result<f64>,
) -> Result<(f64, Option<Best>)> {
    let mut plain = plain.map(|path| Plain::new(bench, path, bytes)).transpose()?.flatten();
    let finalists = plain.as_mut().map_or(Ok(Vec::new()), |plain| plain.sweep(writes))?;
    let (mut own, mut limits) = (Vec::new(), vec![Vec::new(); finalists.len()]);
    for _ in 0..ROUNDS {
        own.push(ours()?);
        if let Some(plain) = &mut plain {
            for (&setting, seconds) in finalists.iter().zip(&mut limits) {
                seconds.push(plain.time(writes, setting)?);
            }
        }
    }
    Ok((middle(own), limits.into_iter().map(middle).zip(finalists).min_by(|a, b| a.0.total_cmp(&b.0))))
}

pub fn beside_the_disk(case: &str, bytes: u64, seconds: f64, best: Option<Best>) -> Line {
    let line = Line::new(case, bytes, seconds, best.map_or(f64::NAN, |best| best.0), 0);
    match best {
        Some((_, (size, depth))) => line.note("limit_request_bytes", size).note("limit_depth", depth),
        None => Line { limit_gbps: None, ratio: None, ..line }.note("fallback", "direct I/O was refused"),
    }
}
