//! RabbitMQ.

use std::collections::BTreeMap;

use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties,
    options::{BasicGetOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use rustix::process::{Pid, Signal, kill_process};
use tokio::runtime::Runtime;

use super::{Broker, Delivered, Letter, Server, deposit, runtime, sink, source, stories, transfer};
use crate::support::{Cluster, eventually};

struct Rabbit {
    connection: Option<(Channel, Connection)>,
    runtime: Runtime,
    server: Server,
    published: u64,
    delivered: BTreeMap<String, Vec<Delivered>>,
}

impl Rabbit {
    fn new() -> Option<Rabbit> {
        let server = Server::new()?;
        let ([ca, cert, key], port) =
            (["ca", "cert", "key"].map(|name| server.certificates.file(name)), server.ports.base);
        let [ca, cert, key] = [ca, cert, key].map(|file| file.display().to_string());
        server.write(
            "tls.conf",
            &format!(
                "listeners.ssl.1 = 127.0.0.1:{}\nssl_options.cacertfile = {ca}\nssl_options.certfile = {cert}\n\
                 ssl_options.keyfile = {key}\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n",
                port + 1
            ),
        );
        let mut rabbit =
            Rabbit { connection: None, runtime: runtime(), server, published: 0, delivered: BTreeMap::new() };
        rabbit.start();
        let quorum = ("x-queue-type", AMQPValue::LongString("quorum".into()));
        rabbit.declare("in", &[quorum.clone(), ("x-single-active-consumer", AMQPValue::Boolean(true))]);
        ["out", "held"].iter().for_each(|name| rabbit.declare(name, std::slice::from_ref(&quorum)));
        Some(rabbit)
    }

    fn channel(&self) -> &Channel {
        &self.connection.as_ref().unwrap().0
    }

    fn declare(&self, name: &str, arguments: &[(&str, AMQPValue)]) {
        let arguments =
            BTreeMap::from_iter(arguments.iter().map(|(key, value)| ((*key).into(), value.clone())));
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        self.runtime
            .block_on(self.channel().queue_declare(name.into(), durable, FieldTable::from(arguments)))
            .unwrap();
    }

    fn keys(&self) -> String {
        format!("type = \"amqp\"\nurl = \"amqp://guest:guest@127.0.0.1:{}\"", self.server.ports.base)
    }

    fn publish_as(&self, letters: impl IntoIterator<Item = (Option<String>, Letter)>) {
        self.runtime.block_on(async {
            let mut confirmations = Vec::new();
            for (id, (kind, body)) in letters {
                let properties = BasicProperties::default().with_type(kind.into()).with_delivery_mode(2);
                let properties =
                    id.into_iter().fold(properties, |properties, id| properties.with_message_id(id.into()));
                let sent = self.channel().basic_publish(
                    "".into(),
                    "in".into(),
                    Default::default(),
                    body.as_bytes(),
                    properties,
                );
                confirmations.push(sent.await.unwrap());
            }
            for confirmation in confirmations {
                assert!(confirmation.await.unwrap().is_ack());
            }
        });
    }
}

impl Broker for Rabbit {
    fn source(&self) -> String {
        self.keys() + "\nqueue = \"in\""
    }

    fn sink(&self, to: &str) -> String {
        format!("{}\nrouting_key = {to:?}", self.keys())
    }

    fn publish(&mut self, letters: &[Letter]) {
        self.publish_as((self.published..).map(|id| Some(id.to_string())).zip(letters.iter().cloned()));
        self.published += letters.len() as u64;
    }

    fn delivered(&mut self, to: &str) -> Vec<Delivered> {
        let get = || {
            self.runtime
                .block_on(self.channel().basic_get(to.into(), BasicGetOptions { no_ack: true }))
                .unwrap()
        };
        let new = Vec::from_iter(std::iter::from_fn(get).map(|message| {
            (
                message.properties.message_id().as_ref().unwrap().to_string(),
                serde_json::from_slice(&message.data).unwrap(),
            )
        }));
        let all = self.delivered.entry(to.into()).or_default();
        all.extend(new);
        all.clone()
    }

    /// In good order, since a RabbitMQ that is killed may not recover a quorum queue that it has only just made.
    fn stop(&mut self) {
        kill_process(Pid::from_child(&self.server.children[0]), Signal::TERM).unwrap();
        self.server.children[0].wait().unwrap();
        self.server.kill();
    }

    fn start(&mut self) {
        let (port, script) =
            (self.server.ports.base, concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rabbitmq"));
        let mut command = self.server.command(script);
        self.server.run(command.arg(self.server.programs.clone()).arg(port.to_string()), port + 1);
        let connect = async || {
            let connection =
                Connection::connect(&format!("amqp://127.0.0.1:{port}"), ConnectionProperties::default())
                    .await?;
            let channel = connection.create_channel().await?;
            channel.confirm_select(Default::default()).await.map(|()| (channel, connection))
        };
        self.connection = Some(eventually("RabbitMQ has started", || self.runtime.block_on(connect()).ok()));
    }
}

#[test]
fn bank_data_passes_exactly_through_kills_restarts_and_poison() {
    Rabbit::new()
        .iter_mut()
        .for_each(|rabbit| stories::bank_data_passes_exactly_through_kills_restarts_and_poison(rabbit));
}

#[test]
fn quarantine_waits_for_the_broker_before_it_acknowledges_upstream() {
    Rabbit::new()
        .iter_mut()
        .for_each(|rabbit| stories::quarantine_waits_for_the_broker_before_it_acknowledges_upstream(rabbit));
}

#[test]
fn tls_works_and_an_unknown_authority_stops_the_connector() {
    let Some(mut rabbit) = Rabbit::new() else { return };
    let (tls, port) = (rabbit.server.certificates.setting(), rabbit.server.ports.base);
    let secure = |keys: String| {
        keys.replace("amqp://", "amqps://").replace(&format!(":{port}"), &format!(":{}", port + 1))
    };
    stories::tls_works_and_an_unknown_authority_stops_the_connector(&mut rabbit, &secure, &tls);
}

#[test]
fn ids_remove_duplicates_and_nothing_is_dropped_that_has_none_or_that_no_queue_takes() {
    let Some(mut rabbit) = Rabbit::new() else { return };
    let tables = [
        source("in", &rabbit.source()),
        sink("out", "postings", &rabbit.sink("late")),
        source("typo", &rabbit.source().replace("\"in\"", "\"inn\"")),
        source("stranger", &rabbit.source().replace(":guest", ":wrong-horse")),
    ];
    let mut cluster = Cluster::start("", &tables.concat());
    cluster.connector_is("typo", "stopped", "no queue 'inn'");
    cluster.connector_is("stranger", "stopped", "ACCESS_REFUSED");
    let with_id = |id: &str, letter| (Some(id.into()), letter);
    let (long, garbage) = ("x".repeat(255), ("Deposit", "\u{0}not JSON".to_owned()));
    let letters = [with_id("a", deposit(1, 1)), with_id(&long, deposit(1, 10)), with_id("b", garbage)];
    rabbit.publish_as(letters.clone());
    cluster.wait_for_count("refused", 1);
    cluster.fail_over();
    rabbit.publish_as(letters.into_iter().chain([with_id("a", deposit(1, 100)), (None, deposit(1, 1000))]));
    cluster.wait_for_count("refused", 3);
    assert_eq!(cluster.balances(""), [(1, 11)].into());
    let held = cluster.held();
    for (held, cause) in held.iter().zip(["it is no Deposit", "used for another message", "no message_id"]) {
        assert!(held["error"].as_str().unwrap().contains(cause), "{held}");
    }
    cluster.run(&format!("quarantine redrive {}", held[2]["id"].as_str().unwrap())).ok();
    assert_eq!((cluster.balances(""), cluster.read("dead-letters").len()), ([(1, 1011)].into(), 3));

    assert_eq!(cluster.connector_is("out", "reconnecting", "no queue takes")["lag"], 3);
    rabbit.declare("late", &[]);
    cluster.caught_up("out");
    assert_eq!(BTreeMap::from_iter(rabbit.delivered("late")).len(), 3);

    // A halted cluster does not fetch the same messages again and again, which would use up their deliveries.
    rabbit.publish(&[transfer(1, 2, 1, "drill:flaky:2"), deposit(3, 1)]);
    cluster.wait_for("halted");
    let errors = cluster.connector_where("in", "is there", |_| true)["errors"].clone();
    cluster.run("resume").ok();
    cluster.wait_for_count("committed", 5);
    assert_eq!((errors, cluster.balances("")), (0.into(), [(1, 1010), (2, 1), (3, 1)].into()));
}
