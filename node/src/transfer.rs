//! Copying an engine's state into this node's snapshot file, piece by piece.
//!
//! The engine is this node's own for an ordinary snapshot, and a peer's when the state is missing here.
//! Either way the receiver asks for each piece, and the sender's engine scans one between two batches. So a
//! transfer pauses no commit, holds one piece in memory, and is as fresh as can be.

use std::collections::{BTreeMap, BTreeSet};

use twinlog_engine::{Caller, Command, Request, Response};
use twinlog_proto::{Denial, MemberId, Piece, PieceReply, PieceRequest, peer_frame::Body};
use twinlog_replication::{SILENCE_TICKS, STALL_TICKS};
use twinlog_txlog::SnapshotJob;

use crate::{Effect, Fatal, Node};

/// Either side gives up after this long without a word from the other.
const PATIENCE_TICKS: u32 = 4 * STALL_TICKS;

pub(crate) struct Transfers {
    random: fastrand::Rng,
    receiving: Option<Receiving>,
    /// No transfer starts before this tick.
    rest_until: u64,
    /// The peers that are missing their state too.
    stateless: BTreeSet<MemberId>,
    serving: BTreeMap<MemberId, Serving>,
}

struct Receiving {
    from: MemberId,
    request: PieceRequest,
    waited: u32,
    /// The transaction of the piece being written, and whether it is the last.
    writing: Option<(u64, bool)>,
}

struct Serving {
    request: PieceRequest,
    /// Kept in case it is asked for again. Absent while the engine is at it.
    piece: Option<Piece>,
    idle: u32,
}

impl Transfers {
    pub fn new(random: fastrand::Rng) -> Transfers {
        Transfers {
            random,
            receiving: None,
            rest_until: 0,
            stateless: BTreeSet::new(),
            serving: BTreeMap::new(),
        }
    }

    pub fn is_writing(&self) -> bool {
        self.receiving.as_ref().is_some_and(|receiving| receiving.writing.is_some())
    }

    pub fn stop_serving(&mut self) {
        self.serving.clear();
    }
}

impl Node {
    pub(crate) fn start_transfer(&mut self, from: MemberId) {
        if self.transfers.receiving.is_none() && self.ticks >= self.transfers.rest_until {
            let txn_min = self.replica.terms().base().index;
            let request = PieceRequest { transfer: self.transfers.random.u64(..), number: 0, txn_min };
            self.transfers.receiving = Some(Receiving { from, request, waited: 0, writing: None });
            self.tell(from, Body::PieceRequest(request));
        }
    }

    pub(crate) fn abandon_transfer(&mut self) {
        self.transfers.receiving = None;
        self.transfers.rest_until = self.ticks + u64::from(SILENCE_TICKS);
        self.emit(Effect::Snapshot(SnapshotJob::Discard));
    }

    pub(crate) fn forget_transfers(&mut self) {
        self.abandon_transfer();
        self.transfers.stateless.clear();
    }

    pub(crate) fn tick_transfers(&mut self) {
        match &mut self.transfers.receiving {
            Some(Receiving { from, request, waited, writing: None }) => {
                *waited += 1;
                if *waited > PATIENCE_TICKS && *from != self.replica.id() {
                    self.abandon_transfer();
                } else if waited.is_multiple_of(SILENCE_TICKS) {
                    let (from, request) = (*from, *request);
                    self.tell(from, Body::PieceRequest(request));
                }
            }
            None if self.snapshots.is_missing() => self.fetch_state(),
            _ => {}
        }
        let forsaken = self.transfers.serving.extract_if(.., |_, serving| {
            serving.idle += 1;
            serving.piece.is_some() && serving.idle > PATIENCE_TICKS
        });
        for (member, _) in forsaken.collect::<Vec<_>>() {
            self.command(Command::Hangup(Caller::Member(member)));
        }
    }

    fn fetch_state(&mut self) {
        let hopes: Vec<_> =
            self.replica.data_peers().filter(|peer| !self.transfers.stateless.contains(peer)).collect();
        match self.transfers.random.choice(hopes) {
            Some(peer) => self.start_transfer(peer),
            None => {
                let cause = self.snapshots.damage.clone().unwrap_or("there is no snapshot of them".into());
                self.emit(Effect::Fatal(Fatal::NoState {
                    trimmed_to: self.replica.terms().base().index,
                    cause,
                }));
            }
        }
    }

    fn tell(&mut self, member: MemberId, body: Body) {
        if member == self.replica.id() {
            self.on_transfer_message(member, body)
        } else {
            self.replica.send(member, body)
        }
    }

    pub(crate) fn on_transfer_message(&mut self, from: MemberId, body: Body) {
        match body {
            Body::PieceRequest(request) => self.on_piece_request(from, request),
            Body::PieceReply(reply) => self.on_piece_reply(from, reply),
            _ => unreachable!("the replica keeps other messages to itself"),
        }
    }

    fn on_piece_request(&mut self, from: MemberId, request: PieceRequest) {
        let can_start =
            request.number == 0 && self.snapshots.has_state() && self.drive.fed >= request.txn_min;
        let scan = match self.transfers.serving.get(&from) {
            Some(Serving { piece: None, .. }) => return,
            Some(serving) if serving.request == request => {
                return self.send_piece(from, request, serving.piece.clone());
            }
            Some(Serving { request: last, .. }) if last.transfer == request.transfer => {
                match request.number == last.number + 1 {
                    true => Request::NextPiece,
                    false => return,
                }
            }
            _ if can_start => Request::Snapshot,
            _ => return self.send_piece(from, request, None),
        };
        self.transfers.serving.insert(from, Serving { request, piece: None, idle: 0 });
        self.command(Command::Call(Caller::Member(from), scan));
    }

    pub(crate) fn on_piece_scanned(&mut self, member: MemberId, response: Result<Response, Denial>) {
        let Some(Serving { request, .. }) = self.transfers.serving.remove(&member) else { return };
        let Ok(Response::Piece(piece)) = response else { return self.send_piece(member, request, None) };
        self.transfers.serving.insert(member, Serving { request, piece: Some(piece.clone()), idle: 0 });
        self.send_piece(member, request, Some(piece));
    }

    fn send_piece(
        &mut self,
        to: MemberId,
        PieceRequest { transfer, number, .. }: PieceRequest,
        piece: Option<Piece>,
    ) {
        self.tell(
            to,
            Body::PieceReply(PieceReply { transfer, number, piece, stateless: self.snapshots.is_missing() }),
        );
    }

    fn on_piece_reply(&mut self, from: MemberId, reply: PieceReply) {
        let is_awaited = |receiving: &&mut Receiving| {
            let PieceRequest { transfer, number, .. } = receiving.request;
            (receiving.from, transfer, number, receiving.writing)
                == (from, reply.transfer, reply.number, None)
        };
        let Some(receiving) = self.transfers.receiving.as_mut().filter(is_awaited) else { return };
        let Some(piece) = reply.piece else {
            self.transfers.stateless.extend(reply.stateless.then_some(from));
            return self.abandon_transfer();
        };
        receiving.writing = Some((piece.txn, piece.last));
        self.emit(Effect::Snapshot(SnapshotJob::Write(reply.number, piece)));
    }

    pub(crate) fn on_piece_written(&mut self, bytes: u64) {
        let receiving =
            self.transfers.receiving.as_mut().expect("a transfer is not abandoned while it writes");
        if let Some((txn, true)) = receiving.writing.take() {
            self.transfers.receiving = None;
            self.transfers.stateless.clear();
            return self.on_snapshot_complete(txn, bytes);
        }
        (receiving.request.number, receiving.waited) = (receiving.request.number + 1, 0);
        let (from, request) = (receiving.from, receiving.request);
        self.tell(from, Body::PieceRequest(request));
    }
}
