//! A sender that keeps depositing 1 into account 1.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

use twinlog::{Outcome, client::Client};
use twinlog_examples::ledger::{Account, Deposit};

use super::{Cluster, PATIENCE, eventually};

pub struct Steady {
    answered: Arc<AtomicI64>,
    is_ending: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

/// Each reply must show exactly the deposits so far.
async fn deposit(client: Client, answered: &AtomicI64, is_ending: &AtomicBool) {
    let producer = client.producer("steady").await.unwrap();
    while !is_ending.load(SeqCst) {
        let mut receipts = Vec::new();
        for _ in 0..20 {
            receipts.push(producer.send(&Deposit { account: 1, amount: 1 }).await.unwrap());
        }
        for receipt in receipts {
            let answer = receipt.await.unwrap();
            assert_eq!(answer.outcome, Outcome::Committed);
            assert_eq!(
                answer.reply::<Account>().unwrap().unwrap().balance,
                answered.fetch_add(1, SeqCst) + 1
            );
        }
    }
}

impl Steady {
    pub fn start(cluster: &Cluster) -> Steady {
        let (answered, is_ending) = (Arc::<AtomicI64>::default(), Arc::<AtomicBool>::default());
        let (config, shared) = (cluster.config(), (answered.clone(), is_ending.clone()));
        // It also knows where nodes will be added.
        let scheme = if config.is_secure() { "https" } else { "http" };
        let urls =
            [0, 2, 4, 10].map(|offset| format!("{scheme}://127.0.0.1:{}", cluster.ports.base + offset));
        let thread = thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let client = Client::with_access(urls, &config.access("admin", None).unwrap()).unwrap();
                deposit(client.with_timeout(PATIENCE), &shared.0, &shared.1).await;
            });
        });
        let steady = Steady { answered, is_ending, thread };
        steady.goes_on();
        steady
    }

    #[track_caller]
    pub fn goes_on(&self) {
        let before = self.answered.load(SeqCst);
        eventually("more deposits are answered", || {
            assert!(!self.thread.is_finished(), "a request has failed");
            (self.answered.load(SeqCst) > before + 40).then_some(())
        });
    }

    /// Returns how many deposits were made.
    #[track_caller]
    pub fn end(self) -> i64 {
        self.goes_on();
        self.is_ending.store(true, SeqCst);
        self.thread.join().unwrap();
        self.answered.load(SeqCst)
    }
}
