//! The one table of held inputs, and the ways into it that answer the sender.

use twinlog_proto::{
    Failure, Held, Op, Outcome, Redrive, Stop,
    held::Reason,
    packed::{Answer, Packed, Typed},
    system::{
        DEAD_LETTERS_CHANNEL, FAILURE_TYPE, HELD, QUARANTINE_CHANNEL, SOURCES, STOPS, Stopped, TIMER_SOURCE,
    },
};

use crate::{
    Action,
    attempt::{Attempt, Scratch, failure_of},
    batch::Batch,
    calls::Awaited,
    error::clip,
    failure::Verdict,
};

/// About what a held input takes beside its row's own bytes.
const OVERHEAD_BYTES: usize = 160;

fn size(held: &Held) -> u64 {
    (prost::Message::encoded_len(held) + OVERHEAD_BYTES) as u64
}

impl Batch<'_> {
    /// While the budget is used up, senders are pushed back instead of having more inputs held.
    pub(crate) fn may_hold_more(&self) -> bool {
        self.state.totals.held_bytes < self.settings.limits.held_bytes_max
    }

    pub(crate) fn held(&self, source: &str, seq: u64) -> Option<Held> {
        self.state.system(HELD, &(source.into(), seq))
    }

    /// Adds a row, or replaces the same input's.
    pub(crate) fn hold(
        &mut self,
        reason: Reason,
        failure: Failure,
        key: &str,
        (partition, position): (u64, u64),
    ) {
        let id = (failure.source.clone(), failure.seq);
        let (failure, idempotency_key) = (Some(failure), key.into());
        let output =
            if reason == Reason::Quarantined { self.state.totals.channel_end(QUARANTINE_CHANNEL) } else { 0 };
        let held = Held {
            reason: reason.into(),
            failure,
            idempotency_key,
            txn: self.txn,
            partition,
            position,
            output,
        };
        let replaced = self.state.system(HELD, &id).map_or(0, |replaced| size(&replaced));
        self.state.totals.held_bytes = self.state.totals.held_bytes + size(&held) - replaced;
        self.state.set_system(HELD, &id, Some(&held));
    }

    pub(crate) fn release(&mut self, source: &str, seq: u64) -> Option<Held> {
        self.state.take_system(STOPS, &Stopped::Input(source.into(), seq));
        let held = self.state.take_system(HELD, &(source.into(), seq))?;
        self.state.totals.held_bytes -= size(&held);
        Some(held)
    }

    /// The row that says that something has stopped on this failure.
    pub(crate) fn stop_row(&self, verdict: &Verdict) -> Stop {
        let failure = Some(Failure { payload: Default::default(), ..verdict.failure.clone() });
        Stop { failure, txn: self.txn, due: verdict.retry_at.unwrap_or(0), ..Stop::default() }
    }

    /// The row for an offender. One with no attempt left keeps its date if it fails again, as it does on the next
    /// primary, so that an operator's order to set it aside still means it.
    pub(crate) fn offender_row(&self, verdict: &Verdict, earlier: Option<Stop>) -> Stop {
        let txn = earlier.filter(|earlier| earlier.due == 0).map_or(self.txn, |earlier| earlier.txn);
        Stop { txn, ..self.stop_row(verdict) }
    }

    /// Records a failed input as skipped, dead-lettered, quarantined or parked, and appends its answer.
    pub(crate) fn conclude(&mut self, attempt: &Attempt, verdict: &Verdict, answers: &mut Vec<u8>) {
        let (outcome, kept) = match verdict.action {
            Action::LogAndContinue => (Outcome::Skipped, None),
            Action::DeadLetter => (Outcome::DeadLettered, Some((Reason::DeadLettered, DEAD_LETTERS_CHANNEL))),
            Action::QuarantineAndStop => {
                (Outcome::Quarantined, Some((Reason::Quarantined, QUARANTINE_CHANNEL)))
            }
            Action::StopPartition | Action::StopSource => (Outcome::Parked, None),
            Action::RollbackAndStop => unreachable!("it settles nothing"),
        };
        self.state.record(attempt.as_op());
        kept.inspect(|(_, channel)| {
            verdict.publish(|failure| self.state.send(*channel, FAILURE_TYPE, failure))
        });
        let reply = verdict.reply.as_ref().map(|(type_id, payload)| Typed { type_id: *type_id, payload });
        self.settle(
            Answer { reply, ..Answer::new(outcome, attempt.hash, &verdict.failure.error_text()) },
            answers,
        );
        if let Some((reason, _)) = kept {
            self.hold(reason, verdict.failure.clone(), attempt.key, (0, 0));
        }
    }

    /// A quarantined or dead-lettered input.
    pub(crate) fn set_aside(&self, source: &str, seq: u64) -> Option<Held> {
        self.held(source, seq).filter(Held::is_set_aside)
    }

    /// Gives an input that was set aside one more attempt, and appends its answer for the request with the
    /// content hash `hash`. If it fails it goes back to where it was, so a redrive loses and stops nothing.
    pub(crate) fn redrive(
        &mut self,
        redrive: &Redrive,
        hash: u64,
        called: Option<Awaited>,
        scratch: &mut Scratch,
    ) {
        let Redrive { source, seq } = redrive;
        let Some(held) = &self.set_aside(source, *seq) else {
            let floor = self.state.system(SOURCES, source).map_or(0, |row| row.floor);
            let floor = if source == TIMER_SOURCE { self.state.totals.timers_fired } else { floor };
            let (outcome, why) = match self.held(source, *seq) {
                Some(_) => (Outcome::Refused, "has not been set aside; `resume` lets it go on"),
                None if (1..=floor).contains(seq) => {
                    (Outcome::Duplicate, "is settled and not held; `log trace` shows how")
                }
                None => (Outcome::Refused, "is neither quarantined nor dead-lettered"),
            };
            let reason = format!("{}:{seq} {why}", clip(source));
            return Answer::new(outcome, hash, &reason).pack(&mut scratch.answers);
        };
        self.note(&format!("an operator redrove {source}:{seq}"));
        self.state.record(Op::Source { name: source, first_seq: *seq });
        let kind = self.kind(&failure_of(held).r#type);
        let (attempt, mut own) = (Attempt::at(held, &kind), self.scratch());
        match self.run(&attempt, called, &mut own) {
            Ok(_) => drop(self.release(source, *seq)),
            Err(error) => {
                let is_dead_letter = held.reason() == Reason::DeadLettered;
                let action = if is_dead_letter { Action::DeadLetter } else { Action::QuarantineAndStop };
                let verdict =
                    Verdict::plain(self.describe(&attempt, error, "redrive"), attempt.identity(), action);
                self.record(&verdict);
                self.conclude(&attempt, &verdict, &mut own.answers);
            }
        }
        let answer = Answer::unpack(&mut &own.answers[..]).expect("the engine wrote this answer");
        Answer { fingerprint: hash as u32, ..answer }.pack(&mut scratch.answers);
    }
}
