//! The replicated state, and the record of what the open transaction has done to it.

use std::{
    cell::RefCell,
    ops::{Bound, RangeBounds},
};

use prost::DecodeError;
use twinlog_proto::{
    Catalog, Message, Op, Outcome, Totals, Transaction,
    key::Key,
    packed::{Malformed, Packed},
    system::{CATALOG, SystemTable},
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
    /// Whether a catalog has been applied since this was last cleared.
    pub has_new_catalog: bool,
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

/// Like a [`Savepoint`], for undoing whole inputs, whose outcomes have been counted.
pub(crate) struct Checkpoint(Savepoint, Totals);

impl State {
    pub fn new(store: Store) -> State {
        let mut state = State {
            store,
            totals: Totals::default(),
            ops: Vec::new(),
            has_new_catalog: false,
            sent: Vec::new(),
            key: RefCell::default(),
        };
        state.sort_tables(&Catalog::initial());
        state
    }

    pub fn sort_tables(&mut self, catalog: &Catalog) {
        let sorted = (0..TABLES_MAX).zip(&catalog.tables).filter(|(_, table)| table.sorted);
        sorted.for_each(|(id, _)| self.store.sort(id));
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
                // A backup keeps the order too, or it would have to sort its tables when it takes over.
                if table == CATALOG.id {
                    self.has_new_catalog = true;
                    self.sort_tables(
                        &prost::Message::decode(value.unwrap_or_default()).map_err(|_| Malformed)?,
                    );
                }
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

    /// The rows of a sorted table between two encoded keys.
    pub fn range<K: Key, V: Message>(
        &self,
        table: u32,
        (start, end): (Bound<Vec<u8>>, Bound<Vec<u8>>),
    ) -> impl DoubleEndedIterator<Item = Result<(K, V), Malformed>> + use<'_, K, V> {
        let bounds = (start.as_ref().map(Vec::as_slice), end.as_ref().map(Vec::as_slice));
        self.store.range(table, bounds).map(decode_row)
    }

    #[inline]
    pub fn put<K: Key, V: Message>(&mut self, table: u32, key: &K, value: &V) {
        let (key, value) = Op::pack_put(&mut self.ops, table, key, value);
        self.store.change(table, key, Some(value));
    }

    pub fn put_encoded(&mut self, table: u32, key: &[u8], value: &[u8]) {
        Op::Put { table, key, value }.pack(&mut self.ops);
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

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.savepoint(), self.totals.clone())
    }

    pub fn restore(&mut self, Checkpoint(savepoint, totals): Checkpoint) {
        self.roll_back(savepoint);
        self.totals = totals;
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
        let rows =
            self.store.rows(table.id).map(|row| decode_row::<K, V>(row).expect("the engine wrote this row"));
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        rows
    }

    /// Some rows of a sorted system table.
    pub fn system_range<K: Key, V: Message, R: RangeBounds<K>>(
        &self,
        table: SystemTable<K, V>,
        keys: R,
    ) -> impl DoubleEndedIterator<Item = (K, V)> + use<'_, K, V, R> {
        self.range(table.id, encode_bounds(keys)).map(|row| row.expect("the engine wrote this row"))
    }

    /// Removes a row of a system table and returns it. If there is none, it logs nothing.
    pub fn take_system<K: Key, V: Message>(&mut self, table: SystemTable<K, V>, key: &K) -> Option<V> {
        let id = table.id;
        self.system(table, key).inspect(|_| self.delete(id, key))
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

pub(crate) fn encode_bounds<K: Key>(keys: impl RangeBounds<K>) -> (Bound<Vec<u8>>, Bound<Vec<u8>>) {
    (keys.start_bound().map(K::to_bytes), keys.end_bound().map(K::to_bytes))
}

fn decode_row<K: Key, V: Message>((mut key, value): (&[u8], &[u8])) -> Result<(K, V), Malformed> {
    Ok((K::decode(&mut key)?, V::decode(value).map_err(|_| Malformed)?))
}

#[inline]
fn slot(counters: &mut Vec<u64>, place: usize) -> &mut u64 {
    if place >= counters.len() {
        counters.resize(place + 1, 0);
    }
    &mut counters[place]
}
