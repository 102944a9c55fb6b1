//! Melin's exchange with one replica that syncs too, driven by its own `melin-bench`: orders, not transfers.
//! It is built to have a core for each thread. With fewer, one in flight mostly times the scheduler.

use std::{fs, io::read_to_string, net::TcpStream, path::Path};

use anyhow::{Result, bail, ensure};

use crate::{ACCOUNTS, Options, load::Shape, site::Site};

/// Connections, and the orders that each has in flight.
const SHAPES: &[Shape] =
    &[Shape { lanes: 4, batch: 4096 }, Shape { lanes: 4, batch: 16_384 }, Shape { lanes: 16, batch: 4096 }];

/// The Ed25519 key whose seed is all zeros.
const PUBLIC_KEY: &str = "O2onvM62pC1io6jQKm8Nc2UyFXcd4kOmOsBIoYtZ2ik=";

/// By default each thread spins on a core of its own, one of them applies every order again for snapshots,
/// and an account may send 1,000 orders a second.
const SETTINGS: &str = "--durability-mode durably-replicated --cores 0,0,0,0,0,0,0,0,0,0,0 --yield-idle \
    --snapshot-interval-ms 0 --max-orders-per-second 0";

/// How far the journal reaches, once the replica has all of it.
async fn replicated(site: &Site, health: &str) -> Result<f64> {
    site.until(async || {
        let status = read_to_string(TcpStream::connect(health)?)?;
        match status.split_whitespace().collect::<Vec<_>>()[..] {
            ["OK", _, journal, "0", "trading"] => Ok(journal.parse()?),
            _ => bail!("the primary says {status}"),
        }
    })
    .await
}

/// Returns orders a second, and the p50 in ms. The tool repeats its ids, so each run has a new cluster.
async fn measure(options: &Options, folder: &Path, Shape { lanes, batch }: Shape) -> Result<(f64, f64)> {
    let (mut site, server, bench) = (Site::new()?, folder.join("melin-server"), folder.join("melin-bench"));
    let [orders, replication, health] =
        [16, 17, 18].map(|offset| format!("127.0.0.1:{}", options.base_port + offset));
    let idle = "127.0.0.1:0";
    fs::write(site.folder.path().join("key"), [0; 32])?;
    site.run(site.command(&bench, &format!("--print-authorized-keys --key key --clients {lanes}"))?)?;
    let keys = format!("{}replication {PUBLIC_KEY} replica\n", site.output());
    fs::write(site.folder.path().join("authorized_keys"), keys)?;
    for role in [
        format!("primary --bind {orders} --health-bind {health} --replication-bind {replication}"),
        format!(
            "replica --bind {idle} --health-bind {idle} --replica-of {replication} --replication-key key"
        ),
    ] {
        let words = format!("{SETTINGS} --accounts {ACCOUNTS} --journal {role}");
        site.servers.push(site.command(&server, &words)?.spawn()?);
    }
    replicated(&site, &health).await?;
    let words = format!(
        "--addr {orders} --key key --accounts {ACCOUNTS} --clients {lanes} --window {batch} --bench-threads 1 \
         --warmup-duration 2s --duration {:.0}ms --cooldown-duration 100ms",
        options.seconds * 1e3
    );
    site.drive(site.command(&bench, &words)?)?;
    ensure!(!site.output().contains("server-busy:"), "orders were turned away:\n{}", site.output());
    ensure!(replicated(&site, &health).await? >= site.figure("Outcomes (")?, "answered orders are missing");
    Ok((site.figure("throughput:")?, site.figure("p50:")? / 1e3))
}

pub async fn compare(options: &Options, folder: &Path) -> Result<()> {
    let mut best = (0.0, SHAPES[0]);
    for shape in SHAPES {
        let (trial, _) = measure(options, folder, *shape).await?;
        best = if trial > best.0 { (trial, *shape) } else { best };
    }
    let (most, Shape { lanes, batch }) = best;
    let (_, p50_ms) = measure(options, folder, Shape { lanes: 1, batch: 1 }).await?;
    println!("| Melin, its own exchange orders | {most:.0} | {p50_ms:.2} ms | {lanes} × {batch} |");
    Ok(())
}
