//! Between the `raft` crate's messages and our own, so that its parser never sees outside bytes and it
//! never sees a message that would make it panic.

use raft::eraftpb::{self, MessageType};
use twinlog_proto::{MemberId, NUMBER_MAX, Position, RaftMessage, raft_message::Kind};

use crate::storage::snapshot_at;

const KINDS: [(Kind, MessageType); 10] = [
    (Kind::Append, MessageType::MsgAppend),
    (Kind::AppendResponse, MessageType::MsgAppendResponse),
    (Kind::Heartbeat, MessageType::MsgHeartbeat),
    (Kind::HeartbeatResponse, MessageType::MsgHeartbeatResponse),
    (Kind::PreVote, MessageType::MsgRequestPreVote),
    (Kind::PreVoteResponse, MessageType::MsgRequestPreVoteResponse),
    (Kind::Vote, MessageType::MsgRequestVote),
    (Kind::VoteResponse, MessageType::MsgRequestVoteResponse),
    (Kind::TimeoutNow, MessageType::MsgTimeoutNow),
    (Kind::Rebase, MessageType::MsgSnapshot),
];

/// Our form of any message but an append. Proposals and reads are never forwarded.
pub(crate) fn from_raft(message: eraftpb::Message) -> Option<RaftMessage> {
    let (kind, _) = KINDS.into_iter().find(|(_, known)| *known == message.msg_type)?;
    let base = message.get_snapshot().get_metadata();
    let (log_term, index) =
        if kind == Kind::Rebase { (base.term, base.index) } else { (message.log_term, message.index) };
    Some(RaftMessage {
        kind: kind.into(),
        term: message.term,
        log_term,
        index,
        entries: Vec::new(),
        commit: message.commit,
        reject: message.reject,
        reject_hint: message.reject_hint,
        context: message.context,
    })
}

/// Whether a message makes sense to a node whose log ends at `last_index`.
pub(crate) fn is_sound(message: &RaftMessage, last_index: u64) -> bool {
    let RaftMessage { term, log_term, index, entries, .. } = message;
    let terms = || std::iter::once(*log_term).chain(entries.iter().map(|entry| entry.term)).chain([*term]);
    (1..NUMBER_MAX).contains(term)
        && index.max(&message.reject_hint) < &NUMBER_MAX
        && match message.kind() {
            Kind::Append | Kind::Rebase => {
                (*index == 0) == (*log_term == 0)
                    && terms().is_sorted()
                    && (index + 1..).zip(entries).all(|(index, entry)| entry.index == index && entry.term > 0)
            }
            Kind::AppendResponse => *index <= last_index,
            Kind::Heartbeat => message.commit <= last_index,
            _ => true,
        }
}

pub(crate) fn to_raft(
    message: RaftMessage,
    from: MemberId,
    to: MemberId,
    members: usize,
) -> Option<eraftpb::Message> {
    let (kind, msg_type) = KINDS.into_iter().find(|(known, _)| *known == message.kind())?;
    let entries = message.entries.into_iter().map(|entry| eraftpb::Entry {
        term: entry.term,
        index: entry.index,
        data: entry.payload,
        ..eraftpb::Entry::default()
    });
    let base = Position { term: message.log_term, index: message.index };
    Some(eraftpb::Message {
        msg_type,
        from,
        to,
        term: message.term,
        log_term: message.log_term,
        index: message.index,
        entries: entries.collect(),
        commit: message.commit,
        snapshot: (kind == Kind::Rebase).then(|| snapshot_at(base, members)).into(),
        reject: message.reject,
        reject_hint: message.reject_hint,
        context: message.context,
        ..eraftpb::Message::default()
    })
}
