//! Running a logged input again, to see whether it does the same.

use std::sync::Arc;

use twinlog_proto::{
    Catalog, Cause, Outcome, Transaction,
    packed::{Input, Malformed},
};

use crate::{
    App, Error, Settings, Tx,
    error::{Kind, clip},
    fail, panics,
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
        Rerun::with(Schema::new(&app, settings, Catalog::initial()), app)
    }

    /// Starts from an empty state, with the ids of a cluster's catalog.
    pub fn over(app: Arc<App>, catalog: Catalog) -> Rerun {
        Rerun::with(Schema::new(&app, &Settings::default(), catalog), app)
    }

    fn with(schema: Schema, app: Arc<App>) -> Rerun {
        let mut state = State::new(Store::new(0, 64));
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

    /// Whether an input's type has an async transform, which [`run`](Self::run) leaves out.
    pub fn calls_outside(&self, input: Input) -> bool {
        route(&self.app, &self.schema, input).is_some_and(|route| route.call_limits().is_some())
    }

    /// Runs an input, and undoes it. Returns its outcome, its reason and its packed effects, or its failure.
    pub fn run(
        &mut self,
        source: &str,
        seq: u64,
        attempt: u64,
        node: &str,
        input: Input,
    ) -> Result<(Outcome, String, Vec<u8>), Vec<Cause>> {
        let (route, savepoint) = (route(&self.app, &self.schema, input), self.state.savepoint());
        let mut tx = Tx { state: &mut self.state, schema: &self.schema, node, source, seq, attempt };
        let ran = panics::catch(|| {
            let route = route.ok_or_else(|| fail("unknown-type", "this build has no handler for it"))?;
            route
                .run(&mut tx, input.payload, &mut Buffers::default())?
                .map_err(|error| fail("undecodable", error))
        });
        let result = match ran {
            Ok(_) => Ok((Outcome::Committed, String::new(), self.state.ops.clone())),
            Err(Error(Kind::Rejection { reason, .. })) => {
                Ok((Outcome::Rejected, clip(&reason).into(), Vec::new()))
            }
            Err(Error(Kind::Failure(error))) => Err(error),
        };
        self.state.roll_back(savepoint);
        result
    }
}

fn route<'a>(app: &'a App, schema: &Schema, input: Input) -> Option<&'a dyn Route> {
    app.route_of(schema.catalog.types.get(input.type_id as usize)?)
}
