//! `/metrics`. All but the commit times is read when it is asked for, so that it costs an input nothing.

use std::{collections::VecDeque, sync::LazyLock, time::Instant};

use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounterVec, Opts, Registry, TextEncoder, core::Collector,
};
use twinlog_client::Stopped;
use twinlog_proto::{Health, NodeStatus, Outcome, Role, connector_status::State, label};

use crate::setup::Setup;

/// The upper bounds, in seconds, of the ranges in which commit times are counted.
pub(crate) static COMMIT_BOUNDS: LazyLock<Vec<f64>> = LazyLock::new(|| {
    Vec::from_iter((0..30).map(|step| (125.0 * 2f64.powf(f64::from(step) / 2.0)).round() / 1e6))
});

static COMMITS: LazyLock<Histogram> = LazyLock::new(|| {
    let options = HistogramOpts::new("twinlog_commit_seconds", "From a batch being built to its commit.");
    Histogram::with_opts(options.buckets(COMMIT_BOUNDS.clone())).expect("the name is valid")
});

/// Times the primary's transactions.
#[derive(Default)]
pub(crate) struct CommitTimer(VecDeque<(u64, Instant)>);

impl CommitTimer {
    pub fn on_built(&mut self, txn: u64) {
        self.0.push_back((txn, Instant::now()));
    }

    pub fn on_committed(&mut self, as_primary: Option<u64>) {
        let Some(committed) = as_primary else { return self.0.clear() };
        while let Some((_, built)) = self.0.pop_front_if(|(txn, _)| *txn <= committed) {
            COMMITS.observe(built.elapsed().as_secs_f64());
        }
    }
}

/// How many commits fell in each range, and then how many were slower.
pub(crate) fn commit_counts() -> Vec<u64> {
    let families = COMMITS.collect();
    let histogram = families[0].get_metric()[0].get_histogram();
    let so_far = histogram
        .get_bucket()
        .iter()
        .map(|bucket| bucket.cumulative_count())
        .chain([histogram.get_sample_count()]);
    so_far.scan(0, |before, count| Some(count.saturating_sub(std::mem::replace(before, count)))).collect()
}

/// One scrape's metrics. A series is its labels' values, and its own.
struct Page(Registry);

type Series<const N: usize> = ([String; N], u64);

impl Page {
    fn gauges<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        series: impl IntoIterator<Item = Series<N>>,
    ) -> prometheus::Result<()> {
        let gauges = GaugeVec::new(Opts::new(format!("twinlog_{name}"), help), &labels)?;
        series.into_iter().for_each(|(labels, value)| gauges.with_label_values(&labels).set(value as f64));
        self.0.register(Box::new(gauges))
    }

    fn counters(
        &self,
        name: &str,
        help: &str,
        label: &str,
        series: impl IntoIterator<Item = Series<1>>,
    ) -> prometheus::Result<()> {
        let counters = IntCounterVec::new(Opts::new(format!("twinlog_{name}_total"), help), &[label])?;
        series.into_iter().for_each(|(labels, value)| counters.with_label_values(&labels).inc_by(value));
        self.0.register(Box::new(counters))
    }

    fn add_node(&self, status: &NodeStatus) -> prometheus::Result<()> {
        let (log, totals) = (status.log.unwrap_or_default(), status.totals.clone().unwrap_or_default());
        let has_data = status.role() != Role::Witness;
        for (name, help, value) in [
            ("term", "Rises with each election.", Some(log.term)),
            ("synced_txn", "The last transaction on this node's disk.", Some(log.synced_txn)),
            ("committed_txn", "The last transaction known to be committed.", Some(log.committed_txn)),
            (
                "applied_txn",
                "The last transaction in this node's state.",
                has_data.then_some(log.applied_txn),
            ),
            ("snapshot_txn", "The transaction of the latest snapshot.", has_data.then_some(log.snapshot_txn)),
            ("log_bytes", "The size of the log.", has_data.then_some(log.bytes)),
            ("disk_free_bytes", "What is free on the data's disk.", log.disk_free_bytes),
            (
                "disk_needed_bytes",
                "With less free, inputs are refused.",
                has_data.then_some(log.disk_needed_bytes),
            ),
            ("app_version", "The version of this build's application.", Some(status.version)),
            ("held_bytes", "The size of the held inputs.", has_data.then_some(totals.held_bytes)),
        ] {
            self.gauges(name, help, [], value.map(|value| ([], value)))?;
        }
        let roles = [Role::Primary, Role::Backup, Role::CatchingUp, Role::Witness, Role::Stopped];
        self.gauges(
            "role",
            "This node's role.",
            ["role"],
            roles.map(|role| ([label(role.as_str_name())], (role == status.role()).into())),
        )?;
        let healths = [Health::Protected, Health::Degraded, Health::Halted, Health::Unavailable];
        let healths =
            healths.map(|health| ([label(health.as_str_name())], (health == status.health()).into()));
        self.gauges(
            "health",
            "The cluster's health. Only a leader knows better than unavailable.",
            ["health"],
            healths,
        )?;
        let outcomes = Outcome::ALL.map(|outcome| ([outcome.name().into()], totals.count(outcome)));
        self.counters(
            "inputs",
            "The cluster's inputs.",
            "outcome",
            outcomes.into_iter().filter(|_| status.role() != Role::CatchingUp && has_data),
        )
    }

    fn add_connectors(&self, status: &NodeStatus) -> prometheus::Result<()> {
        let all = || status.connectors.iter().map(|connector| (connector.name.clone(), connector));
        let states = [State::Standby, State::Connecting, State::Running, State::Reconnecting, State::Stopped];
        let states = all().flat_map(|(name, connector)| {
            states.map(|state| {
                ([name.clone(), label(state.as_str_name())], (state == connector.state()).into())
            })
        });
        self.gauges("connector_state", "Each connector's state.", ["name", "state"], states)?;
        self.gauges(
            "connector_lag",
            "The messages that wait for it.",
            ["name"],
            all().filter_map(|(name, it)| Some(([name], it.lag?))),
        )?;
        self.counters(
            "connector_messages",
            "The messages that it has moved.",
            "name",
            all().map(|(name, it)| ([name], it.messages)),
        )?;
        self.counters(
            "connector_errors",
            "The errors that it has met.",
            "name",
            all().map(|(name, it)| ([name], it.errors)),
        )
    }
}

pub(crate) async fn render(setup: &Setup) -> anyhow::Result<String> {
    let (client, page) = (setup.client()?, Page(Registry::new()));
    let status = client.status(setup.place).await?;
    page.add_node(&status)?;
    page.add_connectors(&status)?;
    page.0.register(Box::new(COMMITS.clone()))?;
    // A witness, and a node that has yet to get its state, have none of these.
    if let Ok(stops) = client.stops_of(setup.place).await {
        let count = |is_it: fn(&Stopped) -> bool| stops.iter().filter(|(what, _)| is_it(what)).count() as u64;
        let (partitions, sources) = (
            count(|what| matches!(what, Stopped::Partition(_))),
            count(|what| matches!(what, Stopped::Source(_))),
        );
        page.gauges(
            "stopped",
            "What failures have stopped.",
            ["what"],
            [(["partition".into()], partitions), (["source".into()], sources)],
        )?;
    }
    let consumers =
        client.consumers_of(setup.place, &status.totals.unwrap_or_default()).await.unwrap_or_default();
    let (labels, all) = (["consumer", "channel"], || {
        consumers.iter().map(|it| ([it.consumer.clone(), it.channel.clone()], it))
    });
    page.gauges(
        "consumer_lag",
        "The outputs that it has not taken.",
        labels,
        all().map(|(key, it)| (key, it.lag)),
    )?;
    page.gauges(
        "consumer_holds_log",
        "Whether it keeps the log beyond its retention.",
        labels,
        all().map(|(key, it)| (key, it.holds_log.into())),
    )?;
    Ok(TextEncoder::new().encode_to_string(&page.0.gather())?)
}
