//! What a replica tells its operator. The simulator counts these, to show which paths it has reached.

use twinlog_txlog::Damage;

/// Something worth a line in a node's log.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Notice {
    #[error("founded a new cluster")]
    Founded,
    #[error("may vote, for logs that reach transaction {0}")]
    Admitted(u64),
    #[error("this folder is an old copy; not voting until every other member has reported")]
    Outdated,
    #[error("began timeline {0}, as its only voter")]
    Promoted(u64),
    #[error("joining timeline {0}")]
    Joining(u64),
    #[error("every member has joined this timeline, and votes again")]
    Rejoined,
    #[error("the members are now {0}")]
    Regrouped(String),
    #[error("leading in term {0}")]
    Leading(u64),
    #[error("no longer leading")]
    SteppedDown,
    #[error("a sync has stalled")]
    DiskStalled,
    #[error("passing the lead to {0}")]
    PassingLead(String),
    #[error("{0} is down or behind; committing without it")]
    OutOfStep(String),
    #[error("{0} is in step again")]
    InStep(String),
    #[error("dropped the uncommitted entries from {0} on")]
    Overwritten(u64),
    #[error("the leader has trimmed what this node lacks; the log now begins after {0}")]
    Rebased(u64),
    #[error("transaction {} is damaged in {}; asking for another copy", .0.index, .0.place)]
    Damaged(Damage),
    #[error("mended transaction {} in {}", .0.index, .0.place)]
    Mended(Damage),
}

/// Why a node cannot go on.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Fatal {
    #[error("transaction {} is damaged in {}, and no other node has a sound copy", .0.index, .0.place)]
    NoSoundCopy(Damage),
    #[error(
        "a promotion has begun timeline {number} after transaction {fork}, and this folder belongs to an \
         earlier one; it may hold later transactions, so move it somewhere safe and start the node again"
    )]
    Superseded { number: u64, fork: u64 },
}
