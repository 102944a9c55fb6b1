//! The shape of a log without its payloads.

use twinlog_proto::Position;

/// The term of every entry in a log. Its size follows the number of terms, not of entries.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Terms {
    base: Position,
    /// The first entry of each term after the base's.
    starts: Vec<Position>,
    last_index: u64,
}

impl Terms {
    /// A log with no entries after `base`.
    pub fn after(base: Position) -> Terms {
        Terms { base, starts: Vec::new(), last_index: base.index }
    }

    pub(crate) fn from_parts(base: Position, starts: &[Position], last_index: u64) -> Terms {
        let starts = starts.iter().copied().take_while(|start| start.index <= last_index).collect();
        Terms { base, starts, last_index }
    }

    pub(crate) fn starts(&self) -> &[Position] {
        &self.starts
    }

    /// The entry before the first one kept.
    pub fn base(&self) -> Position {
        self.base
    }

    /// The last entry, or the base if there is none.
    pub fn last(&self) -> Position {
        Position { term: self.starts.last().unwrap_or(&self.base).term, index: self.last_index }
    }

    /// The position of the entry at `index`, which may be the base.
    pub fn at(&self, index: u64) -> Option<Position> {
        let starts = &self.starts[..self.starts.partition_point(|start| start.index <= index)];
        let term = starts.last().unwrap_or(&self.base).term;
        (self.base.index..=self.last_index).contains(&index).then_some(Position { term, index })
    }

    /// Whether the log has an entry after the base at just this position.
    pub fn has(&self, position: Position) -> bool {
        position.index > self.base.index && self.at(position.index) == Some(position)
    }

    /// Adds the next entry.
    pub fn push(&mut self, entry: Position) {
        assert_eq!(entry.index, self.last_index + 1, "entries are consecutive");
        if entry.term != self.last().term {
            self.starts.push(entry);
        }
        self.last_index = entry.index;
    }

    /// Drops the entries after `index`.
    pub fn truncate(&mut self, index: u64) {
        assert!(index >= self.base.index, "trimmed entries are committed");
        self.starts.retain(|start| start.index <= index);
        self.last_index = self.last_index.min(index);
    }

    /// Drops the entries up to `index`, which becomes the base.
    pub fn trim(&mut self, index: u64) {
        self.base = self.at(index).expect("the new base is in the log");
        self.starts.retain(|start| start.index > index);
    }
}
