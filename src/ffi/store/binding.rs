//! Bindings: one space of a store's keys, with this process's caches.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use super::keys::split;
use super::kvf_store;
use crate::error::{Result, error, require};
use crate::ffi::args::{
    Growable, array, check_flags, check_reserved, free, given, out_array, read, read_each, store, store_new, text,
};
use crate::ffi::cache::kvf_cache;
use crate::ffi::constants::{KVF_ORDER_AFTER_STREAM, KVF_ORDER_ON_STREAM, kvf_status};
use crate::ffi::context::kvf_context;
use crate::ffi::copy::KVF_COPY_BY_LAYER;
use crate::ffi::error::{guard, kvf_error};
use crate::ffi::layout::kvf_layout;
use crate::ffi::transfer::{kvf_transfer, kvf_transfer_options, start};
use crate::store::{BindOptions, Binding, KeyedBlocks, MAX_MEMBERS, Member};

/// One space of a store's keys, with this process's caches. It keeps those and the store alive.
///
/// Its calls take keys as three arguments. `keys` has their bytes end to end, `lengths` says how many belong to
/// each, from 1 to KVF_MAX_KEY_BYTES, and `count` is how many keys there are, KVF_MAX_KEYS at most. They are in
/// the order of their prefix: a later one is useless without those before it.
pub struct kvf_binding {
    pub(super) binding: Binding,
    context: kvf_context,
    space: CString,
}

/// One of the caches that a space has under each key, as this process has it.
#[repr(C)]
pub struct kvf_member {
    pub size: usize,
    /// Tells it from the space's other caches. NULL is the empty string.
    pub name: *const c_char,
    /// A cache in host or GPU memory, to put blocks from and get them into. Its handle may be freed once the call
    /// returns.
    pub cache: *const kvf_cache,
    /// In place of `cache`, only its dtype and geometry, for a process that does not have it, such as a scheduler.
    pub layout: *const kvf_layout,
    /// Which of the model's layers its first one is.
    pub first_layer: u64,
    /// The model's layers, or 0 if it has them all.
    pub total_layers: u64,
    /// Which of the model's heads its first one is.
    pub first_head: u64,
    /// The model's heads, or 0 if it has them all.
    pub total_heads: u64,
}

/// The keys of a call are no prefix, as for a sliding window or Mamba's state: each is held and evicted on its
/// own.
pub const KVF_BIND_NO_PREFIX: u32 = 1;

/// Options of kvf_store_bind.
#[repr(C)]
pub struct kvf_bind_options {
    pub size: usize,
    /// Whose GPU and threads move the blocks, or NULL for the store's context. Its handle may be freed once the
    /// call returns.
    pub context: *const kvf_context,
    /// KVF_BIND_NO_PREFIX.
    pub flags: u32,
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_member {
    const FIRST_SIZE: usize = 64;
}
// SAFETY: likewise.
unsafe impl Growable for kvf_bind_options {
    const FIRST_SIZE: usize = 24;
}

/// # Safety
/// The pointers in `member` must be NULL or valid for as long as the result is used.
unsafe fn convert<'a>(member: &kvf_member) -> Result<Member<'a>> {
    let &kvf_member { name, cache, layout, first_layer, total_layers, first_head, total_heads, .. } = member;
    require!(first_layer == 0 || total_layers > 0, "first_layer is {first_layer}, so set total_layers too");
    require!(first_head == 0 || total_heads > 0, "first_head is {first_head}, so set total_heads too");
    // SAFETY: the caller vouches for each pointer.
    let (name, cache, layout) = unsafe { (text(name, "name")?, cache.as_ref(), layout.as_ref()) };
    let mut member = match (cache, layout) {
        (Some(cache), None) => Member::of(&cache.0),
        (None, Some(layout)) => Member::like(&layout.0),
        _ => return Err(error!(InvalidArgument, "set exactly one of cache and layout")),
    };
    if total_layers > 0 {
        member = member.layers(first_layer, total_layers);
    }
    if total_heads > 0 {
        member = member.heads(first_head, total_heads);
    }
    Ok(member.named(name.unwrap_or_default()))
}

/// # Safety
/// Unless it is NULL, `blocks` must point to one id for each key.
unsafe fn keyed<'a>(keys: &'a [&'a [u8]], blocks: *const i64, flags: u32) -> Result<KeyedBlocks<'a, &'a [u8]>> {
    check_flags(flags, KVF_COPY_BY_LAYER, "flags")?;
    // SAFETY: the caller vouches for the ids.
    let keyed = KeyedBlocks::new(keys, unsafe { array(blocks, keys.len(), "blocks") }?);
    Ok(if flags & KVF_COPY_BY_LAYER != 0 { keyed.by_layer() } else { keyed })
}

/// Gives access to the keys of one model in `store`. The identity and the members' names, dtypes and whole
/// geometry make a space of keys. Their layouts, shards and order do not, so what two ranks put, one or four
/// can get. The first bind of a cache on a GPU blocks while it pins the memory tier, and any other is cheap.
///
/// - `identity`: names all that the values depend on, such as the model and its weights, in 1 to 65,536 bytes.
/// - `members`, `count`: the caches under each key, from 1 to 1,024.
/// - `options`: NULL for the defaults.
/// - `binding`: receives a handle, for the caller to free with kvf_binding_free.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if two members have one name, a shard is out of range, or a budget is too
/// small for one block; and KVF_ERROR_UNSUPPORTED for a file, a remote cache, a pool with a codec, or memory on
/// another GPU than the context's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_store_bind(
    store: Option<&kvf_store>,
    identity: *const c_char,
    members: *const kvf_member,
    count: usize,
    options: *const kvf_bind_options,
    binding: Option<&mut MaybeUninit<*mut kvf_binding>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (store, identity) = (given(store, "store")?, given(text(identity, "identity")?, "identity")?);
        let kvf_bind_options { context, flags, reserved, .. } = read(options, "options")?;
        check_flags(flags, KVF_BIND_NO_PREFIX, "options.flags")?;
        check_reserved(reserved, "options.reserved")?;
        require!(count <= MAX_MEMBERS, "there are {count} caches, but a space has 1 to {MAX_MEMBERS}");
        let mut converted = Vec::new();
        read_each(members, count, "members", |index, member| {
            converted.push(convert(&member).map_err(|error| error.within(format_args!("members[{index}]")))?);
            Ok(())
        })?;
        let context = &context.as_ref().unwrap_or(&store.context).0;
        let options = BindOptions { context: Some(context), no_prefix: flags & KVF_BIND_NO_PREFIX != 0 };
        store_new(binding, "binding", || {
            let binding = store.store.bind(identity, &converted, &options)?;
            let space = CString::new(binding.space()).unwrap_or_default();
            Ok(kvf_binding { binding, context: kvf_context(context.clone()), space })
        })
    })
}

/// Returns the id of the space of `binding`, in 32 hexadecimal digits, or "" for NULL. The handle owns the
/// string, which lives until kvf_binding_free.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_binding_space(binding: Option<&kvf_binding>) -> *const c_char {
    binding.map_or(c"", |binding| &binding.space).as_ptr()
}

/// Starts to store this process's layers and heads of blocks under keys of `binding`. A key that is there is
/// only touched. The transfer ends when the engine may reuse its blocks and every process can find the parts.
/// The disk is written behind, unless the store has no memory tier.
///
/// - `keys`, `lengths`, `count`: as kvf_binding describes them.
/// - `blocks`: one id for each key, which names a block of every cache of the binding.
/// - `flags`: 0, or KVF_COPY_BY_LAYER to make layer n of this process's caches stage n.
/// - `order`, `stream`, `options`, `transfer`: as in kvf_transfer_submit, so the caller frees the handle, and
///   NULL means a wait. Under KVF_ORDER_ON_STREAM the call returns when host threads are done.
///
/// The transfer is one copy, with a position for each key. That fails with KVF_ERROR_NO_ROOM if all that could
/// be evicted is held. Returns KVF_ERROR_INVALID_ARGUMENT for a bad key or id, or if the binding has only layouts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_binding_put(
    binding: Option<&kvf_binding>,
    keys: *const u8,
    lengths: *const u32,
    count: usize,
    blocks: *const i64,
    flags: u32,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (kvf_binding { binding, context, .. }, keys) = (given(binding, "binding")?, split(keys, lengths, count)?);
        let blocks = keyed(&keys, blocks, flags)?;
        start(Some(context), (order, stream), options, transfer, |_, order, options| {
            binding.put(&blocks, order, options)
        })
    })
}

/// Starts to bring keys of `binding` into blocks, from the nearest tier. What comes from the disk is verified,
/// and kept in memory. The keys are looked up now, or when the transfer starts if it is to follow another.
///
/// `keys`, `lengths`, `count`, `blocks`, `flags`, `order`, `stream`, `options` and `transfer` are as in
/// kvf_binding_put, and so are the refusals. No block may be named twice.
///
/// A position fails with KVF_ERROR_NOT_FOUND for a miss, or with KVF_ERROR_CORRUPT for a damaged key, which is
/// dropped so that it can be put again. The others arrive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_binding_get(
    binding: Option<&kvf_binding>,
    keys: *const u8,
    lengths: *const u32,
    count: usize,
    blocks: *const i64,
    flags: u32,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (kvf_binding { binding, context, .. }, keys) = (given(binding, "binding")?, split(keys, lengths, count)?);
        let blocks = keyed(&keys, blocks, flags)?;
        start(Some(context), (order, stream), options, transfer, |_, order, options| {
            binding.get(&blocks, order, options)
        })
    })
}

/// Starts to verify keys of `binding` into the memory tier: this process's layers and heads, or all if it has
/// only layouts.
///
/// - `keys`, `lengths`, `count`: as kvf_binding describes them.
/// - `order`, `stream`: KVF_ORDER_NONE and NULL, since it touches no cache. Any other is KVF_ERROR_UNSUPPORTED.
/// - `options`, `transfer`: as in kvf_transfer_submit, so the caller frees the handle, and NULL means a wait.
///
/// Positions fail as those of kvf_binding_get do, or with KVF_ERROR_NO_ROOM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_binding_prefetch(
    binding: Option<&kvf_binding>,
    keys: *const u8,
    lengths: *const u32,
    count: usize,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (kvf_binding { binding, context, .. }, keys) = (given(binding, "binding")?, split(keys, lengths, count)?);
        if matches!(order, KVF_ORDER_AFTER_STREAM | KVF_ORDER_ON_STREAM) {
            return Err(error!(Unsupported, "a prefetch touches no cache and follows no stream; pass KVF_ORDER_NONE"));
        }
        start(Some(context), (order, stream), options, transfer, |_, _, options| binding.prefetch(&keys, options))
    })
}

/// Stores in `matched` how many leading keys `binding` has, in any tier. It never waits for the disk, and does
/// not count as a use of them. `keys`, `lengths` and `count` are as kvf_binding describes them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_binding_match(
    binding: Option<&kvf_binding>,
    keys: *const u8,
    lengths: *const u32,
    count: usize,
    matched: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        store(matched, "matched", || given(binding, "binding")?.binding.matched(&split(keys, lengths, count)?))
    })
}

/// Says which keys `binding` has, in any tier. It never waits for the disk, and does not count as a use of them.
///
/// - `keys`, `lengths`, `count`: as kvf_binding describes them.
/// - `found`: the caller's array, which gets 1 for each key that is there and 0 for each that is not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_binding_contains(
    binding: Option<&kvf_binding>,
    keys: *const u8,
    lengths: *const u32,
    count: usize,
    found: *mut u8,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        // SAFETY: the header's rules cover each pointer.
        let (keys, found) = unsafe { (split(keys, lengths, count)?, out_array(found, count, "found")?) };
        for (out, is_there) in found.iter_mut().zip(given(binding, "binding")?.binding.contains(&keys)?) {
            out.write(is_there.into());
        }
        Ok(())
    })
}

/// Removes keys of `binding`, held or not, and voids their puts in flight. It blocks until that is durable. A key
/// that is not there is no error. `keys`, `lengths` and `count` are as kvf_binding describes them.
///
/// After KVF_ERROR_IO or KVF_ERROR_TIMEOUT the keys are gone all the same, but may be back after a restart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_binding_remove(
    binding: Option<&kvf_binding>,
    keys: *const u8,
    lengths: *const u32,
    count: usize,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || given(binding, "binding")?.binding.remove(&unsafe { split(keys, lengths, count) }?))
}

/// Does what kvf_store_clear does, for the space of `binding`.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_binding_clear(
    binding: Option<&kvf_binding>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(binding, "binding")?.binding.clear())
}

/// Frees `binding`, or ignores NULL. Its holds and transfers go on. If it is the last thing that keeps the store
/// open, it blocks as kvf_store_free does.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_binding_free(binding: Option<Box<kvf_binding>>) {
    free(binding);
}
