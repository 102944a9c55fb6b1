//! How an application is put together.

use std::any::Any;

use twinlog_proto::{Alarm, Catalog, Failure, Message, TableInfo, key::Key, system::CHANNELS};

use crate::{
    CallLimits, Channel, Failed, Remedy, Result, Settings, Table, Timer, Tx,
    migration::Migration,
    route::{Pipeline, Route, Step},
    schema::Schema,
    state::encode_key,
};

/// An application: its tables, its channels, and a handler for each type of input.
///
/// A mistake in putting one together, such as two tables of one name, panics at once.
pub struct App {
    pub(crate) name: String,
    pub(crate) version: u64,
    /// In the order in which they run.
    pub(crate) migrations: Vec<Migration>,
    pub(crate) tables: Vec<(&'static str, TableInfo)>,
    /// Each with a type that it carries.
    pub(crate) channels: Vec<(&'static str, &'static str)>,
    pub(crate) routes: Vec<Box<dyn Route>>,
    pub(crate) descriptors: Vec<&'static [u8]>,
    pub(crate) strategy: Option<Strategy>,
    pub(crate) callbacks: Vec<Callback>,
}

type Strategy = Box<dyn Fn(&Failed) -> Option<Remedy> + Send + Sync>;
type Callback = Box<dyn Fn(Lifecycle) + Send + Sync>;

/// A change in whether this process runs handlers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lifecycle<'a> {
    /// It is about to run its first handler, after a takeover or a `resume`.
    BecamePrimary,
    /// Another node leads.
    SteppedDown,
    /// The engine has stopped on this failure.
    Stopped(&'a Failure),
}

impl App {
    /// An application with nothing in it. The name is stored with its data.
    pub fn new(name: &str) -> App {
        App {
            name: name.into(),
            version: 1,
            migrations: Vec::new(),
            tables: Vec::new(),
            channels: Vec::new(),
            routes: Vec::new(),
            descriptors: Vec::new(),
            strategy: None,
            callbacks: Vec::new(),
        }
    }

    /// The application's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The catalog that a new cluster of this application has, under default settings.
    pub fn catalog(&self) -> Catalog {
        Schema::new(self, &Settings::default(), Catalog::initial()).catalog
    }

    /// The full names of the types that have a handler, those of timers included.
    pub fn handled_types(&self) -> impl Iterator<Item = &'static str> {
        self.routes.iter().filter(|route| route.has_handler()).map(|route| route.input())
    }

    /// Whether a channel's readers expect only the application's own messages, and so no report of a failure.
    pub fn keeps_to_itself(&self, channel: &str) -> bool {
        self.channels.iter().any(|(name, _)| *name == channel)
            && !self.channels.contains(&(channel, Failure::NAME))
    }

    /// The same application under another name.
    pub fn named(self, name: &str) -> App {
        App { name: name.into(), ..self }
    }

    /// Sets the version, which is 1 otherwise. Once a build has led, none of an earlier version can.
    pub fn version(self, version: u64) -> App {
        App { version: self.version.max(version), ..self }
    }

    /// Has every row of `table` converted when a cluster of an earlier version reaches `version`, which this build is
    /// then at least. `convert` gets the row as it is stored. Inputs wait until all rows are done, and each is done once.
    pub fn migration<K: Key, Old: Message, V: Message, const SORTED: bool>(
        mut self,
        version: u64,
        table: Table<K, V, SORTED>,
        convert: impl Fn(K, Old) -> Result<V> + Send + Sync + 'static,
    ) -> App {
        let (table, convert) = (table.name(), move |mut key: &[u8], row: &[u8]| {
            Ok(convert(K::decode(&mut key)?, Old::decode(row)?)?.encode_to_vec())
        });
        assert!(
            self.tables.iter().any(|(name, _)| *name == table),
            "table {table} is migrated before it is declared"
        );
        match self.migrations.binary_search_by_key(&(version, table), Migration::step) {
            Ok(_) => panic!("table {table} has two migrations to version {version}"),
            Err(place) => {
                self.migrations.insert(place, Migration { version, table, convert: Box::new(convert) })
            }
        }
        self.version(version)
    }

    /// Declares a table.
    pub fn table<K: Key, V: Message, const SORTED: bool>(self, table: Table<K, V, SORTED>) -> App {
        let info = TableInfo { sorted: SORTED, ..TableInfo::of::<K, V>(table.name()) };
        self.with_table(table.name(), info).described_by(V::DESCRIPTORS)
    }

    /// Declares a channel. Declare one name several times to have it carry several types.
    pub fn channel<M: Message>(mut self, channel: Channel<M>) -> App {
        assert!(!CHANNELS.contains(&channel.name()), "the channel named {} is twinlog's own", channel.name());
        self.channels.push((channel.name(), M::NAME));
        self.described_by(M::DESCRIPTORS)
    }

    /// Sets the handler for inputs of type `M`, in place of any set before. It returns the reply, or `()`.
    pub fn on<M: Message, R: Message>(
        mut self,
        handler: impl Fn(&mut Tx, M) -> Result<R> + Send + Sync + 'static,
    ) -> App {
        self.route::<M>().is_public = true;
        self.handled_by(handler)
    }

    /// Declares timers, and the handler for their messages. Senders cannot send that type, unless it is given
    /// to [`on`](Self::on) too. `state` prints the timers that are set, under their name.
    pub fn timer<K: Key, M: Message, R: Message>(
        mut self,
        timer: Timer<K, M>,
        handler: impl Fn(&mut Tx, M) -> Result<R> + Send + Sync + 'static,
    ) -> App {
        let is_taken = self.route::<M>().handler.is_some();
        assert!(
            !is_taken,
            "timer {} needs a message type of its own, and {} has a handler",
            timer.name(),
            M::NAME
        );
        self.with_table(timer.name(), TableInfo::of::<K, Alarm>(timer.name())).handled_by(handler)
    }

    /// Adds a check that runs before the handler, and may reject an input or fail.
    ///
    /// Filters and transforms run in the order in which they were added.
    pub fn filter<M: Message>(
        mut self,
        filter: impl Fn(&Tx, &M) -> Result<()> + Send + Sync + 'static,
    ) -> App {
        self.route::<M>().steps.push(Step::Filter(Box::new(filter)));
        self
    }

    /// Adds a step that changes an input before the handler sees it. The log keeps the original.
    pub fn transform<M: Message>(
        mut self,
        transform: impl Fn(&Tx, &mut M) -> Result<()> + Send + Sync + 'static,
    ) -> App {
        self.route::<M>().steps.push(Step::Transform(Box::new(transform)));
        self
    }

    /// Sets a transform that may call outside services. It runs on a Tokio runtime, before any other step and
    /// for many inputs at once, which still reach the handler in order. It runs at least once for each attempt.
    pub fn transform_async<M: Message, F: Future<Output = Result<M>> + Send + 'static>(
        mut self,
        limits: CallLimits,
        transform: impl Fn(M) -> F + Send + Sync + 'static,
    ) -> App {
        assert!(
            limits.concurrency > 0,
            "the async transform of {} needs a concurrency of 1 or more",
            M::NAME
        );
        let earlier =
            self.route::<M>().call.replace((limits, Box::new(move |input| Box::pin(transform(input)))));
        assert!(earlier.is_none(), "{} has two async transforms", M::NAME);
        self
    }

    /// Says which inputs keep their order when a failure rule parks or retries one: those with equal keys.
    /// Without this, an input's key is its source.
    pub fn partition<M: Message, K: Key>(mut self, key: impl Fn(&M) -> K + Send + Sync + 'static) -> App {
        self.route::<M>().partition_key = Some(Box::new(move |input| key(input).to_bytes()));
        self
    }

    /// Says which rows of a table an input is likely to use. It changes no result, but once the state has
    /// outgrown the processor's cache, it lets the engine wait for many rows at once.
    pub fn prefetch<M: Message, K: Key, V, const SORTED: bool, const N: usize>(
        mut self,
        table: Table<K, V, SORTED>,
        keys: impl Fn(&M) -> [K; N] + Send + Sync + 'static,
    ) -> App {
        let table = table.name();
        self.route::<M>().hints.push(Box::new(move |input, buffer, each| {
            keys(input).iter().for_each(|key| each(table, encode_key(buffer, key)));
        }));
        self
    }

    /// Sets a strategy that sees every failure before the rules do. With `None`, or a panic, it leaves it to them.
    pub fn on_failure(self, strategy: impl Fn(&Failed) -> Option<Remedy> + Send + Sync + 'static) -> App {
        App { strategy: Some(Box::new(strategy)), ..self }
    }

    /// Adds a callback for when this process begins or ceases to run handlers. They wait for it.
    pub fn on_lifecycle(mut self, callback: impl Fn(Lifecycle) + Send + Sync + 'static) -> App {
        self.callbacks.push(Box::new(callback));
        self
    }

    fn with_table(mut self, name: &'static str, info: TableInfo) -> App {
        assert!(!name.starts_with('$'), "names that start with $ are twinlog's own");
        assert!(
            self.tables.iter().all(|(known, _)| *known != name),
            "table or timer {name} is declared twice"
        );
        self.tables.push((name, info));
        self
    }

    fn handled_by<M: Message, R: Message>(
        mut self,
        handler: impl Fn(&mut Tx, M) -> Result<R> + Send + Sync + 'static,
    ) -> App {
        let reply_type = Some(R::NAME).filter(|name| *name != <()>::NAME);
        self.route::<M>().handler = Some(Box::new(move |tx, input, reply| {
            handler(tx, input)?.encode_raw(reply);
            Ok(reply_type)
        }));
        self.described_by(M::DESCRIPTORS).described_by(R::DESCRIPTORS)
    }

    fn described_by(mut self, descriptors: &'static [u8]) -> App {
        if !self.descriptors.contains(&descriptors) {
            self.descriptors.push(descriptors);
        }
        self
    }

    fn route<M: Message>(&mut self) -> &mut Pipeline<M> {
        let place = self.routes.iter().position(|route| route.input() == M::NAME).unwrap_or_else(|| {
            self.routes.push(Box::new(Pipeline::<M>::default()));
            self.routes.len() - 1
        });
        (self.routes[place].as_mut() as &mut dyn Any)
            .downcast_mut()
            .expect("one Rust type for each message name")
    }

    /// The route of the type with this full name, if it has a handler.
    pub(crate) fn route_of(&self, type_name: &str) -> Option<&dyn Route> {
        self.routes.iter().find(|route| route.input() == type_name && route.has_handler()).map(Box::as_ref)
    }
}
