//! The types of connector that a program has.

#[cfg(feature = "amqp")]
mod amqp;
#[cfg(feature = "cluster")]
mod cluster;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "smtp")]
mod smtp;
#[cfg(feature = "webhook")]
mod webhook;

use serde::de::DeserializeOwned;

use crate::{Settings, Sink, Source, settings::Role};

/// The built-in types, and the Cargo feature of each.
const FEATURES: [(&str, &str); 6] = [
    ("amqp", "amqp"),
    ("kafka", "kafka"),
    ("nats", "nats"),
    ("smtp", "smtp"),
    ("twinlog", "cluster"),
    ("webhook", "webhook"),
];

type Schemes = &'static [&'static str];

/// The types that `[[source]]` and `[[sink]]` tables can name.
pub struct Kinds(Vec<Kind>);

struct Kind {
    name: &'static str,
    is_sink: bool,
    schemes: Schemes,
    build: fn(toml::Table) -> Result<Role, toml::de::Error>,
}

/// Those whose Cargo features are on.
impl Default for Kinds {
    fn default() -> Kinds {
        let kinds = Kinds(Vec::new());
        #[cfg(feature = "amqp")]
        let kinds =
            kinds.source::<amqp::Queue>("amqp", amqp::SCHEMES).sink::<amqp::Exchange>("amqp", amqp::SCHEMES);
        #[cfg(feature = "cluster")]
        let kinds = kinds
            .source::<cluster::Cluster>("twinlog", cluster::SCHEMES)
            .sink::<cluster::Cluster>("twinlog", cluster::SCHEMES);
        #[cfg(feature = "kafka")]
        let kinds = kinds
            .source::<kafka::Reader>("kafka", kafka::SCHEMES)
            .sink::<kafka::Writer>("kafka", kafka::SCHEMES);
        #[cfg(feature = "nats")]
        let kinds =
            kinds.source::<nats::Reader>("nats", nats::SCHEMES).sink::<nats::Writer>("nats", nats::SCHEMES);
        #[cfg(feature = "smtp")]
        let kinds = kinds.sink::<smtp::Mail>("smtp", &["smtp", "smtps"]);
        #[cfg(feature = "webhook")]
        let kinds = kinds.sink::<webhook::Webhook>("webhook", &["https", "http"]);
        kinds
    }
}

impl Kinds {
    /// Adds a type of source whose URLs have these schemes. An `S` is read from the keys that are not in [`Settings`].
    pub fn source<S: Source + DeserializeOwned>(mut self, name: &'static str, schemes: Schemes) -> Kinds {
        let build = |rest: toml::Table| Ok(Role::Source(Box::new(rest.try_into::<S>()?)));
        self.0.push(Kind { name, is_sink: false, schemes, build });
        self
    }

    /// The same for a sink.
    pub fn sink<S: Sink + DeserializeOwned>(mut self, name: &'static str, schemes: Schemes) -> Kinds {
        let build = |rest: toml::Table| Ok(Role::Sink(Box::new(rest.try_into::<S>()?)));
        self.0.push(Kind { name, is_sink: true, schemes, build });
        self
    }

    /// Whether a type exists, in this program or with another feature.
    pub fn knows(&self, name: &str) -> bool {
        self.has(name) || FEATURES.iter().any(|(known, _)| *known == name)
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|kind| kind.name == name)
    }

    pub(crate) fn build(&self, settings: &Settings, is_sink: bool) -> Result<(Schemes, Role), String> {
        let (name, kinds) = (&settings.r#type, self.0.iter().filter(|kind| kind.is_sink == is_sink));
        if let Some(kind) = kinds.clone().rfind(|kind| kind.name == name) {
            let role = (kind.build)(settings.rest.clone()).map_err(|error| Settings::explain(&error))?;
            return Ok((kind.schemes, role));
        }
        Err(match FEATURES.iter().find(|(known, _)| known == name && !self.has(name)) {
            Some((_, feature)) => {
                format!("this program was built without {name}; build it with --features {feature}")
            }
            None => {
                format!("its type must be one of {}", Vec::from_iter(kinds.map(|kind| kind.name)).join(", "))
            }
        })
    }
}
