//! Peer frames on a byte stream: a version, a length, a checksum, and the frame.

use std::io::{self, ErrorKind};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;
use tokio_util::codec::{Decoder, Encoder};
use twinlog_proto::{FRAME_BYTES_MAX, PeerFrame};

const VERSION: u8 = 1;
const HEADER_BYTES: usize = 9;
/// The buffer grows by at most this much ahead of the bytes that have really come.
const RESERVE_BYTES_MAX: usize = 2 << 20;
/// A smaller frame is copied out, so that an entry in the cache does not keep a whole buffer alive.
const SHARED_BYTES_MIN: usize = 32 << 10;

pub(crate) struct PeerCodec;

fn invalid(what: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

impl Encoder<PeerFrame> for PeerCodec {
    type Error = io::Error;

    fn encode(&mut self, frame: PeerFrame, out: &mut BytesMut) -> io::Result<()> {
        let (start, length) = (out.len(), frame.encoded_len());
        out.reserve(HEADER_BYTES + length);
        out.put_u8(VERSION);
        out.put_u32_le(u32::try_from(length).map_err(invalid)?);
        out.put_u32_le(0);
        frame.encode_raw(out);
        let (header, body) = out[start..].split_at_mut(HEADER_BYTES);
        header[5..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        Ok(())
    }
}

impl Decoder for PeerCodec {
    type Item = PeerFrame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<PeerFrame>> {
        let Some(mut header) = buffer.get(..HEADER_BYTES) else { return Ok(None) };
        let (version, length, checksum) =
            (header.get_u8(), header.get_u32_le() as usize, header.get_u32_le());
        if version != VERSION || length > FRAME_BYTES_MAX {
            return Err(invalid(format!("a frame of version {version} and {length} bytes")));
        }
        if let Some(missing @ 1..) = (HEADER_BYTES + length).checked_sub(buffer.len()) {
            buffer.reserve(missing.min(RESERVE_BYTES_MAX));
            return Ok(None);
        }
        buffer.advance(HEADER_BYTES);
        let body = buffer.split_to(length);
        if crc32fast::hash(&body) != checksum {
            return Err(invalid("a frame that fails its checksum"));
        }
        let body = if length < SHARED_BYTES_MIN { Bytes::copy_from_slice(&body) } else { body.freeze() };
        PeerFrame::decode(body).map(Some).map_err(invalid)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index};
    use twinlog_proto::{Entry, Mend, peer_frame::Body};

    use super::*;

    fn frame(payload: Vec<u8>) -> PeerFrame {
        let entries = vec![Entry { term: 1, index: 2, payload: payload.into() }];
        PeerFrame {
            from: 1,
            body: Some(Body::Mend(Mend { entries, ..Mend::default() })),
            ..PeerFrame::default()
        }
    }

    fn encoded(frame: &PeerFrame) -> BytesMut {
        let mut bytes = BytesMut::new();
        PeerCodec.encode(frame.clone(), &mut bytes).unwrap();
        bytes
    }

    proptest! {
        #[test]
        fn a_frame_arrives_whole_however_it_is_cut(payload in vec(any::<u8>(), 0..200), cut: Index) {
            let frame = frame(payload);
            let mut buffer = encoded(&frame);
            let rest = buffer.split_off(cut.index(buffer.len()));
            prop_assert_eq!(PeerCodec.decode(&mut buffer).unwrap(), None);
            buffer.extend_from_slice(&rest);
            prop_assert_eq!(PeerCodec.decode(&mut buffer).unwrap(), Some(frame));
        }

        #[test]
        fn a_flipped_bit_gives_no_frame_and_no_large_buffer(payload in vec(any::<u8>(), 0..40), bit: Index) {
            let mut buffer = encoded(&frame(payload));
            let bit = bit.index(8 * buffer.len());
            buffer[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(!matches!(PeerCodec.decode(&mut buffer), Ok(Some(_))));
            prop_assert!(buffer.capacity() <= 2 * RESERVE_BYTES_MAX);
        }
    }
}
