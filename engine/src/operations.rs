//! What an operator does about held inputs, and about stopped partitions and sources.

use twinlog_proto::{
    DenialKind, Failure, InputId, Operation, Stop,
    held::Reason,
    operation::Kind,
    system::{STOPS, Stopped},
};

use crate::{
    Action, Caller,
    batch::{Batch, Interruption},
    error::clip,
};

impl Batch<'_> {
    /// If the batch fills up first, the operation can be taken up again from its start.
    pub(crate) fn operate(&mut self, caller: Caller, operation: &mut Operation) -> Result<(), Interruption> {
        let as_of = if operation.as_of == 0 { u64::MAX } else { operation.as_of };
        match &mut operation.kind {
            Some(Kind::QuarantineOffenders(_)) => {
                self.note("an operator set the known offenders aside");
                let is_running = |batch: &Batch, name: &str| batch.stopped_source(name).is_none();
                self.quarantine_offenders(as_of, is_running)
            }
            Some(Kind::ResumeSource(name)) => self.resume_source(name, operation.quarantine, as_of),
            Some(Kind::ResumePartition(partition)) => {
                self.resume_partition(*partition, operation.quarantine, as_of);
                Ok(())
            }
            Some(Kind::Discard(ids)) => self.discard(&mut ids.inputs, as_of),
            Some(Kind::Note(text)) => {
                self.note(clip(text));
                Ok(())
            }
            None => Err(Interruption::Denied(
                caller,
                DenialKind::Invalid.because("the operation is of no known kind"),
            )),
        }
    }

    fn stop_of(&self, stopped: &Stopped, as_of: u64) -> Option<Stop> {
        self.state.system(STOPS, stopped).filter(|stop| stop.txn <= as_of)
    }

    fn quarantine_offenders(
        &mut self,
        as_of: u64,
        is_meant: impl Fn(&Batch, &str) -> bool,
    ) -> Result<(), Interruption> {
        for (stopped, stop) in self.state.system_rows(STOPS) {
            // An offender whose next attempt is overdue has lost its sender.
            let is_final = stop.due <= self.state.totals.time;
            if let Stopped::Input(name, seq) = stopped
                && is_final
                && stop.txn <= as_of
                && is_meant(self, &name)
            {
                self.check_room()?;
                self.quarantine_held(&name, seq);
            }
        }
        Ok(())
    }

    fn quarantine_held(&mut self, source: &String, seq: u64) {
        match self.held(source, seq).filter(|held| held.reason() == Reason::Parked) {
            Some(held) => self.quarantine_queued(&held),
            None => self.quarantine_offender(source, seq),
        }
    }

    fn resume_source(&mut self, name: &str, quarantines: bool, as_of: u64) -> Result<(), Interruption> {
        let source = Stopped::source_of(name);
        if self.stop_of(&source, as_of).is_some() {
            self.quarantine_offenders(as_of, |_, name| quarantines && Stopped::source_of(name) == source)?;
            for (stopped, Stop { failure, .. }) in self.state.system_rows(STOPS) {
                let is_for_it = |failure: Failure| {
                    failure.action == Action::StopSource.name()
                        && Stopped::source_of(&failure.source) == source
                };
                if let (Stopped::Partition(partition), true) = (stopped, failure.is_some_and(is_for_it)) {
                    self.check_room()?;
                    self.resume_partition(partition, quarantines, as_of);
                }
            }
            self.note(&format!("an operator resumed source {name}"));
            self.state.set_system(STOPS, &source, None);
        }
        Ok(())
    }

    fn resume_partition(&mut self, partition: u64, quarantines: bool, as_of: u64) {
        if let Some(Stop { failure, .. }) = self.stop_of(&Stopped::Partition(partition), as_of) {
            self.note(&format!("an operator resumed partition {partition}"));
            self.state.set_system(STOPS, &Stopped::Partition(partition), None);
            failure
                .filter(|_| quarantines)
                .inspect(|failure| self.quarantine_held(&failure.source, failure.seq));
        }
    }

    fn discard(&mut self, inputs: &mut Vec<InputId>, as_of: u64) -> Result<(), Interruption> {
        while let Some(input) = inputs.last() {
            self.check_room()?;
            if self.set_aside(&input.source, input.seq).is_some_and(|held| held.txn <= as_of) {
                self.note(&format!("an operator discarded {input}"));
                self.release(&input.source, input.seq);
            }
            inputs.pop();
        }
        Ok(())
    }

    fn check_room(&self) -> Result<(), Interruption> {
        if self.is_full() { Err(Interruption::Close) } else { Ok(()) }
    }
}
