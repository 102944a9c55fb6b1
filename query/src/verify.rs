//! Checking one copy of the log and its snapshots.

use std::collections::BTreeSet;

use serde_json::json;
use twinlog_proto::{Denial, Op, Totals, Verify, packed::Packed};
use twinlog_txlog::SNAPSHOT_FILE;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{History, Out, Result, history::open_archive, index::Wanted, txn::Txn, unreadable};

/// Reading a transaction checks its checksums, its number and its term.
pub(crate) fn verify(history: &History, question: Verify, digests_to: u64, out: &mut Out) -> Result<()> {
    let Verify { first_txn, digests_from, digest_txns } = question;
    let last = if first_txn > 0 { digests_to } else { history.last };
    let (mut before, mut bytes, mut digest) =
        ((history.first.max(first_txn) == 1).then(Totals::default), 0, None);
    for txn in history.walk(first_txn..=last, &Wanted::All)? {
        let txn = txn?;
        check_follows(&txn, before.as_ref())?;
        bytes += txn.payload.len();
        if digest_txns > 0 && (digests_from..=digests_to).contains(&txn.number) {
            let (first, so_far) = digest.take().unwrap_or((txn.number, 0));
            let hash = xxh3_64_with_seed(&txn.payload, so_far ^ txn.term);
            match txn.number.is_multiple_of(digest_txns) || txn.number == digests_to {
                true => out.line(
                    &json!({ "first_txn": first, "last_txn": txn.number, "digest": format!("{hash:016x}") }),
                )?,
                false => digest = Some((first, hash)),
            }
        }
        before = txn.totals.or(before);
    }
    if first_txn == 0 {
        check_snapshots(history)?;
    }
    if let Some(place) = &history.tail {
        let next = history.last + 1;
        return Err(unreadable(format_args!(
            "transaction {next} is torn or damaged in {place}; a start of the node cuts it off"
        )));
    }
    let name = open_archive(&history.path)?.manifest().state.clone().unwrap_or_default().name;
    out.line(&json!({ "name": name, "first_txn": history.first, "last_txn": last, "bytes": bytes }))
}

/// Time goes on, and each channel goes on from where it ended.
fn check_follows(txn: &Txn, before: Option<&Totals>) -> Result<()> {
    let (Some(totals), Some(before)) = (&txn.totals, before) else { return txn.steps(|_| Ok(())) };
    let mut ends = before.channel_ends.clone();
    ends.resize(ends.len().max(totals.channel_ends.len()), 0);
    let mut inputs = 0u64;
    for op in Op::all(&txn.ops) {
        match op.map_err(|_| flaw(txn, "cannot be decoded"))? {
            Op::Output { channel, .. } => {
                *ends.get_mut(channel as usize).ok_or_else(|| flaw(txn, "sends on no channel"))? += 1
            }
            Op::Outcome { .. } => inputs += 1,
            _ => {}
        }
    }
    let count = |totals: &Totals| totals.outcomes.iter().fold(0u64, |sum, count| sum.wrapping_add(*count));
    match () {
        () if totals.time < before.time => Err(flaw(txn, "is earlier than the one before")),
        () if (0..).zip(ends).any(|(channel, end)| totals.channel_end(channel) != end) => {
            Err(flaw(txn, "misnumbers its outputs"))
        }
        () if count(before).wrapping_add(inputs) != count(totals) => Err(flaw(txn, "miscounts its inputs")),
        () => Ok(()),
    }
}

fn flaw(txn: &Txn, what: &str) -> Denial {
    unreadable(format_args!("transaction {} passes its checksum but {what}", txn.number))
}

fn check_snapshots(history: &History) -> Result<()> {
    let check = || {
        let mut archive = open_archive(&history.path)?;
        let (base, latest) =
            (archive.base().index, archive.pieces(SNAPSHOT_FILE).next().and_then(std::result::Result::ok));
        let files = archive.snapshots().map_err(unreadable)?.into_iter().map(|(_, file)| file);
        for file in BTreeSet::from_iter(files.chain([SNAPSHOT_FILE.into()])) {
            if let Some(place) = archive.pieces(&file).find_map(std::result::Result::err) {
                return Err(unreadable(format_args!("a snapshot is damaged in {place}")));
            }
        }
        match latest.map_or(0, |piece| piece.txn) >= base {
            true => Ok(()),
            false => Err(unreadable(format_args!("there is no snapshot of transactions 1 to {base}"))),
        }
    };
    // A snapshot that is replaced or removed while it is read seems damaged, the first time.
    check().or_else(|_| check())
}
