//! What one member knows of another.

use twinlog_proto::{Fitness, Member, MemberId, Position, Report, Standing};

use crate::{
    SILENCE_TICKS,
    shipping::{Pace, Shipment},
};

pub(crate) struct Peer {
    pub id: MemberId,
    pub member: Member,
    pub boot: u64,
    /// What its frames must echo. A frame that does was sent by its present run, to ours.
    pub token: u64,
    pub their_token: u64,
    /// Ticks since its last frame.
    pub silence: u32,
    /// The latest report of its present run.
    pub report: Option<Report>,
    pub report_due: bool,
    /// How far its log was synced and committed in its earlier runs.
    pub remembered: u64,
    /// Why it is not listened to, if it belongs elsewhere.
    pub stranger: Option<&'static str>,
    /// The entry that it has asked for, to mend its own.
    pub wants: Option<Position>,
    pub shipment: Shipment,
    pub pace: Pace,
}

impl Peer {
    pub fn new(id: MemberId, member: Member, token: u64) -> Peer {
        Peer {
            id,
            member,
            boot: 0,
            token,
            their_token: 0,
            silence: SILENCE_TICKS,
            report: None,
            report_due: true,
            remembered: 0,
            stranger: None,
            wants: None,
            shipment: Shipment::default(),
            pace: Pace::default(),
        }
    }

    pub fn is_live(&self) -> bool {
        self.silence < SILENCE_TICKS
    }

    /// Its standing, if it is live.
    pub fn standing(&self) -> Option<Standing> {
        self.report.as_ref().filter(|_| self.is_live()).map(Report::standing)
    }

    /// Whether it is live and takes entries.
    pub fn copies(&self) -> bool {
        matches!(self.standing(), Some(Standing::Voter | Standing::Joining))
    }

    pub fn fitness(&self) -> Fitness {
        self.report.as_ref().filter(|_| self.is_live()).and_then(|report| report.fitness).unwrap_or_default()
    }

    /// Whether it could run handlers at once, if it led.
    pub fn can_take_over(&self) -> bool {
        let Fitness { can_run, caught_up, .. } = self.fitness();
        can_run && caught_up && self.standing() == Some(Standing::Voter)
    }
}
