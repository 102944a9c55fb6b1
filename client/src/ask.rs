//! Questions about the transaction log.

use std::time::Duration;

use serde_json::Value;
use tokio::time::timeout;
use tonic::Streaming;
use twinlog_proto::{Denial, DenialKind, Finding, Question, question::Kind};

use crate::{Client, Error, Result};

/// A node that has not begun to answer after this long is passed over.
const START_PATIENCE: Duration = Duration::from_secs(2);

/// The answer to a question, as it comes. It is whole only if it ends without an error.
pub struct Findings {
    client: Client,
    question: Question,
    /// The nodes that may yet be asked, the next last. There are none once a part of the answer has been passed on.
    nodes: Vec<usize>,
    stream: Option<Streaming<Finding>>,
}

impl Client {
    /// Asks about all that was committed before the call. A backup answers, if there is one that can.
    pub async fn ask(&self, question: Kind) -> Result<Findings> {
        let txn_min = self.last_txn().await?;
        let leader = self.nodes.leader();
        let others = (0..self.nodes.rpcs.len()).rev().filter(|node| Some(*node) != leader);
        Ok(self
            .findings(Question { txn_min, kind: Some(question) }, leader.into_iter().chain(others).collect()))
    }

    /// Like [`ask`](Self::ask), of one node, which must have got as far as `txn_min`. It needs no primary.
    pub fn ask_node(&self, node: usize, txn_min: u64, question: Kind) -> Findings {
        self.findings(Question { txn_min, kind: Some(question) }, vec![node])
    }

    fn findings(&self, question: Question, nodes: Vec<usize>) -> Findings {
        Findings { client: self.clone(), question, nodes, stream: None }
    }
}

impl Findings {
    /// The next part of the answer.
    pub async fn next(&mut self) -> Result<Option<Finding>> {
        loop {
            match self.receive().await {
                Ok(Some(finding)) if finding == Finding::default() => {}
                Err(denial) if denial.kind == DenialKind::Unavailable && !self.nodes.is_empty() => {
                    self.stream = None
                }
                result => {
                    self.nodes.clear();
                    return Ok(result?);
                }
            }
        }
    }

    /// All of the answer's lines, and its notes.
    pub async fn collect(mut self) -> Result<(Vec<Value>, Vec<String>)> {
        let (mut lines, mut notes) = (Vec::new(), Vec::new());
        while let Some(finding) = self.next().await? {
            lines.extend_from_slice(&finding.lines);
            notes.extend(Some(finding.note).filter(|note| !note.is_empty()));
        }
        let values =
            serde_json::Deserializer::from_slice(&lines).into_iter().collect::<serde_json::Result<_>>();
        Ok((values.map_err(|error| Error::Undecodable(error.to_string()))?, notes))
    }

    async fn receive(&mut self) -> std::result::Result<Option<Finding>, Denial> {
        if let Some(stream) = &mut self.stream {
            return Ok(stream.message().await?);
        }
        let silent = || DenialKind::Unavailable.because("no node with a log answers");
        let mut rpc =
            self.nodes.pop().and_then(|node| self.client.nodes.rpcs.get(node)).ok_or_else(silent)?.clone();
        let patience = if self.nodes.is_empty() { self.client.timeout } else { START_PATIENCE };
        let response = timeout(patience, rpc.ask(self.question.clone())).await.map_err(|_| silent())??;
        Ok(self.stream.insert(response.into_inner()).message().await?)
    }
}
