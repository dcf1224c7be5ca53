//! Permutes between blocks that are known only by tables of pointers, as jobs for the same planner.

use super::reach_table;
use crate::api::context::Context;
use crate::api::request::{Order, Request, TransferOptions};
use crate::api::transfer::Transfer;
use crate::cuda::Stream;
use crate::error::{Error, Result, error, require};
use crate::layout::{Axis, Dtype, Geometry, Layout};
use crate::plan::Selection;
use crate::steps::job::{Job, Memory, Op, Operand};

/// What the pointers of a table point to. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockForm {
    /// One pointer for each (block, layer, kv), to `token head dim`.
    NhdStack = 1,
    /// One pointer for each (block, layer, kv), to `head token dim`.
    HndStack = 2,
    /// One pointer a block, to `head layer kv token dim`.
    Universal = 3,
    /// One pointer a block, to `layer kv token head dim`: an NHD stack's chunks, end to end.
    NhdOperational = 4,
    /// One pointer a block, to `layer kv head token dim`: an HND stack's chunks, end to end.
    HndOperational = 5,
}

const FORMS: [(BlockForm, &str); 5] = [
    (BlockForm::NhdStack, "block layer kv / token head dim"),
    (BlockForm::HndStack, "block layer kv / head token dim"),
    (BlockForm::Universal, "block / head layer kv token dim"),
    (BlockForm::NhdOperational, "block / layer kv token head dim"),
    (BlockForm::HndOperational, "block / layer kv head token dim"),
];

impl TryFrom<u32> for BlockForm {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        let found = FORMS.iter().find(|(form, _)| *form as u32 == value);
        found
            .map(|&(form, _)| form)
            .ok_or_else(|| error!(InvalidArgument, "form is {value}, which names no block form"))
    }
}

/// The two sides of a permute. The tables and the blocks are in device or pinned memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BlockTables {
    /// The source's pointers.
    pub src: *const *const u8,
    /// What they point to.
    pub src_form: BlockForm,
    /// The destination's pointers.
    pub dst: *const *mut u8,
    /// What they point to.
    pub dst_form: BlockForm,
    /// The type of the elements.
    pub dtype: Dtype,
    /// How many blocks there are, and the five dimensions of one.
    pub geometry: Geometry,
}

impl BlockTables {
    /// Each side is a table, and the form that its pointers point to.
    pub fn new(
        (src, src_form): (*const *const u8, BlockForm),
        (dst, dst_form): (*const *mut u8, BlockForm),
        dtype: Dtype,
        geometry: Geometry,
    ) -> Self {
        Self { src, src_form, dst, dst_form, dtype, geometry }
    }

    pub(crate) fn is_empty(&self) -> bool {
        Axis::ALL.into_iter().any(|axis| self.geometry.extent(axis) == 0)
    }
}

impl Context {
    /// Converts blocks from one form to another with one kernel on `stream`, which reads the tables when it runs.
    ///
    /// The call allocates no GPU or pinned memory, and does not wait. A geometry with an extent of 0 succeeds at once.
    ///
    /// # Safety
    /// Only the GPU sees the entries, so they are not checked. Each must point to a whole chunk or block that stays
    /// valid until the transfer ends, as must the tables. No destination may overlap another, or a source.
    pub unsafe fn permute(
        &self,
        tables: &BlockTables,
        stream: Stream,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        if tables.is_empty() {
            return self.nothing(options);
        }
        let submit = || {
            let mut batch = self.batch(Order::On(stream), options)?;
            batch.add(Request::of(self.plan_permute(tables)?))?;
            batch.submit()
        };
        submit().map_err(|error| error.labelled(options.label))
    }

    fn plan_permute(&self, tables: &BlockTables) -> Result<Job> {
        let select = |form: BlockForm| {
            let selection = Selection::whole(Layout::parse(FORMS[form as usize - 1].1, tables.dtype, tables.geometry)?);
            selection.check_size("the blocks' ").map(|()| selection)
        };
        let (src, dst, gpu) = (select(tables.src_form)?, select(tables.dst_form)?, self.engine().enter()?);
        let from = reach_table(&gpu, tables.src, src.layout.buffer_count(), "src")?;
        let to = reach_table(&gpu, tables.dst, dst.layout.buffer_count(), "dst")?;
        require!(from != to, "src and dst are the same table, at {from:#x}, but a permute cannot work in place");
        Ok(Job { op: Op::Copy, src: Operand::new(src, Memory::Table(from)), dst: Operand::new(dst, Memory::Table(to)) })
    }
}
