//! The load that every system gets, and the books that it is audited against.

use std::{
    cell::RefCell,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;

use crate::Options;

/// No transfer is ever rejected, so the order between lanes does not change the result.
pub const OPENING_BALANCE: i64 = 10_000_000_000;

/// A system under test. Its processes end when it is dropped.
pub trait Peer: Sized {
    const NAME: &str;
    /// The ways of batching worth trying.
    const SHAPES: &[Shape];
    type Lane;

    /// Starts it with accounts 1 to `accounts` funded.
    async fn start(options: &Options, accounts: u64) -> Result<Self>;
    async fn lane(&self) -> Result<Self::Lane>;
    /// Returns once the transfers are synced on two nodes.
    async fn submit(&self, lane: &mut Self::Lane, transfers: &[Transfer]) -> Result<()>;
    async fn audit(&self, books: &Books) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub id: u64,
    pub from: u64,
    pub to: u64,
    pub amount: i64,
}

/// So many lanes each have one batch of up to so many transfers in flight.
#[derive(Clone, Copy)]
pub struct Shape {
    pub lanes: usize,
    pub batch: u64,
}

/// Draws the transfers, the same for every system, and remembers them.
pub struct Books {
    accounts: u64,
    random: fastrand::Rng,
    pub transfers: u64,
    /// From which transfer on all are paid into account 1.
    pub hot_from: u64,
}

impl Books {
    pub fn new(accounts: u64) -> Books {
        Books { accounts, random: fastrand::Rng::with_seed(1), transfers: 0, hot_from: u64::MAX }
    }

    fn draw(&mut self) -> Transfer {
        let to = if self.transfers >= self.hot_from { 1 } else { self.random.u64(1..=self.accounts) };
        let from = (to + self.random.u64(..self.accounts - 1)) % self.accounts + 1;
        self.transfers += 1;
        Transfer { id: self.transfers, from, to, amount: self.random.i64(1..=100) }
    }

    /// Checks the number of recorded transfers, and the balances in the order of their accounts.
    pub fn check(&self, recorded: u64, balances: Option<Vec<i64>>) -> Result<()> {
        ensure!(recorded == self.transfers, "{recorded} transfers are recorded, of {}", self.transfers);
        let mut again = Books { hot_from: self.hot_from, ..Books::new(self.accounts) };
        let mut expected = vec![OPENING_BALANCE; self.accounts as usize];
        for Transfer { from, to, amount, .. } in (0..self.transfers).map(|_| again.draw()) {
            expected[from as usize - 1] -= amount;
            expected[to as usize - 1] += amount;
        }
        ensure!(balances.is_none_or(|balances| balances == expected), "the balances are wrong");
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct Load {
    pub shape: Shape,
    /// Transfers a second, each timed from when it was due. Without it, as many as the system takes.
    pub rate: Option<f64>,
    pub seconds: f64,
}

pub struct Measured {
    pub per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// When each batch was answered, and its size.
    pub answers: Vec<(Instant, u64)>,
}

struct Progress<'a> {
    books: &'a mut Books,
    started: Instant,
    sent: u64,
    microseconds: Histogram<u64>,
    answers: Vec<(Instant, u64)>,
}

impl Load {
    pub async fn run<P: Peer>(self, peer: &P, books: &mut Books) -> Result<Measured> {
        let lanes = try_join_all((0..self.shape.lanes).map(|_| peer.lane())).await?;
        let progress = Progress {
            books,
            started: Instant::now(),
            sent: 0,
            microseconds: Histogram::new(3)?,
            answers: Vec::new(),
        };
        // One lane at a time waits for transfers to fall due.
        let (progress, turn) = (RefCell::new(progress), tokio::sync::Mutex::new(()));
        try_join_all(lanes.into_iter().map(async |mut lane| {
            while let Some((first_due, batch)) = self.next_batch(&progress, &turn).await {
                peer.submit(&mut lane, &batch).await?;
                progress.borrow_mut().record(first_due, self.rate, batch.len() as u64)?;
            }
            anyhow::Ok(())
        }))
        .await?;
        let Progress { started, sent, microseconds, answers, .. } = progress.into_inner();
        let [p50_ms, p99_ms] =
            [0.5, 0.99].map(|quantile| microseconds.value_at_quantile(quantile) as f64 / 1000.0);
        Ok(Measured { per_second: sent as f64 / started.elapsed().as_secs_f64(), p50_ms, p99_ms, answers })
    }

    async fn next_batch(
        &self,
        progress: &RefCell<Progress<'_>>,
        turn: &tokio::sync::Mutex<()>,
    ) -> Option<(Instant, Vec<Transfer>)> {
        let _turn = turn.lock().await;
        let (started, sent) = (progress.borrow().started, progress.borrow().sent);
        let (mut first_due, mut count) = (Instant::now(), self.shape.batch);
        if let Some(rate) = self.rate {
            first_due = started + Duration::from_secs_f64(sent as f64 / rate);
            // The runtime's own timers are a millisecond coarse, which would count as latency.
            let wake = first_due + Duration::from_micros(150);
            if let Some(wait) = wake.checked_duration_since(Instant::now()) {
                tokio::task::spawn_blocking(move || thread::sleep(wait)).await.ok()?;
            }
            count = count.min(1 + (first_due.elapsed().as_secs_f64() * rate) as u64);
        }
        let progress = &mut *progress.borrow_mut();
        ((first_due - started).as_secs_f64() < self.seconds).then(|| {
            progress.sent += count;
            (first_due, (0..count).map(|_| progress.books.draw()).collect())
        })
    }
}

impl Progress<'_> {
    fn record(&mut self, first_due: Instant, rate: Option<f64>, count: u64) -> Result<()> {
        let now = Instant::now();
        let (longest, step) = ((now - first_due).as_secs_f64() * 1e6, rate.map_or(0.0, |rate| 1e6 / rate));
        self.answers.push((now, count));
        Ok((0..count)
            .try_for_each(|place| self.microseconds.record((longest - place as f64 * step) as u64))?)
    }
}
