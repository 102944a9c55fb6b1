//! The rows of all tables, with an undo log and with scans that see one moment.

use std::{collections::VecDeque, hint::black_box, ops::Range};

use hashbrown::{HashTable, hash_table::Entry};
use twinlog_proto::{Op, packed::Packed};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Caller, row::Row};

/// About as many misses as a processor can wait for at once, with some to spare.
pub(crate) const PREFETCH_ROWS: usize = 64;
/// So many rows no longer fit in a processor's own cache.
const LARGE_ROWS: usize = 1 << 16;

/// Where a key belongs: its hash, and its shard.
pub(crate) type Spot = (u64, usize);

/// A place in the undo log.
#[derive(Debug, Clone, Copy)]
pub(crate) struct UndoMark(usize);

pub(crate) struct Store {
    seed: u64,
    shards_per_table: usize,
    /// The first table's shards, then the second's, and so on.
    shards: Vec<HashTable<Row>>,
    rows: usize,
    undo: VecDeque<Before>,
    /// How many changes have left the front of `undo`.
    forgotten: usize,
    scans: Vec<Scan>,
}

/// What a row was before a change. If there was none, `row` holds just the key.
struct Before {
    table: u32,
    existed: bool,
    row: Row,
}

/// A walk over some shards as they were when it began.
struct Scan {
    caller: Caller,
    shards: Range<usize>,
    /// For each shard yet to come, the last first: the rows that have changed since the scan began.
    changed: Vec<HashTable<Before>>,
}

impl Store {
    pub fn new(seed: u64, shards_per_table: usize) -> Store {
        assert!(shards_per_table.is_power_of_two());
        Store {
            seed,
            shards_per_table,
            shards: Vec::new(),
            rows: 0,
            undo: VecDeque::new(),
            forgotten: 0,
            scans: Vec::new(),
        }
    }

    /// The shard is chosen by bits of the hash that the hash table does not use.
    #[inline]
    pub fn locate(&self, table: u32, key: &[u8]) -> Spot {
        let hash = xxh3_64_with_seed(key, self.seed);
        (hash, self.shards_of(table).start + ((hash >> 32) as usize & (self.shards_per_table - 1)))
    }

    #[inline]
    fn shards_of(&self, table: u32) -> Range<usize> {
        let start = table as usize * self.shards_per_table;
        start..start + self.shards_per_table
    }

    #[inline]
    pub fn get(&self, table: u32, key: &[u8]) -> Option<&[u8]> {
        let (hash, shard) = self.locate(table, key);
        self.shards.get(shard)?.find(hash, |row| row.has_key(key)).map(Row::value)
    }

    pub fn is_large(&self) -> bool {
        self.rows > LARGE_ROWS
    }

    /// Pulls rows into the processor's cache. Each loop's reads are independent, so their misses overlap.
    pub fn prefetch(&self, spots: Vec<Spot>) {
        let candidate = |(hash, shard): Spot| self.shards.get(shard)?.iter_hash(hash).next();
        let rows: Vec<_> = spots.into_iter().map(candidate).collect();
        black_box(rows.iter().flatten().filter(|row| matches!(row, Row::Inline { .. })).count());
    }

    /// The keys and values of a table, in no order.
    pub fn rows(&self, table: u32) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.shards.get(self.shards_of(table)).into_iter().flatten().flatten().map(Row::parts)
    }

    /// Writes or removes a row for good, and returns the one that was there.
    #[inline]
    pub fn set(&mut self, table: u32, key: &[u8], value: Option<&[u8]>) -> Option<Row> {
        let (hash, shard) = self.locate(table, key);
        if shard >= self.shards.len() {
            self.shards.resize_with(self.shards_of(table).end, HashTable::new);
        }
        let seed = self.seed;
        let entry =
            self.shards[shard].entry(hash, |row| row.has_key(key), |row| xxh3_64_with_seed(row.key(), seed));
        let old = match (entry, value) {
            (Entry::Occupied(mut entry), Some(value)) => {
                Some(std::mem::replace(entry.get_mut(), Row::new(key, value)))
            }
            (Entry::Occupied(entry), None) => Some(entry.remove().0),
            (Entry::Vacant(entry), value) => {
                value.map(|value| entry.insert(Row::new(key, value)));
                None
            }
        };
        self.rows = self.rows + usize::from(value.is_some()) - usize::from(old.is_some());
        for scan in self.scans.iter_mut().filter(|scan| scan.shards.contains(&shard)) {
            let rehash = |before: &Before| xxh3_64_with_seed(before.row.key(), seed);
            let entry = scan.changed[scan.shards.end - 1 - shard].entry(
                hash,
                |before| before.row.key() == key,
                rehash,
            );
            let row = || Row::new(key, old.as_ref().map_or(&[], Row::value));
            entry.or_insert_with(|| Before { table, existed: old.is_some(), row: row() });
        }
        old
    }

    /// Writes or removes a row so that it can be undone.
    #[inline]
    pub fn change(&mut self, table: u32, key: &[u8], value: Option<&[u8]>) {
        let old = self.set(table, key, value);
        self.undo.push_back(Before {
            table,
            existed: old.is_some(),
            row: old.unwrap_or_else(|| Row::new(key, &[])),
        });
    }

    #[inline]
    pub fn mark(&self) -> UndoMark {
        UndoMark(self.forgotten + self.undo.len())
    }

    /// Undoes the changes made since `mark`.
    pub fn undo_to(&mut self, mark: UndoMark) {
        while self.mark().0 > mark.0 {
            let Before { table, existed, row } =
                self.undo.pop_back().expect("committed changes are not undone");
            self.set(table, row.key(), existed.then(|| row.value()));
        }
    }

    /// Makes the changes before `mark` final.
    pub fn forget_to(&mut self, mark: UndoMark) {
        self.undo.drain(..mark.0 - self.forgotten);
        self.forgotten = mark.0;
    }

    /// Begins a scan of one table, or of all, as they are now.
    pub fn start_scan(&mut self, caller: Caller, table: Option<u32>) {
        let shards = table.map_or(0..self.shards.len(), |table| self.shards_of(table));
        let changed = shards.clone().map(|_| HashTable::new()).collect();
        self.end_scan(caller);
        self.scans.push(Scan { caller, shards, changed });
    }

    /// The scan's next rows, as puts, and whether they are its last.
    pub fn continue_scan(&mut self, caller: Caller, bytes: usize) -> (Vec<u8>, bool) {
        let scan = self.scans.iter_mut().find(|scan| scan.caller == caller).expect("the scan has begun");
        let mut puts = Vec::new();
        while puts.len() < bytes
            && let Some((shard, changed)) = scan.shards.next().zip(scan.changed.pop())
        {
            let unchanged = |row: &&Row| {
                changed.is_empty()
                    || changed
                        .find(xxh3_64_with_seed(row.key(), self.seed), |before| before.row.key() == row.key())
                        .is_none()
            };
            let old = changed.iter().filter(|before| before.existed).map(|before| &before.row);
            for row in self.shards.get(shard).into_iter().flatten().filter(unchanged).chain(old) {
                Op::Put { table: (shard / self.shards_per_table) as u32, key: row.key(), value: row.value() }
                    .pack(&mut puts);
            }
        }
        (puts, scan.shards.is_empty())
    }

    pub fn end_scan(&mut self, caller: Caller) {
        self.scans.retain(|scan| scan.caller != caller);
    }
}
