//! What happens when an input fails.

use std::{fmt, str::FromStr};

use prost::Message;
use serde::{Deserialize, de::IntoDeserializer};
use twinlog_proto::{
    Answers, Failure, Held, Op, Outcome, content_hash,
    held::Reason,
    packed::{Answer, Input},
    system::{FAILURE_TYPE, HELD, KEYS, QUARANTINE_CHANNEL, UNKNOWN_TYPE},
};

use crate::{
    Caller, Error, Response,
    batch::Batch,
    error::Kind,
    inputs::Interruption,
    sources::{OpenSource, Session},
};

/// What to do with an input that has failed. The attempt itself is always undone and recorded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Roll back the whole open batch and stop the engine. The backup takes over, and tries the input.
    #[default]
    RollbackAndStop,
    /// Roll back the batch, set the input aside, and stop the engine. The backup goes on without it.
    QuarantineAndStop,
    /// Answer the input as skipped, and go on.
    LogAndContinue,
}

impl Action {
    /// Every action.
    pub const ALL: [Action; 3] = [Action::RollbackAndStop, Action::QuarantineAndStop, Action::LogAndContinue];

    /// The name used in settings and in the log.
    pub fn name(self) -> &'static str {
        match self {
            Action::RollbackAndStop => "rollback-and-stop",
            Action::QuarantineAndStop => "quarantine-and-stop",
            Action::LogAndContinue => "log-and-continue",
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Action {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Action, Self::Err> {
        Action::deserialize(name.into_deserializer())
    }
}

/// One try at an input.
pub(crate) struct Attempt<'a> {
    pub caller: Caller,
    pub source: &'a str,
    pub seq: u64,
    /// Counts from 1.
    pub number: u64,
    pub type_name: &'a str,
    pub input: Input<'a>,
    pub hash: u64,
}

/// A failure that stops the engine.
pub(crate) struct Offence {
    pub caller: Caller,
    session: Session,
    failure: Failure,
    idempotency_key: String,
}

impl Batch<'_> {
    /// Applies the policy to an attempt that has been undone.
    pub(crate) fn on_failure(
        &mut self,
        attempt: &Attempt,
        error: Error,
        answers: &mut Vec<u8>,
    ) -> Result<(), Interruption> {
        let Kind::Failure(causes) = error.0 else { unreachable!("a rejection is an outcome") };
        let failure = Failure {
            source: attempt.source.into(),
            seq: attempt.seq,
            r#type: attempt.type_name.into(),
            payload: attempt.input.payload.to_vec().into(),
            error: causes,
            node: self.settings.node.clone(),
            action: self.settings.on_failure.name().into(),
            attempt: attempt.number,
        };
        if self.settings.on_failure != Action::LogAndContinue {
            let (caller, idempotency_key) = (attempt.caller, attempt.input.key.into());
            let session = self.desk.sessions[&caller].clone();
            return Err(Interruption::Stop(Box::new(Offence { caller, session, failure, idempotency_key })));
        }
        self.state.record(Op::Failure(&failure.encode_to_vec()));
        self.settle(Answer::new(Outcome::Skipped, attempt.hash, &failure.error_text()), answers);
        self.skipped.push(failure);
        Ok(())
    }

    /// Records the offence in the batch, which is otherwise empty, and stops the engine.
    pub(crate) fn stop_on(&mut self, offence: Offence) {
        let Offence { caller, session, failure, idempotency_key } = offence;
        // The batch that was rolled back may have been the one to open the source.
        let mut source =
            OpenSource::load(self.state, &session.source).unwrap_or_else(|| OpenSource::new(&session));
        self.state.record(Op::Failure(&failure.encode_to_vec()));
        source.row.offenders.retain(|seq| *seq != failure.seq);
        let held = Held { reason: Reason::Offender.into(), failure: Some(failure.clone()), idempotency_key };
        if self.settings.on_failure == Action::QuarantineAndStop {
            let answers = self.quarantine(&mut source, held);
            self.replies.push((caller, Ok(Response::Answers(answers))));
        } else {
            source.row.offenders.push(failure.seq);
            self.state.set_system(HELD, &(source.name.clone(), failure.seq), Some(&held));
        }
        source.store(self.state);
        *self.stop = Some(failure);
    }

    /// Forgets that an input is an offender, since it is about to run. Returns how often it has failed.
    pub(crate) fn release_offender(&mut self, source: &mut OpenSource, seq: u64) -> u64 {
        let key = (source.name.clone(), seq);
        let held = self.state.system(HELD, &key).and_then(|held| held.failure);
        self.state.set_system(HELD, &key, None);
        source.row.offenders.retain(|offender| *offender != seq);
        held.map_or(0, |failure| failure.attempt)
    }

    /// Returns false if the batch has filled up first.
    pub(crate) fn quarantine_offenders(&mut self) -> bool {
        self.note("an operator set the known offenders aside");
        let held = self.state.system_rows(HELD).into_iter();
        for ((name, seq), held) in held.filter(|(_, held)| held.reason() == Reason::Offender) {
            if self.is_full() {
                return false;
            }
            let mut source =
                OpenSource::load(self.state, &name).expect("a source with an offender does not expire");
            self.release_offender(&mut source, seq);
            // Its key may have been settled since, under another source and number.
            if self.state.system(KEYS, &held.idempotency_key).is_none() {
                self.quarantine(&mut source, held);
            }
            source.store(self.state);
        }
        true
    }

    /// Settles an input as quarantined, which may be ahead of earlier inputs of its source.
    fn quarantine(&mut self, source: &mut OpenSource, mut held: Held) -> Answers {
        held.set_reason(Reason::Quarantined);
        let failure = held.failure.as_ref().expect("a held input has failed");
        let (seq, hash) = (failure.seq, content_hash(&failure.r#type, &failure.payload));
        let type_id = self.desk.schema.catalog.type_id(&failure.r#type).unwrap_or(UNKNOWN_TYPE);
        let mut packed = Vec::new();
        self.state.record(Op::Source { name: &source.name, first_seq: seq });
        self.state.record(Op::Input(Input {
            type_id,
            key: &held.idempotency_key,
            payload: &failure.payload,
        }));
        self.state.send(QUARANTINE_CHANNEL, FAILURE_TYPE, failure);
        self.settle(Answer::new(Outcome::Quarantined, hash, &failure.error_text()), &mut packed);
        self.remember_key(&held.idempotency_key, hash, &packed);
        self.state.set_system(HELD, &(source.name.clone(), seq), Some(&held));

        let answers =
            Answers { first_seq: seq, count: 1, txn: self.txn, answers: packed.into(), timeline_id: 0 };
        source.settle(seq, hash);
        source.keep_answers(self.state, &answers);
        answers
    }
}
