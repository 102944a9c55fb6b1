//! Running a logged input again, to see whether it does the same.

use std::sync::Arc;

use twinlog_proto::{
    Catalog, Outcome, Transaction,
    packed::{Input, Malformed},
};

use crate::{
    App, Error, Settings, Tx,
    error::Kind,
    panics,
    queues::partition_of_key,
    route::{Buffers, Route},
    schema::Schema,
    state::State,
    store::Store,
};

/// An application and a state, with no batching, speculation or duplicate check around them.
pub struct Rerun {
    app: Arc<App>,
    schema: Schema,
    state: State,
}

impl Rerun {
    /// Starts from the empty state of a new cluster.
    pub fn new(app: Arc<App>, settings: &Settings) -> Rerun {
        let (schema, mut state) =
            (Schema::new(&app, settings, Catalog::initial()), State::new(Store::new(0, 1)));
        state.sort_tables(&schema.catalog);
        Rerun { app, schema, state }
    }

    /// The catalog that the cluster has.
    pub fn catalog(&self) -> &Catalog {
        &self.schema.catalog
    }

    /// An input's partition, if it is of a known type and decodes.
    pub fn partition(&self, source: &str, input: Input) -> Option<u64> {
        let key = route(&self.app, &self.schema, input)?.partition_key(input.payload).ok()?;
        Some(partition_of_key(key.as_deref().unwrap_or(source.as_bytes()), self.schema.catalog.partitions))
    }

    /// Applies a logged transaction, or a part of one.
    pub fn apply(&mut self, transaction: Transaction) -> Result<(), Malformed> {
        self.state.apply(transaction)
    }

    /// Runs an input, and undoes it. Returns its outcome and its packed effects, unless it fails or its type
    /// has an async transform.
    pub fn run(&mut self, source: &str, seq: u64, attempt: u64, input: Input) -> Option<(Outcome, Vec<u8>)> {
        let route = route(&self.app, &self.schema, input).filter(|route| route.call_limits().is_none())?;
        let savepoint = self.state.savepoint();
        let mut tx = Tx { state: &mut self.state, schema: &self.schema, node: "", source, seq, attempt };
        let result = match panics::catch(|| route.run(&mut tx, input.payload, &mut Buffers::default())) {
            Ok(Ok(_)) => Some((Outcome::Committed, self.state.ops.clone())),
            Err(Error(Kind::Rejection { .. })) => Some((Outcome::Rejected, Vec::new())),
            _ => None,
        };
        self.state.roll_back(savepoint);
        result
    }
}

fn route<'a>(app: &'a App, schema: &Schema, input: Input) -> Option<&'a dyn Route> {
    app.route_of(schema.catalog.types.get(input.type_id as usize)?)
}
