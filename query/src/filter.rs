//! A Bloom filter of the rows that a block of the log writes. It is stored, so its hash never changes.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// With a block's usual number of writes, all to different rows, it errs for about one row in fifty.
const WORDS: usize = 1 << 14;

pub(crate) struct Filter(Vec<u64>);

/// A row's word, of as many as there may be, and its four bits there.
#[inline(always)]
fn probe(table: u32, key: &[u8]) -> (usize, u64) {
    let hash = xxh3_64_with_seed(key, table.into());
    (hash as usize % WORDS, [32, 38, 44, 50].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63)))
}

impl Filter {
    pub fn new() -> Filter {
        Filter(vec![0; WORDS])
    }

    #[inline]
    pub fn insert(&mut self, table: u32, key: &[u8]) {
        let (word, bits) = probe(table, key);
        self.0[word] |= bits;
    }

    /// Folded in half for as long as that leaves it sparse, so that few rows take little room.
    pub fn into_bytes(mut self) -> Vec<u8> {
        let ones = self.0.iter().map(|word| word.count_ones() as usize).sum::<usize>();
        while self.0.len() > 1 && 8 * ones < 64 * self.0.len() {
            let upper = self.0.split_off(self.0.len() / 2);
            self.0.iter_mut().zip(upper).for_each(|(word, other)| *word |= other);
        }
        self.0.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    pub fn may_have(bytes: &[u8], table: u32, key: &[u8]) -> bool {
        let ((word, bits), (words, _)) = (probe(table, key), bytes.as_chunks());
        word.checked_rem(words.len()).is_none_or(|word| u64::from_le_bytes(words[word]) & bits == bits)
    }
}
