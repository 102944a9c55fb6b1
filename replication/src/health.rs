//! How safe the cluster is, as far as one member can tell.

use twinlog_proto::{NUMBER_MAX, Standing};

use crate::{Replica, STALL_TICKS, peer::Peer};

/// A member's view of its cluster.
#[derive(Debug, Default)]
pub struct Verdict {
    /// This member leads, every commit is on a second disk, and a peer could take over.
    pub is_protected: bool,
    /// The members without which this one cannot go on.
    pub waiting_for: Vec<String>,
    /// What is wrong, in sentences.
    pub problems: Vec<String>,
}

impl Replica {
    /// Whether another data node keeps up with this leader.
    pub fn has_second_copy(&self) -> bool {
        self.peers.iter().any(|peer| peer.pace.in_step && peer.fitness().has_state)
    }

    /// Sets the reading of the machine's clock that this member's reports carry.
    pub fn set_clock(&mut self, clock: u64) {
        self.clock = clock;
    }

    /// The readings that live peers have last reported.
    pub fn peer_clocks(&self) -> impl Iterator<Item = u64> {
        let reports = self.peers.iter().filter(|peer| peer.is_live()).filter_map(|peer| peer.report.as_ref());
        reports.map(|report| report.clock).filter(|clock| (1..NUMBER_MAX).contains(clock))
    }

    /// A live peer whose disk is below its reserve.
    pub fn peer_with_low_disk(&self) -> Option<&str> {
        self.peers.iter().find(|peer| peer.fitness().disk_low).map(|peer| peer.member.name.as_str())
    }

    /// Whether this member may vote, and its log reaches what its leader last reported as committed.
    pub fn is_caught_up(&self) -> bool {
        let leaders = self
            .peers
            .iter()
            .filter_map(|peer| peer.report.as_ref().filter(|report| report.leading && peer.is_live()));
        let last = self.terms().last();
        self.is_voter()
            && last >= self.floor()
            && leaders.into_iter().all(|leader| last.index >= leader.commit)
    }

    /// Judges the cluster.
    pub fn verdict(&self) -> Verdict {
        let has_all = |peer: &Peer| peer.pace.in_step && self.matched(peer.id) >= self.single_copy_to;
        let is_protected = self.is_leader()
            && self.peers.iter().all(|peer| peer.standing() == Some(Standing::Voter))
            && self.peers.iter().any(|peer| has_all(peer) && peer.can_take_over());
        let mut verdict = Verdict { is_protected, ..Verdict::default() };
        let name = &self.state.name;
        for peer in &self.peers {
            verdict
                .problems
                .extend(peer.stranger.map(|why| format!("{name} ignores {}, which {why}", peer.member.name)));
        }
        if let Some(mending) = &self.mending {
            let place = &mending.damage.place;
            verdict.problems.push(format!("{name} has damage in {place}, and waits for another node's copy"));
            verdict.waiting_for.extend(self.names(|peer| !peer.member.witness));
        } else if let Some((problem, missing)) = self.obstacle().filter(|(_, missing)| !missing.is_empty()) {
            verdict.problems.push(format!("{name} {problem} {}", missing.join(" and ")));
            verdict.waiting_for = missing;
        }
        if self.heard_other_group.is_some_and(|tick| self.ticks - tick < STALL_TICKS.into()) {
            verdict.problems.push(format!("{name} ignores a node that lists other members; stop it if it was removed, or else run `member apply`"));
        }
        let are_all_empty = self.peers.iter().all(|peer| peer.standing() == Some(Standing::Empty));
        if self.state.standing() == Standing::Empty && are_all_empty && self.is_founder() && !self.may_found {
            verdict
                .problems
                .push("every node is empty. If this is a new cluster, form it with `member found`".into());
        }
        if self.peers.is_empty() {
            verdict.problems.push(format!("{name} is the only node, so there is one copy and no backup"));
        }
        if self.writes.is_stalled() {
            verdict.problems.push(format!("{name}'s disk has stalled in a sync"));
        }
        verdict
    }

    /// Why this member cannot take part or has no leader, and for whom it waits.
    fn obstacle(&self) -> Option<(&'static str, Vec<String>)> {
        let cannot_vouch = |peer: &Peer| !matches!(peer.standing(), Some(Standing::Voter | Standing::Cut));
        let is_behind = self
            .peers
            .iter()
            .any(|peer| peer.report.as_ref().is_some_and(|report| report.newest > Some(self.terms().last())));
        Some(match self.state.standing() {
            Standing::Empty => ("is empty, and waits to hear what is held by", self.names(cannot_vouch)),
            Standing::Cut => (
                "cut a damaged tail off its log, and waits to hear what is held by",
                self.names(cannot_vouch),
            ),
            Standing::Outdated => {
                ("has an old copy of its folder, and waits to hear what is held by", self.names(cannot_vouch))
            }
            Standing::Regrouping => {
                ("has new members, and waits for the same at", self.unheard_of_old_group())
            }
            _ if self.is_leader() || self.follows_a_leader() || self.is_witness() => return None,
            _ if is_behind => (
                "lacks transactions that may have committed, and waits for",
                self.names(|peer| !peer.member.witness && !peer.copies()),
            ),
            _ => ("has no majority without", self.names(|peer| !peer.copies())),
        })
    }

    pub(crate) fn names(&self, is_meant: impl Fn(&Peer) -> bool) -> Vec<String> {
        self.peers.iter().filter(|peer| is_meant(peer)).map(|peer| peer.member.name.clone()).collect()
    }
}
