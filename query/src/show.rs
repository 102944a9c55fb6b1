//! Transactions and their inputs as JSON. The engine's own rows are left out.

use serde::Serialize;
use serde_json::{Value, json};
use twinlog_client::{Codec, joined};
use twinlog_proto::{Op, Show, packed::Typed};

use crate::{
    History, Out, Result,
    index::Wanted,
    txn::{Numbering, Settled, Step, Txn},
};

pub(crate) fn show(history: &History, Show { first_txn, last_txn }: Show, out: &mut Out) -> Result<()> {
    let first = if first_txn == 0 { history.first } else { first_txn };
    if last_txn > 0 || first <= history.last {
        history.check_has(if last_txn > 0 { first.min(last_txn) } else { first })?;
    }
    history.shortfall().filter(|_| first_txn == 0).into_iter().try_for_each(|note| out.note(note))?;
    if last_txn > history.last {
        out.note(format!("the log ends at transaction {}", history.last))?;
    }
    let last = if last_txn == 0 { history.last } else { last_txn };
    history.walk(first..=last, &Wanted::All)?.try_for_each(|txn| write_txn(history, &txn?, out))
}

fn write_txn(history: &History, txn: &Txn, out: &mut Out) -> Result<()> {
    let (codec, mut numbering) = (history.codec(txn.number)?, txn.numbering());
    let (mut failures, mut notes, mut reports) = (Vec::new(), Vec::new(), Vec::new());
    notes.extend(txn.totals.is_none().then_some("a new leader's first entry"));
    // The inputs are written one by one, since a load's transaction has up to a million.
    let mut head = stamp(history, txn, json!({ "term": txn.term })).to_string();
    head.pop();
    let mut separator = head + ",\"inputs\":[";
    txn.steps(|step| {
        match step {
            Step::Input(settled) => out.write(|lines| {
                lines.extend(std::mem::replace(&mut separator, ",".into()).bytes());
                serde_json::to_writer(lines, &input(codec, &settled, &mut numbering))
            })?,
            Step::Failure(failure) => failures.push(codec.failure(&failure)),
            Step::Other(Op::Note(text)) => notes.push(text),
            Step::Other(op) => reports.extend(output(codec, op, &mut numbering)),
        }
        Ok(())
    })?;
    let rest = json!({ "notes": notes, "failures": failures, "reports": reports }).to_string();
    out.write(|lines| {
        lines.extend(format!("{}],{}\n", separator.trim_start_matches(','), &rest[1..]).bytes());
        Ok(())
    })
}

/// An object with the transaction's number and time, and then the fields of `rest`.
pub(crate) fn stamp(history: &History, txn: &Txn, rest: impl Serialize) -> Value {
    let mut line = json!({ "txn": txn.number, "time": txn.time() });
    if txn.number > history.committed {
        line["in_doubt"] = true.into();
    }
    joined(line, rest)
}

#[derive(Serialize)]
struct Cause<'a, M> {
    source: &'a str,
    seq: u64,
    r#type: &'a str,
    message: M,
}

#[derive(Serialize)]
struct Input<'a, C, W, O> {
    #[serde(flatten)]
    cause: C,
    outcome: &'static str,
    reason: Option<&'a str>,
    idempotency_key: Option<&'a str>,
    writes: Vec<W>,
    outputs: Vec<O>,
}

#[derive(Serialize)]
struct Write<'a, M> {
    table: &'a str,
    key: Value,
    value: Option<M>,
}

#[derive(Serialize)]
struct Output<'a, M> {
    channel: Option<&'a String>,
    seq: u64,
    r#type: &'a str,
    message: M,
}

/// Which input this is, and what it said.
pub(crate) fn cause<'a>(
    codec: &'a Codec,
    &Settled { source, seq, input, .. }: &Settled<'a>,
) -> impl Serialize + use<'a> {
    let message = codec.typed(Typed { type_id: input.type_id, payload: input.payload });
    Cause { source, seq, r#type: codec.display_name(codec.type_name(input.type_id)), message }
}

pub(crate) fn input<'a>(
    codec: &'a Codec,
    settled: &Settled<'a>,
    numbering: &mut Numbering,
) -> impl Serialize + use<'a> {
    let write = |op: Op<'a>| {
        let (table, key, value) = op.as_write()?;
        let table =
            codec.catalog().tables.get(table as usize).filter(|table| !table.name.starts_with('$'))?;
        let value = value.map(|value| codec.message(&table.value_type, value));
        Some(Write { table: &table.name, key: Codec::key(table, key), value })
    };
    Input {
        cause: cause(codec, settled),
        outcome: settled.outcome.name(),
        reason: Some(settled.reason).filter(|reason| !reason.is_empty()),
        idempotency_key: Some(settled.input.key).filter(|key| !key.is_empty()),
        writes: settled.effects().filter_map(write).collect(),
        outputs: settled.effects().filter_map(|op| output(codec, op, numbering)).collect(),
    }
}

pub(crate) fn output<'a>(
    codec: &'a Codec,
    op: Op,
    numbering: &mut Numbering,
) -> Option<impl Serialize + use<'a>> {
    let Op::Output { channel, message } = op else { return None };
    Some(Output {
        channel: codec.catalog().channels.get(channel as usize),
        seq: numbering.next(channel),
        r#type: codec.display_name(codec.type_name(message.type_id)),
        message: codec.typed(message),
    })
}
