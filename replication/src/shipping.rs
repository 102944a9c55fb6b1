//! A leader's appends: Raft says which entries a peer is to get, and this says when.
//!
//! A data node gets them as soon as their payloads are at hand and it has room. The witness is under the
//! **hold**. In plain Raft, leader and witness could commit what the backup lacks, and the witness would then
//! rightly refuse the backup its vote. So the witness hears of an entry only once both data nodes have synced
//! it, and then lazily, since no commit waits for it. While the backup is out of step, the hold shrinks to
//! what the leader has synced. It is never less, or a torn tail could leave nobody electable.

use std::collections::VecDeque;

use raft::{ProgressState, eraftpb::Message};
use twinlog_proto::{Bug, Entry, MemberId, RaftMessage, peer_frame::Body, planted, raft_message::Kind};

use crate::{HEARTBEAT_TICKS, Notice, Replica, SILENCE_TICKS, STALL_TICKS};

/// The entries on their way to one peer.
#[derive(Default)]
pub(crate) struct Shipment {
    sent: u64,
    /// Raft counts the entries up to this index as sent.
    ordered: u64,
    /// A message is to go even if it is empty, to learn where the peer stands.
    is_due: bool,
    /// The last index and the size of each message not yet acknowledged.
    unacknowledged: VecDeque<(u64, usize)>,
}

/// Whether a peer keeps up, judged by how long it takes to reach what was the log's end.
#[derive(Default)]
pub(crate) struct Pace {
    pub in_step: bool,
    target: u64,
    ticks: u32,
}

impl Replica {
    pub(crate) fn start_shipping(&mut self) {
        let target = self.terms().last().index;
        self.single_copy_to = target;
        for peer in &mut self.peers {
            peer.pace = Pace { in_step: peer.copies(), target, ticks: 0 };
        }
    }

    pub(crate) fn stop_shipping(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.shipment = Shipment::default());
    }

    pub(crate) fn order_shipment(&mut self, append: &Message) {
        let is_current = self.is_leader() && append.term == self.term();
        let is_probing = self.is_probing(append.to);
        let Some(peer) = self.peer(append.to).filter(|_| is_current) else { return };
        // Raft heeds the refusal of a probe only if that was for the very position it named.
        if append.index != peer.shipment.ordered || is_probing {
            peer.shipment = Shipment { sent: append.index, is_due: true, ..Shipment::default() };
        }
        peer.shipment.is_due |= append.entries.is_empty();
        peer.shipment.ordered = append.index + append.entries.len() as u64;
    }

    fn is_probing(&self, id: MemberId) -> bool {
        self.raft.raft.prs().get(id).is_some_and(|progress| progress.state != ProgressState::Replicate)
    }

    pub(crate) fn tick_shipping(&mut self) {
        if !self.is_leader() {
            return;
        }
        let (last, is_heartbeat) = (self.terms().last().index, self.every(HEARTBEAT_TICKS));
        for place in 0..self.peers.len() {
            let matched = self.matched(self.peers[place].id);
            let peer = &mut self.peers[place];
            let lags = matched < if peer.member.witness { peer.shipment.ordered } else { peer.shipment.sent };
            peer.shipment.is_due |= lags && is_heartbeat && peer.is_live();
            let in_step = match (peer.copies(), matched >= peer.pace.target) {
                (false, _) => false,
                (true, true) => peer.pace.in_step || peer.pace.ticks <= SILENCE_TICKS,
                (true, false) => peer.pace.in_step && peer.pace.ticks < STALL_TICKS,
            };
            peer.pace.ticks = peer.pace.ticks.saturating_add(1);
            if matched >= peer.pace.target || !peer.copies() {
                (peer.pace.target, peer.pace.ticks) = (last, 0);
            }
            // A peer that has not synced this leader's first entry has shown nothing yet.
            self.set_in_step(place, in_step && (self.peers[place].pace.in_step || matched > 0));
        }
    }

    fn set_in_step(&mut self, place: usize, in_step: bool) {
        let peer = &mut self.peers[place];
        if std::mem::replace(&mut peer.pace.in_step, in_step) != in_step && !peer.member.witness {
            let name = peer.member.name.clone();
            self.notice(if in_step { Notice::InStep(name) } else { Notice::OutOfStep(name) });
        }
    }

    pub(crate) fn ship(&mut self) {
        if !self.is_leader() || self.term() > self.writes.saved.term {
            return;
        }
        for place in 0..self.peers.len() {
            self.set_in_step(place, self.peers[place].pace.in_step && self.peers[place].copies());
        }
        for place in 0..self.peers.len() {
            while self.ship_message(place) {}
        }
    }

    /// Sends a peer one message, if there is one to send. Returns whether another may follow.
    fn ship_message(&mut self, place: usize) -> bool {
        let (id, sent) = (self.peers[place].id, self.peers[place].shipment.sent);
        let Some(previous) = self.terms().at(sent) else {
            // What it needs was trimmed while it was away. Raft will find that out by starting over.
            if std::mem::take(&mut self.peers[place].shipment).ordered > 0 {
                self.raft.report_unreachable(id);
            }
            return false;
        };
        let entries = if self.peers[place].member.witness {
            self.next_for_witness(place)
        } else {
            self.next_for_copy(place)
        };
        let shipment = &mut self.peers[place].shipment;
        if !std::mem::take(&mut shipment.is_due) && entries.is_empty() {
            return false;
        }
        if let Some(last) = entries.last() {
            shipment.sent = last.index;
            shipment
                .unacknowledged
                .push_back((last.index, entries.iter().map(|entry| entry.payload.len()).sum()));
        }
        let append = RaftMessage {
            kind: Kind::Append.into(),
            term: self.term(),
            log_term: previous.term,
            index: previous.index,
            entries,
            commit: self.raft.raft.raft_log.committed,
            ..RaftMessage::default()
        };
        self.send(id, Body::Raft(append));
        true
    }

    fn next_for_copy(&mut self, place: usize) -> Vec<Entry> {
        let (matched, is_probing) =
            (self.matched(self.peers[place].id), self.is_probing(self.peers[place].id));
        let Shipment { sent, ordered, ref mut unacknowledged, .. } = self.peers[place].shipment;
        unacknowledged.retain(|(index, _)| *index > matched);
        let has_room = match is_probing {
            true => unacknowledged.is_empty(),
            false => {
                unacknowledged.iter().map(|(_, bytes)| bytes).sum::<usize>()
                    < self.limits.unacknowledged_bytes
            }
        };
        if sent < ordered && has_room {
            self.entries(sent + 1, ordered).unwrap_or_default()
        } else {
            Vec::new()
        }
    }

    fn next_for_witness(&mut self, place: usize) -> Vec<Entry> {
        let backup = self.peers.iter().find(|peer| !peer.member.witness && peer.pace.in_step);
        let backup_synced = backup.map(|backup| self.matched(backup.id));
        let held_at = backup_synced.filter(|_| !planted(Bug::NoWitnessHold));
        let (synced, shipment) = (self.raft.raft.raft_log.persisted, &mut self.peers[place].shipment);
        shipment.unacknowledged.clear();
        if held_at.is_some() && !shipment.is_due {
            return Vec::new();
        }
        let (from, to) = (shipment.sent + 1, shipment.ordered.min(synced).min(held_at.unwrap_or(u64::MAX)));
        if backup_synced.is_none() {
            self.single_copy_to = self.single_copy_to.max(to);
        }
        let positions = (from..=to).filter_map(|index| self.terms().at(index));
        positions
            .map(|position| Entry { term: position.term, index: position.index, ..Entry::default() })
            .collect()
    }
}
