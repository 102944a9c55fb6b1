//! A node's account of itself.

use twinlog_engine::Misfit;
use twinlog_proto::{Health, LogStatus, NodeStatus, Role};
use twinlog_replication::Verdict;

use crate::Node;

impl Node {
    /// This node's own view, without what only its process knows.
    pub fn status(&self) -> NodeStatus {
        let Verdict { is_protected, mut waiting_for, mut problems } = self.replica.verdict();
        let (state, is_leading) = (self.replica.state(), self.drive.leading.is_some());
        // A stop shows together with its record, and with all that was committed before it.
        let stop = self.stop.clone().filter(|_| self.drive.applied >= self.drive.stopped_in);
        let stop = self.misfit.as_ref().map(Misfit::failure).or(stop);
        let role = match () {
            () if self.replica.is_witness() => Role::Witness,
            () if stop.is_some() => Role::Stopped,
            () if is_leading => Role::Primary,
            () if self.is_caught_up() => Role::Backup,
            () => Role::CatchingUp,
        };
        let health = match role {
            Role::Primary if is_protected => Health::Protected,
            Role::Primary => Health::Degraded,
            Role::Stopped if is_leading && !self.replica.has_heir(None) => Health::Halted,
            _ => Health::Unavailable,
        };
        if self.snapshots.is_missing() && role != Role::Witness {
            problems.push(format!("{} is fetching the state from another data node", state.name));
            waiting_for
                .extend(self.replica.data_peers().map(|peer| state.members[peer as usize - 1].name.clone()));
        }
        if let Some(why) = self.pressure().filter(|_| is_leading || self.is_disk_low()) {
            problems.push(format!("inputs are held back: {why}"));
        }
        if is_leading && !self.drive.totals.kept_for.is_empty() {
            problems
                .push(format!("consumer {} holds the log beyond its retention", self.drive.totals.kept_for));
        } else if self.is_disk_low() && self.drive.totals.kept_for.is_empty() {
            problems
                .push(format!("only retention holds {}'s log; free some space, or lower retain", state.name));
        }
        NodeStatus {
            name: state.name.clone(),
            role: role.into(),
            is_ready: !self.is_leaving
                && if role == Role::Witness { self.replica.is_voter() } else { self.is_caught_up() },
            members: state.members.clone(),
            leadership: Some(self.leadership),
            health: health.into(),
            stop,
            totals: Some(self.drive.totals.clone()),
            log: Some(LogStatus {
                term: self.replica.term(),
                first_txn: self.replica.terms().base().index + 1,
                synced_txn: self.replica.synced(),
                committed_txn: self.replica.commit(),
                applied_txn: self.drive.applied,
                snapshot_txn: self.snapshots.txn,
                bytes: self.usage.map_or(0, |usage| usage.bytes),
                disk_free_bytes: self.usage.map(|usage| usage.free_bytes),
                disk_needed_bytes: self.disk_bytes_min(),
            }),
            waiting_for,
            problems,
            ..NodeStatus::default()
        }
    }
}
