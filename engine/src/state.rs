//! The replicated state, and the record of what the open transaction has done to it.

use std::cell::RefCell;

use prost::DecodeError;
use twinlog_proto::{
    Message, Op, Outcome, Totals, Transaction,
    key::Key,
    packed::{Malformed, Packed},
    system::SystemTable,
};

use crate::store::{Store, UndoMark};

/// Bounds what a transaction from elsewhere can make the store allocate.
const TABLES_MAX: u32 = 1024;
/// So many rows are on their way into the cache while a transaction is applied.
const PREFETCH_ROWS: usize = 64;

pub(crate) struct State {
    pub store: Store,
    pub totals: Totals,
    /// The open transaction's packed operations.
    pub ops: Vec<u8>,
    /// The channel of each output of the open transaction.
    sent: Vec<u32>,
    key: RefCell<Vec<u8>>,
}

/// A point in the open transaction to which it can be rolled back.
#[derive(Clone, Copy)]
pub(crate) struct Savepoint {
    undo: UndoMark,
    pub ops: usize,
    sent: usize,
}

impl State {
    pub fn new(store: Store) -> State {
        State { store, totals: Totals::default(), ops: Vec::new(), sent: Vec::new(), key: RefCell::default() }
    }

    /// Applies a committed transaction, or a piece of a snapshot. It runs no application code.
    pub fn apply(&mut self, transaction: Transaction) -> Result<(), Malformed> {
        let (mut ops, mut writes) = (Op::all(&transaction.ops), Vec::with_capacity(PREFETCH_ROWS));
        loop {
            while writes.len() < PREFETCH_ROWS
                && let Some(op) = ops.next()
            {
                let (table, key, value) = match op? {
                    Op::Put { table: table @ ..TABLES_MAX, key, value } => (table, key, Some(value)),
                    Op::Delete { table: table @ ..TABLES_MAX, key } => (table, key, None),
                    Op::Put { .. } | Op::Delete { .. } => return Err(Malformed),
                    _ => continue,
                };
                writes.push((self.store.locate(table, key), table, key, value));
            }
            if writes.is_empty() {
                break;
            }
            self.store.prefetch(writes.iter().map(|(spot, ..)| *spot));
            writes
                .drain(..)
                .for_each(|(spot, table, key, value)| drop(self.store.set(spot, table, key, value)));
        }
        transaction.totals.into_iter().for_each(|totals| self.totals = totals);
        Ok(())
    }

    #[inline]
    pub fn get<K: Key, V: Message>(&self, table: u32, key: &K) -> Result<Option<V>, DecodeError> {
        self.store.get(table, encode_key(&mut self.key.borrow_mut(), key)).map(V::decode).transpose()
    }

    #[inline]
    pub fn put<K: Key, V: Message>(&mut self, table: u32, key: &K, value: &V) {
        let (key, value) = Op::pack_put(&mut self.ops, table, key, value);
        self.store.change(table, key, Some(value));
    }

    pub fn delete<K: Key>(&mut self, table: u32, key: &K) {
        let key = encode_key(self.key.get_mut(), key);
        Op::Delete { table, key }.pack(&mut self.ops);
        self.store.change(table, key, None);
    }

    #[inline]
    pub fn send(&mut self, channel: u32, type_id: u32, message: &impl Message) {
        Op::pack_output(&mut self.ops, channel, type_id, message);
        *slot(&mut self.totals.channel_ends, channel as usize) += 1;
        self.sent.push(channel);
    }

    /// Ends the record of an input, and counts its outcome.
    #[inline]
    pub fn settle(&mut self, outcome: Outcome, reason: &str) {
        Op::Outcome { outcome, reason }.pack(&mut self.ops);
        *slot(&mut self.totals.outcomes, outcome as usize) += 1;
    }

    #[inline]
    pub fn record(&mut self, op: Op) {
        op.pack(&mut self.ops);
    }

    #[inline]
    pub fn savepoint(&self) -> Savepoint {
        Savepoint { undo: self.store.mark(), ops: self.ops.len(), sent: self.sent.len() }
    }

    /// Undoes the writes, outputs and records made since `savepoint`.
    pub fn roll_back(&mut self, savepoint: Savepoint) {
        self.store.undo_to(savepoint.undo);
        self.ops.truncate(savepoint.ops);
        for channel in self.sent.drain(savepoint.sent..) {
            self.totals.channel_ends[channel as usize] -= 1;
        }
    }

    /// Closes the open transaction, and returns it encoded.
    pub fn seal(&mut self) -> Vec<u8> {
        use prost::{Message, encoding};
        // The operations are appended as the message's last field, which saves copying them twice.
        let mut encoded =
            Transaction { totals: Some(self.totals.clone()), ..Transaction::default() }.encode_to_vec();
        encoded.reserve_exact(encoding::bytes::encoded_len(2, &self.ops));
        encoding::bytes::encode(2, &self.ops, &mut encoded);
        self.ops.clear();
        self.sent.clear();
        encoded
    }

    /// Reads a row of a system table.
    pub fn system<K: Key, V: Message>(&self, table: SystemTable<K, V>, key: &K) -> Option<V> {
        self.get(table.id, key).expect("the engine wrote this row")
    }

    /// All rows of a system table, in the order of their keys.
    pub fn system_rows<K: Key + Ord, V: Message>(&self, table: SystemTable<K, V>) -> Vec<(K, V)> {
        let decode = |(mut key, value)| K::decode(&mut key).ok().zip(V::decode(value).ok());
        let rows = self.store.rows(table.id).map(decode).collect::<Option<Vec<_>>>();
        let mut rows = rows.expect("the engine wrote these rows");
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        rows
    }

    /// Writes or removes a row of a system table.
    pub fn set_system<K: Key, V: Message>(&mut self, table: SystemTable<K, V>, key: &K, value: Option<&V>) {
        match value {
            Some(value) => self.put(table.id, key, value),
            None => self.delete(table.id, key),
        }
    }
}

#[inline]
pub(crate) fn encode_key<'a>(buffer: &'a mut Vec<u8>, key: &impl Key) -> &'a [u8] {
    buffer.clear();
    key.encode(buffer);
    buffer
}

#[inline]
fn slot(counters: &mut Vec<u64>, place: usize) -> &mut u64 {
    if place >= counters.len() {
        counters.resize(place + 1, 0);
    }
    &mut counters[place]
}
