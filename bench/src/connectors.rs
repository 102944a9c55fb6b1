//! Each connector beside a bare client of its broker, which moves the same messages with the same acknowledgements.

mod amqp;
mod kafka;
mod nats;
mod webhook;

use std::{fs, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use twinlog::{Config, client::Client, prost::Message};
use twinlog_examples::ledger::{Deposit, Posted};

use crate::{ACCOUNTS, Options, site::Site};

/// As long as an output's.
const ID: &str = "0123456789abcdef-postings-";
const TYPE: (&str, &str) = ("twinlog-type", "ledger.Posted");
const ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Protobuf,
    Json,
}

/// A server, and its bare client. Each `place` is a queue, stream or topic that has not been used before.
trait Broker: Sized {
    const NAME: &str;
    const MESSAGES: u64;
    const HAS_SOURCE: bool = true;

    async fn start(options: &Options) -> Result<Self>;
    async fn create(&self, place: &str) -> Result<()>;
    /// Returns once all are confirmed.
    async fn publish(&self, place: &str, bodies: &[Vec<u8>]) -> Result<()>;
    /// Receives and acknowledges all, and returns when the first had come.
    async fn consume(&self, place: &str) -> Result<Instant>;
    /// The keys of a source, and of a sink.
    fn keys(&self, place: &str) -> [String; 2];
}

fn deposits(count: u64) -> impl Iterator<Item = Deposit> {
    (0..count).map(|number| Deposit { account: 1 + number % ACCOUNTS, amount: 1 + number as i64 % 1000 })
}

fn bodies(count: u64, format: Format, as_outputs: bool) -> Vec<Vec<u8>> {
    let body = |Deposit { account, amount }| match (format, as_outputs) {
        (Format::Protobuf, false) => Deposit { account, amount }.encode_to_vec(),
        (Format::Protobuf, true) => Posted { from: 0, to: account, amount }.encode_to_vec(),
        (Format::Json, false) => format!(r#"{{"account":{account},"amount":{amount}}}"#).into(),
        (Format::Json, true) => format!(r#"{{"from":"0","to":"{account}","amount":"{amount}"}}"#).into(),
    };
    deposits(count).map(body).collect()
}

/// A pair and a witness.
struct Pair {
    site: Site,
    client: Client,
}

impl Pair {
    /// Starts with so many postings in its log, and then with the connector in `table`.
    async fn start(options: &Options, port: u16, postings: u64, table: &str) -> Result<Pair> {
        let mut site = Site::new()?;
        site.run(site.command(&options.twinlog, &format!("init . --base-port {port}"))?)?;
        let client = Client::new(Config::load(site.folder.path())?.nodes.iter().map(|node| node.url()))?;
        site.ending = rustix::process::Signal::TERM;
        site.servers.push(site.command(&options.twinlog, "up")?.spawn()?);
        let producer = client.producer("before").await?;
        for deposit in deposits(postings) {
            producer.send(&deposit).await?;
        }
        producer.close().await?;
        site.signal(0, site.ending)?;
        site.servers.remove(0).wait()?;
        let file = site.folder.path().join(Config::FILE);
        fs::write(&file, fs::read_to_string(&file)? + table)?;
        site.servers.push(site.command(&options.twinlog, "up")?.spawn()?);
        site.run(site.command(&options.twinlog, "status --wait protected")?)?;
        Ok(Pair { site, client })
    }

    /// How many messages a second its connector moves, from its first to its last.
    async fn rate(&self, count: u64) -> Result<f64> {
        let mut first = None;
        let moved = self.site.until(async || {
            let connectors =
                self.client.statuses().await.into_iter().flatten().flat_map(|status| status.connectors);
            let moved: u64 = connectors.map(|connector| connector.messages).sum();
            first = first.or((moved > 0).then(|| (Instant::now(), moved)));
            if moved < count { bail!("{moved} of {count} have been moved") } else { Ok(moved) }
        });
        ensure!(moved.await? == count, "more were moved than there are");
        let (since, before) = first.context("nothing was moved")?;
        ensure!(before < count / 2, "most had been moved before the clock started");
        Ok((count - before) as f64 / since.elapsed().as_secs_f64())
    }

    async fn audit(&self, count: u64) -> Result<()> {
        let accounts = self.client.table::<u64, twinlog_examples::ledger::Account>("accounts").await?;
        let total: i64 = accounts.iter().map(|(_, account)| account.balance).sum();
        ensure!(
            total == deposits(count).map(|deposit| deposit.amount).sum::<i64>(),
            "the balances are wrong"
        );
        Ok(())
    }
}

/// Prints the round whose ratio is the median.
fn report(what: &str, mut rounds: Vec<(f64, f64)>) {
    rounds.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
    let (bare, ours) = rounds[rounds.len() / 2];
    println!("| {what} | {bare:.0} | {ours:.0} | {:.0}% |", 100.0 * ours / bare);
}

async fn compare<B: Broker>(options: &Options) -> Result<()> {
    let (count, port) = (B::MESSAGES, options.base_port);
    let per_second = |since: Instant| count as f64 / since.elapsed().as_secs_f64();
    for format in [Format::Protobuf, Format::Json] {
        let common = format!("name = \"link\"\nformat = \"{}\"", format!("{format:?}").to_lowercase());
        let (inputs, outputs) = (bodies(count, format, false), bodies(count, format, true));
        let (mut sources, mut sinks) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let broker = B::start(options).await?;
            for place in ["bare-in", "our-in", "bare-out", "our-out"] {
                broker.create(place).await?;
            }
            if B::HAS_SOURCE {
                broker.publish("bare-in", &inputs).await?;
                broker.publish("our-in", &inputs).await?;
                let table =
                    format!("[[source]]\n{common}\ninput = \"Deposit\"\n{}", broker.keys("our-in")[0]);
                let pair = Pair::start(options, port, 0, &table).await?;
                let ours = pair.rate(count).await?;
                pair.audit(count).await?;
                drop(pair);
                sources.push((per_second(broker.consume("bare-in").await?), ours));
            }
            let table = format!("[[sink]]\n{common}\nchannel = \"postings\"\n{}", broker.keys("our-out")[1]);
            let ours = Pair::start(options, port, count, &table).await?.rate(count).await?;
            let since = Instant::now();
            broker.publish("bare-out", &outputs).await?;
            sinks.push((per_second(since), ours));
        }
        B::HAS_SOURCE.then(|| report(&format!("{} source, {format:?}", B::NAME), sources));
        report(&format!("{} sink, {format:?}", B::NAME), sinks);
    }
    Ok(())
}

/// The bare client reads one cluster and sends to the other, as the connector does.
async fn compare_clusters(options: &Options) -> Result<()> {
    let (count, port, mut rounds) = (3_000_000, options.base_port, Vec::new());
    for _ in 0..ROUNDS {
        let first = Pair::start(options, port + 10, count, "").await?;
        let urls = [10, 12].map(|offset| format!("http://127.0.0.1:{}", port + offset));
        let keys = "name = \"link\"\ntype = \"twinlog\"\nchannel = \"postings\"\ninput = \"Transfer\"";
        let ours = Pair::start(options, port, 0, &format!("[[source]]\n{keys}\nurl = {urls:?}"))
            .await?
            .rate(count)
            .await?;

        let second = Pair::start(options, port, 0, "").await?;
        let (producer, since) = (second.client.producer("bare").await?, Instant::now());
        let mut outputs = first.client.subscribe("postings").until_end();
        while let Some(output) = outputs.next().await? {
            producer.send_encoded("ledger.Transfer", "", &output.payload).await?;
        }
        producer.close().await?;
        rounds.push((count as f64 / since.elapsed().as_secs_f64(), ours));
    }
    report("twinlog to twinlog", rounds);
    Ok(())
}

pub async fn compare_all(options: &Options) -> Result<()> {
    println!("\n| connector | bare client | twinlog | ratio |\n| --- | --- | --- | --- |");
    for name in &options.connectors {
        match name.as_str() {
            "nats" => compare::<nats::Nats>(options).await?,
            "amqp" => compare::<amqp::Rabbit>(options).await?,
            "kafka" => compare::<kafka::Kafka>(options).await?,
            "webhook" => compare::<webhook::Receiver>(options).await?,
            "twinlog" => compare_clusters(options).await?,
            other => bail!("there is no connector {other}"),
        }
    }
    Ok(())
}
