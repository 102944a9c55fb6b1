//! What an operator does about failures.

use twinlog_proto::{
    Catalog, Cursor, HandoverRequest, Held, InputId, InputIds, Nothing, Operation, Redrive, ReloadRequest,
    Stop, Totals,
    operation::Kind,
    system::{CURSORS, HELD, STOPS, Stopped},
};

use crate::{Answer, Client, Result};

/// So many inputs are discarded by one call.
const DISCARDS_MAX: usize = 10_000;

/// How far a durable consumer has come on one channel.
#[derive(Debug, Clone, serde::Serialize)]
#[allow(missing_docs)]
pub struct ConsumerLag {
    pub consumer: String,
    pub channel: String,
    /// The last output that it has taken.
    pub seq: u64,
    /// How many it has not.
    pub lag: u64,
    /// Whether it keeps the log from being trimmed.
    pub holds_log: bool,
}

impl ConsumerLag {
    /// From a row of the cursors' table.
    pub fn new(
        (consumer, channel): (String, String),
        cursor: &Cursor,
        catalog: &Catalog,
        totals: &Totals,
    ) -> Self {
        let lag =
            catalog.channel_id(&channel).map_or(0, |id| totals.channel_end(id)).saturating_sub(cursor.seq);
        ConsumerLag { holds_log: totals.kept_for == consumer, consumer, channel, seq: cursor.seq, lag }
    }
}

impl Client {
    /// The durable consumers in one node's own copy, which has these totals.
    pub async fn consumers_of(&self, node: usize, totals: &Totals) -> Result<Vec<ConsumerLag>> {
        let (cursors, catalog) =
            (self.rows_of(node, CURSORS.name, None).await?.decode()?, self.catalog_of(node).await?);
        Ok(cursors
            .into_iter()
            .map(|(key, cursor)| ConsumerLag::new(key, &cursor, &catalog, totals))
            .collect())
    }

    /// Has the primary begin to give its role to the backup of this name, or to any.
    pub async fn handover(&self, to: Option<&str>) -> Result<()> {
        // Were it repeated after a takeover, the role would be given back.
        let request = HandoverRequest { to: to.unwrap_or_default().into() };
        self.last_txn().await?;
        let primary = self.nodes.leader().unwrap_or_default();
        self.on_node(primary, |mut rpc| async move { Ok(rpc.handover(request).await?) }).await.map(drop)
    }

    /// Lets a node form a new cluster, once it finds every member empty.
    pub async fn found(&self, node: usize) -> Result<()> {
        self.on_node(node, |mut rpc| async move { Ok(rpc.found(Nothing {}).await?) }).await.map(drop)
    }

    /// Has a node take the members, addresses and credentials of its settings, which must have this digest.
    pub async fn reload(&self, node: usize, digest: u64, check_only: bool) -> Result<()> {
        let request = ReloadRequest { digest, check_only };
        self.on_node(node, |mut rpc| async move { Ok(rpc.reload(request).await?) }).await.map(drop)
    }

    /// Puts a text into the log. Where there are credentials, only nodes may.
    pub async fn note(&self, text: String) -> Result<()> {
        self.operate(Kind::Note(text), false).await
    }

    /// The partitions, sources and inputs that failures have stopped.
    pub async fn stops(&self) -> Result<Vec<(Stopped, Stop)>> {
        self.table(STOPS.name).await
    }

    /// Like [`stops`](Self::stops), from one node's own copy, which may lag.
    pub async fn stops_of(&self, node: usize) -> Result<Vec<(Stopped, Stop)>> {
        self.rows_of(node, STOPS.name, None).await?.decode()
    }

    /// Every held input: offenders, and those that are parked, quarantined or dead-lettered.
    pub async fn held(&self) -> Result<Vec<Held>> {
        let rows = self.table::<(String, u64), Held>(HELD.name).await?;
        Ok(rows.into_iter().map(|(_, held)| held).collect())
    }

    /// One held input.
    pub async fn held_input(&self, input: &InputId) -> Result<Option<Held>> {
        self.get(HELD.name, &(input.source.clone(), input.seq)).await
    }

    /// Quarantines every input that has stopped an engine and is not settled.
    pub async fn quarantine_offenders(&self) -> Result<()> {
        self.operate(Kind::QuarantineOffenders(Nothing {}), false).await
    }

    /// Runs a stopped partition's inputs, in order. With `quarantine`, its offender is set aside first.
    pub async fn resume_partition(&self, partition: u64, quarantine: bool) -> Result<()> {
        self.operate(Kind::ResumePartition(partition), quarantine).await
    }

    /// Takes inputs from a stopped source again. With `quarantine`, its offender is set aside first.
    pub async fn resume_source(&self, source: &str, quarantine: bool) -> Result<()> {
        self.operate(Kind::ResumeSource(source.into()), quarantine).await
    }

    /// Forgets quarantined or dead-lettered inputs. Any other is left alone.
    pub async fn discard(&self, inputs: &[InputId]) -> Result<()> {
        for inputs in inputs.chunks(DISCARDS_MAX) {
            self.operate(Kind::Discard(InputIds { inputs: inputs.into() }), false).await?;
        }
        Ok(())
    }

    /// Gives quarantined or dead-lettered inputs one more attempt each, in order, and returns their answers.
    ///
    /// One that fails again stays where it was. One that is no longer there is a
    /// [`Duplicate`](crate::Outcome::Duplicate), and one that never existed is refused.
    pub async fn redrive(&self, inputs: &[InputId]) -> Result<Vec<Answer>> {
        let (producer, mut receipts) = (self.anonymous_producer().await?, Vec::new());
        for InputId { source, seq } in inputs {
            receipts.push(producer.send(&Redrive { source: source.clone(), seq: *seq }).await?);
        }
        let mut answers = Vec::new();
        for receipt in receipts {
            answers.push(receipt.await?);
        }
        producer.close().await?;
        Ok(answers)
    }

    async fn operate(&self, kind: Kind, quarantine: bool) -> Result<()> {
        // If the call has to be repeated after a failover, it must not touch what has failed since.
        let as_of = self.last_txn().await?;
        let operation = Operation { as_of, quarantine, kind: Some(kind) };
        self.on_primary(operation, |mut rpc, request| async move { rpc.operate(request).await })
            .await
            .map(drop)
    }
}
