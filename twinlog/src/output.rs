//! Standard output.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
};

/// Whoever read our output has closed the pipe, which is no fault.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct ReaderGone;

/// Writes `buffer` out, and empties it.
pub(crate) fn flush(buffer: &mut Vec<u8>) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(buffer).and_then(|()| stdout.flush());
    buffer.clear();
    written.map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => ReaderGone.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    })
}

pub(crate) fn flush_if_full(buffer: &mut Vec<u8>) -> anyhow::Result<()> {
    if buffer.len() >= 64 << 10 { flush(buffer) } else { Ok(()) }
}

pub(crate) fn line(text: impl Display) -> anyhow::Result<()> {
    flush(&mut format!("{text}\n").into_bytes())
}

/// Users' text, with nothing in it that a terminal would act on.
pub(crate) fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Prints rows in aligned columns.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> anyhow::Result<()> {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{:width$}", plain(cell))).collect();
        line(cells.join("  ").trim_end())
    })
}

/// Prints some fields of JSON objects as a table with a header.
pub(crate) fn json_table<const N: usize>(
    fields: [&str; N],
    objects: &[serde_json::Value],
) -> anyhow::Result<()> {
    let cell = |value: &serde_json::Value| match value {
        serde_json::Value::Null => "-".into(),
        serde_json::Value::String(text) => text.clone(),
        value => value.to_string(),
    };
    let rows = objects.iter().map(|object| fields.map(|field| cell(&object[field])));
    table(std::iter::once(fields.map(|field| field.replace('_', " "))).chain(rows))
}
