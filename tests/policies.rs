//! The failure policies, step for step.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use twinlog::{
    Outcome,
    client::{Answer, Receipt},
};
use twinlog_examples::ledger::Posted;

use crate::support::{Cluster, Ran, transfer};

/// The offender first, in the middle and last in a batch of five, failing in each way that a handler can.
const CASES: [(usize, &str); 4] =
    [(0, "drill:error"), (2, "drill:panic"), (4, "drill:refused"), (2, "drill:filter")];

/// Five transfers from account 1, of 1 to 5, to accounts 11 to 15. They travel in one frame, since nothing
/// else runs on this thread before the first answer is awaited, and so they form one batch.
async fn send_batch(cluster: &Cluster, offender: usize, memo: &str) -> Vec<Receipt> {
    let (producer, mut receipts) = (cluster.client().producer("pay").await.unwrap(), Vec::new());
    for place in 0..5 {
        let input =
            transfer(1, 11 + place as u64, 1 + place as i64, if place == offender { memo } else { "" });
        receipts.push(producer.send(&input).await.unwrap());
    }
    receipts
}

async fn answers(receipts: Vec<Receipt>) -> Vec<Answer> {
    let mut answers = Vec::new();
    for receipt in receipts {
        answers.push(receipt.await.unwrap());
    }
    answers
}

fn show(cluster: &Cluster, txn: u64) -> Value {
    cluster.run(&format!("log show {txn} --json")).ok().json()
}

fn node<'a>(status: &'a Value, name: &str) -> &'a Value {
    status["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap()
}

/// The books after the batch, with `left_out` having had no effect at all.
fn assert_books(cluster: &Cluster, left_out: Option<usize>) {
    let amounts = || (1..=5).filter(|amount| Some(*amount as usize - 1) != left_out);
    let mut balances: BTreeMap<u64, i64> = amounts().map(|amount| (10 + amount as u64, amount)).collect();
    balances.insert(1, 100 - amounts().sum::<i64>());
    cluster.assert_all_hold(&balances);
    let postings = cluster.run("read postings --from 2").ok().lines();
    let posted: Vec<_> = postings
        .iter()
        .map(|posting| (posting["seq"].clone(), posting["message"]["amount"].clone()))
        .collect();
    assert_eq!(
        posted,
        (2..).zip(amounts()).map(|(seq, amount)| (json!(seq), json!(amount.to_string()))).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn rollback_and_stop_lets_the_backup_commit_the_whole_batch() {
    for offender in [0, 2, 4] {
        let cluster = Cluster::start("", "");
        let (primary, backup) = cluster.pair();
        cluster.deposit(1, 100);
        let mut postings = cluster.client().subscribe("postings").consumer("audit");
        let mut with_duplicates = cluster.client().subscribe("postings").consumer("raw").keep_duplicates();
        for subscription in [&mut postings, &mut with_duplicates] {
            assert_eq!(subscription.next().await.unwrap().unwrap().seq, 1);
        }

        let answers = answers(send_batch(&cluster, offender, &format!("drill:panic@{primary}")).await).await;
        assert!(answers.iter().all(|answer| answer.outcome == Outcome::Committed));
        let status = cluster.wait_for("degraded");
        assert_eq!(
            (&status["primary"], &node(&status, &primary)["role"]),
            (&json!(backup), &json!("stopped"))
        );
        let stop = &node(&status, &primary)["stop"];
        assert_eq!(
            (&stop["source"], &stop["seq"], &stop["action"]),
            (&json!("pay"), &json!(offender + 1), &json!("rollback-and-stop"))
        );

        // The old primary's last transaction holds the failure and no input. All inputs are the backup's.
        let failed = (1..answers[0].txn)
            .map(|txn| show(&cluster, txn))
            .find(|shown| shown["failures"] != json!([]))
            .unwrap();
        assert_eq!((&failed["inputs"], &failed["failures"][0]["node"]), (&json!([]), &json!(primary)));
        assert!(show(&cluster, answers[0].txn)["term"].as_u64() > failed["term"].as_u64());
        assert!(
            offender == 0 || answers[offender - 1].txn < answers[offender].txn,
            "those before it commit on their own"
        );
        assert_books(&cluster, None);

        // The first posting was never acknowledged, so the new primary delivers it again.
        for amount in 1..=5 {
            let output = postings.next().await.unwrap().unwrap();
            assert_eq!((output.seq, output.decode::<Posted>().unwrap().amount), (amount as u64 + 1, amount));
        }
        assert_eq!(postings.duplicates(), 1);
        assert_eq!(with_duplicates.next().await.unwrap().unwrap().seq, 1);

        cluster.run(&format!("resume {primary}")).ok();
        cluster.wait_for("protected");
    }
}

#[test]
fn rollback_and_stop_halts_until_the_offender_is_set_aside() {
    for (offender, memo) in CASES {
        let cluster = Cluster::start("", "");
        cluster.deposit(1, 100);
        let rows: String = (0..5)
            .map(|place| {
                format!("1,{},{},{}\n", 11 + place, 1 + place, if place == offender { memo } else { "" })
            })
            .collect();
        cluster.write("pay.csv", format!("from,to,amount,memo\n{rows}"));
        let sender = cluster.command("send pay.csv --type Transfer --json --timeout 60s").spawn().unwrap();

        let status = cluster.wait_for("halted");
        assert_eq!(
            (&status["primary"], &status["counters"]["committed"]),
            (&Value::Null, &json!(1 + offender))
        );
        for name in ["a", "b"] {
            assert!(node(&status, name)["stop"]["error"].as_str().unwrap().contains(memo));
        }
        assert_eq!(cluster.balances("").len(), 1 + offender);
        assert!(cluster.run("status").ok().stdout.contains("resume --quarantine"));

        assert!(
            cluster
                .run("resume --quarantine")
                .ok()
                .stdout
                .contains(&format!("quarantined pay.csv:{}", offender + 1))
        );
        assert_eq!(Ran::of(sender).ok().counts(), "committed=4 quarantined=1");
        cluster.wait_for("protected");
        assert_books(&cluster, Some(offender));
        assert_eq!(cluster.run("read quarantine").ok().json()["message"]["attempt"], 2);
    }
}

#[test]
fn each_resume_gets_one_attempt_and_a_corrected_row_replaces_the_offender() {
    let cluster = Cluster::start("", "");
    cluster.deposit(1, 100);
    cluster.write("pay.csv", "from,to,amount,memo\n1,2,10,drill:flaky:3\n");
    let sender = cluster.command("send pay.csv --type Transfer --json --timeout 60s").spawn().unwrap();
    cluster.wait_for("halted");
    cluster.run("resume").ok();
    assert_eq!(Ran::of(sender).ok().counts(), "committed=1");
    let stopped = cluster.wait_for("degraded")["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|node| node["role"] == "stopped")
        .count();
    assert_eq!(stopped, 1, "the third attempt failed, and the fourth did not");

    cluster.write("pay.csv", "from,to,amount,memo\n1,2,10,drill:flaky:3\n1,3,20,drill:error\n");
    let sender = cluster.command("send pay.csv --type Transfer --json --timeout 2s").spawn().unwrap();
    cluster.wait_for("halted");
    assert_eq!(Ran::of(sender).fails(1, "stopped on a failure").counts(), "duplicate=1 unanswered=1");
    cluster.write("pay.csv", "from,to,amount,memo\n1,2,10,drill:flaky:3\n1,3,25,\n");
    cluster.run("resume").ok();
    assert_eq!(cluster.run("send pay.csv --type Transfer --json").ok().counts(), "committed=1 duplicate=1");
    assert_eq!(cluster.balances(""), BTreeMap::from([(1, 65), (2, 10), (3, 25)]));
    assert_eq!(cluster.run("state $held").ok().stdout, "");
}

#[tokio::test]
async fn quarantine_and_stop_settles_the_offender_alone_and_first() {
    for (offender, memo) in CASES {
        let cluster = Cluster::start("--on-failure quarantine-and-stop", "");
        let (primary, backup) = cluster.pair();
        cluster.deposit(1, 100);
        let mut postings = cluster.client().subscribe("postings").consumer("audit");
        assert_eq!(postings.next().await.unwrap().unwrap().seq, 1);

        let mut answers = answers(send_batch(&cluster, offender, memo).await).await;
        let quarantined = answers.remove(offender);
        assert_eq!(quarantined.outcome, Outcome::Quarantined);
        let alone = show(&cluster, quarantined.txn);
        assert_eq!(
            (alone["inputs"].as_array().unwrap().len(), &alone["inputs"][0]["writes"]),
            (1, &json!([]))
        );
        for answer in answers {
            assert_eq!(answer.outcome, Outcome::Committed);
            assert!(
                show(&cluster, answer.txn)["term"].as_u64() > alone["term"].as_u64(),
                "it ran on the backup"
            );
        }

        let status = cluster.wait_for("degraded");
        assert_eq!(
            (&status["primary"], &node(&status, &primary)["stop"]["action"]),
            (&json!(backup), &json!("quarantine-and-stop"))
        );
        let message = &cluster.run("read quarantine").ok().json()["message"];
        assert_eq!(
            (&message["source"], &message["seq"], &message["payload"]["memo"]),
            (&json!("pay"), &json!(offender + 1), &json!(memo))
        );
        assert!(message["error"].as_str().unwrap().contains(memo));
        assert_books(&cluster, Some(offender));
        for seq in 2..=5 {
            assert_eq!(postings.next().await.unwrap().unwrap().seq, seq);
        }
        assert_eq!(postings.duplicates(), 1);
    }
}

#[tokio::test]
async fn log_and_continue_undoes_only_the_offender() {
    for (offender, memo) in CASES {
        let mut cluster = Cluster::start("--on-failure log-and-continue", "");
        let (primary, _) = cluster.pair();
        cluster.deposit(1, 100);
        let answers = answers(send_batch(&cluster, offender, memo).await).await;
        for (place, answer) in answers.iter().enumerate() {
            let outcome = if place == offender { Outcome::Skipped } else { Outcome::Committed };
            assert_eq!((answer.outcome, answer.txn), (outcome, answers[0].txn));
        }
        assert!(answers[offender].reason().contains(memo));
        let failure = &show(&cluster, answers[0].txn)["failures"][0];
        assert_eq!(
            (&failure["seq"], &failure["node"], &failure["action"]),
            (&json!(offender + 1), &json!(primary), &json!("log-and-continue"))
        );
        assert_eq!(
            failure["error"].as_str().unwrap().contains("caused by io.connection-refused"),
            memo == "drill:refused"
        );
        cluster.wait_for_log(&primary, &format!("pay:{} failed (log-and-continue)", offender + 1));
        assert_eq!(cluster.wait_for("protected")["primary"], primary);

        cluster.kill(&primary);
        cluster.start_node(&primary);
        assert_eq!(cluster.wait_for("protected")["counters"]["skipped"], 1);
        assert_books(&cluster, Some(offender));
    }
}
