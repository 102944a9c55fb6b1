//! What must hold with every broker.

use std::{collections::BTreeMap, path::Path};

use rustix::process::Signal;
use serde_json::json;

use super::{Broker, Letter, deposit, nats::Nats, sink, source, transfer};
use crate::support::{Cluster, eventually, folder_or_skip};

const STOP_POLICIES: [&str; 4] =
    ["rollback-and-stop", "quarantine-and-stop", "stop-partition", "stop-source"];

/// The columns of a file of the PKDD'99 bank data (Petr Berka and Marta Sochorova).
fn rows<const N: usize>(file: &Path, columns: [&str; N]) -> Vec<[String; N]> {
    let mut reader = csv::ReaderBuilder::new().delimiter(b';').from_path(file).unwrap();
    let rows = reader.deserialize().map(Result::unwrap);
    rows.map(|row: BTreeMap<String, String>| columns.map(|column| row[column].clone())).collect()
}

fn bank_data() -> Option<Vec<Letter>> {
    let folder = folder_or_skip("TWINLOG_BERKA", "loan.csv and order.csv")?;
    let cents = |amount: &str| (amount.parse::<f64>().unwrap() * 100.0).round() as i64;
    let loans = rows(&folder.join("loan.csv"), ["account_id", "amount"]);
    let orders = rows(&folder.join("order.csv"), ["account_id", "account_to", "amount", "k_symbol"]);
    let deposits = loans.iter().map(|[account, amount]| deposit(account.parse().unwrap(), cents(amount)));
    let transfers = orders.iter().map(|[from, to, amount, memo]| {
        transfer(from.parse().unwrap(), to.parse().unwrap(), cents(amount), memo)
    });
    Some(deposits.chain(transfers).collect())
}

/// Waits until a policy has acted on its poison message, and gets past it as an operator would.
fn get_past(cluster: &Cluster, policy: &str) {
    let first = |list: &str, field: &str| {
        eventually(&format!("there are {list}"), || {
            Some(cluster.status()[list].get(0)?[field].to_string().replace('"', ""))
        })
    };
    let flags = match policy {
        "rollback-and-stop" => {
            cluster.wait_for("halted");
            "--quarantine".into()
        }
        "quarantine-and-stop" => {
            let has_stopped =
                || cluster.status()["nodes"].as_array().unwrap().iter().any(|node| node["role"] == "stopped");
            eventually("an engine has stopped", || has_stopped().then_some(()));
            cluster.wait_for("degraded");
            String::new()
        }
        "stop-partition" => format!("--quarantine --partition {}", first("stopped_partitions", "partition")),
        _ => format!("--quarantine --source {}", first("stopped_sources", "name")),
    };
    cluster.run(&format!("resume {flags}")).ok();
    cluster.wait_for("protected");
}

pub fn bank_data_passes_exactly_through_kills_restarts_and_poison(broker: &mut dyn Broker) {
    let Some(letters) = bank_data() else { return };
    let rules =
        STOP_POLICIES.map(|action| format!("[[failure_rule]]\nkind = {action:?}\naction = {action:?}\n"));
    let tables =
        [source("in", &broker.source()), sink("out", "postings", &broker.sink("out")), rules.concat()];
    let (mut cluster, mut parts) = (Cluster::start("", &tables.concat()), letters.chunks(800));
    broker.publish(parts.next().unwrap());
    eventually("inputs flow", || (cluster.status()["counters"]["rejected"].as_u64() > Some(0)).then_some(()));

    // The primary dies with messages that it has taken and cannot commit.
    let (primary, backup) = cluster.pair();
    cluster.signal(&backup, Signal::STOP);
    cluster.signal("witness", Signal::STOP);
    broker.publish(parts.next().unwrap());
    cluster.kill(&primary);
    [&backup, "witness"].iter().for_each(|name| cluster.signal(name, Signal::CONT));
    cluster.start_node(&primary);

    broker.publish(parts.next().unwrap());
    broker.stop();
    cluster.connector_is("in", "reconnecting", "");
    broker.start();

    for policy in STOP_POLICIES {
        let mut part = parts.next().unwrap().to_vec();
        part.insert(400, transfer(2, 3, 1, &format!("drill:error:{policy}")));
        broker.publish(&part);
        get_past(&cluster, policy);
    }
    broker.publish(&[("Transfer", "{\"from\": 2, \"too\": 3}".into())]);
    broker.publish(parts.next().unwrap());
    cluster.fail_over();
    broker.publish(&parts.flatten().cloned().collect::<Vec<_>>());

    cluster.wait_for_count("rejected", 4960);
    cluster.wait_for_count("committed", 2193);
    ["in", "out"].iter().for_each(|name| cluster.caught_up(name));
    let balances = cluster.balances("");
    assert_eq!((balances.len(), balances.values().sum()), (2169, 10_326_174_000i64));
    assert_eq!([2, 1787, 89_597_016].map(|account| balances[&account]), [7_031_330, 8_836_280, 674_540]);
    cluster.assert_all_hold(&balances);
    let held = cluster.held();
    let errors = held.iter().map(|held| held["kind"].as_str().unwrap());
    assert_eq!(Vec::from_iter(errors), [&STOP_POLICIES[..], &["refused"]].concat());
    assert!(
        held[4]["error"].as_str().unwrap().contains("too")
            && held[4]["payload"] == "{\"from\": 2, \"too\": 3}"
    );

    let (mut seen, mut once) = (BTreeMap::new(), Vec::new());
    for (id, body) in broker.delivered("out") {
        match seen.insert(id, body.clone()) {
            Some(first) => assert_eq!(first, body),
            None => once.push(body),
        }
    }
    assert_eq!(once, cluster.read("postings"));
}

pub fn quarantine_waits_for_the_broker_before_it_acknowledges_upstream(broker: &mut dyn Broker) {
    let Some(mut upstream) = Nats::new() else { return };
    let tables = source("in", &upstream.source()) + &sink("held", "quarantine", &broker.sink("held"));
    let mut cluster = Cluster::start("--on-failure quarantine-and-stop", &tables);
    upstream.publish(&[deposit(1, 100)]);
    eventually("the deposit is acknowledged", || (upstream.acknowledged() == 1).then_some(()));
    cluster.connector_is("held", "running", "");

    // With the broker up, the engine's own sink delivers before the backup takes over.
    let (primary, backup) = cluster.pair();
    upstream.publish(&[transfer(1, 2, 1, "drill:error")]);
    eventually("the offender is acknowledged", || (upstream.acknowledged() == 2).then_some(()));
    assert_eq!(broker.delivered("held").len(), 1);
    eventually("the backup leads", || (cluster.status()["primary"] == backup).then_some(()));
    cluster.run("resume").ok();
    cluster.connector_is("held", "running", "");

    broker.stop();
    upstream.publish(&[deposit(1, 10), transfer(1, 2, 1, "drill:panic"), deposit(1, 1)]);
    eventually("the other engine leads", || (cluster.status()["primary"] == primary).then_some(()));
    eventually("all before the offender is acknowledged", || (upstream.acknowledged() >= 3).then_some(()));
    cluster.deposit(9, 9);
    cluster.run("resume").ok();
    cluster.fail_over();
    cluster.connector_where("held", "has failed twice", |sink| sink["errors"].as_u64() > Some(1));
    assert_eq!((upstream.acknowledged(), cluster.held().len()), (3, 2));

    broker.start();
    eventually("all is acknowledged", || (upstream.acknowledged() == 5).then_some(()));
    let held = BTreeMap::from_iter(broker.delivered("held"));
    assert_eq!(
        Vec::from_iter(held.values().map(|held| &held["payload"]["memo"])),
        [&json!("drill:error"), &json!("drill:panic")]
    );
    cluster.wait_for("protected");
    cluster.assert_all_hold(&[(1, 111), (9, 9)].into());
}

/// `secure` makes the keys of a connector that uses TLS out of those of one that does not.
pub fn tls_works_and_an_unknown_authority_stops_the_connector(
    broker: &mut dyn Broker,
    secure: &dyn Fn(String) -> String,
    tls: &str,
) {
    let stranger = crate::support::tls::Certificates::new();
    let tables = [
        source("in", &format!("{}\n{tls}", secure(broker.source()))),
        sink("out", "postings", &format!("{}\n{tls}", secure(broker.sink("out")))),
        sink("wary", "postings", &format!("{}\n{}", secure(broker.sink("held")), stranger.setting())),
    ];
    let cluster = Cluster::start("--data-nodes 1", &tables.concat());
    broker.publish(&[deposit(1, 5)]);
    cluster.wait_for_count("committed", 1);
    cluster.caught_up("out");
    assert_eq!(broker.delivered("out")[0].1, json!({ "from": "0", "to": "1", "amount": "5" }));
    assert_eq!(cluster.connector_is("wary", "stopped", "tls")["lag"], 1);
}
