//! All nodes' views, taken together.

mod advice;

use std::time::Duration;

use serde_json::{Map, Value, json};
use twinlog_client::{Client, ConsumerLag, DenialKind, Error, Stop, Stopped};
use twinlog_proto::{Cause, ConnectorStatus, Failure, Health, NodeStatus, Outcome, Role, label};

use crate::{Config, NodeConfig, metrics::COMMIT_BOUNDS};

/// A node that takes longer than this to say how it is counts as unreachable.
pub const STATUS_PATIENCE: Duration = Duration::from_millis(700);

/// What the nodes of a cluster say of it.
pub struct Survey<'a> {
    config: &'a Config,
    /// Each node, with its own view if that could be had.
    pub nodes: Vec<(&'a NodeConfig, Option<NodeStatus>)>,
    /// Why a node has refused the credential, or why its certificate is not trusted.
    pub refusal: Option<Error>,
    stops: Vec<(Stopped, Stop)>,
    /// The durable consumers, once it is [in detail](Self::in_detail).
    pub consumers: Vec<ConsumerLag>,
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
    /// Asks every node. `client` must have them in the order of the file.
    pub async fn take(config: &'a Config, client: &Client) -> Survey<'a> {
        let statuses = client.clone().with_timeout(STATUS_PATIENCE).statuses().await;
        let refusal = statuses.iter().find_map(|status| match status {
            Err(error @ Error::Denied(denial)) if denial.kind == DenialKind::Forbidden => Some(error.clone()),
            Err(error) if error.to_string().contains("invalid peer certificate") => Some(error.clone()),
            _ => None,
        });
        let nodes = config.nodes.iter().zip(statuses.into_iter().map(Result::ok)).collect();
        Survey { config, nodes, refusal, stops: Vec::new(), consumers: Vec::new() }
    }

    /// Adds what failures have stopped, and the consumers.
    pub async fn in_detail(mut self, client: &Client) -> Survey<'a> {
        let client = client.clone().with_timeout(STATUS_PATIENCE);
        if let Some(newest) = self.newest()
            && let Ok((place, _)) = self.config.node(&newest.name)
        {
            let totals = newest.totals.clone().unwrap_or_default();
            let (stops, consumers) =
                tokio::join!(client.stops_of(place), client.consumers_of(place, &totals));
            (self.stops, self.consumers) = (stops.unwrap_or_default(), consumers.unwrap_or_default());
        }
        self
    }

    /// Whether the others would go on committing without this node.
    fn is_safe_to_stop(&self, name: &str) -> bool {
        let others = Vec::from_iter(self.reachable().filter(|other| other.name != name && other.is_ready));
        let is_protected = self.health() == Health::Protected;
        let may_lead = |other: &&NodeStatus| {
            self.primary() == Some(&other.name) || is_protected && other.role() == Role::Backup
        };
        let copies = others.iter().filter(|other| other.role() != Role::Witness).count();
        2 * others.len() > self.nodes.len()
            && others.iter().any(may_lead)
            && copies >= self.config.min_copies.into()
    }

    /// The nodes that have answered.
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

    /// The node whose state is the latest.
    pub fn newest(&self) -> Option<&NodeStatus> {
        self.reachable().filter(|status| applied(status).is_some()).max_by_key(|status| applied(status))
    }

    /// The cluster's health.
    pub fn health(&self) -> Health {
        let has_backup = self.reachable().any(|status| status.role() == Role::Backup);
        match self.leader().map_or(Health::Unavailable, NodeStatus::health) {
            // The primary has yet to notice.
            Health::Protected
                if !has_backup
                    || self.reachable().filter(|status| status.is_ready).count() < self.nodes.len() =>
            {
                Health::Degraded
            }
            health => health,
        }
    }

    /// The name of the node that leads and runs handlers.
    pub fn primary(&self) -> Option<&str> {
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

    /// What `status --json` prints.
    pub fn to_json(&self) -> Value {
        let nodes = self.nodes.iter().map(|(node, status)| {
            let stop = status.as_ref().and_then(|status| status.stop.as_ref());
            json!({
                "name": node.name,
                "role": self.role(status.as_ref()),
                "url": node.url(),
                "pid": status.as_ref().map(|status| status.pid),
                "last_txn": status.as_ref().and_then(applied),
                "version": status.as_ref().map(|status| status.version),
                "safe_to_stop": self.is_safe_to_stop(&node.name),
                "stop": stop.map(|stop| describe(json!({}), stop)),
            })
        });
        let counters: Map<_, _> =
            self.counters().map(|(outcome, count)| (outcome.name().into(), count.into())).collect();
        let waiting_for: std::collections::BTreeSet<_> =
            self.reachable().flat_map(|status| &status.waiting_for).collect();
        let bounds_ms = Vec::from_iter(COMMIT_BOUNDS.iter().map(|seconds| (1e6 * seconds).round() / 1e3));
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
            "app": self.config.app,
            "term": self.leader().and_then(|leader| Some(leader.log?.term)),
            "last_txn": self.newest().and_then(applied),
            "counters": self.newest().map(|_| counters),
            "stopped_partitions": stopped(|what| if let Stopped::Partition(number) = what { Some(json!({ "partition": number })) } else { None }),
            "stopped_sources": stopped(|what| if let Stopped::Source(name) = what { Some(json!({ "name": name })) } else { None }),
            "offenders": stopped(|what| matches!(what, Stopped::Input(..)).then(|| json!({}))),
            "nodes": nodes.collect::<Vec<_>>(),
            "connectors": self.connector_rows(),
            "consumers": self.consumers,
            "commit_latency": self.leader().map(|leader| json!({ "bounds_ms": bounds_ms, "counts": leader.commit_counts })),
            "waiting_for": waiting_for,
            "problems": self.problems(),
        })
    }
}
