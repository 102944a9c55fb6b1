//! Why a node did not do what a client asked.

/// A call that was not carried out, or whose result the node cannot tell.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Denial {
    /// What the caller can do about it.
    pub kind: DenialKind,
    /// The cause, for people.
    pub message: String,
}

/// The kinds of [`Denial`]. Only [`Unavailable`](Self::Unavailable) is worth another try.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DenialKind {
    /// This node cannot do it now, and may or may not have done it. Repeating the call is safe.
    Unavailable,
    /// The request is wrong.
    Invalid,
    /// There is no such table, channel, consumer or transaction.
    NotFound,
    /// Another producer has opened the source, or an anonymous source has expired.
    Fenced,
    /// What the client has seen is no longer part of the cluster's history.
    HistoryChanged,
    /// Retention has dropped that part of the log.
    Gone,
    /// A query has run into a limit on time or memory.
    OverLimit,
    /// The credential is missing, unknown or too weak.
    Forbidden,
}

impl DenialKind {
    /// A denial of this kind.
    pub fn because(self, message: impl Into<String>) -> Denial {
        Denial { kind: self, message: message.into() }
    }
}

#[cfg(feature = "grpc")]
mod grpc {
    use tonic::{Code, Status};

    use super::{Denial, DenialKind};

    const CODES: [(DenialKind, Code); 8] = [
        (DenialKind::Invalid, Code::InvalidArgument),
        (DenialKind::NotFound, Code::NotFound),
        (DenialKind::Fenced, Code::Aborted),
        (DenialKind::HistoryChanged, Code::FailedPrecondition),
        (DenialKind::Gone, Code::OutOfRange),
        (DenialKind::OverLimit, Code::DeadlineExceeded),
        (DenialKind::Forbidden, Code::PermissionDenied),
        (DenialKind::Forbidden, Code::Unauthenticated),
    ];

    impl From<Denial> for Status {
        fn from(denial: Denial) -> Status {
            let known = CODES.iter().find(|(kind, _)| *kind == denial.kind);
            Status::new(known.map_or(Code::Unavailable, |(_, code)| *code), denial.message)
        }
    }

    /// A broken connection shows under many codes, so all others mean "unavailable".
    impl From<Status> for Denial {
        fn from(status: Status) -> Denial {
            let known = CODES.iter().find(|(_, code)| *code == status.code());
            known.map_or(DenialKind::Unavailable, |(kind, _)| *kind).because(status.message())
        }
    }
}
