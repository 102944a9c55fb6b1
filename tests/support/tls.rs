//! Certificates for servers on loopback, and a proxy that puts TLS in front of one that has none.

use std::{fs, path::PathBuf, sync::Arc};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

/// `ca.pem`, and the `cert.pem` and `key.pem` that it has signed for loopback.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Certificates {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, format!("authority {}", fastrand::u64(..)));
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (key, names) = (KeyPair::generate().unwrap(), ["localhost", "127.0.0.1"].map(String::from));
        let cert = CertificateParams::new(names).unwrap().signed_by(&key, &authority).unwrap();
        let certificates = Certificates(tempfile::tempdir().unwrap());
        for (name, pem) in [("ca", authority.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())] {
            fs::write(certificates.file(name), pem).unwrap();
        }
        certificates
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(format!("{name}.pem"))
    }

    /// The line by which a connector trusts them, and shows them too.
    pub fn setting(&self) -> String {
        let [ca, cert, key] = ["ca", "cert", "key"].map(|name| self.file(name));
        format!("tls = {{ ca = {ca:?}, cert = {cert:?}, key = {key:?} }}")
    }

    /// Serves a port with TLS. Where the server names its own port after its host, as Kafka does, it names this one.
    #[allow(deprecated, reason = "the process has one provider")]
    pub fn proxy(&self, runtime: &Runtime, target: u16) -> u16 {
        let (cert, key) = (
            CertificateDer::from_pem_file(self.file("cert")),
            PrivateKeyDer::from_pem_file(self.file("key")),
        );
        let config =
            ServerConfig::builder().with_no_client_auth().with_single_cert(vec![cert.unwrap()], key.unwrap());
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass(acceptor.clone(), client, [target, port]));
            }
        });
        port
    }
}

async fn pass(acceptor: TlsAcceptor, client: TcpStream, ports: [u16; 2]) -> std::io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(acceptor.accept(client).await?);
    let (mut from_server, mut to_server) = TcpStream::connect(("127.0.0.1", ports[0])).await?.into_split();
    let [old, new] = ports.map(|port| [&b"127.0.0.1\0\0"[..], &port.to_be_bytes()].concat());
    let answering = async {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = from_server.read(&mut buffer).await? {
            while let Some(start) = buffer[..length].windows(old.len()).position(|bytes| bytes == old) {
                buffer[start..][..new.len()].copy_from_slice(&new);
            }
            to_client.write_all(&buffer[..length]).await?;
            to_client.flush().await?;
        }
        Ok(())
    };
    tokio::select! {
        end = answering => end,
        end = tokio::io::copy(&mut from_client, &mut to_server) => end.map(drop),
    }
}
