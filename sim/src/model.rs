//! The sequential model: what the committed transactions add up to, one operation at a time.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use prost::Message as _;
use twinlog_engine::{App, Channel, Rerun, Settings, Table, Timer};
use twinlog_proto::{
    Alarm, Catalog, Entry, Failure, InputId, Message, Op, Outcome, Totals, Transaction,
    key::Key,
    packed::Packed,
    row_digest,
    system::{CHANNELS, DUE, HELD, SystemTable},
};

use crate::settling::{Settled, Settlements};

/// The committed state, for an invariant to look at.
pub struct Model {
    pub(crate) catalog: Catalog,
    pub(crate) tables: Vec<BTreeMap<Bytes, Bytes>>,
    /// Each channel's outputs: transaction, type id and message.
    pub(crate) outputs: Vec<Vec<(u64, u32, Bytes)>>,
    /// The inputs that have committed: type id and message.
    inputs: Vec<(u32, Bytes)>,
    pub(crate) settlements: Settlements,
    /// The sum of the hashes of each table's rows.
    pub(crate) digests: Vec<u64>,
    pub(crate) totals: Totals,
    pub(crate) rerun: Rerun,
    pub(crate) reruns: bool,
}

/// What a transaction held.
#[derive(Default)]
pub struct Applied {
    /// The outcomes of its inputs.
    pub outcomes: Vec<Outcome>,
    /// Its failed attempts.
    pub failures: Vec<Failure>,
}

fn decode<M: Message>(bytes: &[u8]) -> M {
    M::decode(bytes).expect("the message has its type")
}

impl Model {
    /// One row.
    pub fn get<K: Key, V: Message, const S: bool>(&self, table: Table<K, V, S>, key: &K) -> Option<V> {
        self.table(table.name()).get(&key.to_bytes()[..]).map(|value| decode(value))
    }

    /// The rows of a table, in the order of their keys.
    pub fn rows<K: Key, V: Message, const S: bool>(
        &self,
        table: Table<K, V, S>,
    ) -> impl Iterator<Item = (K, V)> {
        self.rows_of(table.name())
    }

    /// The keys and messages of the timers that are set, in the order of the keys.
    pub fn timers<K: Key, M: Message>(&self, timer: Timer<K, M>) -> impl Iterator<Item = (K, M)> {
        self.rows_of(timer.name()).map(|(key, alarm): (K, Alarm)| (key, decode(&alarm.payload)))
    }

    /// The outputs of type `M` on a channel, in order.
    pub fn outputs<M: Message>(&self, channel: Channel<M>) -> impl Iterator<Item = M> {
        let outputs =
            &self.outputs[self.catalog.channel_id(channel.name()).expect("the channel is declared") as usize];
        let wanted = self.catalog.type_id(M::NAME);
        outputs
            .iter()
            .filter(move |(_, type_id, _)| Some(*type_id) == wanted)
            .map(|(_, _, payload)| decode(payload))
    }

    /// The inputs of type `M` that have committed, in order and as they arrived.
    pub fn inputs<M: Message>(&self) -> impl Iterator<Item = M> {
        let wanted = self.catalog.type_id(M::NAME);
        self.inputs
            .iter()
            .filter(move |(type_id, _)| Some(*type_id) == wanted)
            .map(|(_, payload)| decode(payload))
    }

    fn table(&self, name: &str) -> &BTreeMap<Bytes, Bytes> {
        &self.tables[self.catalog.table_id(name).expect("the table is declared") as usize]
    }

    fn rows_of<K: Key, V: Message>(&self, name: &str) -> impl Iterator<Item = (K, V)> + use<'_, K, V> {
        self.table(name)
            .iter()
            .map(|(key, value)| (K::decode(&mut &key[..]).expect("the key has its type"), decode(value)))
    }

    pub(crate) fn system<K: Key, V: Message>(
        &self,
        table: SystemTable<K, V>,
    ) -> impl Iterator<Item = (K, V)> {
        self.rows_of(table.name)
    }

    pub(crate) fn is_held(&self, InputId { source, seq }: &InputId) -> bool {
        self.tables[HELD.id as usize].contains_key(&(source.clone(), *seq).to_bytes()[..])
    }

    /// The model of a new cluster. With `reruns`, it checks that each input does the same when it is run again.
    #[doc(hidden)]
    pub fn new(app: &Arc<App>, settings: &Settings, reruns: bool) -> Model {
        let rerun = Rerun::new(app.clone(), settings);
        let catalog = rerun.catalog().clone();
        Model {
            tables: vec![BTreeMap::new(); catalog.tables.len()],
            outputs: vec![Vec::new(); catalog.channels.len()],
            inputs: Vec::new(),
            digests: vec![0; catalog.tables.len()],
            settlements: Settlements::default(),
            totals: Totals::default(),
            rerun,
            reruns,
            catalog,
        }
    }

    /// Adds the next committed entry. An error names the promise that it breaks.
    #[doc(hidden)]
    pub fn apply(&mut self, entry: &Entry) -> Result<Applied, String> {
        let undecodable = |_| format!("P8: transaction {} cannot be decoded", entry.index);
        let (Transaction { totals, ops }, mut applied) =
            (entry.transaction().map_err(undecodable)?, Applied::default());
        let Some(totals) = totals else { return Ok(applied) };
        if std::mem::replace(&mut self.totals, totals).time > self.totals.time {
            return Err(format!("time goes back in transaction {}", entry.index));
        }
        self.pass_on(Some(self.totals.clone()), Vec::new());

        let (mut source, mut seq, mut open, mut effects) = ("", 0, None, Vec::new());
        for op in Op::all(&ops) {
            match op.map_err(undecodable)? {
                Op::Source { name, first_seq } => (source, seq) = (name, first_seq),
                Op::Input(input) => {
                    self.pass_on(None, std::mem::take(&mut effects));
                    open = Some(input);
                }
                Op::Outcome { outcome, .. } => {
                    let input = open.take().ok_or("an outcome without an input")?;
                    self.settle(&Settled {
                        source,
                        seq,
                        input,
                        txn: entry.index,
                        outcome,
                        effects: &effects,
                    })?;
                    self.inputs.extend(
                        (outcome == Outcome::Committed)
                            .then(|| (input.type_id, ops.slice_ref(input.payload))),
                    );
                    applied.outcomes.push(outcome);
                    seq += 1;
                }
                Op::Failure(failure) => {
                    let failure = Failure::decode(failure).map_err(|error| error.to_string())?;
                    self.settlements.on_failure(&failure)?;
                    applied.failures.push(failure);
                }
                Op::Note(_) => {}
                effect => {
                    self.take_effect(effect, entry.index, &ops);
                    if is_the_applications(effect, open.is_some()) {
                        effect.pack(&mut effects);
                    }
                }
            }
        }
        self.pass_on(None, effects);
        match (0..)
            .zip(&self.outputs)
            .all(|(channel, outputs)| self.totals.channel_end(channel) == outputs.len() as u64)
        {
            true => Ok(applied),
            false => Err(format!("P5: transaction {} miscounts a channel's outputs", entry.index)),
        }
    }

    fn pass_on(&mut self, totals: Option<Totals>, effects: Vec<u8>) {
        if self.reruns {
            self.rerun.apply(Transaction { totals, ops: effects.into() }).expect("it has been decoded");
        }
    }

    fn take_effect(&mut self, effect: Op, txn: u64, ops: &Bytes) {
        let (table, key, value) = match effect {
            Op::Put { table, key, value } => (table, key, Some(value)),
            Op::Delete { table, key } => (table, key, None),
            Op::Output { channel, message } => {
                return self.outputs[channel as usize].push((
                    txn,
                    message.type_id,
                    ops.slice_ref(message.payload),
                ));
            }
            _ => unreachable!("nothing else is an effect"),
        };
        let (rows, digest) = (&mut self.tables[table as usize], &mut self.digests[table as usize]);
        let old = match value {
            Some(value) => rows.insert(ops.slice_ref(key), ops.slice_ref(value)),
            None => rows.remove(key),
        };
        let of = |value: Option<&[u8]>| value.map_or(0, |value| row_digest(table, key, value));
        *digest = digest.wrapping_sub(of(old.as_deref())).wrapping_add(of(value));
    }
}

/// Whether a handler has made this effect, or can notice it.
fn is_the_applications(effect: Op, is_in_an_input: bool) -> bool {
    match effect {
        Op::Output { channel, .. } => is_in_an_input && channel as usize >= CHANNELS.len(),
        Op::Delete { table, .. } | Op::Put { table, .. } => is_in_an_input || table >= DUE.id,
        _ => false,
    }
}
