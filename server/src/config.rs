//! `twinlog.toml`.

mod connectors;
mod credentials;
mod nodes;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
pub use credentials::{Credential, NODES_CREDENTIAL, Right};
pub use nodes::NodeConfig;
use serde::Deserialize;
use toml::Spanned;
use twinlog_client::{Access, Client};
use twinlog_engine::{Action, App, Limits, Policy, Rule};
use twinlog_node::SILENCE_TICKS;
use twinlog_proto::system::{CHANNELS, QUARANTINE_CHANNEL};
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
    /// A node has at most so many clients' connections.
    pub max_connections: usize,
    /// A client must send a request's head, and then its body, within this time each.
    #[serde(with = "humantime_serde")]
    pub request_timeout: Duration,
    /// The folder of certificates, keys and tokens.
    pub keys: PathBuf,
    /// Who may call. With any, all connections have TLS.
    #[serde(rename = "credential")]
    pub credentials: Vec<Credential>,
    /// The nodes.
    #[serde(rename = "node")]
    pub nodes: Vec<NodeConfig>,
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
            max_connections: 10_000,
            request_timeout: Duration::from_secs(30),
            keys: "keys".into(),
            credentials: Vec::new(),
            nodes: Vec::new(),
        }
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
        Config::parse(folder, &text.map_err(|cause| ConfigError { path, cause })?)
    }

    /// Reads and checks a text, as if it were the file in `folder`.
    pub fn parse(folder: &Path, text: &str) -> Result<Config, ConfigError> {
        let config = Config::parse_text(text).map(|config| Config { folder: folder.into(), ..config });
        config.map_err(|cause| ConfigError { path: folder.join(Config::FILE), cause })
    }

    fn parse_text(text: &str) -> Result<Config, String> {
        let config: Config = toml::from_str(text).map_err(|error| error.to_string().trim_end().to_owned())?;
        let (is_secure, mut config) = (config.is_secure(), Config { text: text.into(), ..config });
        config.nodes.iter_mut().for_each(|node| node.uses_tls = is_secure);
        config.check_nodes().and(config.check_credentials())?;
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
            ((16..=1_000_000).contains(&config.max_connections), "max_connections is from 16 to 1000000"),
            ((1..=3600).contains(&config.request_timeout.as_secs()), "request_timeout is from 1s to 1h"),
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

    /// A client of the cluster, whose nodes are in the order of the file.
    pub fn client(&self, access: &Access) -> twinlog_client::Result<Client> {
        Client::with_access(self.nodes.iter().map(NodeConfig::url), access)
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
            founds_itself: self.nodes.iter().all(NodeConfig::is_on_loopback),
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

fn is_plain_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
}

fn line_of<T>(text: &str, table: &Spanned<T>) -> usize {
    1 + text[..table.span().start].matches('\n').count()
}
