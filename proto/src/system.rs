//! The tables and channels that twinlog keeps for itself.
//!
//! They are rows like any other, so that undo, replication and snapshots need nothing special for them.

use std::marker::PhantomData;

use crate::{
    Answers, Catalog, Cursor, Failure, Held, KeyExpiry, Message, Remembered, Source, TableInfo, key::Key,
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
/// Answers that their sender has not confirmed, by source and first number.
pub const ANSWERS: SystemTable<(String, u64), Answers> = table(2, "$answers");
/// Held inputs, by source and number.
pub const HELD: SystemTable<(String, u64), Held> = table(3, "$held");
/// Durable cursors, by consumer and channel.
pub const CURSORS: SystemTable<(String, String), Cursor> = table(4, "$cursors");
/// What each idempotency key stands for.
pub const KEYS: SystemTable<String, Remembered> = table(5, "$keys");
/// Idempotency keys, numbered in the order in which they expire.
pub const KEY_EXPIRIES: SystemTable<u64, KeyExpiry> = table(6, "$key_expiries");

/// The id of the channel on which quarantined inputs appear, as [`Failure`]s.
pub const QUARANTINE_CHANNEL: u32 = 0;
/// The type id of [`Failure`].
pub const FAILURE_TYPE: u32 = 0;
/// The type id under which an input of an unknown type is logged.
pub const UNKNOWN_TYPE: u32 = u32::MAX;
/// The reason of the one refusal that is worth another try, later.
pub const NO_ROOM_FOR_KEY: &str = "there is no room for more idempotency keys until some expire";
/// What the names of anonymous sources start with.
pub const ANONYMOUS: char = '~';

impl<K: Key, V: Message> SystemTable<K, V> {
    fn info(&self) -> TableInfo {
        TableInfo::of::<K, V>(self.name)
    }
}

impl TableInfo {
    /// Describes a table with these types.
    pub fn of<K: Key, V: Message>(name: &str) -> TableInfo {
        let mut parts = Vec::new();
        K::parts(&mut parts);
        let key = parts.into_iter().map(i32::from).collect();
        TableInfo { name: name.into(), key, value_type: V::NAME.into() }
    }
}

impl Catalog {
    /// The catalog of a cluster that no application has led yet.
    pub fn initial() -> Catalog {
        Catalog {
            types: vec![Failure::NAME.into()],
            tables: vec![
                CATALOG.info(),
                SOURCES.info(),
                ANSWERS.info(),
                HELD.info(),
                CURSORS.info(),
                KEYS.info(),
                KEY_EXPIRIES.info(),
            ],
            channels: vec!["quarantine".into()],
            ..Catalog::default()
        }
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

describe!(Answers, Catalog, Cursor, Failure, Held, KeyExpiry, Remembered, Source);
