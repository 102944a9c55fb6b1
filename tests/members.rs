//! Changing the members of a running cluster.

use std::collections::BTreeMap;

use crate::support::{Cluster, steady::Steady};

#[test]
fn one_node_grows_into_three_and_shrinks_to_a_pair_under_load() {
    let mut cluster = Cluster::start("--data-nodes 1 --secure", "");
    let steady = Steady::start(&cluster);
    for name in ["b", "c"] {
        cluster.run(&format!("member add {name}")).ok();
        cluster.run("member apply").ok();
        cluster.start_node(name);
        cluster.wait_for("protected");
        steady.goes_on();
    }
    let (primary, backup) = cluster.pair();
    cluster.run(&format!("member remove {primary}")).fails(1, "run `handover` first");
    cluster.run(&format!("handover {backup}")).ok();
    cluster.run(&format!("member remove {primary}")).ok();
    cluster.run("member apply").ok();
    cluster.kill(&primary);
    assert_eq!(cluster.wait_for("protected")["nodes"].as_array().unwrap().len(), 2);
    cluster.assert_all_hold(&BTreeMap::from([(1, steady.end())]));
}

#[test]
fn a_node_that_is_replaced_under_another_name_has_no_say_when_it_returns() {
    let mut cluster = Cluster::start("--secure", "");
    let (steady, (primary, backup)) = (Steady::start(&cluster), cluster.pair());
    std::fs::create_dir(cluster.path("old")).unwrap();
    let settings = std::fs::read_to_string(cluster.path("twinlog.toml")).unwrap();
    cluster.write(
        "old/twinlog.toml",
        format!("keys = \"../keys\"\n{}", settings.replace("\"data/", "\"../data/")),
    );
    cluster.kill(&backup);
    cluster.run(&format!("member replace {backup} --as d --port {}", cluster.ports.base + 10)).ok();
    cluster.run("member apply").ok();
    cluster.start_node("d");
    cluster.start_node_from("old".as_ref(), &backup);
    assert_eq!(cluster.pair(), (primary.clone(), "d".into()));
    cluster.kill(&primary);
    let total = steady.end();
    assert_eq!(cluster.wait_for("degraded")["primary"], "d");
    assert_eq!(cluster.balances(""), BTreeMap::from([(1, total)]));
}

#[test]
fn members_do_not_change_while_one_that_stays_is_away() {
    let mut cluster = Cluster::start("", "");
    let (_, backup) = cluster.pair();
    cluster.kill("witness");
    cluster.run(&format!("member replace {backup} --as c")).ok();
    cluster.run("member apply").fails(1, "witness is unreachable");
    cluster.deposit(1, 1);
}
