//! Running a logged input again, to see whether it does the same.

use std::sync::Arc;

use twinlog_proto::{
    Catalog, Outcome, Transaction,
    packed::{Input, Malformed},
};

use crate::{App, Error, Limits, Tx, error::Kind, panics, schema::Schema, state::State, store::Store};

/// An application and a state, with no batching, speculation or duplicate check around them.
pub struct Rerun {
    app: Arc<App>,
    schema: Schema,
    state: State,
}

impl Rerun {
    /// Starts from the empty state of a new cluster.
    pub fn new(app: Arc<App>) -> Rerun {
        Rerun {
            schema: Schema::new(&app, &Limits::default(), Catalog::initial()),
            app,
            state: State::new(Store::new(0, 1)),
        }
    }

    /// Applies a logged transaction, or a part of one.
    pub fn apply(&mut self, transaction: Transaction) -> Result<(), Malformed> {
        self.state.apply(transaction)
    }

    /// Runs an input, and undoes it. Returns its outcome and its packed effects, unless it fails.
    pub fn run(&mut self, source: &str, seq: u64, attempt: u64, input: Input) -> Option<(Outcome, Vec<u8>)> {
        let type_name = self.schema.catalog.types.get(input.type_id as usize)?;
        let route = self.app.routes.iter().find(|route| route.input() == type_name)?;
        let savepoint = self.state.savepoint();
        let mut tx = Tx { state: &mut self.state, schema: &self.schema, node: "", source, seq, attempt };
        let result = match panics::catch(|| route.run(&mut tx, input.payload, &mut Vec::new())) {
            Ok(Ok(_)) => Some((Outcome::Committed, self.state.ops.clone())),
            Err(Error(Kind::Rejection { .. })) => Some((Outcome::Rejected, Vec::new())),
            _ => None,
        };
        self.state.roll_back(savepoint);
        result
    }
}
