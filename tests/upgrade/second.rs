//! Version 2 of the ledger, as far as deposits go.

use twinlog::{App, Channel, Result, Table, Tx};

twinlog::include_messages!();
use ledger::{Account, Deposit, Posted};

const ACCOUNTS: Table<u64, Account> = Table::new("accounts");
const POSTINGS: Channel<Posted> = Channel::new("postings");

fn deposit(tx: &mut Tx, Deposit { account, amount }: Deposit) -> Result<Account> {
    let old = tx.get(ACCOUNTS, &account)?.unwrap_or_default();
    let new = Account { balance: old.balance + amount, credited: old.credited + amount };
    tx.put(ACCOUNTS, &account, &new);
    tx.send(POSTINGS, &Posted { from: 0, to: account, amount });
    Ok(new)
}

fn main() -> std::process::ExitCode {
    let count_balance = |_, old: Account| Ok(Account { credited: old.credited + old.balance, ..old });
    twinlog::main(App::new("ledger").table(ACCOUNTS).channel(POSTINGS).on(deposit).migration(
        2,
        ACCOUNTS,
        count_balance,
    ))
}
