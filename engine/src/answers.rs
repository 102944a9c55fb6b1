//! Answers, which are kept until their sender confirms them.
//!
//! Each row is for a run of numbers. Between the confirmed number and the floor, only a queued input whose
//! answer is still owed has none.

use std::ops::Range;

use twinlog_proto::{
    Answers, Outcome, content_hash,
    packed::{Answer, Packed},
    system::{ANSWERS, OTHER_INPUT},
};

use crate::{
    Caller, Response,
    attempt::{InputKind, failure_of},
    batch::{Batch, Interruption},
    frame::Unread,
    sources::OpenSource,
    state::State,
};

impl OpenSource {
    /// The run of answers that covers a settled number, unless it has been confirmed or is owed.
    pub fn answers_to(&self, state: &State, seq: u64) -> Option<Answers> {
        let (_, run) =
            state.system_range(ANSWERS, (self.name.clone(), 0)..=(self.name.clone(), seq)).next_back()?;
        (seq < run.first_seq + run.count).then_some(run)
    }

    /// Forgets the runs of answers that end at or below `seq`. Returns false if the open transaction has grown to
    /// `bytes_max` first.
    pub fn confirm(&mut self, state: &mut State, seq: u64, bytes_max: usize) -> bool {
        let seq = seq.min(self.row.floor);
        while self.row.confirmed < seq
            && let key = (self.name.clone(), self.row.confirmed + 1)
            && let Some(run) = state.system(ANSWERS, &key).filter(|run| self.row.confirmed + run.count <= seq)
        {
            if state.ops.len() >= bytes_max {
                return false;
            }
            state.set_system(ANSWERS, &key, None);
            self.row.confirmed += run.count;
        }
        true
    }

    /// Like `confirm`, for all answers. No answer may be owed.
    pub fn forget_answers(&mut self, state: &mut State, bytes_max: usize) -> bool {
        let is_done = self.confirm(state, u64::MAX, bytes_max);
        for settled in self.row.ahead.iter().filter(|_| is_done) {
            state.take_system(ANSWERS, &(self.name.clone(), settled.seq));
        }
        is_done
    }

    /// Whether an input of this source waits in a queue for its first answer.
    pub fn is_owed(&self, state: &State) -> bool {
        let runs = state.system_range(ANSWERS, (self.name.clone(), 0)..=(self.name.clone(), self.row.floor));
        self.row.confirmed + runs.map(|(_, run)| run.count).sum::<u64>() < self.row.floor
    }
}

fn answers(seqs: Range<u64>, txn: u64, packed: Vec<u8>) -> Answers {
    Answers {
        first_seq: seqs.start,
        count: seqs.end - seqs.start,
        txn,
        answers: packed.into(),
        timeline_id: 0,
    }
}

impl Batch<'_> {
    pub(crate) fn answer(&mut self, caller: Caller, seqs: Range<u64>, txn: u64, packed: Vec<u8>) {
        self.answer_bytes += packed.len();
        self.replies.push((caller, Ok(Response::Answers(answers(seqs, txn, packed)))));
    }

    pub(crate) fn keep_answers(&mut self, source: &str, seqs: Range<u64>, packed: Vec<u8>) -> Answers {
        let answers = answers(seqs, self.txn, packed);
        self.state.set_system(ANSWERS, &(source.into(), answers.first_seq), Some(&answers));
        answers
    }

    /// Keeps the answer that a queued input was owed, and gives it to all who are waiting for its source.
    pub(crate) fn answer_late(&mut self, source: &str, seq: u64, packed: Vec<u8>) {
        let answers = self.keep_answers(source, seq..seq + 1, packed);
        let listeners = self.desk.listeners.range((source.to_owned(), Caller::Client(0))..);
        for (_, caller) in listeners.take_while(|(name, _)| name == source) {
            self.replies.push((*caller, Ok(Response::Answers(answers.clone()))));
        }
    }

    /// Answers settled inputs as they were answered the first time, or as duplicates if that was confirmed. Returns
    /// whether they are known to be the inputs that were settled.
    pub(crate) fn answer_again(
        &mut self,
        caller: Caller,
        source: &OpenSource,
        kinds: &[InputKind],
        unread: &mut Unread,
    ) -> Result<bool, Interruption> {
        let (first_seq, confirmed) = (unread.seq, source.row.confirmed);
        let run = source.answers_to(self.state, first_seq).unwrap_or_default();
        let owed = self.held(&source.name, first_seq).filter(|_| run.count == 0 && first_seq > confirmed);
        let owed = owed.as_ref().map(failure_of).map(|owed| content_hash(&owed.r#type, &owed.payload));
        let mut kept = Answer::all(&run.answers).skip((first_seq - run.first_seq) as usize).flatten();
        let end_seq = if run.count > 0 { run.first_seq + run.count } else { confirmed.max(first_seq) + 1 };
        let (mut packed, mut are_same) = (Vec::new(), true);
        unread.take_while(|seq, input, _| {
            let hash = kinds[input.type_id as usize].hash.with(input.payload);
            let (is_same, answer) = match kept.next() {
                _ if seq == end_seq => return Ok(false),
                Some(first) if first.fingerprint == hash as u32 => (true, first),
                None if owed == Some(hash) => return Ok(true),
                None if owed.is_none() => (false, Answer::new(Outcome::Duplicate, hash, "")),
                _ => (false, Answer::new(Outcome::Refused, hash, OTHER_INPUT)),
            };
            answer.pack(&mut packed);
            are_same &= is_same;
            Ok(true)
        })?;
        match packed.is_empty() {
            true => drop(self.desk.listeners.insert((source.name.clone(), caller))),
            false => self.answer(caller, first_seq..unread.seq, run.txn, packed),
        }
        Ok(are_same)
    }
}
