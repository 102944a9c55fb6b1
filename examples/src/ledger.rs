//! A ledger: accounts, deposits and transfers.

use twinlog::{App, Channel, Result, Table, Tx, reject};

pub use crate::messages::ledger::{Account, Deposit, Posted, Transfer};

/// Balances, by account. A row appears when it is first credited.
pub const ACCOUNTS: Table<u64, Account> = Table::new("accounts");
/// One message for each deposit or transfer that commits.
pub const POSTINGS: Channel<Posted> = Channel::new("postings");

/// The application.
pub fn app() -> App {
    App::new("ledger")
        .table(ACCOUNTS)
        .channel(POSTINGS)
        .on(deposit)
        .on(transfer)
        .partition(|input: &Deposit| input.account)
        .partition(|input: &Transfer| input.from)
        .prefetch(ACCOUNTS, |input: &Deposit| [input.account])
        .prefetch(ACCOUNTS, |input: &Transfer| [input.from, input.to])
}

fn deposit(tx: &mut Tx, input: Deposit) -> Result<Account> {
    if input.amount <= 0 {
        return Err(reject("invalid-amount"));
    }
    tx.send(POSTINGS, &Posted { from: 0, to: input.account, amount: input.amount });
    credit(tx, input.account, input.amount)
}

fn transfer(tx: &mut Tx, input: Transfer) -> Result<Account> {
    let payer = debit_and_post(tx, &input)?;
    credit(tx, input.to, input.amount)?;
    Ok(payer)
}

pub(crate) fn debit_and_post(tx: &mut Tx, &Transfer { from, to, amount, .. }: &Transfer) -> Result<Account> {
    if amount <= 0 {
        return Err(reject("invalid-amount"));
    }
    if from == to {
        return Err(reject("same-account"));
    }
    let mut account = tx.get(ACCOUNTS, &from)?.unwrap_or_default();
    if account.balance < amount {
        return Err(reject("insufficient-funds"));
    }
    account.balance -= amount;
    tx.put(ACCOUNTS, &from, &account);
    tx.send(POSTINGS, &Posted { from, to, amount });
    Ok(account)
}

pub(crate) fn credit(tx: &mut Tx, to: u64, amount: i64) -> Result<Account> {
    let mut account = tx.get(ACCOUNTS, &to)?.unwrap_or_default();
    account.balance = account.balance.checked_add(amount).ok_or(reject("overflow"))?;
    tx.put(ACCOUNTS, &to, &account);
    Ok(account)
}
