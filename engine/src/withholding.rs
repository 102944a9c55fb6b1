//! Where the quarantine channel has sinks, no sender hears that an input is quarantined before they have taken it.

use twinlog_proto::{
    Answers, Bug, Denial, DenialKind, Outcome,
    packed::{Answer, Packed},
    planted,
    system::{ANSWERS, CHANNELS, CURSORS, QUARANTINE_CHANNEL},
};

use crate::{Response, batch::Batch, sources::OpenSource};

fn tells_of_quarantine(run: &Answers) -> bool {
    Answer::all(&run.answers).flatten().any(|answer| answer.outcome == Outcome::Quarantined)
}

impl Batch<'_> {
    /// The last output of the quarantine channel that every sink has taken, and the last that there is.
    fn quarantine_progress(&self) -> (u64, u64) {
        let end = self.state.totals.channel_end(QUARANTINE_CHANNEL);
        let taken_by = |sink: &String| {
            let key = (sink.clone(), CHANNELS[QUARANTINE_CHANNEL as usize].into());
            self.state.system(CURSORS, &key).map_or(0, |cursor| cursor.seq)
        };
        let sinks = self.settings.policy.quarantine_sinks.iter().filter(|_| !planted(Bug::AnswerBeforeSink));
        (sinks.map(taken_by).min().unwrap_or(end), end)
    }

    /// Lets out the replies that need wait no longer, and takes those of this batch that must.
    pub(crate) fn withhold_for_sinks(&mut self) {
        let ((taken, end), withheld) = (self.quarantine_progress(), &mut self.desk.withheld);
        if taken >= end && withheld.is_empty() {
            return;
        }
        let replies = std::mem::take(&mut self.replies);
        while let Some((_, caller, reply)) = withheld.pop_front_if(|(awaited, ..)| *awaited <= taken) {
            self.replies.push((caller, reply));
        }
        for (caller, reply) in replies {
            let must_wait = match &reply {
                Ok(Response::Answers(run)) => taken < end && tells_of_quarantine(run),
                // A denial ends the stream that the answer is to go to.
                Err(_) => withheld.iter().any(|(_, other, _)| *other == caller),
                Ok(_) => false,
            };
            match must_wait {
                true => withheld.push_back((end, caller, reply)),
                false => self.replies.push((caller, reply)),
            }
        }
    }

    /// A new sender learns how far its source is settled, which must not take in an input whose answer has to wait.
    pub(crate) fn check_sinks_have(&self, source: &OpenSource) -> Result<(), Denial> {
        let (name, (taken, end)) = (&source.name, self.quarantine_progress());
        let settled_to = source.row.bookmark.map_or(source.row.floor, |bookmark| bookmark.seq);
        let runs = self.state.system_range(ANSWERS, (name.clone(), 0)..=(name.clone(), settled_to));
        let quarantined = runs.take_while(|_| taken < end).filter(|(_, run)| tells_of_quarantine(run));
        let mut seqs = quarantined.flat_map(|(_, run)| run.first_seq..run.first_seq + run.count);
        match seqs.find(|seq| self.held(name, *seq).is_some_and(|held| held.output > taken)) {
            Some(seq) => Err(DenialKind::Unavailable
                .because(format!("{name}:{seq} waits for the sink of the channel quarantine"))),
            None => Ok(()),
        }
    }
}
