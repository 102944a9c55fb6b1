//! The failure policy, as the settings give it.

use std::{fmt, num::NonZero, str::FromStr, time::Duration};

use regex::Regex;
use serde::{
    Deserialize, Deserializer,
    de::{Error, IntoDeserializer},
};
use twinlog_proto::{Cause, short_name, system::CHANNELS};

use crate::{
    batch::check_name,
    matcher::{self, kind, parsed},
};

const DELAY_MAX: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const RATE_MAX: u64 = 1_000_000;

/// What to do with an input that has failed. The attempt itself is always undone and recorded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Roll back the whole open batch and stop the engine. The backup takes over, and tries the input.
    #[default]
    RollbackAndStop,
    /// Roll back the batch, set the input aside, and stop the engine. The backup goes on without it.
    QuarantineAndStop,
    /// Answer the input as skipped, and go on.
    LogAndContinue,
    /// Keep the input, send it to the channel `dead-letters`, and go on.
    DeadLetter,
    /// Park the input, and all later ones of its partition.
    StopPartition,
    /// Leave the input unanswered, and take no more from its source.
    StopSource,
}

/// Which form of an input is sent as a dead letter or a report.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Payload {
    /// As it arrived.
    #[default]
    Original,
    /// As the transforms left it.
    Current,
}

/// How a cluster deals with failures.
#[derive(Debug, Clone)]
pub struct Policy {
    /// The action when no rule matches.
    pub on_failure: Action,
    /// The first that matches applies.
    pub rules: Vec<Rule>,
    /// How many partitions a new cluster gets.
    pub partitions: u64,
    /// The consumers that must have taken a quarantined input before its sender is answered.
    pub quarantine_sinks: Vec<String>,
}

/// One `[[failure_rule]]`. A matcher that is absent matches everything.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Rule {
    /// Matches this kind of error and all beneath it.
    #[serde(deserialize_with = "kind")]
    pub kind: Option<String>,
    /// Matches anywhere in the same error's message.
    #[serde(deserialize_with = "parsed")]
    pub message: Option<Regex>,
    /// Matches inputs of the type with this full or short name.
    pub input: Option<String>,
    /// How many attempts there are in all, if more than one.
    pub attempts: Option<NonZero<u64>>,
    /// The wait between attempts.
    #[serde(deserialize_with = "delay")]
    pub delay: Duration,
    /// What to do once the attempts are used up, if not `on_failure`.
    pub action: Option<Action>,
    /// Which form of the input is sent.
    pub payload: Payload,
    /// A channel that hears of every failed attempt.
    #[serde(deserialize_with = "channel")]
    pub report: Option<String>,
    /// Beyond this rate, `on_failure` applies instead of the action.
    #[serde(deserialize_with = "parsed")]
    pub at_most: Option<Rate>,
}

/// So many times within any stretch of time of this length. It is written as `100/1m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub(crate) times: u64,
    pub(crate) within: Duration,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            on_failure: Action::default(),
            rules: Vec::new(),
            partitions: 64,
            quarantine_sinks: Vec::new(),
        }
    }
}

impl From<Action> for Policy {
    fn from(on_failure: Action) -> Policy {
        Policy { on_failure, ..Policy::default() }
    }
}

impl Rule {
    /// Whether it is for inputs of the type with this full name.
    pub fn is_for(&self, type_name: &str) -> bool {
        self.input.as_deref().is_none_or(|input| input == type_name || input == short_name(type_name))
    }

    pub(crate) fn matches(&self, type_name: &str, error: &[Cause]) -> bool {
        self.is_for(type_name) && matcher::matches(self.kind.as_deref(), self.message.as_ref(), error)
    }
}

impl Action {
    /// Every action.
    pub const ALL: [Action; 6] = [
        Action::RollbackAndStop,
        Action::QuarantineAndStop,
        Action::LogAndContinue,
        Action::DeadLetter,
        Action::StopPartition,
        Action::StopSource,
    ];

    /// The name used in settings and in the log.
    pub fn name(self) -> &'static str {
        match self {
            Action::RollbackAndStop => "rollback-and-stop",
            Action::QuarantineAndStop => "quarantine-and-stop",
            Action::LogAndContinue => "log-and-continue",
            Action::DeadLetter => "dead-letter",
            Action::StopPartition => "stop-partition",
            Action::StopSource => "stop-source",
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Action {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Action, Self::Err> {
        Action::deserialize(name.into_deserializer())
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Rate, String> {
        let parse = |(times, within): (&str, &str)| {
            let times = times.trim().parse().ok().filter(|times| (1..=RATE_MAX).contains(times))?;
            let within = humantime::parse_duration(within.trim()).ok();
            Some(Rate { times, within: within.filter(|within| !within.is_zero() && *within <= DELAY_MAX)? })
        };
        let rule =
            || format!("expected a count of 1 to {RATE_MAX} and a time of up to a year, such as 100/1m");
        text.split_once('/').and_then(parse).ok_or_else(rule)
    }
}

fn delay<'de, D: Deserializer<'de>>(text: D) -> Result<Duration, D::Error> {
    let delay = humantime::parse_duration(&String::deserialize(text)?).map_err(D::Error::custom)?;
    if delay <= DELAY_MAX { Ok(delay) } else { Err(D::Error::custom("a delay is at most a year")) }
}

fn channel<'de, D: Deserializer<'de>>(text: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(text)?;
    check_name("channel", &name).map_err(D::Error::custom)?;
    match CHANNELS.contains(&name.as_str()) {
        true => Err(D::Error::custom(format!(
            "{name} is only for inputs that are set aside; name another channel"
        ))),
        false => Ok(Some(name)),
    }
}
