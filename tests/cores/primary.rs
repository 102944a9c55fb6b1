//! An engine that a test drives by its commands.

use std::{sync::Arc, time::Duration};

use twinlog::{App, Message, Outcome};
use twinlog_engine::{
    Action, Caller, Command, Engine, EventKind, Limits, Marks, Request, Response, Settings,
};
use twinlog_proto::{
    Denial, Entry, Inputs, Open,
    packed::{Answer, Input, Packed},
};

pub const HOUR: u64 = 3_600_000_000;
pub const SENDER: Caller = Caller::Client(1);

/// A leading engine whose every batch commits at once, with one anonymous source open.
pub struct Primary {
    pub engine: Engine,
    pub now: u64,
    pub source: String,
    pub next_seq: u64,
    pub log: Vec<Entry>,
    pub batch_sizes: Vec<usize>,
    /// What each batch is said to have taken.
    pub batch_time: Duration,
}

impl Primary {
    pub fn new(app: App, limits: Limits) -> Primary {
        Primary::with(
            app,
            Settings { node: "a".into(), policy: Action::LogAndContinue.into(), limits },
            Arc::default(),
        )
    }

    pub fn with(app: App, settings: Settings, marks: Arc<Marks>) -> Primary {
        let engine = Engine::new(Arc::new(app), settings, marks, fastrand::u64(..));
        let batch_time = Duration::from_micros(1);
        let mut primary = Primary {
            engine,
            now: HOUR,
            source: String::new(),
            next_seq: 1,
            log: Vec::new(),
            batch_sizes: Vec::new(),
            batch_time,
        };
        primary.run(Command::Lead);
        let Some(Ok(Response::Opened(opened))) =
            primary.run(Command::Call(SENDER, Request::Open(Open::default()))).pop()
        else {
            panic!()
        };
        Primary { source: opened.name, ..primary }
    }

    pub fn run(&mut self, command: Command) -> Vec<std::result::Result<Response, Denial>> {
        let mut replies = Vec::new();
        self.batch_sizes.clear();
        self.engine.handle(command, self.now);
        loop {
            let has_worked = self.engine.work(self.now);
            while let Some(event) = self.engine.poll() {
                match event.kind {
                    EventKind::Batch(batch) => {
                        self.batch_sizes.push(batch.len());
                        self.log.push(Entry { term: 1, index: event.txn, payload: batch.into() });
                        self.engine.handle(Command::Committed(event.txn), self.now);
                    }
                    EventKind::Reply(_, reply) => replies.push(reply),
                    _ => {}
                }
            }
            if !has_worked {
                return replies;
            }
            self.engine.pace(self.batch_time);
        }
    }

    /// Sends one frame, and returns each outcome and reason.
    pub fn send<M: Message>(
        &mut self,
        key: &str,
        inputs: impl IntoIterator<Item = M>,
    ) -> Vec<(Outcome, String)> {
        let (first_seq, mut packed) = (self.next_seq, Vec::new());
        for input in inputs {
            Input { type_id: 0, key, payload: &input.encode_to_vec() }.pack(&mut packed);
            self.next_seq += 1;
        }
        let frame = Inputs {
            first_seq,
            confirmed: first_seq - 1,
            types: vec![M::NAME.into()],
            inputs: packed.into(),
            ..Inputs::default()
        };
        let mut outcomes = Vec::new();
        for reply in self.run(Command::Call(SENDER, Request::Inputs(frame))) {
            let Ok(Response::Answers(answers)) = reply else { continue };
            outcomes.extend(
                Answer::all(&answers.answers).flatten().map(|answer| (answer.outcome, answer.reason.into())),
            );
        }
        outcomes
    }

    /// Another process that has applied this one's log, and takes over its source.
    pub fn succeeded_by(&self, app: App, marks: Arc<Marks>) -> Primary {
        self.succeeded_with(
            app,
            Settings { policy: Action::LogAndContinue.into(), ..Settings::default() },
            marks,
        )
    }

    pub fn succeeded_with(&self, app: App, settings: Settings, marks: Arc<Marks>) -> Primary {
        let mut engine = Engine::new(Arc::new(app), settings, marks, fastrand::u64(..));
        self.log.iter().for_each(|entry| engine.handle(Command::Apply(entry.clone()), self.now));
        let mut next = Primary {
            engine,
            source: self.source.clone(),
            log: self.log.clone(),
            batch_sizes: Vec::new(),
            ..*self
        };
        next.run(Command::Lead);
        let open = Open { source: self.source.clone(), seen: Some(Default::default()), ..Open::default() };
        next.run(Command::Call(SENDER, Request::Open(open)));
        next
    }

    pub fn pass(&mut self, hours: u64) {
        self.now += hours * HOUR;
        self.run(Command::Housekeep(0));
    }
}
