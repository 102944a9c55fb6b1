//! The ledger, with faults on demand, for rehearsing failure policies.
//!
//! A transfer whose memo starts with `drill:` fails after it has written its debit and sent its posting.

use std::{hint::black_box, io};

use twinlog::{Action, App, Failed, Remedy, Result, Tx, fail};

use crate::ledger::{self, Account, Transfer};

const SEEN: &str = " (seen)";

/// The application.
pub fn app() -> App {
    ledger::app().named("drill").filter(screen).transform(mark).on(transfer).on_failure(strategy)
}

/// Dead-letters `drill:strategy`, and replies with the transfer as it was just before the error.
fn strategy(failed: &Failed) -> Option<Remedy> {
    let current = failed.current::<Transfer>().filter(|_| failed.is("strategy"))?;
    Some(Remedy::new(Action::DeadLetter).with_reply(&current))
}

fn screen(_: &Tx, input: &Transfer) -> Result<()> {
    if input.memo == "drill:filter" { Err(fail("drill", &input.memo)) } else { Ok(()) }
}

fn mark(_: &Tx, input: &mut Transfer) -> Result<()> {
    if input.memo.starts_with("drill:") {
        input.memo += SEEN;
    }
    Ok(())
}

fn transfer(tx: &mut Tx, input: Transfer) -> Result<Account> {
    let payer = ledger::debit_and_post(tx, &input)?;
    let memo = input.memo.strip_suffix(SEEN).unwrap_or(&input.memo);
    if let Some(fault) = memo.strip_prefix("drill:") {
        misbehave(tx, fault, memo)?;
    }
    ledger::credit(tx, input.to, input.amount)?;
    Ok(payer)
}

fn misbehave(tx: &Tx, fault: &str, memo: &str) -> Result<()> {
    match fault.split_once([':', '@']).unwrap_or((fault, "")) {
        ("error", "") => Err(fail("drill", memo)),
        ("error", kind) => Err(fail(kind, memo)),
        ("refused", "") => {
            Err(fail("drill", memo).caused_by(io::Error::from(io::ErrorKind::ConnectionRefused)))
        }
        ("panic", node) if node.is_empty() || node == tx.node() => panic!("{memo}"),
        ("flaky", times) if times.parse().is_ok_and(|times: u64| tx.attempt() <= times) => {
            Err(fail("drill", memo))
        }
        ("strategy", "") => Err(fail("strategy", memo)),
        ("overflow", "") => Err(fail("drill", descend(0))),
        ("abort", "") => std::process::abort(),
        ("hang", "") => loop {
            std::thread::park();
        },
        _ => Ok(()),
    }
}

/// Overflows the stack.
fn descend(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(descend(depth + 1)) }
}
