//! `node`

use std::{
    io::{self, IsTerminal},
    process, thread,
};

use tracing::Instrument;
use tracing_appender::non_blocking::NonBlockingBuilder;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    prelude::*,
};
use twinlog_server::Config;

use super::find_node;
use crate::Program;

#[derive(clap::Args)]
pub(super) struct Node {
    /// The node's name in twinlog.toml
    name: String,
    /// How lines of the log are written
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
    /// End when standard input closes, as it does when the process that started this one is killed
    #[arg(long, hide = true)]
    with_parent: bool,
}

impl Node {
    pub async fn run(self, config: &Config, mut program: Program) -> anyhow::Result<()> {
        let kinds = std::mem::take(&mut program.connectors);
        let ((_, me), app) = (find_node(config, &self.name)?, program.into_app(&config.app)?);
        // A full pipe loses lines, rather than stopping the node.
        let (stderr, _flush_at_end) =
            NonBlockingBuilder::default().buffered_lines_limit(4096).finish(io::stderr());
        let logs = tracing_subscriber::fmt::layer()
            .with_writer(stderr)
            .with_target(false)
            .log_internal_errors(false);
        let logs = match self.log_format.as_str() {
            "json" => logs.json().flatten_event(true).with_span_list(false).boxed(),
            _ => logs.with_ansi(io::stderr().is_terminal()).boxed(),
        };
        // Connectors log their libraries' errors themselves, without secrets.
        let libraries = ["async_nats", "lapin", "rdkafka", "rustls"].map(|name| (name, LevelFilter::OFF));
        let quiet = Targets::new().with_default(LevelFilter::INFO).with_targets(libraries);
        // An application may have set up logging of its own.
        tracing_subscriber::registry().with(logs).with(quiet).try_init().ok();
        if self.with_parent {
            thread::spawn(|| {
                io::copy(&mut io::stdin(), &mut io::sink()).ok();
                process::exit(0);
            });
        }
        twinlog_server::run(app, &kinds, config, me)
            .instrument(tracing::info_span!("at", node = %me.name))
            .await
    }
}
