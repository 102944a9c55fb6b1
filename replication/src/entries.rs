//! Payloads: the latest from memory, older ones from the disk.

use std::collections::VecDeque;

use twinlog_proto::Entry;
use twinlog_txlog::{Damage, LogJob};

use crate::{Effect, Replica};

/// Reads under way at once, and results kept.
const READS_MAX: usize = 4;

#[derive(Default)]
pub(crate) struct Entries {
    /// The end of the log, with every entry that is not yet synced.
    recent: VecDeque<Entry>,
    recent_bytes: usize,
    /// The results of the latest reads.
    recalled: VecDeque<Vec<Entry>>,
    reading: Vec<u64>,
    /// Reads that met damage, and wait for a mend.
    pub blocked: Vec<u64>,
}

fn size(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.payload.len()
}

impl Entries {
    pub fn push(&mut self, entry: Entry) {
        self.recent_bytes += size(&entry);
        self.recent.push_back(entry);
    }

    pub fn drop_from(&mut self, index: u64) {
        while let Some(entry) = self.recent.pop_back_if(|entry| entry.index >= index) {
            self.recent_bytes -= size(&entry);
        }
    }

    pub fn evict(&mut self, synced: u64, bytes_max: usize) {
        while self.recent_bytes > bytes_max
            && let Some(entry) = self.recent.pop_front_if(|entry| entry.index <= synced)
        {
            self.recent_bytes -= size(&entry);
        }
    }
}

impl Replica {
    /// At least one of the entries `from..=to`, which must be in the log, and at most a message's worth.
    ///
    /// `None` means that they are being read or mended. Ask again after the log has reported.
    pub fn entries(&mut self, from: u64, to: u64) -> Option<Vec<Entry>> {
        let Entries { recent, recalled, reading, blocked, .. } = &self.entries;
        let place = |first: Option<&Entry>| Some(from.checked_sub(first?.index)? as usize);
        let found = match place(recent.front()) {
            Some(place) => self.first_of(recent.range(place..), to),
            None => recalled
                .iter()
                .find_map(|chunk| self.first_of(chunk.get(place(chunk.first())?..)?.iter(), to)),
        };
        if found.is_none()
            && reading.len() < READS_MAX
            && !reading.contains(&from)
            && !blocked.contains(&from)
        {
            self.entries.reading.push(from);
            self.emit(Effect::Log(LogJob::Read(from)));
        }
        found
    }

    fn first_of<'a>(&self, entries: impl Iterator<Item = &'a Entry>, to: u64) -> Option<Vec<Entry>> {
        let mut bytes = 0;
        let wanted = entries.take_while(|entry| {
            let fits = bytes == 0 || bytes + size(entry) <= self.limits.message_bytes;
            bytes += size(entry);
            // What was read may have been overwritten since.
            fits && entry.index <= to && self.terms().has(entry.position())
        });
        Some(wanted.cloned().collect::<Vec<_>>()).filter(|entries| !entries.is_empty())
    }

    pub(crate) fn on_read(&mut self, from: u64, result: Result<Vec<Entry>, Damage>) {
        let Entries { recalled, reading, .. } = &mut self.entries;
        reading.retain(|reading| *reading != from);
        match result {
            Ok(entries) => {
                recalled.truncate(READS_MAX - 1);
                recalled.push_front(entries);
            }
            Err(damage) => self.on_damage(from, damage),
        }
    }
}
