//! Fills, verifies and checksums: jobs with one real side, and a virtual one whose addresses are logical.

use std::sync::Arc;
use std::time::Duration;

use super::cache::Cache;
use super::context::Context;
use super::request::{Order, Request, Side, TransferOptions};
use super::transfer::Transfer;
use crate::error::{Error, ErrorKind, Result, error, require, try_collect};
use crate::layout::{Axis, Layout, Stride};
use crate::memory::{AllocateOptions, Tier};
use crate::numeric::checksum::Sum;
use crate::numeric::pattern::Pattern;
use crate::plan::{Access, IdList, Selection, check_races};
use crate::steps::job::{Job, Memory, Op, Operand};
use crate::sync::Mutex;

const NAMES: [&str; 3] = ["", "blocks", "slots"];

/// Is asked, while a scan runs, whether to stop it.
type Interrupt<'a> = Option<&'a dyn Fn() -> bool>;
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// The layout in which an element's address is its place in `pattern`.
fn pattern_layout(real: &Layout, pattern: Pattern) -> Result<Layout> {
    if pattern != Pattern::Sequence {
        return Layout::dense(real.dtype(), &Axis::ALL.map(|axis| (axis, real.extent(axis))));
    }
    let mut strides: Vec<_> = real.strides().iter().copied().filter(|stride| !stride.axis.chooses_buffers()).collect();
    let mut order: Vec<_> = (0..strides.len()).rev().collect();
    order.sort_by_key(|&index| strides[index].bytes);
    let mut bytes = real.dtype().size();
    for index in order {
        strides[index].bytes = bytes;
        bytes *= strides[index].extent;
    }
    strides.extend([(Axis::Block, 1), (Axis::Layer, 1), (Axis::Kv, 0)].map(|(axis, bytes)| Stride {
        axis,
        extent: real.extent(axis),
        bytes,
    }));
    Layout::from_strides(&strides, real.dtype(), 0)
}

fn pattern_operand(real: &Selection, pattern: Pattern) -> Result<Operand> {
    Ok(Operand::new(Selection { layout: pattern_layout(&real.layout, pattern)?, ..real.clone() }, Memory::Virtual))
}

/// The window's own axes, dense and in logical order, with every block at address 0.
fn stream_operand(real: &Selection) -> Result<Operand> {
    let extent = |axis| if axis == Axis::Token { real.tokens_per_id() } else { real.window.count(axis) };
    let mut strides =
        Layout::dense(real.layout.dtype(), &Axis::INNER.map(|axis| (axis, extent(axis))))?.strides().to_vec();
    strides.push(Stride { axis: Axis::Block, extent: real.ids.len(), bytes: 0 });
    Ok(Operand::new(Selection::whole(Layout::from_strides(&strides, real.layout.dtype(), 0)?), Memory::Virtual))
}

/// `cache` is the one side of `job` that may have a backend.
fn request_on(cache: &Cache, job: Job) -> Request {
    Request { backend: cache.backend.clone(), ..Request::of(job) }
}

impl Context {
    /// Fills blocks, or ranges of them, with a pattern.
    pub fn fill(
        &self,
        dst: &Side<'_>,
        pattern: Pattern,
        order: Order,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        let submit = || {
            let real = dst.check(self.engine(), NAMES)?;
            dst.check_writable(&real.selection)?;
            if dst.cache.tier() == Tier::Remote {
                return Err(error!(Unsupported, "a remote cache cannot be filled; fill a local one and copy it there"));
            }
            check_races(vec![Access {
                placement: dst.cache.placement(),
                selection: &real.selection,
                copy: None,
                writes: true,
            }])?;
            // A constant needs no addresses, so the destination's own layout gives the longest runs.
            let constant = matches!(pattern, Pattern::Constant(_)) && !real.has_backend() && !real.is_packed();
            let src = if constant { real.clone() } else { pattern_operand(&real.selection, pattern)? };
            let mut batch = self.batch(order, options)?;
            batch.add(request_on(dst.cache, Job { op: Op::Fill(pattern), src, dst: real }))?;
            batch.submit()
        };
        submit().map_err(|error| error.labelled(options.label))
    }

    /// The checksum of each block, or of its layer, kv and head ranges. It waits for the result.
    ///
    /// The value is the same in every layout, tier and block id.
    pub fn checksum(&self, src: &Side<'_>, order: Order) -> Result<Vec<u64>> {
        self.checksum_until(src, order, None)
    }

    pub(crate) fn checksum_until(&self, src: &Side<'_>, order: Order, interrupt: Interrupt<'_>) -> Result<Vec<u64>> {
        let real = self.check_scanned(src, order)?;
        let length = real.selection.bytes() / real.selection.ids.len().max(1);
        let sums = self.scan(src.cache, &real, None, order, interrupt)?;
        try_collect(sums.into_iter().map(|sum| sum.finish(length)), "checksums")
    }

    /// Checks blocks against the pattern that they were filled with. It waits for the result.
    ///
    /// A difference is a `Corrupt` error that names the first wrong coordinate, in the order of the ids and then of
    /// layer, kv, token, head and dim.
    pub fn verify(&self, src: &Side<'_>, pattern: Pattern, order: Order) -> Result<()> {
        self.verify_until(src, pattern, order, None)
    }

    pub(crate) fn verify_until(
        &self,
        src: &Side<'_>,
        pattern: Pattern,
        order: Order,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let real = self.check_scanned(src, order)?;
        match self
            .scan(src.cache, &real, Some(pattern), order, interrupt)?
            .iter()
            .position(|sum| *sum != Sum::default())
        {
            None => Ok(()),
            Some(position) => {
                Err(self.first_difference(src.cache, real, pattern, position as u64).unwrap_or_else(|error| error))
            }
        }
    }

    fn check_scanned(&self, side: &Side<'_>, order: Order) -> Result<Operand> {
        require!(
            !side.slots && side.ranges[Axis::Token.index() - 1].is_none(),
            "a checksum or a verify covers all the tokens of a block; give block ids and no token range"
        );
        let engine = self.engine();
        let mut real = side.check(engine, NAMES)?;
        if real.selection.bytes() == 0 {
            return Ok(real);
        }
        if let Some(stream) = order.stream() {
            engine.enter()?.refuse_capture(stream, "a call that returns a result")?;
        }
        if real.selection.ids.on_device() {
            let fetched = engine.fetch_ids(&engine.enter()?, &real.selection.ids, order.stream())?.unwrap_or_default();
            real.selection.ids =
                IdList::checked(fetched.into_iter(), real.layout().extent(Axis::Block), "blocks", "blocks")?;
        }
        Ok(real)
    }

    fn scan(
        &self,
        cache: &Cache,
        real: &Operand,
        pattern: Option<Pattern>,
        order: Order,
        interrupt: Interrupt<'_>,
    ) -> Result<Vec<Sum>> {
        let selection = &real.selection;
        let totals =
            Arc::new(Mutex::new(try_collect((0..selection.ids.len() as usize).map(|_| Sum::default()), "totals")?));
        if selection.bytes() > 0 {
            let dst =
                pattern.map_or_else(|| stream_operand(selection), |pattern| pattern_operand(selection, pattern))?;
            let order = match (order, cache.tier()) {
                // On the caller's stream, host threads would hold the submit, where nothing can interrupt it.
                (Order::On(stream), Tier::System | Tier::File | Tier::Remote) => Order::After(stream),
                (Order::On(stream), _) if real.is_packed() => Order::After(stream),
                _ => order,
            };
            let job = Job { op: Op::Scan { pattern, totals: totals.clone() }, src: real.clone(), dst };
            self.run_request(request_on(cache, job), order, interrupt)?;
        }
        Ok(std::mem::take(&mut totals.lock()))
    }

    fn run_request(&self, request: Request, order: Order, interrupt: Interrupt<'_>) -> Result<()> {
        let options = TransferOptions::default();
        let mut batch = self.batch(order, &options)?;
        batch.add(request)?;
        let transfer = batch.submit()?;
        loop {
            match transfer.wait(interrupt.map(|_| INTERRUPT_PERIOD)) {
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                end => return end,
            }
            if interrupt.is_some_and(|interrupt| interrupt()) {
                transfer.cancel()?;
                _ = transfer.wait(None);
                return Err(error!(Cancelled, "the caller interrupted the reading of the blocks"));
            }
        }
    }

    /// Brings the one wrong block into host memory in logical order, and looks for the byte.
    fn first_difference(&self, cache: &Cache, mut real: Operand, pattern: Pattern, position: u64) -> Result<Error> {
        let (expected, block) = (pattern_layout(real.layout(), pattern)?, real.selection.ids.get(position));
        let (tokens, size) = (real.selection.tokens_per_id(), real.layout().dtype().size());
        let window = real.selection.window.with(Axis::Token, position * tokens..(position + 1) * tokens);
        real.selection.window = window;
        let dense = Layout::dense(real.layout().dtype(), &Axis::INNER.map(|axis| (axis, window.count(axis))))?;
        let fetched = Cache::allocate(self, &dense, Tier::System, &AllocateOptions::default())?;
        let dst = Operand::new(Selection::whole(dense.clone()), Memory::Cache(fetched.bound.clone()));
        self.run_request(request_on(cache, Job { op: Op::Copy, src: real, dst }), Order::Unordered, None)?;
        // SAFETY: the cache is one host buffer of this size, and the copy into it has ended.
        let bytes = unsafe { std::slice::from_raw_parts(fetched.locate(0, 0, 0)?, dense.buffer_bytes() as usize) };
        for (offset, &found) in (0u64..).zip(bytes) {
            let at = Axis::INNER.map(|axis| {
                let start = if axis == Axis::Token { 0 } else { window.start(axis) };
                start + offset.checked_div(dense.map(axis).low.bytes).unwrap_or(0) % window.count(axis)
            });
            let inside: u64 = Axis::INNER.into_iter().zip(at).map(|(axis, at)| expected.map(axis).at(at).bytes).sum();
            let wanted = pattern.byte(expected.map(Axis::Block).at(block).bytes + inside + offset % size);
            if found != wanted {
                let ([layer, kv, token, head, dim], byte) = (at, offset % size);
                return Ok(error!(
                    Corrupt,
                    "blocks[{position}] differs from the pattern at block {block}, layer {layer}, kv {kv}, token \
                     {token}, head {head}, dim {dim}: byte {byte} is {found:#04x}, not {wanted:#04x}"
                ));
            }
        }
        Ok(error!(Corrupt, "blocks[{position}] (block {block}) changed while it was being verified"))
    }
}
