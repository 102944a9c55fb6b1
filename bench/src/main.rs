//! Compares twinlog with its peers in one run, on the same transfers, each answer synced on two nodes.

mod charts;
mod connectors;
mod load;
mod melin;
mod nats;
mod ours;
mod postgres;
mod site;
mod tigerbeetle;
mod valkey;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::{
    load::{Books, Load, Measured, Peer, Shape},
    ours::Twinlog,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ACCOUNTS: u64 = 10_000;

/// Prints the figures as Markdown, and draws the charts.
#[derive(Parser)]
struct Options {
    /// The twinlog program
    #[arg(long)]
    twinlog: PathBuf,
    /// The folder with the peers' programs
    #[arg(long)]
    peers: PathBuf,
    /// A TigerBeetle program, to compare with too
    #[arg(long, value_name = "PATH", required_if_eq("only", "tigerbeetle"))]
    tigerbeetle: Option<PathBuf>,
    /// A folder with melin-server and melin-bench, to compare with too
    #[arg(long, value_name = "PATH", required_if_eq("only", "melin"))]
    melin: Option<PathBuf>,
    /// End by running twinlog flat out for this long, and fail on any failover
    #[arg(long, value_name = "MINUTES", default_value_t = 0.0, required_if_eq("only", "soak"))]
    soak: f64,
    /// Run only these parts
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    only: Vec<Part>,
    /// The connectors that the part of that name measures
    #[arg(
        long,
        value_name = "TYPE,...",
        value_delimiter = ',',
        default_value = "nats,amqp,kafka,webhook,twinlog"
    )]
    connectors: Vec<String>,
    /// Where to put the charts
    #[arg(long, default_value = "target")]
    charts: PathBuf,
    /// How long each measurement runs
    #[arg(long, default_value_t = 4.0)]
    seconds: f64,
    /// The first of 20 free loopback ports
    #[arg(long, default_value_t = 7500)]
    base_port: u16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Twinlog,
    Valkey,
    Postgres,
    Nats,
    Tigerbeetle,
    Melin,
    /// What twinlog is not compared on: large states and failovers
    Alone,
    /// Handovers, and the cost of TLS and metrics
    Upkeep,
    Soak,
    /// Each connector beside a bare client. It runs only when it is named
    Connectors,
}

/// One system's latency at each rate.
struct Curve {
    name: &'static str,
    points: Vec<Measured>,
}

/// Finds a system's best batching, and measures it flat out, one at a time, and at fixed rates.
async fn compare<P: Peer>(options: &Options) -> Result<Curve> {
    let (peer, mut books) = (P::start(options, ACCOUNTS).await?, Books::new(ACCOUNTS));
    let load = |shape, rate, share| Load { shape, rate, seconds: options.seconds * share };
    // This goes first, since a replica may still be applying a heavy load after it has been answered.
    let alone = load(Shape { lanes: 1, batch: 1 }, None, 0.5).run(&peer, &mut books).await?;
    let mut best = (0.0, P::SHAPES[0]);
    for shape in P::SHAPES {
        let trial = load(*shape, None, 0.5).run(&peer, &mut books).await?;
        best = if trial.per_second > best.0 { (trial.per_second, *shape) } else { best };
    }
    let shape = best.1;
    let most = load(shape, None, 1.0).run(&peer, &mut books).await?.per_second;
    let mut points = Vec::new();
    for share in [0.02, 0.1, 0.3, 0.5, 0.75] {
        points.push(load(shape, Some(most * share), 0.5).run(&peer, &mut books).await?);
    }
    peer.audit(&books).await?;
    println!("| {} | {most:.0} | {:.2} ms | {} × {} |", P::NAME, alone.p50_ms, shape.lanes, shape.batch);
    Ok(Curve { name: P::NAME, points })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    #[allow(deprecated, reason = "the HTTP client wants a provider, though it speaks no TLS here")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let wanted = |part: &Part| options.only.is_empty() || options.only.contains(part);
    if Part::value_variants().iter().any(|part| {
        wanted(part) && !matches!(part, Part::Alone | Part::Upkeep | Part::Soak | Part::Connectors)
    }) {
        println!(
            "| system | transfers a second | one in flight, p50 | best batching |\n| --- | --- | --- | --- |"
        );
    }
    let mut curves = Vec::new();
    for part in Part::value_variants().iter().filter(|part| wanted(part)) {
        match (part, &options.tigerbeetle, &options.melin) {
            (Part::Twinlog, ..) => curves.push(compare::<Twinlog>(&options).await?),
            (Part::Valkey, ..) => curves.push(compare::<valkey::Valkey>(&options).await?),
            (Part::Postgres, ..) => curves.push(compare::<postgres::Postgres>(&options).await?),
            (Part::Nats, ..) => curves.push(compare::<nats::Nats>(&options).await?),
            (Part::Tigerbeetle, Some(program), _) => tigerbeetle::compare(&options, program)?,
            (Part::Melin, _, Some(folder)) => melin::compare(&options, folder).await?,
            _ => {}
        }
    }
    if !curves.is_empty() {
        charts::latency(&options.charts.join("latency.svg"), &curves)?;
    }
    if wanted(&Part::Alone) || wanted(&Part::Upkeep) || options.soak > 0.0 {
        println!("\n| twinlog | result |\n| --- | --- |");
    }
    if wanted(&Part::Alone) {
        charts::failover(&options.charts.join("failover.svg"), &ours::measure_alone(&options).await?)?;
    }
    if wanted(&Part::Upkeep) {
        ours::measure_upkeep(&options).await?;
    }
    if options.only.contains(&Part::Connectors) {
        connectors::compare_all(&options).await?;
    }
    if options.soak > 0.0 {
        ours::soak(&options).await?;
    }
    Ok(())
}
