//! The one error type, and allocation that fails with it instead of aborting.

use std::fmt;

/// What kind of thing went wrong. Each value is also the status that the C ABI returns for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request was refused as malformed, before any write.
    InvalidArgument = 1,
    /// The request is well formed, but this machine, tier or route cannot serve it.
    Unsupported = 2,
    /// There is no usable CUDA driver or GPU.
    NoGpu = 3,
    /// Host, pinned or device memory ran out.
    OutOfMemory = 4,
    /// The CUDA driver reported an error.
    Cuda = 5,
    /// A wait reached its deadline. The transfer goes on, and its memory is still in use.
    Timeout = 6,
    /// The work was cancelled.
    Cancelled = 7,
    /// The call would have blocked, or something else holds the resource.
    Busy = 8,
    /// A system call failed.
    Io = 9,
    /// Data is damaged, or is not what was expected.
    Corrupt = 10,
    /// A file, tensor or block does not exist.
    NotFound = 11,
    /// Another process or the link to it failed.
    Remote = 12,
    /// A bug in this library.
    Internal = 13,
    /// A block found no room in a pool's budget.
    NoRoom = 14,
}

/// A failure: its kind, and a message that names the argument, its value and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    detail: Detail,
}

/// What a program may need to know of an error beyond its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detail {
    None,
    /// The `errno` behind it.
    Os(i32),
    /// A cache does not hold a block that was asked for, which is no fault.
    Miss,
    /// The transfer that this one was to follow did not arrive.
    Unmet,
}

const UNMET: &str = "an earlier transfer did not arrive: ";

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), detail: Detail::None }
    }

    /// A block that a cache does not hold.
    pub(crate) fn miss(message: impl Into<String>) -> Self {
        Self { detail: Detail::Miss, ..Self::new(ErrorKind::NotFound, message) }
    }

    /// The same error, with the `errno` that caused it or that stands for it.
    pub(crate) fn with_errno(self, errno: i32) -> Self {
        Self { detail: Detail::Os(errno), ..self }
    }

    /// A failed system call; `what` says what was being done.
    pub(crate) fn io(what: impl fmt::Display, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let kind = match cause.kind() {
            std::io::ErrorKind::NotFound => ErrorKind::NotFound,
            std::io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        Self {
            kind,
            message: format!("{what}: {cause}"),
            detail: cause.raw_os_error().map_or(Detail::None, Detail::Os),
        }
    }

    /// The error of a transfer that was to follow one which ended with this. Along a chain, it names only the first.
    pub(crate) fn into_cause_of_cancel(self) -> Self {
        let first = match self.detail {
            Detail::Unmet => self.message.split_once(UNMET).map_or("", |(_, rest)| rest),
            _ => &self.message,
        };
        // Each transfer adds where it failed, in brackets.
        let first = first.rsplit_once(" (copy ").map_or(first, |(cause, _)| cause);
        Self { kind: ErrorKind::Cancelled, message: format!("{UNMET}{first}"), detail: Detail::Unmet }
    }

    /// Puts `what` in front of the message.
    pub(crate) fn within(self, what: impl fmt::Display) -> Self {
        Self { message: format!("{what}: {}", self.message), ..self }
    }

    /// Puts `remark` behind the message.
    pub(crate) fn followed_by(self, remark: impl fmt::Display) -> Self {
        Self { message: format!("{}{remark}", self.message), ..self }
    }

    /// Puts the caller's label, if there is one, in front of the message, escaped so that it stays text.
    pub(crate) fn labelled(self, label: Option<&str>) -> Self {
        match label {
            Some(label) => self.within(format_args!("{label:?}")),
            None => self,
        }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause, in words.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The `errno` behind it, such as `ENOENT` for a missing file or `EEXIST` for one that is in the way.
    pub fn raw_os_error(&self) -> Option<i32> {
        if let Detail::Os(errno) = self.detail { Some(errno) } else { None }
    }

    pub(crate) fn is_miss(&self) -> bool {
        self.detail == Detail::Miss
    }
}

/// Makes an [`Error`] from a kind's name and a format string.
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($format)+))
    };
}

/// Returns an `InvalidArgument` error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($format:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::error!(InvalidArgument, $($format)+)),
        }
    };
}

pub(crate) use {error, require};

/// An empty vector with room for `count` items. Every allocation whose size the caller controls goes through here.
pub(crate) fn try_vec<T>(count: usize, what: &str) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(count).map_err(|_| error!(OutOfMemory, "out of memory for {count} {what}"))?;
    Ok(items)
}

/// Collects `items` into a vector made by [`try_vec`].
pub(crate) fn try_collect<T>(items: impl ExactSizeIterator<Item = T>, what: &str) -> Result<Vec<T>> {
    let mut collected = try_vec(items.len(), what)?;
    collected.extend(items);
    Ok(collected)
}

/// Appends `item` to a vector whose length the caller controls.
pub(crate) fn try_push<T>(items: &mut Vec<T>, item: T, what: &str) -> Result<()> {
    items.try_reserve(1).map_err(|_| error!(OutOfMemory, "out of memory for {} {what}", items.len() + 1))?;
    items.push(item);
    Ok(())
}

/// Collects `items`, whose count is not known beforehand.
pub(crate) fn try_gather<T>(items: impl IntoIterator<Item = T>, what: &str) -> Result<Vec<T>> {
    let mut gathered = Vec::new();
    items.into_iter().try_for_each(|item| try_push(&mut gathered, item, what)).map(|()| gathered)
}

/// Runs `work`, turning a panic into an `Internal` error.
pub(crate) fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(error!(Internal, "a bug in kvferry: {}", text.unwrap_or("a panic with no message")))
    })
}

/// Makes room for `more` items in a list that is mostly short, but whose length the caller controls.
pub(crate) fn try_grow<A: smallvec::Array>(items: &mut smallvec::SmallVec<A>, more: usize, what: &str) -> Result<()> {
    items.try_reserve(more).map_err(|_| error!(OutOfMemory, "out of memory for {} {what}", items.len() + more))
}
