//! A key and its value.

use std::{borrow::Borrow, cmp::Ordering};

const INLINE_BYTES: usize = 21;

/// Most rows are small enough to live in the hash table itself, so reading one misses the cache once and
/// writing one allocates nothing.
#[derive(Clone)]
pub(crate) enum Row {
    Inline { key_length: u8, length: u8, bytes: [u8; INLINE_BYTES] },
    Boxed { key_length: u32, bytes: Box<[u8]> },
}

impl Default for Row {
    fn default() -> Row {
        Row::Inline { key_length: 0, length: 0, bytes: [0; INLINE_BYTES] }
    }
}

impl Row {
    pub fn new(key: &[u8], value: &[u8]) -> Row {
        let length = key.len() + value.len();
        if length > INLINE_BYTES {
            return Row::Boxed { key_length: key.len() as u32, bytes: [key, value].concat().into() };
        }
        let mut bytes = [0; INLINE_BYTES];
        bytes[..key.len()].copy_from_slice(key);
        bytes[key.len()..length].copy_from_slice(value);
        Row::Inline { key_length: key.len() as u8, length: length as u8, bytes }
    }

    /// Gives the row another value, and returns it as it was.
    #[inline(always)]
    pub fn replace(&mut self, value: &[u8]) -> Row {
        match self {
            // In place, since the processor stalls on moving a row that has just been put together.
            Row::Inline { key_length, length, bytes }
                if usize::from(*key_length) + value.len() <= INLINE_BYTES =>
            {
                let old = Row::Inline { key_length: *key_length, length: *length, bytes: *bytes };
                *length = *key_length + value.len() as u8;
                bytes[usize::from(*key_length)..usize::from(*length)].copy_from_slice(value);
                old
            }
            _ => std::mem::replace(self, Row::new(self.key(), value)),
        }
    }

    #[inline]
    pub fn parts(&self) -> (&[u8], &[u8]) {
        match self {
            Row::Inline { key_length, length, bytes } => {
                bytes[..usize::from(*length)].split_at(usize::from(*key_length))
            }
            Row::Boxed { key_length, bytes } => bytes.split_at(*key_length as usize),
        }
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        self.parts().0
    }

    #[inline]
    pub fn has_key(&self, key: &[u8]) -> bool {
        let own = self.key();
        // For a few bytes, a loop is quicker than a call of memcmp.
        own.len() == key.len()
            && if key.len() <= 9 { own.iter().zip(key).all(|(a, b)| a == b) } else { own == key }
    }

    #[inline]
    pub fn value(&self) -> &[u8] {
        self.parts().1
    }
}

/// A key in a sorted table's order.
pub(crate) struct SortKey(Row);

impl SortKey {
    pub fn new(key: &[u8]) -> SortKey {
        SortKey(Row::new(key, &[]))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.key()
    }
}

impl Borrow<[u8]> for SortKey {
    #[inline]
    fn borrow(&self) -> &[u8] {
        self.bytes()
    }
}

impl Ord for SortKey {
    #[inline]
    fn cmp(&self, other: &SortKey) -> Ordering {
        self.bytes().cmp(other.bytes())
    }
}

impl PartialOrd for SortKey {
    fn partial_cmp(&self, other: &SortKey) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for SortKey {
    fn eq(&self, other: &SortKey) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for SortKey {}
