//! Running this build's handlers over recorded inputs, off line.
//!
//! Each input runs on the state that the log says it had, and is undone again. So one difference causes no others.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use prost::Message;
use serde_json::{Value, json};
use twinlog_client::{Codec, joined};
use twinlog_engine::{App, Rerun};
use twinlog_proto::{
    Cause, DenialKind, Failure, Held, InputId, Op, Outcome, Transaction,
    key::Key,
    packed::{Input, Packed},
    system::{HELD, UNKNOWN_TYPE},
};

use crate::{
    History, Out, Result,
    history::open_archive,
    index::Wanted,
    show::{self, stamp},
    state::{load_snapshot, rows_at},
    txn::{Numbering, Settled, Step, Txn},
    unreadable,
};

/// This build of an application, and a log that any build of it has written.
pub struct Replay<'a> {
    history: &'a History,
    app: Arc<App>,
    rerun: Rerun,
    codec: Codec,
    /// The last failure of each input that may yet be settled.
    failed: BTreeMap<InputId, Failure>,
}

impl<'a> Replay<'a> {
    /// It fails if the log is another application's.
    pub fn new(history: &'a History, app: impl FnOnce(&str) -> Option<App>) -> Result<Replay<'a>> {
        let (catalog, name) = (history.catalog()?, &history.catalog()?.application);
        let app = Arc::new(
            app(name)
                .ok_or(DenialKind::Invalid.because(format!("this program has no application {name}")))?,
        );
        let rerun = Rerun::over(app.clone(), catalog.clone());
        Ok(Replay {
            history,
            app,
            codec: Codec::new(rerun.catalog().clone()).map_err(unreadable)?,
            rerun,
            failed: BTreeMap::new(),
        })
    }

    /// Gives a line for each input of these transactions that does something else now, and then a line of counts.
    /// A range from 0 begins as early as the state is kept.
    pub fn compare(&mut self, range: RangeInclusive<u64>, out: &mut Out) -> Result<()> {
        let history = self.history;
        let oldest =
            open_archive(&history.path)?.snapshots().map_err(unreadable)?.first().map_or(0, |(txn, _)| *txn);
        let first = match *range.start() {
            0 if history.first == 1 => 1,
            0 => oldest + 1,
            first => history.check_has(first).map(|()| first)?,
        };
        history
            .doubt()
            .into_iter()
            .chain(history.shortfall().filter(|_| *range.start() == 0))
            .try_for_each(|note| out.note(note))?;
        let (last, mut counts) = (history.last.min(*range.end()), [0u64; 3]);
        self.pass(first, last, |replay, txn, step| {
            match step {
                Step::Failure(failure) if failure.action != "load" => {
                    drop(replay.failed.insert(failure.input(), (**failure).clone()))
                }
                Step::Input(settled)
                    if !matches!(
                        settled.outcome,
                        Outcome::Parked | Outcome::Refused | Outcome::Duplicate
                    ) =>
                {
                    let id = (!replay.failed.is_empty())
                        .then(|| InputId { source: settled.source.into(), seq: settled.seq });
                    let failure = id.as_ref().and_then(|id| replay.failed.get(id)).cloned();
                    if txn.number >= first {
                        let verdict = replay.compare_input(txn, settled, failure.as_ref())?;
                        counts[verdict.as_ref().map_or(2, |difference| usize::from(difference.is_some()))] +=
                            1;
                        verdict.flatten().into_iter().try_for_each(|difference| out.line(&difference))?;
                    }
                    id.filter(|_| !is_held(settled.outcome)).and_then(|id| replay.failed.remove(&id));
                }
                _ => {}
            }
            Ok(())
        })?;
        let [same, different, left_out] = counts;
        out.line(&json!({ "first_txn": first, "last_txn": last, "same": same, "different": different, "left_out": left_out }))?;
        out.flush()
    }

    /// Returns nothing for an input that cannot be run off line, and otherwise how it differs, if it does.
    fn compare_input(
        &mut self,
        txn: &Txn,
        recorded: &Settled,
        failure: Option<&Failure>,
    ) -> Result<Option<Option<Value>>> {
        if self.rerun.calls_outside(recorded.input) {
            return Ok(None);
        }
        let had_failed = !matches!(recorded.outcome, Outcome::Committed | Outcome::Rejected);
        let attempt = failure.map_or(1, |failure| failure.attempt + u64::from(!had_failed));
        let failure = failure.filter(|_| had_failed);
        if failure.is_some_and(|failure| cannot_be_repeated(failure) || had_another_state(failure)) {
            return Ok(None);
        }
        let node = failure.map_or("", |failure| &failure.node);
        let now = self.rerun.run(recorded.source, recorded.seq, attempt, node, recorded.input);
        let is_the_same = match &now {
            Ok((outcome, reason, effects)) => {
                (*outcome, &reason[..], &effects[..]) == (recorded.outcome, recorded.reason, recorded.effects)
            }
            Err(_) => had_failed,
        };
        if is_the_same {
            return Ok(Some(None));
        }
        let codec = self.history.codec(txn.number)?;
        let both = json!({ "recorded": result(codec, recorded), "now": self.describe(recorded, &now) });
        Ok(Some(Some(stamp(self.history, txn, joined(show::cause(codec, recorded), both)))))
    }

    fn describe(&self, input: &Settled, ran: &Ran) -> Value {
        match ran {
            Ok((outcome, reason, effects)) => {
                result(&self.codec, &Settled { outcome: *outcome, reason, effects, ..*input })
            }
            Err(error) => {
                json!({ "outcome": "failed", "reason": Cause::text(error), "writes": [], "outputs": [] })
            }
        }
    }

    /// Runs an input's last failed attempt again: on the state that it had, or the latest if that is gone.
    pub fn reproduce(&mut self, input: &InputId, out: &mut Out) -> Result<()> {
        let (history, mut found) = (self.history, None);
        for txn in history.walk(history.all(), &Wanted::Inputs(&input.source, input.seq..=input.seq))? {
            let txn = txn?;
            txn.steps(|step| {
                if let Step::Failure(failure) = step
                    && failure.input() == *input
                {
                    found = Some((txn.number, *failure));
                }
                Ok(())
            })?;
        }
        let mut line = None;
        if let Some((number, last)) = &found {
            if had_another_state(last) {
                out.note(
                    "any inputs before it in its batch were rolled back, and it runs without their effects"
                        .into(),
                )?;
            }
            let reached = self.pass(*number, *number, |replay, txn, step| {
                if matches!(step, Step::Failure(failure) if txn.number == *number && **failure == *last) {
                    line = Some(stamp(history, txn, replay.try_again(last)));
                }
                Ok(())
            });
            reached.or_else(|denial| if denial.kind == DenialKind::Gone { Ok(()) } else { Err(denial) })?;
        }
        if line.is_none() {
            let failure = found.map(|(_, failure)| Ok(failure)).unwrap_or_else(|| self.held(input))?;
            out.note(format!("{input} runs on the state as of transaction {}", history.last))?;
            self.pass(history.last + 1, history.last, |_, _, _| Ok(()))?;
            line = Some(self.try_again(&failure));
        }
        line.iter().try_for_each(|line| out.line(line))?;
        out.flush()
    }

    fn held(&self, input: &InputId) -> Result<Failure> {
        let key = (input.source.clone(), input.seq).to_bytes();
        let row = rows_at(self.history, self.history.last, &Wanted::Row(HELD.id, &key))?.pop();
        let failure = row.and_then(|(_, held)| Held::decode(&held[..]).ok()?.failure);
        failure.ok_or(
            DenialKind::NotFound.because(format!("{input} is not held, and the log has no failure of it")),
        )
    }

    fn try_again(&mut self, failure: &Failure) -> Value {
        let Failure { source, seq, node, attempt, payload, r#type, .. } = failure;
        let input =
            Input { type_id: self.rerun.catalog().type_id(r#type).unwrap_or(UNKNOWN_TYPE), key: "", payload };
        let ran = self.rerun.run(source, *seq, (*attempt).max(1), node, input);
        let settled =
            Settled { source, seq: *seq, input, effects: &[], outcome: Outcome::Skipped, reason: "" };
        let recorded = json!({ "outcome": if *attempt > 0 { "failed" } else { "parked" }, "reason": failure.error_text() });
        joined(
            show::cause(&self.codec, &settled),
            json!({ "recorded": recorded, "now": self.describe(&settled, &ran) }),
        )
    }

    /// Builds the state up to `last`, from a snapshot before `first`. `visit` sees each step before it takes effect.
    fn pass(
        &mut self,
        first: u64,
        last: u64,
        mut visit: impl FnMut(&mut Self, &Txn, &Step) -> Result<()>,
    ) -> Result<()> {
        let (history, catalog) = (self.history, self.history.catalog()?);
        let start = load_snapshot(history, first - 1, |puts| match puts {
            Some(puts) => {
                let held =
                    Op::all(puts).flatten().filter_map(Op::as_write).filter(|(table, ..)| *table == HELD.id);
                let failures = held.filter_map(|(_, _, held)| Held::decode(held?).ok()?.failure);
                self.failed.extend(failures.map(|failure| (failure.input(), failure)));
                self.rerun.apply(Transaction { totals: None, ops: puts.to_vec().into() }).is_ok()
            }
            None => {
                self.failed.clear();
                self.rerun = Rerun::over(self.app.clone(), catalog.clone());
                true
            }
        })?;
        for txn in history.walk(start + 1..=last, &Wanted::All)? {
            let txn = txn?;
            self.rerun
                .apply(Transaction { totals: txn.totals.clone(), ops: Default::default() })
                .map_err(unreadable)?;
            txn.steps(|step| {
                visit(self, &txn, &step)?;
                let mut loose = Vec::new();
                let ops = match step {
                    Step::Input(settled) => txn.ops.slice_ref(settled.effects),
                    Step::Other(op @ (Op::Put { .. } | Op::Delete { .. })) => {
                        op.pack(&mut loose);
                        loose.into()
                    }
                    _ => return Ok(()),
                };
                self.rerun.apply(Transaction { totals: None, ops }).map_err(unreadable)
            })?;
        }
        Ok(())
    }
}

type Ran = std::result::Result<(Outcome, String, Vec<u8>), Vec<Cause>>;

/// It would take this process down too, or it met a limit that only the engine has.
fn cannot_be_repeated(failure: &Failure) -> bool {
    failure.error.iter().any(|cause| ["crash", "hang", "oversize"].iter().any(|kind| cause.is(kind)))
}

/// The inputs before it in its batch were rolled back, so the log lacks the state that it ran on.
fn had_another_state(failure: &Failure) -> bool {
    failure.action.ends_with("-and-stop") || failure.action == "load"
}

fn is_held(outcome: Outcome) -> bool {
    matches!(outcome, Outcome::Quarantined | Outcome::DeadLettered)
}

/// What an input came to, without the numbers of its outputs.
fn result(codec: &Codec, settled: &Settled) -> Value {
    let mut input = json!(show::input(codec, settled, &mut Numbering(Vec::new())));
    for output in input["outputs"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        output.shift_remove("seq");
    }
    ["outcome", "reason", "writes", "outputs"].into_iter().map(|field| (field, input[field].take())).collect()
}
