//! One copy of the log: how far it reaches, and the schemas that it was written under.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use prost::Message;
use twinlog_client::Codec;
use twinlog_proto::{Catalog, Denial, DenialKind, system::CATALOG};
use twinlog_txlog::{Archive, Folder, Place};

use crate::{Index, Result, index::Wanted, state, unreadable, walk::Walk};

/// Says, with an error, that an answer is no longer wanted.
pub(crate) type Check = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// The transactions that a node's folder holds.
#[derive(Clone)]
pub struct History {
    pub(crate) path: PathBuf,
    index: Option<Index>,
    pub(crate) first: u64,
    pub(crate) last: u64,
    /// In a stopped node's folder, the transactions after this one may not have committed.
    pub(crate) committed: u64,
    /// What a start of the node would cut off.
    pub(crate) tail: Option<Place>,
    pub(crate) check: Check,
    /// The free space that the node needs.
    pub(crate) disk_bytes_min: u64,
    schemas: Arc<OnceLock<Result<Schemas>>>,
}

/// The latest catalog, and a codec for each earlier schema and for the latest.
struct Schemas(Catalog, Vec<OnceLock<Result<Codec>>>);

pub(crate) fn open_archive(path: &Path) -> Result<Archive<Folder>> {
    Archive::open(Folder::read_only(path))
        .map_err(|error| unreadable(format_args!("{}: {error}", path.display())))
}

impl History {
    /// The log of a running node, as far as it knows it to be committed.
    pub fn of_running(path: &Path, index: Option<Index>, committed: u64) -> Result<History> {
        let archive = open_archive(path)?;
        let state = archive.manifest().state.clone().unwrap_or_default();
        if state.members.iter().any(|member| member.witness && member.name == state.name) {
            return Err(DenialKind::Invalid.because(format!("{} is a witness, and has no log", state.name)));
        }
        Ok(History {
            path: path.into(),
            index,
            first: archive.base().index + 1,
            last: committed,
            committed,
            tail: None,
            disk_bytes_min: 0,
            check: Arc::new(|| Ok(())),
            schemas: Arc::default(),
        })
    }

    /// All that a stopped node's folder holds.
    pub fn of_stopped(path: &Path) -> Result<History> {
        if !["manifest-1", "manifest-2"].iter().any(|file| path.join(file).exists()) {
            return Err(DenialKind::Invalid.because(format!("{} is no node's data folder", path.display())));
        }
        let mut archive = open_archive(path)?;
        let (last, tail) = archive.end().map_err(unreadable)?;
        let committed = archive.manifest().state.as_ref().map_or(0, |state| state.commit);
        let index = Index::open_existing(path, archive.manifest().salt);
        Ok(History { last, tail, ..History::of_running(path, index, committed)? })
    }

    /// Gives up an answer once `check` returns an error.
    pub fn checked_by(self, check: impl Fn() -> Result<()> + Send + Sync + 'static) -> History {
        let earlier = self.check.clone();
        History { check: Arc::new(move || earlier().and_then(|()| check())), ..self }
    }

    pub(crate) fn doubt(&self) -> Option<String> {
        let (first, last) = (self.committed + 1, self.last);
        (first <= last).then(|| {
            format!("transactions {first} to {last} are included, but this node had not saved whether they committed")
        })
    }

    /// Its first transaction to its last.
    pub fn all(&self) -> RangeInclusive<u64> {
        self.first..=self.last
    }

    fn reach(&self) -> String {
        format!("the log holds {} to {}", self.first, self.last)
    }

    /// What to say of an answer that older transactions could have added to.
    pub(crate) fn shortfall(&self) -> Option<String> {
        (self.first > 1)
            .then(|| format!("retention has removed transactions 1 to {}; {}", self.first - 1, self.reach()))
    }

    pub(crate) fn gone(&self, what: &str) -> Denial {
        DenialKind::Gone.because(format!("{what}: {}", self.shortfall().unwrap_or_default()))
    }

    pub(crate) fn check_has(&self, txn: u64) -> Result<()> {
        match self.all().contains(&txn) {
            true => Ok(()),
            false if (1..self.first).contains(&txn) => Err(self.gone(&format!("transaction {txn} is gone"))),
            false => {
                Err(DenialKind::NotFound.because(format!("there is no transaction {txn}; {}", self.reach())))
            }
        }
    }

    /// The stretches of `range` that may hold what is wanted.
    pub(crate) fn spans(&self, range: RangeInclusive<u64>, wanted: &Wanted) -> Vec<RangeInclusive<u64>> {
        let range = *range.start().max(&self.first)..=*range.end().min(&self.last);
        self.index.as_ref().map_or_else(|| vec![range.clone()], |index| index.narrow(range.clone(), wanted))
    }

    /// The transactions of `range` that may hold what is wanted.
    pub(crate) fn walk(&self, range: RangeInclusive<u64>, wanted: &Wanted) -> Result<Walk> {
        let mut walk = Walk::new(self)?;
        walk.seek(self.spans(range, wanted));
        Ok(walk)
    }

    /// The first transaction whose time `is_late`, or the one after the last. Time never goes back.
    pub(crate) fn first_at(&self, is_late: impl Fn(u64) -> bool) -> Result<u64> {
        let (mut walk, mut low, mut high) = (Walk::new(self)?, self.first, self.last + 1);
        while low < high {
            let middle = low.midpoint(high);
            walk.seek(vec![middle..=high - 1]);
            // A leader's first entry has no time, and goes with the transaction after it.
            let time = walk
                .find_map(|txn| txn.map(|txn| txn.totals.map(|totals| totals.time)).transpose())
                .transpose()?;
            if time.is_none_or(&is_late) { high = middle } else { low = middle + 1 }
        }
        Ok(low)
    }

    /// The latest catalog. Its ids hold for every transaction.
    pub(crate) fn catalog(&self) -> Result<&Catalog> {
        Ok(&self.schemas()?.0)
    }

    /// The codec for a transaction's messages.
    pub(crate) fn codec(&self, txn: u64) -> Result<&Codec> {
        let Schemas(catalog, codecs) = self.schemas()?;
        let place = catalog.earlier.partition_point(|schema| schema.last_txn < txn);
        let codec = codecs[place].get_or_init(|| Codec::new(catalog.as_of(txn)).map_err(unreadable));
        codec.as_ref().map_err(Clone::clone)
    }

    fn schemas(&self) -> Result<&Schemas> {
        let read = || {
            let row = state::rows_at(self, self.last, &Wanted::Row(CATALOG.id, &[]))?.pop();
            let catalog = row
                .map_or(Ok(Catalog::initial()), |(_, row)| Catalog::decode(&row[..]))
                .map_err(unreadable)?;
            let codecs = vec![OnceLock::new(); catalog.earlier.len() + 1];
            Ok(Schemas(catalog, codecs))
        };
        self.schemas.get_or_init(read).as_ref().map_err(Clone::clone)
    }
}
