//! The `[[source]]` and `[[sink]]` tables.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use twinlog_client::Codec;
use url::Url;

use crate::{BuiltInRules, Kinds, Secret, Sink, Source};

const NAME_BYTES_MAX: usize = 64;

/// What all connectors' tables have in common.
#[derive(Debug, Clone, Deserialize)]
pub struct Settings {
    /// Its name, which is also that of a source's inputs or of a sink's cursor.
    pub name: String,
    /// Its type.
    pub r#type: String,
    /// The channel that a sink delivers, or that a source reads in another cluster.
    pub channel: Option<String>,
    /// The type of a source's messages. Without it each must name its own.
    pub input: Option<String>,
    /// The field of a sink's messages that is their key.
    pub key: Option<String>,
    /// What the bodies of messages are.
    #[serde(default)]
    pub format: Format,
    #[serde(deserialize_with = "Secret::or_given")]
    url: Secret,
    user: Option<String>,
    password: Option<Secret>,
    #[serde(default)]
    tls: Tls,
    /// What is left for its type.
    #[serde(flatten)]
    pub(crate) rest: toml::Table,
}

/// How a message is written in a body.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// By the Protobuf JSON mapping.
    #[default]
    Json,
    /// Encoded.
    Protobuf,
}

/// PEM files.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The authority that has signed the server's certificate, if the system does not know it.
    pub ca: Option<PathBuf>,
    /// A certificate to show the server.
    pub cert: Option<PathBuf>,
    /// Its key.
    pub key: Option<PathBuf>,
}

/// A source or a sink whose settings have been checked.
pub struct Connector {
    pub(crate) settings: Settings,
    pub(crate) role: Role,
    pub(crate) folder: PathBuf,
    schemes: &'static [&'static str],
}

pub(crate) enum Role {
    Source(Box<dyn Source>),
    Sink(Box<dyn Sink>),
}

/// Where a server is, and how to be let in.
pub(crate) struct Access {
    /// Without users and passwords.
    pub urls: Vec<Url>,
    pub login: Option<(String, String)>,
    pub tls: Tls,
}

impl Settings {
    /// Reads a table. Unlike an error in the file's syntax, its error quotes no line, which might hold a password.
    pub fn parse(table: toml::Table) -> Result<Settings, String> {
        table.try_into().map_err(|error| Settings::explain(&error))
    }

    pub(crate) fn explain(error: &toml::de::Error) -> String {
        error.to_string().trim_end().replace('\n', " ")
    }
}

impl Connector {
    /// Checks a table against the types that the program has, and against the application. Paths start in `folder`.
    pub fn new(
        settings: Settings,
        is_sink: bool,
        kinds: &Kinds,
        codec: &Codec,
        folder: &Path,
    ) -> Result<Connector, String> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        if !(1..=NAME_BYTES_MAX).contains(&settings.name.len()) || !settings.name.chars().all(is_plain) {
            return Err(format!("its name is made of 1 to {NAME_BYTES_MAX} letters, digits, - and _"));
        }
        let (schemes, role) = kinds.build(&settings, is_sink)?;
        let channels = &codec.catalog().channels;
        // Where both ends are clusters, a source has a channel too, and a sink may have an input.
        let joins_clusters = settings.r#type == "twinlog";
        match (is_sink, &settings.channel, &settings.input) {
            (true, _, Some(_)) if !joins_clusters => return Err("only a source has an input".into()),
            (true, Some(channel), _) if channels.contains(channel) => {}
            (true, ..) => return Err(format!("its channel must be one of {}", channels.join(", "))),
            _ if settings.key.is_some() => return Err("only a sink has a key".into()),
            _ if settings.name == "http" => return Err("that is the name of all HTTP senders".into()),
            (false, None, _) if joins_clusters => return Err("it needs the channel to read".into()),
            (false, Some(_), _) if !joins_clusters => return Err("only a sink has a channel".into()),
            (false, _, Some(input)) => drop(codec.input_type(input).map_err(|why| why.to_string())?),
            (false, _, None) => {}
        }
        Ok(Connector { settings, role, folder: folder.into(), schemes })
    }

    /// Checks that its URL and its files can be read, so that a backup does not learn otherwise at a takeover.
    pub fn check_access(&self) -> Result<(), String> {
        let is_secret = |value: &toml::Value| value.clone().try_into::<Secret>().ok();
        let own = self.settings.rest.values().filter_map(is_secret);
        own.into_iter().try_for_each(|secret| secret.read(&self.folder).map(drop))?;
        self.access().map(drop)
    }

    pub(crate) fn is_sink(&self) -> bool {
        matches!(self.role, Role::Sink(_))
    }

    pub(crate) fn rules(&self) -> BuiltInRules {
        match &self.role {
            Role::Source(source) => source.rules(),
            Role::Sink(sink) => sink.rules(),
        }
    }

    pub(crate) fn access(&self) -> Result<Access, String> {
        let Settings { url, user, password, tls, .. } = &self.settings;
        let parse = |text: &str| {
            Url::parse(text).ok().filter(|url| {
                (url.has_host() || url.scheme() == "file") && self.schemes.contains(&url.scheme())
            })
        };
        let urls = url.read(&self.folder)?.lines().map(parse).collect::<Option<Vec<_>>>();
        let no_url = || format!("its url must be like {}://HOST:PORT", self.schemes.join("://HOST:PORT or "));
        let mut urls = urls.filter(|urls| !urls.is_empty()).ok_or_else(no_url)?;

        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = user.clone().unwrap_or_else(|| decoded(urls[0].username()));
        let password = password.as_ref().map(|password| password.read(&self.folder)).transpose()?;
        let password = password.unwrap_or_else(|| decoded(urls[0].password().unwrap_or_default()));
        for url in &mut urls {
            url.set_password(None).and(url.set_username("")).ok();
        }

        let find = |path: &Option<PathBuf>| match path.as_ref().map(|path| self.folder.join(path)) {
            Some(path) if !path.is_file() => Err(format!("there is no file {}", path.display())),
            path => Ok(path),
        };
        if tls.cert.is_some() != tls.key.is_some() {
            return Err("tls has both a cert and a key, or neither".into());
        }
        let tls = Tls { ca: find(&tls.ca)?, cert: find(&tls.cert)?, key: find(&tls.key)? };
        let login = (!user.is_empty() || !password.is_empty()).then_some((user, password));
        Ok(Access { urls, login, tls })
    }
}
