//! The ledger and the drill.

use std::collections::BTreeMap;

use twinlog::{
    App,
    proptest::{prelude::*, sample::select},
    sim::{Model, Simulation},
};

use super::check;
use crate::ledger::{ACCOUNTS, Deposit, POSTINGS, Transfer};

const FAULTS: &[&str] = &[
    "drill:error",
    "drill:panic",
    "drill:panic@a",
    "drill:flaky:1",
    "drill:flaky:2",
    "drill:filter",
    "drill:strategy",
];

/// Deposits and transfers, a few with faults.
pub fn simulation(app: App) -> Simulation {
    let transfers = |memos: &'static [&'static str]| {
        (1..6u64, 1..6u64, 0..60i64, select(memos)).prop_map(|(from, to, amount, memo)| Transfer {
            from,
            to,
            amount,
            memo: memo.into(),
        })
    };
    Simulation::new(app)
        .input(20, (1..6u64, 0..100i64).prop_map(|(account, amount)| Deposit { account, amount }))
        .input(60, transfers(&[""]))
        .input(2, transfers(FAULTS))
        .invariant(books_balance)
}

/// Every balance is the sum of its postings, and none is below zero.
fn books_balance(model: &Model) -> Result<(), String> {
    let mut posted = BTreeMap::<u64, i64>::new();
    for posting in model.outputs(POSTINGS) {
        *posted.entry(posting.from).or_default() -= posting.amount;
        *posted.entry(posting.to).or_default() += posting.amount;
    }
    posted.remove(&0);
    let balances: BTreeMap<u64, i64> =
        model.rows(ACCOUNTS).map(|(id, account)| (id, account.balance)).collect();
    check(balances == posted && balances.values().all(|balance| *balance >= 0), || {
        format!("the balances are {balances:?}, and the postings add up to {posted:?}")
    })
}
