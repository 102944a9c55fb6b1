//! Where an answer goes.

use serde_json::Value;
use twinlog_proto::Finding;

use crate::Result;

const FINDING_BYTES: usize = 64 << 10;

/// Gathers an answer's lines, and passes them on in pieces.
pub struct Out<'a> {
    lines: Vec<u8>,
    send: &'a mut dyn FnMut(Finding) -> Result<()>,
}

impl<'a> Out<'a> {
    /// An error from `send` ends the answer.
    pub fn new(send: &'a mut dyn FnMut(Finding) -> Result<()>) -> Out<'a> {
        Out { lines: Vec::new(), send }
    }

    pub(crate) fn line(&mut self, value: &Value) -> Result<()> {
        self.write(|lines| serde_json::to_writer(&mut *lines, value).map(|()| lines.push(b'\n')))
    }

    /// Has `write` append whole lines.
    pub(crate) fn write(&mut self, write: impl FnOnce(&mut Vec<u8>) -> serde_json::Result<()>) -> Result<()> {
        write(&mut self.lines).map_err(crate::unreadable)?;
        if self.lines.len() >= FINDING_BYTES { self.flush() } else { Ok(()) }
    }

    pub(crate) fn send(&mut self, finding: Finding) -> Result<()> {
        (self.send)(finding)
    }

    pub(crate) fn columns(&mut self, columns: Vec<String>) -> Result<()> {
        self.send(Finding { columns, ..Finding::default() })
    }

    pub(crate) fn note(&mut self, note: String) -> Result<()> {
        self.flush()?;
        (self.send)(Finding { note, ..Finding::default() })
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        match std::mem::take(&mut self.lines) {
            lines if lines.is_empty() => Ok(()),
            lines => (self.send)(Finding { lines: lines.into(), ..Finding::default() }),
        }
    }
}
