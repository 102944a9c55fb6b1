//! Each change of one row, with the input that made it.

use serde_json::json;
use twinlog_client::joined;
use twinlog_proto::RowHistory;

use crate::{
    History, Out, Result,
    index::Wanted,
    show::{cause, stamp},
    state::find,
};

pub(crate) fn changes(history: &History, row: &RowHistory, out: &mut Out) -> Result<()> {
    let (table, key) = find(history, &row.table, Some(&row.key))?;
    let (key, mut is_found) = (key.unwrap_or_default(), false);
    for txn in history.walk(history.all(), &Wanted::Row(table, &key))? {
        let txn = txn?;
        txn.steps(|step| {
            for (op, settled) in step.effects() {
                let Some((_, _, value)) = op.as_write().filter(|write| (write.0, write.1) == (table, &key))
                else {
                    continue;
                };
                let codec = history.codec(txn.number)?;
                let value = value
                    .map(|value| codec.message(&codec.catalog().tables[table as usize].value_type, value));
                let by = settled
                    .map_or(json!({ "source": null, "seq": null }), |settled| json!(cause(codec, settled)));
                out.line(&stamp(history, &txn, joined(by, json!({ "value": value }))))?;
                is_found = true;
            }
            Ok(())
        })?;
    }
    let never =
        (!is_found && history.first == 1).then(|| format!("{} has never had a row {}", row.table, row.key));
    never.into_iter().chain(history.shortfall()).try_for_each(|note| out.note(note))
}
