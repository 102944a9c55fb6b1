//! The inputs of one request.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use twinlog_proto::{
    Bookmark, Denial, DenialKind, Inputs,
    packed::{Input, Packed},
};

use crate::{batch::Interruption, calls::Awaited};

const TYPES_MAX: usize = 1024;
const INPUTS_MAX: usize = 1 << 16;

/// A request that is known to be well-formed.
pub(crate) struct Frame {
    pub confirmed: u64,
    pub types: Vec<String>,
    pub unread: Unread,
    /// From a relay: one for each input.
    pub bookmarks: Vec<Bookmark>,
    pub called: Called,
    /// Whether the calls for all its inputs have been asked for.
    pub has_called: bool,
}

/// The inputs that are yet to be taken.
pub(crate) struct Unread {
    pub seq: u64,
    pub rest: Bytes,
}

/// The calls that inputs wait for, in the order of the inputs' numbers. A load has many.
#[derive(Default)]
pub(crate) struct Called(VecDeque<(u64, Vec<Awaited>)>);

impl Frame {
    pub fn new(Inputs { first_seq, confirmed, types, inputs, bookmarks }: Inputs) -> Result<Frame, Denial> {
        let is_sound = |(place, input): (usize, Result<Input, _>)| {
            place < INPUTS_MAX && input.is_ok_and(|input| (input.type_id as usize) < types.len())
        };
        if types.len() > TYPES_MAX || !Input::all(&inputs).enumerate().all(is_sound) {
            return Err(DenialKind::Invalid
                .because(format!("the packed inputs are malformed, or more than {INPUTS_MAX}")));
        }
        if !(1..twinlog_proto::NUMBER_MAX).contains(&first_seq) {
            return Err(DenialKind::Invalid.because("inputs are numbered from 1"));
        }
        let numbered = (first_seq..).zip(Bookmark::all(&bookmarks)).take(INPUTS_MAX);
        let bookmarks = numbered.map(|(seq, bookmark)| bookmark.map(|bookmark| Bookmark { seq, ..bookmark }));
        let malformed = |_| DenialKind::Invalid.because("the packed bookmarks are malformed");
        Ok(Frame {
            bookmarks: bookmarks.collect::<Result<_, _>>().map_err(malformed)?,
            confirmed,
            types,
            unread: Unread { seq: first_seq, rest: inputs },
            called: Called::default(),
            has_called: false,
        })
    }

    /// Whether its next input waits for no call.
    pub fn is_ready(&self) -> bool {
        self.called.0.front().is_none_or(|(seq, calls)| *seq != self.unread.seq || are_ready(calls))
    }
}

impl Unread {
    /// Offers the inputs to `take`, until it returns false. With each come its number, and the packed inputs
    /// from it on.
    #[inline]
    pub fn take_while(
        &mut self,
        mut take: impl FnMut(u64, Input, &[u8]) -> Result<bool, Interruption>,
    ) -> Result<(), Interruption> {
        let (mut rest, mut taken) = (&self.rest[..], 0);
        let mut result = Ok(());
        while let Ok(input) = Input::unpack(&mut rest) {
            match take(self.seq, input, &self.rest[taken..]) {
                Ok(true) => (self.seq, taken) = (self.seq + 1, self.rest.len() - rest.len()),
                other => {
                    result = other.map(drop);
                    break;
                }
            }
        }
        self.rest.advance(taken);
        result
    }
}

impl Called {
    pub fn reaches(&self, seq: u64) -> bool {
        self.0.back().is_some_and(|(last, _)| *last >= seq)
    }

    pub fn push(&mut self, seq: u64, calls: Vec<Awaited>) {
        self.0.extend((!calls.is_empty()).then_some((seq, calls)));
    }

    /// The results for an input, once they are all there. If no calls were made ahead for it, `call` makes them.
    pub fn take(
        &mut self,
        seq: u64,
        call: impl FnOnce() -> Vec<Awaited>,
    ) -> Result<Vec<Awaited>, Interruption> {
        while self.0.pop_front_if(|(earlier, _)| *earlier < seq).is_some() {}
        let calls = self.0.pop_front_if(|(next, _)| *next == seq).map_or_else(call, |(_, calls)| calls);
        if are_ready(&calls) {
            return Ok(calls);
        }
        self.0.push_front((seq, calls));
        Err(Interruption::Wait)
    }
}

fn are_ready(calls: &[Awaited]) -> bool {
    calls.iter().rev().all(Awaited::is_ready)
}
