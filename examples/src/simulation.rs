//! What the simulator sends each example, and what must stay true of it.

pub mod book;
pub mod cards;
pub mod ledger;

fn check(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}
