//! A cluster's life by docs/runbook.md: set up with TLS, a host lost and replaced, an upgrade, and a restore.

mod hosts;
#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../support/running.rs"]
mod running;

use std::{
    collections::BTreeMap,
    fs,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
};

use hosts::{Hosts, Node, OPERATOR, address};
use running::{Ran, eventually};
use serde_json::Value;

const FIRST: &str = env!("CARGO_BIN_EXE_ledger-1");
const SECOND: &str = env!("CARGO_BIN_EXE_ledger-2");
/// Each file deposits 1 into each of so many accounts.
const ACCOUNTS: u64 = 3000;

impl Hosts {
    #[track_caller]
    fn operate(&self, words: &str) -> Ran {
        self.run(OPERATOR, FIRST, words).ok()
    }

    #[track_caller]
    fn wait_for(&self, health: &str) -> Value {
        self.operate(&format!("status --wait {health} --timeout 60s --json")).json()
    }

    fn install(&self, host: usize, name: &str) {
        self.copy("twinlog.toml", host);
        for file in ["ca.pem", "nodes.token", &format!("{name}.pem"), &format!("{name}.key")] {
            self.copy(&format!("keys/{file}"), host);
        }
    }

    fn send(&self, file: u64) {
        let sent =
            self.operate(&format!("send pay.csv --type Deposit --source pay-{file} --timeout 60s --json"));
        assert_eq!(sent.counts(), format!("committed={ACCOUNTS}"));
    }

    /// Runs a step while files are sent, and until one more has been. Returns how many have been sent in all.
    fn under_load(&self, sent: u64, step: impl FnOnce() + Send) -> u64 {
        let sent = AtomicU64::new(sent);
        thread::scope(|scope| {
            let step = scope.spawn(step);
            while !step.is_finished() {
                self.send(sent.fetch_add(1, SeqCst));
            }
        });
        self.send(sent.fetch_add(1, SeqCst));
        sent.into_inner()
    }

    #[track_caller]
    fn assert_holds(&self, files: u64, fields: &[&str]) {
        let expected = files.to_string();
        for flags in ["", " --node a", " --node b"] {
            eventually("every account has each file once", || {
                let rows = self.operate(&format!("state accounts{flags}")).lines();
                let is_right = |row: &Value| fields.iter().all(|field| row["value"][field] == expected);
                (rows.len() == ACCOUNTS as usize && rows.iter().all(is_right)).then_some(())
            });
        }
        let last = files * ACCOUNTS;
        assert_eq!(self.operate(&format!("read postings --from {last}")).json()["seq"], last);
    }
}

#[test]
fn a_cluster_on_three_hosts_loses_one_is_upgraded_and_is_restored() {
    let Some(hosts) = &Hosts::new() else { return };
    let mut places = BTreeMap::from([("a", 1), ("b", 2), ("witness", 3)]);
    let rows = String::from_iter((1..=ACCOUNTS).map(|account| format!("{account},1\n")));
    hosts.operate(&format!("init . --hosts {}", [1, 2, 3].map(address).join(",")));
    fs::write(hosts.path(OPERATOR, "pay.csv"), format!("account,amount\n{rows}")).unwrap();
    places.iter().for_each(|(name, host)| hosts.install(*host, name));
    let start_all = |places: &BTreeMap<&'static str, usize>, program| -> BTreeMap<&str, Node> {
        places.iter().map(|(name, host)| (*name, hosts.start(*host, program, name))).collect()
    };
    let mut nodes = start_all(&places, FIRST);
    eventually("all nodes are up", || (hosts.run(OPERATOR, FIRST, "member found").code == 0).then_some(()));
    hosts.send(0);

    let sent = hosts.under_load(1, || {
        let lost = if hosts.wait_for("protected")["primary"] == "a" { "a" } else { "b" };
        hosts.unplug(places[lost]);
        nodes.remove(lost);
        hosts.wait_for("degraded");
        hosts.operate(&format!("member replace {lost} --host {}", address(4)));
        places.insert(lost, 4);
        hosts.install(4, lost);
        places.values().for_each(|host| hosts.copy("twinlog.toml", *host));
        hosts.operate("member apply --why a-host-is-lost");
        nodes.insert(lost, hosts.start(4, FIRST, lost));
        hosts.wait_for("protected");
    });
    hosts.assert_holds(sent, &["balance"]);

    let sent = hosts.under_load(sent, || {
        let [primary, backup] =
            if hosts.wait_for("protected")["primary"] == "a" { ["a", "b"] } else { ["b", "a"] };
        for name in ["witness", backup, primary] {
            nodes.remove(name).unwrap().stop();
            nodes.insert(name, hosts.start(places[name], SECOND, name));
            hosts.wait_for("protected");
        }
    });
    hosts.assert_holds(sent, &["balance", "credited"]);

    // The old build would drop the new field, so it may not lead.
    nodes.remove("b").unwrap().stop();
    nodes.insert("b", hosts.start(places["b"], FIRST, "b"));
    eventually("status says why", || hosts.operate("status").stdout.contains("cannot lead").then_some(()));
    assert!(hosts.run(OPERATOR, FIRST, "handover").stderr.contains("no backup is ready"));

    let saved = hosts.operate("backup saved --json").json();
    hosts.send(sent);
    nodes.clear();
    places.values().for_each(|host| fs::remove_dir_all(hosts.path(*host, "data")).unwrap());
    let restore = format!("restore {} --node a --json", hosts.path(OPERATOR, "saved").display());
    assert_eq!(hosts.run(places["a"], SECOND, &restore).ok().json()["last_txn"], saved["last_txn"]);
    let _nodes = start_all(&places, SECOND);
    hosts.wait_for("protected");
    hosts.assert_holds(sent, &["balance", "credited"]);
    hosts.send(sent);
    hosts.assert_holds(sent + 1, &["balance", "credited"]);
}

#[test]
fn a_programs_own_connector_gets_the_outputs() {
    let Some(hosts) = Hosts::new() else { return };
    let [settings, lines, rows] = ["twinlog.toml", "lines", "pay.csv"].map(|file| hosts.path(OPERATOR, file));
    hosts.operate("init . --data-nodes 1");
    let sink = format!(
        "[[sink]]\nname = 'own'\ntype = 'append'\nchannel = 'postings'\nurl = 'file://{}'",
        lines.display()
    );
    fs::write(&settings, fs::read_to_string(&settings).unwrap() + &sink).unwrap();
    fs::write(rows, "account,amount\n1,5\n").unwrap();
    let _node = hosts.start(OPERATOR, FIRST, "a");
    hosts.operate("send pay.csv --type Deposit");
    let line: Value =
        eventually("the file has a line", || serde_json::from_slice(&fs::read(&lines).ok()?).ok());
    assert_eq!(line["message"]["amount"], "5");
}
