//! The `[[credential]]` tables, and the files in the folder of keys.

use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt, path::PathBuf};

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use twinlog_client::Access;

use super::{Config, ConfigError, is_plain_name};

/// The credential with which nodes call each other's client ports.
pub const NODES_CREDENTIAL: &str = "nodes";

/// What a credential may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Right {
    /// Send inputs, under sources of its own.
    Send,
    /// Read state, channels, the log, status and metrics.
    Read,
    /// Everything.
    Admin,
}

/// Who may call the cluster. The file has only a hash of the token.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    /// Its name.
    pub name: String,
    /// What it may do.
    pub rights: Vec<Right>,
    sha256: String,
}

impl Credential {
    /// What stands in the file for a token.
    pub fn hash(token: &str) -> String {
        digest(&SHA256, token.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub(crate) fn has(&self, right: Right) -> bool {
        self.rights.contains(&right) || self.rights.contains(&Right::Admin)
    }
}

impl Config {
    /// Whether the cluster has TLS and credentials.
    pub fn is_secure(&self) -> bool {
        !self.credentials.is_empty()
    }

    pub(super) fn check_credentials(&self) -> Result<(), String> {
        let mut used = BTreeSet::new();
        for Credential { name, sha256, .. } in &self.credentials {
            if !is_plain_name(name) || sha256.len() != 64 {
                return Err(format!(
                    "credential {name:?} needs a name of letters, digits, - and _, and the 64 digits of a sha256"
                ));
            } else if !used.insert(name) || !used.insert(sha256) {
                return Err(format!("credential {name} has the name or the token of another"));
            }
        }
        let is_for_nodes =
            |credential: &Credential| credential.name == NODES_CREDENTIAL && credential.has(Right::Admin);
        match !self.is_secure() || self.credentials.iter().any(is_for_nodes) {
            true => Ok(()),
            false => {
                Err(format!("the nodes need a credential named {NODES_CREDENTIAL}, with the right admin"))
            }
        }
    }

    /// The credential that has this token. Comparing hashes tells a stranger nothing of the token by its time.
    pub(crate) fn credential(&self, token: &str) -> Option<&Credential> {
        let hash = Credential::hash(token);
        self.credentials.iter().find(|credential| credential.sha256.eq_ignore_ascii_case(&hash))
    }

    /// Where a certificate, key or token is.
    pub fn key_path(&self, file: &str) -> PathBuf {
        self.folder.join(&self.keys).join(file)
    }

    /// The text of such a file. Only a certificate may be open to everybody.
    pub fn read_key(&self, file: &str) -> Result<String, ConfigError> {
        let path = self.key_path(file);
        let text =
            fs::read_to_string(&path).and_then(|text| Ok((text, fs::metadata(&path)?.permissions().mode())));
        match text {
            Ok((text, mode)) if mode & 0o007 == 0 || file.ends_with(".pem") => Ok(text),
            Ok(_) => Err(ConfigError {
                path,
                cause: "every user can get at it; make it private with chmod 600".into(),
            }),
            Err(error) => Err(ConfigError { path, cause: error.to_string() }),
        }
    }

    /// What a client of this cluster needs: `token`, or else that of the credential with this name.
    pub fn access(&self, credential: &str, token: Option<String>) -> Result<Access, ConfigError> {
        if !self.is_secure() {
            return Ok(Access::default());
        }
        let advise = |error: ConfigError| ConfigError {
            cause: error.cause + "; --credential names another token there, and TWINLOG_TOKEN holds one",
            ..error
        };
        let token =
            token.map_or_else(|| self.read_key(&format!("{credential}.token")).map_err(advise), Ok)?;
        Ok(Access { authority: Some(self.read_key("ca.pem")?), token: Some(token.trim().into()), why: None })
    }

    /// A hash of what a running node can take anew: members, addresses and credentials.
    pub fn digest(&self) -> u64 {
        let nodes = self.nodes.iter().map(|node| (&node.name, node.witness, node.url(), node.peer_address()));
        twinlog_proto::content_hash(
            &format!("{:?}", BTreeSet::from_iter(nodes)),
            format!("{:?}", self.credentials).as_bytes(),
        )
    }
}
