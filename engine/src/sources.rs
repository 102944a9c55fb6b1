//! Sources: who may send under a name, which numbers are settled, and the answers not yet confirmed.

use twinlog_proto::{
    Answers, Bug, Denial, DenialKind, Open, Opened, Settled, Source, planted, running_hash,
    system::{ANONYMOUS, ANSWERS, SOURCES},
};

use crate::{
    Caller,
    batch::{Batch, check_name},
    state::State,
};

const MILESTONES_MAX: usize = 16;

/// A caller's right to send under a source's name.
#[derive(Clone)]
pub(crate) struct Session {
    pub source: String,
    pub owner: u64,
}

/// A source's row, taken out to be worked on.
///
/// The unconfirmed answers are rows of their own, each for a run of numbers. They follow each other
/// without gaps from `confirmed + 1` to the floor, and each number settled ahead has one to itself.
pub(crate) struct OpenSource {
    pub name: String,
    pub row: Source,
}

impl OpenSource {
    pub fn load(state: &State, name: &String) -> Option<OpenSource> {
        Some(OpenSource { name: name.clone(), row: state.system(SOURCES, name)? })
    }

    pub fn new(session: &Session) -> OpenSource {
        OpenSource { name: session.source.clone(), row: Source { owner: session.owner, ..Source::default() } }
    }

    pub fn store(mut self, state: &mut State) {
        self.row.used_at = state.totals.time;
        state.set_system(SOURCES, &self.name, Some(&self.row));
    }

    #[inline]
    pub fn is_settled(&self, seq: u64) -> bool {
        seq <= self.row.floor || self.row.ahead.iter().any(|settled| settled.seq == seq)
    }

    /// Marks a number as used by the input with this content hash.
    #[inline]
    pub fn settle(&mut self, seq: u64, hash: u64) {
        let row = &mut self.row;
        if seq != row.floor + 1 && !planted(Bug::HighWaterMark) {
            return row.ahead.push(Settled { seq, hash });
        }
        (row.floor, row.hash) = (seq, running_hash(row.hash, hash));
        while let Some(next) = row.ahead.iter().position(|settled| settled.seq == row.floor + 1) {
            (row.floor, row.hash) = (row.floor + 1, running_hash(row.hash, row.ahead.remove(next).hash));
        }
    }

    fn note_milestone(&mut self) {
        let (here, milestones) =
            (Settled { seq: self.row.floor, hash: self.row.hash }, &mut self.row.milestones);
        if here.seq > 0 && milestones.last() != Some(&here) {
            milestones.drain(..milestones.len().saturating_sub(MILESTONES_MAX - 1));
            milestones.push(here);
        }
    }

    pub fn keep_answers(&self, state: &mut State, answers: &Answers) {
        state.set_system(ANSWERS, &(self.name.clone(), answers.first_seq), Some(answers));
    }

    fn run_from(&self, state: &State, first_seq: u64) -> Option<Answers> {
        state.system(ANSWERS, &(self.name.clone(), first_seq))
    }

    /// The run of answers that covers a settled number, unless it has been confirmed.
    pub fn answers_to(&self, state: &State, seq: u64) -> Option<Answers> {
        if seq <= self.row.confirmed {
            return None;
        }
        self.run_from(state, seq).or_else(|| {
            let next = |run: &Answers| self.run_from(state, run.first_seq + run.count);
            std::iter::successors(self.run_from(state, self.row.confirmed + 1), next)
                .find(|run| seq < run.first_seq + run.count)
        })
    }

    /// Forgets the runs of answers that end at or below `seq`.
    pub fn confirm(&mut self, state: &mut State, seq: u64) {
        let seq = seq.min(self.row.floor);
        while self.row.confirmed < seq
            && let Some(run) = self.run_from(state, self.row.confirmed + 1)
            && self.row.confirmed + run.count <= seq
        {
            state.set_system(ANSWERS, &(self.name.clone(), run.first_seq), None);
            self.row.confirmed += run.count;
        }
    }
}

impl Batch<'_> {
    pub(crate) fn open(&mut self, caller: Caller, open: Open) -> Result<Opened, Denial> {
        let is_new = open.seen.is_none();
        let name = match open.source {
            name if name.is_empty() && is_new => format!("{ANONYMOUS}{}.{}", self.txn, self.replies.len()),
            name if name.starts_with(ANONYMOUS) && is_new => {
                return Err(DenialKind::Invalid
                    .because(format!("only anonymous sources' names start with {ANONYMOUS}")));
            }
            name => name,
        };
        check_name("source", &name)?;
        self.note(&format!("source {name} opened"));
        let session = Session { source: name, owner: open.owner };
        let mut source = match is_new {
            true => {
                OpenSource::load(self.state, &session.source).unwrap_or_else(|| OpenSource::new(&session))
            }
            false => self.source_of(&session)?,
        };
        source.row.owner = session.owner;
        if is_new {
            source.note_milestone();
        }
        let opened = Opened { name: session.source.clone(), source: Some(source.row.clone()), seen: None };
        source.store(self.state);
        self.desk.sessions.insert(caller, session);
        Ok(opened)
    }

    /// The session's source, if it still has the right to it.
    pub(crate) fn source_of(&self, session: &Session) -> Result<OpenSource, Denial> {
        let name = &session.source;
        match OpenSource::load(self.state, name) {
            Some(source) if source.row.owner == session.owner => Ok(source),
            Some(_) => Err(DenialKind::Fenced.because(format!("another producer has opened source {name}"))),
            None => {
                Err(DenialKind::Fenced
                    .because(format!("source {name} was idle for too long, and has expired")))
            }
        }
    }

    /// Removes anonymous sources that have been idle for the memory window. Their names are never reissued.
    pub(crate) fn expire_sources(&mut self) {
        let (now, window) = (self.state.totals.time, self.settings.limits.memory_window.as_micros() as u64);
        if now < self.desk.next_sweep {
            return;
        }
        for (name, row) in self.state.system_rows(SOURCES) {
            if name.starts_with(ANONYMOUS)
                && row.used_at + window < now
                && row.offenders.is_empty()
                && !self.is_full()
            {
                self.note(&format!("source {name} expired"));
                let mut source = OpenSource { name, row };
                source.confirm(self.state, u64::MAX);
                for settled in &source.row.ahead {
                    self.state.set_system(ANSWERS, &(source.name.clone(), settled.seq), None);
                }
                self.state.set_system(SOURCES, &source.name, None);
            }
        }
        if !self.is_full() {
            self.desk.next_sweep = now + window / 64;
        }
    }
}
