//! Questions about a log with snapshots, an index, and a beginning that retention has removed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use serde_json::json;
use twinlog_examples::ledger::Deposit;

use crate::{
    sql::{query, rows},
    support::{Cluster, eventually, transfer},
};

type Balances = BTreeMap<u64, i64>;

/// Sends about so many megabytes in 20 transactions for each, and notes the balances after every transaction.
async fn work(cluster: &Cluster, megabytes: usize, model: &mut BTreeMap<u64, Balances>) {
    let (producer, padding) = (cluster.client().producer("pay").await.unwrap(), "x".repeat(50_000));
    for _ in 0..20 * megabytes {
        let mut balances = model.last_key_value().map(|(_, balances)| balances.clone()).unwrap_or_default();
        let (account, amount) = (100 + producer.next_seq() / 2 % 150, fastrand::i64(1..100));
        *balances.entry(account).or_default() += amount;
        model.insert(producer.call(&Deposit { account, amount }).await.unwrap().txn, balances);
        producer.send(&transfer(1, 2, 1, &padding)).await.unwrap();
    }
    producer.close().await.unwrap();
}

fn check_at(cluster: &Cluster, model: &BTreeMap<u64, Balances>, first: u64, flags: &str) {
    for _ in 0..15 {
        let txn = fastrand::u64(first..=*model.last_key_value().unwrap().0);
        let expected =
            model.range(..=txn).next_back().map(|(_, balances)| balances.clone()).unwrap_or_default();
        assert_eq!(cluster.balances(&format!("--at {txn} {flags}")), expected, "as of {txn}");
        let row = expected.get(&120).map(|balance| (120, *balance));
        assert_eq!(
            cluster.balances(&format!("120 --at {txn} {flags}")),
            Balances::from_iter(row),
            "as of {txn}"
        );
    }
}

#[tokio::test]
async fn the_state_at_any_kept_point_is_the_models_and_what_is_gone_is_said_to_be() {
    let (mut cluster, mut model) = (Cluster::start("", "retain = \"4 MiB\""), BTreeMap::new());
    work(&cluster, 3, &mut model).await;
    check_at(&cluster, &model, 2, "");
    let (txn, balances) = model.iter().nth(25).unwrap();
    let time = cluster.run(&format!("log show {txn} --json")).ok().json()["time"].clone();
    assert_eq!(&cluster.balances(&format!("--at {}", time.as_str().unwrap())), balances);
    cluster.run("state accounts --at 2001-01-01T00:00:00+01:00").fails(2, "before the first transaction");
    cluster.run("state accounts --at yesterday").fails(2, "neither a transaction nor a time");

    // A durable consumer keeps the log from here on, and so several snapshots.
    work(&cluster, 8, &mut model).await;
    let status = |cluster: &Cluster| cluster.run("log status --json").ok().json();
    eventually("the log is trimmed", || (status(&cluster)["first_txn"].as_u64() > Some(1)).then_some(()));
    cluster.client().subscribe("postings").consumer("audit").connect().await.unwrap();
    for _ in 0..3 {
        let snapshots = |cluster: &Cluster| status(cluster)["snapshots"].as_array().unwrap().last().cloned();
        let before = snapshots(&cluster);
        work(&cluster, 5, &mut model).await;
        eventually("there is another snapshot", || (snapshots(&cluster) != before).then_some(()));
        cluster.fail_over();
    }
    let status = eventually("the consumer holds the log", || {
        Some(status(&cluster)).filter(|status| status["held_by"] == "audit")
    });
    let (first, oldest) =
        (status["first_txn"].as_u64().unwrap(), status["snapshots"][0]["txn"].as_u64().unwrap());
    assert!(status["snapshots"].as_array().unwrap().len() > 1, "{status}");
    check_at(&cluster, &model, oldest, "");
    assert_eq!(cluster.run("log replay --json").ok().json()["different"], 0);

    let kept = format!("the log holds {first} to ");
    for question in [
        "log show 1",
        "log show ..1",
        "log trace pay:1",
        "state accounts --at 1",
        "state accounts --at 2001-01-01T00:00:00Z",
        "log replay 1",
    ] {
        assert_eq!(cluster.run(question).fails(1, &kept).stdout, "");
    }
    assert!(cluster.run("log history accounts 120").ok().stderr.contains(&kept));
    assert!(query(&cluster, "SELECT count(*) FROM inputs", "").ok().stderr.contains(&kept));
    assert_eq!(
        query(&cluster, &format!("SELECT count(*) FROM inputs WHERE txn >= {first}"), "").ok().stderr,
        ""
    );
}

#[tokio::test]
async fn an_index_that_is_missing_or_damaged_changes_no_answer_and_is_rebuilt() {
    let mut cluster = Cluster::start("--data-nodes 1", "");
    cluster.deposit(7, 1);
    work(&cluster, 14, &mut BTreeMap::new()).await;
    cluster.deposit(7, 2);
    let answers = |cluster: &Cluster| {
        let [history, trace] = ["history accounts 7", "trace pay:301"]
            .map(|question| cluster.run(&format!("log {question} --json")));
        (
            history.ok().lines(),
            trace.ok().lines(),
            rows(cluster, "SELECT count(*) FROM inputs WHERE source = 'pay' AND seq > 100"),
        )
    };
    let expected = answers(&cluster);
    assert_eq!((expected.0.len(), expected.1.len(), &expected.2), (2, 1, &json!([[460]])));

    // With the index, a question passes over the damaged record. That is how it shows that there is one.
    let segment = cluster.path(&format!("data/a/log-{:020}", 1));
    let flip = || {
        let file = fs::File::options().read(true).write(true).open(&segment).unwrap();
        let mut byte = [0];
        std::os::unix::fs::FileExt::read_exact_at(&file, &mut byte, 4_500_000).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, &[!byte[0]], 4_500_000).unwrap();
    };
    let is_indexed = |cluster: &Cluster| {
        flip();
        let passes = cluster.run("log history accounts 7").code == 0;
        flip();
        passes.then_some(())
    };
    eventually("it is indexed", || is_indexed(&cluster));
    let (folder, file) = (cluster.path("data/a/index"), cluster.path("data/a/index/db"));
    let harms: [&dyn Fn(); 3] = [
        &|| fs::remove_dir_all(&folder).unwrap(),
        &|| {
            fs::write(
                &file,
                Vec::from_iter(
                    fs::read(&file).unwrap().iter().map(|byte| byte ^ u8::from(fastrand::u8(..) == 0)),
                ),
            )
            .unwrap()
        },
        &|| fs::write(folder.join("conf"), "rubbish").unwrap(),
    ];
    for harm in harms {
        cluster.kill_all();
        harm();
        assert_eq!(cluster.run("log history accounts 7 --json --data data/a").ok().lines().len(), 2);
        cluster.start_all();
        cluster.wait_for("degraded");
        assert_eq!(answers(&cluster), expected);
        eventually("it is indexed again", || is_indexed(&cluster));
        assert_eq!(answers(&cluster), expected);
    }
}

#[test]
fn a_question_about_the_present_is_answered_although_the_log_is_trimmed_under_it() {
    let cluster = Cluster::start("", "retain = \"1 MiB\"");
    let mut load = cluster.command("bench --seconds 600 --rate 100000").spawn().unwrap();
    let mut beginnings = BTreeSet::new();
    eventually("the log has been trimmed often", || {
        beginnings.insert(cluster.run("log status --json").ok().json()["first_txn"].as_u64());
        (beginnings.len() > 6).then_some(())
    });
    load.kill().and_then(|()| load.wait()).unwrap();
}
