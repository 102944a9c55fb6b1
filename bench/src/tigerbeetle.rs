//! TigerBeetle with three replicas, driven by its own `benchmark`: that tool's uniform transfers, not ours.
//! Its audit reads back every account and transfer, but compares no balances.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::{ACCOUNTS, Options, load::Shape, site::Site};

/// As many transfers as fit in a request.
const FULL: u64 = 8189;
const SHAPES: &[Shape] =
    &[Shape { lanes: 1, batch: FULL }, Shape { lanes: 2, batch: FULL }, Shape { lanes: 4, batch: FULL }];

/// Returns transfers a second. The audit needs the same ids every time, so each run has a new cluster.
fn measure(options: &Options, program: &Path, Shape { lanes, batch }: Shape, transfers: f64) -> Result<f64> {
    let mut site = Site::new()?;
    let addresses = [16, 17, 18].map(|offset| format!("127.0.0.1:{}", options.base_port + offset)).join(",");
    for replica in 0..3 {
        let format = format!("format --cluster=0 --replica={replica} --replica-count=3 {replica}.data");
        site.run(site.command(program, &format)?)?;
    }
    for replica in 0..3 {
        let start = format!("start --addresses={addresses} --cache-grid=2GiB {replica}.data");
        site.servers.push(site.command(program, &start)?.spawn()?);
    }
    // With several clients, the audit goes wrong on a last batch that is not full.
    let transfers = (transfers as u64).max(1).next_multiple_of(batch);
    let benchmark = format!(
        "benchmark --addresses={addresses} --account-count={ACCOUNTS} --account-batch-count=1000 --no-history \
         --clients={lanes} --transfer-batch-count={batch} --transfer-count={transfers} --query-count=0 \
         --id-order=sequential --validate"
    );
    site.drive(site.command(program, &benchmark)?)?;
    ensure!(site.output().contains(&format!("validated {transfers} transfers")), "{}", site.output());
    site.figure("load accepted =")
}

pub fn compare(options: &Options, program: &Path) -> Result<()> {
    let mut best = (0.0, SHAPES[0]);
    for shape in SHAPES {
        let trial = measure(options, program, *shape, 200_000.0 * options.seconds)?;
        best = if trial > best.0 { (trial, *shape) } else { best };
    }
    let (most, Shape { lanes, batch }) = best;
    // The tool's percentiles are in whole milliseconds.
    let mean_ms = 1e3 / measure(options, program, Shape { lanes: 1, batch: 1 }, 500.0 * options.seconds)?;
    println!("| TigerBeetle, its own transfers | {most:.0} | {mean_ms:.2} ms (mean) | {lanes} × {batch} |");
    Ok(())
}
