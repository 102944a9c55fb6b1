//! Example twinlog applications.

pub mod book;
pub mod cards;
pub mod drill;
pub mod ledger;
pub mod simulation;

#[allow(missing_docs)]
mod messages {
    twinlog::include_messages!();
}
