//! One RabbitMQ server with quorum queues.

use std::{os::unix::process::CommandExt, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties,
    options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};

use super::{Broker, ID, TYPE};
use crate::{Options, site::Site};

pub struct Rabbit {
    channel: Channel,
    _connection: Connection,
    _site: Site,
    url: String,
}

fn table(fields: &[(&str, &str)]) -> FieldTable {
    let mut table = FieldTable::default();
    for (key, value) in fields {
        table.insert((*key).into(), AMQPValue::LongString((*value).into()));
    }
    table
}

impl Broker for Rabbit {
    const NAME: &str = "RabbitMQ";
    const MESSAGES: u64 = 100_000;

    async fn start(options: &Options) -> Result<Rabbit> {
        let (mut site, port) = (Site::new()?, options.base_port + 10);
        let mut server =
            site.command(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/rabbitmq"), "")?;
        site.servers.push(server.arg(&options.peers).arg(port.to_string()).process_group(0).spawn()?);
        site.ending = rustix::process::Signal::TERM;
        let url = format!("amqp://127.0.0.1:{port}");
        let connection = site
            .until(async || Ok(Connection::connect(&url, ConnectionProperties::default()).await?))
            .await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        channel.basic_qos(2000, Default::default()).await?;
        Ok(Rabbit { channel, _connection: connection, _site: site, url })
    }

    async fn create(&self, place: &str) -> Result<()> {
        let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
        self.channel.queue_declare(place.into(), durable, table(&[("x-queue-type", "quorum")])).await?;
        Ok(())
    }

    async fn publish(&self, place: &str, bodies: &[Vec<u8>]) -> Result<()> {
        let publish = async |(number, body): (usize, &Vec<u8>)| {
            let (id, options) =
                (format!("{ID}{number}"), BasicPublishOptions { mandatory: true, immediate: false });
            let properties =
                BasicProperties::default().with_delivery_mode(2).with_content_type("application/json".into());
            let properties =
                properties.with_headers(table(&[("twinlog-id", &id), TYPE])).with_message_id(id.into());
            let sent = self.channel.basic_publish("".into(), place.into(), options, body, properties).await?;
            ensure!(sent.await?.is_ack(), "a message was refused");
            Ok(())
        };
        stream::iter(bodies).enumerate().map(publish).buffered(2000).try_collect().await
    }

    async fn consume(&self, place: &str) -> Result<Instant> {
        let consumer =
            self.channel.basic_consume(place.into(), "bare".into(), Default::default(), table(&[]));
        let (mut deliveries, mut first) = (consumer.await?, None);
        for number in 1..=Self::MESSAGES {
            let delivery = deliveries.next().await.context("the consumer has ended")??;
            first.get_or_insert_with(Instant::now);
            if number % 250 == 0 {
                delivery.ack(BasicAckOptions { multiple: true }).await?;
            }
        }
        first.context("there were no messages")
    }

    fn keys(&self, place: &str) -> [String; 2] {
        ["queue", "routing_key"]
            .map(|key| format!("type = \"amqp\"\nurl = {:?}\n{key} = {place:?}", self.url))
    }
}
