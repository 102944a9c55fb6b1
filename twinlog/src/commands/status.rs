//! `status`

use std::time::{Duration, Instant};

use anyhow::bail;
use serde_json::{Map, Value, json};
use twinlog_client::{Stop, Stopped};
use twinlog_proto::{
    Cause, ConnectorStatus, Failure, Health, NodeStatus, Outcome, Role, connector_status::State,
};
use twinlog_server::NodeConfig;

use super::{Cluster, STATUS_PATIENCE, duration, label};
use crate::output;

#[derive(clap::Args)]
pub(super) struct Status {
    /// Wait until the health is exactly this
    #[arg(long, value_name = "HEALTH", value_parser = ["protected", "degraded", "halted", "unavailable"])]
    wait: Option<String>,
    /// How long to wait
    #[arg(long, default_value = "10s", value_parser = duration)]
    timeout: Duration,
}

/// All nodes' views, taken together.
pub(super) struct Survey<'a> {
    pub nodes: Vec<(&'a NodeConfig, Option<NodeStatus>)>,
    /// What failures have stopped. Only `status` asks for it.
    stops: Vec<(Stopped, Stop)>,
}

impl Status {
    pub async fn run(self, cluster: &Cluster) -> anyhow::Result<()> {
        let started = Instant::now();
        loop {
            let mut survey = Survey::take(cluster).await;
            let health = label(survey.health().as_str_name());
            let awaited = self.wait.as_ref().filter(|awaited| **awaited != health);
            if awaited.is_some() && started.elapsed() < self.timeout {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            }
            if let Some(newest) = survey.newest() {
                let client = cluster.client.clone().with_timeout(STATUS_PATIENCE);
                survey.stops = client.stops_of(cluster.node(&newest.name)?.0).await.unwrap_or_default();
            }
            if cluster.json { output::line(survey.to_json()) } else { survey.print() }?;
            let Some(awaited) = awaited else { return Ok(()) };
            bail!("the cluster is {health}, and was not {awaited} within {:?}", self.timeout);
        }
    }
}

fn applied(status: &NodeStatus) -> Option<u64> {
    status.log.filter(|_| status.role() != Role::Witness).map(|log| log.applied_txn).filter(|txn| *txn > 0)
}

/// Adds to an object what it says of the failure that stopped something.
fn describe(mut object: Value, failure: &Failure) -> Value {
    (object["source"], object["seq"]) = (json!(failure.source), json!(failure.seq));
    (object["error"], object["action"]) = (json!(failure.error_text()), json!(failure.action));
    object
}

impl<'a> Survey<'a> {
    pub async fn take(cluster: &'a Cluster) -> Survey<'a> {
        Survey {
            nodes: cluster.config.nodes.iter().zip(cluster.statuses().await).collect(),
            stops: Vec::new(),
        }
    }

    pub fn reachable(&self) -> impl Iterator<Item = &NodeStatus> {
        self.nodes.iter().filter_map(|(_, status)| status.as_ref())
    }

    /// The node that leads, unless another has since begun a later term.
    pub fn leader(&self) -> Option<&NodeStatus> {
        let leads = |status: &NodeStatus| status.leadership.is_some_and(|leadership| leadership.term > 0);
        let rank = |status: &&NodeStatus| {
            (status.leadership.map(|led| led.timeline), status.log.map(|log| log.term), leads(status))
        };
        self.reachable().max_by_key(rank).filter(|status| leads(status))
    }

    pub fn newest(&self) -> Option<&NodeStatus> {
        self.reachable().filter(|status| applied(status).is_some()).max_by_key(|status| applied(status))
    }

    fn health(&self) -> Health {
        let has_backup = self.reachable().any(|status| status.role() == Role::Backup);
        match self.leader().map_or(Health::Unavailable, NodeStatus::health) {
            // The primary has yet to notice.
            Health::Protected if !has_backup || self.reachable().count() < self.nodes.len() => {
                Health::Degraded
            }
            health => health,
        }
    }

    fn primary(&self) -> Option<&str> {
        self.leader().filter(|leader| leader.role() == Role::Primary).map(|leader| leader.name.as_str())
    }

    fn role(&self, status: Option<&NodeStatus>) -> String {
        let role = match status {
            Some(status) if status.role() == Role::Primary && self.primary() != Some(&status.name) => {
                Role::CatchingUp
            }
            status => status.map_or(Role::Unreachable, NodeStatus::role),
        };
        label(role.as_str_name())
    }

    fn counters(&self) -> impl Iterator<Item = (Outcome, u64)> {
        let totals = self.newest().and_then(|status| status.totals.clone()).unwrap_or_default();
        Outcome::ALL.into_iter().map(move |outcome| (outcome, totals.count(outcome)))
    }

    /// The connectors, as the leader has them.
    pub fn connectors(&self) -> &[ConnectorStatus] {
        self.leader().or(self.newest()).map_or(&[], |status| &status.connectors)
    }

    fn connector_rows(&self) -> Vec<Value> {
        let row = |connector: &ConnectorStatus| {
            json!({
                "name": connector.name,
                "type": connector.r#type,
                "role": if connector.is_sink { "sink" } else { "source" },
                "state": label(connector.state().as_str_name()),
                "lag": connector.lag,
                "messages": connector.messages,
                "errors": connector.errors,
                "last_error": Some(Cause::text(&connector.error)).filter(|error| !error.is_empty()),
            })
        };
        self.connectors().iter().map(row).collect()
    }

    fn to_json(&self) -> Value {
        let nodes = self.nodes.iter().map(|(node, status)| {
            let stop = status.as_ref().and_then(|status| status.stop.as_ref());
            json!({
                "name": node.name,
                "role": self.role(status.as_ref()),
                "url": node.url(),
                "pid": status.as_ref().map(|status| status.pid),
                "last_txn": status.as_ref().and_then(applied),
                "stop": stop.map(|stop| describe(json!({}), stop)),
            })
        });
        let counters: Map<_, _> =
            self.counters().map(|(outcome, count)| (outcome.name().into(), count.into())).collect();
        let waiting_for: std::collections::BTreeSet<_> =
            self.reachable().flat_map(|status| &status.waiting_for).collect();
        let stopped = |name: fn(&Stopped) -> Option<Value>| {
            Vec::from_iter(
                self.stops
                    .iter()
                    .filter_map(|(what, stop)| Some(describe(name(what)?, stop.failure.as_ref()?))),
            )
        };
        json!({
            "health": label(self.health().as_str_name()),
            "primary": self.primary(),
            "last_txn": self.newest().and_then(applied),
            "counters": self.newest().map(|_| counters),
            "stopped_partitions": stopped(|what| if let Stopped::Partition(number) = what { Some(json!({ "partition": number })) } else { None }),
            "stopped_sources": stopped(|what| if let Stopped::Source(name) = what { Some(json!({ "name": name })) } else { None }),
            "offenders": stopped(|what| matches!(what, Stopped::Input(..)).then(|| json!({}))),
            "nodes": nodes.collect::<Vec<_>>(),
            "connectors": self.connector_rows(),
            "waiting_for": waiting_for,
            "problems": self.problems(),
        })
    }

    fn print(&self) -> anyhow::Result<()> {
        let meaning = match self.health() {
            Health::Protected => "commits go to two disks, and a backup is ready to take over",
            Health::Degraded => "the primary commits, but with one copy or with nobody ready to take over",
            Health::Halted => "every engine has stopped on a failure; nothing is lost",
            Health::Unavailable => "no node can lead",
        };
        output::line(format_args!("{}: {meaning}\n", label(self.health().as_str_name())))?;
        let or_dash = |number: Option<u64>| number.map_or("-".into(), |number| number.to_string());
        let rows = self.nodes.iter().map(|(node, status)| {
            let (txn, pid) =
                (status.as_ref().and_then(applied), status.as_ref().map(|status| status.pid.into()));
            [node.name.clone(), self.role(status.as_ref()), or_dash(txn), or_dash(pid), node.url()]
        });
        output::table(
            [["node", "role", "last txn", "pid", "url"].map(String::from)].into_iter().chain(rows),
        )?;
        if !self.connectors().is_empty() {
            output::line("")?;
            output::json_table(
                ["name", "type", "role", "state", "lag", "last_error"],
                &self.connector_rows(),
            )?;
        }
        let counts = self
            .counters()
            .filter(|(_, count)| *count > 0)
            .map(|(outcome, count)| format!("{count} {outcome}"));
        let counts = counts.collect::<Vec<_>>().join(", ");
        let lines =
            (!counts.is_empty()).then(|| format!("inputs: {counts}")).into_iter().chain(self.problems());
        lines.into_iter().try_for_each(|line| output::line(format_args!("\n{}", output::plain(&line))))
    }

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
    fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (node, status) in &self.nodes {
            let name = &node.name;
            let Some(status) = status else {
                problems.push(format!(
                    "{name} is unreachable. Start it with `node {name}`, or all nodes with `up`."
                ));
                continue;
            };
            if let Some(stop) = &status.stop {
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
