//! Messages and keys as JSON, by the descriptors that travel in the log.

mod encode;

use std::{
    collections::BTreeSet,
    io,
    time::{Duration, SystemTime},
};

use prost::Message as _;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use twinlog_proto::{
    Alarm, Catalog, Failure, Held, InputId, KeyPart, Message, TableInfo, key::Key, label, packed::Typed,
    short_name,
};

use crate::{Answer, Error, Output};

const JSON: SerializeOptions = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);

/// Decodes and encodes any of a cluster's messages, without the application's code.
///
/// Messages follow the Protobuf JSON mapping, with the field names of the `.proto` file and with zero values
/// written out.
#[derive(Clone)]
pub struct Codec {
    catalog: Catalog,
    pool: DescriptorPool,
    /// Whether the application uses types such as `Timestamp`, of which some values have no JSON form.
    has_well_known_types: bool,
    /// The short names that several types have.
    ambiguous: Vec<String>,
}

/// A name, key or message that does not fit the cluster's catalog.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    /// Nothing has this name.
    #[error("{0}")]
    Unknown(String),
    /// The text does not fit.
    #[error("{0}")]
    Invalid(String),
}

/// A message that serializes as JSON.
enum Decoded {
    Message(DynamicMessage),
    Other(Value),
}

impl Serialize for Decoded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Decoded::Message(message) => message.serialize_with_options(serializer, &JSON),
            Decoded::Other(value) => value.serialize(serializer),
        }
    }
}

#[derive(Serialize)]
struct OutputLine<'a, M> {
    timeline: u64,
    seq: u64,
    txn: u64,
    r#type: &'a str,
    message: M,
}

#[derive(Serialize)]
struct RowLine<M> {
    txn: u64,
    key: Value,
    value: M,
}

impl Codec {
    /// A codec for the cluster with this catalog.
    pub fn new(catalog: Catalog) -> crate::Result<Codec> {
        let mut pool = DescriptorPool::global();
        for descriptors in [twinlog_proto::DESCRIPTORS, &catalog.descriptors] {
            pool.decode_file_descriptor_set(descriptors)
                .map_err(|error| Error::Undecodable(error.to_string()))?;
        }
        let has_well_known_types = catalog.types.iter().any(|name| name.starts_with("google.protobuf."));
        let mut seen = BTreeSet::new();
        let ambiguous = catalog
            .types
            .iter()
            .map(|name| short_name(name))
            .filter(|name| !seen.insert(*name))
            .map(Into::into)
            .collect();
        Ok(Codec { catalog, pool, has_well_known_types, ambiguous })
    }

    /// The catalog.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The type of input with this full name, or with this short name if that is unique.
    pub fn input_type(&self, name: &str) -> Result<MessageDescriptor, CodecError> {
        let inputs = || self.catalog.inputs.iter().map(String::as_str);
        let exact = inputs().find(|input| *input == name);
        let matches: Vec<_> = exact.map_or_else(
            || inputs().filter(|input| short_name(input) == name).collect(),
            |exact| vec![exact],
        );
        if matches.len() > 1 {
            return Err(CodecError::Invalid(format!("{name} could be {}", matches.join(" or "))));
        }
        matches.first().and_then(|name| self.pool.get_message_by_name(name)).ok_or_else(|| {
            let known: Vec<_> = inputs().map(|input| self.display_name(input)).collect();
            CodecError::Unknown(format!("there is no input type {name}; the types are {}", known.join(", ")))
        })
    }

    /// The table with this name.
    pub fn table(&self, name: &str) -> Result<&TableInfo, CodecError> {
        self.catalog.tables.iter().find(|table| table.name == name).ok_or_else(|| {
            let names = self.catalog.tables.iter().map(|table| table.name.as_str());
            let known: Vec<_> = names.filter(|name| !name.starts_with('$')).collect();
            CodecError::Unknown(format!("there is no table {name}; the tables are {}", known.join(", ")))
        })
    }

    /// The full name of the type with this id.
    pub fn type_name(&self, id: u32) -> &str {
        self.catalog.types.get(id as usize).map_or("unknown", String::as_str)
    }

    /// A type's short name, or its full name where the short one is not unique.
    pub fn display_name<'a>(&self, name: &'a str) -> &'a str {
        if self.ambiguous.iter().any(|shared| shared == short_name(name)) { name } else { short_name(name) }
    }

    /// An encoded message, as something to serialize. Bytes that do not decode appear as a list of numbers.
    pub fn message(&self, type_name: &str, payload: &[u8]) -> impl Serialize + use<> {
        if type_name == Failure::NAME
            && let Ok(failure) = Failure::decode(payload)
        {
            return Decoded::Other(self.failure(&failure));
        }
        if type_name == Alarm::NAME
            && let Ok(Alarm { due, type_id, payload }) = Alarm::decode(payload)
        {
            let name = self.type_name(type_id);
            let (due, message) = (time_text(due), self.decode(name, &payload));
            return Decoded::Other(
                json!({ "due": due, "type": self.display_name(name), "message": message }),
            );
        }
        self.decode(type_name, payload)
    }

    fn decode(&self, type_name: &str, payload: &[u8]) -> Decoded {
        let decoded = self
            .pool
            .get_message_by_name(type_name)
            .and_then(|kind| DynamicMessage::decode(kind, payload).ok());
        let has_json_form = |decoded: &Decoded| {
            !self.has_well_known_types || serde_json::to_writer(io::sink(), decoded).is_ok()
        };
        decoded
            .map(Decoded::Message)
            .filter(has_json_form)
            .unwrap_or_else(|| Decoded::Other(json!({ "undecodable": payload })))
    }

    /// One field of an encoded message, as text. It is absent if the type has no such field.
    pub fn field(&self, type_name: &str, payload: &[u8], name: &str) -> Option<String> {
        Some(match serde_json::to_value(self.message(type_name, payload)).ok()?.get(name)? {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        })
    }

    /// A reply or an output from the log, as something to serialize.
    pub fn typed(&self, message: Typed) -> impl Serialize + use<> {
        self.message(self.type_name(message.type_id), message.payload)
    }

    /// A failure, with its input decoded.
    pub fn failure(&self, failure: &Failure) -> Value {
        json!({
            "source": failure.source,
            "seq": failure.seq,
            "type": self.display_name(&failure.r#type),
            "payload": self.decode(&failure.r#type, &failure.payload),
            "error": failure.error_text(),
            "kind": failure.error.first().map(|error| &error.kind),
            "node": failure.node,
            "action": failure.action,
            "attempt": failure.attempt,
        })
    }

    /// A held input, with its last failure.
    pub fn held(&self, held: &Held) -> Value {
        let failure = held.failure.clone().unwrap_or_default();
        let row = json!({
            "id": failure.input().to_string(),
            "reason": label(held.reason().as_str_name()),
            "txn": held.txn,
            "partition": Some(held.partition).filter(|partition| *partition > 0),
        });
        joined(row, self.failure(&failure))
    }

    /// `{"outcome","txn","reply","reason"}`
    pub fn answer(&self, answer: &Answer) -> Value {
        json!({
            "outcome": answer.outcome.name(),
            "txn": answer.txn,
            "reply": answer.raw_reply().map(|reply| self.typed(reply)),
            "reason": Some(answer.reason()).filter(|reason| !reason.is_empty()),
        })
    }

    /// The answer to a redrive, with the input's `id`.
    pub fn redriven(&self, id: &InputId, answer: &Answer) -> Value {
        joined(json!({ "id": id.to_string() }), self.answer(answer))
    }

    /// Appends `{"timeline","seq","txn","type","message"}` and a line break.
    pub fn write_output(&self, output: &Output, out: &mut Vec<u8>) -> serde_json::Result<()> {
        let Output { timeline, seq, txn, ref type_name, ref payload, .. } = *output;
        let line = OutputLine {
            timeline,
            seq,
            txn,
            r#type: self.display_name(type_name),
            message: self.message(type_name, payload),
        };
        serde_json::to_writer(&mut *out, &line).map(|()| out.push(b'\n'))
    }

    /// Appends `{"txn","key","value"}` and a line break.
    pub fn write_row(
        &self,
        table: &TableInfo,
        txn: u64,
        (key, value): (&[u8], &[u8]),
        out: &mut Vec<u8>,
    ) -> serde_json::Result<()> {
        let line =
            RowLine { txn, key: Codec::key(table, key), value: self.message(&table.value_type, value) };
        serde_json::to_writer(&mut *out, &line).map(|()| out.push(b'\n'))
    }

    /// A key as JSON: a number or a string, or a list of them for a tuple.
    pub fn key(table: &TableInfo, mut key: &[u8]) -> Value {
        let parts = table.key().map(|part| match part {
            KeyPart::Unsigned => <u64 as Key>::decode(&mut key).map(Value::from),
            KeyPart::Signed => <i64 as Key>::decode(&mut key).map(Value::from),
            KeyPart::Text => <String as Key>::decode(&mut key).map(Value::from),
            KeyPart::Rest => Ok(Value::from(key)),
        });
        let mut parts: Vec<Value> = parts.map(Result::unwrap_or_default).collect();
        if parts.len() == 1 { parts.remove(0) } else { parts.into() }
    }

    /// Encodes a key as people type it: the number or the text itself, or a JSON list for a tuple.
    pub fn parse_key(table: &TableInfo, text: &str) -> Result<Vec<u8>, CodecError> {
        let parts: Option<Vec<String>> = match table.key.len() {
            1 => Some(vec![text.into()]),
            _ => serde_json::from_str::<Vec<Value>>(text).ok().map(|parts| {
                parts.iter().map(|part| part.as_str().map_or_else(|| part.to_string(), Into::into)).collect()
            }),
        };
        let encode = |(kind, part): (KeyPart, String)| match kind {
            KeyPart::Unsigned => Some(part.parse::<u64>().ok()?.to_bytes()),
            KeyPart::Signed => Some(part.parse::<i64>().ok()?.to_bytes()),
            KeyPart::Text => Some(part.to_bytes()),
            KeyPart::Rest => serde_json::from_str(&part).ok(),
        };
        let parts = parts.filter(|parts| parts.len() == table.key.len());
        let encoded = parts.and_then(|parts| table.key().zip(parts).map(encode).collect::<Option<Vec<_>>>());
        encoded.map(|parts| parts.concat()).ok_or_else(|| {
            let kinds = table.key().map(|part| match part {
                KeyPart::Unsigned => "a whole number from 0",
                KeyPart::Signed => "a whole number",
                KeyPart::Text => "text",
                KeyPart::Rest => "a list of bytes",
            });
            let kinds = kinds.collect::<Vec<_>>().join(", ");
            let shape = if table.key.len() == 1 { kinds } else { format!("a JSON list: [{kinds}]") };
            CodecError::Invalid(format!("{text} is no key of table {}, whose keys are {shape}", table.name))
        })
    }
}

/// An object with the fields of one, and then those of another.
pub fn joined(object: impl Serialize, more: impl Serialize) -> Value {
    let (mut object, more) = (json!(object), json!(more));
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

/// A transaction's time in RFC 3339, which ends with the year 9999.
pub fn time_text(microseconds: u64) -> String {
    let since_1970 = Duration::from_micros(microseconds).min(Duration::from_secs(253_402_300_799));
    humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + since_1970).to_string()
}
