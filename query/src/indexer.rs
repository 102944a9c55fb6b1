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

use twinlog_proto::{Denial, DenialKind, Entry, Finding, Question, question::Kind};
use twinlog_txlog::{Disk, Folder, SNAPSHOT_FILE, past_snapshot, past_snapshots};

use crate::{
    History, Index, Out, Result,
    backup::Pinned,
    history::open_archive,
    index::{OpenBlock, Wanted},
    txn::Txn,
    unreadable,
};

/// Beyond this, entries are left to be read from the disk.
const TAP_BYTES_MAX: usize = 32 << 20;
/// What one call reads from the disk.
const READ_BYTES_MIN: u64 = 1 << 20;
const READ_BYTES_MAX: usize = 128 << 20;
/// How often a question is begun.
const TRIES_MAX: u32 = 8;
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
    /// With less free space than this the node refuses inputs, so questions and past snapshots give way.
    pub disk_bytes_min: AtomicU64,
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
    fn history(&self, path: &Path) -> Result<History> {
        let mut history = History::of_running(path, lock(&self.index).clone(), self.committed.load(Relaxed))?;
        history.disk_bytes_min = self.disk_bytes_min.load(Relaxed);
        Ok(history)
    }

    /// Answers a question. If retention or a snapshot changes the folder under it before anything has been sent, it
    /// begins again on what is there now.
    pub fn answer(
        &self,
        path: &Path,
        question: &Question,
        check: impl Fn() -> Result<()> + Clone + Send + Sync + 'static,
        send: &mut dyn FnMut(Finding) -> Result<()>,
    ) -> Result<()> {
        let reach = || {
            let mut archive = open_archive(path)?;
            Ok((archive.base(), archive.snapshots().map_err(unreadable)?))
        };
        let mut tries = 1..TRIES_MAX;
        loop {
            let (before, mut has_sent): (Result<_>, _) = (reach(), false);
            let mut send = |finding| {
                has_sent = true;
                send(finding)
            };
            let committed = self.committed.load(Relaxed);
            let pinned =
                matches!(question.kind, Some(Kind::Export(_))).then(|| Pinned::new(path)).transpose()?;
            let history = match &pinned {
                Some(pinned) => History::of_running(&pinned.path, None, committed)?,
                None => self.history(path)?,
            };
            let history = history.checked_by(check.clone());
            match history.answer(question.clone(), &mut Out::new(&mut send)) {
                Err(Denial { kind: DenialKind::Gone | DenialKind::Unavailable, .. })
                    if !has_sent && reach() != before && tries.next().is_some() => {}
                result => return result,
            }
        }
    }
}

/// Keeps one node's index and past snapshots.
pub struct Indexer {
    path: PathBuf,
    tap: Arc<Tap>,
    open: Option<(Index, OpenBlock)>,
    /// After an error, the index is begun anew.
    has_failed: bool,
    /// How far the log was committed at the last look, and its size when it was last read to its end.
    looked_at: (u64, u64),
}

impl Indexer {
    /// The indexer of the node with this folder.
    pub fn new(path: &Path, tap: Arc<Tap>) -> Indexer {
        Pinned::release(path);
        Indexer { path: path.into(), tap, open: None, has_failed: false, looked_at: (0, 0) }
    }

    /// Indexes what has committed since the last call, or a part if that is much. Returns whether there is more.
    pub fn catch_up(&mut self) -> Result<bool> {
        let (_, tapped) = std::mem::take(&mut *lock(&self.tap.entries));
        let committed = self.tap.committed.load(Relaxed);
        if self.tap.has_backup.load(Relaxed) || tapped.is_empty() && committed == self.looked_at.0 {
            return Ok(false);
        }
        let (index, mut block) = self.open.take().map_or_else(|| self.start(), Ok)?;
        // It stays so after a panic.
        self.has_failed = true;
        let mut is_behind = false;
        if tapped.is_empty() && block.next_txn() <= committed {
            // Finding the place in a segment takes a while, so a little is not worth reading.
            let bytes = open_archive(&self.path)?.bytes();
            is_behind = bytes.abs_diff(self.looked_at.1) >= READ_BYTES_MIN
                && !self.read(&index, &mut block, committed)?;
            self.looked_at.1 = if block.next_txn() > committed { bytes } else { self.looked_at.1 };
        }
        for entry in tapped {
            is_behind = is_behind || !self.read(&index, &mut block, entry.index - 1)?;
            if entry.index == block.next_txn() {
                index.add(&mut block, &Txn::new(entry)?)?;
            }
        }
        (self.open, self.has_failed) = (Some((index, block)), false);
        self.looked_at.0 = if is_behind { 0 } else { committed };
        Ok(is_behind)
    }

    /// Indexes from the disk, and returns whether it has got as far as `last`.
    fn read(&mut self, index: &Index, block: &mut OpenBlock, last: u64) -> Result<bool> {
        if block.next_txn() > last {
            return Ok(true);
        }
        let (history, mut bytes) = (History::of_running(&self.path, None, last)?, 0);
        if block.next_txn() < history.first {
            *block = OpenBlock::new(history.first);
        }
        for txn in history.walk(block.next_txn()..=last, &Wanted::All)? {
            // Damage to the log is no reason to begin the index anew.
            let txn = txn.inspect_err(|_| self.has_failed = false)?;
            index.add(block, &txn)?;
            bytes += txn.payload.len();
            if bytes > READ_BYTES_MAX {
                break;
            }
        }
        Ok(block.next_txn() > last)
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
        let mut folder = Folder::open(&self.path)?;
        let is_low = folder.free_bytes()? < self.tap.disk_bytes_min.load(Relaxed);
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
