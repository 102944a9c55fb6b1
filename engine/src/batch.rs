//! One open transaction, and the work that it takes from the queue.

use std::collections::{BTreeMap, VecDeque};

use twinlog_proto::{Denial, DenialKind, Failure, Op, system::CATALOG};

use crate::{
    App, Caller, Request, Response, Settings,
    failure::Offence,
    inputs::{Frame, Interruption},
    schema::Schema,
    sources::Session,
    state::State,
};

/// Names of sources, consumers and idempotency keys are at most this long.
pub(crate) const NAME_BYTES_MAX: usize = 255;

/// Work that waits for a batch.
pub(crate) enum Work {
    WriteCatalog,
    Housekeep(u64),
    Request(Caller, Request),
    /// What is left of a request's inputs.
    Frame(Caller, Frame),
    Hangup(Caller),
}

/// What a leading engine keeps between batches.
pub(crate) struct Desk {
    pub schema: Schema,
    pub queue: VecDeque<Work>,
    pub sessions: BTreeMap<Caller, Session>,
    /// When to look for idle anonymous sources again.
    pub next_sweep: u64,
}

/// The transaction being built. Each kind of work has its methods in a module of its own.
pub(crate) struct Batch<'a> {
    pub txn: u64,
    pub state: &'a mut State,
    pub desk: &'a mut Desk,
    pub app: &'a App,
    pub settings: &'a Settings,
    /// The failure that has stopped the engine.
    pub stop: &'a mut Option<Failure>,
    pub inputs: usize,
    pub inputs_max: usize,
    /// The size of the answers that are not among the operations.
    pub answer_bytes: usize,
    pub replies: Vec<(Caller, Result<Response, Denial>)>,
    pub skipped: Vec<Failure>,
}

impl Batch<'_> {
    /// Takes work until the queue is empty or the batch is full. It never waits for more.
    pub fn fill(&mut self) {
        let (start, totals) = (self.state.savepoint(), self.state.totals.clone());
        while !self.is_full()
            && let Some(work) = self.desk.queue.pop_front()
        {
            match self.take(work) {
                Ok(()) => {}
                Err(Interruption::Close) => break,
                Err(Interruption::Denied(caller, denial)) => self.deny(caller, denial),
                Err(Interruption::Stop(offence)) => {
                    self.state.roll_back(start);
                    self.state.totals = totals;
                    return self.start_over_with(*offence);
                }
            }
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.inputs >= self.inputs_max
            || self.state.ops.len() + self.answer_bytes >= self.settings.limits.batch_bytes_max
    }

    fn take(&mut self, work: Work) -> Result<(), Interruption> {
        match work {
            Work::WriteCatalog => self.write_catalog(),
            Work::Housekeep(surplus_to) => {
                self.expire_keys(self.settings.limits.batch_inputs_max);
                self.expire_sources();
                self.trim(surplus_to);
            }
            Work::Request(caller, request) => self.serve(caller, request)?,
            Work::Frame(caller, frame) => self.take_inputs(caller, frame)?,
            Work::Hangup(caller) => drop(self.desk.sessions.remove(&caller)),
        }
        Ok(())
    }

    fn serve(&mut self, caller: Caller, request: Request) -> Result<(), Interruption> {
        let denied = |denial| Interruption::Denied(caller, denial);
        let response = match request {
            Request::Inputs(inputs) => return self.take_inputs(caller, Frame::new(inputs).map_err(denied)?),
            Request::Open(open) => self.open(caller, open).map(Response::Opened),
            Request::Subscribe(request) => self.subscribe(&request).map(Response::Subscribed),
            Request::Acknowledge(request) => self.acknowledge(request).map(|()| Response::Done),
            Request::DropConsumer(request) => self.drop_consumer(&request.consumer).map(|()| Response::Done),
            Request::QuarantineOffenders => {
                if !self.quarantine_offenders() {
                    self.desk.queue.push_front(Work::Request(caller, request));
                    return Err(Interruption::Close);
                }
                Ok(Response::Done)
            }
            Request::ReadState(_) | Request::Snapshot | Request::NextPiece => {
                unreachable!("reads need no batch")
            }
        };
        self.replies.push((caller, Ok(response.map_err(denied)?)));
        Ok(())
    }

    fn write_catalog(&mut self) {
        let catalog = &self.desk.schema.catalog;
        if self.state.system(CATALOG, &()).as_ref() != Some(catalog) {
            self.state.record(Op::Note(&format!("application {} described", catalog.application)));
            self.state.set_system(CATALOG, &(), Some(catalog));
        }
    }

    /// Makes the rolled-back batch hold nothing but the offender, and stops the engine. All who had work
    /// in the batch are told to try again.
    fn start_over_with(&mut self, offence: Offence) {
        let mut callers: Vec<Caller> = self.replies.drain(..).map(|(caller, _)| caller).collect();
        callers.push(offence.caller);
        callers.sort();
        callers.dedup();
        self.stop_on(offence);
        for caller in callers {
            self.deny(caller, stopped());
        }
    }

    fn deny(&mut self, caller: Caller, denial: Denial) {
        self.desk.sessions.remove(&caller);
        self.replies.push((caller, Err(denial)));
    }

    /// Records something that is no input. It also makes sure that the batch is not empty, so that its
    /// replies wait for a commit, which no deposed primary gets.
    pub fn note(&mut self, text: &str) {
        self.state.record(Op::Note(text));
    }
}

pub(crate) fn stopped() -> Denial {
    DenialKind::Unavailable.because("the engine has stopped on a failure")
}

/// Checks the name of a source or a consumer.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Denial> {
    if name.is_empty() || name.len() > NAME_BYTES_MAX || name.contains(char::is_control) {
        let rule = format!("a {what}'s name has 1 to {NAME_BYTES_MAX} bytes and no control characters");
        return Err(DenialKind::Invalid.because(rule));
    }
    Ok(())
}
