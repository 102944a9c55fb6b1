//! Checking that the data nodes' copies are sound, and agree.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde::Serialize;
use serde_json::Value;
use tonic::Streaming;
use twinlog_proto::{
    DenialKind, Op, Piece, Role, StateRequest, Verify, packed::Packed, question::Kind, row_digest,
};

use crate::{Client, Result, client::next_piece};

/// So many transactions share a digest, until two digests differ.
const DIGEST_TXNS: u64 = 4096;

/// What [`Client::verify`] has found.
#[derive(Debug, Default, Serialize)]
pub struct Verification {
    /// For each data node that has been checked: `name`, `first_txn`, `last_txn` and `bytes`.
    pub nodes: Vec<Value>,
    /// What is wrong, or could not be checked.
    pub problems: Vec<String>,
}

/// A sound copy: its node, that node's name, and its digests.
type Copy = (usize, String, Vec<Value>);

impl Client {
    /// Has each data node check its log and snapshot, and compares their logs and their states.
    ///
    /// Rows that change between the moments at which two nodes' tables are read are left out.
    pub async fn verify(&self) -> Result<Verification> {
        let (last, mut found, mut data_nodes) = (self.last_txn().await?, Verification::default(), Vec::new());
        for (node, status) in self.statuses().await.into_iter().enumerate() {
            match status {
                Ok(status) if status.role() == Role::Witness => {}
                Ok(status) => data_nodes.push((node, status.name, status.log.unwrap_or_default().first_txn)),
                Err(error) => {
                    found.problems.push(format!("{} was not checked: {error}", self.nodes.urls[node]))
                }
            }
        }
        let digests_from = data_nodes.iter().map(|(.., first)| *first).max().unwrap_or(1);
        let question = Verify { first_txn: 0, digests_from, digest_txns: DIGEST_TXNS };
        let answers = join_all(data_nodes.iter().map(|(node, ..)| self.digests(*node, last, question))).await;
        let mut copies = Vec::<Copy>::new();
        for ((node, name, _), answer) in data_nodes.into_iter().zip(answers) {
            match answer {
                Ok((digests, summary)) => {
                    found.nodes.push(summary);
                    copies.push((node, name, digests));
                }
                Err(error) => found.problems.push(format!("{name}: {error}")),
            }
        }
        for pair in copies.windows(2) {
            let difference = match self.first_difference(&pair[0], &pair[1]).await? {
                None => {
                    self.different_table([pair[0].0, pair[1].0]).await?.map(|table| format!("table {table}"))
                }
                txn => txn.map(|txn| format!("transaction {txn}")),
            };
            found
                .problems
                .extend(difference.map(|what| format!("{} and {} differ in {what}", pair[0].1, pair[1].1)));
        }
        Ok(found)
    }

    async fn digests(&self, node: usize, last: u64, question: Verify) -> Result<(Vec<Value>, Value)> {
        let (mut lines, _) = self.ask_node(node, last, Kind::Verify(question)).collect().await?;
        let summary = lines
            .pop()
            .filter(Value::is_object)
            .ok_or(DenialKind::Unavailable.because("the answer is empty"))?;
        Ok((lines, summary))
    }

    async fn first_difference(&self, one: &Copy, other: &Copy) -> Result<Option<u64>> {
        let Some((first, last)) = first_mismatch(&one.2, &other.2) else { return Ok(None) };
        let each = Verify { first_txn: first, digests_from: first, digest_txns: 1 };
        let (ones, others) =
            (self.digests(one.0, last, each).await?.0, self.digests(other.0, last, each).await?.0);
        Ok(Some(first_mismatch(&ones, &others).map_or(first, |(txn, _)| txn)))
    }

    async fn different_table(&self, nodes: [usize; 2]) -> Result<Option<String>> {
        for (id, table) in (0..).zip(&self.codec().await?.catalog().tables) {
            let (one, other) = (
                self.start_scan(nodes[0], &table.name).await?,
                self.start_scan(nodes[1], &table.name).await?,
            );
            let (mut next, last, mut changed) =
                (one.0.txn.min(other.0.txn) + 1, one.0.txn.max(other.0.txn), BTreeSet::new());
            while next <= last {
                for entry in self.log(next).await?.iter().filter(|entry| entry.index <= last) {
                    let ops = entry.transaction()?.ops;
                    let writes =
                        Op::all(&ops).flatten().filter_map(Op::as_write).filter(|write| write.0 == id);
                    changed.extend(writes.map(|(_, key, _)| row_digest(id, key, &[])));
                    next = entry.index + 1;
                }
            }
            let (one, other) = tokio::try_join!(digest_rows(one, &changed), digest_rows(other, &changed))?;
            if one != other {
                return Ok(Some(table.name.clone()));
            }
        }
        Ok(None)
    }

    async fn start_scan(&self, node: usize, table: &str) -> Result<(Piece, Streaming<Piece>)> {
        let request = StateRequest { table: table.into(), key: None, local: true };
        self.on_node(node, |mut rpc| async move {
            let mut pieces = rpc.read_state(request).await?.into_inner();
            Ok((next_piece(&mut pieces).await?, pieces))
        })
        .await
    }
}

/// The first stretch that both lists have, with different digests.
fn first_mismatch(one: &[Value], other: &[Value]) -> Option<(u64, u64)> {
    let span = |line: &Value| line["first_txn"].as_u64().zip(line["last_txn"].as_u64());
    // Both end at the same transaction, but retention may have shortened one.
    let pairs = one.iter().rev().zip(other.iter().rev());
    pairs
        .filter(|(one, other)| span(one) == span(other) && one != other)
        .filter_map(|(one, _)| span(one))
        .min()
}

async fn digest_rows(
    (mut piece, mut pieces): (Piece, Streaming<Piece>),
    left_out: &BTreeSet<u64>,
) -> Result<u64> {
    let mut digest = 0u64;
    loop {
        for op in piece.rows.iter().flat_map(|rows| Op::all(&rows.ops)) {
            if let Op::Put { table, key, value } = op?
                && !left_out.contains(&row_digest(table, key, &[]))
            {
                digest = digest.wrapping_add(row_digest(table, key, value));
            }
        }
        if piece.last {
            return Ok(digest);
        }
        piece = next_piece(&mut pieces).await?;
    }
}
