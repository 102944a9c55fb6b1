//! `log status` and `log show`

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use twinlog_client::{Codec, time_text};
use twinlog_proto::{
    Entry, Failure, Op, Source,
    packed::{Packed, Typed},
    system::SOURCES,
};

use super::{Cluster, operate::consumers, status::Survey};
use crate::output;

#[derive(clap::Subcommand)]
pub(super) enum Log {
    /// Show how far each node's log reaches, and each source, channel and consumer
    Status,
    /// Show one transaction: its inputs, and what each of them did
    Show {
        /// The transaction's number
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        txn: u64,
    },
}

impl Log {
    pub async fn run(self, cluster: &Cluster) -> anyhow::Result<()> {
        let Log::Show { txn } = self else { return status(cluster).await };
        let entries = cluster.client.log(txn).await?;
        let transaction = describe(
            &cluster.client.codec().await?,
            entries.first().context("the node sent no transaction")?,
        )?;
        if cluster.json { output::line(transaction) } else { print_transaction(&transaction) }
    }
}

async fn status(cluster: &Cluster) -> anyhow::Result<()> {
    let survey = Survey::take(cluster).await;
    ensure!(survey.reachable().next().is_some(), "no node can be reached");
    let nodes = survey.nodes.iter().map(|(node, status)| {
        let log = status.as_ref().and_then(|status| status.log);
        let txn = |field: fn(twinlog_proto::LogStatus) -> u64| log.map(field).filter(|txn| *txn > 0);
        json!({
            "name": node.name,
            "term": txn(|log| log.term),
            "first_txn": txn(|log| log.first_txn).filter(|_| !node.witness),
            "synced_txn": txn(|log| log.synced_txn),
            "committed_txn": txn(|log| log.committed_txn),
            "applied_txn": txn(|log| log.applied_txn),
            "snapshot_txn": txn(|log| log.snapshot_txn),
            "bytes": log.map(|log| log.bytes),
        })
    });
    let (nodes, mut sources, mut channels, mut cursors) =
        (nodes.collect::<Vec<_>>(), Vec::new(), Vec::new(), Vec::new());
    if let Some(leader) = survey.leader() {
        let rows = cluster.client.table::<String, Source>(SOURCES.name).await?;
        sources.extend(rows.iter().map(|(name, source)| json!({ "source": name, "floor": source.floor })));
        let (codec, totals) = (cluster.client.codec().await?, leader.totals.clone().unwrap_or_default());
        channels.extend(
            (0..)
                .zip(&codec.catalog().channels)
                .map(|(id, name)| json!({ "channel": name, "last_seq": totals.channel_end(id) })),
        );
        cursors = consumers(cluster).await?;
    }
    if cluster.json {
        let last_txn = survey.newest().and_then(|status| status.log).map(|log| log.applied_txn);
        return output::line(
            json!({ "last_txn": last_txn, "nodes": nodes, "sources": sources, "channels": channels, "consumers": cursors }),
        );
    }
    output::json_table(
        ["name", "term", "first_txn", "synced_txn", "committed_txn", "applied_txn", "snapshot_txn", "bytes"],
        &nodes,
    )?;
    section(["source", "floor"], &sources)?;
    section(["channel", "last_seq"], &channels)?;
    section(["consumer", "channel", "seq", "lag", "holds_log"], &cursors)
}

fn section<const N: usize>(fields: [&str; N], rows: &[Value]) -> anyhow::Result<()> {
    if rows.is_empty() { Ok(()) } else { output::line("").and_then(|()| output::json_table(fields, rows)) }
}

/// A transaction as JSON. The engine's own rows are left out.
fn describe(codec: &Codec, entry: &Entry) -> anyhow::Result<Value> {
    let (transaction, catalog) = (entry.transaction()?, codec.catalog());
    let ops = Op::all(&transaction.ops).collect::<Result<Vec<_>, _>>()?;
    // Outputs are not numbered one by one, so count back from where each channel ends.
    let mut channel_seqs = transaction.totals.clone().unwrap_or_default().channel_ends;
    for op in &ops {
        if let Op::Output { channel, .. } = op {
            channel_seqs.get_mut(*channel as usize).into_iter().for_each(|seq| *seq = seq.saturating_sub(1));
        }
    }
    let type_name = |id| codec.display_name(codec.type_name(id));
    let write = |table: u32, key, value: Option<&[u8]>| {
        let table = catalog.tables.get(table as usize).filter(|table| !table.name.starts_with('$'))?;
        let value = value.map(|value| codec.message(&table.value_type, value));
        Some(json!({ "table": table.name, "key": Codec::key(table, key), "value": value }))
    };

    let (mut inputs, mut failures, mut notes, mut writes, mut outputs, mut reports) =
        (vec![], vec![], vec![], vec![], vec![], vec![]);
    let (mut source, mut seq, mut message) = ("", 0, Typed { type_id: 0, payload: &[] });
    for op in ops {
        match op {
            Op::Source { name, first_seq } => (source, seq) = (name, first_seq),
            Op::Input(input) => {
                message = Typed { type_id: input.type_id, payload: input.payload };
                // What stands between two inputs is a failure's report, or the removal of a timer that has fired.
                writes.clear();
                reports.append(&mut outputs);
            }
            Op::Put { table, key, value } => writes.extend(write(table, key, Some(value))),
            Op::Delete { table, key } => writes.extend(write(table, key, None)),
            Op::Output { channel, message } => {
                let seq = channel_seqs.get_mut(channel as usize).context("an output is on no channel")?;
                *seq += 1;
                let channel = catalog.channels.get(channel as usize);
                outputs.push(json!({ "channel": channel, "seq": seq, "type": type_name(message.type_id), "message": codec.typed(message) }));
            }
            Op::Outcome { outcome, reason } => {
                inputs.push(json!({
                    "source": source, "seq": seq, "type": type_name(message.type_id), "message": codec.typed(message),
                    "outcome": outcome.name(), "reason": Some(reason).filter(|reason| !reason.is_empty()),
                    "writes": std::mem::take(&mut writes), "outputs": std::mem::take(&mut outputs),
                }));
                seq += 1;
            }
            Op::Failure(failure) => {
                failures.push(codec.failure(&<Failure as prost::Message>::decode(failure)?))
            }
            Op::Note(text) => notes.push(text),
        }
    }
    let time = transaction.totals.as_ref().map(|totals| time_text(totals.time));
    reports.append(&mut outputs);
    notes.extend(time.is_none().then_some("a new leader's first entry"));
    Ok(
        json!({ "txn": entry.index, "term": entry.term, "time": time, "notes": notes, "inputs": inputs, "failures": failures, "reports": reports }),
    )
}

fn print_transaction(transaction: &Value) -> anyhow::Result<()> {
    let text = |value: &Value| output::plain(value.as_str().unwrap_or_default());
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let name =
        |input: &Value| format!("{}:{} {}", text(&input["source"]), input["seq"], text(&input["type"]));
    let mut lines = vec![format!(
        "transaction {}, term {}  {}",
        transaction["txn"],
        transaction["term"],
        text(&transaction["time"])
    )];
    lines.extend(list(&transaction["notes"]).iter().map(text));
    for failure in list(&transaction["failures"]) {
        let (node, action, error) =
            (text(&failure["node"]), text(&failure["action"]), text(&failure["error"]));
        lines.push(format!(
            "{} {} failed on {node} in attempt {} ({action}): {error}",
            name(&failure),
            failure["payload"],
            failure["attempt"]
        ));
    }
    for input in list(&transaction["inputs"]) {
        lines.push(format!(
            "{} {} {} {}",
            name(&input),
            input["message"],
            text(&input["outcome"]),
            text(&input["reason"])
        ));
        let write = |write: &Value| {
            format!("  write {} {} = {}", text(&write["table"]), write["key"], write["value"])
        };
        let send = |sent: &Value| {
            format!(
                "  send {}:{} {} {}",
                text(&sent["channel"]),
                sent["seq"],
                text(&sent["type"]),
                sent["message"]
            )
        };
        lines
            .extend(list(&input["writes"]).iter().map(write).chain(list(&input["outputs"]).iter().map(send)));
    }
    lines.iter().try_for_each(|line| output::line(line.trim_end()))
}
