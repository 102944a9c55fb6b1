//! From one twinlog cluster to another.

use std::fs;

use serde_json::{Value, json};

use super::{runtime, sink, source};
use crate::{
    sql::rows,
    support::{Cluster, Ran, eventually},
};

/// A `Posted` has the fields of a `Transfer`, so one ledger's outputs can be another's inputs.
fn keys_of(other: &Cluster) -> String {
    let urls = other.config().nodes.iter().map(|node| node.url()).collect::<Vec<_>>();
    format!("type = \"twinlog\"\nurl = {urls:?}\ninput = \"Transfer\"")
}

fn add(cluster: &Cluster, table: &str) {
    cluster.write("twinlog.toml", fs::read_to_string(cluster.path("twinlog.toml")).unwrap() + table);
}

fn amounts(cluster: &Cluster) -> Value {
    rows(cluster, "SELECT CAST(message ->> 'amount' AS INT) FROM inputs WHERE source = 'link'")
}

#[test]
fn each_output_is_one_input_whichever_side_runs_the_connector_and_whichever_fails_over() {
    for is_pushed in [true, false] {
        let (mut first, mut second) = (Cluster::init("", ""), Cluster::init("", ""));
        match is_pushed {
            true => add(&first, &sink("link", "postings", &keys_of(&second))),
            false => add(&second, &source("link", &(keys_of(&first) + "\nchannel = \"postings\""))),
        }
        first.start_all();
        second.start_all();
        first.write(
            "in.csv",
            (1..=3000).fold("account,amount\n".into(), |text: String, amount| format!("{text}1,{amount}\n")),
        );
        let sender = first.command("send in.csv --type Deposit --rate 1000 --timeout 60s").spawn().unwrap();
        for _ in 0..2 {
            first.fail_over();
            second.fail_over();
        }
        Ran::of(sender).ok();
        second.wait_for_count("rejected", 3000);
        if is_pushed { &first } else { &second }.caught_up("link");
        assert_eq!(amounts(&second), json!(Vec::from_iter((1..=3000).map(|amount| [amount]))));
        let taken = runtime().block_on(async { second.client().producer("link").await.err().unwrap() });
        assert!(taken.to_string().contains("belongs to a connector"), "{taken}");
    }
}

#[test]
fn a_cluster_that_is_made_anew_stops_the_source() {
    let (mut first, mut second) = (Cluster::start("--data-nodes 1", ""), Cluster::init("--data-nodes 1", ""));
    add(&second, &source("link", &(keys_of(&first) + "\nchannel = \"postings\"")));
    second.start_all();
    first.deposit(1, 1);
    second.wait_for_count("rejected", 1);
    first.kill_all();
    fs::remove_dir_all(first.path("data")).unwrap();
    first.start_all();
    [2, 3].iter().for_each(|amount| first.deposit(1, *amount));
    second.connector_is("link", "stopped", "position-lost");
    second.run("resume").ok();
    second.connector_is("link", "stopped", "`resume --connector link --from 1`");
    second.run("resume --connector link --from 1").ok();
    second.wait_for_count("rejected", 3);
    assert_eq!(amounts(&second), json!([[1], [2], [3]]));
}

#[test]
fn a_receiver_that_has_forgotten_what_it_took_stops_the_sink() {
    let (mut first, mut second) = (Cluster::init("--data-nodes 1", ""), Cluster::start("--data-nodes 1", ""));
    add(&first, &sink("link", "postings", &keys_of(&second)));
    first.start_all();
    first.deposit(1, 1);
    eventually("the cursor has moved", || (first.status()["consumers"][0]["lag"] == 0).then_some(()));
    first.kill_all();
    second.kill_all();
    fs::remove_dir_all(second.path("data")).unwrap();
    first.start_all();
    second.start_all();
    first.deposit(1, 2);
    first.connector_is("link", "stopped", "the receiver has none of them");
    first.run("resume --connector link --from 1").ok();
    second.wait_for_count("rejected", 2);
}
