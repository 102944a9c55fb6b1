//! `log query`

use std::{cell::RefCell, time::Duration};

use serde_json::Value;
use twinlog_proto::{Sql, question::Kind};

use super::asking::{Asked, by_lines};
use crate::{commands::duration, output};

/// A table's columns are as wide as so many rows need.
const ALIGNED_ROWS: usize = 1000;

#[derive(clap::Args)]
pub(in crate::commands) struct Query {
    /// One SELECT, in SQLite's dialect, over transactions, inputs, writes, outputs and failures
    sql: String,
    /// Print CSV. Text that a spreadsheet would run gets a ' before it
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// End the query after this time, which is at most 1h
    #[arg(long, default_value = "30s", value_parser = duration)]
    timeout: Duration,
}

impl Query {
    pub(super) async fn run(self, asked: &Asked, json: bool) -> anyhow::Result<()> {
        let timeout_ms = self.timeout.as_millis().clamp(1, u32::MAX.into()) as u32;
        let question = Kind::Sql(Sql { text: self.sql, timeout_ms });
        if json {
            return asked.print(question, true, |_| Ok(())).await;
        }
        let rows = RefCell::new(Vec::<Vec<Value>>::new());
        let flush = || {
            if self.csv {
                print_csv(rows.take())
            } else {
                output::table(rows.take().iter().map(|row| row.iter().map(output::cell)))
            }
        };
        let mut add_rows = by_lines(|row| {
            rows.borrow_mut().push(if let Value::Object(row) = row {
                row.into_values().collect()
            } else {
                Vec::new()
            });
            if rows.borrow().len() >= ALIGNED_ROWS { flush() } else { Ok(()) }
        });
        let mut print = |finding: twinlog_proto::Finding| {
            rows.borrow_mut().extend(
                (!finding.columns.is_empty())
                    .then(|| finding.columns.iter().cloned().map(Value::from).collect()),
            );
            add_rows(finding)
        };
        asked.ask(question, &mut print).await?;
        flush()
    }
}

fn print_csv(rows: Vec<Vec<Value>>) -> anyhow::Result<()> {
    let cell = |value: Value| match value {
        Value::Null => String::new(),
        Value::String(text) if could_be_a_formula(&text) => format!("'{text}"),
        Value::String(text) => text,
        number => number.to_string(),
    };
    // Quotes keep a semicolon or a tab from starting a new cell in a spreadsheet that splits at those.
    let mut writer =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row.into_iter().map(cell)))?;
    output::flush(&mut writer.into_inner()?)
}

fn could_be_a_formula(text: &str) -> bool {
    let is_negative_number =
        text.strip_prefix('-').is_some_and(|rest| rest.parse::<u64>().is_ok() && !rest.starts_with('+'));
    text.starts_with(['\t', '\r', '\n'])
        || text.trim_start().starts_with(['=', '+', '-', '@']) && !is_negative_number
}
