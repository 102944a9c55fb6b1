//! All that the log says of one input, and of the timers that it set.

use std::collections::VecDeque;

use serde_json::{Value, json};
use twinlog_client::joined;
use twinlog_client::{Codec, time_text};
use twinlog_proto::{
    DenialKind, InputId, Op,
    key::{Key, Rest},
    system::{DUE, TIMER_SOURCE},
};

use crate::{
    History, Out, Result,
    index::Wanted,
    show::{self, stamp},
    txn::{Step, Txn, held_by},
};

/// A timer that sets itself again would never end.
const TIMERS_MAX: usize = 100;

/// A timer's key in `$due`, and the place in the log at which it was set: the transaction, and the step.
struct SetTimer(Vec<u8>, (u64, usize));

pub(crate) fn trace(history: &History, input: InputId, out: &mut Out) -> Result<()> {
    let mut timers = VecDeque::new();
    if !trace_input(history, &input, &mut timers, out)? {
        return Err(match history.shortfall() {
            Some(_) => {
                history.gone(&format!("{input} is not in what is kept, so it is older or was never taken in"))
            }
            None => DenialKind::NotFound.because(format!("{input} has not been taken in")),
        });
    }
    for _ in 0..TIMERS_MAX {
        let Some(timer) = timers.pop_front() else { break };
        if let Some(fired) = trace_timer(history, &timer, out)? {
            trace_input(history, &fired, &mut timers, out)?;
        }
    }
    let more = (!timers.is_empty()).then(|| format!("only the first {TIMERS_MAX} timers have been followed"));
    more.into_iter().chain(history.shortfall()).try_for_each(|note| out.note(note))
}

fn event(history: &History, txn: &Txn, name: &str, rest: impl serde::Serialize) -> Value {
    joined(json!({ "event": name }), stamp(history, txn, rest))
}

/// Returns whether the log has anything on it.
fn trace_input(
    history: &History,
    input: &InputId,
    timers: &mut VecDeque<SetTimer>,
    out: &mut Out,
) -> Result<bool> {
    let (id, mut is_found) = (input.to_string(), false);
    for txn in history.walk(history.all(), &Wanted::Inputs(&input.source, input.seq..=input.seq))? {
        let (txn, mut place, mut has_just_failed) = (txn?, 0, false);
        let (codec, mut numbering) = (history.codec(txn.number)?, txn.numbering());
        txn.steps(|step| {
            place += 1;
            let is_reported = std::mem::take(&mut has_just_failed);
            let line = match step {
                Step::Input(settled) if settled.is(input) => {
                    timers.extend(settled.effects().filter_map(|op| match op {
                        Op::Put { table, key, .. } if table == DUE.id => {
                            Some(SetTimer(key.into(), (txn.number, place)))
                        }
                        _ => None,
                    }));
                    event(history, &txn, "outcome", show::input(codec, &settled, &mut numbering))
                }
                Step::Failure(failure) if (&failure.source, failure.seq) == (&input.source, input.seq) => {
                    has_just_failed = true;
                    event(history, &txn, "failure", codec.failure(&failure))
                }
                Step::Other(op @ Op::Output { .. }) if is_reported => event(
                    history,
                    &txn,
                    "report",
                    json!({ "outputs": [show::output(codec, op, &mut numbering)] }),
                ),
                Step::Other(Op::Note(text))
                    if text.starts_with(&format!("{id} ")) || text.ends_with(&format!(" {id}")) =>
                {
                    event(history, &txn, "note", json!({ "note": text }))
                }
                step => {
                    for (op, _) in step.effects() {
                        if let Op::Output { channel, .. } = op {
                            numbering.next(channel);
                        }
                    }
                    return Ok(());
                }
            };
            is_found = true;
            out.line(&line)
        })?;
    }
    Ok(is_found)
}

/// Says what became of a timer, and returns its input if it has fired.
fn trace_timer(
    history: &History,
    SetTimer(due, set_at): &SetTimer,
    out: &mut Out,
) -> Result<Option<InputId>> {
    let (time, table, Rest(key)) = Key::decode(&mut &due[..]).map_err(crate::unreadable)?;
    let table = history
        .catalog()?
        .tables
        .get::<usize>(u64::try_into(table).unwrap_or(usize::MAX))
        .cloned()
        .unwrap_or_default();
    let timer = json!({ "timer": table.name, "key": Codec::key(&table, &key), "due": time_text(time) });
    let ends_it = |op: Op| matches!(op, Op::Delete { table, key } if table == DUE.id && key == due);
    for txn in history.walk(set_at.0..=history.last, &Wanted::Row(DUE.id, due))? {
        let (txn, mut place, mut has_fired, mut end) = (txn?, 0, false, None);
        txn.steps(|step| {
            place += 1;
            let is_later = (txn.number, place) > *set_at;
            let found = match step {
                Step::Input(settled) if has_fired => {
                    Some(("fired", InputId { source: settled.source.into(), seq: settled.seq }))
                }
                Step::Failure(failure) if has_fired => Some(("fired", failure.input())),
                Step::Other(op) if has_fired => held_by(op).map(|held| ("fired", held)),
                // What the input that set it did after that counts too.
                Step::Input(settled) if (txn.number, place) >= *set_at => {
                    let is_set =
                        |op: &Op| matches!(op, Op::Put { table, key, .. } if *table == DUE.id && key == due);
                    let last = settled.effects().filter(|op| ends_it(*op) || is_set(op)).last();
                    let by = InputId { source: settled.source.into(), seq: settled.seq };
                    last.filter(|op| ends_it(*op) || is_later).map(|_| ("cancelled or replaced", by))
                }
                Step::Other(op) => {
                    has_fired = is_later && ends_it(op);
                    None
                }
                _ => None,
            };
            end = end.take().or(found);
            Ok(())
        })?;
        if let Some((fate, InputId { source, seq })) = end {
            let line = joined(timer, json!({ "fate": fate, "source": source, "seq": seq }));
            out.line(&event(history, &txn, "timer", line))?;
            return Ok((fate == "fired" && source == TIMER_SOURCE).then_some(InputId { source, seq }));
        }
    }
    out.line(&joined(json!({ "event": "timer" }), joined(timer, json!({ "fate": "set" })))).map(|()| None)
}
