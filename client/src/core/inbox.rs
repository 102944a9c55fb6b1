//! A subscriber's position, and its duplicate check.

use std::{collections::VecDeque, sync::Arc};

use bytes::{Buf, Bytes};
use twinlog_proto::{
    AcknowledgeRequest, Delivery, Denial, DenialKind, Message, Outputs, Seen, SubscribeRequest,
    packed::{Malformed, Packed, Typed},
};

use crate::{Error, Result};

/// A message that a handler sent. Its timeline, channel and number identify it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    /// The timeline on which it was sent.
    pub timeline: u64,
    /// That timeline's id, which no other cluster and no other restore has.
    pub timeline_id: u64,
    /// Its number on its channel.
    pub seq: u64,
    /// The transaction that sent it.
    pub txn: u64,
    /// The message's full name.
    pub type_name: Arc<str>,
    /// The encoded message.
    pub payload: Bytes,
}

impl Output {
    /// The point in its cluster's history at which it was sent.
    pub fn seen(&self) -> Seen {
        Seen { timeline_id: self.timeline_id, txn: self.txn }
    }

    /// Decodes the message, which must be an `M`.
    pub fn decode<M: Message>(&self) -> Result<M> {
        if *self.type_name != *M::NAME {
            return Err(Error::Undecodable(format!(
                "output {} is a {}, not a {}",
                self.seq,
                self.type_name,
                M::NAME
            )));
        }
        Ok(M::decode(&self.payload[..])?)
    }
}

/// One subscription, across any number of connections.
pub struct Inbox {
    /// How the next connection begins.
    pub request: SubscribeRequest,
    /// Whether an output that is delivered again is passed on again.
    pub keeps_duplicates: bool,
    /// How many outputs have been delivered again.
    pub duplicates: u64,
    /// The highest number passed on.
    last_seq: u64,
    /// Where the present connection was asked to begin.
    asked_from: u64,
    timeline_id: u64,
    types: Vec<Arc<str>>,
    runs: VecDeque<Outputs>,
}

impl Inbox {
    /// An inbox that follows `channel` from the oldest output kept.
    pub fn new(channel: &str) -> Inbox {
        Inbox {
            request: SubscribeRequest {
                channel: channel.into(),
                follow: true,
                ..SubscribeRequest::default()
            },
            keeps_duplicates: false,
            duplicates: 0,
            last_seq: 0,
            asked_from: 0,
            timeline_id: 0,
            types: Vec::new(),
            runs: VecDeque::new(),
        }
    }

    /// The request for a new connection. A durable consumer gets again all that it has not acknowledged.
    pub fn reconnect(&mut self) -> SubscribeRequest {
        self.runs.clear();
        self.asked_from = self.request.from_seq;
        self.request.clone()
    }

    /// Whether another connection may do better after this denial. What was being delivered again can be
    /// gone because it has been acknowledged meanwhile.
    pub fn may_retry(&self, denial: &Denial) -> bool {
        let has_moved_on = !self.request.consumer.is_empty() && self.request.from_seq > self.asked_from;
        denial.kind == DenialKind::Unavailable || denial.kind == DenialKind::Gone && has_moved_on
    }

    /// Takes a delivery.
    pub fn on_delivery(&mut self, delivery: Delivery) {
        if delivery.timeline_id != 0 {
            self.timeline_id = delivery.timeline_id;
            self.types = delivery.types.into_iter().map(Arc::from).collect();
        }
        self.runs.extend(delivery.outputs);
    }

    /// The next output that has been delivered.
    pub fn pop(&mut self) -> Result<Option<Output>> {
        while let Some(run) = self.runs.front_mut() {
            if run.outputs.is_empty() {
                self.runs.pop_front();
                continue;
            }
            let mut rest = &run.outputs[..];
            let Typed { type_id, payload } = Typed::unpack(&mut rest)?;
            let type_name = self.types.get(type_id as usize).ok_or(Malformed)?.clone();
            let (seq, txn, payload) = (run.first_seq, run.txn, run.outputs.slice_ref(payload));
            let output =
                Output { timeline: run.timeline, timeline_id: run.timeline_id, seq, txn, type_name, payload };
            run.outputs.advance(run.outputs.len() - rest.len());
            run.first_seq = seq.checked_add(1).ok_or(Malformed)?;

            let is_duplicate = seq <= self.last_seq;
            self.duplicates += u64::from(is_duplicate);
            if !is_duplicate {
                self.pass(&output)?;
            }
            if !is_duplicate || self.keeps_duplicates {
                return Ok(Some(output));
            }
        }
        Ok(None)
    }

    fn pass(&mut self, &Output { seq, txn, .. }: &Output) -> Result<()> {
        let request = &mut self.request;
        if self.last_seq != 0 && seq != self.last_seq + 1 {
            return Err(Error::Undecodable(format!("output {seq} came after output {}", self.last_seq)));
        } else if request.consumer.is_empty() {
            (request.from_seq, request.from_txn) = (seq + 1, txn);
        } else if self.last_seq == 0 {
            (request.from_seq, request.from_txn) = (seq, txn);
        }
        (self.last_seq, request.seen) = (seq, Some(Seen { timeline_id: self.timeline_id, txn }));
        Ok(())
    }

    /// The request that moves the durable cursor past `output`.
    pub fn acknowledge(&mut self, &Output { seq, txn, .. }: &Output) -> AcknowledgeRequest {
        let request = &mut self.request;
        (request.from_seq, request.from_txn) = (request.from_seq, request.from_txn).max((seq + 1, txn));
        let seen = request.seen.map(|seen| Seen { txn, ..seen });
        AcknowledgeRequest {
            channel: request.channel.clone(),
            consumer: request.consumer.clone(),
            seq,
            seen,
            credential: String::new(),
        }
    }
}
