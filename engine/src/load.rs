//! One batch of a loader job: the rows of some files, all of them or none. No failure rule applies.
//!
//! A file's rows are the numbers of a source, just as if they were sent, which is how they take effect once.

use prost::Message;
use twinlog_proto::{
    Bug, Cause, Load, LoadError, LoadFile, Loaded, Op, Outcome, Source,
    packed::{Answer, Packed, Typed},
    planted,
    system::{LOAD_FILES_MAX, LOAD_ROWS_MAX, LOADED_TYPE, SOURCES},
};

use crate::{
    Action,
    attempt::{Attempt, InputKind},
    batch::{Batch, check_credential},
    calls::Awaited,
    error::cause,
    failure::Verdict,
    sources::{OpenSource, check_own_name},
};

/// With the batch around it, a load's transaction must fit in a frame between nodes.
const EFFECT_BYTES_MAX: usize = 96 << 20;
/// The files after so many errors are not tried.
const ERRORS_MAX: usize = 100;

/// What is wrong with a file, and the failed attempt if there was one.
struct Flaw(Vec<Cause>, Option<Box<Verdict>>);

fn flaw(kind: &str, message: impl std::fmt::Display) -> Flaw {
    Flaw(vec![cause(kind, &message)], None)
}

fn rows(file: &LoadFile) -> impl Iterator<Item = (u64, &[u8])> {
    (file.floor.min(twinlog_proto::NUMBER_MAX) + 1..).zip(<&[u8]>::all(&file.rows).flatten())
}

fn is_too_long(load: &Load) -> bool {
    load.files.len() > LOAD_FILES_MAX || load.files.iter().flat_map(rows).nth(LOAD_ROWS_MAX).is_some()
}

impl Batch<'_> {
    pub(crate) fn calls_for_load(&mut self, load: &Load) -> Vec<Awaited> {
        let mut calls = Vec::new();
        for file in load.files.iter().take(if is_too_long(load) { 0 } else { usize::MAX }) {
            let kind = self.kind(&file.r#type);
            for (seq, row) in rows(file).take(if kind.calls_outside { usize::MAX } else { 0 }) {
                let attempt = Attempt::first(&kind, &file.source, seq, row);
                calls.extend(self.call_for(&attempt));
                // The load will end there.
                if self.guard.is_convicted(attempt.identity()) {
                    return calls;
                }
            }
        }
        calls
    }

    /// Runs a load, and appends the answer to `request`, the input that brought it.
    pub(crate) fn load(
        &mut self,
        load: &Load,
        request: &Attempt,
        calls: Vec<Awaited>,
        answers: &mut Vec<u8>,
    ) {
        if is_too_long(load) {
            let reason = format!("a load has at most {LOAD_FILES_MAX} files and {LOAD_ROWS_MAX} rows");
            return Answer::new(Outcome::Refused, request.hash, &reason).pack(answers);
        }
        let (start, mut calls) = (self.state.checkpoint(), calls.into_iter());
        let (bytes_end, mut flaws) = (self.state.ops.len() + EFFECT_BYTES_MAX, Vec::new());
        for (place, file) in (0..).zip(&load.files) {
            let (before, kind) = (self.state.checkpoint(), self.kind(&file.r#type));
            let calls =
                calls.by_ref().take(if kind.calls_outside { rows(file).count() } else { 0 }).collect();
            let source = self.source_for(file, &kind, request.source);
            if let Err(flaw) = source.and_then(|source| self.load_file(file, source, &kind, calls, bytes_end))
            {
                self.state.restore(before);
                // A later row might take the process down before this one's conviction is on record.
                let is_convicted =
                    flaw.1.as_ref().is_some_and(|verdict| self.guard.is_convicted(verdict.identity));
                flaws.push((place, flaw));
                if is_convicted || !load.go_on || flaws.len() == ERRORS_MAX {
                    break;
                }
            }
        }
        let commits = load.commit && flaws.is_empty();
        if !commits && !planted(Bug::PartialLoad) {
            self.state.restore(start);
        }
        self.note(if commits { "a load committed" } else { "a load rolled back" });
        flaws.iter().filter_map(|(_, flaw)| flaw.1.as_ref()).for_each(|verdict| self.record(verdict));
        let errors = flaws.into_iter().map(|(file, Flaw(error, _))| LoadError { file, error }).collect();
        let reply = Typed { type_id: LOADED_TYPE, payload: &Loaded { errors }.encode_to_vec() };
        let outcome = if commits { Outcome::Committed } else { Outcome::Rejected };
        Answer { reply: Some(reply), ..Answer::new(outcome, request.hash, "") }.pack(answers);
    }

    fn source_for(&self, file: &LoadFile, kind: &InputKind, job: &str) -> Result<OpenSource, Flaw> {
        let name = &file.source;
        check_own_name(name).map_err(|denial| flaw("file", denial))?;
        let credential = self.state.system(SOURCES, &job.into()).unwrap_or_default().credential;
        let new = || OpenSource {
            name: name.clone(),
            row: Source { credential: credential.clone(), ..Source::default() },
        };
        let source = OpenSource::load(self.state, name).unwrap_or_else(new);
        check_credential("source", name, &source.row.credential, &credential)
            .map_err(|denial| flaw("file", denial))?;
        let row = &source.row;
        let problem = if !kind.route.is_some_and(|route| route.is_public()) {
            format!("{} is no input of this application", kind.name)
        } else if <&[u8]>::all(&file.rows).any(|row| row.is_err()) {
            "the packed rows are malformed".into()
        } else if source.is_relayed() {
            format!("source {name} belongs to a connector")
        } else if (row.floor, row.hash) != (file.floor, file.hash) || name == job {
            format!("source {name} has taken other rows meanwhile")
        } else if !(row.ahead.is_empty() && row.offenders.is_empty())
            || source.is_owed(self.state)
            || self.stopped_source(name).is_some()
        {
            format!("source {name} has a row that failed when it was sent; finish it with send")
        } else {
            return Ok(source);
        };
        Err(flaw("file", problem))
    }

    fn load_file(
        &mut self,
        file: &LoadFile,
        mut source: OpenSource,
        kind: &InputKind,
        calls: Vec<Awaited>,
        bytes_end: usize,
    ) -> Result<(), Flaw> {
        let (mut scratch, mut calls) = (self.scratch(), calls.into_iter());
        self.state.record(Op::Source { name: &file.source, first_seq: file.floor + 1 });
        for (seq, row) in rows(file) {
            let (attempt, bytes_max) =
                (Attempt::first(kind, &file.source, seq, row), self.settings.limits.input_bytes_max);
            if row.len() > bytes_max {
                return Err(flaw(
                    "file",
                    format_args!("row {seq} has {} bytes, and the limit is {bytes_max}", row.len()),
                ));
            }
            if let Some(partition) = self.busy_partition_of(&attempt) {
                return Err(flaw(
                    "partition",
                    format_args!("row {seq} would overtake inputs that wait in partition {partition}"),
                ));
            }
            scratch.answers.clear();
            self.inputs += 1;
            match self.run(&attempt, calls.next(), &mut scratch) {
                Ok(Outcome::Committed) if self.state.ops.len() <= bytes_end => {
                    source.settle(seq, attempt.hash)
                }
                Ok(Outcome::Committed) => {
                    return Err(flaw(
                        "oversize",
                        format_args!("by row {seq} the batch's effects exceed {EFFECT_BYTES_MAX} bytes"),
                    ));
                }
                Ok(_) => {
                    let reason = Answer::unpack(&mut &scratch.answers[..]).map_or("", |answer| answer.reason);
                    return Err(flaw("rejected", format_args!("row {seq}: {reason}")));
                }
                Err(mut error) => {
                    let failure = self.describe(&attempt, error.clone(), "load");
                    error[0].message.insert_str(0, &format!("row {seq}: "));
                    let verdict = Verdict::plain(failure, attempt.identity(), Action::LogAndContinue);
                    return Err(Flaw(error, Some(Box::new(verdict))));
                }
            }
        }
        // A producer that has the source open would otherwise have its next inputs taken for duplicates.
        source.row.owner = !source.row.owner ^ self.txn;
        source.note_milestone();
        let has_fitted = source.forget_answers(self.state, bytes_end);
        source.store(self.state);
        if has_fitted { Ok(()) } else { Err(flaw("oversize", "the source has too many unconfirmed answers")) }
    }
}
