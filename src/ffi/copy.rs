//! The structs that describe a copy.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;

use super::args::{self, Growable, array, check_flags, check_reserved, fill, given, optional, read, write_text};
use super::cache::kvf_cache;
use super::constants::{KVF_DTYPE_I32, KVF_DTYPE_I64, kvf_status};
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use crate::error::{Result, error, require};
use crate::{CacheCopy, DeviceIds, Ids, Side};

/// `count` coordinates from `start`.
#[repr(C)]
pub struct kvf_range {
    /// The first coordinate.
    pub start: u64,
    /// How many coordinates there are.
    pub count: u64,
}

/// Each id is one token's slot, `block * tokens_per_block + token`, instead of a block.
pub const KVF_IDS_SLOTS: u32 = 1;
/// The ids are in device or pinned memory. They are read in stream order, and must stay valid until
/// the transfer ends. -1 is skipped; an id out of range is skipped and fails its position. Repeats
/// are not detected.
pub const KVF_IDS_ON_DEVICE: u32 = 2;

/// A cache, ids into it, and the ranges that take part.
#[repr(C)]
pub struct kvf_side {
    pub size: usize,
    /// The cache that the ids point into. Its handle may be freed once the call returns.
    pub cache: *const kvf_cache,
    /// Block ids, or with KVF_IDS_SLOTS token slots. On the host, an id out of range is refused.
    pub ids: *const c_void,
    /// How many ids there are, KVF_MAX_IDS at most.
    pub id_count: usize,
    /// KVF_DTYPE_I32 or KVF_DTYPE_I64.
    pub id_dtype: u32,
    /// KVF_IDS_* flags.
    pub id_flags: u32,
    /// The layers that take part, or NULL for all.
    pub layers: *const kvf_range,
    /// {0, 1} for keys alone, {1, 1} for values alone, or NULL for all.
    pub kv: *const kvf_range,
    /// The heads that take part, or NULL for all.
    pub heads: *const kvf_range,
    /// The tokens that take part, counted along the whole sequence that the ids spell, or NULL for all.
    pub tokens: *const kvf_range,
    /// For a block file, one tag for each id: what a write stores, or what a read expects. Or NULL,
    /// with which whole blocks that come unchanged from another block file keep their tags.
    pub tags: *const u64,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_side {
    const FIRST_SIZE: usize = 80;
}

/// Convert between the two dtypes.
pub const KVF_COPY_CAST: u32 = 1;
/// Give each layer a stage of its own: the copy's layer n is stage `stage` + n. Layers travel in groups, so a held
/// stage may wait for the next few to be let go, unless somebody waits for it.
pub const KVF_COPY_BY_LAYER: u32 = 2;

/// Copies the tokens of `src` to those of `dst`, in order.
#[repr(C)]
pub struct kvf_copy {
    pub size: usize,
    /// What is read.
    pub src: *const kvf_side,
    /// What is written. It has as many tokens, layers, kv, heads and dim as `src`.
    pub dst: *const kvf_side,
    /// For a cast with FP8 on one side: one scale, or one for each (layer, kv) of that whole cache.
    /// The real value is the stored value times its scale. The default is 1.
    pub scales: *const f32,
    /// How many scales there are, KVF_MAX_SCALES at most. It is 0 without KVF_COPY_CAST.
    pub scale_count: usize,
    /// KVF_COPY_* flags.
    pub flags: u32,
    /// A stage can be let go or awaited alone. Lower stages go first.
    pub stage: u32,
    /// A KVF_ROUTE_* to demand, or 0 to let the planner choose.
    pub route: u32,
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_copy {
    const FIRST_SIZE: usize = 56;
}

/// The way that a copy would take, as kvf_copy_explain reports it.
#[repr(C)]
pub struct kvf_route_info {
    pub size: usize,
    /// A KVF_ROUTE_*.
    pub route: u32,
    pub reserved: u32,
    /// The longest run that is contiguous on both sides, or 0 for a file or a remote cache.
    pub run_bytes: u64,
    /// Why, in words for people. It ends with a NUL.
    pub reason: [c_char; 128],
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_route_info {
    const FIRST_SIZE: usize = 152;
}

/// # Safety
/// `side` and its pointers must be NULL or valid for as long as the result is used.
#[inline(always)]
pub(super) unsafe fn side<'a>(side: *const kvf_side, name: &str) -> Result<Side<'a>> {
    require!(!side.is_null(), "{name} is NULL");
    // SAFETY: the caller vouches for the struct and its pointers.
    unsafe { convert_side(&read(side, name)?).map_err(|error| error.within(name)) }
}

#[inline(always)]
unsafe fn convert_side<'a>(given_side: &kvf_side) -> Result<Side<'a>> {
    let &kvf_side { cache, ids, id_count: count, id_dtype, id_flags, layers, kv, heads, tokens, tags, .. } = given_side;
    check_flags(id_flags, KVF_IDS_SLOTS | KVF_IDS_ON_DEVICE, "id_flags")?;
    // SAFETY: the caller vouches for each pointer.
    unsafe {
        let cache = &given(cache.as_ref(), "cache")?.0;
        let ids = match (id_dtype, id_flags & KVF_IDS_ON_DEVICE != 0) {
            (KVF_DTYPE_I32, false) => Ids::I32(array(ids.cast(), count, "ids")?),
            (KVF_DTYPE_I64, false) => Ids::I64(array(ids.cast(), count, "ids")?),
            (KVF_DTYPE_I32, true) => DeviceIds::from_i32(ids.cast(), count as u64).into(),
            (KVF_DTYPE_I64, true) => DeviceIds::from_i64(ids.cast(), count as u64).into(),
            _ => return Err(error!(InvalidArgument, "id_dtype is {id_dtype}; pass KVF_DTYPE_I32 or KVF_DTYPE_I64")),
        };
        let [layers, kv, heads, tokens] = [layers, kv, heads, tokens].map(|range| range.as_ref());
        let ranges = [range(layers, "layers")?, range(kv, "kv")?, range(tokens, "tokens")?, range(heads, "heads")?];
        let tags = if tags.is_null() { None } else { Some(array(tags, count, "tags")?) };
        Ok(Side { cache, ids, slots: id_flags & KVF_IDS_SLOTS != 0, ranges, tags })
    }
}

#[inline(always)]
fn range(given: Option<&kvf_range>, name: &str) -> Result<Option<Range<u64>>> {
    let Some(&kvf_range { start, count }) = given else { return Ok(None) };
    require!(start.checked_add(count).is_some(), "{name} starts at {start} and counts {count}, which overflows");
    Ok(Some(start..start + count))
}

/// # Safety
/// The pointers in `copy` must be NULL or valid for as long as the result is used.
#[inline(always)]
pub(super) unsafe fn convert<'a>(copy: &kvf_copy) -> Result<CacheCopy<'a>> {
    let &kvf_copy { src, dst, scales, scale_count, flags, stage, route, reserved, .. } = copy;
    check_reserved(reserved, "reserved")?;
    check_flags(flags, KVF_COPY_CAST | KVF_COPY_BY_LAYER, "flags")?;
    require!(flags & KVF_COPY_CAST != 0 || scale_count == 0, "scales are given, but KVF_COPY_CAST is not set");
    // SAFETY: the caller vouches for each pointer.
    let (src, dst, scales) = unsafe { (side(src, "src")?, side(dst, "dst")?, array(scales, scale_count, "scales")?) };
    let copy = CacheCopy::new(src, dst).stage(stage);
    let copy = if flags & KVF_COPY_CAST != 0 { copy.cast(scales) } else { copy };
    let copy = if flags & KVF_COPY_BY_LAYER != 0 { copy.by_layer() } else { copy };
    Ok(if let Some(route) = optional(route)? { copy.route(route) } else { copy })
}

/// Says in `info`, whose `size` the caller sets, which route `context` would choose for `copy` at the
/// default priority, and why. `order` and `stream` are those that kvf_transfer_submit would get. It moves
/// nothing, and does not wait for the GPU.
///
/// It checks the copy as a submit does, except for races. Returns KVF_ERROR_UNSUPPORTED if no route, or not
/// the one demanded, can serve it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_copy_explain(
    context: Option<&kvf_context>,
    copy: *const kvf_copy,
    order: u32,
    stream: *mut c_void,
    info: *mut kvf_route_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(!copy.is_null(), "copy is NULL");
        let (context, copy) = (&given(context, "context")?.0, convert(&read(copy, "copy")?)?);
        fill(info, "info", || {
            let (choice, mut reason) = (context.explain(&copy, args::order(order, stream)?)?, [0; 128]);
            write_text(choice.reason, reason.as_mut_ptr(), reason.len());
            Ok(kvf_route_info { size: 0, route: choice.route as u32, reserved: 0, run_bytes: choice.run_bytes, reason })
        })
    })
}
