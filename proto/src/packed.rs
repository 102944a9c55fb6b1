//! Records packed end to end in one `bytes` field.
//!
//! A number is a Protobuf varint. Bytes and text are a varint length and that many bytes.

use std::{marker::PhantomData, ops::Range};

use crate::{Bookmark, Outcome};

/// Bytes that do not follow their format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("malformed packed data")]
pub struct Malformed;

/// A record that borrows from the bytes it was read from.
pub trait Packed<'a>: Sized {
    /// Appends this record.
    fn pack(&self, out: &mut Vec<u8>);

    /// Reads one record, and moves `rest` past it.
    fn unpack(rest: &mut &'a [u8]) -> Result<Self, Malformed>;

    /// Reads all the records in `bytes`. An error is the last item.
    fn all(bytes: &'a [u8]) -> Unpack<'a, Self> {
        Unpack { rest: bytes, record: PhantomData }
    }
}

/// The iterator of [`Packed::all`].
pub struct Unpack<'a, T> {
    rest: &'a [u8],
    record: PhantomData<T>,
}

impl<'a, T: Packed<'a>> Iterator for Unpack<'a, T> {
    type Item = Result<T, Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        Some(T::unpack(&mut self.rest).inspect_err(|_| self.rest = &[]))
    }
}

impl Packed<'_> for u64 {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        let mut rest = *self;
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }

    #[inline(always)]
    fn unpack(rest: &mut &[u8]) -> Result<u64, Malformed> {
        if let [byte @ ..0x80, tail @ ..] = *rest {
            *rest = tail;
            return Ok(u64::from(*byte));
        }
        prost::encoding::decode_varint(rest).map_err(|_| Malformed)
    }
}

impl Packed<'_> for u32 {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        u64::from(*self).pack(out);
    }

    #[inline(always)]
    fn unpack(rest: &mut &[u8]) -> Result<u32, Malformed> {
        u32::try_from(u64::unpack(rest)?).map_err(|_| Malformed)
    }
}

impl<'a> Packed<'a> for &'a [u8] {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        (self.len() as u64).pack(out);
        out.extend_from_slice(self);
    }

    #[inline(always)]
    fn unpack(rest: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
        let length = u32::unpack(rest)? as usize;
        rest.split_off(..length).ok_or(Malformed)
    }
}

/// Packs the bytes that `write` appends, without a copy of them, and returns where they are.
#[inline(always)]
pub(crate) fn pack_written(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) -> Range<usize> {
    let start = out.len();
    out.push(0);
    write(out);
    let length = out.len() - start - 1;
    match length {
        ..0x80 => out[start] = length as u8,
        _ => widen(out, start, length),
    }
    out.len() - length..out.len()
}

#[cold]
fn widen(out: &mut Vec<u8>, start: usize, length: usize) {
    let mut varint = Vec::new();
    (length as u64).pack(&mut varint);
    out.splice(start..=start, varint);
}

impl<'a> Packed<'a> for &'a str {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        self.as_bytes().pack(out);
    }

    #[inline(always)]
    fn unpack(rest: &mut &'a [u8]) -> Result<&'a str, Malformed> {
        match <&[u8]>::unpack(rest)? {
            [] => Ok(""),
            bytes => str::from_utf8(bytes).map_err(|_| Malformed),
        }
    }
}

impl Packed<'_> for Outcome {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    #[inline(always)]
    fn unpack(rest: &mut &[u8]) -> Result<Outcome, Malformed> {
        Outcome::ALL.get(u32::unpack(rest)? as usize).copied().ok_or(Malformed)
    }
}

/// One input, as a client sends it and as the log records it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Input<'a> {
    /// From a client, a place in its frame's list of types. In the log, a type id.
    pub type_id: u32,
    /// The idempotency key, or empty.
    pub key: &'a str,
    /// The encoded message.
    pub payload: &'a [u8],
}

impl<'a> Packed<'a> for Input<'a> {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        self.type_id.pack(out);
        self.key.pack(out);
        self.payload.pack(out);
    }

    #[inline(always)]
    fn unpack(rest: &mut &'a [u8]) -> Result<Self, Malformed> {
        Ok(Input { type_id: u32::unpack(rest)?, key: Packed::unpack(rest)?, payload: Packed::unpack(rest)? })
    }
}

/// Without its number, which is that of its input.
impl Packed<'_> for Bookmark {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        [self.next, self.origin, self.stamp].iter().for_each(|number| number.pack(out));
    }

    #[inline]
    fn unpack(rest: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(Bookmark {
            seq: 0,
            next: u64::unpack(rest)?,
            origin: u64::unpack(rest)?,
            stamp: u64::unpack(rest)?,
        })
    }
}

/// An encoded message with the id of its type: an output, or a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Typed<'a> {
    /// The type's place in the catalog.
    pub type_id: u32,
    /// The encoded message.
    pub payload: &'a [u8],
}

impl<'a> Packed<'a> for Typed<'a> {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        self.type_id.pack(out);
        self.payload.pack(out);
    }

    #[inline(always)]
    fn unpack(rest: &mut &'a [u8]) -> Result<Self, Malformed> {
        Ok(Typed { type_id: u32::unpack(rest)?, payload: Packed::unpack(rest)? })
    }
}

/// The answer to one input. Its first byte holds the outcome, and says which optional parts follow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Answer<'a> {
    /// What became of the input.
    pub outcome: Outcome,
    /// The low 32 bits of the input's content hash.
    pub fingerprint: u32,
    /// Why it was not committed, or empty.
    pub reason: &'a str,
    /// The handler's reply.
    pub reply: Option<Typed<'a>>,
    /// The transaction that first gave this answer, where an idempotency key brought it back.
    pub first_txn: Option<u64>,
}

impl<'a> Answer<'a> {
    const OUTCOME: u8 = 0x0f;
    const HAS_REASON: u8 = 0x10;
    const HAS_REPLY: u8 = 0x20;
    const HAS_FIRST_TXN: u8 = 0x40;

    /// An answer without a reply, to the input with this content hash.
    #[inline]
    pub fn new(outcome: Outcome, hash: u64, reason: &'a str) -> Self {
        Answer { outcome, fingerprint: hash as u32, reason, reply: None, first_txn: None }
    }
}

impl<'a> Packed<'a> for Answer<'a> {
    #[inline]
    fn pack(&self, out: &mut Vec<u8>) {
        let flag = |present: bool, flag: u8| if present { flag } else { 0 };
        let head = self.outcome as u8
            | flag(!self.reason.is_empty(), Self::HAS_REASON)
            | flag(self.reply.is_some(), Self::HAS_REPLY)
            | flag(self.first_txn.is_some(), Self::HAS_FIRST_TXN);
        out.push(head);
        out.extend_from_slice(&self.fingerprint.to_le_bytes());
        if !self.reason.is_empty() {
            self.reason.pack(out);
        }
        self.reply.inspect(|reply| reply.pack(out));
        self.first_txn.inspect(|txn| txn.pack(out));
    }

    #[inline(always)]
    fn unpack(rest: &mut &'a [u8]) -> Result<Self, Malformed> {
        let (&[head @ ..0x80, a, b, c, d], tail) = rest.split_first_chunk().ok_or(Malformed)? else {
            return Err(Malformed);
        };
        *rest = tail;
        Ok(Answer {
            outcome: Outcome::unpack(&mut &[head & Self::OUTCOME][..])?,
            fingerprint: u32::from_le_bytes([a, b, c, d]),
            reason: if head & Self::HAS_REASON != 0 { Packed::unpack(rest)? } else { "" },
            reply: if head & Self::HAS_REPLY != 0 { Some(Typed::unpack(rest)?) } else { None },
            first_txn: if head & Self::HAS_FIRST_TXN != 0 { Some(u64::unpack(rest)?) } else { None },
        })
    }
}
