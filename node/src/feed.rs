//! A subscription: picks one channel's outputs out of the log, one delivery at a time.
//!
//! It holds a position and nothing else, so a reader that never reads costs no memory.

use twinlog_engine::Subscribed;
use twinlog_proto::{
    Delivery, Denial, DenialKind, Entry, Op, Outputs, SubscribeRequest, Timeline,
    packed::{Malformed, Packed, Typed},
};
use twinlog_replication::Replica;

use crate::Reply;

#[derive(Default)]
pub(crate) struct Feed {
    /// Whether the client has asked for the next delivery.
    pub is_wanted: bool,
    channel: u32,
    /// The next output to deliver, or 0 until the oldest kept is known.
    next_seq: u64,
    /// That output is in no earlier transaction than this.
    next_txn: u64,
    /// While the start is being searched for: the search need not look at this transaction or later ones.
    search_end: u64,
    /// Whether a read at `next_txn` has come up empty, so that halving is worth it.
    is_halving: bool,
    /// The last transaction to read, and the channel's end when the subscription began.
    last_txn: u64,
    end_seq: u64,
}

impl Feed {
    pub fn new(request: &SubscribeRequest) -> Feed {
        let next_txn = if request.from_seq > 0 { request.from_txn } else { 0 };
        Feed { next_txn, last_txn: if request.follow { u64::MAX } else { 0 }, ..Feed::default() }
    }

    /// Takes what the engine found as of transaction `txn`, and returns the stream's first delivery.
    pub fn start(&mut self, subscribed: Subscribed, txn: u64, timeline_id: u64) -> Delivery {
        let Subscribed { channel, from_seq, from_txn, end_seq, end_txn, types } = subscribed;
        (self.channel, self.next_seq, self.last_txn) = (channel, from_seq, self.last_txn.max(end_txn));
        self.next_txn = if from_seq > end_seq { end_txn } else { self.next_txn.min(txn).max(from_txn) };
        self.end_seq = end_seq;
        self.search_end = if from_seq > 0 { end_txn } else { 0 };
        Delivery { types, timeline_id, outputs: Vec::new() }
    }

    /// The reply to a client that is waiting, if there is one yet.
    pub fn next(&mut self, replica: &mut Replica, visible: u64) -> Option<Result<Reply, Denial>> {
        while self.is_wanted {
            self.next_txn = self.next_txn.max(replica.terms().base().index + 1);
            let reply = if self.next_txn > self.last_txn {
                self.check_nothing_missed(self.end_seq + 1).map(|()| Reply::Done)
            } else if self.next_txn > visible {
                return None;
            } else if self.is_halving && self.next_txn + 1 < self.search_end {
                self.halve(replica)?;
                continue;
            } else {
                let entries = replica.entries(self.next_txn, visible.min(self.last_txn))?;
                self.is_halving = true;
                match self.pick(replica, &entries) {
                    Ok(outputs) if outputs.is_empty() => continue,
                    picked => {
                        picked.map(|outputs| Reply::Delivery(Delivery { outputs, ..Delivery::default() }))
                    }
                }
            };
            (self.is_wanted, self.search_end) = (false, 0);
            return Some(reply);
        }
        None
    }

    /// Every transaction's totals say where each channel ends, so the start is found by bisection.
    fn halve(&mut self, replica: &mut Replica) -> Option<()> {
        let middle = self.next_txn.midpoint(self.search_end);
        let entries = replica.entries(middle, self.search_end)?;
        let totals = entries.iter().find_map(|entry| entry.transaction().ok()?.totals);
        match totals.is_some_and(|totals| totals.channel_end(self.channel) < self.next_seq) {
            true => self.next_txn = middle + 1,
            false => self.search_end = middle,
        }
        Some(())
    }

    fn check_nothing_missed(&self, first_kept: u64) -> Result<(), Denial> {
        match self.next_seq {
            next if next == 0 || next >= first_kept => Ok(()),
            next => {
                Err(DenialKind::Gone
                    .because(format!("outputs {next} to {} are no longer kept", first_kept - 1)))
            }
        }
    }

    fn pick(&mut self, replica: &Replica, entries: &[Entry]) -> Result<Vec<Outputs>, Denial> {
        let mut picked = Vec::new();
        for entry in entries {
            let undecodable =
                |_| DenialKind::Invalid.because(format!("transaction {} cannot be decoded", entry.index));
            let (first_seq, count, packed) = self.outputs_of(entry).map_err(undecodable)?;
            self.check_nothing_missed(first_seq)?;
            (self.next_seq, self.next_txn) = (first_seq + count, entry.index + 1);
            if count > 0 {
                let mut timelines = replica.state().timelines.iter().rev();
                let Timeline { number: timeline, id: timeline_id, .. } =
                    timelines.find(|timeline| timeline.fork < entry.index).copied().unwrap_or_default();
                picked.push(Outputs {
                    timeline,
                    timeline_id,
                    txn: entry.index,
                    first_seq,
                    outputs: packed.into(),
                });
            }
        }
        Ok(picked)
    }

    /// The first number, the count and the packed form of an entry's outputs from `next_seq` on.
    fn outputs_of(&self, entry: &Entry) -> Result<(u64, u64, Vec<u8>), Malformed> {
        let transaction = entry.transaction()?;
        let end = transaction.totals.map(|totals| totals.channel_end(self.channel));
        let Some(end) = end.filter(|end| end + 1 > self.next_seq) else {
            return Ok((self.next_seq, 0, Vec::new()));
        };
        let (mut count, mut packed) = (0, Vec::new());
        for op in Op::all(&transaction.ops) {
            if let Op::Output { channel, message } = op?
                && channel == self.channel
            {
                message.pack(&mut packed);
                count += 1;
            }
        }
        let first_seq = (end + 1).checked_sub(count).ok_or(Malformed)?;
        let unwanted = self.next_seq.saturating_sub(first_seq);
        let mut rest = &packed[..];
        for _ in 0..unwanted {
            Typed::unpack(&mut rest)?;
        }
        packed.drain(..packed.len() - rest.len());
        Ok((first_seq + unwanted, count - unwanted, packed))
    }
}
