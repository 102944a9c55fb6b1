//! Connects a cluster to brokers, webhooks, mail servers and other clusters.
//!
//! A connector is one [`Source`] or [`Sink`], and knows only how to talk to its kind of server. The driver does the
//! rest: it runs the connector on the primary, acknowledges upstream only what has committed, moves a sink's cursor
//! only over what is confirmed, and lets the reconnect rules decide about every error.
//!
//! A connector is a client of the cluster like any other, so it can break no promise of the engine.

mod driver;
mod gauge;
mod inlet;
mod kinds;
mod link;
mod outlet;
mod rules;
mod secret;
mod settings;

use std::convert::Infallible;

pub use async_trait::async_trait;
pub use driver::Connectors;
pub use inlet::{Incoming, Inlet, Settled};
pub use kinds::Kinds;
pub use link::Link;
pub use outlet::{Outgoing, Outlet};
pub use rules::{Reaction, Rule};
pub use secret::Secret;
pub use settings::{Connector, Format, Settings, Tls};
pub use twinlog_client::Bookmark;
pub use twinlog_engine::{Error, Result, fail};

/// The header that names a message's type.
pub const TYPE_HEADER: &str = "twinlog-type";

/// A connector's own reconnect rules: kinds of error, and what to do about each. Those for `io` and `tls` follow them.
pub type BuiltInRules = &'static [(&'static str, Reaction)];

/// Takes messages from another system.
#[async_trait(?Send)]
pub trait Source: Send + Sync + 'static {
    /// Connects, and passes messages to [`Link::inlet`] until something fails. It may be dropped at any point.
    async fn read(&self, link: &Link) -> Result<Infallible>;

    /// Its built-in reconnect rules.
    fn rules(&self) -> BuiltInRules {
        &[]
    }
}

/// Gives a channel's outputs to another system.
#[async_trait(?Send)]
pub trait Sink: Send + Sync + 'static {
    /// Connects, and runs [`Outlet::pump`] until something fails. It may be dropped at any point.
    async fn write(&self, link: &Link, outlet: &mut Outlet) -> Result<Infallible>;

    /// Its built-in reconnect rules.
    fn rules(&self) -> BuiltInRules {
        &[]
    }
}
