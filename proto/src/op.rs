//! The operations that make up a transaction.

use crate::{
    Outcome,
    key::Key,
    packed::{Input, Malformed, Packed, Typed, pack_written},
};

/// One step of a transaction.
///
/// What stands between an [`Input`](Op::Input) and its [`Outcome`](Op::Outcome) is that input's effect. A
/// backup needs only the puts and deletes; the rest is for subscribers and auditors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Op<'a> {
    /// The inputs that follow are this source's, numbered from `first_seq`.
    Source { name: &'a str, first_seq: u64 },
    /// An input is taken up.
    Input(Input<'a>),
    /// A row is written.
    Put { table: u32, key: &'a [u8], value: &'a [u8] },
    /// A row is removed.
    Delete { table: u32, key: &'a [u8] },
    /// A message is sent. It gets the channel's next number.
    Output { channel: u32, message: Typed<'a> },
    /// The input is settled.
    Outcome { outcome: Outcome, reason: &'a str },
    /// An attempt failed. Holds an encoded [`Failure`](crate::Failure).
    Failure(&'a [u8]),
    /// Something happened that is no input, such as a source being opened.
    Note(&'a str),
}

const SOURCE: u8 = 1;
const INPUT: u8 = 2;
const PUT: u8 = 3;
const DELETE: u8 = 4;
const OUTPUT: u8 = 5;
const OUTCOME: u8 = 6;
const FAILURE: u8 = 7;
const NOTE: u8 = 8;

/// Packs a tag and then each field.
macro_rules! pack {
    ($out:ident, $tag:ident, $($field:ident),+) => {{
        $out.push($tag);
        $($field.pack($out);)+
    }};
}

/// A table, a key, and the new value unless the row is deleted.
type Write<'a> = (u32, &'a [u8], Option<&'a [u8]>);

impl<'a> Op<'a> {
    /// The table, key and new value of a [`Put`](Op::Put) or a [`Delete`](Op::Delete).
    #[inline]
    pub fn as_write(self) -> Option<Write<'a>> {
        match self {
            Op::Put { table, key, value } => Some((table, key, Some(value))),
            Op::Delete { table, key } => Some((table, key, None)),
            _ => None,
        }
    }
}

impl Op<'_> {
    /// Packs a [`Put`](Op::Put) of a row that is not yet encoded, and returns its encoded key and value.
    #[inline]
    pub fn pack_put<'a>(
        out: &'a mut Vec<u8>,
        table: u32,
        key: &impl Key,
        value: &impl prost::Message,
    ) -> (&'a [u8], &'a [u8]) {
        pack!(out, PUT, table);
        let (key, value) =
            (pack_written(out, |out| key.encode(out)), pack_written(out, |out| value.encode_raw(out)));
        (&out[key], &out[value])
    }

    /// Packs an [`Output`](Op::Output) of a message that is not yet encoded.
    #[inline]
    pub fn pack_output(out: &mut Vec<u8>, channel: u32, type_id: u32, message: &impl prost::Message) {
        pack!(out, OUTPUT, channel, type_id);
        pack_written(out, |out| message.encode_raw(out));
    }
}

impl<'a> Packed<'a> for Op<'a> {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        match self {
            Op::Source { name, first_seq } => pack!(out, SOURCE, name, first_seq),
            Op::Input(input) => pack!(out, INPUT, input),
            Op::Put { table, key, value } => pack!(out, PUT, table, key, value),
            Op::Delete { table, key } => pack!(out, DELETE, table, key),
            Op::Output { channel, message } => pack!(out, OUTPUT, channel, message),
            Op::Outcome { outcome, reason } => pack!(out, OUTCOME, outcome, reason),
            Op::Failure(failure) => pack!(out, FAILURE, failure),
            Op::Note(text) => pack!(out, NOTE, text),
        }
    }

    #[inline(always)]
    fn unpack(rest: &mut &'a [u8]) -> Result<Self, Malformed> {
        Ok(match *rest.split_off_first().ok_or(Malformed)? {
            SOURCE => Op::Source { name: Packed::unpack(rest)?, first_seq: u64::unpack(rest)? },
            INPUT => Op::Input(Input::unpack(rest)?),
            PUT => Op::Put {
                table: u32::unpack(rest)?,
                key: Packed::unpack(rest)?,
                value: Packed::unpack(rest)?,
            },
            DELETE => Op::Delete { table: u32::unpack(rest)?, key: Packed::unpack(rest)? },
            OUTPUT => Op::Output { channel: u32::unpack(rest)?, message: Typed::unpack(rest)? },
            OUTCOME => Op::Outcome { outcome: Outcome::unpack(rest)?, reason: Packed::unpack(rest)? },
            FAILURE => Op::Failure(Packed::unpack(rest)?),
            NOTE => Op::Note(Packed::unpack(rest)?),
            _ => return Err(Malformed),
        })
    }
}
