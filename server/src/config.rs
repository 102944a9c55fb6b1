//! `twinlog.toml`.

mod connectors;

use std::{
    collections::BTreeSet,
    fs,
    net::SocketAddr,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use serde::Deserialize;
use toml::Spanned;
use twinlog_engine::{Action, App, Limits, Policy, Rule};
use twinlog_node::SILENCE_TICKS;
use twinlog_proto::{
    Member,
    system::{CHANNELS, QUARANTINE_CHANNEL},
};
use twinlog_txlog::LogLimits;

/// How long an engine that has quarantined an input waits for a sink to take it.
const SINK_PATIENCE: Duration = Duration::from_secs(3);

/// The settings of a cluster. Every node reads the same ones.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    /// The folder that holds the file.
    #[serde(skip)]
    pub folder: PathBuf,
    /// The application's name.
    pub app: String,
    /// What to do when an input fails and no rule matches.
    pub on_failure: Action,
    /// The failure rules, each with its place in the file.
    #[serde(rename = "failure_rule")]
    failure_rules: Vec<Spanned<Rule>>,
    #[serde(rename = "source")]
    sources: Vec<Spanned<toml::Table>>,
    #[serde(rename = "sink")]
    sinks: Vec<Spanned<toml::Table>>,
    reconnect_rule: Vec<Spanned<twinlog_connectors::Rule>>,
    /// A file with more of them.
    reconnect_rules: Option<PathBuf>,
    #[serde(skip)]
    text: String,
    /// An engine that has stopped on a failure is resumed after this time.
    #[serde(with = "humantime_serde")]
    pub resume_after: Option<Duration>,
    /// A process whose handler takes longer than this is ended.
    #[serde(with = "humantime_serde")]
    pub handler_timeout: Duration,
    /// How many partitions a new cluster gets.
    pub partitions: u64,
    /// Senders are pushed back, instead of having more inputs held, while held inputs take this much.
    pub max_held_size: ByteSize,
    /// With 2, nothing is answered from one disk alone, even while the other data node is down.
    pub min_copies: u8,
    /// A larger input is refused.
    pub max_input_size: ByteSize,
    /// At least this much of the log is kept.
    pub retain: ByteSize,
    /// Inputs are refused while a data node's disk has less than this, plus room for a snapshot.
    pub disk_reserve: ByteSize,
    /// A node that is silent for this long is taken for dead.
    #[serde(with = "humantime_serde")]
    pub silence_timeout: Duration,
    /// The nodes.
    #[serde(rename = "node")]
    pub nodes: Vec<NodeConfig>,
}

/// One node of a cluster.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    /// Its name.
    pub name: String,
    /// Where it serves clients.
    pub listen: SocketAddr,
    /// Where it hears the other nodes.
    pub peer: SocketAddr,
    /// Its folder, if that is not `data/NAME`.
    pub data: Option<PathBuf>,
    /// Whether it only votes.
    #[serde(default)]
    pub witness: bool,
}

/// Settings that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct ConfigError {
    path: PathBuf,
    cause: String,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            folder: PathBuf::new(),
            app: String::new(),
            on_failure: Action::default(),
            failure_rules: Vec::new(),
            sources: Vec::new(),
            sinks: Vec::new(),
            reconnect_rule: Vec::new(),
            reconnect_rules: None,
            text: String::new(),
            resume_after: None,
            handler_timeout: Duration::from_secs(5),
            partitions: Policy::default().partitions,
            max_held_size: ByteSize(Limits::default().held_bytes_max),
            min_copies: 1,
            max_input_size: ByteSize(Limits::default().input_bytes_max as u64),
            retain: ByteSize(LogLimits::default().retain_bytes),
            disk_reserve: ByteSize(twinlog_node::Settings::default().disk_reserve_bytes),
            silence_timeout: Duration::from_millis(200),
            nodes: Vec::new(),
        }
    }
}

impl NodeConfig {
    /// The URL at which clients reach the node.
    pub fn url(&self) -> String {
        format!("http://{}", self.listen)
    }
}

impl Config {
    /// The file's name.
    pub const FILE: &str = "twinlog.toml";

    /// Reads and checks the file in `folder`.
    pub fn load(folder: &Path) -> Result<Config, ConfigError> {
        let path = folder.join(Config::FILE);
        let text = fs::read_to_string(&path).map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => {
                "there is no such file; name its folder with -C, or make one with init".into()
            }
            _ => error.to_string(),
        });
        let config = text.and_then(|text| Config::parse(&text));
        config
            .map(|config| Config { folder: folder.into(), ..config })
            .map_err(|cause| ConfigError { path, cause })
    }

    fn parse(text: &str) -> Result<Config, String> {
        let config: Config = toml::from_str(text).map_err(|error| error.to_string().trim_end().to_owned())?;
        let config = Config { text: text.into(), ..config };
        config.check_nodes()?;
        let data_nodes = config.nodes.iter().filter(|node| !node.witness).count();
        let rules = [
            (!config.app.is_empty(), "app must name the application"),
            (matches!(config.min_copies, 1 | 2), "min_copies is 1 or 2"),
            (usize::from(config.min_copies) <= data_nodes, "min_copies = 2 needs two data nodes"),
            ((1..=16 << 20).contains(&config.max_input_size.0), "max_input_size is from 1 B to 16 MiB"),
            ((1..=4096).contains(&config.partitions), "partitions is from 1 to 4096"),
            (
                (100..=86_400_000).contains(&config.handler_timeout.as_millis()),
                "handler_timeout is from 100ms to 24h",
            ),
            (config.retain >= ByteSize::mib(1), "retain is at least 1 MiB"),
            (
                (40..=60_000).contains(&config.silence_timeout.as_millis()),
                "silence_timeout is from 40ms to 1m",
            ),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(config), |(_, rule)| Err((*rule).into()))
    }

    /// Checks the failure rules against the application. One for a misspelt type would never match.
    pub fn check_rules(&self, app: &App) -> Result<(), ConfigError> {
        for spanned in &self.failure_rules {
            let (rule, known) = (spanned.as_ref(), Vec::from_iter(app.handled_types()));
            let mistake = match (&rule.input, &rule.report) {
                (Some(input), _) if !known.iter().any(|name| rule.is_for(name)) => {
                    format!("is for {input}, but the input types are {}", known.join(", "))
                }
                (_, Some(channel)) if app.keeps_to_itself(channel) => {
                    format!(
                        "reports to {channel}, which carries the application's own messages; name a new channel"
                    )
                }
                _ => continue,
            };
            return Err(self.mistake(format!("the rule at line {} {mistake}", line_of(&self.text, spanned))));
        }
        Ok(())
    }

    fn mistake(&self, cause: String) -> ConfigError {
        ConfigError { path: self.folder.join(Config::FILE), cause }
    }

    fn check_nodes(&self) -> Result<(), String> {
        let witnesses = self.nodes.iter().filter(|node| node.witness).count();
        if !matches!((self.nodes.len() - witnesses, witnesses), (1..=3, 0) | (2, 1)) {
            return Err("the [[node]] tables must describe 1, 2 or 3 data nodes, or 2 and a witness".into());
        }
        let mut used = BTreeSet::new();
        for node in &self.nodes {
            let name = &node.name;
            if name.is_empty()
                || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
            {
                return Err(format!("a node's name is made of letters, digits, - and _, unlike {name:?}"));
            }
            if let Some(address) = [node.listen, node.peer]
                .iter()
                .find(|address| !address.ip().is_loopback() || address.port() == 0)
            {
                return Err(format!(
                    "node {name} cannot use {address}: without authentication, nodes listen only on fixed loopback ports"
                ));
            }
            let folder = format!(
                "folder {}",
                self.data_folder(node)
                    .components()
                    .filter(|part| *part != Component::CurDir)
                    .collect::<PathBuf>()
                    .display()
            );
            for thing in [
                format!("name {name}"),
                format!("address {}", node.listen),
                format!("address {}", node.peer),
                folder,
            ] {
                if let Some(thing) = used.replace(thing) {
                    return Err(format!("the {thing} is used twice"));
                }
            }
        }
        Ok(())
    }

    /// Where a node keeps its data.
    pub fn data_folder(&self, node: &NodeConfig) -> PathBuf {
        self.folder.join(node.data.clone().unwrap_or_else(|| Path::new("data").join(&node.name)))
    }

    /// The nodes in the order of their ids, which is that of their names.
    pub(crate) fn nodes_by_id(&self) -> Vec<&NodeConfig> {
        let mut nodes: Vec<_> = self.nodes.iter().collect();
        nodes.sort_by_key(|node| &node.name);
        nodes
    }

    pub(crate) fn members(&self) -> Vec<Member> {
        self.nodes_by_id()
            .iter()
            .map(|node| Member { name: node.name.clone(), witness: node.witness })
            .collect()
    }

    pub(crate) fn tick(&self) -> Duration {
        self.silence_timeout / SILENCE_TICKS
    }

    pub(crate) fn log_limits(&self) -> LogLimits {
        let limits = LogLimits::default();
        LogLimits {
            retain_bytes: self.retain.0,
            segment_bytes: limits.segment_bytes.min(self.retain.0 / 4),
            ..limits
        }
    }

    pub(crate) fn node_settings(&self) -> twinlog_node::Settings {
        let settings = twinlog_node::Settings::default();
        let ticks = |time: Duration| time.div_duration_f64(self.tick()).ceil() as u64;
        twinlog_node::Settings {
            needs_two_copies: self.min_copies == 2,
            disk_reserve_bytes: self.disk_reserve.0,
            snapshot_every_bytes: settings.snapshot_every_bytes.min(self.retain.0),
            resume_after_ticks: self.resume_after.map(ticks),
            sink_ticks: ticks(SINK_PATIENCE),
            ..settings
        }
    }

    pub(crate) fn engine_settings(&self, node: &str) -> twinlog_engine::Settings {
        let (input_bytes_max, held_bytes_max) = (self.max_input_size.0 as usize, self.max_held_size.0);
        let rules = self.failure_rules.iter().map(|rule| rule.as_ref().clone()).collect();
        let quarantine_sinks = self.sinks_of(CHANNELS[QUARANTINE_CHANNEL as usize]);
        twinlog_engine::Settings {
            node: node.into(),
            policy: Policy {
                on_failure: self.on_failure,
                rules,
                partitions: self.partitions,
                quarantine_sinks,
            },
            limits: Limits { input_bytes_max, held_bytes_max, ..Limits::default() },
        }
    }
}

fn line_of<T>(text: &str, table: &Spanned<T>) -> usize {
    1 + text[..table.span().start].matches('\n').count()
}
