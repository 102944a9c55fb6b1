//! A node's side of TLS: for its clients, and mutual with its peers.

use std::{io, sync::Arc};

use anyhow::{Context, ensure};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        ClientConfig, RootCertStore, ServerConfig,
        client::verify_server_name,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
        server::{ParsedCertificate, WebPkiClientVerifier},
    },
};

use crate::{Config, NodeConfig};

/// A connection, with TLS or without.
pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// The name in a node's certificate by which its peers know it, on whichever host it runs.
pub fn certified_name(node: &str) -> String {
    format!("{:016x}.node.twinlog", twinlog_proto::content_hash(node, &[]))
}

/// How a node opens connections. In a cluster without credentials it leaves them as they are.
#[derive(Clone)]
pub(crate) struct Tls(Option<Sides>);

#[derive(Clone)]
struct Sides {
    for_clients: TlsAcceptor,
    for_peers: TlsAcceptor,
    to_peers: TlsConnector,
}

/// What the other end of a peer's connection has shown.
pub(crate) struct Shown(Option<CertificateDer<'static>>);

impl Shown {
    pub fn is_node(&self, name: &str) -> bool {
        let check =
            |cert| verify_server_name(&ParsedCertificate::try_from(cert).ok()?, &server_name(name)).ok();
        self.0.as_ref().is_none_or(|cert| check(cert).is_some())
    }
}

fn server_name(node: &str) -> ServerName<'static> {
    certified_name(node).try_into().expect("it is made of hexadecimal digits")
}

impl Tls {
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, but the other provider is a large C library"
    )]
    pub fn load(config: &Config, me: &NodeConfig) -> anyhow::Result<Tls> {
        if !config.is_secure() {
            return Ok(Tls(None));
        }
        let (name, provider) = (&me.name, Arc::new(tokio_rustls::rustls::crypto::ring::default_provider()));
        let certificates = |file: &str| {
            let all = CertificateDer::pem_slice_iter(config.read_key(file)?.as_bytes())
                .collect::<Result<Vec<_>, _>>();
            all.ok().filter(|all| !all.is_empty()).with_context(|| format!("{file} holds no certificate"))
        };
        let (mut roots, chain) = (RootCertStore::empty(), certificates(&format!("{name}.pem"))?);
        roots.add_parsable_certificates(certificates("ca.pem")?);
        let key = PrivateKeyDer::from_pem_slice(config.read_key(&format!("{name}.key"))?.as_bytes());
        let key = key.with_context(|| format!("{name}.key holds no key"))?;
        ensure!(
            Shown(Some(chain[0].clone())).is_node(name),
            "{name}.pem is not the certificate of node {name}"
        );

        let server =
            || ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
        let mut for_clients =
            server()?.with_no_client_auth().with_single_cert(chain.clone(), key.clone_key())?;
        for_clients.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone()).build()?;
        let for_peers =
            server()?.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), key.clone_key())?;
        let client =
            ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
        let to_peers = client.with_root_certificates(roots).with_client_auth_cert(chain, key)?;
        let [for_clients, for_peers] = [for_clients, for_peers].map(|config| Arc::new(config).into());
        Ok(Tls(Some(Sides { for_clients, for_peers, to_peers: Arc::new(to_peers).into() })))
    }

    pub async fn accept_client(&self, stream: TcpStream) -> io::Result<Box<dyn Socket>> {
        let Some(sides) = &self.0 else { return Ok(Box::new(stream)) };
        Ok(Box::new(sides.for_clients.accept(stream).await?))
    }

    pub async fn accept_peer(&self, stream: TcpStream) -> io::Result<(Box<dyn Socket>, Shown)> {
        let Some(sides) = &self.0 else { return Ok((Box::new(stream), Shown(None))) };
        let stream = sides.for_peers.accept(stream).await?;
        let cert = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
        Ok((Box::new(stream), Shown(Some(cert.ok_or(io::ErrorKind::PermissionDenied)?))))
    }

    pub async fn connect_to_peer(&self, name: &str, stream: TcpStream) -> io::Result<Box<dyn Socket>> {
        let Some(sides) = &self.0 else { return Ok(Box::new(stream)) };
        Ok(Box::new(sides.to_peers.connect(server_name(name), stream).await?))
    }
}
