//! The command line.

mod backup;
mod bench;
mod credential;
mod init;
mod keys;
mod load;
mod log;
mod member;
mod node;
mod operate;
mod quarantine;
mod read;
mod resume;
mod send;
mod simulate;
mod status;
pub(crate) mod up;

use std::{path::PathBuf, time::Duration};

use clap::{Parser, Subcommand};
use twinlog_client::{Access, Client};
use twinlog_server::{Config, NodeConfig, Survey};

use crate::{Program, program::bad_use};

/// How long a command waits for a primary, unless it has a flag for that.
const PATIENCE: Duration = Duration::from_secs(10);

/// A replicated transactional event engine.
#[derive(Parser)]
#[command(version)]
pub(crate) struct Arguments {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

/// The flags of every command.
#[derive(clap::Args)]
struct Common {
    /// The folder that holds twinlog.toml
    #[arg(short = 'C', global = true, value_name = "DIR", default_value = ".")]
    folder: PathBuf,
    /// Print JSON: one object, or one a line for lists
    #[arg(long, global = true)]
    json: bool,
    /// The credential whose token is in the folder of keys, unless TWINLOG_TOKEN holds a token
    #[arg(long, global = true, value_name = "NAME", env = "TWINLOG_CREDENTIAL", default_value = "admin")]
    credential: String,
    /// The reason for an operator's action, which goes into the log with it
    #[arg(long, global = true, value_name = "TEXT")]
    why: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Start a cluster in a temporary folder, kill its primary, poison it, and audit the result
    Demo,
    /// Write a twinlog.toml, and any keys, for a new cluster
    Init(init::Init),
    /// Run one node in the foreground
    Node(node::Node),
    /// Run this machine's nodes as child processes, and restart any that die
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
    /// Move the primary's role to a backup, with no failed request
    Handover(operate::Handover),
    /// Add, replace or remove nodes, or form a new cluster
    #[command(subcommand)]
    Member(member::Member),
    /// List, add or remove credentials
    #[command(subcommand)]
    Credential(credential::Credential),
    /// Copy the state and the kept log of a running cluster into a new folder
    Backup(backup::Backup),
    /// Fill an empty, stopped node from a backup, as the start of a new timeline
    Restore(backup::Restore),
    /// Write the .proto files of the API, and the descriptors of the application's messages
    Proto(operate::Proto),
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
    fn open(common: &Common) -> anyhow::Result<Cluster> {
        let config = Config::load(&common.folder)?;
        let access = config.access(&common.credential, std::env::var("TWINLOG_TOKEN").ok())?;
        let client = config.client(&Access { why: common.why.clone(), ..access })?.with_timeout(PATIENCE);
        Ok(Cluster { config, client, json: common.json })
    }

    /// A node, and its place among the client's.
    fn node(&self, name: &str) -> anyhow::Result<(usize, &NodeConfig)> {
        find_node(&self.config, name)
    }

    async fn survey(&self) -> anyhow::Result<Survey<'_>> {
        let survey = Survey::take(&self.config, &self.client).await;
        match survey.refusal.clone().filter(|_| survey.reachable().next().is_none()) {
            Some(refusal) => Err(refusal.into()),
            None => Ok(survey),
        }
    }
}

fn find_node<'a>(config: &'a Config, name: &str) -> anyhow::Result<(usize, &'a NodeConfig)> {
    config.node(name).map_err(bad_use)
}

pub(crate) fn run(Arguments { common, command }: Arguments, program: Program) -> anyhow::Result<()> {
    let Common { folder, json, .. } = &common;
    let command = match command {
        Command::Demo => {
            return program.demo.ok_or_else(|| bad_use("only the stock twinlog program has a demo"))?();
        }
        Command::Init(init) => return init.run(folder, program),
        Command::Simulate(simulate) => return simulate.run(program, *json),
        Command::Credential(credential) => return credential.run(folder, *json),
        Command::Restore(restore) => return restore.run(&Config::load(folder)?, *json),
        command => command,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let command = match command {
            Command::Node(node) => return node.run(&Config::load(folder)?, program).await,
            Command::Up => return up::run(&Config::load(folder)?, program).await,
            Command::Log(log) => return log.run(&common, program).await,
            Command::State(state) => return state.run(&common).await,
            command => command,
        };
        let cluster = &Cluster::open(&common)?;
        match command {
            Command::Status(status) => status.run(cluster).await,
            Command::Send(send) => send.run(cluster, program).await,
            Command::Read(read) => read.run(cluster).await,
            Command::Resume(resume) => resume.run(cluster).await,
            Command::Load(load) => load.run(cluster).await,
            Command::Quarantine(quarantine) => quarantine.run(cluster).await,
            Command::Promote(promote) => promote.run(cluster).await,
            Command::Handover(handover) => handover.run(cluster).await,
            Command::Member(member) => member.run(cluster).await,
            Command::Backup(backup) => backup.run(cluster).await,
            Command::Proto(proto) => proto.run(cluster, program).await,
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
