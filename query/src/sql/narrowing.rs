//! Using a query's conditions to read less. SQLite checks them again, so all that matters is to leave no row out.

use std::ops::RangeInclusive;

use rusqlite::{
    types::ValueRef,
    vtab::{IndexConstraintOp as Operator, IndexInfo},
};
use twinlog_client::time_text;

use super::rows::Table;
use crate::{History, Result};

/// What is left of a table after the conditions.
pub(super) struct Narrowing {
    pub txns: RangeInclusive<u64>,
    pub source: Option<String>,
    pub seqs: RangeInclusive<u64>,
}

/// Asks SQLite for the values of the conditions that help, and notes which they are: a word for each, made of the
/// column's letter and `=`, `<`, `[` (at most), `>` or `]` (at least).
pub(super) fn plan(table: Table, info: &mut IndexInfo) -> rusqlite::Result<()> {
    let (mut words, mut rows) = (Vec::new(), 1e9);
    let conditions = info.constraints().map(|it| (it.is_usable(), it.column(), it.operator()));
    for (place, (is_usable, column, operator)) in conditions.collect::<Vec<_>>().into_iter().enumerate() {
        let operator = match operator {
            Operator::SQLITE_INDEX_CONSTRAINT_EQ => '=',
            Operator::SQLITE_INDEX_CONSTRAINT_LT => '<',
            Operator::SQLITE_INDEX_CONSTRAINT_LE => '[',
            Operator::SQLITE_INDEX_CONSTRAINT_GT => '>',
            Operator::SQLITE_INDEX_CONSTRAINT_GE => ']',
            _ => continue,
        };
        let (letter, share) = match (table.columns().get(column as usize).copied(), operator) {
            _ if !is_usable || info.collation(place)? != "BINARY" => continue,
            (Some("txn"), '=') => ('x', 1e-6),
            (Some("txn"), _) => ('x', 0.3),
            (Some("time"), _) => ('t', 0.3),
            (Some("source"), '=') => ('s', 0.1),
            (Some(name), _) if name == table.input_seq() => ('n', if operator == '=' { 1e-3 } else { 0.5 }),
            _ => continue,
        };
        words.push(format!("{letter}{operator}"));
        info.constraint_usage(place).set_argv_index(words.len() as i32);
        rows *= share;
    }
    info.set_estimated_cost(rows);
    info.set_estimated_rows(rows as i64 + 1);
    info.set_idx_str(&words.concat())
}

fn cut(range: &mut RangeInclusive<u64>, operator: u8, first_equal: u64, first_greater: u64) {
    let (low, end) = match operator {
        b'=' => (first_equal, first_greater),
        b'<' => (0, first_equal),
        b'[' => (0, first_greater),
        b'>' => (first_greater, u64::MAX),
        _ => (first_equal, u64::MAX),
    };
    *range = low.max(*range.start())..=end.saturating_sub(1).min(*range.end());
}

impl Narrowing {
    pub fn new<'a>(
        history: &History,
        plan: &[u8],
        values: impl Iterator<Item = ValueRef<'a>>,
    ) -> Result<Narrowing> {
        let mut narrowing = Narrowing { txns: 1..=u64::MAX, source: None, seqs: 0..=u64::MAX };
        for (word, value) in plan.as_chunks().0.iter().zip(values) {
            match (*word, value) {
                ([letter @ (b'x' | b'n'), operator], ValueRef::Integer(number)) => {
                    let range = if letter == b'x' { &mut narrowing.txns } else { &mut narrowing.seqs };
                    cut(range, operator, number.max(0) as u64, number.saturating_add(1).max(0) as u64);
                }
                ([b's', _], ValueRef::Text(name)) => {
                    narrowing.source = Some(String::from_utf8_lossy(name).into())
                }
                // Times are compared as the texts that they are in the table.
                ([b't', operator], ValueRef::Text(text)) => {
                    let first_equal = history.first_at(|time| time_text(time).as_bytes() >= text)?;
                    let first_greater = history.first_at(|time| time_text(time).as_bytes() > text)?;
                    let mut txns = 1..=u64::MAX;
                    cut(&mut txns, operator, first_equal, first_greater);
                    // What came before the oldest kept may have fitted too.
                    let low = if *txns.start() == history.first { 1 } else { *txns.start() };
                    narrowing.txns = low.max(*narrowing.txns.start())..=*txns.end().min(narrowing.txns.end());
                }
                _ => {}
            }
        }
        Ok(narrowing)
    }

    pub fn allows(&self, input: Option<(&str, u64)>) -> bool {
        input.is_none_or(|(source, seq)| {
            self.seqs.contains(&seq) && self.source.as_deref().is_none_or(|name| name == source)
        })
    }
}
