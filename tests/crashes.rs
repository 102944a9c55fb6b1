//! Inputs that abort the process, overflow its stack, or never return.

use std::{collections::BTreeMap, process::Child};

use serde_json::json;

use crate::{
    http::request,
    support::{Cluster, Ran, eventually},
};

const SETTINGS: &str = "handler_timeout = \"1500ms\"";

/// Restarts nodes as `up` would, until `is_over`. Returns how many died.
fn supervise(cluster: &mut Cluster, mut is_over: impl FnMut(&Cluster) -> bool) -> usize {
    let mut deaths = 0;
    eventually("the input is dealt with", || {
        deaths += cluster.restart_dead_nodes();
        assert!(deaths <= 4, "{deaths} processes have died");
        is_over(cluster).then_some(())
    });
    deaths
}

fn send_around(cluster: &Cluster, memo: &str) -> Child {
    cluster.deposit(1, 100);
    cluster.start_sending("pay", &[(1, 9, 1, ""), (1, 9, 2, memo), (1, 9, 4, "")])
}

fn is_dealt_with(flags: &str, memo: &str, kind: &str, outcome: &str) {
    let mut cluster = Cluster::start(flags, SETTINGS);
    let mut sending = send_around(&cluster, memo);
    let counted = |cluster: &Cluster| cluster.status()["counters"][outcome].as_u64() > Some(0);
    assert!(
        supervise(&mut cluster, |cluster| counted(cluster) && sending.try_wait().unwrap().is_some()) >= 2
    );
    Ran::of(sending).ok();
    let stopped = cluster.status()["stopped_partitions"][0]["partition"].as_u64();
    stopped.map(|partition| cluster.run(&format!("resume --partition {partition} --quarantine")).ok());
    if outcome != "skipped" {
        assert_eq!(cluster.run("quarantine show pay:2 --json").ok().json()["kind"], kind);
    }
    eventually("the others have run", || {
        (cluster.balances("") == BTreeMap::from([(1, 95), (9, 5)])).then_some(())
    });
}

#[test]
fn an_input_that_aborts_gets_its_rule_after_a_few_deaths() {
    is_dealt_with("--on-failure dead-letter", "drill:abort", "crash", "dead_lettered");
    is_dealt_with("--on-failure quarantine-and-stop", "drill:abort", "crash", "quarantined");
    is_dealt_with("--on-failure stop-partition --no-witness", "drill:abort", "crash", "parked");
    is_dealt_with("--on-failure log-and-continue --data-nodes 3", "drill:abort", "crash", "skipped");
}

#[test]
fn an_input_that_overflows_the_stack_does_too() {
    is_dealt_with("--on-failure dead-letter --data-nodes 1", "drill:overflow", "crash", "dead_lettered");
}

#[test]
fn an_input_that_never_returns_does_too() {
    is_dealt_with("--on-failure dead-letter", "drill:hang", "hang", "dead_lettered");
}

#[test]
fn by_default_the_cluster_halts_and_only_a_resume_runs_the_input_again() {
    let mut cluster = Cluster::start("", SETTINGS);
    let sending = send_around(&cluster, "drill:abort");
    let has_halted = |cluster: &Cluster| cluster.status()["health"] == "halted";
    supervise(&mut cluster, has_halted);
    assert!(cluster.run("status").ok().stdout.contains("stopped on pay:2 (rollback-and-stop): crash"));

    cluster.kill_all();
    cluster.start_all();
    assert_eq!(supervise(&mut cluster, has_halted), 0);
    cluster.run("resume").ok();
    eventually("it runs again", || (cluster.restart_dead_nodes() > 0).then_some(()));
    supervise(&mut cluster, has_halted);
    cluster.run("resume --quarantine").ok();
    assert_eq!(Ran::of(sending).ok().counts(), "committed=2 quarantined=1");
}

#[test]
fn a_request_that_is_repeated_over_http_is_known_again() {
    let mut cluster = Cluster::start("--on-failure dead-letter", SETTINGS);
    cluster.deposit(1, 100);
    let body = json!({ "from": 1, "to": 9, "amount": 1, "memo": "drill:abort" }).to_string();
    supervise(&mut cluster, |cluster| {
        let Some(primary) = cluster.status()["primary"].as_str().map(|name| cluster.url(name)) else {
            return false;
        };
        let sent = ureq::post(format!("{primary}/v1/inputs/Transfer")).config().proxy(None).build();
        sent.header("Idempotency-Key", "k").send(&body).is_ok()
    });
    cluster.wait_for("protected");
    let again =
        request(&format!("{}/v1/inputs/Transfer", cluster.url("a")), &[("Idempotency-Key", "k")], &body);
    assert_eq!((&again.json()["outcome"], cluster.read("dead-letters").len()), (&json!("dead_lettered"), 1));
}

#[test]
fn many_such_inputs_in_a_row_are_dealt_with_one_by_one() {
    let mut cluster = Cluster::start("--on-failure dead-letter --data-nodes 1", SETTINGS);
    cluster.deposit(1, 100);
    let (mut sending, mut deaths) = (cluster.start_sending("pay", &[(1, 9, 1, "drill:abort"); 20]), 0);
    eventually("all are dead letters", || {
        deaths += cluster.restart_dead_nodes();
        assert!(deaths <= 2 * 20, "{deaths} processes have died");
        sending.try_wait().unwrap()
    });
    assert_eq!(Ran::of(sending).ok().counts(), "dead_lettered=20");
}
