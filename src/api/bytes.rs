//! Plain ranges of bytes in buffers, as jobs for the same planner.

use std::ops::Range;

use super::cache::Cache;
use super::context::Context;
use super::request::{Order, Request, TransferOptions};
use super::transfer::Transfer;
use crate::error::{Result, require};
use crate::layout::{Axis, Dtype, Layout};
use crate::memory::Buffer;
use crate::numeric::pattern::Pattern;
use crate::plan::Selection;
use crate::steps::job::{Job, Memory, Op, Operand};

/// An axis is shorter than 2^31, so a long range is rows of this length and a rest.
const ROW: u64 = 1 << 30;

impl Context {
    /// Copies `bytes` between buffers of any tiers. Overlapping ranges are refused.
    pub fn copy_buffer(
        &self,
        (src, src_offset): (&Buffer, u64),
        (dst, dst_offset): (&Buffer, u64),
        bytes: u64,
        order: Order,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        let submit = || {
            let (from, to) =
                (self.span(src, src_offset, bytes, "source")?, self.span(dst, dst_offset, bytes, "destination")?);
            require!(
                from.end <= to.start || to.end <= from.start,
                "the source {from:#x?} and the destination {to:#x?} overlap"
            );
            self.submit_bytes(Op::Copy, [(src, src_offset), (dst, dst_offset)], bytes, order, options)
        };
        submit().map_err(|error| error.labelled(options.label))
    }

    /// Sets `bytes` of a buffer of any tier to `value`.
    pub fn memset_buffer(
        &self,
        dst: (&Buffer, u64),
        value: u8,
        bytes: u64,
        order: Order,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        self.span(dst.0, dst.1, bytes, "destination")
            .and_then(|_| self.submit_bytes(Op::Fill(Pattern::Constant(value)), [dst; 2], bytes, order, options))
            .map_err(|error| error.labelled(options.label))
    }

    /// The addresses of a range that this context can reach.
    fn span(&self, buffer: &Buffer, offset: u64, bytes: u64, name: &str) -> Result<Range<u64>> {
        let size = buffer.bytes();
        require!(
            offset.checked_add(bytes).is_some_and(|end| end <= size),
            "the {name} has {size} bytes, so {bytes} bytes at offset {offset} leave it"
        );
        self.engine().check_reach(buffer.device(), name)?;
        buffer.check_present(name)?;
        let start = buffer.as_ptr() as u64 + offset;
        Ok(start..start + bytes)
    }

    fn submit_bytes(
        &self,
        op: Op,
        sides: [(&Buffer, u64); 2],
        bytes: u64,
        order: Order,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        require!(!sides[1].0.is_read_only(), "the destination is read-only");
        let mut batch = self.batch(order, options)?;
        let body = bytes - bytes % ROW;
        for (start, rows, row) in [(0, body / ROW, ROW), (body, 1, bytes - body)] {
            if rows * row > 0 {
                let layout = Layout::dense(Dtype::U8, &[(Axis::Head, rows), (Axis::Dim, row)])?;
                let [src, dst] = sides.map(|(buffer, offset)| {
                    let cache = Cache::bind(&layout, &[(buffer.clone(), offset + start)])?;
                    Ok(Operand::new(Selection::whole(layout.clone()), Memory::Cache(cache.bound))) as Result<_>
                });
                batch.add(Request::of(Job { op: op.clone(), src: src?, dst: dst? }))?;
            }
        }
        batch.submit()
    }
}
