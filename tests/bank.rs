//! The PKDD'99 bank data (Petr Berka and Marta Sochorova), through failovers.

use std::fs;

use serde_json::json;

use crate::sql::rows;
use crate::support::{Cluster, Ran, eventually, folder_or_skip};

#[test]
fn real_bank_data_gives_exact_figures_through_three_kills() {
    let Some(data) = folder_or_skip("TWINLOG_BERKA", "loan.csv and order.csv") else { return };
    let mut cluster = Cluster::start("", "");
    for file in ["loan.csv", "order.csv"] {
        fs::copy(data.join(file), cluster.path(file)).unwrap();
    }
    let loans = "send loan.csv --type Deposit --map account=account_id --scale amount=2 --json";
    let orders = "send order.csv --type Transfer --map from=account_id --map to=account_to --map memo=k_symbol --scale amount=2 --json";
    assert_eq!(cluster.run(loans).ok().counts(), "committed=682");

    let mut sender = cluster.command(&format!("{orders} --rate 600 --outcomes outcomes")).spawn().unwrap();
    for rows in [500, 1000, 1500] {
        let settled = || fs::read_to_string(cluster.path("outcomes")).unwrap_or_default().lines().count();
        eventually("more rows have settled", || (settled() > rows).then_some(()));
        let (primary, _) = cluster.pair();
        cluster.kill(&primary);
        assert!(sender.try_wait().unwrap().is_none(), "the sender was done before the kill");
        cluster.start_node(&primary);
    }
    assert_eq!(Ran::of(sender).ok().counts(), "committed=1511 rejected=4960");
    assert_figures(&cluster);

    for _ in 0..2 {
        assert_eq!(cluster.run(loans).ok().counts(), "duplicate=682");
        assert_eq!(cluster.run(orders).ok().counts(), "duplicate=6471");
        assert_figures(&cluster);
        cluster.kill_all();
        cluster.start_all();
    }
}

fn assert_figures(cluster: &Cluster) {
    let counters = &cluster.wait_for("protected")["counters"];
    assert_eq!([&counters["committed"], &counters["rejected"]], [2193, 4960]);
    let postings = cluster.run("read postings").ok().lines();
    assert!(postings.iter().map(|posting| posting["seq"].as_u64().unwrap()).eq(1..=2193));
    let balances = cluster.balances("");
    assert_eq!((balances.len(), balances.values().sum()), (2169, 10_326_174_000i64));
    assert_eq!([2, 1787, 89_597_016].map(|account| balances[&account]), [7_031_330, 8_836_280, 674_540]);
    cluster.assert_all_hold(&balances);

    let outcomes = "SELECT type, outcome, reason, count(*) FROM inputs GROUP BY 1, 2, 3";
    let expected = json!([
        ["Deposit", "committed", null, 682],
        ["Transfer", "committed", null, 1511],
        ["Transfer", "rejected", "insufficient-funds", 4960]
    ]);
    assert_eq!(rows(cluster, outcomes), expected);
    assert_eq!(
        rows(cluster, "SELECT count(*), min(seq), max(seq) FROM outputs WHERE channel = 'postings'"),
        json!([[2193, 1, 2193]])
    );
    let latest = "WITH accounts AS (SELECT key, CAST(value ->> 'balance' AS INT) balance, max(rowid) FROM writes GROUP BY key)";
    assert_eq!(
        rows(cluster, &format!("{latest} SELECT count(*), sum(balance) FROM accounts")),
        json!([[2169, 10_326_174_000i64]])
    );
    let three =
        format!("{latest} SELECT balance FROM accounts WHERE key IN (2, 1787, 89597016) ORDER BY key");
    assert_eq!(rows(cluster, &three), json!([[7_031_330], [8_836_280], [674_540]]));
}
