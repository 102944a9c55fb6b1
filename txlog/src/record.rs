//! The one framing of every file: a checksummed header, then a checksummed payload.

use std::io;

use bytes::{Buf, BufMut, Bytes};
use twinlog_proto::{Bug, NUMBER_MAX, planted};

use crate::Disk;

/// The format version, and the first byte of every record.
pub const VERSION: u8 = 1;
pub const HEADER_BYTES: u64 = 37;

/// A record's header. The manifest and the snapshot use `index` as a counter, and leave the others 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Header {
    pub index: u64,
    pub term: u64,
    /// The entries up to this index were synced when this one was written.
    pub synced: u64,
    pub length: u32,
    payload_checksum: u32,
}

impl Header {
    pub fn new(index: u64, term: u64, synced: u64, payload: &[u8]) -> Header {
        let length = u32::try_from(payload.len()).expect("payloads are far below 4 GiB");
        Header { index, term, synced, length, payload_checksum: crc32fast::hash(payload) }
    }

    /// The size of the whole record.
    pub fn record_bytes(&self) -> u64 {
        HEADER_BYTES + u64::from(self.length)
    }

    pub fn encode(&self, salt: u64) -> [u8; HEADER_BYTES as usize] {
        let mut bytes = [0; HEADER_BYTES as usize];
        let mut out = bytes.as_mut_slice();
        out.put_u8(VERSION);
        out.put_u64_le(self.index);
        out.put_u64_le(self.term);
        out.put_u64_le(self.synced);
        out.put_u32_le(self.length);
        out.put_u32_le(self.payload_checksum);
        let (fields, checksum) = bytes.split_last_chunk_mut().expect("the header ends in a checksum");
        *checksum = header_checksum(fields, salt);
        bytes
    }

    /// The header that `bytes` starts with, if it is whole and sound.
    pub fn decode(bytes: &[u8], salt: u64) -> Option<Header> {
        let (mut fields, checksum) = bytes.get(..HEADER_BYTES as usize)?.split_last_chunk()?;
        if fields[0] != VERSION || *checksum != header_checksum(fields, salt) {
            return None;
        }
        fields.advance(1);
        let header = Header {
            index: fields.get_u64_le(),
            term: fields.get_u64_le(),
            synced: fields.get_u64_le(),
            length: fields.get_u32_le(),
            payload_checksum: fields.get_u32_le(),
        };
        (header.index.max(header.term).max(header.synced) < NUMBER_MAX).then_some(header)
    }
}

fn header_checksum(fields: &[u8], salt: u64) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial((salt ^ salt >> 32) as u32);
    hasher.update(fields);
    hasher.finalize().to_le_bytes()
}

/// The record that `bytes` starts with, if it is whole and sound.
pub fn decode(bytes: &Bytes, salt: u64) -> Option<(Header, Bytes)> {
    let header = Header::decode(bytes, salt)?;
    let payload = bytes.get(HEADER_BYTES as usize..header.record_bytes() as usize)?;
    let sound = crc32fast::hash(payload) == header.payload_checksum || planted(Bug::UncheckedPayload);
    sound.then(|| (header, bytes.slice_ref(payload)))
}

/// Reads the record at `offset` of a file that has no salt.
pub fn read(disk: &mut impl Disk, file: &str, offset: u64) -> io::Result<Option<(Header, Bytes)>> {
    let Some(header) = Header::decode(&disk.read(file, offset, HEADER_BYTES)?, 0) else { return Ok(None) };
    Ok(decode(&disk.read(file, offset, header.record_bytes())?.into(), 0))
}

/// Writes a record at `offset` of a file that has no salt, and returns its size.
pub fn write(disk: &mut impl Disk, file: &str, offset: u64, counter: u64, payload: &[u8]) -> io::Result<u64> {
    let header = Header::new(counter, 0, 0, payload);
    disk.write(file, offset, &[&header.encode(0), payload])?;
    Ok(header.record_bytes())
}
