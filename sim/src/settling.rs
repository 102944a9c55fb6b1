//! What must be true of every input that the log settles: once, in order, and with nothing left over.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use twinlog_proto::{
    Alarm, Failure, InputId, Op, Outcome, content_hash,
    held::Reason,
    packed::{Input, Packed},
    system::{HELD, QUEUES, TIMER_SOURCE},
};

use crate::{Model, oracle::Verdict};

/// One input's record in a transaction.
pub(crate) struct Settled<'a> {
    pub source: &'a str,
    pub seq: u64,
    pub input: Input<'a>,
    pub txn: u64,
    pub outcome: Outcome,
    pub effects: &'a [u8],
}

/// What the log says became of an input, and so what its sender is to be told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Settlement {
    pub txn: u64,
    pub outcome: Outcome,
    pub hash: u64,
}

#[derive(Default)]
pub(crate) struct Settlements {
    pub first: BTreeMap<String, BTreeMap<u64, Settlement>>,
    /// The inputs whose latest outcome lets them be settled again.
    pub pending: BTreeMap<(String, u64), Outcome>,
    /// The timers that handlers have set, by table and key, until they fire or are cancelled.
    pub armed: BTreeMap<(u32, Vec<u8>), Alarm>,
    /// How often a sender's input has got past its first run or its queue.
    pub progress: u64,
    keys: BTreeMap<String, Settlement>,
    failed_attempts: BTreeMap<(String, u64), u64>,
}

impl Settlements {
    pub fn on_failure(&mut self, Failure { source, seq, attempt, action, .. }: &Failure) -> Verdict {
        // A load that is run again starts afresh.
        if action == "load" {
            return Ok(());
        }
        if action == "refuse" {
            self.pending.insert((source.clone(), *seq), Outcome::DeadLettered);
        }
        match self.failed_attempts.insert((source.clone(), *seq), *attempt).unwrap_or(0) {
            before if before + 1 == *attempt => Ok(()),
            before => Err(format!("P7: attempt {attempt} at {source}:{seq} came after attempt {before}")),
        }
    }
}

impl Model {
    pub(crate) fn settle(&mut self, settled: &Settled) -> Verdict {
        let Settled { source, seq, txn, outcome, .. } = *settled;
        let before = self.settlements.pending.remove(&(source.into(), seq));
        let is_redrive = matches!(before, Some(Outcome::Quarantined | Outcome::DeadLettered));
        if matches!(outcome, Outcome::Parked | Outcome::Quarantined | Outcome::DeadLettered) {
            self.settlements.pending.insert((source.into(), seq), outcome);
        }
        self.settlements.progress +=
            u64::from(!is_redrive && outcome != Outcome::Parked && source != TIMER_SOURCE);
        let checks = self.check_effects(settled).and_then(|()| self.check_timers(settled, is_redrive));
        let checks = checks.and_then(|()| if before.is_none() { self.check_once(settled) } else { Ok(()) });
        let checks = checks.and_then(|()| if is_redrive { Ok(()) } else { self.check_order(settled) });
        checks.map_err(|why| {
            why.replacen(':', &format!(": {source}:{seq}, {outcome} in transaction {txn},"), 1)
        })
    }

    fn check_effects(&mut self, &Settled { source, seq, input, outcome, effects, .. }: &Settled) -> Verdict {
        if outcome != Outcome::Committed && !effects.is_empty() {
            return Err("P7: left writes or outputs".into());
        }
        if !self.reruns
            || self.rerun.calls_outside(input)
            || !matches!(outcome, Outcome::Committed | Outcome::Rejected)
        {
            return Ok(());
        }
        let attempt = 1 + self.settlements.failed_attempts.get(&(source.into(), seq)).unwrap_or(&0);
        match self.rerun.run(source, seq, attempt, "", input) {
            Ok(again) if (again.0, &again.2[..]) != (outcome, effects) => {
                Err("P3: does something else when run alone on the state before it".into())
            }
            _ => Ok(()),
        }
    }

    fn check_timers(&mut self, settled: &Settled, is_redrive: bool) -> Verdict {
        let armed = &mut self.settlements.armed;
        if settled.source == TIMER_SOURCE && !is_redrive {
            let is_it = |alarm: &Alarm| {
                (alarm.type_id, &alarm.payload[..]) == (settled.input.type_id, settled.input.payload)
            };
            let first = armed.iter().filter(|(_, alarm)| is_it(alarm)).min_by_key(|(_, alarm)| alarm.due);
            let due = first.filter(|(_, alarm)| alarm.due < self.totals.time).map(|(key, _)| key.clone());
            armed.remove(&due.ok_or("P2: is a timer that is not due, has fired before, or was cancelled")?);
        }
        for op in Op::all(settled.effects).flatten() {
            match op {
                Op::Put { table, key, value } if self.catalog.tables[table as usize].is_timer() => armed
                    .insert(
                        (table, key.into()),
                        Alarm::decode(value).map_err(|error| format!("P8: {error}"))?,
                    ),
                Op::Delete { table, key } => armed.remove(&(table, key.into())),
                _ => None,
            };
        }
        Ok(())
    }

    fn check_once(&mut self, &Settled { source, seq, input, txn, outcome, .. }: &Settled) -> Verdict {
        let Settlements { keys, first, .. } = &mut self.settlements;
        let type_name = self.catalog.types.get(input.type_id as usize).map_or("", String::as_str);
        let mut settlement = Settlement { txn, outcome, hash: content_hash(type_name, input.payload) };
        match (keys.get(input.key), outcome) {
            (Some(first), Outcome::Duplicate) => settlement = *first,
            (Some(_), _) => return Err("P2: ran although its key had been used".into()),
            (None, _) if input.key.is_empty() => {}
            (None, _) => drop(keys.insert(input.key.into(), settlement)),
        }
        first
            .entry(source.into())
            .or_default()
            .insert(seq, settlement)
            .map_or(Ok(()), |_| Err("P2: was settled before".into()))
    }

    fn check_order(&self, &Settled { source, seq, input, outcome, .. }: &Settled) -> Verdict {
        let queued: Vec<_> = self.system(QUEUES).collect();
        let partition = (!queued.is_empty()).then(|| self.rerun.partition(source, input)).flatten();
        let first = queued.iter().find(|((waiting_in, _), _)| Some(*waiting_in) == partition);
        if matches!(outcome, Outcome::Committed | Outcome::Rejected)
            && first.is_some_and(|(_, first)| (first.source.as_str(), first.seq) != (source, seq))
        {
            return Err("P4: overtook an input of its partition".into());
        }
        let settled = &self.settlements.first[source];
        let is_owed = |queued: &&twinlog_proto::Queued| {
            queued.source == source && queued.seq < seq && !settled.contains_key(&queued.seq)
        };
        let taken = settled.len() - settled.range(seq + 1..).count()
            + queued.iter().map(|(_, queued)| queued).filter(is_owed).count();
        match taken as u64 == seq || outcome == Outcome::Quarantined || source == TIMER_SOURCE {
            true => Ok(()),
            false => Err("P4: overtook an earlier input".into()),
        }
    }

    /// Every input that was set aside is still held, unless an operator has asked to discard it.
    pub(crate) fn check_nothing_vanished(&self, discarded: &BTreeSet<InputId>) -> Verdict {
        let held: BTreeMap<_, _> = self.system(HELD).map(|(input, held)| (input, held.reason())).collect();
        for ((source, seq), outcome) in &self.settlements.pending {
            let reason =
                if *outcome == Outcome::Quarantined { Reason::Quarantined } else { Reason::DeadLettered };
            let input = InputId { source: source.clone(), seq: *seq };
            if *outcome == Outcome::Parked
                || held.get(&(source.clone(), *seq)) != Some(&reason) && !discarded.contains(&input)
            {
                return Err(format!("P7: {input} was {outcome}, and has vanished"));
            }
        }
        let is_stale = |(input, reason): (&_, &Reason)| {
            *reason != Reason::Offender && !self.settlements.pending.contains_key(input)
        };
        match held.iter().any(is_stale) || held.is_empty() != (self.totals.held_bytes == 0) {
            true => Err(format!("P10: {held:?} are held, in {} bytes", self.totals.held_bytes)),
            false => Ok(()),
        }
    }
}
