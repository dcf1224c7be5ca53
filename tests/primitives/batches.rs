//! Batches of pointer pairs, in every mode and on every kind of stream.

use std::ptr::null;

use kvferry::raw::{BatchMode, CopyKind, Pairs};
use kvferry::{BorrowOptions, Buffer, DriverInfo, ErrorKind, Result, Stream, Tier, Transfer};

use crate::rig::{POISON, Rig, assert_fails, assert_refused, assert_same, cu, options, random_bytes};

pub const MODES: [BatchMode; 5] =
    [BatchMode::Auto, BatchMode::BatchOrSingle, BatchMode::Single, BatchMode::BatchOnly, BatchMode::Kernel];

/// The modes that this driver can serve.
fn served_modes() -> impl Iterator<Item = BatchMode> {
    let batch_copy = DriverInfo::query().unwrap().batch_copy;
    if !batch_copy {
        println!("skipped for BatchOnly: the driver has no batch call");
    }
    MODES.into_iter().filter(move |&mode| batch_copy || mode != BatchMode::BatchOnly)
}

/// Pairs between two buffers, with what the poisoned destination must hold afterwards.
pub struct Scatter {
    pub from: Buffer,
    pub to: Buffer,
    pub src: Vec<u64>,
    pub dst: Vec<u64>,
    pub sizes: Vec<u64>,
    pub expected: Vec<u8>,
}

impl Scatter {
    /// Each pair starts at a random multiple of `grain`, and the destinations are shuffled.
    pub fn new(rig: &Rig, tiers: [Tier; 2], sizes: &[u64], grain: u64, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let room = sizes.iter().map(|size| size + 48).sum::<u64>() as usize;
        let (bytes, mut expected) = (random_bytes(seed, room), vec![POISON; room]);
        let (from, to) = (rig.holding(tiers[0], &bytes), rig.holding(tiers[1], &expected));
        let (mut src, mut dst, mut order) =
            (vec![0; sizes.len()], vec![0; sizes.len()], Vec::from_iter(0..sizes.len()));
        rng.shuffle(&mut order);
        let mut end = 0u64;
        for index in order {
            let size = sizes[index];
            let (read, write) =
                (rng.u64(0..room as u64 - size) / grain * grain, (end + rng.u64(0..16)).next_multiple_of(grain));
            expected[write as usize..][..size as usize].copy_from_slice(&bytes[read as usize..][..size as usize]);
            (src[index], dst[index], end) = (from.as_ptr() as u64 + read, to.as_ptr() as u64 + write, write + size);
        }
        Self { from, to, src, dst, sizes: sizes.to_vec(), expected }
    }

    /// As host arrays, with one size where all are equal.
    pub fn pairs(&self) -> Pairs {
        let even = self.sizes.iter().all(|&size| size == self.sizes[0]);
        let (sizes, size) = if even { (null(), self.sizes[0]) } else { (self.sizes.as_ptr(), 0) };
        let (src, dst, count) = (self.src.as_ptr().cast(), self.dst.as_ptr().cast(), self.src.len() as u64);
        with!(Pairs::new(src, dst, count, size), sizes = sizes)
    }

    /// As tables, with the buffers that hold them.
    fn tables(&self, rig: &Rig, tier: Tier) -> (Pairs, [Buffer; 3]) {
        let (host, tables) =
            (self.pairs(), [&self.src, &self.dst, &self.sizes].map(|entries| rig.table(tier, entries)));
        let sizes = if host.sizes.is_null() { null() } else { tables[2].as_ptr().cast() };
        (
            with!(
                host,
                src = tables[0].as_ptr().cast(),
                dst = tables[1].as_ptr().cast(),
                sizes = sizes,
                on_device = true
            ),
            tables,
        )
    }

    #[track_caller]
    pub fn assert_arrived(&self, rig: &Rig, what: impl std::fmt::Debug) {
        assert_same(&rig.read(&self.to), &self.expected, what);
    }

    #[track_caller]
    pub fn assert_untouched(&self, rig: &Rig) {
        assert_same(&rig.read(&self.to), &vec![POISON; self.expected.len()], "the destination of a refused batch");
    }
}

pub fn queue(rig: &Rig, pairs: &Pairs, mode: BatchMode, stream: Stream) -> Result<Transfer> {
    // SAFETY: every caller keeps its arrays and buffers until the stream is done, or expects a refusal.
    unsafe { rig.context.copy_batch(pairs, mode, stream, &options()) }
}

const WAYS: [[Tier; 2]; 4] = [
    [Tier::Pinned, Tier::Device],
    [Tier::Device, Tier::Pinned],
    [Tier::Device, Tier::Device],
    [Tier::Pinned, Tier::Pinned],
];
const UNEVEN: [u64; 12] = [1, 0, 15, 16, 17, 4095, 4096, 0, 4097, 31, 20_001, 132];

#[test]
fn each_mode_copies_on_the_legacy_per_thread_and_created_streams() {
    let Some(rig) = Rig::gpu() else { return };
    for (seed, (mode, tiers)) in (0..).zip(served_modes().flat_map(|mode| WAYS.map(|tiers| (mode, tiers)))) {
        for (stream, handle) in rig.streams() {
            for (sizes, grain) in [(&[8; 8][..], 8), (&UNEVEN, 1)] {
                let scatter = Scatter::new(&rig, tiers, sizes, grain, seed);
                drop(queue(&rig, &scatter.pairs(), mode, stream).unwrap());
                cu!("cuStreamSynchronize", handle);
                scatter.assert_arrived(&rig, (seed, mode, tiers, stream));
            }
        }
    }
}

#[test]
fn a_batch_runs_between_the_work_before_it_and_after_it() {
    let Some(rig) = Rig::gpu() else { return };
    const BYTES: usize = 16 << 20;
    let (src, dst, out) =
        (rig.poisoned(Tier::Device, BYTES), rig.poisoned(Tier::Device, 64), rig.poisoned(Tier::Pinned, 64));
    for (value, (mode, (stream, handle))) in
        (1u8..).zip(served_modes().flat_map(|mode| rig.streams().map(|stream| (mode, stream))))
    {
        let from = [BYTES - 32, BYTES - 64].map(|at| src.as_ptr().wrapping_add(at).cast_const());
        let to = [0, 32].map(|at| dst.as_ptr().wrapping_add(at));
        let pairs = with!(Pairs::new(from.as_ptr(), to.as_ptr(), 2, 32), kind = CopyKind::DeviceToDevice);
        cu!("cuMemsetD8Async", src.as_ptr(), value, BYTES, handle);
        drop(queue(&rig, &pairs, mode, stream).unwrap());
        cu!("cuMemcpyAsync", out.as_ptr(), dst.as_ptr(), 64, handle);
        cu!("cuStreamSynchronize", handle);
        assert_eq!(rig.read(&out), [value; 64], "{mode:?} on {stream:?}");
    }
}

#[test]
fn the_kernel_takes_any_alignment_size_and_count_from_arrays_and_tables() {
    let Some(rig) = Rig::gpu() else { return };
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let sizes: Vec<_> = match seed % 5 {
            0 => vec![rng.u64(1..300_000)],
            1 => vec![rng.u64(1..9000); rng.usize(2..40)],
            2 => (0..rng.usize(500..1300)).map(|_| rng.u64(0..40)).collect(),
            3 => (0..70).map(|index| if index == 33 { 200_001 } else { rng.u64(0..3) }).collect(),
            _ => (0..64).map(|_| rng.u64(0..9000)).collect(),
        };
        let (tiers, grain) = (WAYS[rng.usize(0..4)], 1 << rng.u32(0..5));
        for place in [None, Some(Tier::Device), Some(Tier::Pinned)] {
            let scatter = Scatter::new(&rig, tiers, &sizes, grain, seed);
            let tables = place.map(|tier| scatter.tables(&rig, tier));
            let pairs = tables.as_ref().map_or(scatter.pairs(), |tables| tables.0);
            queue(&rig, &pairs, BatchMode::Kernel, rig.stream()).unwrap().wait(None).unwrap();
            scatter.assert_arrived(&rig, ("seed", seed, place));
        }
    }
}

#[test]
fn one_batch_mixes_directions_and_its_arrays_are_free_at_once() {
    let Some(rig) = Rig::gpu() else { return };
    for mode in served_modes() {
        let parts = WAYS.map(|tiers| Scatter::new(&rig, tiers, &UNEVEN, 1, 4));
        let column = |field: fn(&Scatter) -> &Vec<u64>| parts.iter().flat_map(field).copied().collect::<Vec<_>>();
        let mut columns = [column(|part| &part.src), column(|part| &part.dst), column(|part| &part.sizes)];
        let [src, dst, sizes] = columns.each_ref().map(Vec::as_ptr);
        let pairs =
            with!(parts[0].pairs(), src = src.cast(), dst = dst.cast(), sizes = sizes, count = columns[0].len() as u64);
        let transfer = queue(&rig, &pairs, mode, rig.stream()).unwrap();
        columns.iter_mut().for_each(|column| column.fill(0));
        transfer.wait(None).unwrap();
        assert_eq!(transfer.statuses(0).unwrap(), [None; 48]);
        parts.iter().for_each(|part| part.assert_arrived(&rig, mode));
    }
}

#[test]
fn pageable_memory_goes_through_the_driver_and_is_refused_by_the_kernel() {
    let Some(rig) = Rig::gpu() else { return };
    for tiers in [[Tier::System, Tier::Device], [Tier::Device, Tier::System]] {
        for mode in served_modes() {
            let scatter = Scatter::new(&rig, tiers, &UNEVEN, 1, 5);
            let queued = queue(&rig, &scatter.pairs(), mode, rig.stream());
            if mode == BatchMode::Kernel {
                assert_fails(queued, ErrorKind::Unsupported, "pair 0 has a side that is not device or pinned");
                scatter.assert_untouched(&rig);
            } else {
                queued.unwrap().wait(None).unwrap();
                scatter.assert_arrived(&rig, (mode, tiers));
            }
        }
    }
}

#[test]
fn pairs_may_cross_the_seams_of_memory_pinned_in_pieces() {
    let Some(rig) = Rig::gpu() else { return };
    for mode in served_modes() {
        let scatter = Scatter::new(&rig, [Tier::System, Tier::Device], &[41_984; 6], 1, 6);
        let mut pin = BorrowOptions::default();
        (pin.register, pin.register_piece_bytes) = (true, 64 << 10);
        // SAFETY: the scatter's buffer outlives the borrow.
        let _pinned = unsafe { rig.context.borrow(scatter.from.as_ptr(), scatter.from.bytes(), pin) }.unwrap();
        queue(&rig, &scatter.pairs(), mode, rig.stream()).unwrap().wait(None).unwrap();
        scatter.assert_arrived(&rig, mode);
    }
}

#[test]
fn a_captured_batch_copies_the_new_bytes_at_each_replay() {
    let Some(rig) = Rig::gpu() else { return };
    for mode in MODES.into_iter().filter(|&mode| mode != BatchMode::BatchOnly) {
        let scatter = Scatter::new(&rig, WAYS[0], &UNEVEN, 1, 7);
        let record = || {
            assert_fails(
                queue(&rig, &scatter.pairs(), BatchMode::BatchOnly, rig.stream()),
                ErrorKind::Unsupported,
                "captured",
            );
            drop(queue(&rig, &scatter.pairs(), mode, rig.stream()).unwrap());
        };
        rig.replay(record, |turn, launch| {
            // This would take the captured batch's tables, had they gone back to the pool.
            let other = Scatter::new(&rig, WAYS[0], &UNEVEN[3..], 1, turn);
            queue(&rig, &other.pairs(), BatchMode::Kernel, rig.stream()).unwrap().wait(None).unwrap();
            rig.write(&scatter.from, &vec![turn as u8; scatter.expected.len()]);
            launch();
            let copied = rig.read(&scatter.to).iter().filter(|&&byte| byte == turn as u8).count() as u64;
            assert_eq!(copied, UNEVEN.iter().sum::<u64>(), "{mode:?}, replay {turn}");
        });
    }
}

/// The context has no GPU, so any use of the stream or of the driver would be an error.
#[test]
fn empty_batches_succeed_without_the_driver() {
    let rig = Rig::host();
    let none = Pairs::new(null(), null(), 0, 0);
    for pairs in [
        with!(none, size = 8),
        with!(none, count = 8, on_device = true),
        with!(none, count = 2, sizes = [0, 0].as_ptr()),
    ] {
        for mode in MODES {
            assert!(queue(&rig, &pairs, mode, Stream::LEGACY).unwrap().poll().unwrap());
        }
    }
    assert_fails(
        queue(&rig, &with!(none, size = 8, count = 1), BatchMode::Auto, Stream::LEGACY),
        ErrorKind::NoGpu,
        "GPU",
    );
}

#[test]
fn a_bad_last_pair_refuses_the_whole_batch() {
    let Some(rig) = Rig::gpu() else { return };
    type Spoil = fn(&mut Scatter);
    let faults: [(Spoil, &str); 6] = [
        (|all| all.src[3] = 0, "src[3]: the pointer is NULL"),
        (|all| all.dst[3] = 0, "dst[3]: the pointer is NULL"),
        (|all| all.dst[3] = all.dst[0] + 63, "overlaps dst["),
        (|all| all.src[3] = all.dst[1] + 63, "overlaps dst["),
        (|all| all.sizes[3] = u64::MAX, "src[3]: size is 18446744073709551615"),
        (|all| all.dst[3] = all.to.as_ptr() as u64 + all.to.bytes() - 63, "dst[3]: the 64 bytes at"),
    ];
    for (mode, (spoil, words)) in MODES.into_iter().flat_map(|mode| faults.map(|fault| (mode, fault))) {
        let mut scatter = Scatter::new(&rig, WAYS[0], &[64, 64, 704, 64], 16, 8);
        spoil(&mut scatter);
        assert_refused(queue(&rig, &scatter.pairs(), mode, rig.stream()), words);
        scatter.assert_untouched(&rig);
    }
}

#[test]
fn bad_arrays_and_counts_are_refused_by_name() {
    let Some(rig) = Rig::gpu() else { return };
    let scatter = Scatter::new(&rig, WAYS[0], &UNEVEN, 1, 9);
    let (host, (tables, _held)) = (scatter.pairs(), scatter.tables(&rig, Tier::Device));
    for (pairs, words) in [
        (with!(host, src = null()), "src is NULL"),
        (with!(tables, dst = null()), "dst: the pointer is NULL"),
        (with!(host, dst = host.dst.wrapping_byte_add(1)), "not aligned"),
        (with!(tables, src = tables.src.wrapping_byte_add(4)), "not aligned"),
        (with!(host, size = 4), "size is 4 and sizes is given too"),
        (with!(host, count = u64::MAX), "count is 18446744073709551615"),
        (with!(tables, sizes = null(), size = 1 << 62), "overflows"),
        (with!(tables, count = 1 << 24), "leave their device allocation"),
        (with!(host, on_device = true), "src: the GPU cannot read the table"),
        (with!(host, kind = CopyKind::DeviceToHost), "pair 0: kind is device to host"),
    ] {
        assert_refused(queue(&rig, &pairs, BatchMode::Auto, rig.stream()), words);
    }
    assert_refused(
        queue(&rig, &with!(host, src = tables.src), BatchMode::Auto, rig.stream()),
        "a table on the device?",
    );
    assert_fails(queue(&rig, &tables, BatchMode::Single, rig.stream()), ErrorKind::Unsupported, "only the kernel");
    scatter.assert_untouched(&rig);
}
