//! A transaction, taken apart.

use bytes::Bytes;
use prost::Message;
use twinlog_client::time_text;
use twinlog_proto::{
    Entry, Failure, InputId, Op, Outcome, Totals, Transaction,
    key::Key,
    packed::{Input, Packed},
    system::HELD,
};

use crate::{Result, unreadable};

/// A committed entry. A leader's first has no totals and no operations.
#[derive(Default, Clone)]
pub(crate) struct Txn {
    pub number: u64,
    pub term: u64,
    pub totals: Option<Totals>,
    pub ops: Bytes,
    pub payload: Bytes,
}

/// An input with its outcome, or an operation that belongs to none.
pub(crate) enum Step<'a> {
    Input(Settled<'a>),
    Failure(Box<Failure>),
    Other(Op<'a>),
}

#[derive(Clone, Copy)]
pub(crate) struct Settled<'a> {
    pub source: &'a str,
    pub seq: u64,
    pub input: Input<'a>,
    /// Its packed writes and outputs.
    pub effects: &'a [u8],
    pub outcome: Outcome,
    pub reason: &'a str,
}

impl<'a> Settled<'a> {
    pub fn effects(&self) -> impl Iterator<Item = Op<'a>> + use<'a> {
        Op::all(self.effects).flatten()
    }

    pub fn is(&self, input: &InputId) -> bool {
        (self.source, self.seq) == (&input.source, input.seq)
    }
}

impl<'a> Step<'a> {
    /// The writes and outputs, each with the input that it belongs to.
    pub fn effects(&self) -> impl Iterator<Item = (Op<'a>, Option<&Settled<'a>>)> {
        let (settled, other) = match self {
            Step::Input(settled) => (Some(settled), None),
            Step::Other(op) => (None, Some((*op, None))),
            Step::Failure(_) => (None, None),
        };
        settled
            .into_iter()
            .flat_map(|settled| settled.effects().map(move |op| (op, Some(settled))))
            .chain(other)
    }
}

impl Txn {
    pub fn new(entry: Entry) -> Result<Txn> {
        let Transaction { totals, ops } = entry.transaction().map_err(|_| undecodable(entry.index))?;
        Ok(Txn { number: entry.index, term: entry.term, totals, ops, payload: entry.payload })
    }

    pub fn time(&self) -> Option<String> {
        self.totals.as_ref().map(|totals| time_text(totals.time))
    }

    /// Gives `visit` each step, in order.
    #[inline]
    pub fn steps<'a>(&'a self, mut visit: impl FnMut(Step<'a>) -> Result<()>) -> Result<()> {
        let (mut rest, mut source, mut seq, mut open) = (&self.ops[..], "", 0, None);
        while !rest.is_empty() {
            let before = rest;
            match Op::unpack(&mut rest).map_err(|_| undecodable(self.number))? {
                Op::Source { name, first_seq } => (source, seq) = (name, first_seq),
                Op::Input(input) => open = Some((input, rest)),
                Op::Outcome { outcome, reason } => {
                    let (input, effects) = open.take().ok_or_else(|| undecodable(self.number))?;
                    let effects = &effects[..effects.len() - before.len()];
                    visit(Step::Input(Settled { source, seq, input, effects, outcome, reason }))?;
                    seq = seq.wrapping_add(1);
                }
                _ if open.is_some() => {}
                Op::Failure(failure) => {
                    visit(Step::Failure(
                        Message::decode(self.ops.slice_ref(failure)).map_err(|_| undecodable(self.number))?,
                    ))?;
                }
                other => visit(Step::Other(other))?,
            }
        }
        Ok(())
    }

    /// Numbers this transaction's outputs.
    pub fn numbering(&self) -> Numbering {
        // Outputs are not numbered one by one, so count back from where each channel ends.
        let mut ends = self.totals.as_ref().map(|totals| totals.channel_ends.clone()).unwrap_or_default();
        for op in Op::all(&self.ops).flatten() {
            if let Op::Output { channel, .. } = op {
                ends.get_mut(channel as usize).into_iter().for_each(|end| *end = end.wrapping_sub(1));
            }
        }
        Numbering(ends)
    }
}

/// The number of the last output passed, by channel.
pub(crate) struct Numbering(pub Vec<u64>);

impl Numbering {
    pub fn next(&mut self, channel: u32) -> u64 {
        self.0.get_mut(channel as usize).map_or(0, |last| {
            *last = last.wrapping_add(1);
            *last
        })
    }
}

/// The input that this operation holds or lets go of.
pub(crate) fn held_by(op: Op) -> Option<InputId> {
    let (_, mut key, _) = op.as_write().filter(|(table, ..)| *table == HELD.id)?;
    <(String, u64) as Key>::decode(&mut key).ok().map(|(source, seq)| InputId { source, seq })
}

fn undecodable(txn: u64) -> twinlog_proto::Denial {
    unreadable(format_args!("transaction {txn} passes its checksum but cannot be decoded"))
}
