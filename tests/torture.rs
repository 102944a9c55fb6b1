//! Random kills, pauses and cut links under load. `TWINLOG_FAILOVERS` sets how many failovers to go through.

use std::{
    collections::BTreeMap,
    env, fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use twinlog::{Outcome, client::Client};
use twinlog_examples::ledger::{Deposit, Posted};

use crate::support::{Cluster, PATIENCE, eventually, proxy::Proxy};

const NODES: [&str; 3] = ["a", "b", "witness"];
const ACCOUNTS: u64 = 50;

type Links = BTreeMap<(&'static str, &'static str), Proxy>;

/// Gives each node settings of its own, in which it reaches the others through proxies.
fn route_through_proxies(cluster: &Cluster) -> Links {
    let mut links = Links::new();
    for from in NODES {
        let mut text = fs::read_to_string(cluster.path("twinlog.toml")).unwrap();
        for (to, node) in NODES.into_iter().zip(cluster.config().nodes).filter(|(to, _)| *to != from) {
            let proxy = Proxy::to(node.peer);
            text = text.replace(&node.peer.to_string(), &proxy.address.to_string());
            links.insert((from, to), proxy);
        }
        fs::create_dir(cluster.path(from)).unwrap();
        cluster.write(&format!("{from}/twinlog.toml"), text);
    }
    links
}

/// Deposits the number of each input, and checks that the postings are just those, in order.
#[tokio::main(flavor = "current_thread")]
async fn load(urls: Vec<String>, is_over: &AtomicBool) -> BTreeMap<u64, i64> {
    let client = Client::new(urls).unwrap().with_timeout(PATIENCE);
    let (producer, mut postings) =
        (client.producer("load").await.unwrap(), client.subscribe("postings").consumer("audit"));
    postings.connect().await.unwrap();
    let mut balances = BTreeMap::new();
    while !is_over.load(Ordering::Relaxed) {
        let (first, mut receipts) = (producer.next_seq(), Vec::new());
        for seq in first..first + fastrand::u64(1..400) {
            receipts
                .push(producer.send(&Deposit { account: seq % ACCOUNTS, amount: seq as i64 }).await.unwrap());
            *balances.entry(seq % ACCOUNTS).or_default() += seq as i64;
        }
        for (seq, receipt) in (first..).zip(receipts) {
            assert_eq!(receipt.await.unwrap().outcome, Outcome::Committed);
            let output = postings.next().await.unwrap().unwrap();
            assert_eq!(
                (output.seq, output.decode().unwrap()),
                (seq, Posted { from: 0, to: seq % ACCOUNTS, amount: seq as i64 })
            );
            if seq % 1000 == 0 {
                postings.acknowledge(&output).await.unwrap();
            }
        }
    }
    balances
}

/// Deals one fault, and heals it once commits have gone on without its victim.
fn deal(cluster: &mut Cluster, links: &Links, victim: &'static str) {
    let (fault, is_primary) = (fastrand::u8(..6), cluster.status()["primary"] == victim);
    let cut = |is_cut| {
        let is_hit = |(from, to): &(&str, &str)| *from == victim && fault != 4 || *to == victim && fault != 5;
        links.iter().filter(|(link, _)| is_hit(link)).for_each(|(_, proxy)| proxy.cut(is_cut));
    };
    match fault {
        0 | 1 => cluster.kill(victim),
        2 => cluster.signal(victim, Signal::STOP),
        _ => cut(true),
    }
    let committed = |status: serde_json::Value| {
        let has_moved_on = status["primary"].is_string() && !(is_primary && status["primary"] == victim);
        status["counters"]["committed"].as_u64().filter(|_| has_moved_on)
    };
    let before = eventually("another node leads", || committed(cluster.status()));
    eventually("commits go on", || committed(cluster.status()).filter(|now| *now > before));
    match fault {
        0 | 1 => cluster.start_node_from(Path::new(victim), victim),
        2 => cluster.signal(victim, Signal::CONT),
        _ => cut(false),
    }
}

#[test]
fn service_settles_with_any_one_direction_of_any_link_cut() {
    let mut cluster = Cluster::init("", "silence_timeout = \"400ms\"");
    let links = route_through_proxies(&cluster);
    NODES.iter().for_each(|name| cluster.start_node_from(Path::new(name), name));
    for proxy in links.values() {
        cluster.wait_for("protected");
        proxy.cut(true);
        // The term has stopped rising once it has outlasted several timeouts, with commits going on.
        let mut latest = (0, Instant::now());
        eventually("the term has stopped rising", || {
            cluster.deposit(1, 1);
            let logs = cluster.run("log status --json").ok().json();
            let term = logs["nodes"].as_array()?.iter().filter_map(|node| node["term"].as_u64()).max()?;
            latest = if term == latest.0 { latest } else { (term, Instant::now()) };
            (latest.1.elapsed() > Duration::from_secs(2)).then_some(())
        });
        proxy.cut(false);
    }
}

/// The log kept is far less than what is written while the state is being copied.
#[test]
fn a_wiped_backup_catches_up_under_load_although_its_transfers_are_cut_short() {
    let mut cluster = Cluster::start("", "retain = \"1 MiB\"");
    cluster.run("bench --accounts 400000 --seconds 0.01").ok();
    let mut load = cluster.command("bench --accounts 1000 --seconds 1000 --rate 20000").spawn().unwrap();
    for victim_is_receiver in [true, false] {
        let (primary, backup) = cluster.pair();
        let is_trimmed =
            |node: &serde_json::Value| node["name"] == primary && node["first_txn"].as_u64() > Some(1);
        eventually("the log is trimmed", || {
            cluster.run("log status --json").ok().json()["nodes"]
                .as_array()?
                .iter()
                .any(is_trimmed)
                .then_some(())
        });
        cluster.kill(&backup);
        fs::remove_dir_all(cluster.path(&format!("data/{backup}"))).unwrap();
        cluster.write(&format!("{backup}.log"), "");
        cluster.start_node(&backup);

        let partial = cluster.path(&format!("data/{backup}/snapshot.partial"));
        eventually("a transfer has begun", || {
            (partial.exists() || cluster.log(&backup).contains("fetched the state")).then_some(())
        });
        let victim = if victim_is_receiver { &backup } else { &primary };
        cluster.kill(victim);
        cluster.start_node(victim);
        cluster.wait_for("protected");
        assert!((1..=2).contains(&cluster.log(&backup).matches("fetched the state").count()));
        eventually("no partial file is left", || (!partial.exists()).then_some(()));
    }
    assert!(load.try_wait().unwrap().is_none(), "the load met no error");
    load.kill().unwrap();
    load.wait().unwrap();
    cluster.deposit(1, 1);
    cluster.assert_all_hold(&cluster.balances(""));
}

#[test]
fn nothing_is_lost_or_doubled_through_many_failovers() {
    let failovers = env::var("TWINLOG_FAILOVERS").map_or(15, |count| count.parse().unwrap());
    let mut cluster = Cluster::init("", "silence_timeout = \"200ms\"\nretain = \"4 MiB\"");
    let links = route_through_proxies(&cluster);
    NODES.iter().for_each(|name| cluster.start_node_from(Path::new(name), name));
    let (urls, is_over) = (NODES.map(|name| cluster.url(name)).to_vec(), AtomicBool::new(false));
    let balances = thread::scope(|scope| {
        let load = scope.spawn(|| load(urls, &is_over));
        let faults = scope.spawn(|| {
            for _ in 0..failovers {
                let primary = cluster.pair().0;
                deal(&mut cluster, &links, NODES.into_iter().find(|name| *name == primary).unwrap());
                if fastrand::u8(..3) == 0 {
                    cluster.wait_for("protected");
                    deal(&mut cluster, &links, NODES[fastrand::usize(..3)]);
                }
            }
        });
        let dealt = faults.join();
        is_over.store(true, Ordering::Relaxed);
        (load.join().unwrap(), dealt.unwrap()).0
    });
    cluster.wait_for("protected");
    cluster.assert_all_hold(&balances);
}
