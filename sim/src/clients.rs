//! The clients: two senders, a durable consumer, a reader that lags, and a reader of tables.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use twinlog_client::{
    Output, Receipt,
    core::{Inbox, Outbox, Window},
};
use twinlog_engine::Request;
use twinlog_node::{Call, Reply, Ticket};
use twinlog_proto::{
    Bookmark, Catalog, Denial, DenialKind, StateRequest, content_hash,
    system::{ANSWERS, CHANNELS, id_key},
};

use crate::{
    connectors::{SINK, bookmark_of},
    model::Model,
    network::Line,
    oracle::{Verdict, add_rows},
    world::{MS, Time, World},
};

/// A client that has heard nothing for this long tries again.
const PATIENCE: Time = 400 * MS;
pub(crate) const NAMED: &str = "named";
const UNDECODABLE: &[u8] = &[0xff];
/// The place of the operator's source among the senders.
const OPERATOR: usize = 2;

#[derive(Default)]
pub(crate) struct Clients {
    pub send_until: Time,
    pub quiet_until: Time,
    pub lag_until: Time,
    /// The first has a name, and may restart. The second is anonymous, and uses idempotency keys. The third is
    /// the operator's.
    senders: Vec<Sender>,
    /// The first is a durable consumer, and so is the third, which is the sink.
    subscribers: Vec<Subscriber>,
    reader: Option<Reader>,
    /// No client goes back to an earlier timeline.
    pub timeline: u64,
    tables_read: u64,
}

struct Sender {
    outbox: Outbox,
    /// Known once the source is open.
    source: Option<String>,
    line: Option<Line>,
    /// Each with its input's content hash.
    receipts: VecDeque<(u64, Receipt)>,
    has_confirmed: bool,
}

struct Subscriber {
    channel: usize,
    inbox: Inbox,
    line: Option<Line>,
    is_asking: bool,
    exists: bool,
    last_seq: u64,
    last: Option<Output>,
}

struct Reader {
    line: Line,
    table: u32,
    /// What had committed when a linearizable read began.
    txn_min: u64,
    digest: u64,
}

impl Sender {
    fn new(source: &str, owner: u64, is_relay: bool) -> Sender {
        let outbox = Outbox::new(source, owner, Window { inputs: 24, ..Window::default() });
        let outbox = if is_relay { outbox.relaying(Bookmark::default()) } else { outbox };
        Sender { outbox, source: None, line: None, receipts: VecDeque::new(), has_confirmed: false }
    }
}

impl Subscriber {
    fn new(catalog: &Catalog, consumer: &str, from_seq: u64, random: &mut fastrand::Rng) -> Subscriber {
        // The application's own channels are the busy ones.
        let channel = random.usize(..catalog.channels.len() * 4).min(catalog.channels.len() - 1);
        let channel = if consumer == SINK {
            catalog.channel_id(CHANNELS[0]).unwrap_or_default() as usize
        } else {
            channel
        };
        let mut inbox = Inbox::new(&catalog.channels[channel]);
        (inbox.request.consumer, inbox.request.from_seq) = (consumer.into(), from_seq);
        Subscriber {
            channel,
            inbox,
            line: None,
            is_asking: false,
            exists: consumer.is_empty(),
            last_seq: 0,
            last: None,
        }
    }
}

impl Clients {
    pub fn new(catalog: &Catalog, has_connectors: bool, random: &mut fastrand::Rng) -> Clients {
        let consumers = ["durable", ""].into_iter().chain(has_connectors.then_some(SINK));
        Clients {
            senders: [NAMED, "", ""]
                .map(|name| Sender::new(name, random.u64(..), has_connectors && name == NAMED))
                .into(),
            subscribers: consumers.map(|name| Subscriber::new(catalog, name, 0, random)).collect(),
            ..Clients::default()
        }
    }

    pub fn are_done(&self, model: &Model) -> bool {
        let consumer = &self.subscribers[0];
        self.senders.iter().all(|sender| sender.receipts.is_empty() && sender.has_confirmed)
            && consumer.last_seq == model.outputs[consumer.channel].len() as u64
    }

    pub fn describe(&self) -> String {
        let unanswered: Vec<_> =
            self.senders.iter().map(|sender| (&sender.source, sender.receipts.len())).collect();
        format!("unanswered: {unanswered:?}; the consumer is at {}", self.subscribers[0].last_seq)
    }

    pub fn may_operator_send(&self, now: Time) -> bool {
        let sender = &self.senders[OPERATOR];
        self.may_send(now) && sender.source.is_some() && sender.receipts.is_empty()
    }

    pub fn push_as_operator(&mut self, type_name: &str, payload: &[u8]) {
        let sender = &mut self.senders[OPERATOR];
        sender.receipts.push_back((0, sender.outbox.push(type_name, "", payload)));
    }

    /// Nothing is sent before the durable consumers exist, so that they are owed every output.
    fn may_send(&self, now: Time) -> bool {
        (self.quiet_until..self.send_until).contains(&now)
            && self.subscribers.iter().all(|subscriber| subscriber.exists)
    }
}

impl World<'_> {
    /// Any node that says it leads, however stale its claim.
    fn some_leader(&mut self) -> Option<usize> {
        let timeline = self
            .machines
            .iter()
            .map(|machine| machine.leadership.timeline)
            .fold(self.clients.timeline, u64::max);
        self.clients.timeline = timeline;
        let leads = |node: &usize| {
            self.machines[*node].leadership.term > 0 && self.machines[*node].leadership.timeline == timeline
        };
        self.random.choice((0..self.machines.len()).filter(leads).collect::<Vec<_>>())
    }

    pub(crate) fn act(&mut self) {
        if self.random.u8(..3) == 0 {
            self.send_burst();
        }
        (0..=OPERATOR).for_each(|sender| self.keep_sending(sender));
        for subscriber in 0..self.clients.subscribers.len() {
            self.keep_subscribed(subscriber);
            self.acknowledge_now_and_then(subscriber);
        }
        let now = self.now;
        let stale = self.clients.reader.take_if(|reader| now > reader.line.heard + PATIENCE);
        self.hang_up(stale.map(|reader| reader.line));
        if let Some(node) =
            self.some_leader().filter(|_| self.clients.reader.is_none() && now < self.clients.send_until)
        {
            let table = self.random.u32(..self.oracle.model.catalog.tables.len() as u32 * 2);
            self.read_table(node, table.min(self.oracle.model.catalog.tables.len() as u32 - 1), false);
        }
    }

    pub(crate) fn send_burst(&mut self) {
        let (samples, place) = (&self.scenario.samples, self.random.usize(..2));
        for _ in 0..self.random.usize(1..10) {
            let may_send = self.clients.may_send(self.now);
            let sender = &mut self.clients.senders[place];
            if may_send && sender.source.is_some() && sender.outbox.has_room() {
                // An input follows from its number, so that a restarted sender sends the same again.
                let seq = sender.outbox.next_seq() as usize;
                let is_relay = place == 0 && self.scenario.has_connectors;
                let number = if place == 0 && !is_relay { seq } else { seq - seq % 3 / 2 };
                let key = match place {
                    _ if seq.is_multiple_of(3) => String::new(),
                    0 if is_relay => id_key(NAMED, &number.to_string()),
                    0 => String::new(),
                    _ => format!("key {number}"),
                };
                let sample = &samples[(number + 7 * place) % samples.len()];
                let payload = if is_relay && number % 23 == 0 { UNDECODABLE } else { &sample.payload };
                let receipt = sender.outbox.push(&sample.type_name, &key, payload);
                is_relay.then(|| sender.outbox.mark(bookmark_of(seq as u64)));
                sender.receipts.push_back((content_hash(&sample.type_name, payload), receipt));
            }
        }
        self.keep_sending(place);
    }

    pub(crate) fn restart_sender(&mut self) {
        let new = Sender::new(NAMED, self.random.u64(..), self.scenario.has_connectors);
        let old = std::mem::replace(&mut self.clients.senders[0], new);
        self.hang_up(old.line);
    }

    fn keep_sending(&mut self, place: usize) {
        let (now, is_over) = (self.now, self.now > self.clients.send_until && self.clients.send_until > 0);
        let sender = &mut self.clients.senders[place];
        let is_waiting =
            !sender.outbox.is_empty() || sender.source.is_none() || is_over && !sender.has_confirmed;
        sender.line.iter_mut().filter(|_| !is_waiting).for_each(|line| line.heard = now);
        let mut line = match sender.line.take() {
            Some(line) if now <= line.heard + PATIENCE => line,
            stale => {
                self.hang_up(stale);
                let Some(node) = self.some_leader().filter(|_| is_waiting) else { return };
                let open = self.clients.senders[place].outbox.reconnect();
                self.connect(node, Call::Engine(Request::Open(open)))
            }
        };
        let sender = &mut self.clients.senders[place];
        let is_last = is_over && sender.outbox.is_empty() && sender.source.is_some() && !sender.has_confirmed;
        let confirmation = is_last.then(|| sender.outbox.confirmation());
        for inputs in
            std::iter::from_fn(|| sender.outbox.next_frame()).chain(confirmation).collect::<Vec<_>>()
        {
            self.send_call(&mut line, Call::Engine(Request::Inputs(inputs)));
        }
        self.clients.senders[place].line = Some(line);
    }

    fn keep_subscribed(&mut self, place: usize) {
        let is_lagging = if place != 1 { self.now < self.clients.lag_until } else { self.random.u8(..8) > 0 };
        let (now, subscriber) = (self.now, &mut self.clients.subscribers[place]);
        self.clients.subscribers[place].line = match subscriber.line.take() {
            line if is_lagging => line,
            Some(mut line) if !subscriber.is_asking => {
                (subscriber.is_asking, line.heard) = (true, now);
                self.send_call(&mut line, Call::NextDelivery);
                Some(line)
            }
            Some(line) if now <= line.heard + PATIENCE => Some(line),
            stale => {
                subscriber.is_asking = true;
                let request = subscriber.inbox.reconnect();
                self.hang_up(stale);
                self.some_leader().map(|node| self.connect(node, Call::Engine(Request::Subscribe(request))))
            }
        };
    }

    fn acknowledge_now_and_then(&mut self, place: usize) {
        let consumer = &mut self.clients.subscribers[place];
        if let Some(output) = consumer.last.as_ref().filter(|_| place != 1 && self.random.u8(..4) == 0) {
            let request = consumer.inbox.acknowledge(output);
            if let Some(node) = self.some_leader() {
                self.call_and_forget(node, Call::Engine(Request::Acknowledge(request)));
            }
        }
    }

    fn read_table(&mut self, node: usize, table: u32, local: bool) {
        let request = StateRequest {
            table: self.oracle.model.catalog.tables[table as usize].name.clone(),
            key: None,
            local,
        };
        let line = self.connect(node, Call::Engine(Request::ReadState(request)));
        self.clients.reader =
            Some(Reader { line, table, txn_min: if local { 0 } else { self.oracle.last_txn() }, digest: 0 });
    }

    pub(crate) fn on_reply(&mut self, ticket: Ticket, reply: Result<Reply, Denial>) -> Verdict {
        let now = self.now;
        let hears = |line: Option<&mut Line>| {
            line.filter(|line| line.ticket == ticket).map(|line| line.heard = now).is_some()
        };
        if let Some(place) = self.clients.senders.iter_mut().position(|sender| hears(sender.line.as_mut())) {
            self.on_sender_reply(place, reply)
        } else if let Some(place) =
            self.clients.subscribers.iter_mut().position(|subscriber| hears(subscriber.line.as_mut()))
        {
            self.on_subscriber_reply(place, reply)
        } else if let Some(reader) = self.clients.reader.take_if(|reader| hears(Some(&mut reader.line))) {
            self.on_reader_reply(reader, reply)
        } else {
            Ok(())
        }
    }

    fn on_sender_reply(&mut self, place: usize, reply: Result<Reply, Denial>) -> Verdict {
        let sender = &mut self.clients.senders[place];
        match reply {
            Ok(Reply::Opened(opened)) => {
                sender.outbox.on_opened(&opened);
                if sender.source.replace(opened.name).is_none() {
                    self.oracle.check_bookmark(opened.source.and_then(|source| source.bookmark))?;
                }
            }
            Ok(Reply::Answers(answers)) => {
                sender.has_confirmed |= answers.count == 0;
                sender.outbox.on_answers(&answers).map_err(|error| error.to_string())?;
                let (source, mut answered) = (sender.source.clone().unwrap_or_default(), Vec::new());
                for (hash, mut receipt) in std::mem::take(&mut sender.receipts) {
                    match Pin::new(&mut receipt).poll(&mut Context::from_waker(Waker::noop())) {
                        Poll::Ready(Ok(answer)) => answered.push((hash, answer)),
                        _ => sender.receipts.push_back((hash, receipt)),
                    }
                }
                answered.iter().try_for_each(|(hash, answer)| match place {
                    OPERATOR => self.on_operators_answer(answer),
                    _ => self.oracle.on_answer(&source, *hash, answer),
                })?;
            }
            // The open request of the sender's earlier self has arrived late.
            Err(Denial { kind: DenialKind::Fenced, .. }) if place == 0 => self.restart_sender(),
            Err(Denial { kind: DenialKind::Unavailable, .. }) => {
                let line = sender.line.take();
                self.hang_up(line);
            }
            other => return Err(format!("P2: a sender that kept to the rules got {other:?}")),
        }
        Ok(())
    }

    fn on_subscriber_reply(&mut self, place: usize, reply: Result<Reply, Denial>) -> Verdict {
        let subscriber = &mut self.clients.subscribers[place];
        let delivery = match reply {
            Ok(Reply::Delivery(delivery)) => delivery,
            Err(denial) if subscriber.inbox.may_retry(&denial) => {
                let line = subscriber.line.take();
                self.hang_up(line);
                return Ok(());
            }
            Err(Denial { kind: DenialKind::Gone, .. }) if place == 1 => {
                let from_seq = self.random.u64(..=self.oracle.model.outputs[subscriber.channel].len() as u64);
                let old = std::mem::replace(
                    subscriber,
                    Subscriber::new(&self.oracle.model.catalog, "", from_seq, &mut self.random),
                );
                self.hang_up(old.line);
                self.oracle.reached("reader_left_behind");
                return Ok(());
            }
            other => return Err(format!("P5: a subscriber got {other:?}")),
        };
        let duplicates = subscriber.inbox.duplicates;
        subscriber.is_asking = false;
        subscriber.inbox.on_delivery(delivery);
        subscriber.exists = true;
        while let Some(output) = subscriber.inbox.pop().map_err(|error| format!("P5: {error}"))? {
            self.oracle.on_output(subscriber.channel, &output)?;
            if place != 1 && output.seq != subscriber.last_seq + 1 {
                return Err(format!(
                    "P5: the consumer got output {} after {}",
                    output.seq, subscriber.last_seq
                ));
            }
            (subscriber.last_seq, subscriber.last) = (output.seq, Some(output));
        }
        if subscriber.inbox.duplicates > duplicates {
            self.oracle.reached("output_delivered_again");
        }
        self.keep_subscribed(place);
        Ok(())
    }

    fn on_reader_reply(&mut self, mut reader: Reader, reply: Result<Reply, Denial>) -> Verdict {
        let Ok(Reply::Piece(piece)) = reply else {
            self.hang_up(Some(reader.line));
            return Ok(());
        };
        reader.digest = add_rows(reader.digest, &piece);
        if !piece.last {
            self.send_call(&mut reader.line, Call::Engine(Request::NextPiece));
            self.clients.reader = Some(reader);
            return Ok(());
        }
        self.hang_up(Some(reader.line));
        self.clients.tables_read += 1;
        if piece.txn < reader.txn_min {
            return Err(format!(
                "P6: a read that began after transaction {} was answered as of {}",
                reader.txn_min, piece.txn
            ));
        }
        self.oracle.on_rows(Some(reader.table), piece.txn, reader.digest)
    }

    /// Every data node's own copy of the application's tables must be the model's.
    pub(crate) fn check_final_state(&mut self) -> Verdict {
        let tables = Catalog::initial().tables.len() as u32..self.oracle.model.catalog.tables.len() as u32;
        for node in
            (0..self.machines.len()).filter(|node| !self.machines[*node].member.witness).collect::<Vec<_>>()
        {
            for table in tables.clone() {
                self.run_until(|world| world.clients.reader.is_none(), "a read has ended")?;
                let read = self.clients.tables_read;
                while self.clients.tables_read == read {
                    self.read_table(node, table, true);
                    self.run_until(|world| world.clients.reader.is_none(), "a read has ended")?;
                }
            }
        }
        self.oracle.check_ids_are_bounded()?;
        // A sender that has restarted never asks for the answers that were settled after it confirmed.
        let unconfirmed = self.oracle.model.system(ANSWERS).filter(|((source, _), _)| source != NAMED);
        match unconfirmed.count() == 0 {
            true => Ok(()),
            false => Err("P10: answers are still kept after their senders confirmed them".into()),
        }
    }
}
