//! Threads for the index and for questions about the log. They give way to all of a node's other work.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use tokio::{
    runtime,
    sync::{Semaphore, mpsc},
    time::{Instant, sleep, timeout},
};
use twinlog_proto::{Denial, DenialKind, Finding, Question};
use twinlog_query::{Indexer, Tap};

const AT_ONCE_MAX: usize = 4;
/// How long a question waits for its turn, or for this node to learn of a commit.
const PATIENCE: Duration = Duration::from_millis(1500);
/// An answer that is not read for this long is given up.
const READER_PATIENCE: Duration = Duration::from_secs(60);
const INDEX_EVERY: Duration = Duration::from_millis(100);
const ROUNDS_TO_TIDY: u64 = 3;
const REST_AFTER_ERROR: Duration = Duration::from_secs(5);
/// SQLite's parser and planner recurse.
const STACK_BYTES: usize = 16 << 20;

/// Answers questions from a data node's folder.
#[derive(Clone)]
pub(crate) struct Questions {
    path: PathBuf,
    tap: Arc<Tap>,
    turns: Arc<Semaphore>,
}

fn spawn_humbly(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let humbly = || {
        // Only Linux gives each thread a priority of its own.
        #[cfg(target_os = "linux")]
        rustix::process::nice(10).ok();
        run();
    };
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(humbly).map(drop)
}

/// A panic here is no reason to end the node.
fn survive<T>(work: impl FnOnce() -> Result<T, Denial>) -> Result<T, Denial> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(DenialKind::Unavailable.because("the thread has panicked")))
}

impl Questions {
    /// Starts the indexer.
    pub fn start(path: &Path, tap: Arc<Tap>) -> io::Result<Questions> {
        let mut indexer = Indexer::new(path, tap.clone());
        spawn_humbly("index", move || {
            for round in 0u64.. {
                let work = || {
                    let tidied = if round.is_multiple_of(ROUNDS_TO_TIDY) { indexer.tidy() } else { Ok(()) };
                    tidied.and(indexer.catch_up())
                };
                match survive(work) {
                    Ok(true) => {}
                    Ok(false) => thread::sleep(INDEX_EVERY),
                    Err(error) => {
                        tracing::warn!("the index is behind, which only slows questions down: {error}");
                        thread::sleep(REST_AFTER_ERROR);
                    }
                }
            }
        })?;
        Ok(Questions { path: path.into(), tap, turns: Arc::new(Semaphore::new(AT_ONCE_MAX)) })
    }

    pub async fn ask(&self, question: Question) -> Result<mpsc::Receiver<Result<Finding, Denial>>, Denial> {
        let (unavailable, deadline) = (DenialKind::Unavailable, Instant::now() + PATIENCE);
        while self.tap.committed.load(Relaxed) < question.txn_min {
            if Instant::now() > deadline {
                return Err(
                    unavailable.because(format!("this node has yet to get transaction {}", question.txn_min))
                );
            }
            sleep(Duration::from_millis(1)).await;
        }
        let turn = timeout(PATIENCE, self.turns.clone().acquire_owned()).await;
        let turn = turn.map_err(|_| {
            unavailable.because(format!("this node is answering {AT_ONCE_MAX} questions already"))
        })?;
        let ((sender, findings), Questions { path, tap, .. }) = (mpsc::channel(2), self.clone());
        let (runtime, watcher) = (runtime::Handle::current(), sender.clone());
        let gone = move || unavailable.because("the answer was not read");
        spawn_humbly("question", move || {
            let mut send = |finding| {
                runtime.block_on(sender.send_timeout(Ok(finding), READER_PATIENCE)).map_err(|_| gone())
            };
            let is_wanted = move || if watcher.is_closed() { Err(gone()) } else { Ok(()) };
            let answer = || {
                send(Finding::default())?;
                tap.answer(&path, &question, is_wanted, &mut send)
            };
            // An answer that ends without an error is taken to be whole.
            let result = survive(answer);
            drop(turn);
            if let Err(denial) = result {
                sender.blocking_send(Err(denial)).ok();
            }
        })
        .map_err(|error| unavailable.because(error.to_string()))?;
        Ok(findings)
    }
}
