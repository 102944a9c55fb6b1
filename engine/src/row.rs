//! A key and its value, in half a cache line.

const INLINE_BYTES: usize = 29;

/// Most rows are small enough to live in the hash table itself, so reading one misses the cache once and
/// writing one allocates nothing.
#[repr(align(32))]
pub(crate) enum Row {
    Inline { key_length: u8, length: u8, bytes: [u8; INLINE_BYTES] },
    Boxed { key_length: usize, bytes: Box<[u8]> },
}

const _: () = assert!(size_of::<Row>() == 32);

impl Row {
    #[inline]
    pub fn new(key: &[u8], value: &[u8]) -> Row {
        let length = key.len() + value.len();
        if length > INLINE_BYTES {
            return Row::Boxed { key_length: key.len(), bytes: [key, value].concat().into() };
        }
        let mut bytes = [0; INLINE_BYTES];
        bytes[..key.len()].copy_from_slice(key);
        bytes[key.len()..length].copy_from_slice(value);
        Row::Inline { key_length: key.len() as u8, length: length as u8, bytes }
    }

    #[inline]
    pub fn parts(&self) -> (&[u8], &[u8]) {
        match self {
            Row::Inline { key_length, length, bytes } => {
                bytes[..usize::from(*length)].split_at(usize::from(*key_length))
            }
            Row::Boxed { key_length, bytes } => bytes.split_at(*key_length),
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
