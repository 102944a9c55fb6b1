//! The Rust client, and the duplicate check as it shows there.

use std::time::Duration;

use twinlog::{
    Outcome,
    client::{DenialKind, Error},
    prost::Message,
};
use twinlog_examples::ledger::{Account, Deposit};

use crate::support::{Cluster, transfer};

fn denial(error: Error) -> DenialKind {
    match error {
        Error::Denied(denial) => denial.kind,
        other => panic!("{other}"),
    }
}

#[tokio::test]
async fn the_ledger_replies_and_rejects_in_its_stated_order() {
    let cluster = Cluster::start("", "");
    let client = cluster.client();
    let producer = client.anonymous_producer().await.unwrap();
    let deposited = producer.call(&Deposit { account: 1, amount: 10 }).await.unwrap();
    assert_eq!(deposited.reply().unwrap(), Some(Account { balance: 10 }));
    producer.call(&Deposit { account: 2, amount: i64::MAX }).await.unwrap();
    for (input, reason) in [
        (transfer(1, 1, 0, ""), "invalid-amount"),
        (transfer(1, 1, 99, ""), "same-account"),
        (transfer(1, 2, 99, ""), "insufficient-funds"),
        (transfer(1, 2, 5, ""), "overflow"),
    ] {
        let answer = producer.call(&input).await.unwrap();
        assert_eq!((answer.outcome, answer.reason()), (Outcome::Rejected, reason));
    }
    assert_eq!(
        client.get("accounts", &1u64).await.unwrap(),
        Some(Account { balance: 10 }),
        "the overflow undid its debit"
    );
    assert_eq!(client.get::<Account>("accounts", &3u64).await.unwrap(), None);
    assert_eq!(cluster.run("read postings").ok().lines().len(), 2);
}

#[tokio::test]
async fn a_restarted_sender_gets_first_outcomes_then_duplicates_and_fences_the_old_one() {
    let mut cluster = Cluster::start("", "");
    let client = cluster.client();
    let (deposit, old) = (Deposit { account: 1, amount: 10 }, client.producer("pay").await.unwrap());
    let first = old.call(&deposit).await.unwrap();
    cluster.kill(&cluster.pair().0);

    let new = client.producer("pay").await.unwrap();
    assert_eq!(new.next_seq(), 2);
    assert_eq!(denial(old.call(&deposit).await.unwrap_err()), DenialKind::Fenced);
    new.rewind(1).unwrap();
    assert_eq!(new.call(&deposit).await.unwrap(), first);
    new.rewind(1).unwrap();
    let other = new.call(&Deposit { account: 1, amount: 11 }).await.unwrap();
    assert_eq!((other.outcome, other.reason()), (Outcome::Refused, "this number was used for another input"));
    new.close().await.unwrap();

    let last = client.producer("pay").await.unwrap();
    assert!(last.rewind(3).is_err());
    last.rewind(1).unwrap();
    assert_eq!(last.call(&deposit).await.unwrap().outcome, Outcome::Duplicate);
    assert_eq!(cluster.balances("")[&1], 10);
}

#[tokio::test]
async fn a_bad_message_is_refused_uses_up_its_number_and_stops_nothing() {
    let cluster = Cluster::start("", "");
    let producer = cluster.client().producer("pay").await.unwrap();
    let large = transfer(1, 2, 1, &"m".repeat(1 << 20)).encode_to_vec();
    for (type_name, payload, cause) in [
        ("ledger.Account", &b""[..], "no input of this application"),
        ("ledger.Deposit", b"\xff", "decode"),
        ("ledger.Transfer", &large, "the limit is 1048576"),
    ] {
        let answer = producer.send_encoded(type_name, "", payload).await.unwrap().await.unwrap();
        assert!(answer.outcome == Outcome::Refused && answer.reason().contains(cause), "{}", answer.reason());
    }
    let answer = producer.call(&Deposit { account: 1, amount: 1 }).await.unwrap();
    assert_eq!((answer.seq, answer.outcome), (4, Outcome::Committed));
    assert_eq!(cluster.wait_for("protected")["counters"]["refused"], 3);
    assert_eq!(denial(cluster.client().producer("~1.0").await.err().unwrap()), DenialKind::Invalid);
}

#[tokio::test]
async fn without_a_quorum_a_call_ends_by_its_deadline_as_unknown() {
    let mut cluster = Cluster::start("", "");
    let producer = cluster.client().with_timeout(Duration::from_secs(2)).producer("pay").await.unwrap();
    cluster.kill(&cluster.pair().1);
    cluster.kill("witness");
    let deposit = Deposit { account: 1, amount: 10 };
    assert!(matches!(producer.call(&deposit).await, Err(Error::Unanswered { .. })));

    cluster.start_node("witness");
    let again = cluster.client().producer("pay").await.unwrap();
    again.rewind(1).unwrap();
    assert_eq!(again.call(&deposit).await.unwrap().outcome, Outcome::Committed);
    assert_eq!(cluster.balances("")[&1], 10);
}

#[tokio::test]
async fn a_subscriber_that_never_reads_holds_up_nobody() {
    let cluster = Cluster::start("", "");
    let client = cluster.client();
    let mut idle: Vec<_> = (0..4).map(|_| client.subscribe("postings")).collect();
    for subscription in &mut idle {
        subscription.connect().await.unwrap();
    }
    let producer = client.anonymous_producer().await.unwrap();
    for _ in 0..300_000 {
        producer.send(&Deposit { account: u64::MAX, amount: 1 }).await.unwrap();
    }
    producer.close().await.unwrap();
    for seq in 1..=300_000 {
        assert_eq!(idle[0].next().await.unwrap().unwrap().seq, seq);
    }
}
