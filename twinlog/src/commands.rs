//! The command line.

mod bench;
mod init;
mod load;
mod log;
mod node;
mod operate;
mod quarantine;
mod read;
mod resume;
mod send;
mod simulate;
mod status;
pub(crate) mod up;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Parser, Subcommand};
use twinlog_client::Client;
use twinlog_server::{Config, NodeConfig};

use crate::{Program, program::bad_use};

/// How long a command waits for a primary, unless it has a flag for that.
const PATIENCE: Duration = Duration::from_secs(10);
/// A node that takes longer than this to say how it is counts as unreachable.
const STATUS_PATIENCE: Duration = Duration::from_millis(700);

/// A replicated transactional event engine.
#[derive(Parser)]
#[command(version)]
pub(crate) struct Arguments {
    /// The folder that holds twinlog.toml
    #[arg(short = 'C', global = true, value_name = "DIR", default_value = ".")]
    folder: PathBuf,
    /// Print JSON: one object, or one a line for lists
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a cluster in a temporary folder, kill its primary, poison it, and audit the result
    Demo,
    /// Write a twinlog.toml for a cluster on this machine
    Init(init::Init),
    /// Run one node in the foreground
    Node(node::Node),
    /// Run all nodes as child processes, and restart any that die
    Up,
    /// Show the cluster's health, and what would mend it
    Status(status::Status),
    /// Send the rows of a CSV or JSON Lines file, each once
    Send(send::Send),
    /// Load files, each as a whole or not at all
    Load(load::Load),
    /// Print a channel's outputs
    Read(read::Read),
    /// Print a table, or one row of it
    State(read::State),
    /// Look into the transaction log
    Log(log::Log),
    /// Restart engines, a partition, a source or a connector that a failure has stopped
    Resume(resume::Resume),
    /// List, show, redrive or discard quarantined and dead-lettered inputs
    #[command(subcommand)]
    Quarantine(quarantine::Quarantine),
    /// Make a node the primary although others may hold later transactions
    Promote(operate::Promote),
    /// List or drop durable consumers
    #[command(subcommand)]
    Consumer(operate::Consumer),
    /// Load the cluster with transfers between accounts 1 to N, and time them
    Bench(bench::Bench),
    /// Run the application through simulated faults
    Simulate(simulate::Simulate),
}

/// The cluster that a command works on.
struct Cluster {
    config: Config,
    client: Client,
    json: bool,
}

impl Cluster {
    fn open(folder: &Path, json: bool) -> anyhow::Result<Cluster> {
        let config = Config::load(folder)?;
        let client = Client::new(config.nodes.iter().map(NodeConfig::url))?.with_timeout(PATIENCE);
        Ok(Cluster { config, client, json })
    }

    /// A node, and its place among the client's.
    fn node(&self, name: &str) -> anyhow::Result<(usize, &NodeConfig)> {
        find_node(&self.config, name)
    }

    /// Each node's own view, if it can be had.
    async fn statuses(&self) -> Vec<Option<twinlog_proto::NodeStatus>> {
        self.client
            .clone()
            .with_timeout(STATUS_PATIENCE)
            .statuses()
            .await
            .into_iter()
            .map(Result::ok)
            .collect()
    }
}

fn find_node<'a>(config: &'a Config, name: &str) -> anyhow::Result<(usize, &'a NodeConfig)> {
    config.nodes.iter().enumerate().find(|(_, node)| node.name == name).ok_or_else(|| {
        let names: Vec<_> = config.nodes.iter().map(|node| node.name.as_str()).collect();
        bad_use(format!("there is no node {name}; the nodes are {}", names.join(", ")))
    })
}

pub(crate) fn run(Arguments { folder, json, command }: Arguments, program: Program) -> anyhow::Result<()> {
    let command = match command {
        Command::Demo => {
            return program.demo.ok_or_else(|| bad_use("only the stock twinlog program has a demo"))?();
        }
        Command::Init(init) => return init.run(&folder, program),
        Command::Simulate(simulate) => return simulate.run(program, json),
        command => command,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let command = match command {
            Command::Node(node) => return node.run(&Config::load(&folder)?, program).await,
            Command::Up => return up::run(&Config::load(&folder)?, program).await,
            Command::Log(log) => return log.run(&folder, json, program).await,
            Command::State(state) => return state.run(&folder, json).await,
            command => command,
        };
        let cluster = &Cluster::open(&folder, json)?;
        match command {
            Command::Status(status) => status.run(cluster).await,
            Command::Send(send) => send.run(cluster, program).await,
            Command::Read(read) => read.run(cluster).await,
            Command::Resume(resume) => resume.run(cluster).await,
            Command::Load(load) => load.run(cluster).await,
            Command::Quarantine(quarantine) => quarantine.run(cluster).await,
            Command::Promote(promote) => promote.run(cluster).await,
            Command::Consumer(consumer) => consumer.run(cluster).await,
            Command::Bench(bench) => bench.run(cluster).await,
            _ => unreachable!("the other commands need no client"),
        }
    });
    runtime.shutdown_background();
    result
}

/// Parses a number above zero.
fn positive(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number| (1e-3..1e12).contains(number))
        .ok_or_else(|| "expected a number above 0".into())
}

/// Parses a duration such as `30s`.
fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    Some(duration).filter(|duration| duration.as_secs() < 1 << 30).ok_or_else(|| "that is too long".into())
}

/// The name of a Protobuf enum value as commands print it: `ROLE_CATCHING_UP` gives `catching_up`.
fn label(value_name: &str) -> String {
    value_name.split_once('_').map_or(value_name, |(_, name)| name).to_lowercase()
}
