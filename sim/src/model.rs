//! The sequential model: what the committed transactions add up to, one operation at a time.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use prost::Message as _;
use twinlog_engine::{App, Channel, Rerun, Table};
use twinlog_proto::{
    Catalog, Entry, Failure, Message, Op, Outcome, Transaction, content_hash,
    key::Key,
    packed::{Input, Packed},
    system::QUARANTINE_CHANNEL,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The committed state, for an invariant to look at.
pub struct Model {
    pub(crate) catalog: Catalog,
    pub(crate) tables: Vec<BTreeMap<Bytes, Bytes>>,
    /// Each channel's outputs: transaction, type id and message.
    pub(crate) outputs: Vec<Vec<(u64, u32, Bytes)>>,
    pub(crate) sources: BTreeMap<String, BTreeMap<u64, Settlement>>,
    keys: BTreeMap<String, Settlement>,
    failed_attempts: BTreeMap<(String, u64), u64>,
    /// The sum of the hashes of each table's rows.
    pub(crate) digests: Vec<u64>,
    time: u64,
    rerun: Option<Rerun>,
}

/// What the log says became of an input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Settlement {
    pub txn: u64,
    pub outcome: Outcome,
    pub hash: u64,
}

pub(crate) fn row_digest(table: u32, key: &[u8], value: &[u8]) -> u64 {
    xxh3_64_with_seed(value, xxh3_64_with_seed(key, table.into()))
}

impl Model {
    /// The rows of a table, in the order of their keys.
    pub fn rows<K: Key, V: Message>(&self, table: Table<K, V>) -> impl Iterator<Item = (K, V)> {
        let rows = &self.tables[self.catalog.table_id(table.name()).expect("the table is declared") as usize];
        rows.iter().map(|(key, value)| {
            (
                K::decode(&mut &key[..]).expect("the key has its type"),
                V::decode(&value[..]).expect("the row has its type"),
            )
        })
    }

    /// The outputs of type `M` on a channel, in order.
    pub fn outputs<M: Message>(&self, channel: Channel<M>) -> impl Iterator<Item = M> {
        let outputs =
            &self.outputs[self.catalog.channel_id(channel.name()).expect("the channel is declared") as usize];
        let wanted = self.catalog.type_id(M::NAME);
        let of_type = outputs.iter().filter(move |(_, type_id, _)| Some(*type_id) == wanted);
        of_type.map(|(_, _, payload)| M::decode(&payload[..]).expect("the output has its type"))
    }

    pub(crate) fn new(app: &Arc<App>, reruns: bool) -> Model {
        let catalog = app.catalog();
        Model {
            tables: vec![BTreeMap::new(); catalog.tables.len()],
            outputs: vec![Vec::new(); catalog.channels.len()],
            digests: vec![0; catalog.tables.len()],
            sources: BTreeMap::new(),
            keys: BTreeMap::new(),
            failed_attempts: BTreeMap::new(),
            time: 0,
            rerun: reruns.then(|| Rerun::new(app.clone())),
            catalog,
        }
    }

    /// Adds the next committed entry, and returns the outcomes in it.
    pub(crate) fn apply(&mut self, entry: &Entry) -> Result<Vec<Outcome>, String> {
        let undecodable = |_| format!("P8: transaction {} cannot be decoded", entry.index);
        let Transaction { totals, ops } = entry.transaction().map_err(undecodable)?;
        let Some(totals) = totals else { return Ok(Vec::new()) };
        if std::mem::replace(&mut self.time, totals.time) > totals.time {
            return Err(format!("time goes back in transaction {}", entry.index));
        }
        self.pass_on(Transaction { totals: Some(totals.clone()), ops: Bytes::new() });

        let (mut source, mut seq, mut open, mut outcomes) = ("", 0, None, Vec::new());
        let mut effects = Vec::new();
        for op in Op::all(&ops) {
            match op.map_err(undecodable)? {
                Op::Source { name, first_seq } => (source, seq) = (name, first_seq),
                Op::Input(input) => open = Some(input),
                Op::Outcome { outcome, .. } => {
                    let input = open.take().ok_or("an outcome without an input")?;
                    self.settle(source, seq, input, (entry.index, outcome), &effects)?;
                    self.pass_on(Transaction { totals: None, ops: std::mem::take(&mut effects).into() });
                    outcomes.push(outcome);
                    seq += 1;
                }
                Op::Failure(failure) => {
                    let Failure { source, seq, attempt, .. } =
                        Failure::decode(failure).map_err(|error| error.to_string())?;
                    self.failed_attempts.insert((source, seq), attempt);
                }
                Op::Note(_) => {}
                effect => {
                    self.take_effect(effect, entry.index, &ops);
                    if open.is_some() && !matches!(effect, Op::Output { channel: QUARANTINE_CHANNEL, .. }) {
                        effect.pack(&mut effects);
                    }
                }
            }
        }
        match (0..)
            .zip(&self.outputs)
            .all(|(channel, outputs)| totals.channel_end(channel) == outputs.len() as u64)
        {
            true => Ok(outcomes),
            false => Err(format!("P5: transaction {} miscounts a channel's outputs", entry.index)),
        }
    }

    fn pass_on(&mut self, transaction: Transaction) {
        if let Some(rerun) = &mut self.rerun {
            rerun.apply(transaction).expect("it has been decoded");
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

    fn settle(
        &mut self,
        source: &str,
        seq: u64,
        input: Input,
        (txn, outcome): (u64, Outcome),
        effects: &[u8],
    ) -> Result<(), String> {
        let what = || format!("{source}:{seq}, {outcome} in transaction {txn},");
        if outcome != Outcome::Committed && !effects.is_empty() {
            return Err(format!("P7: {} left writes or outputs", what()));
        }
        let attempt = || 1 + self.failed_attempts.get(&(source.into(), seq)).unwrap_or(&0);
        if let (Some(rerun), Outcome::Committed | Outcome::Rejected) = (&mut self.rerun, outcome)
            && rerun
                .run(source, seq, attempt(), input)
                .is_some_and(|again| (again.0, &again.1[..]) != (outcome, effects))
        {
            return Err(format!("P3: {} does something else when run alone on the state before it", what()));
        }

        let type_name = self.catalog.types.get(input.type_id as usize).map_or("", String::as_str);
        let mut settlement = Settlement { txn, outcome, hash: content_hash(type_name, input.payload) };
        match (self.keys.get(input.key), outcome) {
            (Some(first), Outcome::Duplicate) => settlement = *first,
            (Some(_), _) => return Err(format!("P2: {} ran although its key had been used", what())),
            (None, _) if input.key.is_empty() => {}
            (None, _) => drop(self.keys.insert(input.key.into(), settlement)),
        }
        let settled = self.sources.entry(source.into()).or_default();
        if settled.insert(seq, settlement).is_some() {
            return Err(format!("P2: {} was settled before", what()));
        }
        if outcome != Outcome::Quarantined && settled.len() - settled.range(seq + 1..).count() != seq as usize
        {
            return Err(format!("P4: {} overtook an earlier input", what()));
        }
        Ok(())
    }
}
