//! The loop that feeds the node its events and carries out its effects.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use twinlog_engine::{Command, EventKind};
use twinlog_node::{Call, Effect, Event, Node, Notice, Reply, Ticket};
use twinlog_proto::{Denial, DenialKind, Leadership};
use twinlog_query::Tap;

use crate::{
    metrics::CommitTimer,
    peers::Links,
    workers::{Workers, clocks},
};

/// A node that is told to end does so after this long, even if it could not hand over.
const LEAVE_DEADLINE: Duration = Duration::from_secs(3);
/// Time for the last votes and replies to reach their sockets.
const LINGER: Duration = Duration::from_millis(50);

type Replies = mpsc::UnboundedSender<Result<Reply, Denial>>;

#[expect(clippy::large_enum_variant, reason = "nearly all messages are events")]
enum Message {
    Event(Event),
    NewLine(Ticket, Replies),
    Failed(anyhow::Error),
}

/// How the rest of the server reaches the node.
#[derive(Clone)]
pub(crate) struct Handle {
    messages: mpsc::UnboundedSender<Message>,
    tickets: Arc<AtomicU64>,
    pub leadership: watch::Receiver<Leadership>,
}

impl Handle {
    /// Once the hub is gone the process is ending, and nothing that is sent matters.
    fn send(&self, message: Message) {
        self.messages.send(message).ok();
    }

    pub fn tell(&self, event: Event) {
        self.send(Message::Event(event));
    }

    /// Ends the node.
    pub fn fail(&self, error: anyhow::Error) {
        self.send(Message::Failed(error));
    }

    pub fn line(&self) -> Line {
        let (ticket, (sender, replies)) =
            (self.tickets.fetch_add(1, Ordering::Relaxed), mpsc::unbounded_channel());
        self.send(Message::NewLine(ticket, sender));
        Line { ticket, replies, handle: self.clone() }
    }
}

/// One client's call or stream. Dropping it hangs up.
pub(crate) struct Line {
    ticket: Ticket,
    replies: mpsc::UnboundedReceiver<Result<Reply, Denial>>,
    handle: Handle,
}

impl Line {
    pub fn send(&self, call: Call) {
        self.handle.tell(Event::Call(self.ticket, call));
    }

    pub async fn receive(&mut self) -> Result<Reply, Denial> {
        self.replies
            .recv()
            .await
            .unwrap_or_else(|| Err(DenialKind::Unavailable.because("the node is shutting down")))
    }

    pub async fn call(&mut self, call: Call) -> Result<Reply, Denial> {
        self.send(call);
        self.receive().await
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.handle.tell(Event::Hangup(self.ticket));
    }
}

pub(crate) struct Hub {
    node: Node,
    messages: mpsc::UnboundedReceiver<Message>,
    lines: HashMap<Ticket, Replies>,
    leadership: watch::Sender<Leadership>,
    deadline: Option<Instant>,
    tap: Arc<Tap>,
    timer: CommitTimer,
}

impl Hub {
    pub fn new(node: Node, tap: Arc<Tap>) -> (Hub, Handle) {
        let ((sender, messages), (leadership, watcher)) =
            (mpsc::unbounded_channel(), watch::channel(Leadership::default()));
        let handle = Handle { messages: sender, tickets: Arc::default(), leadership: watcher };
        (
            Hub {
                node,
                messages,
                lines: HashMap::new(),
                leadership,
                deadline: None,
                tap,
                timer: CommitTimer::default(),
            },
            handle,
        )
    }

    /// Once the node has left, it waits for `last_requests`.
    pub async fn run(
        mut self,
        tick: Duration,
        workers: Workers,
        mut links: Links,
        last_requests: impl AsyncFnOnce(),
    ) -> anyhow::Result<()> {
        let mut ticks = interval(tick);
        // After a pause, peers get their full time to be heard again.
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut messages = Vec::new();
        while !self.node.has_left() && self.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.node.handle(Event::Tick(clocks())),
                _ = self.messages.recv_many(&mut messages, usize::MAX) => {
                    messages.drain(..).try_for_each(|message| self.take(message))?;
                }
            }
            self.node.advance();
            while let Some(effect) = self.node.poll() {
                self.carry_out(effect, &workers, &mut links)?;
            }
            self.timer.on_committed(self.node.committed_as_primary());
            self.tap.committed.store(self.node.committed(), Ordering::Relaxed);
            self.tap.has_backup.store(self.node.has_backup(), Ordering::Relaxed);
            self.tap.disk_bytes_min.store(self.node.disk_bytes_min(), Ordering::Relaxed);
        }
        // Peers stop waiting for this node when its connections close.
        drop((self, links));
        last_requests().await;
        sleep(LINGER).await;
        Ok(())
    }

    fn take(&mut self, message: Message) -> anyhow::Result<()> {
        match message {
            Message::Event(event) => {
                match &event {
                    Event::Hangup(ticket) => drop(self.lines.remove(ticket)),
                    Event::Leave => self.deadline = Some(Instant::now() + LEAVE_DEADLINE),
                    Event::Engine(twinlog_engine::Event { txn, kind: EventKind::Batch(_), .. }) => {
                        self.timer.on_built(*txn)
                    }
                    _ => {}
                }
                self.node.handle(event);
            }
            Message::NewLine(ticket, replies) => drop(self.lines.insert(ticket, replies)),
            Message::Failed(error) => return Err(error),
        }
        Ok(())
    }

    /// A worker or a client that has gone takes nothing more, and says so by itself.
    fn carry_out(&mut self, effect: Effect, workers: &Workers, links: &mut Links) -> anyhow::Result<()> {
        match effect {
            Effect::Send(to, frame) => links.send(to, frame),
            Effect::Engine(command) => {
                if let Command::Apply(entry) = &command {
                    self.tap.offer(entry);
                }
                workers.engine.send(command).ok();
            }
            Effect::Log(job) => drop(workers.log.send(job)),
            Effect::Snapshot(job) => drop(workers.snapshots.send(job)),
            Effect::Reply(ticket, reply) => {
                if let Some(line) = self.lines.get(&ticket) {
                    line.send(reply).ok();
                }
            }
            Effect::Leadership(leadership) => drop(self.leadership.send_replace(leadership)),
            Effect::Notice(notice) => log(&notice),
            Effect::Fatal(fatal) => return Err(fatal.into()),
        }
        Ok(())
    }
}

fn log(notice: &Notice) {
    use twinlog_node::replication::Notice::{Damaged, DiskStalled, OutOfStep, Outdated};
    // Errors quote users' text, which must not pass for lines of its own.
    let text = notice.to_string().replace(char::is_control, " ");
    match notice {
        Notice::Stopped(_) => tracing::error!("{text}"),
        Notice::Failed(_)
        | Notice::CutTail(_)
        | Notice::SnapshotDamaged(_)
        | Notice::SnapshotFailed(_)
        | Notice::Misfit(_)
        | Notice::DiskLow
        | Notice::Replication(Damaged(_) | DiskStalled | OutOfStep(_) | Outdated) => tracing::warn!("{text}"),
        _ => tracing::info!("{text}"),
    }
}
