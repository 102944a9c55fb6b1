//! Reading a node's folder without changing it, while the node runs or after it has stopped.

use std::io;

use twinlog_proto::{Entry, Manifest, Piece, Position};

use crate::{
    Damage, Disk, Error, Place, Terms, manifest, recovery,
    segment::Segment,
    snapshot::{Pieces, SNAPSHOT_FILE},
};

const READ_BYTES: u64 = 1 << 20;

/// A view of a node's log and snapshots, as of when it was opened.
pub struct Archive<D> {
    disk: D,
    manifest: Manifest,
    terms: Terms,
    segments: Vec<Segment>,
    /// The place of the segment that was read last.
    walked: usize,
}

impl<D: Disk> Archive<D> {
    /// Opens the folder on `disk`.
    pub fn open(mut disk: D) -> Result<Archive<D>, Error> {
        let manifest = manifest::peek(&mut disk)?;
        let terms = Terms::from_parts(manifest.base.unwrap_or_default(), &manifest.term_starts, u64::MAX);
        Ok(Archive { segments: Segment::list(&mut disk)?, disk, manifest, terms, walked: 0 })
    }

    /// What the node last saved of itself.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The entry before the first one kept.
    pub fn base(&self) -> Position {
        self.terms.base()
    }

    /// The size of all segments.
    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.bytes).sum()
    }

    /// The last entry that a start of the node would find, and where anything else follows it.
    pub fn end(&mut self) -> io::Result<(u64, Option<Place>)> {
        let Some(last) = self.segments.last() else { return Ok((self.manifest.synced, None)) };
        let survey = recovery::survey(&mut self.disk, &self.manifest, last)?;
        Ok((
            survey.last_index,
            survey.has_tail.then(|| Place { file: last.file.clone(), offset: survey.sound_end }),
        ))
    }

    /// At least one of the entries `from..=to`, which must have been written.
    pub fn read(&mut self, from: u64, to: u64) -> io::Result<Result<Vec<Entry>, Damage>> {
        let Some(place) = self.segments.partition_point(|segment| segment.first <= from).checked_sub(1)
        else {
            return Ok(Err(Damage {
                index: from,
                place: Place { file: Segment::new(from).file, offset: 0 },
            }));
        };
        if place != self.walked {
            let left = &mut self.segments[std::mem::replace(&mut self.walked, place)];
            left.forget_offsets_after(left.first);
        }
        let end = self.segments.get(place + 1).map_or(u64::MAX, |next| next.first);
        let expected =
            |entry: &Entry| entry.index < end && entry.index <= to && self.terms.has(entry.position());
        self.segments[place].read(&mut self.disk, &self.manifest, from, READ_BYTES, expected)
    }

    /// The snapshots from which the log goes on, the oldest first: each one's transaction, and its file.
    pub fn snapshots(&mut self) -> io::Result<Vec<(u64, String)>> {
        let mut snapshots = past_snapshots(&mut self.disk)?;
        let latest = Pieces::new(SNAPSHOT_FILE).next(&mut self.disk)?.map(|piece| piece.txn);
        let is_new = |latest: &u64| snapshots.iter().all(|(txn, _)| txn != latest);
        snapshots.extend(latest.filter(is_new).map(|txn| (txn, SNAPSHOT_FILE.into())));
        snapshots.retain(|(txn, _)| *txn >= self.base().index);
        snapshots.sort();
        Ok(snapshots)
    }

    /// The pieces of the snapshot in a file, if there is that file. An error is the last item.
    pub fn pieces(&mut self, file: &str) -> impl Iterator<Item = Result<Piece, Place>> {
        let exists = self.disk.list().is_ok_and(|files| files.iter().any(|name| name == file));
        let mut pieces = exists.then(|| Pieces::new(file));
        std::iter::from_fn(move || {
            let reading = pieces.as_mut()?;
            let piece = reading.next(&mut self.disk).ok().flatten().ok_or_else(|| reading.place());
            pieces.take_if(|_| !piece.as_ref().is_ok_and(|piece| !piece.last));
            Some(piece)
        })
    }
}

/// The name under which a snapshot stays once a later one has been taken.
pub fn past_snapshot(txn: u64) -> String {
    format!("{SNAPSHOT_FILE}-{txn:020}")
}

/// The snapshots that have such a name, the oldest first.
pub fn past_snapshots(disk: &mut impl Disk) -> io::Result<Vec<(u64, String)>> {
    let txn_of = |file: &str| file.strip_prefix(SNAPSHOT_FILE)?.strip_prefix('-')?.parse().ok();
    let mut snapshots =
        Vec::from_iter(disk.list()?.into_iter().filter_map(|file| Some((txn_of(&file)?, file))));
    snapshots.sort();
    Ok(snapshots)
}
