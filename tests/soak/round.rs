//! One round of one thread: blocks go from a source to a destination, perhaps by way of a third cache.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::mpsc;

use fastrand::Rng;
use kvferry::blockfile::BlockFile;
use kvferry::{BorrowOptions, Cache, Context, Tier};

use crate::common::cases::{one_in, one_of};
use crate::common::oracle::{BLOCK, Pick, Shape, each_row};
use crate::common::pool::{Pool, assert_same, layout_of};
use crate::common::rig::tiers;
use crate::flight::{End, fly};
use crate::world::{Destination, LAYOUTS, PATIENCE, Seat, Size, file_layout};

#[derive(Default)]
pub struct Tally {
    pub rounds: u64,
    pub transfers: u64,
    pub cancelled: u64,
    checked_bytes: u64,
    by_tiers: BTreeMap<[u32; 2], u64>,
}

impl Tally {
    pub fn count_transfer(&mut self, tiers: [Tier; 2]) {
        self.transfers += 1;
        *self.by_tiers.entry(tiers.map(|tier| tier as u32)).or_default() += 1;
    }

    /// Every pair of tiers took part, but for file to file, and cancels took effect.
    pub fn check_coverage(&self) {
        assert_eq!(self.by_tiers.len(), (tiers().len() + 1).pow(2) - 1, "{:?}", self.by_tiers);
        assert!(0 < self.cancelled && self.cancelled < self.transfers);
    }
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |mut sum, tally| {
            sum.rounds += tally.rounds;
            sum.transfers += tally.transfers;
            sum.cancelled += tally.cancelled;
            sum.checked_bytes += tally.checked_bytes;
            tally.by_tiers.into_iter().for_each(|(tiers, count)| *sum.by_tiers.entry(tiers).or_default() += count);
            sum
        })
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { transfers, cancelled, .. }, pairs) = (self, self.by_tiers.len());
        let mebibytes = self.checked_bytes >> 20;
        write!(
            f,
            "{transfers} transfers between {pairs} pairs of tiers, {cancelled} cut short, {mebibytes} MiB checked"
        )
    }
}

/// Another cache over a pool's memory, and what tells of its release.
fn lend(context: &Context, pool: &Pool) -> (Cache, mpsc::Receiver<()>) {
    let pointers: Vec<_> = pool.starts.iter().map(|&start| pool.memory.as_ptr().wrapping_add(start as usize)).collect();
    let ((release, released), memory) = (mpsc::channel(), pool.memory.clone());
    let mut options = BorrowOptions::default();
    options.release = Some(Box::new(move || {
        drop(memory);
        _ = release.send(());
    }));
    // SAFETY: the callback keeps the memory.
    (unsafe { Cache::borrow(context, pool.cache.layout(), &pointers, pool.shape.span(), options) }.unwrap(), released)
}

/// A cache to pass through, if any, and its first block. A new one is freed by the transfer that reads it.
fn stopover(
    seat: &Seat<'_>,
    context: &Context,
    size: &Size,
    owner: &Destination,
    rng: &mut Rng,
) -> Option<(Cache, i64)> {
    match rng.u32(..24) {
        0..8 => Some((size.file.clone().into(), owner.first_in_file)),
        8..10 => {
            let layout = layout_of(&Shape::dense(one_of(rng, &LAYOUTS), 2, size.extents));
            Some((Cache::allocate(context, &layout, one_of(rng, tiers()), &Default::default()).unwrap(), 0))
        }
        10 => {
            let path = seat.world.folder.path().join(format!("{:x}", rng.u64(..)));
            let layout = file_layout(size.extents, size.extents[BLOCK]);
            let file = BlockFile::create(&path, &layout, &Default::default()).unwrap();
            std::fs::remove_file(path).unwrap();
            Some((file.into(), 0))
        }
        _ => None,
    }
}

/// Compares all of `dst`, canaries too, with the oracle. Only the blocks that did not arrive may hold anything.
fn check(src: &Pool, dst: &mut Pool, ids: [&[i64]; 2], arrived: &[bool]) {
    let (picks, found) = (ids.map(|ids| Pick::blocks(ids.iter().copied())), dst.contents());
    dst.expect_where(src, &picks, |position| arrived[position]);
    let lost = Pick::blocks(ids[1].iter().zip(arrived).filter(|(_, arrived)| !**arrived).map(|(&id, _)| id));
    let row_bytes = dst.shape.row().len() * dst.shape.element as usize;
    each_row((&dst.shape, &lost), (&dst.shape, &lost), |row| {
        let start = (dst.starts[row.dst.0] + row.dst.1) as usize;
        dst.mirror[start..start + row_bytes].copy_from_slice(&found[start..start + row_bytes]);
    });
    assert_same(&found, &dst.mirror, format_args!("{:?} to {:?}, {ids:?}, {arrived:?}", src.cache, dst.cache));
}

pub fn play(seat: &mut Seat<'_>, rng: &mut Rng) {
    let (world, (size, mut destination)) = (seat.world, seat.world.take(rng));
    let (source, blocks) = (&size.sources[rng.usize(..size.sources.len())], size.extents[BLOCK] as i64);
    let count = if rng.bool() { blocks } else { rng.i64(1..=blocks) } as usize;
    let mut distinct = || {
        let mut ids: Vec<_> = (0..blocks).collect();
        rng.shuffle(&mut ids);
        ids.truncate(count);
        ids
    };
    let (mut between, mut to) = (distinct(), distinct());
    let mut from: Vec<_> = (0..count).map(|_| rng.i64(0..blocks)).collect();
    let tags = vec![rng.u64(..); count];

    let context = world.context(rng);
    let src = match stopover(seat, &context, size, &destination, rng) {
        None => End { cache: source.cache.clone(), ids: &from, tags: &[] },
        Some((cache, first)) => {
            between.iter_mut().for_each(|id| *id += first);
            let src = End { cache: source.cache.clone(), ids: &from, tags: &[] };
            let arrived = fly(
                seat,
                world.context(rng),
                [src, End { cache: cache.clone(), ids: &between, tags: &tags }],
                None,
                rng,
            );
            for ids in [&mut from, &mut between, &mut to] {
                let mut arrived = arrived.iter();
                ids.retain(|_| arrived.next() == Some(&true));
            }
            End { cache, ids: &between, tags: &tags[..between.len()] }
        }
    };
    let arrived = if to.is_empty() {
        Vec::new()
    } else if one_in(rng, 4) {
        let (cache, released) = lend(&context, &destination.pool);
        let await_release = || released.recv_timeout(PATIENCE).expect("the destination was never released");
        let forget = rng.bool().then_some(&await_release as &dyn Fn());
        let arrived = fly(seat, context, [src, End { cache, ids: &to, tags: &[] }], forget, rng);
        assert!(forget.is_some() || released.try_recv().is_ok(), "the end came before the release");
        arrived
    } else {
        fly(seat, context, [src, End { cache: destination.pool.cache.clone(), ids: &to, tags: &[] }], None, rng)
    };
    check(source, &mut destination.pool, [&from, &to], &arrived);
    seat.tally.checked_bytes += destination.pool.memory.bytes();
    seat.tally.rounds += 1;
    size.put_back(destination);
}
