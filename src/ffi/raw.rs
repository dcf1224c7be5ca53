//! Checked copies and memsets, batches, and permutes between tables of pointers.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::args::{Growable, Out, check_flags, check_reserved, given, read, store};
use super::buffer::kvf_buffer;
use super::constants::{KVF_ORDER_NONE, kvf_status};
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use super::layout::kvf_geometry;
use super::transfer::{kvf_transfer, kvf_transfer_options, start};
use crate::error::{Result, error, require};
use crate::raw::{BatchMode, BlockForm, BlockTables, CopyKind, Pairs, round_up_16};
use crate::{Context, Geometry, Order, Stream, Transfer, TransferOptions};

/// The copy goes whichever way its pointers say.
pub const KVF_KIND_INFERRED: u32 = 0;
/// From system or pinned memory to the GPU.
pub const KVF_KIND_HOST_TO_DEVICE: u32 = 1;
/// From the GPU to system or pinned memory.
pub const KVF_KIND_DEVICE_TO_HOST: u32 = 2;
/// Within the GPU.
pub const KVF_KIND_DEVICE_TO_DEVICE: u32 = 3;

/// The kernel for many short pairs, and otherwise the driver.
pub const KVF_BATCH_MODE_AUTO: u32 = 0;
/// The driver's batch call, or single copies where it is missing or fails.
pub const KVF_BATCH_MODE_BATCH_OR_SINGLE: u32 = 1;
/// One driver copy for each pair.
pub const KVF_BATCH_MODE_SINGLE: u32 = 2;
/// The driver's batch call, or an error.
pub const KVF_BATCH_MODE_BATCH_ONLY: u32 = 3;
/// This library's kernel. Every pair must be in device or pinned memory.
pub const KVF_BATCH_MODE_KERNEL: u32 = 4;

/// The arrays are tables in device or pinned memory. The kernel reads them in stream order, so they
/// must stay valid until the transfer ends, and their entries are not checked.
pub const KVF_BATCH_ON_DEVICE: u32 = 1;

/// Many copies, each from `src[i]` to `dst[i]`.
#[repr(C)]
pub struct kvf_batch {
    pub size: usize,
    /// The address that each pair reads.
    pub src: *const *const c_void,
    /// The address that each pair writes.
    pub dst: *const *mut c_void,
    /// The size of each pair, or NULL where all have `pair_size`.
    pub sizes: *const u64,
    /// The size of every pair, or 0 where `sizes` is given.
    pub pair_size: u64,
    /// The entries in each array, KVF_MAX_IDS at most.
    pub count: usize,
    /// A KVF_BATCH_MODE_*.
    pub mode: u32,
    /// A KVF_KIND_* for all pairs. Host arrays are checked against it. With tables, it holds a kernel
    /// that crosses PCIe to a few thread blocks.
    pub kind: u32,
    /// KVF_BATCH_ON_DEVICE or 0.
    pub flags: u32,
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_batch {
    const FIRST_SIZE: usize = 64;
}

/// One pointer for each (block, layer, kv), to `token head dim`.
pub const KVF_FORM_NHD_STACK: u32 = 1;
/// One pointer for each (block, layer, kv), to `head token dim`.
pub const KVF_FORM_HND_STACK: u32 = 2;
/// One pointer a block, to `head layer kv token dim`.
pub const KVF_FORM_UNIVERSAL: u32 = 3;
/// One pointer a block, to `layer kv token head dim`.
pub const KVF_FORM_NHD_OPERATIONAL: u32 = 4;
/// One pointer a block, to `layer kv head token dim`.
pub const KVF_FORM_HND_OPERATIONAL: u32 = 5;

/// The two sides of a permute. The tables and the blocks are in device or pinned memory.
#[repr(C)]
pub struct kvf_permute {
    pub size: usize,
    /// The table of pointers to what is read.
    pub src: *const *const c_void,
    /// The table of pointers to what is written. It cannot be `src`.
    pub dst: *const *mut c_void,
    /// How many blocks there are, and the five dimensions of one.
    pub geometry: kvf_geometry,
    /// The KVF_FORM_* that `src` points to.
    pub src_form: u32,
    /// The KVF_FORM_* that `dst` points to.
    pub dst_form: u32,
    /// A KVF_DTYPE_*.
    pub dtype: u32,
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_permute {
    const FIRST_SIZE: usize = 88;
}

// cbindgen needs literals, so the compiler checks them against the Rust values.
const _: () = {
    assert!(KVF_KIND_INFERRED == CopyKind::Inferred as u32);
    assert!(KVF_KIND_HOST_TO_DEVICE == CopyKind::HostToDevice as u32);
    assert!(KVF_KIND_DEVICE_TO_HOST == CopyKind::DeviceToHost as u32);
    assert!(KVF_KIND_DEVICE_TO_DEVICE == CopyKind::DeviceToDevice as u32);
    assert!(KVF_BATCH_MODE_AUTO == BatchMode::Auto as u32);
    assert!(KVF_BATCH_MODE_BATCH_OR_SINGLE == BatchMode::BatchOrSingle as u32);
    assert!(KVF_BATCH_MODE_SINGLE == BatchMode::Single as u32);
    assert!(KVF_BATCH_MODE_BATCH_ONLY == BatchMode::BatchOnly as u32);
    assert!(KVF_BATCH_MODE_KERNEL == BatchMode::Kernel as u32);
    assert!(KVF_FORM_NHD_STACK == BlockForm::NhdStack as u32);
    assert!(KVF_FORM_HND_STACK == BlockForm::HndStack as u32);
    assert!(KVF_FORM_UNIVERSAL == BlockForm::Universal as u32);
    assert!(KVF_FORM_NHD_OPERATIONAL == BlockForm::NhdOperational as u32);
    assert!(KVF_FORM_HND_OPERATIONAL == BlockForm::HndOperational as u32);
};

/// As [`start`], except that an `empty` request is done whatever its stream.
///
/// # Safety
/// As for [`start`].
unsafe fn run(
    context: Option<&kvf_context>,
    empty: bool,
    ordering: (u32, *mut c_void),
    options: *const kvf_transfer_options,
    transfer: Out<'_, *mut kvf_transfer>,
    submit: impl FnOnce(&Context, Order, &TransferOptions<'_>) -> Result<Transfer>,
) -> Result<()> {
    let ordering = if empty { (KVF_ORDER_NONE, std::ptr::null_mut()) } else { ordering };
    let submit = |context: &Context, order: Order, options: &TransferOptions<'_>| {
        if empty { context.nothing(options) } else { submit(context, order, options) }
    };
    // SAFETY: the caller vouches for the stream and the options.
    unsafe { start(context, ordering, options, transfer, submit) }
}

/// The stream of a call that can run nowhere else.
fn own_stream(order: Order) -> Result<Stream> {
    let Order::On(stream) = order else {
        return Err(error!(Unsupported, "this call runs only on the caller's stream; pass KVF_ORDER_ON_STREAM"));
    };
    Ok(stream)
}

/// Starts a transfer on `context` that copies `bytes` from `src` to `dst`, in system, pinned or device
/// memory. Both stay the caller's, and must stay valid until it ends. Zero bytes succeeds without touching
/// the driver, even with NULL memory or a NULL stream.
///
/// - `kind`: the KVF_KIND_* that the two pointers must agree with.
/// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
/// - `options`: NULL for the defaults.
/// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
///   blocks until the end, and returns what kvf_transfer_wait would.
///
/// Unless `transfer` is NULL, it waits only for work that needs host threads, as system memory does, under
/// KVF_ORDER_ON_STREAM. Returns KVF_ERROR_INVALID_ARGUMENT for overlap, a wrong direction, or a range that
/// is not mapped or leaves its device allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_bytes_copy(
    context: Option<&kvf_context>,
    src: *const c_void,
    dst: *mut c_void,
    bytes: u64,
    kind: u32,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let kind = kind.try_into()?;
        run(context, bytes == 0, (order, stream), options, transfer, |context, order, options| {
            context.copy_pointers(src.cast(), dst.cast(), bytes, kind, order, options)
        })
    })
}

/// Starts a transfer on `context` that sets `bytes` at `dst` to `value`, in system, pinned or device memory.
/// That stays the caller's, and must stay valid until it ends. Zero bytes succeeds without touching the
/// driver, even with NULL memory or a NULL stream.
///
/// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
/// - `options`: NULL for the defaults.
/// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
///   blocks until the end, and returns what kvf_transfer_wait would.
///
/// Unless `transfer` is NULL, it waits only for work that needs host threads, as system memory does, under
/// KVF_ORDER_ON_STREAM. Returns KVF_ERROR_INVALID_ARGUMENT for a range that is not mapped or leaves its
/// device allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_bytes_memset(
    context: Option<&kvf_context>,
    dst: *mut c_void,
    value: u8,
    bytes: u64,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        run(context, bytes == 0, (order, stream), options, transfer, |context, order, options| {
            context.memset_pointer(dst.cast(), value, bytes, order, options)
        })
    })
}

/// Starts a transfer on `context` that copies `bytes` between buffers of any tiers, and keeps them alive
/// until it ends. Zero bytes succeeds without touching the driver, even with NULL buffers or a NULL stream.
///
/// - `src`, `src_offset`: the buffer to read, and the first byte in it.
/// - `dst`, `dst_offset`: the buffer to write, and the first byte in it.
/// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
/// - `options`: NULL for the defaults.
/// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
///   blocks until the end, and returns what kvf_transfer_wait would.
///
/// Unless `transfer` is NULL, it waits only for work that needs host threads, as system memory does, under
/// KVF_ORDER_ON_STREAM. Returns KVF_ERROR_INVALID_ARGUMENT for overlap, a range that leaves its buffer, or a
/// read-only destination, and KVF_ERROR_UNSUPPORTED for a buffer on another GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_buffer_copy(
    context: Option<&kvf_context>,
    src: Option<&kvf_buffer>,
    src_offset: u64,
    dst: Option<&kvf_buffer>,
    dst_offset: u64,
    bytes: u64,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        run(context, bytes == 0, (order, stream), options, transfer, |context, order, options| {
            let (src, dst) = (&given(src, "src")?.0, &given(dst, "dst")?.0);
            context.copy_buffer((src, src_offset), (dst, dst_offset), bytes, order, options)
        })
    })
}

/// Starts a transfer on `context` that sets `bytes` of a buffer of any tier to `value`, and keeps it alive
/// until it ends. Zero bytes succeeds without touching the driver, even with a NULL buffer or stream.
///
/// - `dst`, `dst_offset`: the buffer to write, and the first byte in it.
/// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
/// - `options`: NULL for the defaults.
/// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
///   blocks until the end, and returns what kvf_transfer_wait would.
///
/// Unless `transfer` is NULL, it waits only for work that needs host threads, as system memory does, under
/// KVF_ORDER_ON_STREAM. Returns KVF_ERROR_INVALID_ARGUMENT for a range that leaves the buffer or a read-only
/// buffer, and KVF_ERROR_UNSUPPORTED for a buffer on another GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_buffer_memset(
    context: Option<&kvf_context>,
    dst: Option<&kvf_buffer>,
    dst_offset: u64,
    value: u8,
    bytes: u64,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        run(context, bytes == 0, (order, stream), options, transfer, |context, order, options| {
            context.memset_buffer((&given(dst, "dst")?.0, dst_offset), value, bytes, order, options)
        })
    })
}

/// Queues many copies between raw pointers as one transfer of `context`. They run in any order. A batch of
/// no bytes succeeds without touching the driver, even with a NULL stream.
///
/// - `batch`: the pairs. Their memory, and tables on the device, stay the caller's and must stay valid until
///   the transfer ends. No destination may overlap another destination or a source.
/// - `order`, `stream`: KVF_ORDER_ON_STREAM, and the stream to run on.
/// - `options`: NULL for the defaults.
/// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
///   blocks until the end, and returns what kvf_transfer_wait would.
///
/// Unless `transfer` is NULL, the call waits only where the driver does, for a pair in system memory;
/// KVF_TRANSFER_NONBLOCKING turns that into KVF_ERROR_BUSY. Pairs in host arrays are checked as
/// kvf_bytes_copy checks them, and for overlap. Returns KVF_ERROR_UNSUPPORTED for another order, or a mode
/// that cannot serve the batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_batch_copy(
    context: Option<&kvf_context>,
    batch: *const kvf_batch,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(!batch.is_null(), "batch is NULL");
        let kvf_batch { src, dst, sizes, pair_size: size, count, mode, kind, flags, reserved, .. } =
            read(batch, "batch")?;
        check_flags(flags, KVF_BATCH_ON_DEVICE, "batch.flags")?;
        check_reserved(reserved, "batch.reserved")?;
        let (mode, kind, on_device) = (mode.try_into()?, kind.try_into()?, flags == KVF_BATCH_ON_DEVICE);
        let pairs = Pairs { src: src.cast(), dst: dst.cast(), sizes, size, count: count as u64, on_device, kind };
        let empty = stream.is_null() && pairs.is_empty() == Ok(true);
        run(context, empty, (order, stream), options, transfer, |context, order, options| {
            context.copy_batch(&pairs, mode, own_stream(order)?, options)
        })
    })
}

/// Queues one kernel, as a transfer of `context`, that converts blocks from one form to another. It
/// allocates no GPU or pinned memory. A geometry with an extent of 0 succeeds without touching the driver,
/// even with NULL tables or a NULL stream.
///
/// - `permute`: the two tables, which the kernel reads in stream order, so their entries are not checked.
///   They and the blocks stay the caller's, and must stay valid until the transfer ends. No destination may
///   overlap another, or a source.
/// - `order`, `stream`: KVF_ORDER_ON_STREAM, and the stream to run on.
/// - `options`: NULL for the defaults.
/// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
///   blocks until the end, and returns what kvf_transfer_wait would.
///
/// Unless `transfer` is NULL, it blocks only to compile the kernel, at its first use. Returns
/// KVF_ERROR_INVALID_ARGUMENT if the GPU cannot read a table, and KVF_ERROR_UNSUPPORTED for another order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_blocks_permute(
    context: Option<&kvf_context>,
    permute: *const kvf_permute,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(!permute.is_null(), "permute is NULL");
        let kvf_permute { src, dst, geometry, src_form, dst_form, dtype, reserved, .. } = read(permute, "permute")?;
        check_reserved(reserved, "permute.reserved")?;
        let kvf_geometry { blocks, layers, kv, tokens, heads, dim } = geometry;
        let tables = BlockTables {
            src: src.cast(),
            src_form: src_form.try_into().map_err(|error: crate::Error| error.within("src_form"))?,
            dst: dst.cast(),
            dst_form: dst_form.try_into().map_err(|error: crate::Error| error.within("dst_form"))?,
            dtype: dtype.try_into()?,
            geometry: Geometry { blocks, layers, kv, tokens, heads, dim },
        };
        run(context, tables.is_empty(), (order, stream), options, transfer, |context, order, options| {
            context.permute(&tables, own_stream(order)?, options)
        })
    })
}

/// Stores in `rounded` the least multiple of 16, the kernels' widest access, that is not below `bytes`.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if that overflows.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_bytes_round_up(
    bytes: u64,
    rounded: Option<&mut MaybeUninit<u64>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(rounded, "rounded", || round_up_16(bytes)))
}
