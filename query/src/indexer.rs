//! Keeping the index and the past snapshots up to date, beside a running node and never in its way.

use std::{
    collections::VecDeque,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use twinlog_proto::Entry;
use twinlog_txlog::{Disk, Folder, SNAPSHOT_FILE, past_snapshot, past_snapshots};

use crate::{
    History, Index, Result,
    history::open_archive,
    index::{OpenBlock, Wanted},
    txn::Txn,
    unreadable,
};

/// Beyond this, entries are left to be read from the disk.
const TAP_BYTES_MAX: usize = 32 << 20;
const PAST_SNAPSHOTS_MAX: usize = 16;
/// The name that a snapshot has while it is being found out which one it is.
const LINKING: &str = "snapshot.linking";

/// What a running node shares with its indexer and with those who answer questions.
#[derive(Default)]
pub struct Tap {
    /// The node's log is committed and synced up to this transaction.
    pub committed: AtomicU64,
    /// Whether the node is a primary whose backup answers the questions. It then indexes nothing.
    pub has_backup: AtomicBool,
    /// Whether the disk is short of room, so that past snapshots must go.
    pub is_disk_low: AtomicBool,
    entries: Mutex<(usize, VecDeque<Entry>)>,
    index: Mutex<Option<Index>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tap {
    /// Offers a committed entry, which spares the indexer reading it.
    pub fn offer(&self, entry: &Entry) {
        let (bytes, entries) = &mut *lock(&self.entries);
        if *bytes < TAP_BYTES_MAX {
            *bytes += size_of::<Entry>() + entry.payload.len();
            entries.push_back(entry.clone());
        }
    }

    /// The log of the node with this folder.
    pub fn history(&self, path: &Path) -> Result<History> {
        History::of_running(path, lock(&self.index).clone(), self.committed.load(Relaxed))
    }
}

/// Keeps one node's index and past snapshots.
pub struct Indexer {
    path: PathBuf,
    tap: Arc<Tap>,
    open: Option<(Index, OpenBlock)>,
    /// After an error, the index is begun anew.
    has_failed: bool,
}

impl Indexer {
    /// The indexer of the node with this folder.
    pub fn new(path: &Path, tap: Arc<Tap>) -> Indexer {
        Indexer { path: path.into(), tap, open: None, has_failed: false }
    }

    /// Indexes what has committed since the last call.
    pub fn catch_up(&mut self) -> Result<()> {
        let (_, tapped) = std::mem::take(&mut *lock(&self.tap.entries));
        if self.tap.has_backup.load(Relaxed) {
            return Ok(());
        }
        let (index, mut block) = self.open.take().map_or_else(|| self.start(), Ok)?;
        let mut add_up_to = |block: &mut OpenBlock, last: u64| -> Result<()> {
            if block.next_txn() <= last {
                let history = History::of_running(&self.path, None, last)?;
                if block.next_txn() < history.first {
                    *block = OpenBlock::new(history.first);
                }
                for txn in history.walk(block.next_txn()..=last, &Wanted::All)? {
                    index.add(block, &txn?).inspect_err(|_| self.has_failed = true)?;
                }
            }
            Ok(())
        };
        // A backup's entries come through the tap soon enough.
        let last = if tapped.is_empty() { self.tap.committed.load(Relaxed) } else { 0 };
        add_up_to(&mut block, last)?;
        for entry in tapped {
            add_up_to(&mut block, entry.index - 1)?;
            if entry.index == block.next_txn() {
                index.add(&mut block, &Txn::new(entry)?)?;
            }
        }
        self.open = Some((index, block));
        Ok(())
    }

    fn start(&mut self) -> Result<(Index, OpenBlock)> {
        let (archive, known) = (open_archive(&self.path)?, lock(&self.tap.index).take());
        let (salt, first_kept) = (archive.manifest().salt, archive.base().index + 1);
        let index = match (std::mem::replace(&mut self.has_failed, true), known) {
            (false, Some(index)) => Ok(index),
            (false, None) => Index::open(&self.path, salt),
            (true, _) => Index::begin(&self.path, salt),
        };
        let index = index.map_err(unreadable)?;
        let next = index.repair(first_kept).map_err(unreadable)?;
        (*lock(&self.tap.index), self.has_failed) = (Some(index.clone()), false);
        Ok((index, OpenBlock::new(next)))
    }

    /// Lets go of what the log no longer has, and keeps the latest snapshot for when it has been replaced.
    pub fn tidy(&mut self) -> Result<()> {
        let base = open_archive(&self.path)?.base().index;
        self.keep_snapshots(base).map_err(unreadable)?;
        let trimmed = self.open.as_ref().map_or(Ok(()), |(index, _)| index.trim(base + 1));
        trimmed.map_err(unreadable).inspect_err(|_| (self.open, self.has_failed) = (None, true))
    }

    /// The state at a transaction is worked out from a snapshot before it, so the older ones stay with the log.
    fn keep_snapshots(&self, base: u64) -> io::Result<()> {
        let (mut folder, is_low) = (Folder::open(&self.path)?, self.tap.is_disk_low.load(Relaxed));
        let latest = self.path.join(SNAPSHOT_FILE);
        if !is_low && fs::metadata(&latest).is_ok_and(|about| about.nlink() == 1) {
            folder.remove(LINKING)?;
            fs::hard_link(latest, self.path.join(LINKING))?;
            let first = open_archive(&self.path).map_err(io::Error::other)?.pieces(LINKING).next();
            match first.and_then(std::result::Result::ok) {
                Some(piece) => folder.rename(LINKING, &past_snapshot(piece.txn))?,
                None => folder.remove(LINKING)?,
            }
        }
        let mut past = past_snapshots(&mut folder)?;
        for (_, file) in past.extract_if(.., |(txn, _)| *txn < base || is_low) {
            folder.remove(&file)?;
        }
        // The one whose neighbours are the closest is missed the least.
        let spare = past.windows(3).min_by_key(|three| three[2].0 - three[0].0);
        spare.filter(|_| past.len() > PAST_SNAPSHOTS_MAX).map_or(Ok(()), |three| folder.remove(&three[1].1))
    }
}
