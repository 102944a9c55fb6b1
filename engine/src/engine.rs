//! The engine as a state machine.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use twinlog_proto::{
    Catalog, Denial, DenialKind, Failure, Op, Piece, StateRequest, Totals, Transaction,
    packed::{Malformed, Packed},
    system::CATALOG,
};

use crate::{
    App, Caller, Command, Event, EventKind, Request, Response, Settings,
    batch::{Batch, Desk, Work},
    error::clip,
    schema::Schema,
    state::State,
    store::{Store, UndoMark},
};

/// Batches are sized to take about this long at most, since reads, snapshots and answers wait for them.
const BATCH_TIME_MAX: Duration = Duration::from_millis(50);
/// They may always have this many inputs, however slow.
const BATCH_INPUTS_MIN: usize = 16;

/// Holds the state, and runs the application on it while it leads.
///
/// Give it every waiting command with [`handle`](Self::handle), call [`work`](Self::work), pass on what
/// [`poll`](Self::poll) returns, and repeat for as long as `work` returns true.
pub struct Engine {
    app: Arc<App>,
    settings: Settings,
    seed: u64,
    state: State,
    /// The last transaction in the state, committed or not.
    txn: u64,
    epoch: u64,
    stop: Option<Failure>,
    /// Present while the engine leads.
    desk: Option<Desk>,
    /// How to undo each transaction that has not committed, the oldest first.
    ahead: VecDeque<(UndoMark, Totals)>,
    /// The transaction and totals that each open scan sees.
    scans: BTreeMap<Caller, (u64, Totals)>,
    events: VecDeque<Event>,
    /// How many inputs the last batch had, and the next may have.
    last_inputs: usize,
    inputs_max: usize,
}

impl Engine {
    /// An engine with an empty state. `seed` keeps senders from choosing keys that collide.
    pub fn new(app: Arc<App>, settings: Settings, seed: u64) -> Engine {
        Engine {
            state: State::new(Store::new(seed, settings.limits.shards)),
            last_inputs: 0,
            inputs_max: settings.limits.batch_inputs_max.min(BATCH_INPUTS_MIN),
            app,
            settings,
            seed,
            txn: 0,
            epoch: 0,
            stop: None,
            desk: None,
            ahead: VecDeque::new(),
            scans: BTreeMap::new(),
            events: VecDeque::new(),
        }
    }

    /// Takes a command. It runs no handlers. `now` is in microseconds since 1970.
    pub fn handle(&mut self, command: Command, now: u64) {
        match command {
            Command::Clear => {
                self.follow();
                // Under the same seed, a snapshot's rows would come in the order in which they collide.
                let store = Store::new(self.seed.wrapping_add(self.epoch), self.settings.limits.shards);
                (self.state, self.txn) = (State::new(store), 0);
            }
            Command::Load(piece) => {
                self.apply(piece.txn, piece.rows.ok_or(Malformed), piece.last);
                self.emit(EventKind::Loaded);
            }
            Command::Apply(entry) => {
                assert!(
                    self.desk.is_none() && entry.index == self.txn + 1,
                    "a follower applies entries in order"
                );
                self.apply(entry.index, entry.transaction(), true);
            }
            Command::Lead => {
                let schema = Schema::new(&self.app, &self.settings.limits, self.catalog());
                let queue = VecDeque::from([Work::WriteCatalog]);
                self.desk = Some(Desk { schema, queue, sessions: BTreeMap::new(), next_sweep: 0 });
                // At once and alone, so that no read sees an earlier build's catalog, and no offender
                // rolls this one back.
                self.work(now);
            }
            Command::Committed(txn) => {
                self.ahead.drain(..self.ahead.len() - (self.txn - txn) as usize);
                let oldest = self.ahead.front().map_or(self.state.store.mark(), |(mark, _)| *mark);
                self.state.store.forget_to(oldest);
            }
            Command::Follow => {
                self.follow();
                self.emit(EventKind::Totals(self.state.totals.clone()));
            }
            Command::Call(caller, request) => self.call(caller, request),
            Command::Hangup(caller) => {
                self.end_scan(caller);
                self.enqueue(Work::Hangup(caller));
            }
            Command::Resume => self.stop = None,
            Command::Housekeep(surplus_to) => self.enqueue(Work::Housekeep(surplus_to)),
        }
    }

    /// Builds one batch, if there is work and room to run ahead.
    pub fn work(&mut self, now: u64) -> bool {
        let has_room = self.ahead.len() < self.settings.limits.batches_ahead_max;
        let Some(desk) = self.desk.as_mut().filter(|desk| has_room && !desk.queue.is_empty()) else {
            return false;
        };
        let (mark, before, was_running) =
            (self.state.store.mark(), self.state.totals.clone(), self.stop.is_none());
        self.state.totals.time = now.max(before.time);
        let mut batch = Batch {
            txn: self.txn + 1,
            state: &mut self.state,
            desk,
            app: &self.app,
            settings: &self.settings,
            stop: &mut self.stop,
            inputs: 0,
            inputs_max: self.inputs_max,
            answer_bytes: 0,
            replies: Vec::new(),
            skipped: Vec::new(),
        };
        batch.fill();
        let Batch { replies, skipped, inputs, .. } = batch;
        self.last_inputs = inputs;

        if self.state.ops.is_empty() {
            self.state.totals = before;
        } else {
            self.txn += 1;
            self.ahead.push_back((mark, before));
            let transaction = self.state.seal();
            self.emit(EventKind::Batch(transaction));
            self.emit(EventKind::Totals(self.state.totals.clone()));
        }
        replies.into_iter().for_each(|(caller, reply)| self.emit(EventKind::Reply(caller, reply)));
        skipped.into_iter().for_each(|failure| self.emit(EventKind::Skipped(failure)));
        if let Some(failure) = self.stop.as_ref().filter(|_| was_running) {
            self.emit(EventKind::Stopped(failure.clone()));
        }
        true
    }

    /// Learns how long [`work`](Self::work) took, and sizes later batches by it.
    pub fn pace(&mut self, took: Duration) {
        let fitting = (self.last_inputs as f64 * BATCH_TIME_MAX.div_duration_f64(took)) as usize;
        let inputs_max = if took > BATCH_TIME_MAX {
            fitting
        } else {
            self.inputs_max.max(fitting.min(8 * self.last_inputs))
        };
        self.inputs_max = inputs_max.max(BATCH_INPUTS_MIN).min(self.settings.limits.batch_inputs_max);
    }

    /// The next thing that the engine has to say.
    pub fn poll(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn emit(&mut self, kind: EventKind) {
        self.events.push_back(Event { epoch: self.epoch, txn: self.txn, kind });
    }

    fn enqueue(&mut self, work: Work) {
        if let Some(desk) = &mut self.desk {
            desk.queue.push_back(work);
        }
    }

    fn catalog(&self) -> Catalog {
        self.state.system(CATALOG, &()).unwrap_or_else(Catalog::initial)
    }

    fn apply(&mut self, txn: u64, transaction: Result<Transaction, Malformed>, is_whole: bool) {
        self.txn = txn;
        match transaction.and_then(|transaction| self.state.apply(transaction)) {
            Ok(()) if is_whole => self.emit(EventKind::Totals(self.state.totals.clone())),
            Ok(()) => {}
            Err(Malformed) => self.emit(EventKind::Broken),
        }
    }

    fn follow(&mut self) {
        while let Some((caller, _)) = self.scans.pop_first() {
            self.state.store.end_scan(caller);
        }
        while let Some((mark, totals)) = self.ahead.pop_back() {
            self.state.store.undo_to(mark);
            (self.state.totals, self.txn) = (totals, self.txn - 1);
        }
        self.desk = None;
        self.epoch += 1;
    }

    fn call(&mut self, caller: Caller, request: Request) {
        let piece = match request {
            Request::ReadState(request) => self.read(caller, &request),
            Request::Snapshot => self.scan(caller, None),
            Request::NextPiece => self.next_piece(caller),
            request if self.desk.is_some() => return self.enqueue(Work::Request(caller, request)),
            _ => Err(DenialKind::Unavailable.because("this node is not the primary")),
        };
        self.emit(EventKind::Reply(caller, piece.map(Response::Piece)));
    }

    fn read(&mut self, caller: Caller, request: &StateRequest) -> Result<Piece, Denial> {
        let catalog = self.catalog();
        let table = catalog.table_id(&request.table);
        let table = table.ok_or_else(|| {
            DenialKind::NotFound.because(format!("there is no table {}", clip(&request.table)))
        })?;
        let Some(key) = &request.key else {
            if self.scans.len() >= self.settings.limits.scans_max {
                return Err(DenialKind::Unavailable.because("too many tables are being read at once"));
            }
            return self.scan(caller, Some(table));
        };
        let mut puts = Vec::new();
        self.state.store.get(table, key).inspect(|value| Op::Put { table, key, value }.pack(&mut puts));
        Ok(Piece { txn: self.txn, rows: Some(Transaction { totals: None, ops: puts.into() }), last: true })
    }

    fn scan(&mut self, caller: Caller, table: Option<u32>) -> Result<Piece, Denial> {
        self.state.store.start_scan(caller, table);
        self.scans.insert(caller, (self.txn, self.state.totals.clone()));
        self.next_piece(caller)
    }

    fn next_piece(&mut self, caller: Caller) -> Result<Piece, Denial> {
        let (txn, totals) =
            self.scans.get(&caller).cloned().ok_or(DenialKind::Unavailable.because("the scan has ended"))?;
        let (puts, last) = self.state.store.continue_scan(caller, self.settings.limits.piece_bytes);
        if last {
            self.end_scan(caller);
        }
        Ok(Piece { txn, rows: Some(Transaction { totals: last.then_some(totals), ops: puts.into() }), last })
    }

    fn end_scan(&mut self, caller: Caller) {
        self.scans.remove(&caller);
        self.state.store.end_scan(caller);
    }
}
