//! The Rust client of twinlog.
//!
//! It finds the primary, pipelines inputs, resends them after a failover, applies back-pressure, and drops
//! outputs that are delivered twice, all without the caller's help.
//!
//! ```no_run
//! # async fn example(deposit: impl twinlog_client::Message) -> twinlog_client::Result<()> {
//! let client = twinlog_client::Client::new(["http://127.0.0.1:7400", "http://127.0.0.1:7402"])?;
//!
//! let producer = client.producer("payments").await?;
//! let answer = producer.call(&deposit).await?;
//! println!("{} in transaction {}", answer.outcome, answer.txn);
//!
//! let mut postings = client.subscribe("postings").consumer("audit");
//! while let Some(output) = postings.next().await? {
//!     println!("{} is a {}", output.seq, output.type_name);
//!     postings.acknowledge(&output).await?;
//! }
//! # Ok(()) }
//! ```

mod access;
mod ask;
mod client;
mod codec;
pub mod core;
mod operate;
mod producer;
mod relay;
mod route;
mod subscription;
mod verify;

use std::time::Duration;

pub use access::Access;
pub use ask::Findings;
pub use client::{Client, Rows};
pub use codec::{Codec, CodecError, joined, time_text};
pub use operate::ConsumerLag;
pub use producer::Producer;
pub use relay::Relay;
pub use subscription::Subscription;
pub use twinlog_proto::{
    Bookmark, Denial, DenialKind, Held, InputId, Message, Outcome, Seen, Stop, held::Reason, system::Stopped,
};
pub use twinlog_proto::{Finding, Overview, RowHistory, Show, Sql, StateAt, question::Kind as Question};
pub use verify::Verification;

pub use crate::core::{Answer, Output, Receipt};

/// What the client's calls return.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The cluster said no, and would again.
    #[error(transparent)]
    Denied(#[from] Denial),
    /// The outcome is unknown. An input may yet take effect; sent again under its number, it does so once.
    #[error("no answer for {timeout:?}: {cause}")]
    Unanswered {
        /// How long the client waited without progress.
        timeout: Duration,
        /// The last thing that went wrong.
        cause: String,
    },
    /// An address is no URL.
    #[error("{0} is not a URL")]
    BadUrl(String),
    /// A certificate or a token cannot be used.
    #[error("{0}")]
    BadAccess(String),
    /// A message is not of the type expected.
    #[error("undecodable: {0}")]
    Undecodable(String),
}

impl From<twinlog_proto::packed::Malformed> for Error {
    fn from(error: twinlog_proto::packed::Malformed) -> Error {
        Error::Undecodable(error.to_string())
    }
}

impl From<prost::DecodeError> for Error {
    fn from(error: prost::DecodeError) -> Error {
        Error::Undecodable(error.to_string())
    }
}
