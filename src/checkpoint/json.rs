//! Reading large JSON objects member by member, so that repeats are seen and limits hold before memory is spent.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use super::limits::{MAX_NESTING, MAX_TENSORS};
use crate::error::{Error, Result, error};
use crate::parsing;

/// A string, borrowed from the input unless it holds escapes.
#[derive(Deserialize)]
pub(super) struct Str<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A reader of one object. It is handed each key, and must take that key's value from the map.
pub(super) trait Members<'de> {
    /// What the object is, for the message when something else stands in its place.
    const WHAT: &'static str;

    fn member<A: MapAccess<'de>>(&mut self, key: Cow<'de, str>, map: &mut A) -> Result<(), A::Error>;
}

/// Drives a [`Members`] over one object.
pub(super) struct Object<'a, M>(pub &'a mut M);

impl<'de, M: Members<'de>> Visitor<'de> for Object<'_, M> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(M::WHAT)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(Str(key)) = map.next_key()? {
            self.0.member(key, &mut map)?;
        }
        Ok(())
    }
}

impl<'de, M: Members<'de>> de::DeserializeSeed<'de> for Object<'_, M> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

/// Reads `bytes`, which must hold one object and nothing else. `what` names it in messages.
pub(super) fn read<'de>(bytes: &'de [u8], what: &str, members: &mut impl Members<'de>) -> Result<()> {
    let text = str::from_utf8(bytes).map_err(|cause| error!(Corrupt, "the {what} is not UTF-8: {cause}"))?;
    check_limits(bytes, what)?;
    let mut input = serde_json::Deserializer::from_str(text);
    let parser = || {
        input.deserialize_map(Object(members))?;
        input.end()
    };
    parsing::run(parser, |cause| refusal(what, &cause))
}

fn refusal(what: &str, cause: &serde_json::Error) -> Error {
    match cause.classify() {
        serde_json::error::Category::Data => error!(Corrupt, "bad {what}: {cause}"),
        _ => error!(Corrupt, "the {what} is not valid JSON: {cause}"),
    }
}

/// A pass of its own, because the parser skips unknown values at any depth, and stores each member as it comes.
fn check_limits(bytes: &[u8], what: &str) -> Result<()> {
    let (mut depth, mut quoted, mut escaped) = (0usize, false, false);
    let mut members = [0; MAX_NESTING + 1];
    for &byte in bytes {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = quoted,
            b'"' => quoted = !quoted,
            b'{' | b'[' if !quoted && depth == MAX_NESTING => {
                return Err(error!(Corrupt, "the {what}'s nesting is deeper than the limit of {MAX_NESTING} levels"));
            }
            b'{' | b'[' if !quoted => {
                depth += 1;
                members[depth] = 0;
            }
            // The one member more is a header's metadata.
            b':' if !quoted && members[depth] > MAX_TENSORS => {
                return Err(error!(Corrupt, "the {what} holds more than the limit of {MAX_TENSORS} tensors or keys"));
            }
            b':' if !quoted => members[depth] += 1,
            b'}' | b']' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    match depth {
        0 => Ok(()),
        _ => Err(error!(Corrupt, "the {what} is truncated or is not valid JSON: a bracket is never closed")),
    }
}

/// Appends `item`, unless the list is at its `limit` or memory has run out.
pub(super) fn push<T, E: de::Error>(list: &mut Vec<T>, item: T, limit: usize, what: &str) -> Result<(), E> {
    if list.len() >= limit {
        return Err(E::custom(format_args!("it holds more than the limit of {limit} {what}")));
    }
    parsing::push(list, item, what)
}
