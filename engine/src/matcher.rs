//! The `kind` and `message` by which failure rules and reconnect rules match an error.

use std::{fmt::Display, str::FromStr};

use regex::Regex;
use serde::{Deserialize, Deserializer, de::Error};
use twinlog_proto::Cause;

/// Whether one of `errors` is of this kind or beneath it, and has a matching message. What is absent matches everything.
pub fn matches(kind: Option<&str>, message: Option<&Regex>, errors: &[Cause]) -> bool {
    errors.iter().any(|error| {
        kind.is_none_or(|kind| error.is(kind))
            && message.is_none_or(|message| message.is_match(&error.message))
    })
}

/// Reads a rule's `kind`.
pub fn kind<'de, D: Deserializer<'de>>(text: D) -> Result<Option<String>, D::Error> {
    match String::deserialize(text)? {
        kind if kind.split('.').all(|part| !part.is_empty() && !part.contains('*')) => Ok(Some(kind)),
        _ => Err(D::Error::custom(
            "expected a kind such as io or io.timed-out, which matches all beneath it too",
        )),
    }
}

/// Reads a rule's `message`, or anything else that is written as text.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(text: D) -> Result<Option<T>, D::Error> {
    String::deserialize(text)?.parse().map(Some).map_err(D::Error::custom)
}
