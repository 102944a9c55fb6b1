//! Hosts, each a network namespace and a folder. Host 0 is the operator's, and has the bridge that joins them.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use crate::running::Ran;

pub const OPERATOR: usize = 0;
const HOSTS: usize = 5;

pub struct Hosts(TempDir);

/// A node's process, which ends with the test.
pub struct Node(Child);

fn ip(words: &str) {
    assert!(Command::new("ip").args(words.split(' ')).status().unwrap().success(), "ip {words}");
}

pub fn address(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

impl Hosts {
    fn namespace(&self, host: usize) -> String {
        format!("twinlog{}-{host}", self.0.path().file_name().unwrap().display())
    }

    fn ip(&self, host: usize, words: &str) {
        ip(&format!("-n {} {words}", self.namespace(host)));
    }

    /// Without leave to make namespaces, the test is skipped, and says so.
    pub fn new() -> Option<Hosts> {
        if std::env::var_os("TWINLOG_NAMESPACES").is_none() {
            // Written past the test harness, which would hide it.
            std::io::stderr()
                .write_all(b"skipped: set TWINLOG_NAMESPACES=1, as root with iproute2\n")
                .unwrap();
            return None;
        }
        let hosts = Hosts(tempfile::tempdir().unwrap());
        for host in 0..HOSTS {
            fs::create_dir_all(hosts.path(host, "")).unwrap();
            ip(&format!("netns add {}", hosts.namespace(host)));
            if host == OPERATOR {
                hosts.ip(host, "link add net type bridge");
            } else {
                hosts.ip(
                    OPERATOR,
                    &format!("link add port{host} type veth peer name net netns {}", hosts.namespace(host)),
                );
                hosts.ip(OPERATOR, &format!("link set port{host} master net up"));
            }
            hosts.ip(host, &format!("address add {}/24 dev net", address(host)));
            hosts.ip(host, "link set net up");
            hosts.ip(host, "link set lo up");
        }
        Some(hosts)
    }

    pub fn path(&self, host: usize, file: &str) -> PathBuf {
        self.0.path().join(host.to_string()).join(file)
    }

    /// Copies one of the operator's files.
    pub fn copy(&self, file: &str, host: usize) {
        fs::create_dir_all(self.path(host, file).parent().unwrap()).unwrap();
        fs::copy(self.path(OPERATOR, file), self.path(host, file)).unwrap();
    }

    pub fn unplug(&self, host: usize) {
        self.ip(OPERATOR, &format!("link set port{host} down"));
    }

    fn command(&self, host: usize, program: &str, words: &str) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.namespace(host), program]).args(words.split(' '));
        command
            .current_dir(self.path(host, ""))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn run(&self, host: usize, program: &str, words: &str) -> Ran {
        Ran::of(self.command(host, program, words).spawn().unwrap())
    }

    pub fn start(&self, host: usize, program: &str, name: &str) -> Node {
        let log = File::options().create(true).append(true).open(self.path(host, "log")).unwrap();
        Node(self.command(host, program, &format!("node {name} --with-parent")).stderr(log).spawn().unwrap())
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for host in 0..HOSTS {
            Command::new("ip").args(["netns", "delete", &self.namespace(host)]).status().ok();
            if std::thread::panicking() {
                eprintln!(
                    "--- host {host}\n{}",
                    fs::read_to_string(self.path(host, "log")).unwrap_or_default()
                );
            }
        }
    }
}

impl Node {
    /// Ends it as a service manager would.
    pub fn stop(mut self) {
        let stdin = self.0.stdin.take();
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.0),
            rustix::process::Signal::TERM,
        )
        .unwrap();
        assert!(self.0.wait().unwrap().success());
        drop(stdin);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
