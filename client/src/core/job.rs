//! A loader job: which files go into which transaction, and what an error does to the others.

use std::collections::VecDeque;

use twinlog_proto::{
    Cause, Load, LoadFile, Loaded,
    packed::Packed,
    system::{LOAD_BYTES_MAX, LOAD_FILES_MAX, LOAD_ROWS_MAX},
};

/// Decides what an error in one file means for a loader job.
///
/// An error is a chain of causes. Its kind is `file` if the file cannot be read, `rejected` if a row was
/// rejected, and otherwise that of the handler's failure.
pub trait ErrorPolicy {
    /// Does the open batch roll back, and the job end?
    fn is_fatal(&self, _error: &[Cause]) -> bool {
        false
    }

    /// Does the batch roll back, the job count as failed, and a new batch start with the next file? If not,
    /// only this file is undone.
    fn needs_new_transaction(&self, _error: &[Cause]) -> bool {
        true
    }

    /// Whose state decides whether a batch without errors commits?
    fn end_by(&self) -> EndBy {
        EndBy::Job
    }
}

/// See [`ErrorPolicy::end_by`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum EndBy {
    /// It commits even after a failed one.
    Batch,
    /// It rolls back once the job has failed, since later files may depend on earlier ones.
    #[default]
    Job,
}

/// An [`ErrorPolicy`] that goes by kinds. Each matches an error or any of its causes, and all kinds beneath it.
#[derive(Debug, Clone, Default)]
pub struct ByKind {
    /// The kinds that are fatal.
    pub fatal: Vec<String>,
    /// The kinds that need no new transaction.
    pub tolerated: Vec<String>,
    /// Whose state ends a batch.
    pub end_by: EndBy,
}

impl ErrorPolicy for ByKind {
    fn is_fatal(&self, error: &[Cause]) -> bool {
        has_kind(error, &self.fatal)
    }

    fn needs_new_transaction(&self, error: &[Cause]) -> bool {
        !has_kind(error, &self.tolerated)
    }

    fn end_by(&self) -> EndBy {
        self.end_by
    }
}

fn has_kind(error: &[Cause], kinds: &[String]) -> bool {
    error.iter().any(|cause| kinds.iter().any(|kind| cause.is(kind)))
}

/// What has become of a file.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum FileResult {
    /// Its rows have taken effect, in this run or an earlier one.
    Committed,
    /// It has this error, and no effect.
    Failed(Vec<Cause>),
    /// It had no error, and was undone with its batch.
    RolledBack,
    /// The job ended before it.
    #[default]
    NotRun,
}

/// What a [`Job`] needs next.
#[derive(Debug)]
pub enum Need {
    /// The file with this place, for [`Job::on_file`].
    File(usize),
    /// The reply to this input, for [`Job::on_loaded`].
    Load(Load),
}

/// The course of one run over some files.
pub struct Job<P> {
    /// By the files' places.
    pub results: Vec<FileResult>,
    policy: P,
    batch_files: usize,
    next_file: usize,
    batch: VecDeque<Member>,
    has_failed: bool,
}

struct Member {
    place: usize,
    /// Its rows, unless it cannot be read.
    file: Option<LoadFile>,
    rows: usize,
    error: Option<(Vec<Cause>, Weight)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Weight {
    Tolerated,
    EndsBatch,
    Fatal,
}

impl<P: ErrorPolicy> Job<P> {
    /// A job over so many files, of which `batch_files` share a transaction.
    pub fn new(files: usize, batch_files: usize, policy: P) -> Job<P> {
        let results = vec![FileResult::NotRun; files];
        Job {
            results,
            policy,
            batch_files: batch_files.clamp(1, LOAD_FILES_MAX),
            next_file: 0,
            batch: VecDeque::new(),
            has_failed: false,
        }
    }

    /// What is needed to go on, unless the job is over. It stays the same until that has been given.
    pub fn need(&mut self) -> Option<Need> {
        loop {
            let is_open = self.batch.len() < self.batch_files && self.ender().is_none();
            if is_open && self.next_file < self.results.len() {
                return Some(Need::File(self.next_file));
            }
            let files: Vec<_> = self.runnable().filter_map(|member| member.file.clone()).collect();
            match (files.is_empty(), self.batch.is_empty()) {
                (false, _) => {
                    // Once an error has been tolerated, more are likely, and one run can find them all.
                    let go_on =
                        self.batch.iter().any(|member| member.file.is_some() && member.error.is_some());
                    return Some(Need::Load(Load { files, commit: self.may_commit(), go_on }));
                }
                (true, false) => self.end_batch(),
                (true, true) => return None,
            }
        }
    }

    /// Takes the rows of the file that have yet to be loaded, or the reason why it cannot be read.
    pub fn on_file(&mut self, file: Result<LoadFile, String>) {
        let place = self.next_file;
        self.next_file += 1;
        if file.as_ref().is_ok_and(|file| file.rows.is_empty()) {
            return self.results[place] = FileResult::Committed;
        }
        let rows = file.as_ref().map_or(0, |file| <&[u8]>::all(&file.rows).count());
        let (file, error) = match file {
            Ok(file) if self.has_room_for(&file, rows) => (Some(file), None),
            Ok(_) => {
                let limit =
                    format!("a batch has at most {LOAD_ROWS_MAX} rows and {} MiB", LOAD_BYTES_MAX >> 20);
                (None, Some(Cause { kind: "oversize".into(), message: limit }))
            }
            Err(message) => (None, Some(Cause { kind: "file".into(), message })),
        };
        self.batch.push_back(Member { place, file, rows, error: error.map(|cause| self.weigh(vec![cause])) });
    }

    /// Takes the reply to a load.
    pub fn on_loaded(&mut self, Loaded { errors }: Loaded) {
        let places: Vec<_> = self.runnable().map(|member| member.place).collect();
        let is_final = errors.is_empty();
        for error in errors {
            let place = places.get(error.file as usize).or(places.last());
            let weighed = self.weigh(error.error);
            let member = self.batch.iter_mut().find(|member| Some(&member.place) == place);
            // The files after it will be run again, in a batch without those before it.
            if member.is_some_and(|member| member.error.insert(weighed).1 != Weight::Tolerated) {
                return self.end_batch();
            }
        }
        if is_final {
            self.end_batch();
        }
    }

    fn weigh(&self, error: Vec<Cause>) -> (Vec<Cause>, Weight) {
        let weight = match self.policy.is_fatal(&error) {
            true => Weight::Fatal,
            false if self.policy.needs_new_transaction(&error) => Weight::EndsBatch,
            false => Weight::Tolerated,
        };
        (error, weight)
    }

    fn has_room_for(&self, file: &LoadFile, rows: usize) -> bool {
        let files = self.runnable().filter_map(|member| member.file.as_ref()).chain([file]);
        files.map(|file| file.rows.len()).sum::<usize>() <= LOAD_BYTES_MAX
            && rows + self.runnable().map(|member| member.rows).sum::<usize>() <= LOAD_ROWS_MAX
    }

    /// The place in the batch of the first file whose error ends it.
    fn ender(&self) -> Option<usize> {
        self.batch
            .iter()
            .position(|member| member.error.as_ref().is_some_and(|error| error.1 != Weight::Tolerated))
    }

    fn runnable(&self) -> impl Iterator<Item = &Member> {
        self.batch.iter().take(self.ender().unwrap_or(usize::MAX)).filter(|member| member.error.is_none())
    }

    fn may_commit(&self) -> bool {
        self.ender().is_none() && (!self.has_failed || self.policy.end_by() == EndBy::Batch)
    }

    fn end_batch(&mut self) {
        let clean = if self.may_commit() { FileResult::Committed } else { FileResult::RolledBack };
        while let Some(Member { place, error, .. }) = self.batch.pop_front() {
            let Some((error, weight)) = error else {
                self.results[place] = clean.clone();
                continue;
            };
            self.results[place] = FileResult::Failed(error);
            if weight == Weight::Fatal {
                self.batch.clear();
                self.next_file = self.results.len();
            }
            if weight != Weight::Tolerated {
                return self.has_failed = true;
            }
        }
    }
}
