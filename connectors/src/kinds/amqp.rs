//! RabbitMQ, by AMQP 0-9-1.

use std::{convert::Infallible, fs, time::Duration};

use futures_util::StreamExt;
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, ErrorKind, Event,
    options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions},
    tcp::{OwnedIdentity, OwnedTLSConfig},
    types::{AMQPValue, FieldTable, ShortString},
    uri::{AMQPScheme, AMQPUri, AMQPUserInfo},
};
use serde::Deserialize;
use tokio::time::sleep;

use crate::{
    BuiltInRules, Error, Incoming, Inlet, Link, Outgoing, Outlet, Reaction, Result, Sink, Source,
    TYPE_HEADER, async_trait, fail, link::patiently,
};

pub(super) const SCHEMES: &[&str] = &["amqp", "amqps"];
const RULES: BuiltInRules = &[("amqp", Reaction::Reconnect)];
/// A quorum queue gives no consumer more.
const PREFETCH: u16 = 2000;
const WINDOW: usize = 2000;
const HEARTBEAT_SECONDS: u16 = 10;
const LAG_EVERY: Duration = Duration::from_secs(1);
const PERSISTENT: u8 = 2;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Queue {
    queue: String,
    /// Take messages without an id too, although one that is delivered again then takes effect again.
    #[serde(default)]
    at_least_once: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Exchange {
    /// The default exchange routes to the queue that is named like the routing key.
    #[serde(default)]
    exchange: String,
    /// A message's key is added as one more word.
    #[serde(default)]
    routing_key: String,
}

fn classify(error: lapin::Error) -> Error {
    let kind = match error.kind() {
        ErrorKind::ProtocolError(error) => match (error.get_id(), error.get_message().as_str()) {
            (403 | 530, _) => "auth",
            (406, why) if why.contains("message size") => "too-large",
            // A queue whose node is down, and a delivery that has waited for too long.
            (404, why) if why.contains("is down") || why.contains("stopped") || why.contains("timeout") => {
                "amqp"
            }
            (406, why) if why.contains("timed out") => "amqp",
            (404..=406, _) => "settings",
            _ => "amqp",
        },
        ErrorKind::AuthProviderError(_) => "auth",
        _ => "io",
    };
    match error.kind() {
        ErrorKind::IOError(cause) => fail(kind, &error).caused_by(std::io::Error::from(cause.kind())),
        _ => fail(kind, error),
    }
}

fn short(text: impl Into<String>) -> Result<ShortString> {
    ShortString::try_new(text).map_err(|_| fail("too-large", "a name or a routing key has at most 255 bytes"))
}

/// Runs `work` on a channel of a new connection, until either fails.
async fn with_channel(
    link: &Link,
    work: impl AsyncFnOnce(&Channel) -> Result<Infallible>,
) -> Result<Infallible> {
    let mut connection = Err(fail("settings", "there is no url"));
    for url in link.urls() {
        if connection.is_err() {
            connection = patiently(connect(link, url.as_str())).await;
        }
    }
    let connection = connection?;
    let mut events = connection.events_listener();
    let channel = patiently(async { connection.create_channel().await.map_err(classify) }).await?;
    let broken = async {
        loop {
            match events.next().await {
                Some(Event::Error(error)) => break classify(error),
                None => break fail("io", "the connection has closed"),
                Some(_) => {}
            }
        }
    };
    tokio::select! {
        biased;
        error = broken => Err(error),
        end = work(&channel) => end,
    }
}

async fn connect(link: &Link, url: &str) -> Result<Connection> {
    let mut uri: AMQPUri = url.parse().map_err(|why| fail("settings", why))?;
    if let Some((username, password)) = link.login() {
        uri.authority.userinfo = AMQPUserInfo { username, password };
    }
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    let files = link.tls(uri.scheme == AMQPScheme::AMQPS)?;
    let identity = match files.cert.as_ref().zip(files.key.as_ref()) {
        Some((cert, key)) => Some(OwnedIdentity::PKCS8 { pem: fs::read(cert)?, key: fs::read(key)? }),
        None => None,
    };
    let tls = OwnedTLSConfig { identity, cert_chain: files.ca.as_ref().map(fs::read_to_string).transpose()? };
    let properties =
        ConnectionProperties::default().with_connection_name(link.settings().name.as_str().into());
    Connection::connect_uri_with_config(uri, properties, tls, lapin::runtime::default_runtime()?)
        .await
        .map_err(classify)
}

#[async_trait(?Send)]
impl Source for Queue {
    async fn read(&self, link: &Link) -> Result<Infallible> {
        let (inlet, mut settled) = link.inlet(None).await?;
        inlet.deliveries_are_counted();
        with_channel(link, async |channel| {
            let acknowledging = async {
                loop {
                    let last = settled.next().await?.pop().unwrap_or_default();
                    channel.basic_ack(last, BasicAckOptions { multiple: true }).await.map_err(classify)?;
                }
            };
            tokio::select! {
                end = self.consume(link, channel, inlet) => end,
                end = acknowledging => end,
                end = self.watch_lag(link, channel) => end,
            }
        })
        .await
    }

    fn rules(&self) -> BuiltInRules {
        RULES
    }
}

impl Queue {
    async fn consume(&self, link: &Link, channel: &Channel, mut inlet: Inlet<'_, u64>) -> Result<Infallible> {
        channel.basic_qos(PREFETCH, Default::default()).await.map_err(classify)?;
        let consume = channel.basic_consume(
            short(&self.queue)?,
            short(&link.settings().name)?,
            Default::default(),
            FieldTable::default(),
        );
        let mut deliveries = consume.await.map_err(classify)?;
        link.connected();
        while let Some(delivery) = deliveries.next().await.transpose().map_err(classify)? {
            let properties = &delivery.properties;
            let id = properties.message_id().as_ref().map(ShortString::as_str).filter(|id| !id.is_empty());
            let header = properties
                .headers()
                .as_ref()
                .and_then(|headers| headers.inner().get(TYPE_HEADER)?.as_long_string());
            let type_name = header.and_then(|name| str::from_utf8(name.as_bytes()).ok());
            let type_name = type_name.or(properties.kind().as_ref().map(ShortString::as_str));
            let fault = (id.is_none() && !self.at_least_once).then_some(
                "it has no message_id, so it could take effect twice; give it one, or set at_least_once",
            );
            let incoming = Incoming { body: &delivery.data, type_name, id, fault, ..Incoming::default() };
            inlet.take(incoming, delivery.delivery_tag).await?;
        }
        Err(fail("amqp.cancelled", "the broker has cancelled the consumer"))
    }

    async fn watch_lag(&self, link: &Link, channel: &Channel) -> Result<Infallible> {
        loop {
            let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
            let queue = channel.queue_declare(short(&self.queue)?, passive, FieldTable::default()).await;
            link.set_lag(queue.map_err(classify)?.message_count().into());
            sleep(LAG_EVERY).await;
        }
    }
}

#[async_trait(?Send)]
impl Sink for Exchange {
    async fn write(&self, link: &Link, outlet: &mut Outlet) -> Result<Infallible> {
        with_channel(link, async |channel| {
            channel.confirm_select(Default::default()).await.map_err(classify)?;
            link.connected();
            outlet.pump(WINDOW, async |outgoing| self.publish(channel, &outgoing)).await
        })
        .await
    }

    fn rules(&self) -> BuiltInRules {
        RULES
    }
}

impl Exchange {
    fn publish<'a>(
        &self,
        channel: &'a Channel,
        outgoing: &Outgoing,
    ) -> Result<impl Future<Output = Result<()>> + use<'a>> {
        let words = [Some(self.routing_key.clone()).filter(|word| !word.is_empty()), outgoing.plain_key()?];
        let routing_key = short(Vec::from_iter(words.into_iter().flatten()).join("."))?;
        let mut headers = FieldTable::default();
        for (name, value) in outgoing.headers() {
            headers.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        let properties = BasicProperties::default()
            .with_message_id(short(outgoing.id())?)
            .with_content_type(outgoing.content_type().into())
            .with_delivery_mode(PERSISTENT)
            .with_headers(headers);
        let (exchange, body) = (short(&self.exchange)?, outgoing.body()?);
        Ok(async move {
            // Without `mandatory`, a message that no queue takes would be confirmed and dropped.
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            let sent = channel.basic_publish(exchange, routing_key, options, &body, properties).await;
            match sent.map_err(classify)?.await.map_err(classify)? {
                Confirmation::Ack(None) => Ok(()),
                Confirmation::Ack(Some(_)) => Err(fail("amqp.unroutable", "no queue takes the message")),
                _ => Err(fail("amqp.nack", "a queue has refused the message")),
            }
        })
    }
}
