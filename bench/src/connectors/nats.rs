//! One NATS server with file storage, as it comes.

use std::time::Instant;

use anyhow::{Context as _, Result};
use async_nats::jetstream::{
    self, Context,
    consumer::{AckPolicy, pull},
    message::PublishMessage,
    stream,
};
use futures_util::{StreamExt, TryStreamExt};

use super::{Broker, ID, TYPE};
use crate::{Options, site::Site};

pub struct Nats {
    _site: Site,
    url: String,
    context: Context,
}

impl Broker for Nats {
    const NAME: &str = "NATS";
    const MESSAGES: u64 = 400_000;

    async fn start(options: &Options) -> Result<Nats> {
        let (mut site, port) = (Site::new()?, options.base_port + 10);
        let flags = format!("--jetstream --store_dir . --addr 127.0.0.1 --port {port}");
        site.servers.push(site.command(&options.peers.join("nats-server"), &flags)?.spawn()?);
        let url = format!("nats://127.0.0.1:{port}");
        let context = jetstream::new(site.until(async || Ok(async_nats::connect(&url).await?)).await?);
        Ok(Nats { _site: site, url, context })
    }

    async fn create(&self, place: &str) -> Result<()> {
        self.context
            .create_stream(stream::Config { name: place.into(), ..stream::Config::default() })
            .await?;
        Ok(())
    }

    async fn publish(&self, place: &str, bodies: &[Vec<u8>]) -> Result<()> {
        let sent = futures_util::stream::iter(bodies).enumerate().then(async |(number, body)| {
            let id = format!("{ID}{number}");
            let message =
                PublishMessage::build().message_id(&id).header("twinlog-id", id).header(TYPE.0, TYPE.1);
            self.context.send_publish(place.to_owned(), message.payload(body.clone().into())).await
        });
        Ok(sent.map_ok(IntoFuture::into_future).try_buffered(4096).try_for_each(async |_| Ok(())).await?)
    }

    async fn consume(&self, place: &str) -> Result<Instant> {
        let config = pull::Config {
            durable_name: Some("bare".into()),
            ack_policy: AckPolicy::All,
            max_ack_pending: 1 << 16,
            ..pull::Config::default()
        };
        let consumer = self.context.get_stream(place).await?.create_consumer(config).await?;
        let (mut messages, mut first) =
            (consumer.stream().max_messages_per_batch(8192).messages().await?, None);
        for number in 1..=Self::MESSAGES {
            let message = messages.next().await.context("the consumer has ended")??;
            first.get_or_insert_with(Instant::now);
            if number % 1000 == 0 {
                message.ack().await.map_err(anyhow::Error::from_boxed)?;
            }
        }
        first.context("there were no messages")
    }

    fn keys(&self, place: &str) -> [String; 2] {
        ["stream", "subject"].map(|key| format!("type = \"nats\"\nurl = {:?}\n{key} = {place:?}", self.url))
    }
}
