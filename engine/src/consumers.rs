//! Durable consumers, and the retention that waits for them.
//!
//! How much of the log is kept is part of the replicated state. So a consumer that the primary has
//! accepted finds its outputs on any node that takes over.

use twinlog_proto::{
    AcknowledgeRequest, Bug, Cursor, Denial, DenialKind, SubscribeRequest, planted, system::CURSORS,
};

use crate::{
    Subscribed,
    batch::{Batch, check_credential, check_name},
    error::clip,
};

impl Batch<'_> {
    pub(crate) fn subscribe(&mut self, request: &SubscribeRequest) -> Result<Subscribed, Denial> {
        let channel = self.channel_id(&request.channel)?;
        let (end_seq, first_kept) =
            (self.state.totals.channel_end(channel), self.state.totals.kept_after + 1);
        let (mut from_seq, mut from_txn) = (request.from_seq, first_kept);
        if !request.consumer.is_empty() {
            check_name("consumer", &request.consumer)?;
            let key = (request.consumer.clone(), request.channel.clone());
            let cursor = self.state.system(CURSORS, &key).unwrap_or_else(|| {
                let cursor = Cursor {
                    seq: from_seq.saturating_sub(1).min(end_seq),
                    txn: first_kept,
                    credential: request.credential.clone(),
                };
                self.note(&format!("consumer {} of {} created", key.0, key.1));
                self.state.set_system(CURSORS, &key, Some(&cursor));
                cursor
            });
            check_credential("consumer", &key.0, &cursor.credential, &request.credential)?;
            if from_seq == 0 {
                (from_seq, from_txn) = (if cursor.seq == 0 { 0 } else { cursor.seq + 1 }, cursor.txn);
            }
        }
        // The open batch may stay empty, and then it is no transaction.
        let end_txn = if self.state.ops.is_empty() { self.txn - 1 } else { self.txn };
        let types = self.desk.schema.catalog.types.clone();
        Ok(Subscribed { channel, from_seq, from_txn, end_seq, end_txn, types })
    }

    pub(crate) fn acknowledge(&mut self, request: AcknowledgeRequest) -> Result<(), Denial> {
        let end_seq = self.state.totals.channel_end(self.channel_id(&request.channel)?);
        let key = (request.consumer, request.channel);
        let cursor = self.state.system(CURSORS, &key).ok_or_else(|| no_consumer(&key.0))?;
        check_credential("consumer", &key.0, &cursor.credential, &request.credential)?;
        if request.seq > end_seq {
            return Err(DenialKind::Invalid.because(format!("{} has no output {} yet", key.1, request.seq)));
        }
        if request.seq > cursor.seq {
            let txn = request.seen.map_or(0, |seen| seen.txn).clamp(cursor.txn, self.txn);
            self.state.set_system(CURSORS, &key, Some(&Cursor { seq: request.seq, txn, ..cursor }));
        }
        Ok(())
    }

    pub(crate) fn drop_consumer(&mut self, consumer: &str) -> Result<(), Denial> {
        let mut cursors = self.state.system_rows(CURSORS);
        cursors.retain(|((name, _), _)| name == consumer);
        if cursors.is_empty() {
            return Err(no_consumer(consumer));
        }
        self.note(&format!("consumer {consumer} dropped"));
        cursors.iter().for_each(|(key, _)| self.state.set_system(CURSORS, key, None));
        Ok(())
    }

    /// Lets go of the log up to `surplus_to`, or as far as every consumer has come.
    pub(crate) fn trim(&mut self, surplus_to: u64) {
        let totals = &self.state.totals;
        if surplus_to <= totals.kept_after && totals.kept_for.is_empty() {
            return;
        }
        let (mut kept_after, mut kept_for) = (surplus_to.max(totals.kept_after), String::new());
        for (key, cursor) in self.state.system_rows(CURSORS) {
            if cursor.txn > kept_after {
                continue;
            }
            let end_seq = self.channel_id(&key.1).map_or(0, |channel| self.state.totals.channel_end(channel));
            if cursor.seq == end_seq || planted(Bug::TrimPastConsumer) {
                self.state.set_system(CURSORS, &key, Some(&Cursor { txn: self.txn, ..cursor }));
            } else {
                (kept_after, kept_for) = (cursor.txn - 1, key.0);
            }
        }
        if (kept_after, &kept_for) != (self.state.totals.kept_after, &self.state.totals.kept_for) {
            self.note(&format!("the log is kept after transaction {kept_after}"));
            (self.state.totals.kept_after, self.state.totals.kept_for) = (kept_after, kept_for);
        }
    }

    fn channel_id(&self, name: &str) -> Result<u32, Denial> {
        let catalog = &self.desk.schema.catalog;
        catalog.channel_id(name).ok_or_else(|| {
            let known = catalog.channels.join(", ");
            DenialKind::NotFound
                .because(format!("there is no channel {}; the channels are {known}", clip(name)))
        })
    }
}

fn no_consumer(name: &str) -> Denial {
    DenialKind::NotFound.because(format!("there is no consumer {}", clip(name)))
}
