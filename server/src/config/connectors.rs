//! The `[[source]]`, `[[sink]]` and `[[reconnect_rule]]` tables.

use std::{collections::BTreeSet, fs};

use serde::Deserialize;
use toml::Spanned;
use twinlog_client::Codec;
use twinlog_connectors::{Connector, Kinds, Rule, Settings};
use twinlog_engine::App;

use super::{Config, ConfigError, line_of};

/// The file that `reconnect_rules` names.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleFile {
    #[serde(default)]
    reconnect_rule: Vec<Spanned<Rule>>,
}

impl Config {
    /// Each connector's table, and whether it is a sink.
    fn connector_tables(&self) -> impl Iterator<Item = (&Spanned<toml::Table>, bool)> {
        let sources = self.sources.iter().map(|table| (table, false));
        sources.chain(self.sinks.iter().map(|table| (table, true)))
    }

    /// The connectors, checked against the application and the program's types. Their secrets and files must be there.
    pub fn connectors(&self, app: &App, kinds: &Kinds) -> Result<Vec<Connector>, ConfigError> {
        let mut catalog = app.catalog();
        catalog.channels.extend(self.failure_rules.iter().filter_map(|rule| rule.as_ref().report.clone()));
        let (codec, mut names) = (Codec::new(catalog).expect("descriptors are generated"), BTreeSet::new());
        let mut check = |table: &toml::Table, is_sink| {
            let settings = Settings::parse(table.clone())?;
            if !names.insert(settings.name.clone()) {
                return Err(format!("another connector is named {} too", settings.name));
            }
            let connector = Connector::new(settings, is_sink, kinds, &codec, &self.folder)?;
            connector.check_access().map(|()| connector)
        };
        let checked = self.connector_tables().map(|(table, is_sink)| {
            let (what, line) = (if is_sink { "sink" } else { "source" }, line_of(&self.text, table));
            check(table.as_ref(), is_sink)
                .map_err(|why| self.mistake(format!("the {what} at line {line}: {why}")))
        });
        checked.collect()
    }

    /// The reconnect rules: those in this file, and then those in the file that it names.
    pub fn reconnect_rules(&self, kinds: &Kinds) -> Result<Vec<Rule>, ConfigError> {
        let mut rules = self
            .check_reconnect_rules(&self.reconnect_rule, &self.text, kinds)
            .map_err(|why| self.mistake(why))?;
        if let Some(path) = self.reconnect_rules.as_ref().map(|path| self.folder.join(path)) {
            let read = || {
                let text = fs::read_to_string(&path).map_err(|error| error.to_string())?;
                let file: RuleFile =
                    toml::from_str(&text).map_err(|error| error.to_string().trim_end().to_owned())?;
                self.check_reconnect_rules(&file.reconnect_rule, &text, kinds)
            };
            rules.extend(read().map_err(|cause| ConfigError { path: path.clone(), cause })?);
        }
        Ok(rules)
    }

    /// A rule for a misspelt type or name would never match.
    fn check_reconnect_rules(
        &self,
        rules: &[Spanned<Rule>],
        text: &str,
        kinds: &Kinds,
    ) -> Result<Vec<Rule>, String> {
        let exists =
            |name: &str| self.connector_tables().any(|(table, _)| text_of(table, "name") == Some(name));
        let check = |spanned: &Spanned<Rule>| {
            let (rule, line) = (spanned.as_ref(), line_of(text, spanned));
            match (&rule.connector, &rule.name) {
                (Some(kind), _) if !kinds.knows(kind) => {
                    Err(format!("the rule at line {line} is for {kind}, which is no type of connector"))
                }
                (_, Some(name)) if !exists(name) => {
                    Err(format!("the rule at line {line} is for {name}, but no connector has that name"))
                }
                _ => Ok(rule.clone()),
            }
        };
        rules.iter().map(check).collect()
    }

    /// The names of the sinks of a channel.
    pub(crate) fn sinks_of(&self, channel: &str) -> Vec<String> {
        let sinks = self.sinks.iter().filter(|sink| text_of(sink, "channel") == Some(channel));
        sinks.filter_map(|sink| text_of(sink, "name").map(String::from)).collect()
    }
}

fn text_of<'a>(table: &'a Spanned<toml::Table>, key: &str) -> Option<&'a str> {
    table.as_ref().get(key)?.as_str()
}
