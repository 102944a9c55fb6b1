//! Timers, sorted tables and async transforms, through the card and order book examples.

use serde_json::json;

use crate::support::{Cluster, Ran, eventually};

#[test]
fn holds_are_checked_in_order_and_expire_once_through_failovers() {
    let mut cluster = Cluster::start("--app cards", "");
    cluster.run_with("send - --type Fund", r#"{"card": 1, "amount": 1500, "daily_limit": 5000}"#).ok();
    let row = |number| format!("1,r{number:04},1,{}\n", if number % 4 == 0 { "casino" } else { "shop" });
    cluster.write(
        "requests.csv",
        format!("card,reference,amount,merchant\n{}", (0..2400).map(row).collect::<String>()),
    );
    let sending = cluster
        .command("send requests.csv --type Authorise --set hold_seconds=5 --rate 2000 --json")
        .spawn()
        .unwrap();
    eventually("a hold is open", || cluster.run("state holds").ok().lines().pop());
    cluster.fail_over();
    assert_eq!(Ran::of(sending).ok().counts(), "committed=1500 rejected=900");
    cluster
        .run_with("send - --type Expire", r#"{"card": 1, "reference": "r0001"}"#)
        .fails(2, "no input type");

    eventually("a hold has expired", || cluster.read("settlements").pop());
    cluster.fail_over();
    eventually("all have", || cluster.run("state expiries").ok().stdout.is_empty().then_some(()));
    let expired: Vec<_> =
        cluster.read("settlements").iter().map(|settled| settled["reference"].clone()).collect();
    let first_1500 = (0..2000).filter(|number| number % 4 != 0).map(|number| json!(format!("r{number:04}")));
    assert_eq!(expired, first_1500.collect::<Vec<_>>());
    assert_eq!(cluster.run("state cards 1").ok().json()["value"]["available"], "1500");
}

#[test]
fn a_backup_has_the_order_of_a_sorted_table() {
    let mut cluster = Cluster::start("--app book", "");
    cluster.write("asks.csv", "symbol,side,price,quantity\nA,SIDE_SELL,12,1\nA,sell,10,1\nA,2,10,1\n");
    cluster.run("send asks.csv --type Place").ok();
    cluster.fail_over();
    cluster
        .run_with("send - --type Place", r#"{"symbol": "A", "side": "SIDE_BUY", "price": 12, "quantity": 3}"#)
        .ok();
    let makers: Vec<_> =
        cluster.read("market-data").iter().filter_map(|message| message.get("maker").cloned()).collect();
    assert_eq!(makers, ["2", "3", "1"]);
}
