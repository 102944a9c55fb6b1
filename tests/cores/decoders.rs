//! Feeds arbitrary bytes to everything that reads them from a disk, a peer or a client. The property test
//! and the fuzzer share this. Checksums and tokens are made to fit, so that the bytes get past them.

use std::{iter, sync::Arc};

use twinlog::{
    Message as _,
    client::core::{Inbox, Outbox, Window},
    prost::Message,
};
use twinlog_engine::{Caller, Command, Engine, Limits, Marks, Request, Settings};
use twinlog_examples::ledger::{self, Deposit, Transfer};
use twinlog_node::{Effect, Event, Node};
use twinlog_proto::{
    Answers, Delivery, Entry, Inputs, Load, Member, NodeState, Open, PeerFrame, Piece, Redrive, Standing,
    Timeline,
};
use twinlog_txlog::{Disk, Log, LogJob, LogLimits, MemoryDisk, SnapshotDone, SnapshotFile, SnapshotJob};

pub fn exercise(target: u8, bytes: &[u8]) {
    [folder, peer_frames, client_frame, transaction, responses][usize::from(target) % 5](bytes);
}

/// Cuts `bytes` into parts, each after a byte that gives its length.
fn parts(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        let length = usize::from(*bytes.split_off_first()?).min(bytes.len());
        bytes.split_off(..length)
    })
}

/// A record with sound checksums, whose index, term and synced index are the first three bytes.
fn record(part: &[u8]) -> Vec<u8> {
    let (numbers, payload) = part.split_first_chunk().unwrap_or((&[0; 3], &[]));
    let mut bytes = vec![1];
    bytes.extend(numbers.iter().flat_map(|number| (*number as i8 as u64).to_le_bytes()));
    bytes.extend([payload.len() as u32, crc32fast::hash(payload)].map(u32::to_le_bytes).concat());
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    [&bytes, payload].concat()
}

fn voter() -> NodeState {
    let members = [("a", false), ("b", false), ("w", true)]
        .map(|(name, witness)| Member { name: name.into(), witness });
    let timelines = vec![Timeline { number: 1, id: 1, fork: 0 }];
    NodeState {
        name: "a".into(),
        members: members.into(),
        timelines,
        standing: Standing::Voter.into(),
        ..NodeState::default()
    }
}

fn folder(bytes: &[u8]) {
    let (mut disk, mut records) = (MemoryDisk::default(), parts(bytes).map(record));
    disk.write("manifest-1", 0, &[&records.next().unwrap_or_default()]).unwrap();
    let rest = [records.flatten().collect(), bytes.to_vec()].concat();
    for file in ["log-00000000000000000001", "snapshot"] {
        disk.write(file, 0, &[&rest]).unwrap();
    }
    let mut snapshot = SnapshotFile::new(disk.clone());
    (0..).find(|number| !matches!(snapshot.run(SnapshotJob::Read(*number)), Some(SnapshotDone::Read(..))));
    if let Ok((mut log, recovered)) = Log::open(disk, LogLimits::default(), voter(), 0) {
        let (first, last) = (recovered.terms.base().index + 1, recovered.terms.last().index);
        log.run([first, last].map(LogJob::Read), drop).unwrap();
    }
}

fn peer_frames(bytes: &[u8]) {
    let limits = LogLimits { runway_bytes: 0, ..LogLimits::default() };
    let (mut log, recovered) = Log::open(MemoryDisk::default(), limits, voter(), 0).unwrap();
    let (mut node, mut tokens) = (Node::new(recovered, twinlog_node::Settings::default(), 1), [0; 4]);
    node.handle(Event::Snapshot(SnapshotDone::Absent));
    let hellos = [2, 3].map(|from| PeerFrame { from, ..PeerFrame::default() });
    for frame in hellos.into_iter().chain(parts(bytes).filter_map(|part| PeerFrame::decode(part).ok())) {
        let from = 2 + frame.from % 2;
        let frame = PeerFrame { from, echo: tokens[from as usize], timeline: 1, ..frame };
        let mut events: Vec<_> =
            iter::repeat_with(|| Event::Tick(Default::default())).take(frame.token as usize % 20).collect();
        events.push(Event::Frame(frame));
        while let Some(event) = events.pop() {
            node.handle(event);
            node.advance();
            while let Some(effect) = node.poll() {
                match effect {
                    Effect::Send(to, frame) => tokens[to as usize] = frame.token,
                    Effect::Log(job) => log.run([job], |done| events.push(Event::Log(done))).unwrap(),
                    Effect::Fatal(_) => return,
                    _ => {}
                }
            }
        }
    }
}

fn engine() -> Engine {
    let limits = Limits { shards: 1, ..Limits::default() };
    let settings = Settings { limits, ..Settings::default() };
    Engine::new(Arc::new(ledger::app()), settings, Arc::new(Marks::default()), 0)
}

fn client_frame(bytes: &[u8]) {
    let (mut engine, caller) = (engine(), Caller::Client(1));
    engine.handle(Command::Lead, 0);
    let bookmark = bytes.len().is_multiple_of(2).then(Default::default);
    engine.handle(Command::Call(caller, Request::Open(Open { bookmark, ..Open::default() })), 0);
    for part in parts(bytes) {
        let types =
            Vec::from([Deposit::NAME, Transfer::NAME, Load::NAME, Redrive::NAME, "other"].map(String::from));
        let packed =
            Inputs { first_seq: 1, types: types.clone(), inputs: part.to_vec().into(), ..Inputs::default() };
        let inputs = Inputs::decode(part).map_or(packed, |inputs| Inputs { types, ..inputs });
        engine.handle(Command::Call(caller, Request::Inputs(inputs)), 0);
    }
    while engine.work(0) {}
}

fn transaction(bytes: &[u8]) {
    let mut engine = engine();
    engine.handle(Command::Apply(Entry { term: 1, index: 1, payload: bytes.to_vec().into() }), 0);
    engine.handle(Command::Load(Piece::decode(bytes).unwrap_or_default()), 0);
}

fn responses(bytes: &[u8]) {
    let (mut outbox, mut inbox) = (Outbox::new("", 0, Window::default()), Inbox::new("channel"));
    for part in parts(bytes) {
        outbox.push("type", "", &[]);
        if part.len() % 2 == 0 {
            outbox.next_frame();
        }
        outbox.on_answers(&Answers::decode(part).unwrap_or_default()).ok();
        inbox.on_delivery(Delivery::decode(part).unwrap_or_default());
        while let Ok(Some(_)) = inbox.pop() {}
    }
}
