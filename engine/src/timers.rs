//! Durable timers. One that is due becomes an input of the source `$timers`, and is then like any other.
//!
//! A timer is a row of its own table, and a key in `$due`. Firing removes the key. The row stays until the input
//! has an outcome, so that a timer which waits in its partition can still be cancelled or replaced.

use twinlog_proto::{
    Alarm, Bug, Op, Queued,
    key::{Key, Rest},
    planted,
    system::{DUE, TIMER_SOURCE},
};

use crate::{
    attempt::Attempt,
    batch::{Batch, Share},
    state::State,
};

/// A timer's time, its table, and its key there.
type Due = (u64, u64, Rest);

impl State {
    /// Sets, replaces or cancels a timer.
    pub fn set_alarm(&mut self, table: u32, key: &impl Key, alarm: Option<&Alarm>) {
        let key = Rest(key.to_bytes());
        let due = |alarm: &Alarm| (alarm.due, u64::from(table), key.clone());
        match (self.alarm(table, &key), alarm) {
            (None, None) => {}
            (Some(old), None) => {
                self.delete(table, &key);
                self.take_system(DUE, &due(&old));
            }
            (old, Some(new)) => {
                old.and_then(|old| self.take_system(DUE, &due(&old)));
                self.put(table, &key, new);
                self.set_system(DUE, &due(new), Some(&()));
            }
        }
    }

    fn alarm(&self, table: u32, key: &Rest) -> Option<Alarm> {
        // Another build may have used the name for a table.
        self.get(table, key).ok()?
    }

    /// The timer that is due first. It fires in a transaction of a later time, and so never in the one that set it.
    pub fn next_timer(&self) -> Option<Due> {
        let mut first = self.store.keys(DUE.id).first()?.bytes();
        Some(Due::decode(&mut first).expect("the engine wrote this key"))
    }

    /// The row of the timer that had this key in `$due`, if it has fired and nothing has touched it since.
    fn fired(&self, mut timer: &[u8]) -> Option<(Due, Alarm)> {
        let due = Due::decode(&mut timer).ok()?;
        let alarm = self.alarm(due.1 as u32, &due.2).filter(|alarm| alarm.due == due.0)?;
        self.system(DUE, &due).is_none().then_some((due, alarm))
    }

    /// Whether a queued input is no timer, or one that has been neither cancelled nor replaced.
    pub fn is_still_set(&self, timer: &[u8], payload: &[u8]) -> bool {
        timer.is_empty() || self.fired(timer).is_some_and(|(_, alarm)| alarm.payload == payload)
    }

    /// Removes the row of a timer whose input has an outcome, unless its handler has set it anew.
    pub fn forget_fired(&mut self, timer: &[u8]) {
        if let Some(((_, table, key), _)) = self.fired(timer) {
            self.delete(table as u32, &key);
        }
    }
}

impl Batch<'_> {
    pub(crate) fn fire_timers(&mut self) {
        let mut scratch = self.scratch();
        while !self.has_used(Share::Timers)
            && let Some(due) = self.state.next_timer().filter(|due| due.0 < self.state.totals.time)
        {
            self.state.set_system(DUE, &due, None);
            self.inputs += 1;
            let Some(alarm) = self.state.alarm(due.1 as u32, &due.2).filter(|alarm| alarm.due == due.0)
            else {
                continue;
            };
            self.state.totals.timers_fired += 1;
            let type_name =
                self.desk.schema.catalog.types.get(alarm.type_id as usize).cloned().unwrap_or_default();
            let kind = self.kind(&type_name);
            let attempt = Attempt::first(&kind, TIMER_SOURCE, self.state.totals.timers_fired, &alarm.payload);
            let queued = Queued { timer: due.to_bytes().into(), ..Queued::default() };
            if kind.calls_outside || self.busy_partition_of(&attempt).is_some() {
                self.enqueue(self.partition_or_sources(&attempt), &attempt, queued);
                continue;
            }
            self.state.record(Op::Source { name: TIMER_SOURCE, first_seq: attempt.seq });
            scratch.answers.clear();
            match self.run(&attempt, None, &mut scratch) {
                Ok(_) if planted(Bug::TimerStaysSet) => {
                    self.state.set_alarm(due.1 as u32, &due.2, Some(&alarm))
                }
                Ok(_) => self.state.forget_fired(&queued.timer),
                Err(error) => {
                    let verdict = self.judge(&attempt, error, &mut scratch);
                    let (place, queued) = self.enqueue(self.partition_or_sources(&attempt), &attempt, queued);
                    self.fail_queued(place, queued, &attempt, verdict);
                }
            }
        }
    }
}
