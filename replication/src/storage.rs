//! The log as the `raft` crate sees it: terms and indexes, and no payloads.
//!
//! So the crate never waits for the disk. Payloads are attached when entries are shipped.

use raft::{
    GetEntriesContext, RaftState, RawNode, StorageError,
    eraftpb::{ConfState, Entry, HardState, Snapshot},
};
use twinlog_proto::{MemberId, NodeState, Position, Standing};
use twinlog_txlog::Terms;

use crate::{HEARTBEAT_TICKS, SILENCE_TICKS};

const ENTRIES_PER_MESSAGE_MAX: u64 = 256;

pub(crate) struct Storage {
    pub terms: Terms,
    initial: RaftState,
}

/// Starts Raft on what a node has stored.
pub(crate) fn start_raft(id: MemberId, state: &NodeState, terms: Terms) -> RawNode<Storage> {
    let all = 1..=state.members.len() as u64;
    let conf_state = match state.standing() {
        Standing::Solo => ConfState::from(([id], all.filter(|other| *other != id))),
        _ => ConfState::from((all, [])),
    };
    let commit = state.commit.clamp(terms.base().index, terms.last().index);
    let hard_state = HardState { term: state.term, vote: state.vote, commit, ..HardState::default() };
    let config = raft::Config {
        id,
        applied: commit,
        // Only a leader is ticked. Others campaign by a timer of our own, which draws on our own seed.
        election_tick: SILENCE_TICKS as usize,
        heartbeat_tick: HEARTBEAT_TICKS as usize,
        pre_vote: true,
        check_quorum: true,
        skip_bcast_commit: true,
        max_size_per_msg: u64::MAX,
        max_inflight_msgs: 64,
        ..raft::Config::default()
    };
    let storage = Storage { terms, initial: RaftState { hard_state, conf_state } };
    RawNode::new(&config, storage, &slog::Logger::root(slog::Discard, slog::o!()))
        .expect("the settings are valid")
}

/// Raft's snapshot is just a position. The state that goes with it is the node's concern.
pub(crate) fn snapshot_at(base: Position, members: usize) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.term, metadata.index) = (base.term, base.index);
    metadata.set_conf_state(ConfState::from((1..=members as u64, [])));
    snapshot
}

impl raft::Storage for Storage {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        _: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let indexes = low..high.min(low + ENTRIES_PER_MESSAGE_MAX);
        indexes.map(|index| Ok(Entry { term: self.term(index)?, index, ..Entry::default() })).collect()
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        Ok(self.terms.at(index).ok_or(StorageError::Compacted)?.term)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.terms.base().index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.terms.last().index)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        match self.terms.base() {
            Position { index: 0, .. } => Err(StorageError::SnapshotTemporarilyUnavailable.into()),
            base => Ok(snapshot_at(base, 0)),
        }
    }
}
