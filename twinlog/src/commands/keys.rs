//! Making a cluster's certificates, keys and tokens, and changing its file.

use std::{
    fs::{self, DirBuilder},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::{Context, anyhow};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::rand::{SystemRandom, generate};
use tempfile::NamedTempFile;
use toml_edit::DocumentMut;
use twinlog_server::{Config, NodeConfig, certified_name};

use crate::program::bad_use;

/// Replaces a file as a whole. A new one is private to its owner.
fn replace(path: &Path, text: &str) -> anyhow::Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(Path::new("."));
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut file = NamedTempFile::new_in(folder)?;
        path.metadata().map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(path)?)
    };
    write().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn write(config: &Config, file: &str, text: &str) -> anyhow::Result<()> {
    replace(&config.key_path(file), &format!("{}\n", text.trim_end()))
}

/// Changes `twinlog.toml`, keeping its comments. `prepare` gets the new settings once they are known to be good.
pub(super) fn edit_settings(
    folder: &Path,
    change: impl FnOnce(&mut DocumentMut) -> anyhow::Result<String>,
    prepare: impl FnOnce(&Config) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let path = folder.join(Config::FILE).canonicalize()?;
    let mut document = fs::read_to_string(&path)?.parse()?;
    let appended = change(&mut document)?;
    let text = format!("{document}{appended}");
    prepare(&Config::parse(folder, &text)?)?;
    replace(&path, &text)
}

/// Takes the `[[kind]]` table of this name out, and returns it.
pub(super) fn take_table(
    document: &mut DocumentMut,
    kind: &str,
    name: &str,
) -> anyhow::Result<toml_edit::Table> {
    let tables = document.get_mut(kind).and_then(|tables| tables.as_array_of_tables_mut());
    let is_it = |table: &toml_edit::Table| table.get("name").and_then(|name| name.as_str()) == Some(name);
    let found = tables.and_then(|tables| {
        let place = tables.iter().position(is_it)?;
        Some(tables.remove(place))
    });
    found.ok_or_else(|| bad_use(format!("there is no {kind} {name}")))
}

pub(super) fn new_token() -> anyhow::Result<String> {
    let random = generate::<[u8; 32]>(&SystemRandom::new())
        .map_err(|_| anyhow!("the system gives no random numbers"))?;
    Ok(random.expose().map(|byte| format!("{byte:02x}")).concat())
}

fn authority() -> CertificateParams {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.distinguished_name.push(DnType::CommonName, "twinlog cluster");
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    authority
}

pub(super) fn found_authority(config: &Config) -> anyhow::Result<()> {
    if config.key_path("ca.pem").exists() {
        return Err(bad_use(format!("{} exists already", config.key_path("ca.pem").display())));
    }
    let key = KeyPair::generate()?;
    write(config, "ca.key", &key.serialize_pem())?;
    write(config, "ca.pem", &authority().self_signed(&key)?.pem())
}

/// Gives a node a new key, and a certificate for its name and its host.
pub(super) fn certify(config: &Config, node: &NodeConfig) -> anyhow::Result<()> {
    let issuer = Issuer::new(authority(), KeyPair::from_pem(&config.read_key("ca.key")?)?);
    let names = [certified_name(&node.name), node.host(), "localhost".into()];
    let (key, mut cert) = (KeyPair::generate()?, CertificateParams::new(names)?);
    cert.distinguished_name.push(DnType::CommonName, format!("twinlog node {}", node.name));
    cert.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    cert.use_authority_key_identifier_extension = true;
    write(config, &format!("{}.key", node.name), &key.serialize_pem())?;
    write(config, &format!("{}.pem", node.name), &cert.signed_by(&key, &issuer)?.pem())
}
