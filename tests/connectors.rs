//! Connectors, against real servers. `TWINLOG_BROKERS` names the folder that `tests/install-brokers` has filled.

mod amqp;
mod clusters;
#[cfg(feature = "kafka")]
mod kafka;
mod mail;
mod nats;
mod settings;
mod stories;
mod webhook;

use std::{
    fs::{self, File},
    net::TcpStream,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command},
    thread,
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::support::{Cluster, Ports, eventually, folder_or_skip, tls::Certificates};

/// A message for a broker: its type, and its body.
type Letter = (&'static str, String);

/// What a sink has delivered: its id, and its body.
type Delivered = (String, Value);

/// A broker with the queues, streams or topics `in`, `out` and `held`.
trait Broker {
    /// The keys of a source that reads `in`.
    fn source(&self) -> String;
    /// The keys of a sink that writes to `to`.
    fn sink(&self, to: &str) -> String;
    /// Adds messages to `in`, and waits until the broker has them.
    fn publish(&mut self, letters: &[Letter]);
    /// All that has been written to `to`.
    fn delivered(&mut self, to: &str) -> Vec<Delivered>;
    fn stop(&mut self);
    fn start(&mut self);
}

fn deposit(account: u64, amount: i64) -> Letter {
    ("Deposit", json!({ "account": account, "amount": amount }).to_string())
}

fn transfer(from: u64, to: u64, amount: i64, memo: &str) -> Letter {
    ("Transfer", json!({ "from": from, "to": to, "amount": amount, "memo": memo }).to_string())
}

fn source(name: &str, keys: &str) -> String {
    format!("[[source]]\nname = {name:?}\n{keys}\n")
}

fn sink(name: &str, channel: &str, keys: &str) -> String {
    format!("[[sink]]\nname = {name:?}\nchannel = {channel:?}\n{keys}\n")
}

/// A runtime for the brokers' clients, which goes on between the test's calls.
fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

impl Cluster {
    /// Waits until `status` shows a connector of which `check` holds.
    #[track_caller]
    fn connector_where(&self, name: &str, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("connector {name} {what}"), || {
            let connectors = self.status()["connectors"].as_array().unwrap().clone();
            connectors.into_iter().find(|connector| connector["name"] == name && check(connector))
        })
    }

    /// Waits until a connector is in a state, with a last error that contains `error`.
    #[track_caller]
    fn connector_is(&self, name: &str, state: &str, error: &str) -> Value {
        self.connector_where(name, &format!("is {state} on {error:?}"), |connector| {
            connector["state"] == state
                && connector["last_error"].as_str().unwrap_or_default().contains(error)
        })
    }

    #[track_caller]
    fn caught_up(&self, name: &str) {
        self.connector_where(name, "has caught up", |connector| {
            connector["state"] == "running" && connector["lag"] == 0
        });
    }

    #[track_caller]
    fn wait_for_count(&self, outcome: &str, count: u64) {
        let counted = || self.status()["counters"][outcome].as_u64().filter(|counted| *counted >= count);
        assert_eq!(eventually(&format!("{count} inputs are {outcome}"), counted), count);
    }

    fn held(&self) -> Vec<Value> {
        self.run("quarantine list --json").ok().lines()
    }
}

/// A server's processes, with a folder and ports of their own.
struct Server {
    programs: PathBuf,
    folder: TempDir,
    ports: Ports,
    certificates: Certificates,
    children: Vec<Child>,
}

impl Server {
    fn new() -> Option<Server> {
        let programs = folder_or_skip("TWINLOG_BROKERS", "NATS, RabbitMQ and Mailpit")?.join("bin");
        let (folder, ports) = (tempfile::tempdir().unwrap(), Ports::claim());
        Some(Server { programs, folder, ports, certificates: Certificates::new(), children: Vec::new() })
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn command(&self, program: &str) -> Command {
        let log = File::options().create(true).append(true).open(self.folder.path().join("log")).unwrap();
        let mut command = Command::new(self.programs.join(program));
        command.current_dir(&self.folder).stdout(log.try_clone().unwrap()).stderr(log).process_group(0);
        command
    }

    /// Starts a process, and waits until it listens.
    fn run(&mut self, command: &mut Command, port: u16) {
        self.children.push(command.spawn().unwrap());
        eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).ok());
    }

    fn kill(&mut self) {
        for mut child in self.children.drain(..) {
            kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
            child.wait().unwrap();
        }
        eventually("the server has gone", || TcpStream::connect(("127.0.0.1", self.ports.base)).err());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            eprintln!("--- server\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(3000))..]);
        }
    }
}
