//! Handover, rolling restarts, backups and metrics.

use std::{collections::BTreeMap, fs};

use rustix::process::Signal;
use serde_json::{Value, json};
use twinlog::client::{DenialKind, Error};
use twinlog_examples::ledger::Deposit;

use crate::{
    http::request,
    support::{Cluster, eventually, steady::Steady},
};

fn safe_to_stop(status: &Value) -> Vec<&str> {
    let safe = status["nodes"].as_array().unwrap().iter().filter(|node| node["safe_to_stop"] == true);
    safe.map(|node| node["name"].as_str().unwrap()).collect()
}

#[test]
fn handovers_and_a_rolling_restart_fail_no_request() {
    let mut cluster = Cluster::start("--secure", "");
    let steady = Steady::start(&cluster);
    for _ in 0..4 {
        let (_, backup) = cluster.pair();
        cluster.run("handover --why practice").ok();
        assert_eq!(cluster.pair().0, backup);
        steady.goes_on();
    }
    for name in ["a", "b", "witness"] {
        assert_eq!(safe_to_stop(&cluster.wait_for("protected")), ["a", "b", "witness"]);
        cluster.signal(name, Signal::TERM);
        assert_eq!(cluster.exit_code(name), Some(0));
        steady.goes_on();
        assert_eq!(safe_to_stop(&cluster.wait_for("degraded")), [name]);
        cluster.start_node(name);
    }
    cluster.assert_all_hold(&BTreeMap::from([(1, steady.end())]));
    let log = cluster.run("log show 1..").ok().stdout;
    assert!(log.contains("admin asks to hand over") && log.contains("because: practice"));
}

#[test]
fn a_handover_without_a_backup_is_refused_and_a_stop_still_ends() {
    let mut cluster = Cluster::start("", "");
    let (primary, backup) = cluster.pair();
    cluster.signal(&backup, Signal::STOP);
    cluster.wait_for("degraded");
    cluster.deposit(1, 1);
    assert!(cluster.run("handover").stderr.contains("no backup is ready"));
    cluster.signal(&primary, Signal::TERM);
    assert_eq!(cluster.exit_code(&primary), Some(0));
}

fn restore(cluster: &mut Cluster, flags: &str) {
    cluster.kill_all();
    cluster.run("restore saved").fails(2, "is not empty");
    fs::remove_dir_all(cluster.path("data")).unwrap();
    cluster.run(&format!("restore saved {flags}")).ok();
    cluster.start_all();
    cluster.wait_for("protected");
}

fn has_changed<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Denied(denial)) if denial.kind == DenialKind::HistoryChanged)
}

#[tokio::test]
async fn after_a_restore_clients_that_saw_more_are_told_so_and_outputs_have_new_ids() {
    let mut cluster = Cluster::start("", "");
    let (client, deposit) = (cluster.client(), Deposit { account: 1, amount: 1 });
    let (producer, mut postings) = (client.producer("pay").await.unwrap(), client.subscribe("postings"));
    let mut seen = Vec::new();
    for count in 1..=20 {
        producer.call(&deposit).await.unwrap();
        seen.push(postings.next().await.unwrap().unwrap());
        if count == 10 {
            cluster.run("backup saved").ok();
        }
    }
    cluster.run("backup saved").fails(2, "exists already");

    restore(&mut cluster, "");
    cluster.assert_all_hold(&BTreeMap::from([(1, 10)]));
    (0..15).for_each(|_| cluster.deposit(2, 1));
    assert!(has_changed(postings.next().await));
    assert!(has_changed(producer.call(&deposit).await));
    let eleventh = client.subscribe("postings").from(11).next().await.unwrap().unwrap();
    assert_ne!(eleventh.timeline_id, seen[10].timeline_id);

    restore(&mut cluster, &format!("--to {}", seen[3].txn));
    cluster.assert_all_hold(&BTreeMap::from([(1, 4)]));
    (0..7).for_each(|_| cluster.deposit(2, 1));
    let again = cluster.client().subscribe("postings").from(11).next().await.unwrap().unwrap();
    assert!(![eleventh.timeline_id, seen[10].timeline_id].contains(&again.timeline_id));
    assert!(seen[10].timeline < eleventh.timeline && eleventh.timeline < again.timeline);
}

#[test]
fn a_backup_under_load_of_a_trimmed_log_restores_and_a_damaged_one_is_refused() {
    let mut cluster = Cluster::start("--secure", "retain = \"1 MiB\"");
    let steady = Steady::start(&cluster);
    let saved = eventually("the log is trimmed", || {
        fs::remove_dir_all(cluster.path("saved")).ok();
        Some(cluster.run("backup saved --json").ok().json()).filter(|saved| saved["first_txn"] != 1)
    });
    let total = steady.end();
    restore(&mut cluster, "");
    let balance = cluster.balances("")[&1];
    assert!(balance > 0 && balance < total, "{saved}");
    assert_eq!(cluster.status()["counters"]["committed"], balance);

    cluster.kill_all();
    fs::remove_dir_all(cluster.path("data")).unwrap();
    let mut snapshot = fs::read(cluster.path("saved/snapshot")).unwrap();
    let middle = snapshot.len() / 2;
    snapshot[middle] ^= 1;
    cluster.write("saved/snapshot", snapshot);
    assert_ne!(cluster.run("restore saved").code, 0);
    assert!(!cluster.path("data/a").exists());
}

#[test]
fn metrics_and_probes_follow_the_cluster() {
    let mut cluster = Cluster::start("", "");
    let (primary, backup) = cluster.pair();
    let url = cluster.url(&primary);
    let get = |path: &str| request(&format!("{url}{path}"), &[], "");
    (0..3).for_each(|_| cluster.deposit(1, 1));
    let has = |line: &str| get("/metrics").text.lines().any(|other| other == line).then_some(());
    eventually("the inputs are counted", || has(r#"twinlog_inputs_total{outcome="committed"} 3"#));
    assert!(has(r#"twinlog_health{health="protected"} 1"#).is_some(), "{}", get("/metrics").text);
    assert_eq!([get("/healthz").status, get("/readyz").status], [200, 200]);
    assert_eq!(get("/v1/status").json()["primary"], json!(primary));

    cluster.kill(&backup);
    eventually("the health is degraded", || has(r#"twinlog_health{health="degraded"} 1"#));
    cluster.kill_all();
    fs::remove_dir_all(cluster.path("data")).unwrap();
    cluster.start_node(&primary);
    eventually("the node answers", || {
        (cluster.status()["nodes"].to_string().contains("catching_up")).then_some(())
    });
    assert_eq!([get("/healthz").status, get("/readyz").status], [200, 503]);
}
