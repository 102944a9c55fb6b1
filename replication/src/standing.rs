//! Who belongs to the cluster, and who may vote.
//!
//! Raft assumes that a member never loses what it has synced. One that may have (it is empty, it cut a
//! damaged tail, or its folder is an old copy) takes no part until others have reported how far their logs
//! reach. All that it helped to commit is on one of them, so the newest report becomes its **floor**: from
//! then on it supports no older log, its own included.

use raft::eraftpb::{ConfChange, ConfChangeType};
use twinlog_proto::{
    Bug, Denial, DenialKind, MemberId, NUMBER_MAX, NodeState, Position, Report, Standing, Timeline,
    peer_frame::Body, planted,
};
use twinlog_txlog::{Terms, Write};

use crate::{
    Effect, Fatal, Notice, Replica, entries::Entries, peer::Peer, replica::timeline_id, storage::start_raft,
};

impl Replica {
    /// Begins a new timeline with this node's log, whatever other nodes may hold. It is the only voter until
    /// all others have joined.
    pub fn promote(&mut self) -> Result<Timeline, Denial> {
        let refuse = |why: &str| Err(DenialKind::Invalid.because(format!("{} {why}", self.state.name)));
        let Some(&latest) = self.state.timelines.last().filter(|_| !self.is_witness()) else {
            return refuse("has no data");
        };
        if self.state.standing() == Standing::Solo {
            return Ok(latest);
        }
        let leads = |peer: &Peer| peer.is_live() && peer.report.as_ref().is_some_and(|report| report.leading);
        if self.is_leader() || self.peers.iter().any(leads) {
            return refuse("is in a cluster that has a leader");
        }
        let timeline =
            Timeline { number: latest.number + 1, id: self.random.u64(1..), fork: self.terms().last().index };
        self.state.timelines.push(timeline);
        self.state.floor = None;
        self.state.set_standing(Standing::Solo);
        self.set_others_voting(false);
        self.step_down();
        self.forget_reports();
        self.notice(Notice::Promoted(timeline.number));
        Ok(timeline)
    }

    /// Lets this node begin a cluster, if it is the first data node and finds every member empty.
    pub fn allow_founding(&mut self) {
        self.may_found = true;
    }

    /// Whether it has its vote.
    pub fn is_voter(&self) -> bool {
        matches!(self.state.standing(), Standing::Voter | Standing::Solo)
    }

    /// The number of the latest timeline that is on the node's disk.
    pub fn saved_timeline(&self) -> u64 {
        self.writes.saved.timelines.last().map_or(0, |timeline| timeline.number)
    }

    pub(crate) fn report_to_all(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.report_due = true);
    }

    pub(crate) fn send_reports(&mut self) {
        for place in 0..self.peers.len() {
            if !std::mem::take(&mut self.peers[place].report_due) {
                continue;
            }
            let (saved, log) = (&self.writes.saved, &self.raft.raft.raft_log);
            let reached = self.terms().at(log.persisted.max(log.committed)).unwrap_or_default();
            let report = Report {
                timelines: saved.timelines.clone(),
                standing: if self.state.standing() == Standing::Outdated {
                    self.state.standing
                } else {
                    saved.standing
                },
                term: self.term(),
                leading: self.is_leader(),
                newest: Some(reached.max(self.floor())),
                commit: self.commit(),
                remembered: self.peers[place].remembered,
                fitness: Some(self.fitness),
                clock: self.clock,
            };
            self.send(self.peers[place].id, Body::Report(report));
        }
    }

    pub(crate) fn on_report(&mut self, from: MemberId, report: Report) {
        let (ours, theirs) = (&self.state.timelines, &report.timelines);
        let stranger = match ours.last().zip(theirs.last()) {
            _ if report.term >= NUMBER_MAX => Some("reports an impossible term"),
            Some(_) if ours[0].id != theirs[0].id => Some("belongs to another cluster"),
            Some((our, their)) if our.number < their.number => return self.on_superseded(*their),
            Some((our, their)) if our.id != their.id => Some("is on another timeline"),
            _ => None,
        };
        let has_lost =
            !theirs.is_empty() && report.remembered > self.terms().last().index.max(self.floor().index);
        if stranger.is_none() && has_lost && matches!(self.state.standing(), Standing::Voter | Standing::Cut)
        {
            self.state.set_standing(Standing::Outdated);
            self.step_down();
            self.peers.iter_mut().for_each(|peer| peer.report = None);
            self.notice(Notice::Outdated);
        }
        let peer = self.peer(from).expect("the sender is a peer");
        (peer.stranger, peer.report) = (stranger, Some(report).filter(|_| stranger.is_none()));
        if stranger.is_none() {
            peer.silence = 0;
        }
        self.review_standing();
    }

    /// A data node's log may hold what the new timeline lacks, so it is left to an operator.
    fn on_superseded(&mut self, Timeline { number, fork, .. }: Timeline) {
        if !self.is_witness() {
            return self.emit(Effect::Fatal(Fatal::Superseded { number, fork }));
        }
        let NodeState { name, members, .. } = std::mem::take(&mut self.state);
        self.state = NodeState { name, members, ..NodeState::default() };
        (self.raft, self.entries) = (start_raft(self.id, &self.state, Terms::default()), Entries::default());
        self.writes.abandon();
        self.submit(Write { rebase: Some(Position::default()), ..Write::default() });
        self.forget_reports();
    }

    fn forget_reports(&mut self) {
        self.peers.iter_mut().for_each(|peer| (peer.report, peer.remembered) = (None, 0));
    }

    /// Moves on to a better standing, if the reports allow.
    pub(crate) fn review_standing(&mut self) {
        let reports: Vec<&Report> = self.peers.iter().filter_map(|peer| peer.report.as_ref()).collect();
        let newest = reports.iter().map(|report| &report.timelines).max_by_key(|timelines| timelines.len());
        let timelines = newest.filter(|_| self.state.timelines.is_empty()).unwrap_or(&self.state.timelines);
        let ours =
            || reports.iter().filter(|report| timeline_id(&report.timelines) == timeline_id(timelines));
        let count =
            |standings: &[Standing]| ours().filter(|report| standings.contains(&report.standing())).count();
        let (voters, all) = (count(&[Standing::Voter, Standing::Cut]), self.peers.len());
        let empty = reports.iter().filter(|report| report.standing() == Standing::Empty).count();
        let is_forming = voters > 0 && voters + empty == all && ours().all(|report| report.term == 0);

        let next = match self.state.standing() {
            Standing::Empty if empty == all => return self.found(),
            Standing::Empty if count(&[Standing::Solo]) > 0 => Standing::Joining,
            Standing::Empty if is_forming || voters > 0 && planted(Bug::WipedNodeVotes) => Standing::Voter,
            Standing::Empty | Standing::Cut | Standing::Outdated if voters == all => Standing::Voter,
            // This node still knows its term, and a leader since then has every commit.
            Standing::Cut if ours().any(|report| report.leading && report.term >= self.term()) => {
                Standing::Voter
            }
            Standing::Regrouping if self.unheard_of_old_group().is_empty() => Standing::Voter,
            Standing::Joining if voters > 0 => Standing::Voter,
            Standing::Solo => return self.let_others_vote(),
            Standing::Voter if self.term() == 0 && self.is_founder() && voters == all => {
                return self.campaign_once();
            }
            _ => return,
        };
        let term = ours().map(|report| report.term).max().unwrap_or(0);
        let floor = ours().filter_map(|report| report.newest).max().filter(|_| next == Standing::Voter);
        self.state.timelines = timelines.clone();
        self.state.floor = self.state.floor.max(floor.filter(|_| !planted(Bug::WipedNodeVotes)));
        self.take_standing(next, term);
    }

    fn take_standing(&mut self, standing: Standing, term: u64) {
        self.state.set_standing(standing);
        if term > self.term() {
            self.raft.raft.become_follower(term, raft::INVALID_ID);
        }
        // It may have voted in this term, and forgotten for whom.
        if self.raft.raft.vote == raft::INVALID_ID && term > 0 {
            self.raft.raft.vote = self.id;
        }
        // One write holds the standing together with the term that it rests on.
        (self.state.term, self.state.vote) = (self.term(), self.raft.raft.vote);
        let number = self.state.timelines.last().map_or(0, |timeline| timeline.number);
        self.notice(if standing == Standing::Joining {
            Notice::Joining(number)
        } else {
            Notice::Admitted(self.floor().index)
        });
    }

    pub(crate) fn is_founder(&self) -> bool {
        self.state.members.iter().position(|member| !member.witness) == Some(self.id as usize - 1)
    }

    fn found(&mut self) {
        if self.is_founder() && self.may_found {
            self.state.timelines = vec![Timeline { number: 1, id: self.random.u64(1..), fork: 0 }];
            self.state.set_standing(Standing::Voter);
            self.notice(Notice::Founded);
        }
    }

    fn campaign_once(&mut self) {
        if self.raft.raft.state == raft::StateRole::Follower {
            self.campaign();
        }
    }

    /// Ends a promoted node's time as the only voter. The others take this log's end as their floor, so no
    /// commit made alone can be voted away.
    fn let_others_vote(&mut self) {
        if self.is_leader() && self.peers.iter().all(|peer| peer.pace.in_step) {
            self.state.set_standing(Standing::Voter);
        }
    }

    /// Others count towards a commit, and learn that they may vote, only once no restart can take that back.
    pub(crate) fn on_state_saved(&mut self, saved: NodeState) {
        let before = std::mem::replace(&mut self.writes.saved, saved);
        if before.standing() == Standing::Solo
            && [self.writes.saved.standing(), self.state.standing()] == [Standing::Voter; 2]
        {
            self.set_others_voting(true);
            self.notice(Notice::Rejoined);
        }
        if (before.standing, &before.timelines) != (self.writes.saved.standing, &self.writes.saved.timelines)
        {
            self.report_to_all();
        }
    }

    fn set_others_voting(&mut self, voting: bool) {
        let change_type = if voting { ConfChangeType::AddNode } else { ConfChangeType::AddLearnerNode };
        for node_id in self.peers.iter().map(|peer| peer.id) {
            let change = ConfChange { change_type, node_id, ..ConfChange::default() };
            self.raft.apply_conf_change(&change).expect("this node stays a voter");
        }
    }
}
