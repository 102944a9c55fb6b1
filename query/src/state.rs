//! The state as of a transaction: the last snapshot before it, and the log from there on.

use std::collections::HashMap;

use prost::Message;
use serde_json::json;
use twinlog_client::{Codec, CodecError, ConsumerLag, time_text};
use twinlog_proto::{
    Denial, DenialKind, Op, Source, StateAt, Totals,
    key::Key,
    packed::Packed,
    system::{CURSORS, SOURCES},
};

use crate::{History, Out, Result, history::open_archive, index::Wanted, unreadable};

/// Tables and keys, in order, with their values.
pub(crate) type Rows = Vec<((u32, Box<[u8]>), Vec<u8>)>;

/// A table's id, and a key that people have typed, encoded.
pub(crate) fn find(history: &History, table: &str, key: Option<&str>) -> Result<(u32, Option<Vec<u8>>)> {
    let denial = |error| match error {
        CodecError::Unknown(why) => DenialKind::NotFound.because(why),
        CodecError::Invalid(why) => DenialKind::Invalid.because(why),
    };
    let codec = history.codec(history.last)?;
    let info = codec.table(table).map_err(denial)?;
    let key = key.map(|key| Codec::parse_key(info, key)).transpose().map_err(denial)?;
    Ok((codec.catalog().table_id(table).unwrap_or_default(), key))
}

/// Gives `load` the packed rows of the last sound snapshot up to `txn`, until it returns false, and returns that
/// snapshot's transaction. Before each snapshot that it tries, `load` gets nothing, and is to start afresh.
pub(crate) fn load_snapshot(
    history: &History,
    txn: u64,
    mut load: impl FnMut(Option<&[u8]>) -> bool,
) -> Result<u64> {
    let mut archive = open_archive(&history.path)?;
    let (snapshots, mut damage) = (archive.snapshots().map_err(unreadable)?, None);
    'snapshots: for (taken_at, file) in snapshots.iter().rev().filter(|(taken_at, _)| *taken_at <= txn) {
        load(None);
        let mut pieces = archive.pieces(file);
        loop {
            (history.check)()?;
            match pieces.next() {
                Some(Ok(piece)) if piece.txn == *taken_at => {
                    if !load(Some(&piece.rows.unwrap_or_default().ops)) || piece.last {
                        return Ok(*taken_at);
                    }
                }
                other => {
                    damage = other.and_then(std::result::Result::err).or(damage);
                    continue 'snapshots;
                }
            }
        }
    }
    load(None);
    match (damage, snapshots.first()) {
        _ if history.first == 1 => Ok(0),
        (None, Some((oldest, _))) if *oldest > txn => Err(DenialKind::Gone.because(format!(
            "retention has removed the state as of transaction {txn}; it is kept for {oldest} to {}",
            history.last
        ))),
        (Some(place), _) => Err(unreadable(format_args!("a snapshot is damaged in {place}"))),
        _ => Err(unreadable("there is no snapshot from which the log goes on")),
    }
}

/// Some tables, or one row, as of a transaction.
pub(crate) fn rows_at(history: &History, txn: u64, wanted: &Wanted) -> Result<Rows> {
    let ids = match wanted {
        Wanted::Tables(ids) => ids,
        Wanted::Row(id, _) => std::slice::from_ref(id),
        _ => &[][..],
    };
    let mut tables = vec![HashMap::<Box<[u8]>, Vec<u8>>::new(); ids.len()];
    let apply = |tables: &mut Vec<HashMap<_, Vec<u8>>>, ops: &[u8]| {
        for (id, key, value) in Op::all(ops).flatten().filter_map(Op::as_write) {
            let place = ids.iter().position(|wanted| *wanted == id);
            let Some(place) = place.filter(|_| !matches!(wanted, Wanted::Row(_, other) if *other != key))
            else {
                continue;
            };
            match (tables[place].get_mut(key), value) {
                (Some(old), Some(value)) => value.clone_into(old),
                (None, Some(value)) => drop(tables[place].insert(Box::from(key), value.into())),
                (_, None) => drop(tables[place].remove(key)),
            }
        }
    };
    let start = load_snapshot(history, txn, |puts| {
        match puts {
            Some(puts) => apply(&mut tables, puts),
            None => tables.iter_mut().for_each(HashMap::clear),
        }
        !matches!(wanted, Wanted::Row(..)) || tables[0].is_empty()
    })?;
    history.walk(start + 1..=txn, wanted)?.try_for_each(|txn| txn.map(|txn| apply(&mut tables, &txn.ops)))?;
    let rows = ids
        .iter()
        .zip(tables)
        .flat_map(|(id, rows)| rows.into_iter().map(|(key, value)| ((*id, key), value)));
    let mut rows: Rows = rows.collect();
    rows.sort_unstable();
    Ok(rows)
}

/// The transaction that a number or a time stands for.
fn resolve(history: &History, at: &str) -> Result<u64> {
    if let Ok(txn) = at.parse() {
        let is_base = txn > 0 && txn + 1 == history.first;
        return if is_base { Ok(txn) } else { history.check_has(txn).map(|()| txn) };
    }
    let neither = |error| {
        DenialKind::Invalid.because(format!(
            "{at} is neither a transaction nor a time such as 2030-01-31T17:00:00Z: {error}"
        ))
    };
    let time = at.parse::<jiff::Timestamp>().map_err(neither)?.as_microsecond();
    match history.first_at(|later| i128::from(later) > time.into())? {
        next if next > history.first => Ok(next - 1),
        _ if history.first > 1 => Err(history.gone(&format!("{at} is before the oldest transaction kept"))),
        _ => Err(DenialKind::NotFound.because(format!("{at} is before the first transaction"))),
    }
}

pub(crate) fn state_at(history: &History, question: &StateAt, out: &mut Out) -> Result<()> {
    let (table, key) = find(history, &question.table, question.key.as_deref())?;
    let txn = if question.at.is_empty() { history.last } else { resolve(history, &question.at)? };
    let (codec, tables) = (history.codec(txn)?, [table]);
    let rows = rows_at(
        history,
        txn,
        &key.as_deref().map_or(Wanted::Tables(&tables), |key| Wanted::Row(table, key)),
    )?;
    if let Some(key) = question.key.as_ref().filter(|_| rows.is_empty()) {
        out.note(format!("table {} had no row {key} as of transaction {txn}", question.table))?;
    }
    let info = &codec.catalog().tables[table as usize];
    rows.iter()
        .try_for_each(|((_, key), value)| out.write(|lines| codec.write_row(info, txn, (key, value), lines)))
}

fn decoded<K: Key, V: Message + Default>(rows: &Rows, table: u32) -> impl Iterator<Item = (K, V)> {
    let rows = rows.iter().filter(move |((id, _), _)| *id == table);
    rows.filter_map(|((_, key), value)| K::decode(&mut &key[..]).ok().zip(V::decode(&value[..]).ok()))
}

fn latest_totals(history: &History) -> std::result::Result<Totals, Denial> {
    let last_with_totals = history.first_at(|_| false)?.saturating_sub(1);
    let mut txns = history.walk(last_with_totals..=last_with_totals, &Wanted::All)?;
    Ok(txns.next().transpose()?.and_then(|txn| txn.totals).unwrap_or_default())
}

pub(crate) fn terms(history: &History, out: &mut Out) -> Result<()> {
    let starts = open_archive(&history.path)?.manifest().term_starts.clone();
    for start in starts.iter().filter(|start| history.all().contains(&start.index)) {
        // A leader's first entry has no time, and goes with the transaction after it.
        let mut txns = history.walk(start.index..=history.last, &Wanted::All)?;
        let time = txns.find_map(|txn| txn.map(|txn| txn.time()).transpose()).transpose()?;
        out.line(&json!({ "term": start.term, "first_txn": start.index, "time": time }))?;
    }
    Ok(())
}

pub(crate) fn overview(history: &History, out: &mut Out) -> Result<()> {
    let (mut archive, catalog, totals) =
        (open_archive(&history.path)?, history.catalog()?, latest_totals(history)?);
    let rows = rows_at(history, history.last, &Wanted::Tables(&[SOURCES.id, CURSORS.id]))?;
    let sources = decoded(&rows, SOURCES.id)
        .map(|(name, source): (String, Source)| json!({ "source": name, "floor": source.floor }));
    let channels = (0..)
        .zip(&catalog.channels)
        .map(|(id, name)| json!({ "channel": name, "last_seq": totals.channel_end(id) }));
    let consumers =
        decoded(&rows, CURSORS.id).map(|(key, cursor)| ConsumerLag::new(key, &cursor, catalog, &totals));
    let snapshots = archive.snapshots().map_err(unreadable)?.into_iter().map(|(txn, file)| {
        json!({ "txn": txn, "bytes": history.path.join(file).metadata().map(|about| about.len()).ok() })
    });
    let (snapshots, manifest) = (Vec::from_iter(snapshots), archive.manifest());
    let terms = manifest.term_starts.iter().filter(|start| start.index <= history.last);
    out.line(&json!({
        "node": manifest.state.as_ref().map(|state| &state.name),
        "first_txn": history.first,
        "committed_txn": history.committed,
        "last_txn": history.last,
        "last_time": Some(totals.time).filter(|time| *time > 0).map(time_text),
        "bytes": archive.bytes(),
        "held_by": Some(&totals.kept_for).filter(|consumer| !consumer.is_empty()),
        "terms": Vec::from_iter(terms.map(|start| json!({ "term": start.term, "first_txn": start.index }))),
        "snapshots": snapshots,
        "sources": Vec::from_iter(sources),
        "channels": Vec::from_iter(channels),
        "consumers": Vec::from_iter(consumers),
    }))
}
