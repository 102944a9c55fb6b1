//! The time that transactions get.
//!
//! It follows a steady clock, plus an offset that the node works out. If the offset drops, time neither goes back
//! nor stands still, which would hold up timers and retries. It runs an eighth slower until the two have met.

#[derive(Default)]
pub(crate) struct Clock {
    pub offset: i64,
    /// The last reading, and what the steady clock showed then.
    last: (u64, u64),
}

impl Clock {
    /// Goes on from the time of a transaction that may be another node's.
    pub fn start_at(&mut self, time: u64, steady: u64) {
        self.last = (time, steady);
    }

    pub fn read(&mut self, steady: u64) -> u64 {
        let elapsed = steady.saturating_sub(self.last.1);
        let time =
            steady.saturating_add_signed(self.offset).max(self.last.0.saturating_add(elapsed - elapsed / 8));
        self.last = (time, steady);
        time
    }
}
