//! Block files, and caches in a caller's descriptor.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;

use kvferry::blockfile::{BlockFile, BlockState, CreateOptions};
use kvferry::{CacheCopy, Order, Result, Side, Tier};

use super::{EXTENTS, End, List, TIERS, judge, slowly};
use crate::common::pool::{Pool, run, submit};
use crate::common::rig::PATIENCE;
use crate::faults::system::NO_IO_URING;
use crate::support::{Pair, UNIVERSAL};
use crate::sweep::Trial;

const BOTH: &[i64] = &[0, 1];

pub fn add(list: &mut List) {
    list.add("replacing a file", replace);
    list.add("opening, listing, discarding and closing a file", maintain);
    for (&tier, (way, refused)) in
        TIERS.iter().flat_map(|tier| [(tier, ("io_uring", false)), (tier, ("threads", true))])
    {
        let mut add = |what: &str, workload: fn(&Trial<'_>, Tier) -> Result<()>| {
            list.add(format!("{what} {tier} memory, with {way}"), move |trial| {
                NO_IO_URING.store(refused, SeqCst);
                let result = workload(trial, tier);
                NO_IO_URING.store(false, SeqCst);
                result
            });
        };
        add("a file written from", write);
        add("a file read into", read);
        if tier != Tier::Pinned {
            add("a file copied through a descriptor into", relay);
        }
    }
}

/// A closed file that holds both blocks of a pool.
struct Stored {
    folder: tempfile::TempDir,
    path: PathBuf,
}

impl Stored {
    fn new(trial: &Trial<'_>, pool: &Pool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cache.kvf");
        let file = BlockFile::create(&path, pool.cache.layout(), &Default::default()).unwrap();
        run(&trial.bench, pool.blocks(BOTH), Side::blocks(&file, BOTH)).unwrap();
        Self { folder, path }
    }

    fn open(&self) -> Result<BlockFile> {
        BlockFile::open(&self.path, &Default::default())
    }

    /// Each block's checksum, unless the file refuses to give it. Opening also shows that no lock was left.
    fn sums(&self, trial: &Trial<'_>) -> [Option<u64>; 2] {
        let file = self.open().unwrap();
        [0, 1].map(|id| trial.bench.checksum(&Side::blocks(&file, &[id]), Order::Unordered).ok().map(|sums| sums[0]))
    }
}

fn noise(trial: &Trial<'_>, tier: Tier) -> (Pool, [Option<u64>; 2]) {
    let pool = Pool::dense(&trial.bench, tier, UNIVERSAL, EXTENTS);
    let sums = trial.bench.checksum(&pool.blocks(BOTH), Order::Unordered).unwrap();
    (pool, [Some(sums[0]), Some(sums[1])])
}

fn replace(trial: &Trial<'_>) -> Result<()> {
    let (pool, old) = noise(trial, Tier::System);
    let (stored, mut options) = (Stored::new(trial, &pool), CreateOptions::default());
    options.overwrite = true;
    let created = trial.risk(|_| BlockFile::create(&stored.path, pool.cache.layout(), &options).map(drop));
    assert_eq!(stored.sums(trial), if created.is_ok() { [None; 2] } else { old }, "{created:?}");
    assert_eq!(stored.folder.path().read_dir().unwrap().count(), 1, "a draft was left: {created:?}");
    created
}

fn maintain(trial: &Trial<'_>) -> Result<()> {
    let (pool, old) = noise(trial, Tier::System);
    let stored = Stored::new(trial, &pool);
    let states = trial.risk(|_| {
        let file = stored.open()?;
        file.discard(&[0])?;
        let states = file.list(0..2)?;
        file.close(PATIENCE).map(|()| states)
    });
    let [first, second] = stored.sums(trial);
    assert!(second == old[1] && (first.is_none() || first == old[0] && states.is_err()), "{states:?}");
    states.map(|states| assert_eq!(states, [BlockState::Empty, BlockState::Complete(None)]))
}

/// A block that did not arrive reads as its old or its new bytes, or not at all.
fn write(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let ((before, old), (pool, new)) = (noise(trial, Tier::System), noise(trial, tier));
    let stored = Stored::new(trial, &before);
    let (file, mut closed) = (stored.open().unwrap(), Ok(()));
    let copies = [CacheCopy::new(pool.blocks(BOTH), Side::blocks(&file, BOTH))];
    let end = slowly(|| {
        trial.risk(|context| {
            let end = submit(context, &copies, Order::Unordered).map(|transfer| End::of(&transfer, 1));
            closed = file.close(PATIENCE);
            end
        })
    });
    drop(file);
    for (block, found) in stored.sums(trial).into_iter().enumerate() {
        match &end {
            Err(error) => assert_eq!(found, old[block], "{error}"),
            Ok(end) if end.statuses[block].is_none() => assert_eq!(found, new[block]),
            Ok(end) => assert!([old[block], new[block], None].contains(&found), "{:?}", end.result),
        }
    }
    end?.result.and(closed)
}

fn read(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let mut pair = Pair::new(&trial.bench, [Tier::System, tier], EXTENTS);
    let stored = Stored::new(trial, &pair.src);
    let file = stored.open().unwrap();
    let copies = [CacheCopy::new(Side::blocks(&file, BOTH), pair.sides().1)];
    let end = slowly(|| trial.risk(|context| Ok(End::of(&submit(context, &copies, Order::Unordered)?, 1))));
    judge(&mut pair, end)
}

fn relay(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let mut pair = Pair::new(&trial.bench, [Tier::System, tier], EXTENTS);
    let (stored, plain) = (Stored::new(trial, &pair.src), tempfile::tempfile().unwrap());
    plain.set_len(1 << 16).unwrap();
    let file = stored.open().unwrap();
    let end = trial.risk(|context| {
        let between = BlockFile::from_descriptor(plain.as_fd(), 100, pair.dst.cache.layout())?;
        run(context, Side::blocks(&file, BOTH), Side::blocks(&between, BOTH))?;
        Ok(End::of(
            &submit(context, &[CacheCopy::new(Side::blocks(&between, BOTH), pair.sides().1)], Order::Unordered)?,
            1,
        ))
    });
    judge(&mut pair, end)
}
