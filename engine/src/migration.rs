//! Converting a table's rows for a new version, a batch at a time.
//!
//! Each batch records the last key that it has done, so whichever node leads next goes on from there. No handler runs
//! meanwhile, so none sees a row of the old form.

use twinlog_proto::{Catalog, Failure, Migrating, content_hash, system::MIGRATING};

use crate::{Action, App, Result, batch::Batch, failure::Verdict};

type Convert = Box<dyn Fn(&[u8], &[u8]) -> Result<Vec<u8>> + Send + Sync>;

pub(crate) struct Migration {
    pub version: u64,
    pub table: &'static str,
    /// From a row's key and old value to its new one.
    pub convert: Convert,
}

impl Migration {
    pub fn step(&self) -> (u64, &'static str) {
        (self.version, self.table)
    }

    fn start(&self) -> Migrating {
        Migrating { version: self.version, table: self.table.into(), after: None }
    }
}

impl App {
    fn migrations_from(&self, version: u64, table: &str) -> &[Migration] {
        &self.migrations[self.migrations.partition_point(|migration| migration.step() < (version, table))..]
    }
}

impl Batch<'_> {
    /// Begins the migrations that lead on from the stored catalog's version, unless some are under way.
    pub(crate) fn plan_migrations(&mut self, stored: Option<&Catalog>) {
        let is_raised = |stored: &&Catalog| stored.version < self.desk.schema.catalog.version;
        let first = stored
            .filter(is_raised)
            .and_then(|stored| self.app.migrations_from(stored.version + 1, "").first());
        if let (Some(first), None) = (first, self.state.system(MIGRATING, &())) {
            self.state.set_system(MIGRATING, &(), Some(&first.start()));
        }
        self.desk.unmigrated = self.state.system(MIGRATING, &()).map(|_| Vec::new());
    }

    pub(crate) fn migrate(&mut self) {
        let mut progress = self.state.system(MIGRATING, &()).expect("migrations are under way");
        let remaining = self.app.migrations_from(progress.version, &progress.table);
        let Some(migration) =
            remaining.first().filter(|first| first.step() == (progress.version, &progress.table))
        else {
            let why = crate::fail("version", "this build lacks a migration that another has begun");
            return self.stop_migrating(&progress, why);
        };
        let (table, mut keys) =
            (self.desk.schema.table(migration.table), self.desk.unmigrated.take().unwrap_or_default());
        if keys.is_empty() {
            let all = self.state.store.rows(table).map(|(key, _)| key);
            keys = all.filter(|key| progress.after.as_deref() < Some(*key)).map(Box::from).collect();
            keys.sort_unstable_by(|a, b| b.cmp(a));
        }
        self.note(&format!("migrating table {} to version {}", migration.table, migration.version));
        while let Some(key) = keys.pop_if(|_| !self.is_full()) {
            let old = self.state.store.get(table, &key).expect("nothing else changes the table");
            match self.guard.run(content_hash(migration.table, &key), || (migration.convert)(&key, old)) {
                Ok(new) => self.state.put_encoded(table, &key, &new),
                Err(error) => {
                    self.state.set_system(MIGRATING, &(), Some(&progress));
                    return self.stop_migrating(&progress, error);
                }
            }
            (progress.after, self.inputs) = (Some(key.into()), self.inputs + 1);
        }
        let next = if keys.is_empty() { remaining.get(1).map(Migration::start) } else { Some(progress) };
        self.state.set_system(MIGRATING, &(), next.as_ref());
        self.desk.unmigrated = next.map(|_| keys);
    }

    fn stop_migrating(&mut self, progress: &Migrating, error: crate::Error) {
        let failure = Failure {
            source: "$version".into(),
            seq: progress.version,
            error: error.about(format_args!("migrating table {}", progress.table)).into_causes(),
            node: self.settings.node.clone(),
            action: "migrate".into(),
            ..Failure::default()
        };
        self.note(&failure.error_text());
        *self.stop = Some(Verdict::plain(failure, 0, Action::RollbackAndStop));
    }
}
