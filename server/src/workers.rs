//! The threads of the engine, the log and the snapshot file.

use std::{
    io, iter,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{Receiver, Sender, channel},
    thread,
    time::{Instant, SystemTime},
};

use anyhow::anyhow;
use twinlog_engine::{Command, Engine};
use twinlog_node::Event;
use twinlog_txlog::{Folder, Log, LogJob, SnapshotFile, SnapshotJob};

use crate::hub::Handle;

/// Handlers get the stack that a program's main thread would have.
const STACK_BYTES: usize = 8 << 20;

pub(crate) struct Workers {
    pub engine: Sender<Command>,
    pub log: Sender<LogJob>,
    pub snapshots: Sender<SnapshotJob>,
}

impl Workers {
    pub fn spawn(
        mut engine: Engine,
        mut log: Log<Folder>,
        mut file: SnapshotFile<Folder>,
        node: &Handle,
    ) -> io::Result<Workers> {
        Ok(Workers {
            engine: spawn("engine", node, move |first, commands, node| {
                engine.handle(first, now());
                loop {
                    commands.try_iter().for_each(|command| engine.handle(command, now()));
                    let started = Instant::now();
                    let has_worked = engine.work(now());
                    iter::from_fn(|| engine.poll()).for_each(|event| node.tell(Event::Engine(event)));
                    if !has_worked {
                        return Ok(());
                    }
                    engine.pace(started.elapsed());
                }
            })?,
            // Whatever arrives while the disk is busy shares the next sync.
            log: spawn("log", node, move |first, jobs, node| {
                let jobs: Vec<_> = iter::once(first).chain(jobs.try_iter()).collect();
                Ok(log.run(jobs, |done| node.tell(Event::Log(done)))?)
            })?,
            snapshots: spawn("snapshots", node, move |job, _, node| {
                file.run(job).into_iter().for_each(|done| node.tell(Event::Snapshot(done)));
                Ok(())
            })?,
        })
    }
}

/// Starts a thread that calls `work` whenever a job has come. If it fails or panics, the node ends.
fn spawn<Job: Send + 'static>(
    name: &'static str,
    node: &Handle,
    mut work: impl FnMut(Job, &Receiver<Job>, &Handle) -> anyhow::Result<()> + Send + 'static,
) -> io::Result<Sender<Job>> {
    let ((sender, jobs), node) = (channel(), node.clone());
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || {
        let result =
            catch_unwind(AssertUnwindSafe(|| jobs.iter().try_for_each(|job| work(job, &jobs, &node))));
        if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("the {name} thread has panicked"))) {
            node.fail(error);
        }
    })?;
    Ok(sender)
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
}
