//! Runs each connector while this node leads, and again after each error that the rules forgive.
//!
//! A connector has a thread, and each of its connections a runtime. So one that blocks holds up no other, and when a
//! connection is over, so is every task by which its library might have reconnected.

use std::{convert::Infallible, io, panic::AssertUnwindSafe, sync::Arc, thread, time::Duration};

use futures_util::FutureExt;
use tokio::{
    runtime,
    sync::watch,
    time::{Instant, sleep},
};
use twinlog_client::Client;
use twinlog_proto::{
    Cause, ConnectorStatus, Denial, DenialKind, Leadership, Totals, connector_status::State,
};

use crate::{
    Connector, Link, Outlet, Reaction, Result, Rule, fail, gauge::Gauge, rules::Rules, settings::Role,
};

const PAUSE_MIN: Duration = Duration::from_millis(50);
/// The pause doubles up to this, and from there on is a tenth of the time that the connector has been failing.
const PAUSE_DOUBLED_MAX: Duration = Duration::from_secs(2);
const PAUSE_MAX: Duration = Duration::from_secs(600);
/// A connection that has lasted this long has worked, even if there was nothing to move.
const HEALTHY: Duration = Duration::from_secs(60);
/// The engine may be stopped for any length of time.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// Makes a client of this node alone.
type Dial = Arc<dyn Fn() -> twinlog_client::Result<Client> + Send + Sync>;

/// A node's connectors.
#[derive(Clone, Default)]
pub struct Connectors(Vec<Arc<Driver>>);

pub(crate) struct Driver {
    pub connector: Connector,
    pub rules: Rules,
    pub gauge: Gauge,
    /// An operator's latest order to start again, with the position if one was given.
    orders: watch::Sender<Option<u64>>,
}

impl Connectors {
    /// Starts the connectors' threads. They work only while `leadership` says that this node leads.
    pub fn start(
        connectors: Vec<Connector>,
        rules: &[Rule],
        leadership: &watch::Receiver<Leadership>,
        dial: impl Fn() -> twinlog_client::Result<Client> + Send + Sync + 'static,
    ) -> io::Result<Connectors> {
        #[cfg(feature = "tls")]
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider is a large C library"
        )]
        rustls::crypto::ring::default_provider().install_default().ok();
        let dial: Dial = Arc::new(dial);
        let start = |connector: Connector| {
            let (name, r#type) = (connector.settings.name.clone(), connector.settings.r#type.clone());
            let rules = Rules::new(rules, &r#type, &name, connector.rules());
            let status =
                ConnectorStatus { name, r#type, is_sink: connector.is_sink(), ..ConnectorStatus::default() };
            let driver = Arc::new(Driver {
                connector,
                rules,
                gauge: Gauge::new(status),
                orders: watch::Sender::default(),
            });
            let mut turns = Turns::new(driver.clone(), leadership.clone(), dial.clone());
            let span = tracing::Span::current();
            thread::Builder::new().name("connector".into()).spawn(move || span.in_scope(|| turns.run()))?;
            Ok(driver)
        };
        connectors.into_iter().map(start).collect::<io::Result<_>>().map(Connectors)
    }

    /// Each one's status, for a node with these totals.
    pub fn statuses(&self, totals: &Totals) -> Vec<ConnectorStatus> {
        self.0.iter().map(|driver| driver.gauge.read(totals)).collect()
    }

    /// Has a connector start again at once, whatever its state.
    pub fn resume(&self, name: &str, from: Option<u64>) -> std::result::Result<(), Denial> {
        let driver = self.0.iter().find(|driver| driver.connector.settings.name == name);
        let driver =
            driver.ok_or_else(|| DenialKind::NotFound.because(format!("there is no connector {name}")))?;
        let status = &mut driver.gauge.lock().status;
        if status.state() != State::Standby {
            status.set_state(State::Connecting);
        }
        driver.orders.send_replace(from);
        Ok(())
    }
}

/// One connector's thread. A turn is one connection, with the wait before it and the pause after it.
struct Turns {
    driver: Arc<Driver>,
    leadership: watch::Receiver<Leadership>,
    orders: watch::Receiver<Option<u64>>,
    dial: Dial,
    from: Option<u64>,
    /// Since when it has been failing, and its last pause.
    failing: Option<(Instant, Duration)>,
}

impl Turns {
    fn new(driver: Arc<Driver>, leadership: watch::Receiver<Leadership>, dial: Dial) -> Turns {
        Turns { orders: driver.orders.subscribe(), driver, leadership, dial, from: None, failing: None }
    }

    fn run(&mut self) {
        while self.leadership.has_changed().is_ok() {
            match runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    runtime.block_on(self.take_turn());
                    runtime.shutdown_background();
                }
                Err(error) => {
                    self.driver.gauge.on_error(State::Reconnecting, crate::Error::from(error).into_causes());
                    thread::sleep(PAUSE_DOUBLED_MAX);
                }
            }
        }
    }

    async fn take_turn(&mut self) {
        let (driver, mut leadership, mut orders) =
            (self.driver.clone(), self.leadership.clone(), self.orders.clone());
        // A sink also runs beside a stopped engine, to deliver what that has quarantined.
        let is_its_turn = |now: &Leadership| now.term > 0 && (now.accepting || driver.connector.is_sink());
        if !is_its_turn(&leadership.borrow()) {
            driver.gauge.stand_by();
        }
        let Ok(term) = leadership.wait_for(is_its_turn).await.map(|now| now.term) else { return };
        tokio::select! {
            biased;
            _ = leadership.wait_for(|now| now.term != term) => {
                driver.gauge.stand_by();
                (self.from, self.failing) = (None, None);
            }
            _ = orders.changed() => (self.from, self.failing) = (*self.orders.borrow_and_update(), None),
            () = self.connect_and_pause() => {}
        }
    }

    async fn connect_and_pause(&mut self) {
        let (driver, began) = (self.driver.clone(), Instant::now());
        let messages = || driver.gauge.lock().status.messages;
        let before = messages();
        if self.failing.is_none() {
            driver.gauge.lock().status.set_state(State::Connecting);
        }
        let (error, link) = match self.link() {
            Ok(link) => (link.explain(connect(&link).await), Some(link)),
            Err(error) => (error.into_causes(), None),
        };
        let has_worked = messages() > before;
        self.from = link.as_ref().map_or(self.from, |link| link.from.get()).filter(|_| !has_worked);
        let failing = self.failing.filter(|_| !has_worked && began.elapsed() < HEALTHY);
        self.pause_after(error, link, failing).await;
    }

    fn link(&self) -> Result<Link> {
        let access = self.driver.connector.access().map_err(|why| fail("settings", why))?;
        Ok(Link::new(self.driver.clone(), (self.dial)()?.with_timeout(FOR_EVER), access, self.from))
    }

    async fn pause_after(
        &mut self,
        error: Vec<Cause>,
        link: Option<Link>,
        failing: Option<(Instant, Duration)>,
    ) {
        if self.driver.rules.judge(&error) == Reaction::Error {
            self.driver.gauge.on_error(State::Stopped, error);
            return std::future::pending().await;
        }
        self.driver.gauge.on_error(State::Reconnecting, error);
        // While the engine takes none of them, to fetch those messages again would only use up their deliveries.
        for relay in link.iter().flat_map(|link| link.counted.take()) {
            relay.close().await.ok();
        }
        let (since, last) = failing.unwrap_or((Instant::now(), Duration::ZERO));
        let pause = (last * 2).clamp(PAUSE_MIN, PAUSE_DOUBLED_MAX).max(since.elapsed() / 10);
        self.failing = Some((since, pause));
        let asked = link.map_or(Duration::ZERO, |link| link.pause.get());
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0).max(asked).min(PAUSE_MAX)).await;
    }
}

/// Runs one connection, and returns the error that has ended it.
async fn connect(link: &Link) -> crate::Error {
    let run = async {
        match &link.driver.connector.role {
            Role::Source(source) => source.read(link).await,
            Role::Sink(sink) => {
                let mut outlet = Outlet::open(link).await?;
                let end: Result<Infallible> = sink.write(link, &mut outlet).await;
                outlet.save_cursor().await?;
                end
            }
        }
    };
    let end = AssertUnwindSafe(run).catch_unwind().await;
    let Err(error) = end.unwrap_or_else(|_| Err(fail("panic", "the connector has panicked")));
    error
}
