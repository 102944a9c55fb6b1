//! Table keys. Encoded keys sort as the values do, and small numbers are short.

use crate::{KeyPart, packed::Malformed};

/// A type that can be a table's key: `u64`, `i64`, `String`, `()`, or a tuple of up to four of them.
pub trait Key: Sized + 'static {
    /// Appends the kind of each part.
    fn parts(out: &mut Vec<KeyPart>);

    /// Appends the encoded key.
    fn encode(&self, out: &mut Vec<u8>);

    /// Reads a key, and moves `rest` past it.
    fn decode(rest: &mut &[u8]) -> Result<Self, Malformed>;

    /// The encoded key.
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes);
        bytes
    }
}

/// The count of significant bytes, then those bytes, the highest first.
impl Key for u64 {
    fn parts(out: &mut Vec<KeyPart>) {
        out.push(KeyPart::Unsigned);
    }

    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        let zeros = self.leading_zeros() as usize / 8;
        out.push(8 - zeros as u8);
        // Writing all eight bytes and cutting back is quicker than a copy of unknown length.
        out.extend_from_slice(&self.unbounded_shl(8 * zeros as u32).to_be_bytes());
        out.truncate(out.len() - zeros);
    }

    fn decode(rest: &mut &[u8]) -> Result<u64, Malformed> {
        let length = *rest.split_off_first().filter(|length| **length <= 8).ok_or(Malformed)?;
        let bytes = rest.split_off(..usize::from(length)).ok_or(Malformed)?;
        Ok(bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }
}

/// Eight bytes, the highest first, with the sign flipped.
impl Key for i64 {
    fn parts(out: &mut Vec<KeyPart>) {
        out.push(KeyPart::Signed);
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&(self ^ i64::MIN).to_be_bytes());
    }

    fn decode(rest: &mut &[u8]) -> Result<i64, Malformed> {
        let (bytes, tail) = rest.split_first_chunk().ok_or(Malformed)?;
        *rest = tail;
        Ok(i64::from_be_bytes(*bytes) ^ i64::MIN)
    }
}

/// Each byte plus one, which cannot overflow in UTF-8, and then a zero.
impl Key for String {
    fn parts(out: &mut Vec<KeyPart>) {
        out.push(KeyPart::Text);
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.bytes().map(|byte| byte + 1).chain([0]));
    }

    fn decode(rest: &mut &[u8]) -> Result<String, Malformed> {
        let end = rest.iter().position(|byte| *byte == 0).ok_or(Malformed)?;
        let text = String::from_utf8(rest[..end].iter().map(|byte| byte - 1).collect());
        *rest = &rest[end + 1..];
        text.map_err(|_| Malformed)
    }
}

/// Another table's encoded key, as the last part of a key.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rest(pub Vec<u8>);

impl Key for Rest {
    fn parts(out: &mut Vec<KeyPart>) {
        out.push(KeyPart::Rest);
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0);
    }

    fn decode(rest: &mut &[u8]) -> Result<Rest, Malformed> {
        Ok(Rest(std::mem::take(rest).into()))
    }
}

/// The leading parts of a tuple key: its first part, or a shorter tuple.
pub trait Prefix<K>: Key {}

impl<A: Key, B: Key> Prefix<(A, B)> for A {}
impl<A: Key, B: Key, C: Key> Prefix<(A, B, C)> for A {}
impl<A: Key, B: Key, C: Key> Prefix<(A, B, C)> for (A, B) {}
impl<A: Key, B: Key, C: Key, D: Key> Prefix<(A, B, C, D)> for A {}
impl<A: Key, B: Key, C: Key, D: Key> Prefix<(A, B, C, D)> for (A, B) {}
impl<A: Key, B: Key, C: Key, D: Key> Prefix<(A, B, C, D)> for (A, B, C) {}

macro_rules! tuple_key {
    ($($part:ident $place:tt),*) => {
        #[allow(unused_variables)]
        impl<$($part: Key),*> Key for ($($part,)*) {
            fn parts(out: &mut Vec<KeyPart>) {
                $($part::parts(out);)*
            }

            fn encode(&self, out: &mut Vec<u8>) {
                $(self.$place.encode(out);)*
            }

            fn decode(rest: &mut &[u8]) -> Result<Self, Malformed> {
                Ok(($($part::decode(rest)?,)*))
            }
        }
    };
}

tuple_key!();
tuple_key!(A 0, B 1);
tuple_key!(A 0, B 1, C 2);
tuple_key!(A 0, B 1, C 2, D 3);
