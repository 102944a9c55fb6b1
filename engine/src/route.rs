//! The way of one type of input through the application.

use std::{any::Any, pin::Pin};

use prost::DecodeError;
use twinlog_proto::Message;

use crate::{CallLimits, Result, Tx};

/// A [`Pipeline`], whatever its type.
pub(crate) trait Route: Any + Send + Sync {
    fn input(&self) -> &'static str;

    fn has_handler(&self) -> bool;

    /// Whether senders may send this type. Otherwise only timers do.
    fn is_public(&self) -> bool;

    /// Gives `each` the tables and keys that an input is likely to use, encoded in `buffer`.
    fn keys(&self, payload: &[u8], buffer: &mut Vec<u8>, each: EachKey);

    /// The encoded partition key, if this type has one.
    fn partition_key(&self, payload: &[u8]) -> std::result::Result<Option<Vec<u8>>, DecodeError>;

    /// The limits of its async transform, if it has one.
    fn call_limits(&self) -> Option<CallLimits>;

    /// Begins the async transform. A payload that does not decode stays as it is.
    fn call(&self, payload: &[u8]) -> Calling<Vec<u8>>;

    /// Runs the other steps and the handler. The inner error is for a payload that does not decode.
    fn run(&self, tx: &mut Tx, payload: &[u8], buffers: &mut Buffers) -> Result<Ran>;
}

/// What a run leaves behind.
#[derive(Default)]
pub(crate) struct Buffers {
    pub reply: Vec<u8>,
    /// Whether to keep `current`, which costs an encoding after each transform.
    pub keeps_current: bool,
    /// The input as the last transform left it, if any has run.
    pub current: Option<Vec<u8>>,
}

/// The name of the reply's type, if there is a reply.
pub(crate) type Ran = std::result::Result<Option<&'static str>, DecodeError>;
pub(crate) type Calling<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

type EachKey<'a> = &'a mut dyn FnMut(&'static str, &[u8]);
type Hint<M> = Box<dyn Fn(&M, &mut Vec<u8>, EachKey) + Send + Sync>;
type PartitionKey<M> = Box<dyn Fn(&M) -> Vec<u8> + Send + Sync>;
type Call<M> = Box<dyn Fn(M) -> Calling<M> + Send + Sync>;
type Filter<M> = Box<dyn Fn(&Tx, &M) -> Result<()> + Send + Sync>;
type Transform<M> = Box<dyn Fn(&Tx, &mut M) -> Result<()> + Send + Sync>;
type Handler<M> = Box<dyn Fn(&mut Tx, M, &mut Vec<u8>) -> Result<Option<&'static str>> + Send + Sync>;

pub(crate) enum Step<M> {
    Filter(Filter<M>),
    Transform(Transform<M>),
}

#[derive(Default)]
pub(crate) struct Pipeline<M> {
    pub is_public: bool,
    pub hints: Vec<Hint<M>>,
    pub partition_key: Option<PartitionKey<M>>,
    pub call: Option<(CallLimits, Call<M>)>,
    pub steps: Vec<Step<M>>,
    pub handler: Option<Handler<M>>,
}

impl<M: Message> Route for Pipeline<M> {
    fn input(&self) -> &'static str {
        M::NAME
    }

    fn has_handler(&self) -> bool {
        self.handler.is_some()
    }

    fn is_public(&self) -> bool {
        self.is_public
    }

    fn keys(&self, payload: &[u8], buffer: &mut Vec<u8>, each: EachKey) {
        if !self.hints.is_empty()
            && let Ok(input) = M::decode(payload)
        {
            self.hints.iter().for_each(|hint| hint(&input, buffer, each));
        }
    }

    fn partition_key(&self, payload: &[u8]) -> std::result::Result<Option<Vec<u8>>, DecodeError> {
        M::decode(payload).map(|input| self.partition_key.as_ref().map(|key| key(&input)))
    }

    fn call_limits(&self) -> Option<CallLimits> {
        self.call.as_ref().map(|(limits, _)| *limits)
    }

    fn call(&self, payload: &[u8]) -> Calling<Vec<u8>> {
        let Some(((_, call), input)) = self.call.as_ref().zip(M::decode(payload).ok()) else {
            return Box::pin(std::future::ready(Ok(payload.into())));
        };
        let calling = call(input);
        Box::pin(async move { Ok(calling.await?.encode_to_vec()) })
    }

    fn run(&self, tx: &mut Tx, payload: &[u8], buffers: &mut Buffers) -> Result<Ran> {
        let mut input = match M::decode(payload) {
            Ok(input) => input,
            Err(error) => return Ok(Err(error)),
        };
        for step in &self.steps {
            match step {
                Step::Filter(filter) => filter(tx, &input)?,
                Step::Transform(transform) => {
                    transform(tx, &mut input)?;
                    buffers.current = buffers.keeps_current.then(|| input.encode_to_vec());
                }
            }
        }
        self.handler.as_ref().expect("only routes with a handler are run")(tx, input, &mut buffers.reply)
            .map(Ok)
    }
}
