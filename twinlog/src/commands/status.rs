//! `status`

use std::time::{Duration, Instant};

use anyhow::bail;
use serde_json::Value;
use twinlog_proto::label;

use super::{Cluster, duration};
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

impl Status {
    pub async fn run(self, cluster: &Cluster) -> anyhow::Result<()> {
        let started = Instant::now();
        loop {
            let survey = cluster.survey().await?;
            let health = label(survey.health().as_str_name());
            let awaited = self.wait.as_ref().filter(|awaited| **awaited != health);
            if awaited.is_some() && started.elapsed() < self.timeout {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            }
            let status = survey.in_detail(&cluster.client).await.to_json();
            if cluster.json { output::line(status) } else { print(&health, &status) }?;
            let Some(awaited) = awaited else { return Ok(()) };
            bail!("the cluster is {health}, and was not {awaited} within {:?}", self.timeout);
        }
    }
}

fn print(health: &str, status: &Value) -> anyhow::Result<()> {
    let meaning = match health {
        "protected" => "commits go to two disks, and a backup is ready to take over",
        "degraded" => "the primary commits, but with one copy or with nobody ready to take over",
        "halted" => "every engine has stopped on a failure; nothing is lost",
        _ => "no node can lead",
    };
    let list = |name: &str| status[name].as_array().map_or(&[][..], Vec::as_slice);
    output::line(format_args!("{health}: {meaning}\n"))?;
    output::json_table(["name", "role", "last_txn", "version", "safe_to_stop", "pid", "url"], list("nodes"))?;
    if !list("connectors").is_empty() {
        output::line("")?;
        output::json_table(["name", "type", "role", "state", "lag", "last_error"], list("connectors"))?;
    }
    let counts = status["counters"].as_object().into_iter().flatten().filter(|(_, count)| *count != 0);
    let counts = Vec::from_iter(counts.map(|(outcome, count)| format!("{count} {outcome}"))).join(", ");
    let lines = (!counts.is_empty()).then(|| format!("inputs: {counts}"));
    let mut lines = lines.into_iter().chain(list("problems").iter().map(output::cell));
    lines.try_for_each(|line| output::line(format_args!("\n{}", output::plain(&line))))
}
