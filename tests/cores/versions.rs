//! Application versions and migrations.

use std::sync::Arc;

use twinlog::{App, Outcome, Result, Table, Tx, fail};
use twinlog_engine::{Limits, Settings};
use twinlog_examples::ledger::{self, ACCOUNTS, Account, Deposit};

use crate::primary::Primary;

const ROWS: u64 = 50;

/// Rejects a deposit unless it names the account's balance.
fn expect(tx: &mut Tx, input: Deposit) -> Result<()> {
    let balance = tx.get(ACCOUNTS, &input.account)?.unwrap_or_default().balance;
    (balance == input.amount).then_some(()).ok_or(twinlog::reject("other-balance"))
}

fn base() -> App {
    App::new("ledger").table(ACCOUNTS).on(expect)
}

/// The two steps give another result if either is repeated or left out, or if they are swapped.
fn third() -> App {
    let times_ten = |_, old: Account| Ok(Account { balance: 10 * old.balance });
    let plus_key = |key, old: Account| Ok(Account { balance: old.balance + key as i64 });
    base().migration(3, ACCOUNTS, plus_key).migration(2, ACCOUNTS, times_ten)
}

fn first() -> Primary {
    let mut first = Primary::new(ledger::app(), Limits::default());
    first.send("", (1..=ROWS).map(|account| Deposit { account, amount: 7 }));
    first
}

fn succeed(primary: &Primary, app: App) -> Primary {
    let settings =
        Settings { limits: Limits { batch_inputs_max: 7, ..Limits::default() }, ..Settings::default() };
    primary.succeeded_with(app, settings, Arc::default())
}

fn is_migrated(primary: &mut Primary) -> bool {
    let answers =
        primary.send("", (1..=ROWS).map(|account| Deposit { account, amount: 70 + account as i64 }));
    answers.iter().filter(|(outcome, _)| *outcome == Outcome::Committed).count() == ROWS as usize
}

#[test]
fn each_row_is_migrated_once_wherever_the_primary_dies() {
    let first = first();
    let mut upgraded = succeed(&first, third());
    assert!(upgraded.log.len() > first.log.len() + 14);
    while upgraded.log.len() > first.log.len() {
        assert!(is_migrated(&mut succeed(&upgraded, third())), "after {}", upgraded.log.len());
        upgraded.log.pop();
    }
}

#[test]
fn a_migration_that_fails_stops_the_engine_and_a_mended_build_goes_on_from_there() {
    let broken = |key, old: Account| {
        if key == 20 { Err(fail("bug", "no")) } else { Ok(Account { balance: 10 * old.balance }) }
    };
    let mut stopped = succeed(&first(), base().migration(2, ACCOUNTS, broken));
    assert!(is_migrated(&mut succeed(&stopped, third())));
    assert_eq!(stopped.send("", [Deposit { account: 1, amount: 70 }]), []);
}

#[test]
fn a_build_that_is_older_or_reads_rows_as_something_else_takes_no_input() {
    let upgraded = succeed(&first(), third());
    let other_rows = App::new("ledger").table(Table::<u64, Deposit>::new(ACCOUNTS.name())).version(4);
    let other_keys = App::new("ledger").table(Table::<String, Account>::new(ACCOUNTS.name())).version(4);
    for app in [ledger::app(), base().version(2), other_rows, other_keys] {
        let mut misfit = succeed(&upgraded, app);
        assert!(is_migrated(&mut succeed(&misfit, third())));
        assert_eq!(misfit.send("", [Deposit { account: 1, amount: 1 }]), []);
    }
    assert!(is_migrated(&mut succeed(&upgraded, base().version(4))));
}
