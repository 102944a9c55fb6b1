//! What a connector shows of itself.

use std::sync::{Mutex, MutexGuard, PoisonError};

use twinlog_proto::{Cause, ConnectorStatus, Totals, connector_status::State};

pub(crate) struct Gauge(Mutex<Reading>);

#[derive(Default)]
pub(crate) struct Reading {
    pub status: ConnectorStatus,
    /// For a sink: its channel's id, and the last output that has been taken.
    pub cursor: Option<(u32, u64)>,
}

impl Gauge {
    pub fn new(status: ConnectorStatus) -> Gauge {
        Gauge(Mutex::new(Reading { status, cursor: None }))
    }

    pub fn lock(&self) -> MutexGuard<'_, Reading> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read(&self, totals: &Totals) -> ConnectorStatus {
        let Reading { status, cursor } = &*self.lock();
        let behind = cursor.map(|(channel, seq)| totals.channel_end(channel).saturating_sub(seq));
        ConnectorStatus { lag: behind.or(status.lag), ..status.clone() }
    }

    pub fn stand_by(&self) {
        let reading = &mut *self.lock();
        (reading.cursor, reading.status.lag) = (None, None);
        reading.status.set_state(State::Standby);
    }

    /// Notes that the connector works, and has moved so many more messages.
    pub fn on_progress(&self, messages: u64) {
        let status = &mut self.lock().status;
        if status.state() != State::Running {
            tracing::info!("connector {} is running", status.name);
        }
        status.set_state(State::Running);
        status.messages += messages;
    }

    /// Notes an error, and logs it unless it is the same as before.
    pub fn on_error(&self, state: State, error: Vec<Cause>) {
        let status = &mut self.lock().status;
        let (name, text) = (&status.name, Cause::text(&error).replace(char::is_control, " "));
        match state {
            State::Stopped => tracing::error!("connector {name} has stopped: {text}"),
            _ if (status.state(), &status.error) == (state, &error) => {}
            _ => tracing::warn!("connector {name} reconnects: {text}"),
        }
        status.set_state(state);
        (status.error, status.errors) = (error, status.errors + 1);
    }
}
