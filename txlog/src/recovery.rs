//! Finding out where the log ends after a crash.
//!
//! Only the last segment is looked at: a segment is synced before the next is made. Damage at or below the
//! highest index known to have been synced is rot. Those entries stay in the log, to be mended when they
//! are read. Damage above it is a tail, which is either a torn write or an acknowledged one gone bad.

use std::io;

use bytes::{Buf, Bytes};
use twinlog_proto::{Manifest, Position};

use crate::{Disk, Terms, record, segment::Segment};

/// What the last segment holds.
pub struct Survey {
    pub last_index: u64,
    /// Where the entry at `last_index` ends, unless it is damaged.
    pub end: Option<u64>,
    /// Where the sound records end that are part of the log.
    pub sound_end: u64,
    /// Whether something other than zeros follows the last entry.
    pub has_tail: bool,
    /// The last entries, which may never have been synced, and where they begin.
    pub unsynced: (u64, Bytes),
}

struct Found {
    position: Position,
    start: u64,
    end: u64,
}

pub fn survey(disk: &mut impl Disk, manifest: &Manifest, segment: &Segment) -> io::Result<Survey> {
    let bytes = Bytes::from(disk.read(&segment.file, 0, segment.bytes)?);
    let terms = Terms::from_parts(manifest.base.unwrap_or_default(), &manifest.term_starts, u64::MAX);
    let written = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last as u64 + 1);

    let mut synced = manifest.synced.max(segment.first.saturating_sub(1));
    let mut found: Vec<Found> = Vec::new();
    let (mut rest, mut start) = (bytes.clone(), 0);
    while start < written {
        let step = match record::decode(&rest, manifest.salt) {
            Some((header, _)) => {
                let position = Position { term: header.term, index: header.index };
                let follows =
                    found.last().map_or(segment.first, |last| last.position.index + 1) <= header.index;
                if follows && (terms.has(position) || position.index <= terms.base().index) {
                    synced = synced.max(header.synced);
                    found.push(Found { position, start, end: start + header.record_bytes() });
                }
                header.record_bytes()
            }
            None => 1,
        };
        rest.advance(step as usize);
        start += step;
    }

    let rotten_or_sound = found.partition_point(|record| record.position.index <= synced);
    let unbroken = (synced + 1..)
        .zip(&found[rotten_or_sound..])
        .take_while(|(index, record)| record.position.index == *index);
    let kept = &found[..rotten_or_sound + unbroken.count()];
    let last_index = kept.last().map_or(synced, |last| last.position.index.max(synced));
    let sound_end = kept.last().map_or(0, |last| last.end);
    let ends_sound = kept.last().map_or(segment.first, |last| last.position.index + 1) == last_index + 1;
    let unsynced_start = kept.get(rotten_or_sound).map_or(sound_end, |first| first.start);
    Ok(Survey {
        last_index,
        end: ends_sound.then_some(sound_end),
        sound_end,
        has_tail: written > sound_end,
        unsynced: (unsynced_start, bytes.slice(unsynced_start as usize..sound_end as usize)),
    })
}
