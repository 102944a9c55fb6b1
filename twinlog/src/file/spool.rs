//! Encoded rows in a temporary file, so that memory does not follow the file's size, and so that what is
//! sent is what was checked.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, BufReader, BufWriter, Read, Seek, Write},
};

use twinlog_proto::{content_hash, running_hash};

const BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct Spool {
    type_name: String,
    file: BufWriter<File>,
    rows: u64,
}

/// Reads a spool's rows in order.
pub(crate) struct Replay<'a> {
    file: BufReader<&'a File>,
    seqs: std::ops::RangeInclusive<u64>,
    payload: Vec<u8>,
}

/// The hash of one row, and of all rows up to it.
pub(crate) struct Hashes {
    pub content: u64,
    pub running: u64,
}

impl Spool {
    pub(super) fn new(type_name: &str) -> io::Result<Spool> {
        Ok(Spool {
            type_name: type_name.into(),
            file: BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile()?),
            rows: 0,
        })
    }

    pub(super) fn push(&mut self, payload: &[u8]) -> io::Result<()> {
        self.rows += 1;
        self.file.write_all(&(payload.len() as u32).to_le_bytes())?;
        self.file.write_all(payload)
    }

    pub fn type_name(&self) -> &str {
        &self.type_name
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn replay(&mut self) -> io::Result<Replay<'_>> {
        self.file.rewind()?;
        Ok(Replay {
            file: BufReader::with_capacity(BUFFER_BYTES, self.file.get_ref()),
            seqs: 1..=self.rows,
            payload: Vec::new(),
        })
    }

    /// The hashes at those of the row numbers `seqs` that the spool has.
    pub fn hashes(&mut self, seqs: BTreeSet<u64>) -> io::Result<BTreeMap<u64, Hashes>> {
        let (type_name, last) =
            (self.type_name.clone(), seqs.range(..=self.rows).next_back().copied().unwrap_or(0));
        let (mut rows, mut hashes, mut running) = (self.replay()?, BTreeMap::new(), 0);
        while let Some((seq, payload)) = rows.next()?.filter(|(seq, _)| *seq <= last) {
            let content = content_hash(&type_name, payload);
            running = running_hash(running, content);
            hashes.extend(seqs.contains(&seq).then_some((seq, Hashes { content, running })));
        }
        Ok(hashes)
    }
}

impl Replay<'_> {
    /// The next row's number, from 1, and its encoded message.
    pub fn next(&mut self) -> io::Result<Option<(u64, &[u8])>> {
        let Some(seq) = self.seqs.next() else { return Ok(None) };
        let mut length = [0; 4];
        self.file.read_exact(&mut length)?;
        self.payload.resize(u32::from_le_bytes(length) as usize, 0);
        self.file.read_exact(&mut self.payload)?;
        Ok(Some((seq, &self.payload)))
    }
}
