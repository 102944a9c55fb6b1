//! The rows of all tables, with an undo log and with scans that see one moment.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::{Bound, Range},
};

use twinlog_proto::{Op, packed::Packed};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    Caller,
    row::{Row, SortKey},
    shard::Shard,
};

/// So many rows no longer fit in a processor's own cache.
const LARGE_ROWS: usize = 1 << 16;

/// Where a key belongs. A scan passes spots in their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Spot {
    shard: usize,
    hash: u32,
}

/// A place in the undo log.
#[derive(Debug, Clone, Copy)]
pub(crate) struct UndoMark(usize);

pub(crate) struct Store {
    seed: u64,
    shards_per_table: usize,
    /// The first table's shards, then the second's, and so on.
    shards: Vec<Shard>,
    rows: usize,
    /// The keys of each sorted table.
    orders: Vec<Option<BTreeSet<SortKey>>>,
    undo: VecDeque<Before>,
    /// How many changes have left the front of `undo`.
    forgotten: usize,
    /// Each scan begins a new era, so a row of an earlier era is as the scan should see it.
    era: u32,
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
    era: u32,
    /// The part yet to come.
    spots: Range<Spot>,
    /// The rows that were changed before the walk reached them, as they had been, with their tables.
    rescued: Vec<(u32, Row)>,
}

impl Store {
    pub fn new(seed: u64, shards_per_table: usize) -> Store {
        assert!(shards_per_table.is_power_of_two());
        Store {
            seed,
            shards_per_table,
            shards: Vec::new(),
            rows: 0,
            orders: Vec::new(),
            undo: VecDeque::new(),
            forgotten: 0,
            era: 0,
            scans: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn locate(&self, table: u32, key: &[u8]) -> Spot {
        let hash = xxh3_64_with_seed(key, self.seed);
        let shard = self.shards_of(table).start + ((hash >> 32) as usize & (self.shards_per_table - 1));
        Spot { shard, hash: hash as u32 | 1 }
    }

    #[inline]
    fn shards_of(&self, table: u32) -> Range<usize> {
        let start = table as usize * self.shards_per_table;
        start..start + self.shards_per_table
    }

    #[inline(always)]
    pub fn get(&self, table: u32, key: &[u8]) -> Option<&[u8]> {
        let Spot { shard, hash } = self.locate(table, key);
        let shard = self.shards.get(shard)?;
        Some(shard.at(shard.find(hash, key)?).row.value())
    }

    pub fn is_large(&self) -> bool {
        self.rows > LARGE_ROWS
    }

    /// Starts to pull rows into the processor's cache. Their misses overlap only if nothing comes between.
    #[inline]
    pub fn prefetch(&self, spots: impl IntoIterator<Item = Spot>) {
        for Spot { shard, hash } in spots {
            self.shards.get(shard).inspect(|shard| shard.prefetch(hash));
        }
    }

    /// The keys and values of a table, in no order.
    pub fn rows(&self, table: u32) -> impl Iterator<Item = (&[u8], &[u8])> {
        let shards = self.shards.get(self.shards_of(table)).into_iter().flatten();
        shards.flat_map(Shard::iter).map(|slot| slot.row.parts())
    }

    /// Keeps a table's keys in order from now on.
    pub fn sort(&mut self, table: u32) {
        self.orders.resize_with(self.orders.len().max(table as usize + 1), || None);
        if self.orders[table as usize].is_none() {
            self.orders[table as usize] = Some(self.rows(table).map(|(key, _)| SortKey::new(key)).collect());
        }
    }

    /// The keys of a sorted table.
    #[inline]
    pub fn keys(&self, table: u32) -> &BTreeSet<SortKey> {
        self.orders[table as usize].as_ref().expect("the table is sorted")
    }

    /// The rows of a sorted table between two keys. There are none if the end lies before the start.
    pub fn range<'a>(
        &'a self,
        table: u32,
        (start, end): (Bound<&[u8]>, Bound<&[u8]>),
    ) -> impl DoubleEndedIterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        let is_empty = match (start, end) {
            (Bound::Included(start), Bound::Included(end)) => start > end,
            (
                Bound::Included(start) | Bound::Excluded(start),
                Bound::Included(end) | Bound::Excluded(end),
            ) => start >= end,
            _ => false,
        };
        let keys = (!is_empty).then(|| self.keys(table).range::<[u8], _>((start, end))).into_iter().flatten();
        keys.map(move |key| (key.bytes(), self.get(table, key.bytes()).expect("every key has its row")))
    }

    fn order_of(&mut self, table: u32) -> Option<&mut BTreeSet<SortKey>> {
        self.orders.get_mut(table as usize)?.as_mut()
    }

    /// Writes or removes a row for good, and returns the one that was there.
    #[inline(always)]
    pub fn set(&mut self, spot: Spot, table: u32, key: &[u8], value: Option<&[u8]>) -> Option<Row> {
        let Some(place) = self.shards.get(spot.shard).and_then(|shard| shard.find(spot.hash, key)) else {
            value.into_iter().for_each(|value| self.insert(spot, table, Row::new(key, value)));
            return None;
        };
        let slot = self.shards[spot.shard].at_mut(place);
        if slot.era != self.era {
            let has_yet_to_see = |scan: &&mut Scan| slot.era < scan.era && scan.spots.contains(&spot);
            for scan in self.scans.iter_mut().filter(has_yet_to_see) {
                scan.rescued.push((table, slot.row.clone()));
            }
            slot.era = self.era;
        }
        Some(match value {
            Some(value) => slot.row.replace(value),
            None => self.remove(spot, table, place),
        })
    }

    fn remove(&mut self, spot: Spot, table: u32, place: usize) -> Row {
        let row = self.shards[spot.shard].remove(place).row;
        self.order_of(table).map(|order| order.remove(row.key()));
        self.rows -= 1;
        row
    }

    fn insert(&mut self, spot: Spot, table: u32, row: Row) {
        if spot.shard >= self.shards.len() {
            self.shards.resize_with(self.shards_of(table).end, Shard::default);
        }
        self.order_of(table).map(|order| order.insert(SortKey::new(row.key())));
        self.rows += 1;
        self.shards[spot.shard].insert(spot.hash, self.era, row);
    }

    /// Writes or removes a row so that it can be undone.
    #[inline(always)]
    pub fn change(&mut self, table: u32, key: &[u8], value: Option<&[u8]>) {
        match self.set(self.locate(table, key), table, key, value) {
            Some(row) => self.undo.push_back(Before { table, existed: true, row }),
            None => self.undo.push_back(Before { table, existed: false, row: Row::new(key, &[]) }),
        }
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
            self.set(self.locate(table, row.key()), table, row.key(), existed.then(|| row.value()));
        }
    }

    /// Makes the changes before `mark` final.
    pub fn forget_to(&mut self, mark: UndoMark) {
        self.undo.drain(..mark.0 - self.forgotten);
        self.forgotten = mark.0;
    }

    /// Begins a scan of one table, or of all, as they are now.
    pub fn start_scan(&mut self, caller: Caller, table: Option<u32>) {
        self.end_scan(caller);
        if self.scans.is_empty() && self.era > u32::MAX / 2 {
            self.shards.iter_mut().for_each(Shard::forget_eras);
            self.era = 0;
        }
        self.era += 1;
        let shards = table.map_or(0..self.shards.len(), |table| self.shards_of(table));
        let spots =
            Spot { shard: shards.start, hash: 0 }..Spot { shard: shards.end.min(self.shards.len()), hash: 0 };
        self.scans.push(Scan { caller, era: self.era, spots, rescued: Vec::new() });
    }

    /// The scan's next rows, as puts, and whether they are its last.
    pub fn continue_scan(&mut self, caller: Caller, bytes: usize) -> (Vec<u8>, bool) {
        let scan = self.scans.iter_mut().find(|scan| scan.caller == caller).expect("the scan has begun");
        let put =
            |table, row: &Row, out: &mut _| Op::Put { table, key: row.key(), value: row.value() }.pack(out);
        let mut puts = Vec::new();
        while puts.len() < bytes {
            if let Some((table, row)) = scan.rescued.pop() {
                put(table, &row, &mut puts);
            } else if let Spot { shard, hash } = scan.spots.start
                && !scan.spots.is_empty()
            {
                let (table, (last, slots)) =
                    (shard / self.shards_per_table, self.shards[shard].stretch(hash));
                slots
                    .filter(|slot| slot.era < scan.era)
                    .for_each(|slot| put(table as u32, &slot.row, &mut puts));
                let (hash, has_ended) = last.overflowing_add(1);
                scan.spots.start = Spot { shard: shard + usize::from(has_ended), hash };
            } else {
                break;
            }
        }
        (puts, scan.spots.is_empty() && scan.rescued.is_empty())
    }

    pub fn end_scan(&mut self, caller: Caller) {
        self.scans.retain(|scan| scan.caller != caller);
    }
}

#[cfg(test)]
mod tests;
