//! Telling a file that was sent before from one that only has its name, and from a copy under another.

use std::{collections::BTreeMap, io};

use twinlog_proto::{Settled, Source, system::ANONYMOUS};

use crate::{file::Spool, program::bad_use};

/// The running hashes that a source's row remembers, the latest first.
pub(crate) fn milestones(source: &Source) -> impl Iterator<Item = Settled> {
    let latest = Settled { seq: source.floor, hash: source.hash };
    [latest].into_iter().chain(source.milestones.iter().rev().copied())
}

fn known_seqs(source: &Source) -> impl Iterator<Item = u64> {
    milestones(source).chain(source.ahead.iter().copied()).map(|settled| settled.seq)
}

/// What a source has settled, if that is not the beginning of this file.
pub(crate) fn other_rows(spool: &mut Spool, source: &Source) -> io::Result<Option<String>> {
    let (floor, rows, hashes) = (source.floor, spool.rows(), spool.hashes(known_seqs(source).collect())?);
    let differs_ahead = source
        .ahead
        .iter()
        .any(|ahead| hashes.get(&ahead.seq).is_some_and(|hash| hash.content != ahead.hash));
    let differs = differs_ahead
        || milestones(source).any(|past| hashes.get(&past.seq).is_some_and(|hash| hash.running != past.hash));
    Ok(match differs {
        true => Some("other rows than this file begins with, or the same with other flags".into()),
        false => (floor > rows)
            .then(|| format!("{floor} rows, but this file has only {rows}, so it may be an older copy")),
    })
}

/// The rows that a source has settled must be this file's.
pub(crate) fn check_same_rows(spool: &mut Spool, name: &str, source: &Source) -> anyhow::Result<()> {
    let Some(why) = other_rows(spool, source)? else { return Ok(()) };
    Err(bad_use(format!(
        "source {name} has already sent {why}. Only if all of these are new inputs, give them a source of their own with --source"
    )))
}

/// A copy of a file, such as `pay (1).csv`, must not pay everyone again.
pub(crate) fn check_not_renamed(
    spool: &mut Spool,
    name: &str,
    others: &BTreeMap<String, Source>,
) -> anyhow::Result<()> {
    let others = || others.iter().filter(|(other, _)| !other.starts_with(ANONYMOUS));
    let hashes = spool.hashes(others().flat_map(|(_, source)| known_seqs(source)).collect())?;
    let was_sent_as = |source: &Source| {
        let is_ahead =
            |ahead: &Settled| hashes.get(&ahead.seq).is_some_and(|hash| hash.content == ahead.hash);
        let is_passed = |past: Settled| hashes.get(&past.seq).is_some_and(|hash| hash.running == past.hash);
        milestones(source).any(is_passed)
            || source.floor == 0 && !source.ahead.is_empty() && source.ahead.iter().all(is_ahead)
    };
    match others().find(|(_, source)| was_sent_as(source)) {
        Some((other, _)) => Err(bad_use(format!(
            "rows of this file have already been sent as source {other}. To send only what is new, add \
             --source {other:?}. To make all rows take effect again, add --source {name:?}"
        ))),
        None => Ok(()),
    }
}
