//! The shell that runs a node: threads, the disk, sockets, gRPC and HTTP.
//!
//! It decides nothing. One thread runs the node and all its sockets; the engine, the log and the snapshot
//! file have a thread each, so that neither a slow handler nor a slow disk delays a heartbeat.

mod config;
mod grpc;
mod http;
mod hub;
mod peers;
mod questions;
mod session;
mod watchdog;
mod wire;
mod workers;

use std::{future::ready, io, net::SocketAddr, os::fd::AsRawFd, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use futures_util::{FutureExt, Stream, TryStreamExt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpStream},
    signal::unix::{SignalKind, signal},
};
use tonic::{
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use twinlog_client::Client;
use twinlog_connectors::{Connectors, Kinds};
use twinlog_engine::{App, Engine, SharedMarks};
use twinlog_node::{Event, Node};
use twinlog_proto::{Member, NodeState};
use twinlog_query::Tap;
use twinlog_txlog::{Folder, Log, SnapshotFile};

pub use config::{Config, ConfigError, NodeConfig};

use crate::{hub::Hub, questions::Questions, watchdog::MarkFile, workers::Workers};

const SPARE_DESCRIPTORS: u64 = 64;

/// Runs the node `me` of a cluster until it is told to end, or cannot go on.
pub async fn run(app: App, kinds: &Kinds, config: &Config, me: &NodeConfig) -> anyhow::Result<()> {
    config.check_rules(&app)?;
    let reconnect_rules = config.reconnect_rules(kinds)?;
    let connectors = if me.witness { Vec::new() } else { config.connectors(&app, kinds)? };
    twinlog_engine::capture_handler_panics();
    let told_to_end = told_to_end()?;
    let (clients, members) = (listen(me.listen).await?, listen(me.peer).await?);

    let path = config.data_folder(me);
    let in_folder = || format!("in {}", path.display());
    let folder = Folder::open(&path).with_context(in_folder)?;
    let Ok(_lock) = folder.lock() else { bail!("another node is running {}", in_folder()) };
    let fresh = NodeState { name: me.name.clone(), members: config.members(), ..NodeState::default() };
    let (log, recovered) =
        Log::open(folder, config.log_limits(), fresh.clone(), fastrand::u64(..)).with_context(in_folder)?;
    ensure!(
        (&recovered.state.name, &recovered.state.members) == (&fresh.name, &fresh.members),
        "{} holds the data of {}, but twinlog.toml describes {}",
        path.display(),
        describe(&recovered.state),
        describe(&fresh),
    );

    let tap = Arc::<Tap>::default();
    let questions = (!me.witness).then(|| Questions::start(&path, tap.clone())).transpose()?;
    let (hub, handle) = Hub::new(Node::new(recovered, config.node_settings(), fastrand::u64(..)), tap);
    let marks: SharedMarks = Arc::new(MarkFile::open(&path).with_context(in_folder)?);
    let engine =
        Engine::new(Arc::new(app), config.engine_settings(&me.name), marks.clone(), fastrand::u64(..));
    tokio::spawn(watchdog::watch(marks, config.handler_timeout, handle.clone()));
    let workers = Workers::spawn(engine, log, SnapshotFile::new(Folder::open(&path)?), &handle)?;
    let links = peers::connect(config, me, members, &handle);
    let leave = handle.clone();
    tokio::spawn(told_to_end.map(move |()| leave.tell(Event::Leave)));
    let url = me.url();
    let connectors =
        Connectors::start(connectors, &reconnect_rules, &handle.leadership, move || Client::new([&url]))?;
    let routes =
        grpc::routes(handle, questions, connectors).await?.into_axum_router().merge(http::routes(config));
    let api = Server::builder()
        .accept_http1(true)
        .initial_stream_window_size(2 << 20)
        .initial_connection_window_size(16 << 20)
        .max_concurrent_streams(16_384)
        .max_frame_size(1 << 20)
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        .add_routes(Routes::from(http::guard(routes)))
        .serve_with_incoming(accept(clients));
    tracing::info!("serving on {}", me.url());
    tokio::spawn(api);
    hub.run(config.tick(), workers, links)
        .await
        .with_context(|| format!("node {} stopped {}", me.name, in_folder()))
}

/// Takes over SIGTERM and SIGINT, and returns a future that waits for either.
pub fn told_to_end() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

/// Clients' connections. They are turned away before they use up the descriptors that the log needs.
fn accept(listener: TcpListener) -> impl Stream<Item = io::Result<TcpStream>> {
    let limit = getrlimit(Resource::Nofile);
    let raised = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let allowed = if raised.is_ok() { limit.maximum } else { limit.current }.unwrap_or(u64::MAX);
    // A new descriptor is always the lowest that is free.
    let has_room = move |stream: &TcpStream| stream.as_raw_fd() as u64 + SPARE_DESCRIPTORS < allowed;
    TcpIncoming::from(listener).with_nodelay(Some(true)).try_filter(move |stream| ready(has_room(stream)))
}

fn describe(state: &NodeState) -> String {
    let name =
        |member: &Member| format!("{}{}", member.name, if member.witness { " (a witness)" } else { "" });
    format!("node {} of {}", state.name, state.members.iter().map(name).collect::<Vec<_>>().join(", "))
}
