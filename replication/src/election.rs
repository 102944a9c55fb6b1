//! When a member campaigns, whom it supports, and when it gives up the lead.

use twinlog_proto::{MemberId, Position, RaftMessage, Standing, raft_message::Kind};

use crate::{Notice, REPORT_TICKS, Replica, SILENCE_TICKS, peer::Peer};

#[derive(Default)]
pub(crate) struct Election {
    /// Extra ticks before the next campaign, so that two members seldom start together.
    jitter: u32,
    /// A pre-vote that came while the old leader still seemed alive, with its sender and its tick. The
    /// candidate may have seen the leader's connection close a moment before this member did.
    early_pre_vote: Option<(MemberId, RaftMessage, u64)>,
    /// The term in which this member was leading when it last looked.
    led: Option<u64>,
}

impl Replica {
    /// Gives the lead to a peer that can run handlers and has the whole log, if there is one. `to` narrows the choice.
    pub fn pass_lead(&mut self, to: Option<&str>) {
        let heir = self.heirs(to).find(|peer| self.matched(peer.id) == self.terms().last().index);
        if let Some(heir) = heir.filter(|_| self.leading().is_some()) {
            let (id, name) = (heir.id, heir.member.name.clone());
            self.notice(Notice::PassingLead(name));
            self.raft.transfer_leader(id);
        }
    }

    /// Whether a live peer could take the lead and run handlers.
    pub fn has_heir(&self, named: Option<&str>) -> bool {
        self.heirs(named).next().is_some()
    }

    fn heirs(&self, named: Option<&str>) -> impl Iterator<Item = &Peer> {
        self.peers
            .iter()
            .filter(move |peer| peer.can_take_over() && named.is_none_or(|name| name == peer.member.name))
    }

    /// Whether another member leads, and is live.
    pub fn follows_a_leader(&self) -> bool {
        self.peers.iter().any(|peer| peer.id == self.raft.raft.leader_id && peer.is_live())
    }

    pub(crate) fn tick_election(&mut self) {
        if self.is_leader() && self.writes.is_stalled() {
            return self.step_down();
        }
        if self.is_leader() {
            self.raft.tick();
            return;
        }
        self.raft.raft.election_elapsed += 1;
        self.replay_early_pre_vote();
        // A node whose engine cannot run lets others go first, and so do all but the founder at first.
        let defers = !self.fitness.can_run || self.term() == 0 && !self.is_founder();
        let patience = SILENCE_TICKS * (1 + u32::from(defers)) + self.election.jitter;
        if self.raft.raft.election_elapsed >= patience as usize || self.is_lone_voter() {
            self.campaign();
        }
    }

    /// If `id` was the leader, its lease ends now. Timeouts are for silence only.
    pub(crate) fn on_leader_lost(&mut self, id: MemberId) {
        if self.raft.raft.leader_id != id {
            return;
        }
        self.raft.raft.election_elapsed = SILENCE_TICKS as usize;
        self.replay_early_pre_vote();
        let is_first = !self.peers.iter().any(|peer| peer.id < self.id && peer.can_take_over());
        if self.fitness.can_run && is_first {
            self.campaign();
        }
    }

    pub(crate) fn campaign(&mut self) {
        if self.may_lead() && !self.is_leader() {
            self.election.jitter = self.random.u32(..SILENCE_TICKS / 2);
            self.raft.raft.election_elapsed = 0;
            self.raft.campaign().expect("a campaign is a local message");
        }
    }

    pub(crate) fn step_down(&mut self) {
        self.raft.raft.become_follower(self.term(), raft::INVALID_ID);
    }

    fn is_lone_voter(&self) -> bool {
        self.raft.raft.prs().is_singleton()
    }

    fn may_lead(&self) -> bool {
        let log = &self.raft.raft.raft_log;
        self.is_voter()
            && self.next_members.is_none()
            && !self.is_witness()
            && !self.writes.is_stalled()
            && Position { term: log.last_term(), index: log.last_index() } >= self.floor()
            // Raft reads the unapplied entries, and wants a winner's log to be synced.
            && log.applied + 1 >= log.first_index()
            && (log.persisted == log.last_index() && self.writes.is_idle() || !self.is_lone_voter())
    }

    fn is_in_lease(&self) -> bool {
        self.raft.raft.leader_id != raft::INVALID_ID
            && self.raft.raft.election_elapsed < SILENCE_TICKS as usize
    }

    /// Whether Raft may see this message.
    pub(crate) fn screen(&mut self, from: MemberId, message: &RaftMessage) -> bool {
        let may_support = self.state.standing() == Standing::Voter
            && Position { term: message.log_term, index: message.index } >= self.floor();
        match message.kind() {
            Kind::TimeoutNow => self.may_lead(),
            Kind::Vote => may_support,
            Kind::PreVote if self.is_in_lease() => {
                self.election.early_pre_vote = Some((from, message.clone(), self.ticks));
                false
            }
            Kind::PreVote => may_support,
            _ => true,
        }
    }

    fn replay_early_pre_vote(&mut self) {
        if !self.is_in_lease()
            && let Some((from, message, tick)) = self.election.early_pre_vote.take()
            && self.ticks - tick <= REPORT_TICKS.into()
        {
            self.on_raft(from, message);
        }
    }

    /// Acts on having gained or lost the lead.
    pub(crate) fn note_role(&mut self) {
        let leads = self.is_leader().then(|| self.term());
        if std::mem::replace(&mut self.election.led, leads) == leads {
            return;
        }
        self.report_to_all();
        self.notice(leads.map_or(Notice::SteppedDown, Notice::Leading));
        if leads.is_some() { self.start_shipping() } else { self.stop_shipping() }
    }
}
