//! A temporary folder, and the servers that run in it.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub struct Site {
    pub servers: Vec<Child>,
    /// The signal that ends a server, with all its own children.
    pub ending: Signal,
    pub folder: TempDir,
}

impl Site {
    pub fn new() -> Result<Site> {
        // The disk stalls while it frees the last system's files, which is not the next one's doing.
        rustix::fs::sync();
        std::thread::sleep(Duration::from_secs(3));
        let folder = tempfile::tempdir()?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        Ok(Site { servers: Vec::new(), ending: Signal::KILL, folder })
    }

    /// A command that runs in the folder, and writes its output to a file there.
    pub fn command(&self, program: &Path, words: &str) -> Result<Command> {
        let log = File::options().create(true).append(true).open(self.folder.path().join("output"))?;
        let mut command =
            Command::new(program.canonicalize().with_context(|| program.display().to_string())?);
        command.current_dir(&self.folder).args(words.split_whitespace()).stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }

    pub fn run(&self, mut command: Command) -> Result<()> {
        ensure!(command.status()?.success(), "{command:?} failed:\n{}", self.output());
        Ok(())
    }

    /// Runs a peer's own client, which would wait for ever for a server that has ended.
    pub fn drive(&mut self, mut client: Command) -> Result<()> {
        self.servers.push(client.spawn()?);
        loop {
            for server in 0..self.servers.len() {
                if let Some(status) = self.servers[server].try_wait()? {
                    self.servers.remove(server).wait()?;
                    let done = server == self.servers.len() && status.success();
                    ensure!(done, "{client:?} or a server ended with {status}:\n{}", self.output());
                    return Ok(());
                }
            }
            thread::sleep(Duration::from_millis(100));
        }
    }

    /// The number that follows a label in the output.
    pub fn figure(&self, label: &str) -> Result<f64> {
        let output = self.output();
        let word = output.rsplit_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
        word.and_then(|word| word.parse().ok()).with_context(|| format!("no figure after {label}\n{output}"))
    }

    pub fn signal(&self, server: usize, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.servers[server]), signal)?)
    }

    /// What the servers' threads have used.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for server in &self.servers {
            for thread in fs::read_dir(format!("/proc/{}/task", server.id()))? {
                let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
                total += Duration::from_nanos(figures.split(' ').next().unwrap_or_default().parse()?);
            }
        }
        Ok(total)
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.folder.path().join("output")).unwrap_or_default()
    }

    /// Tries something until it works.
    pub async fn until<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            match attempt().await {
                Err(_) if started.elapsed() < Duration::from_secs(60) => {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
                result => return result.with_context(|| self.output()),
            }
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for server in 0..self.servers.len() {
            self.signal(server, self.ending).ok();
            self.servers[server].wait().ok();
        }
    }
}
