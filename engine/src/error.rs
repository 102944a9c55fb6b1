//! What a handler returns when it does not commit.

use std::{borrow::Cow, error::Error as StdError, fmt, io};

use heck::ToKebabCase;
use twinlog_proto::{Cause, Message};

/// So much of a reason or of an error's message is kept.
const TEXT_BYTES_MAX: usize = 4096;
const CAUSES_MAX: usize = 16;

/// What filters, transforms and handlers return.
pub type Result<T> = std::result::Result<T, Error>;

/// A rejection, made by [`reject`], or a failure, made by [`fail`] or by `?` on any other error.
///
/// Both undo the input's writes and outputs. A rejection is then its outcome; a failure goes to the
/// failure policy.
pub struct Error(pub(crate) Kind);

pub(crate) enum Kind {
    Rejection { reason: Cow<'static, str>, reply: Option<Box<(&'static str, Vec<u8>)>> },
    Failure(Vec<Cause>),
}

/// A business "no", such as `reject("insufficient-funds")`.
#[inline]
pub fn reject(reason: impl Into<Cow<'static, str>>) -> Error {
    Error(Kind::Rejection { reason: reason.into(), reply: None })
}

/// Rejects the input with `reason`, unless `condition` holds.
#[inline]
pub fn require(condition: bool, reason: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(reject(reason)) }
}

/// A failure of a dotted `kind`, such as `fail("rates.stale", "the last rate is an hour old")`.
pub fn fail(kind: &str, message: impl fmt::Display) -> Error {
    Error(Kind::Failure(vec![cause(kind, &message)]))
}

impl Error {
    /// The reason, if this is a rejection.
    pub fn rejection(&self) -> Option<&str> {
        match &self.0 {
            Kind::Rejection { reason, .. } => Some(reason),
            Kind::Failure(_) => None,
        }
    }

    /// Says in front of a failure's message what it is about.
    pub fn about(mut self, subject: impl fmt::Display) -> Error {
        if let Kind::Failure(causes) = &mut self.0 {
            causes[0].message = clip(&format!("{subject}: {}", causes[0].message)).into();
        }
        self
    }

    /// The error, then its causes. A rejection is one error of the kind `rejected`.
    pub fn into_causes(self) -> Vec<Cause> {
        match self.0 {
            Kind::Rejection { reason, .. } => vec![cause("rejected", &reason)],
            Kind::Failure(causes) => causes,
        }
    }

    /// Gives a rejection a reply. A failure has none, and stays as it is.
    pub fn with_reply<M: Message>(mut self, message: &M) -> Error {
        if let Kind::Rejection { reply, .. } = &mut self.0 {
            *reply = Some(Box::new((M::NAME, message.encode_to_vec())));
        }
        self
    }

    /// Adds `error` and its sources to a failure's causes. A rejection has none, and stays as it is.
    pub fn caused_by(mut self, error: impl StdError + 'static) -> Error {
        if let Kind::Failure(causes) = &mut self.0 {
            let chain = std::iter::successors(Some(&error as &dyn StdError), |error| (*error).source());
            let room = CAUSES_MAX.saturating_sub(causes.len());
            causes.extend(chain.take(room).map(|error| cause(&kind_of(error), &error)));
        }
        self
    }
}

impl<E: StdError + 'static> From<E> for Error {
    fn from(error: E) -> Error {
        Error(Kind::Failure(Vec::new())).caused_by(error)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Rejection { reason, .. } => formatter.debug_tuple("Rejection").field(reason).finish(),
            Kind::Failure(causes) => formatter.debug_tuple("Failure").field(causes).finish(),
        }
    }
}

fn kind_of(error: &(dyn StdError + 'static)) -> String {
    match error.downcast_ref::<io::Error>() {
        Some(error) => format!("io.{}", format!("{:?}", error.kind()).to_kebab_case()),
        None => "error".into(),
    }
}

pub(crate) fn cause(kind: &str, message: &dyn fmt::Display) -> Cause {
    Cause { kind: clip(kind).into(), message: clip(&message.to_string()).into() }
}

/// Shortens a text so that its record always fits in a transaction.
pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(TEXT_BYTES_MAX)]
}
