//! What a handler works with.

use std::{
    marker::PhantomData,
    time::{Duration, SystemTime},
};

use twinlog_proto::{Message, key::Key};

use crate::{Result, schema::Schema, state::State};

/// A table of rows of type `V`, by keys of type `K`. Declare it with [`App::table`](crate::App::table).
pub struct Table<K, V> {
    pub(crate) name: &'static str,
    row: PhantomData<fn() -> (K, V)>,
}

/// A numbered stream of outputs. Declare it with [`App::channel`](crate::App::channel).
pub struct Channel<M> {
    pub(crate) name: &'static str,
    message: PhantomData<fn() -> M>,
}

impl<K, V> Table<K, V> {
    /// The table of this name.
    pub const fn new(name: &'static str) -> Self {
        Table { name, row: PhantomData }
    }

    /// The table's name.
    pub const fn name(self) -> &'static str {
        self.name
    }
}

impl<M> Channel<M> {
    /// The channel of this name.
    pub const fn new(name: &'static str) -> Self {
        Channel { name, message: PhantomData }
    }

    /// The channel's name.
    pub const fn name(self) -> &'static str {
        self.name
    }
}

impl<K, V> Copy for Table<K, V> {}

impl<K, V> Clone for Table<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Channel<M> {}

impl<M> Clone for Channel<M> {
    fn clone(&self) -> Self {
        *self
    }
}

/// One input's view of the state. All that is done through it commits together, or not at all.
///
/// Using a table or channel that the application did not declare panics, which fails the input.
pub struct Tx<'a> {
    pub(crate) state: &'a mut State,
    pub(crate) schema: &'a Schema,
    pub(crate) node: &'a str,
    pub(crate) source: &'a str,
    pub(crate) seq: u64,
    pub(crate) attempt: u64,
}

impl Tx<'_> {
    /// Reads a row. It fails only if the stored row does not decode as a `V`.
    #[inline]
    pub fn get<K: Key, V: Message>(&self, table: Table<K, V>, key: &K) -> Result<Option<V>> {
        Ok(self.state.get(self.schema.table(table.name), key)?)
    }

    /// Writes a row.
    #[inline]
    pub fn put<K: Key, V: Message>(&mut self, table: Table<K, V>, key: &K, value: &V) {
        self.state.put(self.schema.table(table.name), key, value);
    }

    /// Removes a row, if it is there.
    pub fn delete<K: Key, V: Message>(&mut self, table: Table<K, V>, key: &K) {
        self.state.delete(self.schema.table(table.name), key);
    }

    /// Sends an output. Subscribers see it once the input has committed.
    #[inline]
    pub fn send<M: Message>(&mut self, channel: Channel<M>, message: &M) {
        self.state.send(self.schema.channel(channel.name), self.schema.message(M::NAME), message);
    }

    /// The transaction's time. It never goes back, not even across a failover.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.state.totals.time)
    }

    /// The name of the input's source.
    pub fn source(&self) -> &str {
        self.source
    }

    /// The input's number within its source.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// 1, plus the number of failed attempts at this input that the log records.
    pub fn attempt(&self) -> u64 {
        self.attempt
    }

    /// The name of the node that is running the handler.
    pub fn node(&self) -> &str {
        self.node
    }
}
