//! The index: for each block of a few megabytes of log, which inputs it mentions and which rows it may write.
//!
//! It can only rule blocks out. A stretch of the log whose record is missing or fails its checksum is read, so
//! no damage to the index can change an answer.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    ops::RangeInclusive,
    os::unix::fs::DirBuilderExt,
    panic::catch_unwind,
    path::{Path, PathBuf},
};

use prost::Message;
use twinlog_proto::{Catalog, InputId, Op, packed::Packed, system::DUE};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    Result,
    filter::Filter,
    txn::{Txn, held_by},
};

const FOLDER: &str = "index";
/// The first byte of every value. One of another version is as good as missing.
const VERSION: u8 = 1;
const BLOCK_BYTES: usize = 3 << 20;
const CACHE_BYTES: u64 = 4 << 20;

/// What a question is looking for.
pub(crate) enum Wanted<'a> {
    All,
    /// Any mention of these numbers of a source.
    Inputs(&'a str, RangeInclusive<u64>),
    /// Any write to these tables.
    Tables(&'a [u32]),
    /// Any write to the row with this key. Of `$due`, only a delete.
    Row(u32, &'a [u8]),
}

/// The index of one node's log. It is cheap to clone.
#[derive(Clone)]
pub struct Index {
    /// By their first transaction.
    blocks: sled::Db,
    /// Each block's filter is a file here. In sled, values that large take several times their size in memory.
    filters: PathBuf,
    /// The log's, so that the index of another log fails every checksum.
    salt: u64,
    own_tables: u32,
}

#[derive(Message)]
struct Block {
    #[prost(uint64, tag = 1)]
    last_txn: u64,
    /// The lowest and the highest number that it mentions of each source.
    #[prost(btree_map = "string, message", tag = 2)]
    sources: BTreeMap<String, Seqs>,
    /// A bit for each table that it writes. The last stands for all higher ones too.
    #[prost(uint64, tag = 3)]
    tables: u64,
}

#[derive(PartialEq, Message)]
struct Seqs {
    #[prost(uint64, tag = 1)]
    low: u64,
    #[prost(uint64, tag = 2)]
    high: u64,
}

/// The block that is being gathered.
pub(crate) struct OpenBlock {
    first_txn: u64,
    bytes: usize,
    block: Block,
    filter: Filter,
}

fn bit_of(table: u32) -> u64 {
    1 << table.min(63)
}

impl OpenBlock {
    pub fn new(first_txn: u64) -> OpenBlock {
        let block = Block { last_txn: first_txn - 1, ..Block::default() };
        OpenBlock { first_txn, bytes: 0, block, filter: Filter::new() }
    }

    pub fn next_txn(&self) -> u64 {
        self.block.last_txn + 1
    }

    fn mention(&mut self, source: &str, low: u64, high: u64) {
        let seqs = self.block.sources.entry(source.into()).or_insert(Seqs { low, high });
        (seqs.low, seqs.high) = (seqs.low.min(low), seqs.high.max(high));
    }
}

impl Index {
    /// Opens the index in a node's folder. One that is missing or does not open is begun anew.
    pub fn open(data: &Path, salt: u64) -> std::io::Result<Index> {
        Index::open_existing(data, salt).map_or_else(|| Index::begin(data, salt), Ok)
    }

    pub(crate) fn begin(data: &Path, salt: u64) -> std::io::Result<Index> {
        fs::remove_dir_all(data.join(FOLDER)).ok();
        DirBuilder::new().mode(0o700).create(data.join(FOLDER))?;
        Ok(Index::start(data, salt)?)
    }

    pub(crate) fn open_existing(data: &Path, salt: u64) -> Option<Index> {
        data.join(FOLDER).is_dir().then(|| catch_unwind(|| Index::start(data, salt)).ok()?.ok())?
    }

    fn start(data: &Path, salt: u64) -> sled::Result<Index> {
        let (path, own_tables) = (data.join(FOLDER), Catalog::initial().tables.len() as u32);
        let blocks =
            sled::Config::new().path(&path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
        Ok(Index { blocks, filters: path.join("filters"), salt, own_tables })
    }

    fn filter_file(&self, first_txn: u64) -> PathBuf {
        self.filters.join(first_txn.to_string())
    }

    fn store(&self, OpenBlock { first_txn, block, filter, .. }: OpenBlock) -> sled::Result<()> {
        fs::create_dir_all(&self.filters)?;
        fs::write(self.filter_file(first_txn), self.seal(first_txn, block.last_txn, &filter.into_bytes()))?;
        self.blocks.insert(first_txn.to_be_bytes(), self.seal(first_txn, 0, &block.encode_to_vec())).map(drop)
    }

    fn has_filter_for(&self, table: u32) -> bool {
        table >= self.own_tables || table == DUE.id
    }

    /// Adds the next transaction to a block, and stores the block once it is full.
    pub(crate) fn add(&self, open: &mut OpenBlock, txn: &Txn) -> Result<()> {
        let mut run: Option<(&str, u64, u64)> = None;
        let mut tables = 0;
        for op in Op::all(&txn.ops) {
            match (op.map_err(crate::unreadable)?, &mut run) {
                (Op::Source { name, first_seq }, run) => {
                    run.replace((name, first_seq, first_seq))
                        .inspect(|(name, low, high)| open.mention(name, *low, *high));
                }
                (Op::Outcome { .. }, Some((_, _, high))) => *high = high.saturating_add(1),
                (op, _) if let Some((table, key, value)) = op.as_write() => {
                    tables |= bit_of(table);
                    if table >= self.own_tables || table == DUE.id && value.is_none() {
                        open.filter.insert(table, key);
                    } else if let Some(InputId { source, seq }) = held_by(op) {
                        open.mention(&source, seq, seq);
                    }
                }
                (Op::Failure(failure), _) => {
                    // A failure begins with the fields of its input's id.
                    let InputId { source, seq } = InputId::decode(failure).map_err(crate::unreadable)?;
                    open.mention(&source, seq, seq);
                }
                _ => {}
            }
        }
        run.inspect(|(name, low, high)| open.mention(name, *low, *high));
        (open.block.last_txn, open.block.tables) = (txn.number, open.block.tables | tables);
        open.bytes += txn.payload.len();
        if open.bytes >= BLOCK_BYTES {
            self.store(std::mem::replace(open, OpenBlock::new(txn.number + 1))).map_err(crate::unreadable)?;
        }
        Ok(())
    }

    fn checksum(&self, first_txn: u64, last_txn: u64, bytes: &[u8]) -> [u8; 8] {
        xxh3_64_with_seed(bytes, self.salt ^ first_txn ^ last_txn.rotate_left(32)).to_le_bytes()
    }

    fn seal(&self, first_txn: u64, last_txn: u64, bytes: &[u8]) -> Vec<u8> {
        [&[VERSION], &self.checksum(first_txn, last_txn, bytes)[..], bytes].concat()
    }

    fn unseal<'a>(&self, first_txn: u64, last_txn: u64, value: &'a [u8]) -> Option<&'a [u8]> {
        let (checksum, bytes) = value.strip_prefix(&[VERSION])?.split_first_chunk()?;
        (*checksum == self.checksum(first_txn, last_txn, bytes)).then_some(bytes)
    }

    /// The sound blocks from the one that may hold `txn` on, each with its first transaction.
    fn blocks_from(&self, txn: u64) -> impl Iterator<Item = (u64, Block)> {
        let start =
            self.blocks.get_lt(txn.saturating_add(1).to_be_bytes()).ok().flatten().map(|(key, _)| key);
        self.blocks.range(start.unwrap_or_default()..).map_while(std::result::Result::ok).filter_map(
            |(key, value)| {
                let first_txn = u64::from_be_bytes(key[..].try_into().ok()?);
                Some((first_txn, Block::decode(self.unseal(first_txn, 0, &value)?).ok()?))
            },
        )
    }

    fn with_filter<T>(&self, first_txn: u64, block: &Block, look: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let value = fs::read(self.filter_file(first_txn)).ok()?;
        self.unseal(first_txn, block.last_txn, &value).map(look)
    }

    /// `range`, less the blocks that do not have what is wanted.
    pub(crate) fn narrow(&self, range: RangeInclusive<u64>, wanted: &Wanted) -> Vec<RangeInclusive<u64>> {
        let (mut spans, mut next, last) = (Vec::new(), *range.start(), *range.end());
        let blocks = (!matches!(wanted, Wanted::All)).then(|| self.blocks_from(next)).into_iter().flatten();
        for (first_txn, block) in blocks.take_while(|(first_txn, _)| *first_txn <= last) {
            let may_have = match *wanted {
                Wanted::All => true,
                Wanted::Inputs(source, ref wanted) => block
                    .sources
                    .get(source)
                    .is_some_and(|seqs| seqs.low <= *wanted.end() && *wanted.start() <= seqs.high),
                Wanted::Tables(tables) => tables.iter().any(|table| block.tables & bit_of(*table) != 0),
                Wanted::Row(table, key) => {
                    let in_filter =
                        || self.with_filter(first_txn, &block, |filter| Filter::may_have(filter, table, key));
                    block.tables & bit_of(table) != 0
                        && (!self.has_filter_for(table) || in_filter() != Some(false))
                }
            };
            if !may_have && block.last_txn >= next {
                spans.extend((next < first_txn).then(|| next..=first_txn - 1));
                next = block.last_txn + 1;
            }
        }
        spans.push(next..=last);
        spans
    }

    /// Drops all that follows the first flaw or gap after `first_kept`, and returns where indexing is to go on.
    pub(crate) fn repair(&self, first_kept: u64) -> sled::Result<u64> {
        let mut next = first_kept;
        for (first_txn, block) in self.blocks_from(first_kept) {
            if first_txn > next || self.with_filter(first_txn, &block, |_| ()).is_none() {
                break;
            }
            next = next.max(block.last_txn + 1);
        }
        self.remove(next..=u64::MAX).map(|()| next)
    }

    /// Drops the blocks that end before `first_kept`, and writes the others out.
    pub(crate) fn trim(&self, first_kept: u64) -> sled::Result<()> {
        let kept = self.blocks_from(first_kept).find(|(_, block)| block.last_txn >= first_kept);
        self.remove(0..=kept.map_or(first_kept, |(first_txn, _)| first_txn.min(first_kept)) - 1)?;
        self.blocks.flush().map(drop)
    }

    fn remove(&self, firsts: RangeInclusive<u64>) -> sled::Result<()> {
        let keys = firsts.start().to_be_bytes()..=firsts.end().to_be_bytes();
        for key in self.blocks.range(keys).keys() {
            let key = key?;
            key[..]
                .try_into()
                .map(|first_txn| fs::remove_file(self.filter_file(u64::from_be_bytes(first_txn))))
                .ok();
            self.blocks.remove(key)?;
        }
        Ok(())
    }
}
