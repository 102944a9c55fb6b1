//! The threads of the engine, its async transforms, the log and the snapshot file.

use std::{
    io, iter,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        LazyLock,
        mpsc::{Receiver, RecvTimeoutError, Sender, channel},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::anyhow;
use tokio::{runtime, time::sleep};
use twinlog_engine::{Command, Engine};
use twinlog_node::{Clocks, Event};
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
        engine: Engine,
        mut log: Log<Folder>,
        mut file: SnapshotFile<Folder>,
        node: &Handle,
    ) -> io::Result<Workers> {
        let calls = runtime::Builder::new_current_thread().enable_all().build()?;
        let (caller, (results, commands)) = (calls.handle().clone(), channel());
        let workers = Workers {
            engine: results.clone(),
            // Whatever arrives while the disk is busy shares the next sync.
            log: serve("log", node, move |first, jobs, node| {
                let jobs: Vec<_> = iter::once(first).chain(jobs.try_iter()).collect();
                Ok(log.run(jobs, |done| node.tell(Event::Log(done)))?)
            })?,
            snapshots: serve("snapshots", node, move |job, _, node| {
                file.run(job).into_iter().for_each(|done| node.tell(Event::Snapshot(done)));
                Ok(())
            })?,
        };
        spawn("calls", node, move |_| calls.block_on(std::future::pending()))?;
        spawn("engine", node, move |node| run_engine(engine, &commands, &caller, &results, node))?;
        Ok(workers)
    }
}

fn run_engine(
    mut engine: Engine,
    commands: &Receiver<Command>,
    caller: &runtime::Handle,
    results: &Sender<Command>,
    node: &Handle,
) -> anyhow::Result<()> {
    loop {
        commands.try_iter().for_each(|command| engine.handle(command, steady()));
        let started = steady();
        let has_worked = engine.work(started);
        iter::from_fn(|| engine.poll()).for_each(|event| node.tell(Event::Engine(event)));
        for call in iter::from_fn(|| engine.poll_call()) {
            let results = results.clone();
            caller.spawn(async move {
                let timeout = sleep(call.deadline);
                results.send(call.run(timeout).await).ok();
            });
        }
        if has_worked {
            engine.pace(Duration::from_micros(steady() - started));
            continue;
        }
        match commands.recv_timeout(engine.idle_for(steady()).unwrap_or(Duration::MAX)) {
            Ok(command) => engine.handle(command, steady()),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

/// Starts a thread that calls `work` whenever a job has come.
fn serve<Job: Send + 'static>(
    name: &'static str,
    node: &Handle,
    mut work: impl FnMut(Job, &Receiver<Job>, &Handle) -> anyhow::Result<()> + Send + 'static,
) -> io::Result<Sender<Job>> {
    let (sender, jobs) = channel();
    spawn(name, node, move |node| jobs.iter().try_for_each(|job| work(job, &jobs, node)))?;
    Ok(sender)
}

/// Starts a thread. If it fails or panics, the node ends.
fn spawn(
    name: &'static str,
    node: &Handle,
    run: impl FnOnce(&Handle) -> anyhow::Result<()> + Send + 'static,
) -> io::Result<()> {
    let node = node.clone();
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || {
        let result = catch_unwind(AssertUnwindSafe(|| run(&node)));
        if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("the {name} thread has panicked"))) {
            node.fail(error);
        }
    })?;
    Ok(())
}

fn steady() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_micros() as u64
}

pub(crate) fn clocks() -> Clocks {
    Clocks {
        wall: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64),
        steady: steady(),
    }
}
