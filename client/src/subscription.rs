//! Reading a channel.

use std::time::Duration;

use tonic::Streaming;
use twinlog_proto::{Delivery, DenialKind, Seen};

use crate::{
    Client, Output, Result,
    core::Inbox,
    route::{Route, Rpc},
};

/// One channel's outputs, in order and each once, through any failover.
///
/// It connects at the first call of [`next`](Self::next), so set it up before that.
pub struct Subscription {
    client: Client,
    route: Route,
    timeout: Duration,
    inbox: Inbox,
    stream: Option<Streaming<Delivery>>,
}

impl Subscription {
    pub(crate) fn new(client: &Client, channel: &str) -> Subscription {
        Subscription {
            client: client.clone(),
            route: client.route(),
            timeout: client.timeout,
            inbox: Inbox::new(channel),
            stream: None,
        }
    }

    /// Reads as a durable consumer: from just after what it has [acknowledged](Self::acknowledge). The log
    /// keeps all that the consumer has not.
    pub fn consumer(mut self, name: &str) -> Subscription {
        self.inbox.request.consumer = name.into();
        self
    }

    /// Starts at this number, instead of the oldest kept or the consumer's cursor.
    pub fn from(mut self, seq: u64) -> Subscription {
        self.inbox.request.from_seq = seq;
        self
    }

    /// Fails unless what an earlier reader has [seen](Output::seen) is still part of the cluster's history.
    pub fn having_seen(mut self, seen: Seen) -> Subscription {
        self.inbox.request.seen = Some(seen);
        self
    }

    /// Ends at the channel's present end, instead of waiting for more.
    pub fn until_end(mut self) -> Subscription {
        self.inbox.request.follow = false;
        self
    }

    /// Turns the duplicate check off. After a failover, a consumer then sees again what it has not
    /// acknowledged.
    pub fn keep_duplicates(mut self) -> Subscription {
        self.inbox.keeps_duplicates = true;
        self
    }

    /// How many outputs have been delivered more than once.
    pub fn duplicates(&self) -> u64 {
        self.inbox.duplicates
    }

    /// The next output that has already arrived.
    pub fn try_next(&mut self) -> Result<Option<Output>> {
        self.inbox.pop()
    }

    /// The next output, or `None` at the end that [`until_end`](Self::until_end) asked for.
    ///
    /// It can be cancelled, and called again after an [`Unanswered`](crate::Error::Unanswered) error,
    /// without losing anything.
    pub async fn next(&mut self) -> Result<Option<Output>> {
        loop {
            if let Some(output) = self.inbox.pop()? {
                return Ok(Some(output));
            }
            // Boxed, or every call would set up and move the large future that waiting needs.
            if !Box::pin(self.receive()).await? {
                return Ok(None);
            }
        }
    }

    /// Waits for a delivery or a connection. Returns false at the end.
    async fn receive(&mut self) -> Result<bool> {
        let Some(stream) = &mut self.stream else { return self.connect().await.map(|()| true) };
        match self.route.unless_superseded(async { Ok(stream.message().await?) }).await {
            Ok(Some(delivery)) => self.inbox.on_delivery(delivery),
            Ok(None) if !self.inbox.request.follow => return Ok(false),
            Ok(None) => self.stream = None,
            Err(denial) => {
                self.stream = None;
                if !self.inbox.may_retry(&denial) {
                    return Err(denial.into());
                }
            }
        }
        Ok(true)
    }

    /// Connects now, so that a wrong channel shows and a new consumer exists before any output is awaited.
    pub async fn connect(&mut self) -> Result<()> {
        let request = self.inbox.reconnect();
        let subscribe = |mut rpc: Rpc| {
            let request = request.clone();
            async move {
                let mut stream = rpc.subscribe(request).await?.into_inner();
                let first = stream
                    .message()
                    .await?
                    .ok_or(DenialKind::Unavailable.because("the primary ended the stream"))?;
                Ok((stream, first))
            }
        };
        let (stream, first) = self.route.call(self.timeout, subscribe).await?;
        self.route.on_progress();
        self.inbox.on_delivery(first);
        self.stream = Some(stream);
        Ok(())
    }

    /// Moves the consumer's cursor past `output` and all before it. It takes a commit, so under load
    /// acknowledge one output in many.
    pub async fn acknowledge(&mut self, output: &Output) -> Result<()> {
        self.client.move_cursor(self.inbox.acknowledge(output)).await
    }
}
