//! Kafka, as librdkafka's mock cluster has it.

use std::time::{Duration, SystemTime};

use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    message::{Header, Headers, OwnedHeaders, OwnedMessage},
    mocking::MockCluster,
    producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer},
};
use rustix::process::Signal;

use super::{Broker, Delivered, Letter, deposit, runtime, sink, source, stories};
use crate::support::{Cluster, PATIENCE, eventually, tls::Certificates};

struct Kafka(MockCluster<'static, DefaultProducerContext>);

impl Kafka {
    fn new(partitions: i32) -> Kafka {
        let mock = MockCluster::new(1).unwrap();
        ["in", "out", "held"].iter().for_each(|topic| mock.create_topic(topic, partitions, 1).unwrap());
        Kafka(mock)
    }

    fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.0.bootstrap_servers());
        config
    }

    fn keys(&self, topic: &str) -> String {
        format!("type = \"kafka\"\nurl = \"kafka://{}\"\ntopic = {topic:?}", self.0.bootstrap_servers())
    }

    /// The records are dated 1970.
    fn publish_to(&self, partition: i32, letters: &[Letter]) {
        let producer: BaseProducer = self.config().set("enable.idempotence", "true").create().unwrap();
        for (kind, body) in letters {
            let headers = OwnedHeaders::new().insert(Header { key: "twinlog-type", value: Some(*kind) });
            producer
                .send(
                    BaseRecord::<(), _>::to("in")
                        .partition(partition)
                        .timestamp(1)
                        .payload(body)
                        .headers(headers),
                )
                .unwrap();
        }
        producer.flush(PATIENCE).unwrap();
    }

    fn consumer(&self, group: &str) -> BaseConsumer {
        self.config().set("group.id", group).set("enable.auto.commit", "false").create().unwrap()
    }

    fn records(&self, topic: &str, partition: i32) -> Vec<OwnedMessage> {
        let (consumer, mut assignment) = (self.consumer("test"), TopicPartitionList::new());
        assignment.add_partition_offset(topic, partition, Offset::Beginning).unwrap();
        consumer.assign(&assignment).unwrap();
        let (first, end) = consumer.fetch_watermarks(topic, partition, PATIENCE).unwrap();
        (first..end).map(|_| consumer.poll(PATIENCE).unwrap().unwrap().detach()).collect()
    }
}

impl Broker for Kafka {
    fn source(&self) -> String {
        self.keys("in")
    }

    fn sink(&self, to: &str) -> String {
        self.keys(to)
    }

    fn publish(&mut self, letters: &[Letter]) {
        self.publish_to(0, letters);
    }

    fn delivered(&mut self, to: &str) -> Vec<Delivered> {
        let read = |record: &OwnedMessage| {
            let id =
                record.headers().unwrap().iter().find(|header| header.key == "twinlog-id").unwrap().value;
            (
                str::from_utf8(id.unwrap()).unwrap().into(),
                serde_json::from_slice(record.payload().unwrap()).unwrap(),
            )
        };
        self.records(to, 0).iter().map(read).collect()
    }

    fn stop(&mut self) {
        self.0.broker_down(1).unwrap();
    }

    fn start(&mut self) {
        self.0.broker_up(1).unwrap();
    }
}

#[test]
fn bank_data_passes_exactly_through_kills_restarts_and_poison() {
    stories::bank_data_passes_exactly_through_kills_restarts_and_poison(&mut Kafka::new(1));
}

#[test]
fn quarantine_waits_for_the_broker_before_it_acknowledges_upstream() {
    stories::quarantine_waits_for_the_broker_before_it_acknowledges_upstream(&mut Kafka::new(1));
}

#[test]
fn tls_works_and_an_unknown_authority_stops_the_connector() {
    let (mut kafka, certificates, runtime) = (Kafka::new(1), Certificates::new(), runtime());
    let plain = kafka.0.bootstrap_servers();
    let port = certificates.proxy(&runtime, plain.rsplit_once(':').unwrap().1.parse().unwrap());
    let secure =
        |keys: String| keys.replace(&format!("kafka://{plain}"), &format!("kafkas://127.0.0.1:{port}"));
    stories::tls_works_and_an_unknown_authority_stops_the_connector(
        &mut kafka,
        &secure,
        &certificates.setting(),
    );
}

#[test]
fn partitions_go_on_by_themselves_and_keys_and_times_are_as_other_clients_expect() {
    let kafka = Kafka::new(3);
    let tables = source("in", &(kafka.source() + "\npartitions = [0, 2]"))
        + &sink("out", "postings", &(kafka.sink("out") + "\nkey = \"to\""));
    let mut cluster = Cluster::start("--on-failure stop-source", &tables);
    kafka.publish_to(0, &[deposit(21, 1), super::transfer(21, 2, 1, "drill:flaky:1"), deposit(21, 10)]);
    eventually("a partition has stopped", || {
        (cluster.status()["stopped_sources"][0]["name"] == "in.0").then_some(())
    });
    (1..3).for_each(|partition| kafka.publish_to(partition, &[deposit(21, 100 * i64::from(partition))]));
    cluster.wait_for_count("committed", 2);
    cluster.fail_over();
    cluster.run("resume --source in.0").ok();
    cluster.wait_for_count("committed", 4);
    ["in", "out"].iter().for_each(|name| cluster.caught_up(name));
    assert_eq!(cluster.balances(""), [(2, 1), (21, 210)].into());

    // Java's murmur2 of "21" is -973932308, which is partition 0 of 3.
    let records = kafka.records("out", 0);
    assert_eq!(records.iter().filter(|record| record.key() == Some(b"21")).count(), 3);
    let sent_at = Duration::from_millis(records[0].timestamp().to_millis().unwrap() as u64);
    assert!(SystemTime::UNIX_EPOCH.elapsed().unwrap() < sent_at + 10 * PATIENCE);
    let (group, mut partitions) = (kafka.consumer("twinlog-in"), TopicPartitionList::new());
    partitions.add_partition("in", 0);
    let committed = || group.committed_offsets(partitions.clone(), PATIENCE).unwrap().elements()[0].offset();
    eventually("the group's offset has followed", || (committed() == Offset::Offset(3)).then_some(()));
}

#[test]
fn a_topic_that_has_lost_records_or_is_made_anew_stops_the_source() {
    let mut kafka = Kafka::new(1);
    let mut cluster = Cluster::start("--data-nodes 1", &source("in", &kafka.source()));
    kafka.publish(&[deposit(1, 1), deposit(1, 2)]);
    cluster.wait_for_count("committed", 2);

    // Another topic of the same name, with other records at the same offsets.
    cluster.kill_all();
    let (mut other, settings) =
        (Kafka::new(1), std::fs::read_to_string(cluster.path("twinlog.toml")).unwrap());
    cluster.write("twinlog.toml", settings.replace(&kafka.source(), &other.source()));
    other.publish(&vec![deposit(2, 1); 3]);
    cluster.start_all();
    cluster.connector_is("in", "stopped", "record 1 in partition 0 of in is not the one that was taken");
    cluster.run("resume --connector in --from 0").ok();
    cluster.wait_for_count("committed", 5);

    // The mock keeps 5 MB of a partition.
    cluster.kill_all();
    other
        .publish(&vec![("Deposit", format!("{}{{\"account\": 3, \"amount\": 1}}", " ".repeat(500_000))); 15]);
    let first = other.records("in", 0)[0].offset();
    cluster.start_all();
    cluster.connector_is("in", "stopped", &format!("has removed 3 to {} unread", first - 1));
    assert_eq!(cluster.balances(""), [(1, 3), (2, 3)].into());
}

#[test]
fn a_node_ends_without_waiting_for_a_broker_that_is_away() {
    let mut kafka = Kafka::new(1);
    let mut cluster =
        Cluster::start("", &(source("in", &kafka.source()) + &sink("out", "postings", &kafka.sink("out"))));
    kafka.publish(&[deposit(1, 1)]);
    cluster.wait_for_count("committed", 1);
    kafka.0.broker_round_trip_time(1, 10 * PATIENCE).unwrap();
    cluster.deposit(1, 1);
    let (primary, backup) = cluster.pair();
    cluster.signal(&primary, Signal::TERM);
    assert_eq!(cluster.exit_code(&primary), Some(0));
    assert_eq!(cluster.wait_for("degraded")["primary"], backup);
}
