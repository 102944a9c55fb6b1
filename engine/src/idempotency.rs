//! Idempotency keys, for senders that keep no numbers. An empty key is no key.

use twinlog_proto::{
    KeyExpiry, Outcome, Remembered,
    packed::{Answer, Packed},
    system::{KEY_EXPIRIES, KEYS, RECENT_IDS, is_id_key},
};

use crate::{attempt::Attempt, batch::Batch};

/// About what a key's two rows take beside the key and the answer.
const KEY_OVERHEAD_BYTES: usize = 160;

impl Batch<'_> {
    /// New keys are refused while the budget is used up. No key is forgotten early.
    #[inline]
    pub(crate) fn has_room_for(&self, key: &str) -> bool {
        key.is_empty()
            || self.state.totals.keys_bytes < self.settings.limits.keys_bytes_max
            || self.knows_key(key)
    }

    pub(crate) fn knows_key(&self, key: &str) -> bool {
        !key.is_empty() && self.state.system(KEYS, &key.into()).is_some()
    }

    /// Records and settles the input without running it, if its key is known.
    #[inline]
    pub(crate) fn answer_by_key(&mut self, attempt: &Attempt, answers: &mut Vec<u8>) -> bool {
        if attempt.key.is_empty() {
            return false;
        }
        let Some(remembered) = self.state.system(KEYS, &attempt.key.into()) else { return false };
        self.state.record(attempt.as_op());
        if remembered.hash == attempt.hash {
            let first = Answer::unpack(&mut &remembered.answer[..]).expect("the engine wrote this answer");
            self.state.settle(Outcome::Duplicate, "");
            Answer { first_txn: Some(remembered.txn), ..first }.pack(answers);
        } else {
            let reason = "this idempotency key was used for another message";
            self.settle(Answer::new(Outcome::Refused, attempt.hash, reason), answers);
        }
        true
    }

    #[inline]
    pub(crate) fn remember_key(&mut self, &Attempt { source, seq, key, hash, .. }: &Attempt, answer: &[u8]) {
        if key.is_empty() {
            return;
        }
        let remembered = Remembered { hash, txn: self.txn, answer: answer.to_vec().into() };
        self.state.set_system(KEYS, &key.into(), Some(&remembered));
        if is_id_key(source, key) {
            let place = (source.into(), seq % self.settings.limits.recent_ids);
            if let Some(oldest) = self.state.system(RECENT_IDS, &place).filter(|oldest| oldest.key != key) {
                self.state.set_system(KEYS, &oldest.key, None);
            }
            let newest = KeyExpiry { key: key.into(), ..KeyExpiry::default() };
            return self.state.set_system(RECENT_IDS, &place, Some(&newest));
        }
        let totals = &mut self.state.totals;
        let bytes = (2 * key.len() + answer.len() + KEY_OVERHEAD_BYTES) as u64;
        let (number, expiry) =
            (totals.keys_issued, KeyExpiry { key: key.into(), used_at: totals.time, bytes });
        (totals.keys_issued, totals.keys_bytes) = (number + 1, totals.keys_bytes + bytes);
        self.state.set_system(KEY_EXPIRIES, &number, Some(&expiry));
        // Two for one, so that expiry keeps up with any load.
        self.expire_keys(2);
    }

    /// Forgets up to `count` keys whose window has passed.
    pub(crate) fn expire_keys(&mut self, count: usize) {
        let window = self.settings.limits.memory_window.as_micros() as u64;
        for _ in 0..count {
            let (number, now) = (self.state.totals.keys_expired, self.state.totals.time);
            let oldest = self.state.system(KEY_EXPIRIES, &number);
            let Some(expiry) = oldest.filter(|expiry| expiry.used_at + window < now) else { return };
            self.state.set_system(KEYS, &expiry.key, None);
            self.state.set_system(KEY_EXPIRIES, &number, None);
            self.state.totals.keys_expired += 1;
            self.state.totals.keys_bytes -= expiry.bytes;
        }
    }
}
