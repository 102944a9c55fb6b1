//! Answers questions about the transaction log, from a node's folder and without the application's code.
//!
//! It only reads the log, and only what has committed, so it needs nothing of a running node but how far that is.
//! The index says which stretches of the log can be passed over. Without it every answer is the same, and slower.

mod backup;
mod changes;
mod filter;
mod history;
mod index;
mod indexer;
mod out;
mod replay;
mod show;
mod sql;
mod state;
mod trace;
mod txn;
mod verify;
mod walk;

pub use backup::Import;
pub use history::History;
pub use index::Index;
pub use indexer::{Indexer, Tap};
pub use out::Out;
pub use replay::Replay;
use twinlog_proto::{Denial, DenialKind, Question, question::Kind};

/// Why a question has no answer. Only after [`Unavailable`](DenialKind::Unavailable) may another copy do better.
pub type Result<T> = std::result::Result<T, Denial>;

impl History {
    /// Answers a question. If that fails, what `out` has been given is not the whole answer.
    pub fn answer(&self, question: Question, out: &mut Out) -> Result<()> {
        self.doubt().into_iter().try_for_each(|doubt| out.note(doubt))?;
        match question.kind.ok_or(DenialKind::Invalid.because("the question is of no known kind"))? {
            Kind::Overview(_) => state::overview(self, out),
            Kind::Show(range) => show::show(self, range, out),
            Kind::Trace(input) => trace::trace(self, input, out),
            Kind::History(row) => changes::changes(self, &row, out),
            Kind::State(table) => state::state_at(self, &table, out),
            Kind::Sql(sql) => sql::run(self, &sql, out),
            Kind::Terms(_) => state::terms(self, out),
            Kind::Export(export) => backup::export(self, export.last_txn, out),
            Kind::Verify(range) => verify::verify(self, range, question.txn_min, out),
        }?;
        out.flush()
    }
}

fn unreadable(error: impl std::fmt::Display) -> Denial {
    DenialKind::Unavailable.because(error.to_string())
}
