//! Faults that destroy what a node has stored.

use twinlog_node::Call;
use twinlog_proto::Role;
use twinlog_txlog::{Disk, MemoryDisk};

use crate::{
    machine::Machine,
    scenario::{Damage, Layout},
    world::{MS, Time, World},
};

impl World<'_> {
    /// Does the run's kind of damage, if another sound copy exists. Returns whether it did.
    pub(crate) fn damage(&mut self, until: Time) -> bool {
        let (node, damage) = (self.faults.unlucky, self.scenario.damage);
        let synced = self.machines[node].synced;
        let others = || {
            self.machines
                .iter()
                .enumerate()
                .filter(|(other, machine)| *other != node && !machine.member.witness)
        };
        let has_copy =
            others().any(|(_, other)| other.synced.term == synced.term && other.synced.index >= synced.index);
        let has_all = others().all(|(_, other)| other.synced <= synced);
        let may = self.is_protected()
            && match damage {
                Damage::RotLog | Damage::RotTail => has_copy,
                Damage::RotSnapshot | Damage::OldCopy => self.is_at_ease(),
                Damage::Promote => {
                    has_all
                        && self.machines[node]
                            .status()
                            .is_some_and(|status| status.role() != Role::CatchingUp)
                }
                Damage::Replace => self.machines.iter().all(|machine| self.has_members(machine)),
                Damage::RotManifest | Damage::Wipe | Damage::WipeInBlackout => true,
            };
        if !may {
            return false;
        }
        if damage == Damage::OldCopy && self.faults.old_copy.is_none() {
            self.faults.old_copy = self.machines[node].disk.copy().ok();
            return false;
        }
        if damage == Damage::Replace {
            // The old node runs on for a while, unless it could come to hold the only copy of a commit.
            let may_linger =
                self.machines[node].member.witness || self.scenario.layout != Layout::PairAndWitness;
            self.faults.members[node].name.push('2');
            self.faults.replaced_at = if may_linger { until } else { 0 };
            self.apply_members();
            return true;
        }
        if matches!(damage, Damage::RotTail | Damage::WipeInBlackout | Damage::Promote) {
            for other in (0..self.machines.len()).filter(|other| *other != node) {
                let is_first_back = self.machines[other].member.witness && damage != Damage::Promote;
                self.crash_now(other, if is_first_back { 0 } else { until + 500 * MS });
            }
            self.faults.healed_at = until + 500 * MS;
        }
        if damage != Damage::RotLog || self.random.bool() {
            self.crash_now(node, 0);
        }
        if matches!(damage, Damage::RotSnapshot | Damage::RotManifest | Damage::OldCopy) {
            self.faults.calm_after = Some(self.now + 500 * MS);
        }
        self.damage_disk(node, damage)
    }

    fn has_members(&self, machine: &Machine) -> bool {
        machine.status().is_some_and(|status| status.members == self.faults.members)
    }

    /// Takes some steps towards the members that the operator wants.
    pub(crate) fn apply_members(&mut self) {
        for (node, wanted) in self.faults.members.clone().into_iter().enumerate() {
            if self.machines[node].member != wanted {
                if self.now >= self.faults.replaced_at {
                    self.crash_now(node, 0);
                    (self.machines[node].member, self.machines[node].disk) = (wanted, MemoryDisk::default());
                }
            } else if self.scenario.damage == Damage::Replace
                && !self.has_members(&self.machines[node])
                && self.random.bool()
            {
                self.call_and_forget(
                    node,
                    Call::Regroup { members: self.faults.members.clone(), check_only: false },
                );
            }
        }
    }

    fn damage_disk(&mut self, node: usize, damage: Damage) -> bool {
        match damage {
            Damage::RotLog | Damage::RotTail => return self.rot(node, "log-", damage == Damage::RotTail),
            Damage::RotSnapshot => return self.rot(node, "snapshot", false),
            Damage::RotManifest => return self.rot(node, "manifest", false),
            Damage::Wipe | Damage::WipeInBlackout => self.machines[node].disk = MemoryDisk::default(),
            Damage::OldCopy => {
                self.machines[node].disk = self.faults.old_copy.take().expect("a copy was taken")
            }
            Damage::Promote => {
                let lost = self
                    .machines
                    .iter_mut()
                    .enumerate()
                    .filter(|(other, machine)| *other != node && !machine.member.witness);
                lost.for_each(|(_, machine)| machine.disk = MemoryDisk::default());
                self.faults.promoting = Some((node, self.clients.timeline.max(1)));
            }
            Damage::Replace => unreachable!("the operator does that, step by step"),
        }
        true
    }

    fn rot(&mut self, node: usize, prefix: &str, at_the_end: bool) -> bool {
        let disk = &mut self.machines[node].disk;
        let mut files = disk.list().expect("listing never fails");
        files.retain(|file| file.starts_with(prefix));
        let Some(file) = (if at_the_end { files.pop() } else { self.random.choice(files) }) else {
            return false;
        };
        let bytes = disk.read(&file, 0, u64::MAX).expect("reading never fails");
        let Some(last) = bytes.iter().rposition(|byte| *byte != 0) else { return false };
        let offset = if at_the_end { last } else { self.random.usize(..=last) };
        disk.flip_bit(&file, offset as u64, self.random.u8(..));
        true
    }
}
