//! Transactions and their inputs as JSON. The engine's own rows are left out.

use serde_json::{Value, json};
use twinlog_client::Codec;
use twinlog_proto::{Op, Show, packed::Typed};

use crate::{
    History, Out, Result,
    index::Wanted,
    txn::{Numbering, Settled, Step, Txn, as_write},
};

pub(crate) fn show(history: &History, Show { first_txn, last_txn }: Show, out: &mut Out) -> Result<()> {
    let first = if first_txn == 0 { history.first } else { first_txn };
    if last_txn > 0 || first <= history.last {
        history.check_has(first)?;
    }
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
pub(crate) fn stamp(history: &History, txn: &Txn, rest: Value) -> Value {
    let mut line = json!({ "txn": txn.number, "time": txn.time() });
    if txn.number > history.committed {
        line["in_doubt"] = true.into();
    }
    extend(line, rest)
}

pub(crate) fn extend(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

/// Which input this is, and what it said.
pub(crate) fn cause(codec: &Codec, Settled { source, seq, input, .. }: &Settled) -> Value {
    let message = Typed { type_id: input.type_id, payload: input.payload };
    let kind = codec.display_name(codec.type_name(input.type_id));
    json!({ "source": source, "seq": seq, "type": kind, "message": codec.typed(message) })
}

pub(crate) fn input(codec: &Codec, settled: &Settled, numbering: &mut Numbering) -> Value {
    let write = |op| {
        let (table, key, value) = as_write(op)?;
        let table =
            codec.catalog().tables.get(table as usize).filter(|table| !table.name.starts_with('$'))?;
        let value = value.map(|value| codec.message(&table.value_type, value));
        Some(json!({ "table": table.name, "key": Codec::key(table, key), "value": value }))
    };
    let rest = json!({
        "outcome": settled.outcome.name(),
        "reason": Some(settled.reason).filter(|reason| !reason.is_empty()),
        "idempotency_key": Some(settled.input.key).filter(|key| !key.is_empty()),
        "writes": Vec::from_iter(settled.effects().filter_map(write)),
        "outputs": Vec::from_iter(settled.effects().filter_map(|op| output(codec, op, numbering))),
    });
    extend(cause(codec, settled), rest)
}

pub(crate) fn output(codec: &Codec, op: Op, numbering: &mut Numbering) -> Option<Value> {
    let Op::Output { channel, message } = op else { return None };
    let (name, kind) = (
        codec.catalog().channels.get(channel as usize),
        codec.display_name(codec.type_name(message.type_id)),
    );
    Some(
        json!({ "channel": name, "seq": numbering.next(channel), "type": kind, "message": codec.typed(message) }),
    )
}
