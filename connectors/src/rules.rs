//! Reconnect rules: whether a connector tries again after an error, or stops.

use regex::Regex;
use serde::Deserialize;
use twinlog_engine::matcher::{self, kind, parsed};
use twinlog_proto::Cause;

use crate::BuiltInRules;

/// Every connector's own rules end with these.
const COMMON: BuiltInRules =
    &[("auth", Reaction::Error), ("tls", Reaction::Error), ("io", Reaction::Reconnect)];

/// What a connector does after an error. Neither loses anything.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reaction {
    /// Connect again, after a pause that grows.
    Reconnect,
    /// Stop until an operator resumes it, or another node takes over.
    Error,
}

/// One `[[reconnect_rule]]`. A matcher that is absent matches everything.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Matches connectors of this type.
    pub connector: Option<String>,
    /// Matches the connector of this name.
    pub name: Option<String>,
    /// Matches this kind of error and all beneath it.
    #[serde(default, deserialize_with = "kind")]
    pub kind: Option<String>,
    /// Matches anywhere in the same error's message.
    #[serde(default, deserialize_with = "parsed")]
    pub message: Option<Regex>,
    /// What to do.
    pub action: Reaction,
}

/// The rules that bear on one connector.
pub(crate) struct Rules {
    users: Vec<Rule>,
    built_in: Vec<Rule>,
}

impl Rules {
    pub fn new(users: &[Rule], connector: &str, name: &str, built_in: BuiltInRules) -> Rules {
        let is_for_it = |rule: &&Rule| {
            rule.connector.as_ref().is_none_or(|wanted| wanted == connector)
                && rule.name.as_ref().is_none_or(|wanted| wanted == name)
        };
        let rule = |&(kind, action): &(&str, _)| Rule {
            connector: None,
            name: None,
            kind: Some(kind.into()),
            message: None,
            action,
        };
        Rules {
            users: users.iter().filter(is_for_it).cloned().collect(),
            built_in: built_in.iter().chain(COMMON).map(rule).collect(),
        }
    }

    pub fn judge(&self, chain: &[Cause]) -> Reaction {
        let (error, causes) = chain.split_at(chain.len().min(1));
        let steps =
            [(&self.users, error), (&self.users, causes), (&self.built_in, error), (&self.built_in, causes)];
        let found = steps.into_iter().find_map(|(rules, errors)| {
            rules.iter().find(|rule| matcher::matches(rule.kind.as_deref(), rule.message.as_ref(), errors))
        });
        found.map_or(Reaction::Error, |rule| rule.action)
    }
}
