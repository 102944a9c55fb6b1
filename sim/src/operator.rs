//! The operator, who resumes what has stopped, redrives and discards, and runs loader jobs.

use std::collections::BTreeSet;

use twinlog_client::{
    Answer,
    core::{ByKind, EndBy, FileResult, Job, Need},
};
use twinlog_engine::Request;
use twinlog_node::Call;
use twinlog_proto::{
    Health, InputId, InputIds, LoadFile, Message, Nothing, Operation, Outcome, Redrive, Role,
    operation::Kind,
    packed::Packed,
    system::{STOPS, Stopped},
};

use crate::{oracle::Verdict, world::World};

const JOB_FILES: usize = 5;

#[derive(Default)]
pub(crate) struct Operator {
    pub discarded: BTreeSet<InputId>,
    job: Option<Job<ByKind>>,
    jobs: usize,
}

impl World<'_> {
    /// What an operator would do, after a while.
    pub(crate) fn operate(&mut self) {
        if self.random.u8(..4) > 0 {
            return;
        }
        self.resume_engines();
        let Some(primary) = self.primary() else { return };
        for (stopped, _) in self.oracle.model.system(STOPS).collect::<Vec<_>>() {
            let kind = match stopped {
                Stopped::Partition(partition) => Kind::ResumePartition(partition),
                Stopped::Source(name) => Kind::ResumeSource(name),
                Stopped::Input(..) => continue,
            };
            if self.random.bool() {
                self.ask(primary, kind);
            }
        }
        let set_aside =
            self.oracle.model.settlements.pending.iter().filter(|(_, outcome)| **outcome != Outcome::Parked);
        let set_aside = set_aside.map(|((source, seq), _)| InputId { source: source.clone(), seq: *seq });
        let set_aside: Vec<_> = set_aside.filter(|input| self.oracle.model.is_held(input)).collect();
        let is_idle = self.clients.may_operator_send(self.now);
        match (self.random.u8(..8), self.random.choice(set_aside.clone())) {
            (0, Some(_)) => {
                self.operator.discarded.extend(set_aside.clone());
                self.ask(primary, Kind::Discard(InputIds { inputs: set_aside }));
            }
            (1..4, Some(InputId { source, seq })) if is_idle => {
                self.send_as_operator(&Redrive { source, seq })
            }
            (4, _) if is_idle => self.start_job(),
            _ => {}
        }
    }

    fn resume_engines(&mut self) {
        for node in 0..self.machines.len() {
            let Some(status) = self.machines[node].status().filter(|status| status.role() == Role::Stopped)
            else {
                continue;
            };
            if status.health() == Health::Halted {
                self.oracle.reached("halted");
            }
            if status.health() == Health::Halted && self.random.bool() {
                self.ask(node, Kind::QuarantineOffenders(Nothing {}));
                continue;
            }
            self.call_and_forget(node, Call::Resume);
            if let Some(primary) = self.primary().filter(|_| self.random.u8(..4) == 0) {
                self.ask(primary, Kind::QuarantineOffenders(Nothing {}));
            }
        }
    }

    fn ask(&mut self, node: usize, kind: Kind) {
        let operation =
            Operation { as_of: self.oracle.last_txn(), quarantine: self.random.bool(), kind: Some(kind) };
        self.call_and_forget(node, Call::Engine(Request::Operate(operation)));
    }

    fn send_as_operator<M: Message>(&mut self, input: &M) {
        self.clients.push_as_operator(M::NAME, &input.encode_to_vec());
    }

    fn start_job(&mut self) {
        let mut kinds = || {
            Vec::from_iter(
                ["file", "rejected", "drill"]
                    .into_iter()
                    .filter(|_| self.random.u8(..3) == 0)
                    .map(String::from),
            )
        };
        let (fatal, tolerated) = (kinds().into_iter().take(1).collect(), [kinds(), kinds()].concat());
        let policy =
            ByKind { fatal, tolerated, end_by: if self.random.bool() { EndBy::Batch } else { EndBy::Job } };
        self.operator.jobs += 1;
        self.operator.job = Some(Job::new(JOB_FILES, self.random.usize(1..4), policy));
        self.continue_job();
    }

    fn continue_job(&mut self) {
        while let Some(need) = self.operator.job.as_mut().and_then(Job::need) {
            match need {
                Need::Load(load) => return self.send_as_operator(&load),
                Need::File(place) => {
                    let file = if self.random.u8(..8) == 0 {
                        Err("unreadable".into())
                    } else {
                        Ok(self.file(place).0)
                    };
                    self.operator.job.as_mut().expect("it has a need").on_file(file);
                }
            }
        }
        self.operator.job = None;
    }

    /// One of the present job's files, and how many rows it has.
    fn file(&self, place: usize) -> (LoadFile, usize) {
        let samples = self.scenario.samples.iter().cycle().skip(self.operator.jobs * JOB_FILES + place);
        let type_name = samples.clone().next().map(|sample| sample.type_name.clone()).unwrap_or_default();
        let (count, mut rows) = (1 + place % 3, Vec::new());
        samples
            .filter(|sample| sample.type_name == type_name)
            .take(count)
            .for_each(|sample| sample.payload.as_slice().pack(&mut rows));
        let source = format!("file {}.{place}", self.operator.jobs);
        (LoadFile { source, r#type: type_name, rows: rows.into(), ..LoadFile::default() }, count)
    }

    /// A file that is said to have committed has, whole and in one transaction. Of any other, nothing has.
    pub(crate) fn on_operators_answer(&mut self, answer: &Answer) -> Verdict {
        let Some(job) = &mut self.operator.job else {
            self.oracle.reached("redriven");
            return Ok(());
        };
        job.on_loaded(answer.reply().ok().flatten().ok_or(format!("a load was answered with {answer:?}"))?);
        for (place, result) in job.results.clone().into_iter().enumerate() {
            let (file, count) = self.file(place);
            let rows = self.oracle.model.settlements.first.get(&file.source);
            let txns: Vec<_> = rows.into_iter().flat_map(|rows| rows.values().map(|row| row.txn)).collect();
            let expected = if result == FileResult::Committed { count } else { 0 };
            if txns.len() != expected || txns.first() != txns.last() {
                return Err(format!(
                    "P3: {} is {result:?}, and its {count} rows are in transactions {txns:?}",
                    file.source
                ));
            }
        }
        self.oracle.reached(if answer.outcome == Outcome::Committed {
            "load_committed"
        } else {
            "load_rolled_back"
        });
        self.continue_job();
        Ok(())
    }
}
