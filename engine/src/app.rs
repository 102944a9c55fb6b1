//! How an application is put together.

use std::any::Any;

use twinlog_proto::{Catalog, Message, TableInfo, key::Key};

use crate::{Channel, Limits, Result, Table, Tx, schema::Schema, state::encode_key};

/// An application: its tables, its channels, and a handler for each type of input.
///
/// A mistake in putting one together, such as two tables of one name, panics at once.
pub struct App {
    pub(crate) name: String,
    pub(crate) tables: Vec<(&'static str, TableInfo)>,
    pub(crate) channels: Vec<&'static str>,
    pub(crate) routes: Vec<Box<dyn Route>>,
    pub(crate) descriptors: Vec<&'static [u8]>,
}

impl App {
    /// An application with nothing in it. The name is stored with its data.
    pub fn new(name: &str) -> App {
        App {
            name: name.into(),
            tables: Vec::new(),
            channels: Vec::new(),
            routes: Vec::new(),
            descriptors: Vec::new(),
        }
    }

    /// The application's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The catalog that a new cluster of this application has.
    pub fn catalog(&self) -> Catalog {
        Schema::new(self, &Limits::default(), Catalog::initial()).catalog
    }

    /// The same application under another name.
    pub fn named(self, name: &str) -> App {
        App { name: name.into(), ..self }
    }

    /// Declares a table.
    pub fn table<K: Key, V: Message>(mut self, table: Table<K, V>) -> App {
        assert!(!table.name.starts_with('$'), "table names that start with $ are twinlog's own");
        assert!(
            self.tables.iter().all(|(name, _)| *name != table.name),
            "table {} is declared twice",
            table.name
        );
        self.tables.push((table.name, TableInfo::of::<K, V>(table.name)));
        self.described_by(V::DESCRIPTORS)
    }

    /// Declares a channel. Declare one name several times to have it carry several types.
    pub fn channel<M: Message>(mut self, channel: Channel<M>) -> App {
        assert!(channel.name != "quarantine", "the channel named quarantine is twinlog's own");
        self.channels.push(channel.name);
        self.described_by(M::DESCRIPTORS)
    }

    /// Sets the handler for inputs of type `M`, in place of any set before. It returns the reply, or `()`.
    pub fn on<M: Message, R: Message>(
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

    /// Adds a check that runs before the handler, and may reject an input or fail.
    ///
    /// Filters and transforms run in the order in which they were added.
    pub fn filter<M: Message>(self, filter: impl Fn(&Tx, &M) -> Result<()> + Send + Sync + 'static) -> App {
        self.transform(move |tx, input: &mut M| filter(tx, input))
    }

    /// Adds a step that changes an input before the handler sees it. The log keeps the original.
    pub fn transform<M: Message>(
        mut self,
        transform: impl Fn(&Tx, &mut M) -> Result<()> + Send + Sync + 'static,
    ) -> App {
        self.route::<M>().steps.push(Box::new(transform));
        self
    }

    /// Says which rows of a table an input is likely to use. It changes no result, but once the state has
    /// outgrown the processor's cache, it lets the engine wait for many rows at once.
    pub fn prefetch<M: Message, K: Key, V, const N: usize>(
        mut self,
        table: Table<K, V>,
        keys: impl Fn(&M) -> [K; N] + Send + Sync + 'static,
    ) -> App {
        let table = table.name;
        self.route::<M>().hints.push(Box::new(move |input, buffer, each| {
            keys(input).iter().for_each(|key| each(table, encode_key(buffer, key)));
        }));
        self
    }

    fn described_by(mut self, descriptors: &'static [u8]) -> App {
        if !self.descriptors.contains(&descriptors) {
            self.descriptors.push(descriptors);
        }
        self
    }

    fn route<M: Message>(&mut self) -> &mut Pipeline<M> {
        let place = self.routes.iter().position(|route| route.input() == M::NAME).unwrap_or_else(|| {
            self.routes.push(Box::new(Pipeline::<M> { hints: Vec::new(), steps: Vec::new(), handler: None }));
            self.routes.len() - 1
        });
        (self.routes[place].as_mut() as &mut dyn Any)
            .downcast_mut()
            .expect("one Rust type for each message name")
    }
}

/// The way of one type of input through the application.
pub(crate) trait Route: Any + Send + Sync {
    fn input(&self) -> &'static str;

    fn has_handler(&self) -> bool;

    /// Gives `each` the tables and keys that an input is likely to use, encoded in `buffer`.
    fn keys(&self, payload: &[u8], buffer: &mut Vec<u8>, each: EachKey);

    /// Runs an input and appends its reply to `reply`. The inner error is for a payload that does not decode.
    fn run(&self, tx: &mut Tx, payload: &[u8], reply: &mut Vec<u8>) -> Result<Ran>;
}

/// The name of the reply's type, if there is a reply.
pub(crate) type Ran = std::result::Result<Option<&'static str>, prost::DecodeError>;

type EachKey<'a> = &'a mut dyn FnMut(&'static str, &[u8]);
type Hint<M> = Box<dyn Fn(&M, &mut Vec<u8>, EachKey) + Send + Sync>;
type Step<M> = Box<dyn Fn(&Tx, &mut M) -> Result<()> + Send + Sync>;
type Handler<M> = Box<dyn Fn(&mut Tx, M, &mut Vec<u8>) -> Result<Option<&'static str>> + Send + Sync>;

struct Pipeline<M> {
    hints: Vec<Hint<M>>,
    steps: Vec<Step<M>>,
    handler: Option<Handler<M>>,
}

impl<M: Message> Route for Pipeline<M> {
    fn input(&self) -> &'static str {
        M::NAME
    }

    fn has_handler(&self) -> bool {
        self.handler.is_some()
    }

    fn keys(&self, payload: &[u8], buffer: &mut Vec<u8>, each: EachKey) {
        if !self.hints.is_empty()
            && let Ok(input) = M::decode(payload)
        {
            self.hints.iter().for_each(|hint| hint(&input, buffer, each));
        }
    }

    fn run(&self, tx: &mut Tx, payload: &[u8], reply: &mut Vec<u8>) -> Result<Ran> {
        let mut input = match M::decode(payload) {
            Ok(input) => input,
            Err(error) => return Ok(Err(error)),
        };
        self.steps.iter().try_for_each(|step| step(tx, &mut input))?;
        self.handler.as_ref().expect("only routes with a handler are run")(tx, input, reply).map(Ok)
    }
}
