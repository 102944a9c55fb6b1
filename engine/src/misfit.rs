//! Whether a build can run on the data that other builds have left.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorSet};
use twinlog_proto::{Catalog, Failure};

use crate::{App, error::cause};

/// Why a build must not run handlers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Misfit {
    /// It would drop what a later build has stored.
    Outdated(String),
    /// It would read what is stored as something else.
    Conflict(String),
}

impl Misfit {
    pub(crate) fn find(app: &App, stored: &Catalog) -> Option<Misfit> {
        let (own, next) = (app.catalog(), stored.version + 1);
        if own.version < stored.version {
            let why = format!(
                "this build has version {} of {}, and the cluster is at {}",
                own.version, app.name, stored.version
            );
            return Some(Misfit::Outdated(why + ", so it cannot lead"));
        }
        let conflict =
            |what: String| Misfit::Conflict(format!("this build does not fit the cluster's data: {what}"));
        let (mut migrated, mut kept) = (Vec::new(), Vec::new());
        for old in &stored.tables {
            let Some(new) = own.tables.iter().find(|new| new.name == old.name) else { continue };
            if new.key != old.key {
                return Some(conflict(format!("table {} has other keys; give it a new name", old.name)));
            } else if app
                .migrations
                .iter()
                .any(|migration| migration.table == old.name && migration.version >= next)
            {
                migrated.push(&old.value_type);
            } else if new.value_type != old.value_type {
                let (name, old, new) = (&old.name, &old.value_type, &new.value_type);
                return Some(conflict(format!(
                    "table {name} holds {old}, not {new}; add a migration to version {next}"
                )));
            } else {
                kept.push(old.value_type.as_str());
            }
        }

        let (own_messages, old_messages, mut outdated) = (messages(&own), messages(stored), None);
        let still_stored = with_their_parts(kept, &old_messages);
        migrated.retain(|name| !still_stored.contains(name.as_str()));
        for (name, old) in old_messages.iter().filter(|(name, _)| !migrated.contains(name)) {
            let Some(new) = own_messages.get(name) else { continue };
            for field in &old.field {
                let what = format!("field {} of {name} ({})", field.number(), field.name());
                match new.field.iter().find(|new| new.number == field.number) {
                    Some(new) if shape(new) != shape(field) => {
                        return Some(conflict(format!(
                            "{what} has another type; give it a new number, or migrate its table"
                        )));
                    }
                    None if own.version == stored.version => {
                        let advice = format!("if it is meant to be dropped, raise the version to {next}");
                        outdated = Some(Misfit::Outdated(format!(
                            "this build lacks {what}, so it cannot lead; {advice}"
                        )));
                    }
                    _ => {}
                }
            }
        }
        outdated
    }

    /// As what has stopped the engine.
    pub fn failure(&self) -> Failure {
        let (Misfit::Outdated(why) | Misfit::Conflict(why)) = self;
        Failure {
            source: "$version".into(),
            error: vec![cause("version", why)],
            action: "upgrade".into(),
            ..Failure::default()
        }
    }
}

/// These messages' names, and those of all that they can contain.
fn with_their_parts<'a>(
    mut names: Vec<&'a str>,
    messages: &'a BTreeMap<String, DescriptorProto>,
) -> BTreeSet<&'a str> {
    let mut found = BTreeSet::new();
    while let Some(name) = names.pop() {
        if let (true, Some(message)) = (found.insert(name), messages.get(name)) {
            names.extend(message.field.iter().map(|field| field.type_name().trim_start_matches('.')));
        }
    }
    found
}

fn shape(field: &FieldDescriptorProto) -> impl PartialEq {
    (field.r#type, field.label, &field.type_name)
}

/// The messages that a catalog describes, by their full names.
fn messages(catalog: &Catalog) -> BTreeMap<String, DescriptorProto> {
    let files = FileDescriptorSet::decode(catalog.descriptors.clone()).unwrap_or_default().file;
    let mut scopes =
        Vec::from_iter(files.into_iter().map(|file| (file.package().to_owned(), file.message_type)));
    let mut found = BTreeMap::new();
    while let Some((scope, messages)) = scopes.pop() {
        for mut message in messages {
            let name = format!("{scope}.{}", message.name()).trim_start_matches('.').to_owned();
            scopes.push((name.clone(), std::mem::take(&mut message.nested_type)));
            found.insert(name, message);
        }
    }
    found
}
