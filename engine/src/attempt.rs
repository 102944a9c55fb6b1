//! One try at one input, wherever it comes from: a sender, a queue, a timer, a redrive or a load.

use twinlog_proto::{
    Bug, Cause, Failure, Held, Op, Outcome, TypeHash,
    packed::{Answer, Input, Packed, Typed},
    planted,
    system::UNKNOWN_TYPE,
};

use crate::{
    Error, Payload, Result, Tx,
    batch::Batch,
    calls::Awaited,
    error::{Kind, clip},
    fail,
    route::{Buffers, Route},
    strikes::identity,
};

/// What is the same for all inputs of a type.
#[derive(Clone, Copy)]
pub(crate) struct InputKind<'a> {
    pub name: &'a str,
    pub type_id: u32,
    pub hash: TypeHash,
    pub route: Option<&'a dyn Route>,
    pub calls_outside: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Attempt<'a> {
    pub kind: &'a InputKind<'a>,
    pub source: &'a str,
    pub seq: u64,
    /// Counts from 1.
    pub number: u64,
    /// The idempotency key, or empty.
    pub key: &'a str,
    pub payload: &'a [u8],
    pub hash: u64,
    /// An input that has not been taken in yet is refused if it does not decode. Any other fails.
    pub is_new: bool,
}

/// Buffers that serve one input after the other.
#[derive(Default)]
pub(crate) struct Scratch {
    pub answers: Vec<u8>,
    pub buffers: Buffers,
}

impl<'a> Attempt<'a> {
    /// The first attempt at an input that has been taken in, and has no key.
    #[inline]
    pub fn first(kind: &'a InputKind<'a>, source: &'a str, seq: u64, payload: &'a [u8]) -> Attempt<'a> {
        Attempt {
            kind,
            source,
            seq,
            number: 1,
            key: "",
            payload,
            hash: kind.hash.with(payload),
            is_new: false,
        }
    }

    /// The next attempt at a held input.
    pub fn at(held: &'a Held, kind: &'a InputKind<'a>) -> Attempt<'a> {
        let Failure { source, seq, payload, attempt, .. } = failure_of(held);
        Attempt {
            number: attempt + 1,
            key: &held.idempotency_key,
            ..Attempt::first(kind, source, *seq, payload)
        }
    }

    #[inline]
    pub fn identity(&self) -> u64 {
        identity(self.source, self.seq, self.key, self.hash)
    }

    #[inline]
    pub fn as_op(&self) -> Op<'a> {
        Op::Input(Input { type_id: self.kind.type_id, key: self.key, payload: self.payload })
    }

    /// The input as a failure without an error, and so as a row of held inputs has it before any attempt.
    pub fn untried(&self) -> Failure {
        Failure {
            source: self.source.into(),
            seq: self.seq,
            r#type: self.kind.name.into(),
            payload: self.payload.to_vec().into(),
            attempt: self.number - 1,
            ..Failure::default()
        }
    }
}

pub(crate) fn failure_of(held: &Held) -> &Failure {
    held.failure.as_ref().expect("a held input has its payload")
}

impl<'a> Batch<'a> {
    pub(crate) fn kind<'b>(&self, name: &'b str) -> InputKind<'b>
    where
        'a: 'b,
    {
        let route = self.app.route_of(name);
        InputKind {
            name,
            type_id: route.map_or(UNKNOWN_TYPE, |route| self.desk.schema.message(route.input())),
            hash: TypeHash::of(name),
            route,
            calls_outside: route.is_some_and(|route| route.call_limits().is_some()),
        }
    }

    pub(crate) fn scratch(&self) -> Scratch {
        let keeps_current = self.app.strategy.is_some()
            || self.settings.policy.rules.iter().any(|rule| rule.payload == Payload::Current);
        Scratch { answers: Vec::new(), buffers: Buffers { keeps_current, ..Buffers::default() } }
    }

    /// Runs the application on an input, records it with its outcome, and appends its answer. If it fails, it
    /// leaves nothing. `called` is its async transform's result, which must be ready.
    #[inline]
    pub(crate) fn run(
        &mut self,
        attempt: &Attempt,
        called: Option<Awaited>,
        Scratch { answers, buffers }: &mut Scratch,
    ) -> std::result::Result<Outcome, Vec<Cause>> {
        let (schema, bytes_max) = (&self.desk.schema, self.settings.limits.effect_bytes_max);
        let start = self.state.savepoint();
        self.state.record(attempt.as_op());
        let savepoint = self.state.savepoint();
        let Attempt { source, seq, number, .. } = *attempt;
        let mut tx =
            Tx { state: self.state, schema, node: &self.settings.node, source, seq, attempt: number };
        buffers.reply.clear();
        buffers.current = None;
        // Looking up a reply's type can panic, as using an undeclared table does.
        let verdict = self.guard.run(attempt.identity(), || {
            let (outcome, reason, reply_type) = match run_route(&mut tx, attempt, called, buffers) {
                Ok(Ok(reply_type)) => (Outcome::Committed, "".into(), reply_type),
                Ok(Err(error)) if attempt.is_new => (Outcome::Refused, error.to_string().into(), None),
                Ok(Err(error)) => return Err(fail("undecodable", error)),
                Err(Error(Kind::Rejection { reason, reply })) => {
                    tx.state.roll_back(savepoint);
                    reply.iter().for_each(|reply| buffers.reply.extend_from_slice(&reply.1));
                    (Outcome::Rejected, reason, reply.map(|reply| reply.0))
                }
                Err(failure) => return Err(failure),
            };
            check_size(
                "its effects take",
                tx.state.ops.len() - savepoint.ops + buffers.reply.len(),
                bytes_max,
            )?;
            Ok((outcome, reason, reply_type.map(|name| schema.message(name))))
        });
        match verdict {
            Ok((outcome, reason, reply_type)) => {
                let reply = reply_type.map(|type_id| Typed { type_id, payload: &buffers.reply });
                self.settle(Answer { reply, ..Answer::new(outcome, attempt.hash, clip(&reason)) }, answers);
                Ok(outcome)
            }
            Err(Error(kind)) => {
                if !planted(Bug::FailureKeepsWrites) {
                    self.state.roll_back(start);
                }
                let Kind::Failure(causes) = kind else { unreachable!("a rejection is an outcome") };
                Err(causes)
            }
        }
    }

    /// Ends the record of an input, and appends its answer.
    #[inline]
    pub(crate) fn settle(&mut self, answer: Answer, answers: &mut Vec<u8>) {
        self.state.settle(answer.outcome, answer.reason);
        answer.pack(answers);
    }
}

#[inline]
fn run_route(
    tx: &mut Tx,
    attempt: &Attempt,
    called: Option<Awaited>,
    buffers: &mut Buffers,
) -> Result<crate::route::Ran> {
    let unknown =
        || fail("unknown-type", format_args!("{} is no input of this application", attempt.kind.name));
    let route = attempt.kind.route.ok_or_else(unknown)?;
    if !attempt.kind.calls_outside {
        return route.run(tx, attempt.payload, buffers);
    }
    // Only a load leaves calls out, after a row that is convicted.
    let payload =
        called.and_then(Awaited::take).ok_or_else(|| fail("crash", "an earlier row has crashed"))??;
    buffers.current = Some(payload.clone());
    route.run(tx, &payload, buffers)
}

#[inline]
pub(crate) fn check_size(what: &str, bytes: usize, bytes_max: usize) -> Result<()> {
    match bytes <= bytes_max {
        true => Ok(()),
        false => Err(fail("oversize", format_args!("{what} {bytes} bytes, and the limit is {bytes_max}"))),
    }
}
