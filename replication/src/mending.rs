//! Mending a damaged entry from another node's copy.
//!
//! Two logs that have an entry at the same position have the same bytes there, so any peer's copy will do,
//! and no leader is needed.

use twinlog_proto::{MemberId, Mend, MendRequest, Position, peer_frame::Body};
use twinlog_txlog::{Damage, LogJob};

use crate::{Effect, Fatal, Notice, REPORT_TICKS, Replica};

/// The search for one entry. Other damage waits its turn.
pub(crate) struct Mending {
    pub damage: Damage,
    position: Position,
    /// The peers that may have a copy.
    hopes: Vec<MemberId>,
    found: bool,
}

impl Replica {
    pub(crate) fn on_damage(&mut self, from: u64, damage: Damage) {
        let base = self.terms().base().index;
        if from <= base || from > self.terms().last().index {
            return;
        }
        self.entries.blocked.push(from);
        if self.mending.is_none() {
            self.notice(Notice::Damaged(damage.clone()));
            // An entry that is trimmed by now cannot be asked for. The next read will get past it.
            let position = self.terms().at(damage.index).filter(|_| damage.index > base).unwrap_or_default();
            self.mending =
                Some(Mending { damage, position, hopes: self.data_peers().collect(), found: false });
            self.ask_for_copy();
        }
    }

    pub(crate) fn tick_mending(&mut self) {
        if self.mending.as_ref().is_some_and(|mending| !self.terms().has(mending.position)) {
            self.stop_mending();
        } else if self.every(REPORT_TICKS) {
            self.ask_for_copy();
        }
    }

    fn ask_for_copy(&mut self) {
        let Some(mending) =
            self.mending.as_ref().filter(|mending| !mending.found && self.terms().has(mending.position))
        else {
            return;
        };
        let request = MendRequest { position: Some(mending.position) };
        if mending.hopes.is_empty() {
            return self.emit(Effect::Fatal(Fatal::NoSoundCopy(mending.damage.clone())));
        }
        for peer in mending.hopes.clone() {
            self.send(peer, Body::MendRequest(request));
        }
    }

    pub(crate) fn on_mend(&mut self, from: MemberId, mend: Mend) {
        let is_awaited = |mending: &&mut Mending| mend.position == Some(mending.position) && !mending.found;
        let Some(mending) = self.mending.as_mut().filter(is_awaited) else { return };
        let position = mending.position;
        if mend.entries.first().is_some_and(|first| first.position() == position) {
            mending.found = true;
            self.emit(Effect::Log(LogJob::Mend(mend.entries)));
        } else if mend.trimmed {
            // No consumer needs it, then. If the state does, the node fetches a later state instead.
            self.trim_regardless(position.index);
        } else {
            mending.hopes.retain(|peer| *peer != from);
        }
    }

    pub(crate) fn on_mended(&mut self) {
        if let Some(mending) = self.stop_mending() {
            self.notice(Notice::Mended(mending.damage));
        }
    }

    fn stop_mending(&mut self) -> Option<Mending> {
        self.entries.blocked.clear();
        self.mending.take()
    }

    pub(crate) fn serve_mends(&mut self) {
        for place in 0..self.peers.len() {
            let Some(position) = self.peers[place].wants else { continue };
            let is_damaged =
                self.mending.as_ref().is_some_and(|mending| mending.position == position && !mending.found);
            let entries = match self.terms().has(position) && !is_damaged && !self.is_witness() {
                true => self.entries(position.index, u64::MAX),
                false => Some(Vec::new()),
            };
            if let Some(entries) = entries {
                let trimmed = position.index <= self.terms().base().index;
                self.peers[place].wants = None;
                self.send(
                    self.peers[place].id,
                    Body::Mend(Mend { position: Some(position), entries, trimmed }),
                );
            }
        }
    }
}
