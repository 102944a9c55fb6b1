//! twinlog, with default settings and a subscriber that reads every posting.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::task::JoinSet;
use twinlog::{
    Config, Health, Outcome,
    client::{Client, Producer},
};
use twinlog_examples::ledger::{self, Account, Deposit};

use crate::{
    ACCOUNTS, Options,
    load::{Books, Load, Measured, OPENING_BALANCE, Peer, Shape, Transfer},
    site::Site,
};

const NODES: [&str; 3] = ["a", "b", "witness"];
/// A planned change of primary has stopped the answers by then. Later waits are the disk's.
const PLANNED_WITHIN: Duration = Duration::from_millis(20);

pub struct Twinlog {
    _subscriber: JoinSet<Result<()>>,
    site: Site,
    program: PathBuf,
    client: Client,
    producer: Producer,
    postings_read: Arc<AtomicU64>,
}

async fn primary(site: &Site, client: &Client) -> Result<usize> {
    site.until(async || {
        let statuses = client.statuses().await;
        statuses
            .iter()
            .position(|status| status.as_ref().is_ok_and(|status| status.health() == Health::Protected))
            .context("unprotected")
    })
    .await
}

impl Peer for Twinlog {
    const NAME: &str = "twinlog";
    const SHAPES: &[Shape] = &[Shape { lanes: 8, batch: 4096 }];
    type Lane = ();

    async fn start(options: &Options, accounts: u64) -> Result<Twinlog> {
        Twinlog::start_with(options, accounts, &format!("--base-port {}", options.base_port)).await
    }

    async fn lane(&self) -> Result<()> {
        Ok(())
    }

    async fn submit(&self, (): &mut (), transfers: &[Transfer]) -> Result<()> {
        let mut receipts = Vec::with_capacity(transfers.len());
        for &Transfer { from, to, amount, .. } in transfers {
            receipts
                .push(self.producer.send(&ledger::Transfer { from, to, amount, memo: String::new() }).await?);
        }
        for receipt in receipts {
            ensure!(receipt.await?.outcome == Outcome::Committed, "a transfer was not committed");
        }
        Ok(())
    }

    async fn audit(&self, books: &Books) -> Result<()> {
        let read = || self.postings_read.load(Ordering::Relaxed);
        self.site
            .until(async || (read() >= books.transfers).then_some(()).context("the subscriber is behind"))
            .await?;
        let rows = self.client.table::<u64, Account>("accounts").await?;
        books.check(read(), Some(rows.into_iter().map(|(_, account)| account.balance).collect()))
    }
}

/// One failover: when the fault was dealt, and what the client saw.
pub struct Timeline {
    pub fault: Instant,
    pub measured: Measured,
}

impl Twinlog {
    async fn start_with(options: &Options, accounts: u64, flags: &str) -> Result<Twinlog> {
        let (mut site, program) = (Site::new()?, options.twinlog.clone());
        site.run(site.command(&program, &format!("init . {flags}"))?)?;
        for name in NODES {
            site.servers.push(site.command(&program, &format!("node {name}"))?.spawn()?);
        }
        let config = Config::load(site.folder.path())?;
        let client = config.client(&config.access("admin", None)?)?;
        primary(&site, &client).await?;
        let producer = client.producer("bench").await?;
        for account in 1..accounts {
            producer.send(&Deposit { account, amount: OPENING_BALANCE }).await?;
        }
        producer.call(&Deposit { account: accounts, amount: OPENING_BALANCE }).await?;

        let (mut postings, postings_read) =
            (client.subscribe("postings").from(accounts + 1), Arc::new(AtomicU64::new(0)));
        let (mut subscriber, read) = (JoinSet::new(), postings_read.clone());
        subscriber.spawn(async move {
            while let Some(output) = postings.next().await? {
                read.store(output.seq - accounts, Ordering::Relaxed);
            }
            Ok(())
        });
        Ok(Twinlog { _subscriber: subscriber, site, program, client, producer, postings_read })
    }

    /// Signals the primary under load, or else has it hand over, and brings it back afterwards. Also returns how long that took.
    async fn fail_over(
        &mut self,
        signal: Option<Signal>,
        rate: Option<f64>,
        books: &mut Books,
    ) -> Result<(Timeline, Duration)> {
        let victim = primary(&self.site, &self.client).await?;
        let fault = async {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(300..400))).await;
            let dealt = Instant::now();
            match signal {
                Some(signal) => self.site.signal(victim, signal)?,
                None => self.client.handover(None).await?,
            }
            Ok(dealt)
        };
        let (measured, fault) =
            tokio::try_join!(Load { shape: Self::SHAPES[0], rate, seconds: 0.9 }.run(self, books), fault)?;
        let restarted = Instant::now();
        if signal == Some(Signal::STOP) {
            self.site.signal(victim, Signal::CONT)?;
        } else if signal.is_some() {
            self.site.servers[victim].wait()?;
            self.site.servers[victim] =
                self.site.command(&self.program, &format!("node {}", NODES[victim]))?.spawn()?;
        }
        primary(&self.site, &self.client).await?;
        Ok((Timeline { fault, measured }, restarted.elapsed()))
    }

    /// The nodes' CPU time for each input, over half a second flat out with something going on `meanwhile`.
    async fn cpu_time(&self, books: &mut Books, meanwhile: impl Future<Output = Result<()>>) -> Result<f64> {
        let (time, transfers) = (self.site.cpu_time()?, books.transfers);
        tokio::try_join!(
            Load { shape: Self::SHAPES[0], rate: None, seconds: 0.5 }.run(self, books),
            meanwhile
        )?;
        Ok((self.site.cpu_time()? - time).as_secs_f64() / (books.transfers - transfers) as f64)
    }

    /// Prints the median of the longest waits for an answer, and returns the timeline that has it.
    async fn time_failovers(
        &mut self,
        what: &str,
        signal: Option<Signal>,
        rate: Option<f64>,
        books: &mut Books,
    ) -> Result<Timeline> {
        let mut runs = Vec::new();
        for _ in 0..7 {
            let (timeline, back) = self.fail_over(signal, rate, books).await?;
            let after = timeline.measured.answers.windows(2).filter(|pair| pair[1].0 > timeline.fault);
            let is_planned = signal.is_none_or(|signal| signal == Signal::TERM);
            let after = after.filter(|pair| !is_planned || pair[0].0 < timeline.fault + PLANNED_WITHIN);
            runs.push((
                after.map(|pair| pair[1].0 - pair[0].0).max().context("nothing was answered")?,
                back,
                timeline,
            ));
        }
        runs.sort_by_key(|(pause, ..)| *pause);
        let (worst, slowest) = (runs[6].0, runs.iter().map(|(_, back, _)| *back).max().unwrap_or_default());
        let (pause, _, timeline) = runs.swap_remove(3);
        println!(
            "| pause after {what} | median {pause:.0?}, worst {worst:.0?}; protected again within {slowest:.1?} |"
        );
        Ok(timeline)
    }
}

/// Measures what the peers are not compared on, and returns a typical failover.
pub async fn measure_alone(options: &Options) -> Result<Timeline> {
    let load = |rate| Load { shape: Twinlog::SHAPES[0], rate, seconds: options.seconds };
    let (mut twinlog, mut books) = (Twinlog::start(options, ACCOUNTS).await?, Books::new(ACCOUNTS));
    let Measured { p50_ms, p99_ms, .. } = load(Some(500_000.0)).run(&twinlog, &mut books).await?;
    println!("| a steady 500000 a second | p50 {p50_ms:.2} ms, p99 {p99_ms:.1} ms |");
    let timeline = twinlog
        .time_failovers("kill -9, at 50000 a second", Some(Signal::KILL), Some(50_000.0), &mut books)
        .await?;
    twinlog.time_failovers("kill -9, flat out", Some(Signal::KILL), None, &mut books).await?;
    twinlog
        .time_failovers("SIGSTOP, at 50000 a second", Some(Signal::STOP), Some(50_000.0), &mut books)
        .await?;
    books.hot_from = books.transfers;
    println!("| one hot account | {:.0} a second |", load(None).run(&twinlog, &mut books).await?.per_second);
    twinlog.audit(&books).await?;
    drop(twinlog);
    for accounts in [1_000_000, 10_000_000] {
        let (mut twinlog, mut books) = (Twinlog::start(options, accounts).await?, Books::new(accounts));
        let most =
            Load { seconds: 3.0 * options.seconds, ..load(None) }.run(&twinlog, &mut books).await?.per_second;
        println!("| {accounts} accounts | {most:.0} a second |");
        if accounts == 10_000_000 {
            twinlog
                .time_failovers(
                    "kill -9, flat out with 10000000 accounts",
                    Some(Signal::KILL),
                    None,
                    &mut books,
                )
                .await?;
        }
        twinlog.audit(&books).await?;
    }
    Ok(timeline)
}

/// Measures planned changes of primary, and what TLS and metrics cost.
pub async fn measure_upkeep(options: &Options) -> Result<()> {
    let (plain, mut plain_books) = (Twinlog::start(options, ACCOUNTS).await?, Books::new(ACCOUNTS));
    let flags = format!("--secure --base-port {}", options.base_port + 10);
    let (mut secure, mut books) =
        (Twinlog::start_with(options, ACCOUNTS, &flags).await?, Books::new(ACCOUNTS));
    for (what, signal) in [("handover", None), ("SIGTERM", Some(Signal::TERM))] {
        secure
            .time_failovers(&format!("{what}, at 20000 a second"), signal, Some(20_000.0), &mut books)
            .await?;
    }
    let http = reqwest::Client::builder().no_proxy().build()?;
    let scrape = async || {
        for port in [0, 2, 4].map(|offset| options.base_port + offset) {
            http.get(format!("http://127.0.0.1:{port}/metrics"))
                .send()
                .await?
                .error_for_status()?
                .text()
                .await?;
        }
        Ok(())
    };
    let (mut tls, mut metrics) = (Vec::new(), Vec::new());
    for _ in 0..21 {
        let with_tls = secure.cpu_time(&mut books, async { Ok(()) }).await?;
        let without = plain.cpu_time(&mut plain_books, async { Ok(()) }).await?;
        tls.push(with_tls / without);
        metrics.push(plain.cpu_time(&mut plain_books, scrape()).await? / without);
    }
    for (what, mut ratios) in [("TLS", tls), ("metrics fetched twice a second", metrics)] {
        ratios.sort_by(f64::total_cmp);
        println!(
            "| CPU time per input with {what} | × {:.2}; quartiles {:.2} and {:.2} |",
            ratios[10], ratios[5], ratios[15]
        );
    }
    secure.audit(&books).await?;
    plain.audit(&plain_books).await
}

/// Runs flat out with no fault dealt, so any failover is a false alarm.
pub async fn soak(options: &Options) -> Result<()> {
    let (twinlog, mut books) = (Twinlog::start(options, ACCOUNTS).await?, Books::new(ACCOUNTS));
    // Every election raises the term, so none can hide between two looks.
    let term = async || {
        let statuses = twinlog.client.statuses().await.into_iter().flatten();
        statuses.filter_map(|status| Some(status.log?.term)).max().context("no node answers")
    };
    let first = term().await?;
    // Only full batches are sent, so the list of answers grows by less than 1 MB a minute.
    let load = Load { shape: Twinlog::SHAPES[0], rate: None, seconds: options.soak * 60.0 };
    let most = load.run(&twinlog, &mut books).await?.per_second;
    let failovers = term().await? - first;
    println!("| flat out for {} minutes | {most:.0} a second, {failovers} failovers |", options.soak);
    twinlog.audit(&books).await?;
    ensure!(failovers == 0, "the primary was replaced with no fault");
    Ok(())
}
