//! Checked conversions of what C passes.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use super::constants::{KVF_FOREVER, KVF_ORDER_AFTER_STREAM, KVF_ORDER_NONE, KVF_ORDER_ON_STREAM};
use crate::error::{Error, Result, error, require};
use crate::{Order, Stream};

/// Far above any struct of any version; a larger `size` is garbage.
const MAX_STRUCT_BYTES: usize = 4096;

/// Where a call stores a result. It is checked first and written last.
pub(super) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Refuses a NULL handle or output.
pub(super) fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| error!(InvalidArgument, "{name} is NULL"))
}

/// Stores what `make` gives, having refused a NULL output before any work.
pub(super) fn store<T>(out: Out<'_, T>, name: &str, make: impl FnOnce() -> Result<T>) -> Result<()> {
    given(out, name)?.write(make()?);
    Ok(())
}

/// The same for a new handle.
pub(super) fn store_new<T>(out: Out<'_, *mut T>, name: &str, make: impl FnOnce() -> Result<T>) -> Result<()> {
    store(out, name, || Ok(Box::into_raw(Box::new(make()?))))
}

/// Frees a handle. A panic in a destructor stops here.
pub(super) fn free<T>(handle: Option<Box<T>>) {
    _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(handle)));
}

fn check_array<T>(data: *const T, count: usize, name: &str) -> Result<()> {
    require!(!data.is_null(), "{name} is NULL, but its count is {count}");
    require!(data.is_aligned(), "{name} is at {data:p}, which is not aligned to {} bytes", align_of::<T>());
    require!(count <= isize::MAX as usize / size_of::<T>(), "the count of {name} is {count}, whose size overflows");
    Ok(())
}

/// # Safety
/// Unless it is NULL, `data` must point to `count` items.
pub(super) unsafe fn array<'a, T>(data: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the pointer was checked, and the caller vouches for the items.
    check_array(data, count, name).map(|()| unsafe { std::slice::from_raw_parts(data, count) })
}

/// # Safety
/// Unless it is NULL, `data` must have room for `count` items.
pub(super) unsafe fn out_array<'a, T>(data: *mut T, count: usize, name: &str) -> Result<&'a mut [MaybeUninit<T>]> {
    if count == 0 {
        return Ok(&mut []);
    }
    // SAFETY: the pointer was checked, and the caller vouches for the room.
    check_array(data, count, name).map(|()| unsafe { std::slice::from_raw_parts_mut(data.cast(), count) })
}

/// # Safety
/// Unless it is NULL, `text` must end with a NUL.
pub(super) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    if text.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller vouches for the string.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_str().map(Some).map_err(|_| error!(InvalidArgument, "{name} is {text:?}, which is not UTF-8"))
}

/// # Safety
/// Unless it is NULL, `path` must end with a NUL.
pub(super) unsafe fn path<'a>(path: *const c_char, name: &str) -> Result<&'a OsStr> {
    require!(!path.is_null(), "{name} is NULL");
    // SAFETY: the caller vouches for the string.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()))
}

/// Writes as much of `text` as fits, with a NUL, and gives its whole length.
///
/// # Safety
/// Unless it is NULL, `out` must have room for `capacity` bytes.
pub(super) unsafe fn write_text(text: &str, out: *mut c_char, capacity: usize) -> usize {
    if !out.is_null() && capacity > 0 {
        let fitting = (0..capacity.min(text.len() + 1)).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
        // SAFETY: `fitting` is less than the capacity.
        unsafe {
            std::ptr::copy_nonoverlapping(text.as_ptr().cast(), out, fitting);
            out.add(fitting).write(0);
        }
    }
    text.len()
}

/// As much of `text` as fits a struct's field, and then NULs.
pub(super) fn padded<const BYTES: usize>(text: &str) -> [c_char; BYTES] {
    let mut padded = [0; BYTES];
    // SAFETY: the array has that much room.
    unsafe { write_text(text, padded.as_mut_ptr(), BYTES) };
    padded
}

/// A struct that starts with its size as a `usize`, and in which every bit pattern is valid and zero is the default.
///
/// # Safety
/// The type must be as described.
pub(super) unsafe trait Growable: Sized {
    /// Its size in the release that brought it, which is the least that a caller may pass. It never changes.
    const FIRST_SIZE: usize;
}

/// # Safety
/// `pointer` must be valid for its `size` field.
unsafe fn checked_size<T: Growable>(pointer: *const T, name: &str) -> Result<usize> {
    const { assert!(T::FIRST_SIZE <= size_of::<T>()) };
    check_array(pointer, 1, name)?;
    // SAFETY: the caller vouches for the pointer.
    let size = unsafe { pointer.cast::<usize>().read() };
    require!(
        (T::FIRST_SIZE..=MAX_STRUCT_BYTES).contains(&size) && size.is_multiple_of(align_of::<T>()),
        "{name}.size is {size}; set it to the struct's sizeof, {}",
        size_of::<T>()
    );
    Ok(size)
}

/// Reads a struct from an older or newer header. NULL gives the defaults. Newer fields must be zero.
///
/// # Safety
/// Unless it is NULL, `pointer` must be valid for as many bytes as its `size` field says.
#[inline(always)]
pub(super) unsafe fn read<T: Growable>(pointer: *const T, name: &str) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller vouches for `size` bytes, and any bytes make a valid `T`.
    unsafe {
        if !pointer.is_null() {
            check_array(pointer, 1, name)?;
            if pointer.cast::<usize>().read() == size_of::<T>() {
                return Ok(pointer.read());
            }
            let bytes = std::slice::from_raw_parts(pointer.cast::<u8>(), checked_size(pointer, name)?);
            let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
            if newer.iter().any(|&byte| byte != 0) {
                return Err(error!(
                    Unsupported,
                    "{name} sets a field that kvferry {} does not know; upgrade it",
                    crate::VERSION
                ));
            }
            std::ptr::copy_nonoverlapping(known.as_ptr(), value.as_mut_ptr().cast(), known.len());
        }
        Ok(value.assume_init())
    }
}

/// Visits an array of such structs, which are as far apart as the first one's size.
///
/// # Safety
/// Unless it is NULL, `data` must point to `count` of them.
pub(super) unsafe fn read_each<T: Growable>(
    data: *const T,
    count: usize,
    name: &str,
    mut visit: impl FnMut(usize, T) -> Result<()>,
) -> Result<()> {
    if count > 0 {
        // SAFETY: the caller vouches for the array.
        unsafe {
            check_array(data, count, name)?;
            let stride = checked_size(data, name)?;
            for index in 0..count {
                let item = data.byte_add(index * stride);
                require!(
                    item.cast::<usize>().read() == stride,
                    "{name}[{index}].size differs from {name}[0].size, {stride}"
                );
                visit(index, read(item, name)?)?;
            }
        }
    }
    Ok(())
}

/// Fills in as much of the caller's struct as both headers know, leaving its `size` alone.
///
/// # Safety
/// As for [`read`], and the bytes must be writable.
pub(super) unsafe fn fill<T: Growable>(out: *mut T, name: &str, make: impl FnOnce() -> Result<T>) -> Result<()> {
    require!(!out.is_null(), "{name} is NULL");
    // SAFETY: the caller vouches for `size` bytes, and no more than those are written.
    unsafe {
        let (skip, size) = (size_of::<usize>(), checked_size(out, name)?.min(size_of::<T>()));
        let value = make()?;
        std::ptr::copy_nonoverlapping(
            (&raw const value).cast::<u8>().add(skip),
            out.cast::<u8>().add(skip),
            size - skip,
        );
    }
    Ok(())
}

/// A constant where 0 means that none is given.
pub(super) fn optional<T: TryFrom<u32, Error = Error>>(value: u32) -> Result<Option<T>> {
    (value != 0).then(|| T::try_from(value)).transpose()
}

/// Refuses bits of `flags` outside `known`.
pub(super) fn check_flags(flags: u32, known: u32, name: &str) -> Result<()> {
    require!(flags & !known == 0, "{name} is {flags:#x}, which has unknown flags {:#x}", flags & !known);
    Ok(())
}

/// Refuses a `reserved` field that is set, so that a later release can give it a meaning.
pub(super) fn check_reserved(reserved: u32, name: &str) -> Result<()> {
    require!(reserved == 0, "{name} is {reserved}; zero the struct before filling it in");
    Ok(())
}

/// # Safety
/// `stream` must be NULL or a live stream.
pub(super) unsafe fn order(order: u32, stream: *mut c_void) -> Result<Order> {
    // SAFETY: the caller vouches for the stream.
    let named = || unsafe { Stream::from_raw(stream) };
    match order {
        KVF_ORDER_NONE if stream.is_null() => Ok(Order::Unordered),
        KVF_ORDER_NONE => {
            Err(error!(InvalidArgument, "a stream is given, but order is KVF_ORDER_NONE, which would ignore it"))
        }
        KVF_ORDER_AFTER_STREAM => named().map(Order::After),
        KVF_ORDER_ON_STREAM => named().map(Order::On),
        _ => Err(error!(
            InvalidArgument,
            "order is {order}; pass KVF_ORDER_NONE, KVF_ORDER_AFTER_STREAM or KVF_ORDER_ON_STREAM"
        )),
    }
}

pub(super) fn timeout(nanoseconds: u64) -> Option<Duration> {
    (nanoseconds != KVF_FOREVER).then(|| Duration::from_nanos(nanoseconds))
}

/// The caller's own pointer, handed back to its callback on any thread.
#[derive(Clone, Copy)]
pub(super) struct UserData(pub *mut c_void);

// SAFETY: the header says that callbacks run on any thread.
unsafe impl Send for UserData {}
// SAFETY: likewise.
unsafe impl Sync for UserData {}

impl UserData {
    pub fn get(self) -> *mut c_void {
        self.0
    }
}
