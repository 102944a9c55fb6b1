//! What an application's own failure strategy sees, and what it chooses.

use std::time::Duration;

use twinlog_proto::{Cause, Failure, Message};

use crate::{Action, Channel, Payload, Rule};

/// A failed attempt, which has been undone.
pub struct Failed<'a> {
    pub(crate) failure: &'a Failure,
    pub(crate) current: &'a [u8],
    pub(crate) by_rules: &'a Remedy,
}

/// What to do about a failure. A rule gives one, and so does a strategy.
#[derive(Debug, Clone)]
pub struct Remedy {
    pub(crate) action: Action,
    pub(crate) attempts: u64,
    pub(crate) delay: Duration,
    pub(crate) payload: Payload,
    pub(crate) report: Option<String>,
    pub(crate) reply: Option<(&'static str, Vec<u8>)>,
}

impl Failed<'_> {
    /// The error, then its causes.
    pub fn error(&self) -> &[Cause] {
        &self.failure.error
    }

    /// Whether the error or one of its causes is of this kind, or of one beneath it.
    pub fn is(&self, kind: &str) -> bool {
        self.error().iter().any(|cause| cause.is(kind))
    }

    /// The input as it arrived, if it is an `M`.
    pub fn original<M: Message>(&self) -> Option<M> {
        self.decode(&self.failure.payload)
    }

    /// The input as the transforms left it, if it is an `M`.
    pub fn current<M: Message>(&self) -> Option<M> {
        self.decode(self.current)
    }

    /// The name of the input's source.
    pub fn source(&self) -> &str {
        &self.failure.source
    }

    /// The input's number within its source.
    pub fn seq(&self) -> u64 {
        self.failure.seq
    }

    /// Which attempt this was, from 1.
    pub fn attempt(&self) -> u64 {
        self.failure.attempt
    }

    /// What the rules would do, for a strategy that changes only part of it.
    pub fn by_rules(&self) -> Remedy {
        self.by_rules.clone()
    }

    fn decode<M: Message>(&self, payload: &[u8]) -> Option<M> {
        M::decode(payload).ok().filter(|_| self.failure.r#type == M::NAME)
    }
}

impl Remedy {
    /// This action, after one attempt.
    pub fn new(action: Action) -> Remedy {
        Remedy::of(&Rule::default(), action)
    }

    pub(crate) fn of(rule: &Rule, on_failure: Action) -> Remedy {
        Remedy {
            action: rule.action.unwrap_or(on_failure),
            attempts: rule.attempts.map_or(1, u64::from),
            delay: rule.delay,
            payload: rule.payload,
            report: rule.report.clone(),
            reply: None,
        }
    }

    /// The action.
    pub fn action(&self) -> Action {
        self.action
    }

    /// Takes the action only once there have been so many attempts in all, `delay` apart.
    pub fn after_attempts(self, attempts: u64, delay: Duration) -> Remedy {
        Remedy { attempts, delay, ..self }
    }

    /// Chooses the form of the input that is sent as a dead letter or a report.
    pub fn with_payload(self, payload: Payload) -> Remedy {
        Remedy { payload, ..self }
    }

    /// Reports the attempt on a channel that the application has declared.
    pub fn with_report(self, channel: Channel<Failure>) -> Remedy {
        Remedy { report: Some(channel.name().into()), ..self }
    }

    /// Gives the sender a reply, if the action answers it.
    pub fn with_reply<M: Message>(self, reply: &M) -> Remedy {
        Remedy { reply: Some((M::NAME, reply.encode_to_vec())), ..self }
    }
}
