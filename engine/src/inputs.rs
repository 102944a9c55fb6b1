//! The way of an input: duplicate check, application, answer.

use bytes::{Buf, Bytes};
use twinlog_proto::{
    Answers, Bug, Denial, DenialKind, Inputs, Op, Outcome, TypeHash, content_hash,
    packed::{Answer, Input, Packed, Typed},
    planted,
    system::{NO_ROOM_FOR_KEY, UNKNOWN_TYPE},
};

use crate::{
    Caller, Error, Response, Tx,
    app::Route,
    batch::{Batch, NAME_BYTES_MAX, Work, stopped},
    error::{Kind, clip},
    fail,
    failure::{Attempt, Offence},
    panics,
    prefetch::PREFETCH_INPUTS,
    sources::OpenSource,
};

const FRAME_TYPES_MAX: usize = 1024;

/// Why a piece of work did not run to its end.
pub(crate) enum Interruption {
    /// The batch is to be closed here. What is left of the work is back in the queue.
    Close,
    Denied(Caller, Denial),
    /// The batch is to be rolled back, and the engine to stop.
    Stop(Box<Offence>),
}

/// The inputs of a request that are yet to be taken. They are known to be well-formed.
pub(crate) struct Frame {
    seq: u64,
    confirmed: u64,
    types: Vec<String>,
    rest: Bytes,
}

impl Frame {
    pub fn new(inputs: Inputs) -> Result<Frame, Denial> {
        let has_type = |input: Input| (input.type_id as usize) < inputs.types.len();
        if inputs.types.len() > FRAME_TYPES_MAX
            || !Input::all(&inputs.inputs).all(|input| input.is_ok_and(has_type))
        {
            return Err(DenialKind::Invalid.because("the packed inputs are malformed"));
        }
        if inputs.first_seq == 0 {
            return Err(DenialKind::Invalid.because("inputs are numbered from 1"));
        }
        Ok(Frame {
            seq: inputs.first_seq,
            confirmed: inputs.confirmed,
            types: inputs.types,
            rest: inputs.inputs,
        })
    }

    /// Offers the inputs to `take`, until it returns false. With each come its number, its type's name, and
    /// the packed inputs from it on.
    #[inline]
    fn take_while(
        &mut self,
        mut take: impl FnMut(u64, &str, Input, &[u8]) -> Result<bool, Interruption>,
    ) -> Result<(), Interruption> {
        let (mut rest, mut taken) = (&self.rest[..], 0);
        let mut result = Ok(());
        while let Ok(input) = Input::unpack(&mut rest) {
            match take(self.seq, &self.types[input.type_id as usize], input, &self.rest[taken..]) {
                Ok(true) => (self.seq, taken) = (self.seq + 1, self.rest.len() - rest.len()),
                other => {
                    result = other.map(drop);
                    break;
                }
            }
        }
        self.rest.advance(taken);
        result
    }
}

/// One of a frame's types of input.
#[derive(Clone, Copy)]
pub(crate) struct InputKind<'a> {
    type_id: u32,
    hash: TypeHash,
    pub route: Option<&'a dyn Route>,
}

/// Buffers that serve one input after the other.
#[derive(Default)]
struct Scratch {
    answers: Vec<u8>,
    reply: Vec<u8>,
}

impl<'a> Batch<'a> {
    pub(crate) fn take_inputs(&mut self, caller: Caller, mut frame: Frame) -> Result<(), Interruption> {
        let denied = |denial| Interruption::Denied(caller, denial);
        let no_session = || DenialKind::Unavailable.because("no source is open on this stream");
        let session = self.desk.sessions.get(&caller).ok_or_else(no_session).map_err(denied)?;
        let mut source = self.source_of(session).map_err(denied)?;
        let row_before = source.row.clone();
        source.confirm(self.state, frame.confirmed);
        if frame.rest.is_empty() {
            // A frame that only confirms is answered too, so that its sender can wait for it.
            self.answer(caller, frame.seq, frame.seq, self.txn, Vec::new());
        }

        let mut result = Ok(());
        while result.is_ok() && !frame.rest.is_empty() {
            result = match source.is_settled(frame.seq) {
                _ if self.is_full() => Err(Interruption::Close),
                true => self.answer_again(caller, &source, &mut frame),
                false => self.run_inputs(caller, &mut source, &mut frame),
            };
        }
        if source.row != row_before {
            source.store(self.state);
        }
        if let Err(Interruption::Close) = result {
            self.desk.queue.push_front(Work::Frame(caller, frame));
        }
        result
    }

    fn answer(&mut self, caller: Caller, first_seq: u64, end_seq: u64, txn: u64, packed: Vec<u8>) -> Answers {
        let answers =
            Answers { first_seq, count: end_seq - first_seq, txn, answers: packed.into(), timeline_id: 0 };
        self.replies.push((caller, Ok(Response::Answers(answers.clone()))));
        answers
    }

    /// Answers settled inputs as they were answered the first time, or as duplicates if that was confirmed.
    fn answer_again(
        &mut self,
        caller: Caller,
        source: &OpenSource,
        frame: &mut Frame,
    ) -> Result<(), Interruption> {
        let first_seq = frame.seq;
        let run = source.answers_to(self.state, first_seq).unwrap_or_default();
        let mut kept = Answer::all(&run.answers).skip((first_seq - run.first_seq) as usize).flatten();
        let end_seq =
            if run.count > 0 { run.first_seq + run.count } else { source.row.confirmed.max(first_seq) + 1 };
        let mut packed = Vec::new();
        frame.take_while(|seq, type_name, input, _| {
            if seq == end_seq {
                return Ok(false);
            }
            let hash = content_hash(type_name, input.payload);
            match kept.next() {
                Some(first) if first.fingerprint == hash as u32 => first,
                Some(_) => Answer::new(Outcome::Refused, hash, "this number was used for another input"),
                None => Answer::new(Outcome::Duplicate, hash, ""),
            }
            .pack(&mut packed);
            Ok(true)
        })?;
        self.answer_bytes += packed.len();
        self.answer(caller, first_seq, frame.seq, run.txn, packed);
        Ok(())
    }

    /// Runs inputs up to the next settled one.
    fn run_inputs(
        &mut self,
        caller: Caller,
        source: &mut OpenSource,
        frame: &mut Frame,
    ) -> Result<(), Interruption> {
        self.admit(source, frame.seq).map_err(|denial| Interruption::Denied(caller, denial))?;
        let kinds: Vec<_> = frame.types.iter().map(|name| self.kind(name)).collect();
        let first_seq = frame.seq;
        let (mut scratch, answer_bytes) = (Scratch::default(), self.answer_bytes);
        self.state.record(Op::Source { name: &source.name, first_seq });
        let result = frame.take_while(|seq, type_name, input, ahead| {
            if (seq - first_seq).is_multiple_of(PREFETCH_INPUTS) {
                self.prefetch(ahead, &kinds);
            }
            if source.is_settled(seq) {
                return Ok(false);
            }
            // The inputs before a known offender commit on their own, so that it cannot roll them back again.
            let is_offender = source.row.offenders.contains(&seq);
            if self.is_full() || is_offender && self.inputs > 0 {
                return Err(Interruption::Close);
            }
            let InputKind { type_id, hash, route } = kinds[input.type_id as usize];
            let (input, hash) = (Input { type_id, ..input }, hash.with(input.payload));
            let number = if is_offender { self.release_offender(source, seq) + 1 } else { 1 };
            let attempt = Attempt { caller, source: &source.name, seq, number, type_name, input, hash };
            self.take_input(&attempt, route, &mut scratch)?;
            source.settle(seq, hash);
            (self.inputs, self.answer_bytes) = (self.inputs + 1, answer_bytes + scratch.answers.len());
            Ok(true)
        });
        self.answer_bytes = answer_bytes;
        if frame.seq > first_seq {
            let answers = self.answer(caller, first_seq, frame.seq, self.txn, scratch.answers);
            source.keep_answers(self.state, &answers);
        }
        result
    }

    fn admit(&self, source: &OpenSource, seq: u64) -> Result<(), Denial> {
        let (name, row, unconfirmed_max) = (&source.name, &source.row, self.settings.limits.unconfirmed_max);
        if self.stop.is_some() {
            Err(stopped())
        } else if seq != row.floor + 1 {
            Err(DenialKind::Invalid
                .because(format!("source {name} sent number {seq}, but {} is next", row.floor + 1)))
        } else if row.floor - row.confirmed > unconfirmed_max {
            Err(DenialKind::Invalid
                .because(format!("source {name} has left over {unconfirmed_max} answers unconfirmed")))
        } else {
            Ok(())
        }
    }

    fn kind(&self, type_name: &str) -> InputKind<'a> {
        let route = self.app.routes.iter().find(|route| route.input() == type_name && route.has_handler());
        let type_id = route.map_or(UNKNOWN_TYPE, |route| self.desk.schema.message(route.input()));
        InputKind { type_id, hash: TypeHash::of(type_name), route: route.map(Box::as_ref) }
    }

    /// Settles one input, and appends its answer.
    #[inline]
    fn take_input(
        &mut self,
        attempt: &Attempt,
        route: Option<&dyn Route>,
        scratch: &mut Scratch,
    ) -> Result<(), Interruption> {
        let (Attempt { input, hash, .. }, bytes_max) = (attempt, self.settings.limits.input_bytes_max);
        let refusal = match route {
            None => format!("{} is no input of this application", clip(attempt.type_name)),
            Some(_) if input.payload.len() > bytes_max => {
                format!("the message has {} bytes, and the limit is {bytes_max}", input.payload.len())
            }
            Some(_) if input.key.len() > NAME_BYTES_MAX => {
                format!("an idempotency key has at most {NAME_BYTES_MAX} bytes")
            }
            Some(_) if !self.has_room_for(input.key) => NO_ROOM_FOR_KEY.into(),
            Some(route) => {
                self.state.record(Op::Input(*input));
                if !self.answer_by_key(input.key, *hash, &mut scratch.answers) {
                    let answer_start = scratch.answers.len();
                    self.run_application(attempt, route, scratch)?;
                    self.remember_key(input.key, *hash, &scratch.answers[answer_start..]);
                }
                return Ok(());
            }
        };
        self.state.record(Op::Input(Input { type_id: input.type_id, key: "", payload: &[] }));
        self.settle(Answer::new(Outcome::Refused, *hash, &refusal), &mut scratch.answers);
        Ok(())
    }

    #[inline]
    fn run_application(
        &mut self,
        attempt: &Attempt,
        route: &dyn Route,
        scratch: &mut Scratch,
    ) -> Result<(), Interruption> {
        let Scratch { answers, reply } = scratch;
        let (schema, bytes_max) = (&self.desk.schema, self.settings.limits.effect_bytes_max);
        let savepoint = self.state.savepoint();
        let Attempt { source, seq, number, hash, .. } = *attempt;
        let mut tx =
            Tx { state: self.state, schema, node: &self.settings.node, source, seq, attempt: number };
        reply.clear();
        // Looking up a reply's type can panic, as using an undeclared table does.
        let verdict = panics::catch(|| {
            let (outcome, reason, reply_type) = match route.run(&mut tx, attempt.input.payload, reply) {
                Ok(Ok(reply_type)) => (Outcome::Committed, "".into(), reply_type),
                Ok(Err(undecodable)) => (Outcome::Refused, undecodable.to_string().into(), None),
                Err(Error(Kind::Rejection { reason, reply: given })) => {
                    tx.state.roll_back(savepoint);
                    given.iter().for_each(|given| reply.extend_from_slice(&given.1));
                    (Outcome::Rejected, reason, given.map(|given| given.0))
                }
                Err(failure) => return Err(failure),
            };
            let bytes = tx.state.ops.len() - savepoint.ops + reply.len();
            if bytes > bytes_max {
                return Err(fail(
                    "oversize",
                    format_args!("its effects take {bytes} bytes, and the limit is {bytes_max}"),
                ));
            }
            Ok((outcome, reason, reply_type.map(|name| schema.message(name))))
        });
        match verdict {
            Ok((outcome, reason, reply_type)) => {
                let reply = reply_type.map(|type_id| Typed { type_id, payload: reply });
                self.settle(Answer { reply, ..Answer::new(outcome, hash, clip(&reason)) }, answers);
                Ok(())
            }
            Err(error) => {
                if !planted(Bug::FailureKeepsWrites) {
                    self.state.roll_back(savepoint);
                }
                self.on_failure(attempt, error, answers)
            }
        }
    }

    #[inline]
    pub(crate) fn settle(&mut self, answer: Answer, answers: &mut Vec<u8>) {
        self.state.settle(answer.outcome, answer.reason);
        answer.pack(answers);
    }
}
