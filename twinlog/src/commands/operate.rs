//! `promote` and `consumer`

use std::io;

use anyhow::{Context, bail, ensure};
use serde_json::json;
use twinlog_client::{Overview, Question};
use twinlog_proto::Role;

use super::{Cluster, status::Survey};
use crate::{output, program::bad_use};

#[derive(clap::Args)]
pub(super) struct Promote {
    /// The data node to make the primary
    node: String,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

#[derive(clap::Subcommand)]
pub(super) enum Consumer {
    /// Show each consumer's cursor, and how far behind it is
    List,
    /// Forget a consumer, so that the log no longer waits for it
    Drop {
        /// The consumer's name
        name: String,
    },
}

impl Promote {
    pub async fn run(self, cluster: &Cluster) -> anyhow::Result<()> {
        let ((place, _), name, survey) = (cluster.node(&self.node)?, &self.node, Survey::take(cluster).await);
        let status = survey.nodes[place]
            .1
            .as_ref()
            .with_context(|| format!("{name} is unreachable; start it first"))?;
        if status.role() == Role::Witness {
            return Err(bad_use(format!("{name} is a witness, and has no data")));
        }
        if let Some(leader) = survey.leader() {
            bail!("{} leads, so there is nothing to take over", leader.name);
        }
        let last = status.log.unwrap_or_default().synced_txn;
        eprintln!(
            "{name} has transactions up to {last}. Any later ones will be lost, even if they were answered:"
        );
        for (node, status) in survey.nodes.iter().filter(|(node, _)| node.name != *name) {
            match status.as_ref().and_then(|status| status.log).map(|log| log.synced_txn) {
                Some(theirs) if theirs > last => {
                    eprintln!("  {} knows of transactions {} to {theirs}", node.name, last + 1)
                }
                Some(_) => eprintln!("  {} knows of none", node.name),
                None => eprintln!(
                    "  {} is unreachable and may have some; make sure that it is not running",
                    node.name
                ),
            }
        }
        if !self.yes {
            eprint!("Promote {name}? [y/N] ");
            let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
            ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was done");
        }
        let timeline = cluster.client.promote(place).await?;
        match cluster.json {
            true => {
                output::line(json!({ "primary": name, "timeline": timeline.number, "fork": timeline.fork }))
            }
            false => output::line(format_args!(
                "{name} leads timeline {}, which forks off after transaction {}. Other data nodes join it from an empty folder.",
                timeline.number, timeline.fork
            )),
        }
    }
}

impl Consumer {
    pub async fn run(self, cluster: &Cluster) -> anyhow::Result<()> {
        if let Consumer::Drop { name } = self {
            return Ok(cluster.client.drop_consumer(&name).await?);
        }
        let (overview, _) = cluster.client.ask(Question::Overview(Overview {})).await?.collect().await?;
        let consumers =
            overview.first().and_then(|all| all["consumers"].as_array().cloned()).unwrap_or_default();
        match cluster.json {
            true => consumers.iter().try_for_each(output::line),
            false => output::json_table(["consumer", "channel", "seq", "lag", "holds_log"], &consumers),
        }
    }
}
