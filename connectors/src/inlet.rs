//! From a broker's messages to inputs, and from their commits to acknowledgements.

use std::{borrow::Cow, rc::Rc};

use futures_util::FutureExt;
use prost::Message as _;
use prost_reflect::MessageDescriptor;
use tokio::sync::mpsc;
use twinlog_client::{Bookmark, Client, Codec, Message, Receipt, Relay, Seen};
use twinlog_proto::{Unreadable, system::id_key};

use crate::{Format, Link, Result, fail, link::cluster_error};

/// So many messages may be taken and not yet acknowledged.
const UNSETTLED_MAX: usize = 1 << 16;
/// A larger message cannot even be dead-lettered.
const BODY_BYTES_MAX: usize = 16 << 20;

/// A message from a broker.
#[derive(Default)]
pub struct Incoming<'a> {
    /// Its body.
    pub body: &'a [u8],
    /// The type that it names.
    pub type_name: Option<&'a str>,
    /// Where it stands, if the broker has positions.
    pub at: Bookmark,
    /// Otherwise its id, by which it is known when it comes again.
    pub id: Option<&'a str>,
    /// What is wrong with it, if it is to be dead-lettered instead of being run.
    pub fault: Option<&'a str>,
}

/// Takes one ordered stream of messages into the cluster.
pub struct Inlet<'a, T> {
    link: &'a Link,
    relay: Rc<Relay>,
    codec: Codec,
    pub(crate) format: Format,
    /// The input type that was looked up last, under the name that it was asked for.
    known: Option<(String, MessageDescriptor)>,
    unsettled: mpsc::Sender<(Option<Receipt>, T)>,
}

/// Tells which of an [`Inlet`]'s messages may be acknowledged.
pub struct Settled<'a, T> {
    link: &'a Link,
    unsettled: mpsc::Receiver<(Option<Receipt>, T)>,
    first: Option<(Option<Receipt>, T)>,
}

impl<'a, T> Inlet<'a, T> {
    pub(crate) async fn open(
        link: &'a Link,
        client: &Client,
        source: &str,
    ) -> Result<(Self, Settled<'a, T>)> {
        let relay = Rc::new(client.relay(source).await.map_err(cluster_error)?);
        let (codec, format) = (client.codec().await.map_err(cluster_error)?, link.settings().format);
        let (sender, unsettled) = mpsc::channel(UNSETTLED_MAX);
        let inlet = Inlet { link, relay, codec, format, known: None, unsettled: sender };
        Ok((inlet, Settled { link, unsettled, first: None }))
    }

    /// Where the last connection, on whichever node, has come to.
    pub fn bookmark(&self) -> Option<Bookmark> {
        self.relay.bookmark()
    }

    /// When it was opened. Any later connection has a later transaction.
    pub fn opened_at(&self) -> Seen {
        self.relay.opened_at()
    }

    /// Says that the broker gives up on a message that it has delivered too often. The driver then does not connect
    /// again while messages of this connection are still waiting for the engine.
    pub fn deliveries_are_counted(&self) {
        self.link.counted.borrow_mut().push(self.relay.clone());
    }

    /// Moves the bookmark past positions that hold no message for this source.
    pub async fn reach(&mut self, bookmark: Bookmark) -> Result<()> {
        self.relay = Rc::new(self.relay.reach(bookmark).await.map_err(cluster_error)?);
        Ok(())
    }

    /// Sends a message on as an input. One that cannot be read is dead-lettered.
    pub async fn take(&mut self, message: Incoming<'_>, token: T) -> Result<()> {
        let Incoming { body, at, id, fault, .. } = message;
        if body.len() > BODY_BYTES_MAX {
            self.link.lost(
                format_args!("a message has {} bytes, which is too large to keep", body.len()),
                at.next,
            )?;
            return self.pass_over(token).await;
        }
        let key = id.map(|id| id_key(self.relay.source(), id)).unwrap_or_default();
        let receipt = match (self.read(&message), fault) {
            (Ok((kind, payload)), None) => self.relay.send(kind.full_name(), &key, &payload, at).await,
            (read, _) => {
                let unreadable = match read {
                    Ok((kind, payload)) => {
                        let (r#type, payload) = (kind.full_name().into(), payload.into_owned().into());
                        Unreadable { r#type, payload, reason: fault.unwrap_or_default().into() }
                    }
                    Err(reason) => as_it_came(body, reason),
                };
                self.relay.send(Unreadable::NAME, &key, &unreadable.encode_to_vec(), at).await
            }
        };
        self.queue(receipt.map_err(cluster_error)?, token).await
    }

    /// Has a message acknowledged in its turn, without taking it.
    pub async fn pass_over(&mut self, token: T) -> Result<()> {
        self.queue(None, token).await
    }

    async fn queue(&self, receipt: Option<Receipt>, token: T) -> Result<()> {
        self.unsettled
            .send((receipt, token))
            .await
            .map_err(|_| fail("panic", "nothing takes the acknowledgements"))
    }

    fn read<'b>(
        &mut self,
        message: &Incoming<'b>,
    ) -> std::result::Result<(MessageDescriptor, Cow<'b, [u8]>), String> {
        let name = self.link.settings().input.as_deref().or(message.type_name);
        let name = name.ok_or("the message names no type, and its source has no input")?;
        let kind = match &self.known {
            Some((known, kind)) if known == name => kind.clone(),
            _ => {
                let kind = self.codec.input_type(name).map_err(|why| why.to_string())?;
                self.known.insert((name.into(), kind)).1.clone()
            }
        };
        let payload = match self.format {
            Format::Protobuf => message.body.into(),
            Format::Json => {
                Codec::from_json(&kind, message.body).map_err(|why| format!("it is no {name}: {why}"))?.into()
            }
        };
        Ok((kind, payload))
    }
}

/// Wraps a body so that `quarantine show` prints it as text, or else in Base64.
fn as_it_came(body: &[u8], reason: String) -> Unreadable {
    let wrapper = if str::from_utf8(body).is_ok() { "StringValue" } else { "BytesValue" };
    Unreadable {
        r#type: format!("google.protobuf.{wrapper}"),
        payload: body.to_vec().encode_to_vec().into(),
        reason,
    }
}

impl<T> Settled<'_, T> {
    /// The tokens of the next messages, in order, once each has committed or is safely held. There is at least one.
    pub async fn next(&mut self) -> Result<Vec<T>> {
        let (mut tokens, mut taken) = (Vec::new(), 0);
        while let Some((receipt, token)) = self.front(tokens.is_empty()).await {
            if let Some(mut receipt) = receipt {
                let answer = if tokens.is_empty() {
                    Some((&mut receipt).await)
                } else {
                    (&mut receipt).now_or_never()
                };
                let Some(answer) = answer else {
                    self.first = Some((Some(receipt), token));
                    break;
                };
                answer.map_err(cluster_error)?;
                taken += 1;
            }
            tokens.push(token);
        }
        if tokens.is_empty() {
            return Err(fail("panic", "the inlet has been dropped"));
        }
        self.link.driver.gauge.on_progress(taken);
        Ok(tokens)
    }

    async fn front(&mut self, may_wait: bool) -> Option<(Option<Receipt>, T)> {
        match self.first.take() {
            None if may_wait => self.unsettled.recv().await,
            first => first.or_else(|| self.unsettled.try_recv().ok()),
        }
    }
}
