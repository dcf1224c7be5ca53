//! Lists that grow while JSON is parsed. serde passes on only the text of an error, so running out of memory is
//! noted beside the parser, where it cannot be confused with bad input.

use std::cell::Cell;

use serde::de;

use crate::error::{Error, Result, try_push};

thread_local! {
    static OUT_OF_MEMORY: Cell<Option<Error>> = const { Cell::new(None) };
}

/// Appends `item` inside a parser that [`run`] started.
pub(crate) fn push<T, E: de::Error>(list: &mut Vec<T>, item: T, what: &str) -> Result<(), E> {
    let Err(cause) = try_push(list, item, what) else { return Ok(()) };
    let failure = E::custom(&cause);
    OUT_OF_MEMORY.set(Some(cause));
    Err(failure)
}

/// Runs a parser. Unless memory ran out, `refusal` says what was wrong with the input.
pub(crate) fn run<T>(
    parser: impl FnOnce() -> serde_json::Result<T>,
    refusal: impl FnOnce(serde_json::Error) -> Error,
) -> Result<T> {
    parser().map_err(|cause| OUT_OF_MEMORY.take().unwrap_or_else(|| refusal(cause)))
}
