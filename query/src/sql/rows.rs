//! The tables' columns, and their values.

use std::ops::Range;

use rusqlite::{types::Null, vtab::Context};
use twinlog_client::Codec;
use twinlog_proto::{
    Failure, Op, Outcome,
    packed::{Packed, Typed},
};

use crate::{
    Result,
    txn::{Step, Txn},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Table {
    Transactions,
    Inputs,
    Writes,
    Outputs,
    Failures,
}

impl Table {
    pub const ALL: [Table; 5] =
        [Table::Transactions, Table::Inputs, Table::Writes, Table::Outputs, Table::Failures];

    pub fn name(self) -> &'static str {
        ["transactions", "inputs", "writes", "outputs", "failures"][self as usize]
    }

    pub fn columns(self) -> &'static [&'static str] {
        match self {
            Table::Transactions => &["txn", "time", "term", "inputs", "bytes"],
            Table::Inputs => {
                &["txn", "source", "seq", "type", "outcome", "message", "reason", "idempotency_key", "time"]
            }
            Table::Writes => &["txn", "source", "seq", "table_name", "key", "value", "time"],
            Table::Outputs => &["txn", "channel", "seq", "type", "message", "source", "input_seq", "time"],
            Table::Failures => &[
                "txn", "source", "seq", "type", "attempt", "node", "action", "kind", "error", "message",
                "time",
            ],
        }
    }

    /// The column with the number of the input.
    pub fn input_seq(self) -> &'static str {
        if self == Table::Outputs { "input_seq" } else { "seq" }
    }

    pub fn declaration(self) -> String {
        let declare = |column: &&str| match *column {
            "txn" | "term" | "inputs" | "bytes" | "seq" | "input_seq" | "attempt" => {
                format!("{column} INTEGER")
            }

            // A number or a text, and neither is turned into the other.
            "key" => "key".into(),
            _ => format!("\"{column}\" TEXT"),
        };
        format!("CREATE TABLE x({})", Vec::from_iter(self.columns().iter().map(declare)).join(", "))
    }
}

/// The tables with their columns, for people.
pub(super) fn tables() -> String {
    Table::ALL.map(|table| format!("{}({})", table.name(), table.columns().join(", "))).join(", ")
}

/// One row, as places in its transaction's operations.
#[derive(Default)]
pub(super) struct Row {
    /// Its place among all of the transaction's rows in its table.
    pub number: u64,
    /// Empty if no input has made it.
    source: Range<usize>,
    seq: u64,
    /// A type's, a table's or a channel's id; and an output's type and number.
    id: u32,
    output: (u32, u64),
    key: Range<usize>,
    value: Option<Range<usize>>,
    outcome: Option<(Outcome, Range<usize>)>,
    failure: Option<Box<Failure>>,
}

/// Appends a transaction's rows, of those inputs that `is_wanted`.
pub(super) fn gather(
    table: Table,
    txn: &Txn,
    own_tables: u32,
    is_wanted: impl Fn(Option<(&str, u64)>) -> bool,
    rows: &mut Vec<Row>,
) -> Result<()> {
    let start = txn.ops.as_ptr().addr();
    let place = |part: &[u8]| {
        if part.is_empty() {
            0..0
        } else {
            part.as_ptr().addr() - start..part.as_ptr_range().end.addr() - start
        }
    };
    if table == Table::Transactions {
        rows.push(Row::default());
        return Ok(());
    }
    let mut numbering = (table == Table::Outputs).then(|| txn.numbering());
    let mut number = 0;
    let mut add = |is_wanted: bool, row: Row| {
        number += 1;
        rows.extend(is_wanted.then_some(Row { number, ..row }));
    };
    txn.steps(|step| {
        match (table, step) {
            (Table::Inputs, Step::Input(settled)) => add(
                is_wanted(Some((settled.source, settled.seq))),
                Row {
                    source: place(settled.source.as_bytes()),
                    seq: settled.seq,
                    id: settled.input.type_id,
                    key: place(settled.input.key.as_bytes()),
                    value: Some(place(settled.input.payload)),
                    outcome: Some((settled.outcome, place(settled.reason.as_bytes()))),
                    ..Row::default()
                },
            ),
            (Table::Failures, Step::Failure(failure)) => {
                add(true, Row { seq: failure.seq, failure: Some(failure), ..Row::default() })
            }
            (Table::Writes | Table::Outputs, step) => {
                for (op, by) in step.effects() {
                    let row = match (op, &mut numbering) {
                        (Op::Output { channel, message: Typed { type_id, payload } }, Some(numbering)) => {
                            Row {
                                id: channel,
                                output: (type_id, numbering.next(channel)),
                                value: Some(place(payload)),
                                ..Row::default()
                            }
                        }
                        (op, None)
                            if let Some((id, key, value)) =
                                op.as_write().filter(|write| write.0 >= own_tables) =>
                        {
                            Row { id, key: place(key), value: value.map(place), ..Row::default() }
                        }
                        _ => continue,
                    };
                    let by = by.map(|settled| (settled.source, settled.seq));
                    let (source, seq) = by.map_or((0..0, 0), |(source, seq)| (place(source.as_bytes()), seq));
                    add(is_wanted(by), Row { source, seq, ..row });
                }
            }
            _ => {}
        }
        Ok(())
    })
}

impl Row {
    /// Gives SQLite one value. `json` is a buffer.
    pub fn column(
        &self,
        table: Table,
        name: &str,
        txn: &Txn,
        codec: &Codec,
        json: &mut Vec<u8>,
        cell: &mut Context,
    ) -> rusqlite::Result<()> {
        let text = |place: &Range<usize>| {
            str::from_utf8(&txn.ops[place.clone()]).ok().filter(|text| !text.is_empty())
        };
        let catalog = codec.catalog();
        let info = || catalog.tables.get(self.id as usize);
        let type_name = || match (&self.failure, table) {
            (Some(failure), _) => &failure.r#type,
            (_, Table::Writes) => info().map_or("", |info| &info.value_type),
            _ => codec.type_name(if table == Table::Outputs { self.output.0 } else { self.id }),
        };
        match (name, &self.failure) {
            ("txn", _) => cell.set_result(txn.number as i64),
            ("time", _) => cell.set_result(txn.time()),
            ("term", _) => cell.set_result(txn.term as i64),
            ("bytes", _) => cell.set_result(txn.payload.len() as i64),
            ("inputs", _) => cell.set_result(
                Op::all(&txn.ops).filter(|op| matches!(op, Ok(Op::Outcome { .. }))).count() as i64,
            ),
            ("seq", _) if table == Table::Outputs => cell.set_result(self.output.1 as i64),
            ("seq" | "input_seq", _) => cell.set_result(Some(self.seq as i64).filter(|seq| *seq > 0)),
            ("type", _) => cell.set_result(codec.display_name(type_name())),
            ("message" | "value", failure) => {
                let payload = failure
                    .as_ref()
                    .map(|failure| &failure.payload[..])
                    .or(self.value.clone().map(|place| &txn.ops[place]));
                json.clear();
                let written = payload.and_then(|payload| {
                    serde_json::to_writer(&mut *json, &codec.message(type_name(), payload)).ok()
                });
                cell.set_result(written.and_then(|()| str::from_utf8(json).ok()))
            }
            ("source", Some(failure)) => cell.set_result(&failure.source),
            ("attempt", Some(failure)) => cell.set_result(failure.attempt as i64),
            ("node", Some(failure)) => cell.set_result(&failure.node),
            ("action", Some(failure)) => cell.set_result(&failure.action),
            ("kind", Some(failure)) => cell.set_result(failure.error.first().map(|error| &error.kind)),
            ("error", Some(failure)) => cell.set_result(failure.error_text()),
            ("source", _) => cell.set_result(text(&self.source)),
            ("outcome", _) => cell.set_result(self.outcome.as_ref().map(|(outcome, _)| outcome.name())),
            ("reason", _) => cell.set_result(self.outcome.as_ref().and_then(|(_, reason)| text(reason))),
            ("idempotency_key", _) => cell.set_result(text(&self.key)),
            ("channel", _) => cell.set_result(catalog.channels.get(self.id as usize)),
            ("table_name", _) => cell.set_result(info().map(|info| &info.name)),
            ("key", _) => match info().map(|info| Codec::key(info, &txn.ops[self.key.clone()])) {
                Some(key) if let Some(number) = key.as_i64() => cell.set_result(number),
                Some(key) => cell.set_result(key.as_str().map_or_else(|| key.to_string(), Into::into)),
                None => cell.set_result(Null),
            },
            _ => cell.set_result(Null),
        }
    }
}
