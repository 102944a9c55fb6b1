//! Reading stretches of the log, a megabyte at a time.

use std::{collections::VecDeque, ops::RangeInclusive};

use twinlog_proto::{DenialKind, Entry};
use twinlog_txlog::{Archive, Damage, Folder};

use crate::{History, Result, history::open_archive, txn::Txn, unreadable};

pub(crate) struct Walk {
    history: History,
    archive: Archive<Folder>,
    spans: VecDeque<RangeInclusive<u64>>,
    /// What was read last. A join looks at the same transactions many times.
    entries: Vec<Entry>,
}

impl Walk {
    pub fn new(history: &History) -> Result<Walk> {
        let archive = open_archive(&history.path)?;
        Ok(Walk { history: history.clone(), archive, spans: VecDeque::new(), entries: Vec::new() })
    }

    pub fn seek(&mut self, spans: Vec<RangeInclusive<u64>>) {
        self.spans = spans.into();
    }

    fn read(&mut self, txn: u64) -> Result<Txn> {
        let place = self.entries.first().and_then(|first| txn.checked_sub(first.index));
        if let Some(entry) = place.and_then(|place| self.entries.get(place as usize)) {
            return Txn::new(entry.clone());
        }
        (self.history.check)()?;
        self.entries.clear();
        self.entries = self
            .archive
            .read(txn, self.history.last)
            .map_err(unreadable)?
            .map_err(|damage| self.explain(damage))?;
        Txn::new(self.entries[0].clone())
    }

    fn explain(&self, Damage { index, place }: Damage) -> twinlog_proto::Denial {
        match open_archive(&self.history.path).map(|archive| archive.base().index) {
            Ok(base) if base >= index => DenialKind::Gone.because(format!(
                "retention removed transaction {index} before it was read; the log now begins at {}",
                base + 1
            )),
            _ => unreadable(format_args!("transaction {index} is damaged or missing in {place}")),
        }
    }
}

impl Iterator for Walk {
    type Item = Result<Txn>;

    fn next(&mut self) -> Option<Result<Txn>> {
        while self.spans.pop_front_if(|span| RangeInclusive::is_empty(span)).is_some() {}
        let txn = self.spans.front_mut()?.next()?;
        Some(self.read(txn))
    }
}
