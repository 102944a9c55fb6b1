//! Kafka.

mod source;

use std::{collections::BTreeMap, convert::Infallible, ops::Deref, sync::Arc, thread, time::Duration};

use rdkafka::{
    ClientConfig, ClientContext,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    consumer::ConsumerContext,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    message::{Header, OwnedHeaders},
    producer::{FutureProducer, FutureRecord, Producer},
};
use serde::Deserialize;
pub(super) use source::Reader;
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::{BuiltInRules, Error, Link, Outgoing, Outlet, Reaction, Result, Sink, async_trait, fail};

pub(super) const SCHEMES: &[&str] = &["kafka", "kafkas"];
const RULES: BuiltInRules = &[("kafka", Reaction::Reconnect)];
const WINDOW: usize = 1 << 15;
const PATIENCE: Duration = Duration::from_secs(10);

/// Settings of librdkafka.
type Properties = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Writer {
    topic: String,
    #[serde(default)]
    properties: Properties,
}

/// Passes on the errors that librdkafka would only log.
struct Reporter(mpsc::UnboundedSender<(KafkaError, String)>);

impl ClientContext for Reporter {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        self.0.send((error, reason.into())).ok();
    }
}

impl ConsumerContext for Reporter {}

/// A client that is dropped on a thread of its own, since that can block for as long as its broker is away.
struct Client<T: Send + Sync + 'static>(Option<Arc<T>>);

impl<T: Send + Sync> Deref for Client<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        self.0.as_ref().expect("it is there until it is dropped")
    }
}

impl<T: Send + Sync> Drop for Client<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        thread::Builder::new().spawn(move || drop(client)).ok();
    }
}

impl<T: Send + Sync> Client<T> {
    /// Makes a call that blocks.
    async fn ask<R: Send + 'static>(
        &self,
        call: impl FnOnce(&T) -> KafkaResult<R> + Send + 'static,
    ) -> Result<R> {
        let client = Arc::clone(self);
        spawn_blocking(move || call(&client)).await?.map_err(|error| classify(&error, ""))
    }
}

fn classify(error: &KafkaError, reason: &str) -> Error {
    let kind = match error.rdkafka_error_code() {
        Some(Code::Authentication | Code::SaslAuthenticationFailed | Code::TopicAuthorizationFailed) => {
            "auth"
        }
        Some(Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed) => "auth",
        Some(Code::SSL) => "tls",
        Some(Code::MessageSizeTooLarge | Code::InvalidMessageSize | Code::MessageBatchTooLarge) => {
            "too-large"
        }
        Some(Code::InvalidRecord | Code::InvalidTopic) => "settings",
        Some(Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownPartition) => "kafka.no-topic",
        Some(Code::BrokerTransportFailure | Code::AllBrokersDown | Code::Resolve) => "io",
        Some(Code::OperationTimedOut | Code::MessageTimedOut) => "io.timed-out",
        Some(_) => "kafka",
        None => "settings",
    };
    match error {
        // The library's own text has the value, which may be a secret.
        KafkaError::ClientConfig(_, why, key, _) => fail(kind, format_args!("property {key}: {why}")),
        _ => fail(kind, format!("{error} {reason}").trim_end()),
    }
}

/// Runs `work` on a new client. Its settings are the `defaults`, the user's `properties`, and then those that are `vital`.
async fn with_client<T: FromClientConfigAndContext<Reporter> + Send + Sync + 'static>(
    link: &Link,
    defaults: &[(&str, &str)],
    properties: &Properties,
    vital: &[(&str, &str)],
    work: impl AsyncFnOnce(&Client<T>) -> Result<Infallible>,
) -> Result<Infallible> {
    let (mut config, uses_tls) = (ClientConfig::new(), link.urls()[0].scheme() == "kafkas");
    let servers = Vec::from_iter(link.urls().iter().map(url::Url::authority)).join(",");
    config
        .set("bootstrap.servers", servers)
        .set("client.id", &link.settings().name)
        .set("socket.keepalive.enable", "true");
    config.set("security.protocol", if uses_tls { "ssl" } else { "plaintext" });
    if let Some((user, password)) = link.login() {
        config.set("security.protocol", if uses_tls { "sasl_ssl" } else { "sasl_plaintext" });
        config.set("sasl.mechanism", "PLAIN").set("sasl.username", user).set("sasl.password", password);
    }
    let tls = link.tls(uses_tls)?;
    for (key, file) in [("ca", &tls.ca), ("certificate", &tls.cert), ("key", &tls.key)] {
        file.as_ref().map(|file| config.set(format!("ssl.{key}.location"), file.to_string_lossy()));
    }
    let owned = |(key, value): &(&str, &str)| (key.to_string(), value.to_string());
    config.extend(defaults.iter().map(owned).chain(properties.clone()).chain(vital.iter().map(owned)));
    config.set("allow.auto.create.topics", "false");

    let (tell, mut errors) = mpsc::unbounded_channel();
    let client = config.create_with_context(Reporter(tell)).map_err(|error| classify(&error, ""))?;
    let client = Client(Some(Arc::new(client)));
    let broken = async {
        while let Some((error, reason)) = errors.recv().await {
            match error.rdkafka_error_code() {
                // One broker of several may be away for long.
                Some(Code::BrokerTransportFailure | Code::Resolve) => {
                    link.tolerate(classify(&error, &reason))?
                }
                _ => return Err(classify(&error, &reason)),
            }
        }
        Err(fail("io", "the client has ended"))
    };
    tokio::select! {
        biased;
        end = broken => end,
        end = work(&client) => end,
    }
}

/// The partitions of a topic that exists.
fn partitions<C: ClientContext>(client: &rdkafka::client::Client<C>, topic: &str) -> KafkaResult<Vec<i32>> {
    let metadata = client.fetch_metadata(Some(topic), PATIENCE)?;
    let topic = metadata.topics().first().ok_or(KafkaError::MetadataFetch(Code::UnknownTopic))?;
    let ids = topic.partitions().iter().map(|partition| partition.id());
    topic.error().map_or_else(|| Ok(ids.collect()), |error| Err(KafkaError::MetadataFetch(error.into())))
}

#[async_trait(?Send)]
impl Sink for Writer {
    async fn write(&self, link: &Link, outlet: &mut Outlet) -> Result<Infallible> {
        // The partitioner is the Java client's.
        let defaults =
            [("partitioner", "murmur2_random"), ("linger.ms", "1"), ("message.timeout.ms", "25000")];
        let vital =
            [("acks", "all"), ("enable.idempotence", "true"), ("delivery.report.only.error", "false")];
        with_client(
            link,
            &defaults,
            &self.properties,
            &vital,
            async |producer: &Client<FutureProducer<Reporter>>| {
                let topic = self.topic.clone();
                producer.ask(move |producer| partitions(producer.client(), &topic)).await?;
                link.connected();
                outlet.pump(WINDOW, async |outgoing| self.produce(producer, &outgoing)).await
            },
        )
        .await
    }

    fn rules(&self) -> BuiltInRules {
        RULES
    }
}

impl Writer {
    fn produce(
        &self,
        producer: &FutureProducer<Reporter>,
        outgoing: &Outgoing,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let (key, body) = (outgoing.key()?, outgoing.body()?);
        let add = |headers: OwnedHeaders, (key, value): &(&str, String)| {
            headers.insert(Header { key, value: Some(value) })
        };
        let headers = outgoing.headers().iter().fold(OwnedHeaders::new_with_capacity(2), add);
        // With no timestamp it gets the time of sending, so that no time in a message makes it expire.
        let record = FutureRecord {
            key: key.as_deref(),
            ..FutureRecord::to(&self.topic).payload(&body[..]).headers(headers)
        };
        let delivery = producer.send_result(record).map_err(|(error, _)| classify(&error, ""))?;
        Ok(async { delivery.await?.map(drop).map_err(|(error, _)| classify(&error, "")) })
    }
}
