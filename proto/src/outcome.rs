//! What can become of an input.

use std::fmt;

/// What became of an input. The discriminants are stored in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Outcome {
    /// The handler ran, and its effects are committed.
    Committed = 0,
    /// The application said no. Nothing changed.
    Rejected = 1,
    /// It failed, and the failure policy passed over it.
    Skipped = 2,
    /// It failed, and is kept aside.
    Quarantined = 3,
    /// It failed, and was sent to the dead letters.
    DeadLettered = 4,
    /// It is safely held, to run later.
    Parked = 5,
    /// It was never taken in: of an unknown type, undecodable, too large, or under a used number or key.
    Refused = 6,
    /// It was settled before, and its sender has confirmed the answer.
    Duplicate = 7,
}

impl Outcome {
    /// Every outcome, in the order of its code.
    pub const ALL: [Outcome; 8] = [
        Outcome::Committed,
        Outcome::Rejected,
        Outcome::Skipped,
        Outcome::Quarantined,
        Outcome::DeadLettered,
        Outcome::Parked,
        Outcome::Refused,
        Outcome::Duplicate,
    ];

    /// The name used in JSON and by the commands.
    pub fn name(self) -> &'static str {
        match self {
            Outcome::Committed => "committed",
            Outcome::Rejected => "rejected",
            Outcome::Skipped => "skipped",
            Outcome::Quarantined => "quarantined",
            Outcome::DeadLettered => "dead_lettered",
            Outcome::Parked => "parked",
            Outcome::Refused => "refused",
            Outcome::Duplicate => "duplicate",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
