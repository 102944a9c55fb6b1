//! The tables and channels that twinlog keeps for itself.
//!
//! They are rows like any other, so that undo, replication and snapshots need nothing special for them.

use std::{borrow::Cow, marker::PhantomData};

use xxhash_rust::xxh3::xxh3_128;

use crate::{
    Alarm, Answers, Catalog, Cursor, Failure, Held, KeyExpiry, KeyPart, Load, Loaded, Message, Migrating,
    Number, Queued, Redrive, Remembered, Source, Stop, Strikes, TableInfo, Unreadable,
    key::{Key, Rest},
    packed::Malformed,
};

/// A system table. Its id is fixed, and its name starts with `$`.
pub struct SystemTable<K, V> {
    /// Its place in the catalog.
    pub id: u32,
    /// Its name.
    pub name: &'static str,
    row: PhantomData<fn() -> (K, V)>,
}

const fn table<K, V>(id: u32, name: &'static str) -> SystemTable<K, V> {
    SystemTable { id, name, row: PhantomData }
}

/// The catalog, in one row.
pub const CATALOG: SystemTable<(), Catalog> = table(0, "$catalog");
/// Sources, by name.
pub const SOURCES: SystemTable<String, Source> = table(1, "$sources");
/// Answers that their sender has not confirmed, by source and first number. Sorted.
pub const ANSWERS: SystemTable<(String, u64), Answers> = table(2, "$answers");
/// Held inputs, by source and number.
pub const HELD: SystemTable<(String, u64), Held> = table(3, "$held");
/// Durable cursors, by consumer and channel.
pub const CURSORS: SystemTable<(String, String), Cursor> = table(4, "$cursors");
/// What each idempotency key stands for.
pub const KEYS: SystemTable<String, Remembered> = table(5, "$keys");
/// Idempotency keys, numbered in the order in which they expire.
pub const KEY_EXPIRIES: SystemTable<u64, KeyExpiry> = table(6, "$key_expiries");
/// The inputs that wait in each partition, by partition and position. Sorted.
pub const QUEUES: SystemTable<(u64, u64), Queued> = table(7, "$queues");
/// All that a failure has stopped. Sorted.
pub const STOPS: SystemTable<Stopped, Stop> = table(8, "$stops");
/// Timers, by their time, their table and their key there. Sorted.
pub const DUE: SystemTable<(u64, u64, Rest), ()> = table(9, "$due");
/// The strikes, in one row.
pub const STRIKES: SystemTable<(), Strikes> = table(10, "$strikes");
/// For each rule with a rate: under 0 how often it has applied, and from 1 on a ring of the latest times.
pub const RATES: SystemTable<(u64, u64), Number> = table(11, "$rates");
/// For each source, a ring of the latest [message ids](id_key) in [`KEYS`].
pub const RECENT_IDS: SystemTable<(String, u64), KeyExpiry> = table(12, "$recent_ids");
/// One row, while migrations are under way.
pub const MIGRATING: SystemTable<(), Migrating> = table(13, "$migrating");

/// Something that a failure can stop.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stopped {
    /// The partition with this number, from 1.
    Partition(u64),
    /// The source with this name.
    Source(String),
    /// One offender, by source and number.
    Input(String, u64),
}

impl Stopped {
    /// The source that stops for this one's failures. All HTTP senders count as one, named `http`.
    pub fn source_of(name: &str) -> Stopped {
        Stopped::Source(if name.starts_with(HTTP_SOURCES) { &HTTP_SOURCES[1..] } else { name }.into())
    }
}

/// A name and a number, of which a partition lacks the one and a source the other.
impl Key for Stopped {
    fn parts(out: &mut Vec<KeyPart>) {
        <(String, u64)>::parts(out);
    }

    fn encode(&self, out: &mut Vec<u8>) {
        match self.clone() {
            Stopped::Partition(number) => (String::new(), number),
            Stopped::Source(name) => (name, 0),
            Stopped::Input(name, seq) => (name, seq),
        }
        .encode(out);
    }

    fn decode(rest: &mut &[u8]) -> Result<Stopped, Malformed> {
        Ok(match <(String, u64)>::decode(rest)? {
            (name, number) if name.is_empty() => Stopped::Partition(number),
            (name, 0) => Stopped::Source(name),
            (name, seq) => Stopped::Input(name, seq),
        })
    }
}

/// The id of the channel on which quarantined inputs appear, as [`Failure`]s.
pub const QUARANTINE_CHANNEL: u32 = 0;
/// The id of the channel on which dead letters appear, as [`Failure`]s.
pub const DEAD_LETTERS_CHANNEL: u32 = 1;
/// The names of those two channels.
pub const CHANNELS: [&str; 2] = ["quarantine", "dead-letters"];
/// The type id of [`Failure`].
pub const FAILURE_TYPE: u32 = 0;
/// The type id of [`Loaded`].
pub const LOADED_TYPE: u32 = 1;
/// The type id under which an input of an unknown type is logged.
pub const UNKNOWN_TYPE: u32 = u32::MAX;
/// The reason of the one refusal that is worth another try, later.
pub const NO_ROOM_FOR_KEY: &str = "there is no room for more idempotency keys until some expire";
/// The reason for refusing an input whose number is settled for other content.
pub const OTHER_INPUT: &str = "this number was used for another input";
/// Names of sources, consumers and idempotency keys are at most this long.
pub const NAME_BYTES_MAX: usize = 255;
/// What the names of anonymous sources start with.
pub const ANONYMOUS: char = '~';
/// What the names of the sources that carry HTTP requests start with.
pub const HTTP_SOURCES: &str = "~http";
/// The source of the inputs that timers become.
pub const TIMER_SOURCE: &str = "$timers";
/// The most files that one [`Load`] may have.
pub const LOAD_FILES_MAX: usize = 10_000;
/// The most rows that one [`Load`] may have.
pub const LOAD_ROWS_MAX: usize = 1_000_000;
/// The most bytes that those rows may take.
pub const LOAD_BYTES_MAX: usize = 24 << 20;

/// The idempotency key for a message that has an id of its own. It holds for a number of its source's inputs and not
/// for a time, since a broker delivers again what came last, however long ago that was.
pub fn id_key(source: &str, id: &str) -> String {
    key_under(source, '\n', id)
}

/// A key as it is stored for a credential that is bound to its sources, so that no other can use it up or learn its answer.
pub fn credential_key<'a>(credential: &str, key: &'a str) -> Cow<'a, str> {
    match credential.is_empty() || key.is_empty() || key.len() > NAME_BYTES_MAX {
        true => key.into(),
        false => key_under(credential, '\t', key).into(),
    }
}

fn key_under(owner: &str, separator: char, key: &str) -> String {
    match format!("{owner}{separator}{key}") {
        whole if whole.len() <= NAME_BYTES_MAX => whole,
        _ => format!("{owner}{separator}{:032x}", xxh3_128(key.as_bytes())),
    }
}

/// Whether a key is an [`id_key`] of this source.
pub fn is_id_key(source: &str, key: &str) -> bool {
    key.strip_prefix(source).is_some_and(|rest| rest.starts_with('\n'))
}

impl<K: Key, V: Message> SystemTable<K, V> {
    fn info(&self) -> TableInfo {
        TableInfo::of::<K, V>(self.name)
    }

    fn sorted_info(&self) -> TableInfo {
        TableInfo { sorted: true, ..self.info() }
    }
}

impl TableInfo {
    /// Describes a table with these types.
    pub fn of<K: Key, V: Message>(name: &str) -> TableInfo {
        let mut parts = Vec::new();
        K::parts(&mut parts);
        let key = parts.into_iter().map(i32::from).collect();
        TableInfo { name: name.into(), key, value_type: V::NAME.into(), sorted: false }
    }

    /// Whether its rows are timers.
    pub fn is_timer(&self) -> bool {
        self.value_type == Alarm::NAME
    }
}

impl Catalog {
    /// The catalog of a cluster that no application has led yet.
    pub fn initial() -> Catalog {
        Catalog {
            types: vec![Failure::NAME.into(), Loaded::NAME.into()],
            tables: vec![
                CATALOG.info(),
                SOURCES.info(),
                ANSWERS.sorted_info(),
                HELD.info(),
                CURSORS.info(),
                KEYS.info(),
                KEY_EXPIRIES.info(),
                QUEUES.sorted_info(),
                STOPS.sorted_info(),
                DUE.sorted_info(),
                STRIKES.info(),
                RATES.info(),
                RECENT_IDS.info(),
                MIGRATING.info(),
            ],
            channels: CHANNELS.map(String::from).into(),
            ..Catalog::default()
        }
    }

    /// This catalog, with the descriptions that a transaction was written under.
    pub fn as_of(&self, txn: u64) -> Catalog {
        let mut catalog = Catalog { earlier: Vec::new(), ..self.clone() };
        if let Some(schema) = self.earlier.iter().find(|schema| txn <= schema.last_txn) {
            catalog.descriptors = schema.descriptors.clone();
            catalog
                .tables
                .iter_mut()
                .zip(&schema.tables)
                .for_each(|(table, earlier)| table.clone_from(earlier));
        }
        catalog
    }

    /// The id of the table with this name.
    pub fn table_id(&self, name: &str) -> Option<u32> {
        self.tables.iter().position(|table| table.name == name).map(|id| id as u32)
    }

    /// The id of the channel with this name.
    pub fn channel_id(&self, name: &str) -> Option<u32> {
        self.channels.iter().position(|channel| channel == name).map(|id| id as u32)
    }

    /// The id of the type with this full name.
    pub fn type_id(&self, name: &str) -> Option<u32> {
        self.types.iter().position(|known| known == name).map(|id| id as u32)
    }
}

macro_rules! describe {
    ($($message:ident),*) => {$(
        impl Message for $message {
            const NAME: &'static str = concat!("twinlog.v1.", stringify!($message));
            const DESCRIPTORS: &'static [u8] = crate::DESCRIPTORS;
        }
    )*};
}

describe!(Alarm, Answers, Catalog, Cursor, Failure, Held, KeyExpiry, Load, Loaded, Number, Queued);
describe!(Migrating, Redrive, Remembered, Source, Stop, Strikes, Unreadable);
