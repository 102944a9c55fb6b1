//! What is wrong with a cluster, and what would mend it.

use twinlog_client::Stopped;
use twinlog_proto::{Cause, ConnectorStatus, Failure, Health, connector_status::State};

use super::Survey;

impl Survey<'_> {
    fn advise_on(&self, stopped: &Stopped, failure: &Failure) -> Option<String> {
        let (input, error) = (failure.input(), failure.error_text());
        let (what, flag) = match stopped {
            Stopped::Partition(number) => (format!("partition {number}"), format!("--partition {number}")),
            Stopped::Source(name) => (format!("source {name}"), format!("--source {}", quoted(name))),
            Stopped::Input(name, _) => {
                let has_stopped_more = self.stops.iter().any(|(other, _)| *other == Stopped::source_of(name))
                    || self
                        .reachable()
                        .any(|status| status.stop.as_ref().is_some_and(|stop| stop.input() == input));
                let advice = "It runs when its sender sends it again, or `resume --quarantine` sets it aside";
                return (!has_stopped_more && failure.action != "retry")
                    .then(|| format!("{input} has failed: {error}. {advice}."));
            }
        };
        Some(format!(
            "{what} stopped on {input}: {error}. `resume {flag}` tries it again; with --quarantine, that sets it aside."
        ))
    }

    /// What is wrong, each with the command that mends it.
    pub(super) fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (node, status) in &self.nodes {
            let name = &node.name;
            let Some(status) = status else {
                problems.push(format!(
                    "{name} is unreachable. Start it with `node {name}`, or all nodes with `up`."
                ));
                continue;
            };
            if status.members != self.config.members() {
                problems.push(format!("{name} has other members than twinlog.toml. Copy that to its host, and run `member apply`."));
            }
            if let Some(stop) = status.stop.as_ref().filter(|stop| stop.action == "upgrade") {
                problems.push(format!(
                    "{name} runs no handlers: {}. Restart it with the present build.",
                    stop.error_text()
                ));
            } else if let Some(stop) = &status.stop {
                let offender = stop.input();
                problems.push(format!(
                    "{name} stopped on {offender} ({}): {}. Restart it with `resume {name}`.",
                    stop.action,
                    stop.error_text()
                ));
            }
            problems.extend(status.problems.iter().map(|problem| format!("{problem}.")));
        }
        problems.extend(
            self.stops.iter().filter_map(|(what, stop)| self.advise_on(what, stop.failure.as_ref()?)),
        );
        problems.extend(self.connectors().iter().filter_map(advise_on_connector));
        let has_offender = self
            .reachable()
            .filter_map(|status| status.stop.as_ref())
            .any(|stop| stop.action == "rollback-and-stop");
        match self.health() {
            Health::Halted if has_offender => {
                problems.push(
                    "Deploy a fix and restart the nodes, or set the input aside with `resume --quarantine`."
                        .into(),
                );
            }
            Health::Unavailable => {
                problems.extend(self.newest().filter(|status| !status.waiting_for.is_empty()).map(|status| {
                    format!(
                        "If what {0} waits for is lost for good, `promote {0}` goes on without it.",
                        status.name
                    )
                }))
            }
            _ => {}
        }
        problems
    }
}

fn advise_on_connector(connector @ ConnectorStatus { name, error, .. }: &ConnectorStatus) -> Option<String> {
    let (error, again) = (Cause::text(error), format!("`resume --connector {name}` tries again"));
    match connector.state() {
        State::Reconnecting => Some(format!("connector {name} is reconnecting: {error}.")),
        State::Stopped if connector.is_sink => Some(format!(
            "connector {name} has stopped: {error}. {again}; with --from N, it passes over the outputs before N."
        )),
        State::Stopped => Some(format!("connector {name} has stopped: {error}. {again}.")),
        _ => None,
    }
}

/// A name as a shell would have it.
fn quoted(name: &str) -> String {
    match name.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter)) {
        true => name.into(),
        false => format!("'{}'", name.replace('\'', r"'\''")),
    }
}
