//! Changing the members.
//!
//! A node that is given a new list stores it, and from then on speaks only to nodes that have the same. It takes no part
//! until all who are **carried over** from the old list have done so and reported. They are enough to leave the old group
//! without a majority, and every commit is on one of them, so the newest report becomes the node's floor. A new member
//! joins as any empty node does.

use twinlog_proto::{Denial, DenialKind, Member, Standing};

use crate::{Notice, Replica, replica::place_among_members, storage::start_raft};

fn names_of(members: &[Member]) -> String {
    Vec::from_iter(members.iter().map(|member| member.name.as_str())).join(", ")
}

impl Replica {
    /// Checks that this node could change to `members`, and unless that is all, begins to.
    pub fn change_members(&mut self, members: Vec<Member>, check_only: bool) -> Result<(), Denial> {
        let (name, old) = (&self.state.name, self.next_members.as_ref().unwrap_or(&self.state.members));
        if *old == members {
            return Ok(());
        }
        let carried = old.iter().filter(|member| members.contains(member)).count();
        let changes_kind = |new: &Member| old.iter().any(|member| member.name == new.name && member != new);
        let why_not = match self.state.standing() {
            _ if members.iter().all(|member| member.name != *name) => "is not among them",
            _ if members.iter().any(changes_kind) => {
                "cannot make a witness of a data node, or the reverse, under one name"
            }
            Standing::Empty => "",
            _ if old.len() - carried > old.len() / 2 || members.len() - carried > 1 => {
                "can add one member and remove one at a time"
            }
            Standing::Voter if self.next_members.is_none() && self.mending.is_none() => "",
            Standing::Regrouping => {
                "is amid another change, which cannot be undone; give every node the members that it has, or empty its folder"
            }
            _ => "is still recovering; go back to the old ones until `status` shows no problem",
        };
        if !why_not.is_empty() {
            let has = names_of(old);
            return Err(DenialKind::Invalid.because(format!(
                "{name} has the members {has}, and cannot take the new ones: it {why_not}"
            )));
        }
        if !check_only {
            self.next_members = Some(members);
            self.step_down();
        }
        Ok(())
    }

    /// Completes a change of members, once all that the old Raft has written is synced. Returns whether it did.
    pub fn regroup(&mut self) -> bool {
        let Some(members) = self.next_members.take_if(|_| self.writes.is_idle()) else { return false };
        self.save_commit();
        let state = &mut self.state;
        if state.standing() != Standing::Empty {
            let carried = state.members.iter().filter(|member| members.contains(member));
            state.carried_over = carried.map(|member| member.name.clone()).collect();
            state.set_standing(Standing::Regrouping);
        }
        let names = names_of(&members);
        // The vote was for an id of the old list. It is taken as cast when the node gets its standing back.
        (state.members, state.vote) = (members, 0);
        (self.id, self.peers) = place_among_members(&self.state, &mut self.random);
        self.raft = start_raft(self.id, &self.state, self.terms().clone());
        (self.election, self.heard_other_group) = (Default::default(), None);
        self.notice(Notice::Regrouped(names));
        self.advance();
        true
    }

    pub(crate) fn unheard_of_old_group(&self) -> Vec<String> {
        self.names(|peer| {
            let standing = peer.report.as_ref().map(|report| report.standing());
            self.state.carried_over.contains(&peer.member.name)
                && !matches!(standing, Some(Standing::Regrouping | Standing::Voter | Standing::Cut))
        })
    }
}
