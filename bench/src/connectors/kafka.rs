//! librdkafka's mock cluster. It keeps its records in memory, so it is far cheaper than a real broker.

use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    consumer::{Consumer, StreamConsumer},
    message::{Header, OwnedHeaders},
    mocking::MockCluster,
    producer::{DefaultProducerContext, FutureProducer, FutureRecord},
};

use super::{Broker, ID, TYPE};
use crate::Options;

/// It keeps only 5 MB of each.
const PARTITIONS: i32 = 32;

pub struct Kafka(MockCluster<'static, DefaultProducerContext>);

impl Kafka {
    fn config(&self, settings: &[(&str, &str)]) -> ClientConfig {
        let mut config =
            ClientConfig::from_iter(settings.iter().map(|(key, value)| (key.to_string(), value.to_string())));
        config.set("bootstrap.servers", self.0.bootstrap_servers());
        config
    }
}

impl Broker for Kafka {
    const NAME: &str = "Kafka (mock)";
    const MESSAGES: u64 = 1_000_000;

    async fn start(_: &Options) -> Result<Kafka> {
        Ok(Kafka(MockCluster::new(1)?))
    }

    async fn create(&self, place: &str) -> Result<()> {
        Ok(self.0.create_topic(place, PARTITIONS, 1)?)
    }

    async fn publish(&self, place: &str, bodies: &[Vec<u8>]) -> Result<()> {
        let producer: FutureProducer =
            self.config(&[("enable.idempotence", "true"), ("linger.ms", "1")]).create()?;
        let produce = async |(number, body): (usize, &Vec<u8>)| -> Result<()> {
            let headers = OwnedHeaders::new()
                .insert(Header { key: "twinlog-id", value: Some(&format!("{ID}{number}")) });
            let headers = headers.insert(Header { key: TYPE.0, value: Some(TYPE.1) });
            let record = FutureRecord::<(), _>::to(place).payload(body).headers(headers);
            // The inputs are spread evenly, so that no partition drops any.
            let partition = place.ends_with("-in").then_some((number / 1000) as i32 % PARTITIONS);
            let delivery =
                producer.send_result(FutureRecord { partition, ..record }).map_err(|(error, _)| error)?;
            Ok(delivery.await?.map(drop).map_err(|(error, _)| error)?)
        };
        stream::iter(bodies).enumerate().map(produce).buffered(1 << 15).try_collect().await
    }

    async fn consume(&self, place: &str) -> Result<Instant> {
        let settings = [("group.id", "bare"), ("fetch.queue.backoff.ms", "5"), ("fetch.wait.max.ms", "100")];
        let (consumer, mut assignment): (StreamConsumer, _) =
            (self.config(&settings).create()?, TopicPartitionList::new());
        (0..PARTITIONS)
            .try_for_each(|partition| assignment.add_partition_offset(place, partition, Offset::Offset(0)))?;
        consumer.assign(&assignment)?;
        let (mut records, mut first) = (consumer.stream(), None);
        for _ in 0..Self::MESSAGES {
            records.next().await.context("the consumer has ended")??;
            first.get_or_insert_with(Instant::now);
        }
        drop(records);
        // Closing it takes a while, which is not part of the work.
        std::thread::spawn(move || drop(consumer));
        first.context("there were no records")
    }

    fn keys(&self, place: &str) -> [String; 2] {
        [(); 2].map(|()| {
            format!("type = \"kafka\"\nurl = \"kafka://{}\"\ntopic = {place:?}", self.0.bootstrap_servers())
        })
    }
}
