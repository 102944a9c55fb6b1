//! What must be on the disk before which message may leave.

use std::collections::VecDeque;

use raft::{
    Ready, SnapshotStatus,
    eraftpb::{Message, MessageType},
};
use twinlog_proto::{Entry, NodeState, Position, peer_frame::Body};
use twinlog_txlog::{LogJob, Terms, Write};

use crate::{Effect, Notice, Replica, SILENCE_TICKS, STALL_TICKS, wire};

/// The writes that the log has been given.
pub(crate) struct Writes {
    /// The state that is on the disk.
    pub saved: NodeState,
    /// The state that will be, once all writes are synced.
    submitted: NodeState,
    unsynced: VecDeque<Unsynced>,
    count: u64,
    /// Ticks for which the oldest write has been waited on.
    waited: u32,
}

struct Unsynced {
    number: u64,
    state: Option<NodeState>,
    /// The last of Raft's readies that is durable with this write.
    ready: Option<u64>,
    /// Messages that vouch for this write or an earlier one.
    messages: Vec<Message>,
}

impl Writes {
    pub fn new(saved: NodeState) -> Writes {
        Writes { submitted: saved.clone(), saved, unsynced: VecDeque::new(), count: 0, waited: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.unsynced.is_empty()
    }

    pub fn is_stalled(&self) -> bool {
        self.waited >= STALL_TICKS
    }

    /// Drops all that waits for a sync, which was for a Raft that is being replaced.
    pub fn abandon(&mut self) {
        self.unsynced.clear();
    }
}

impl Replica {
    /// Hands the log what Raft has added, and sends or holds its messages.
    pub(crate) fn persist(&mut self) {
        while self.raft.has_ready() {
            let mut ready = self.raft.ready();
            let write = self.absorb(&mut ready);
            let (number, mut now) = (ready.number(), ready.take_messages());
            let mut later = ready.take_persisted_messages();
            now.extend(later.extract_if(.., |message| !vouches_for_the_disk(message)));
            self.raft.advance_append_async(ready);
            self.submit(write);
            now.into_iter().for_each(|message| self.dispatch(message));
            match self.writes.unsynced.back_mut() {
                Some(last) => {
                    last.ready = Some(number);
                    last.messages.append(&mut later);
                }
                None => self.release(Some(number), later),
            }
        }
        self.submit(Write::default());
        if self.commit() > self.raft.raft.raft_log.applied {
            self.raft.advance_apply_to(self.commit());
        }
    }

    fn absorb(&mut self, ready: &mut Ready) -> Write {
        let mut write = Write::default();
        if let Some(hard_state) = ready.hs() {
            (self.state.term, self.state.vote) = (hard_state.term, hard_state.vote);
        }
        if !ready.snapshot().is_empty() {
            let metadata = ready.snapshot().get_metadata();
            let base = Position { term: metadata.term, index: metadata.index };
            self.raft.mut_store().terms = Terms::after(base);
            self.entries.drop_from(0);
            self.notice(Notice::Rebased(base.index));
            write.rebase = Some(base);
        }
        let entries = ready.take_entries().into_iter();
        write.entries = entries
            .map(|entry| Entry { term: entry.term, index: entry.index, payload: entry.data })
            .collect();
        if let Some(first) = write.entries.first().filter(|first| first.index <= self.terms().last().index) {
            self.raft.mut_store().terms.truncate(first.index - 1);
            self.entries.drop_from(first.index);
            self.notice(Notice::Overwritten(first.index));
        }
        for entry in &write.entries {
            self.raft.mut_store().terms.push(entry.position());
            if !self.is_witness() {
                self.entries.push(entry.clone());
            }
        }
        let barriers =
            ready.take_read_states().into_iter().filter_map(|read| read.request_ctx.try_into().ok());
        self.barrier = barriers.map(u64::from_be_bytes).fold(self.barrier, u64::max);
        write
    }

    /// Gives the log a write, with the state if that has changed, unless there is nothing to write.
    pub(crate) fn submit(&mut self, mut write: Write) {
        if self.state != self.writes.submitted {
            self.writes.submitted.clone_from(&self.state);
            write.state = Some(self.state.clone());
        }
        if write.state.is_some() || write.rebase.is_some() || !write.entries.is_empty() {
            self.writes.count += 1;
            write.number = self.writes.count;
            let unsynced = Unsynced {
                number: write.number,
                state: write.state.clone(),
                ready: None,
                messages: Vec::new(),
            };
            self.writes.unsynced.push_back(unsynced);
            self.emit(Effect::Log(LogJob::Write(write)));
        }
    }

    pub(crate) fn on_synced(&mut self, number: u64) {
        self.writes.waited = 0;
        while let Some(write) = self.writes.unsynced.pop_front_if(|write| write.number <= number) {
            write.state.into_iter().for_each(|state| self.on_state_saved(state));
            self.release(write.ready, write.messages);
        }
        self.entries.evict(self.synced(), self.limits.cache_bytes);
    }

    fn release(&mut self, ready: Option<u64>, messages: Vec<Message>) {
        ready.into_iter().for_each(|ready| self.raft.on_persist_ready(ready));
        messages.into_iter().for_each(|message| self.dispatch(message));
    }

    fn dispatch(&mut self, message: Message) {
        let to = message.to;
        match message.msg_type {
            MessageType::MsgAppend => return self.order_shipment(&message),
            // A lone voter leads before its term is on the disk, and might lead in that term again.
            MessageType::MsgHeartbeat if message.term > self.writes.saved.term => return,
            MessageType::MsgSnapshot => self.raft.report_snapshot(to, SnapshotStatus::Finish),
            _ => {}
        }
        wire::from_raft(message).into_iter().for_each(|message| self.send(to, Body::Raft(message)));
    }

    /// Has how far the log is committed written to the disk.
    pub fn save_commit(&mut self) {
        self.state.commit = self.state.commit.max(self.commit());
    }

    pub(crate) fn tick_writes(&mut self) {
        self.writes.waited += u32::from(!self.writes.is_idle());
        if self.writes.waited == STALL_TICKS {
            self.notice(Notice::DiskStalled);
        }
        // Saving the commit lets a restart apply the log without a leader, and tells rot from a torn write.
        if self.every(2 * SILENCE_TICKS) && !self.writes.is_stalled() {
            self.save_commit();
            if self.is_witness() {
                self.trim(self.writes.saved.commit);
            }
        }
    }
}

/// Heartbeats and pre-votes promise nothing, so a slow disk does not make a node seem silent.
fn vouches_for_the_disk(message: &Message) -> bool {
    use MessageType::{MsgHeartbeatResponse, MsgRequestPreVote, MsgRequestPreVoteResponse};
    !matches!(message.msg_type, MsgHeartbeatResponse | MsgRequestPreVote | MsgRequestPreVoteResponse)
}
