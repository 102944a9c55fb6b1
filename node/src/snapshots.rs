//! Where the engine's state comes from: the snapshot on the disk, or else another node.

use twinlog_engine::Command;
use twinlog_txlog::{SnapshotDone, SnapshotJob};

use crate::{Effect, Node, Notice};

#[derive(Default)]
pub(crate) struct Snapshots {
    phase: Phase,
    /// The transaction and the size of the snapshot on the disk, or 0.
    pub txn: u64,
    pub bytes: u64,
    /// How much log has passed since the last snapshot was begun.
    logged_bytes: u64,
    /// Why the snapshot on the disk is of no use, if it is damaged.
    pub damage: Option<String>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The state cannot be built from what this node has, or this node is the witness.
    #[default]
    Missing,
    /// The piece with this number is being read or loaded.
    Loading(u64),
    /// The last piece is being loaded.
    LoadingLast,
    Ready,
}

impl Snapshots {
    pub fn has_state(&self) -> bool {
        self.phase == Phase::Ready
    }

    pub fn is_loading(&self) -> bool {
        matches!(self.phase, Phase::Loading(_) | Phase::LoadingLast)
    }

    pub fn is_missing(&self) -> bool {
        self.phase == Phase::Missing
    }

    pub fn count_logged(&mut self, bytes: usize) {
        self.logged_bytes += bytes as u64;
    }
}

impl Node {
    pub(crate) fn load_snapshot(&mut self) {
        self.clear_state(Phase::Loading(0));
        self.emit(Effect::Snapshot(SnapshotJob::Discard));
        self.emit(Effect::Snapshot(SnapshotJob::Read(0)));
    }

    fn clear_state(&mut self, phase: Phase) {
        self.begin_epoch(Command::Clear);
        self.drive.restart_at(0);
        self.snapshots.phase = phase;
    }

    pub(crate) fn on_snapshot(&mut self, done: SnapshotDone) {
        match done {
            SnapshotDone::Read(piece, bytes) => {
                if piece.last {
                    (self.snapshots.txn, self.snapshots.bytes) = (piece.txn, bytes);
                    self.snapshots.phase = Phase::LoadingLast;
                }
                self.command(Command::Load(piece));
            }
            SnapshotDone::Absent => self.snapshots.phase = Phase::Ready,
            SnapshotDone::Damaged(place) => {
                // The empty state will do if the log still reaches back to its beginning.
                self.clear_state(Phase::Ready);
                (self.snapshots.txn, self.snapshots.damage) =
                    (0, Some(format!("the snapshot is damaged in {place}")));
                self.notice(Notice::SnapshotDamaged(place));
            }
            SnapshotDone::Written(bytes) => self.on_piece_written(bytes),
            SnapshotDone::Failed(why) => {
                self.notice(Notice::SnapshotFailed(why));
                self.abandon_transfer();
            }
        }
    }

    pub(crate) fn on_piece_loaded(&mut self) {
        if let Phase::Loading(number) = self.snapshots.phase {
            self.snapshots.phase = Phase::Loading(number + 1);
            return self.emit(Effect::Snapshot(SnapshotJob::Read(number + 1)));
        }
        self.snapshots.phase = Phase::Ready;
        self.drive.restart_at(self.snapshots.txn);
        self.notice(Notice::SnapshotLoaded(self.snapshots.txn));
    }

    /// A new snapshot is on the disk.
    pub(crate) fn on_snapshot_complete(&mut self, txn: u64, bytes: u64) {
        let snapshots = &mut self.snapshots;
        (snapshots.txn, snapshots.bytes, snapshots.damage, snapshots.logged_bytes) = (txn, bytes, None, 0);
        if snapshots.is_missing() {
            self.notice(Notice::StateFetched(txn));
            self.load_snapshot();
        } else {
            self.notice(Notice::SnapshotTaken(txn));
        }
    }

    /// Notices when the log no longer reaches back to the engine's state.
    pub(crate) fn check_state(&mut self) {
        let base = self.replica.terms().base().index;
        if self.snapshots.has_state() && self.drive.fed < base {
            self.clear_state(Phase::Missing);
            self.notice(Notice::StateMissing(base));
        }
    }

    pub(crate) fn take_snapshot_if_due(&mut self) {
        let Snapshots { txn, bytes, logged_bytes, .. } = self.snapshots;
        let is_due = logged_bytes > self.settings.snapshot_every_bytes.max(2 * bytes)
            || txn < self.replica.terms().base().index
            || txn < self.drive.totals.kept_after && self.is_disk_low();
        if is_due && self.snapshots.has_state() {
            self.start_transfer(self.replica.id());
        }
    }
}
