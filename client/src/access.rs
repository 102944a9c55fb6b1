//! Being let into a cluster that has TLS and credentials.

use tonic::{
    Request, Status,
    metadata::{AsciiMetadataValue, BinaryMetadataValue},
    service::Interceptor,
    transport::{Certificate, ClientTlsConfig, Endpoint},
};
use twinlog_proto::WHY_HEADER;

use crate::{Error, Result};

/// Whom a client trusts, and what it says of itself.
#[derive(Clone, Default)]
pub struct Access {
    /// The text of the cluster's `ca.pem`, for `https` URLs.
    pub authority: Option<String>,
    /// A credential's token.
    pub token: Option<String>,
    /// The reason for an operator's actions, which goes into the log with them.
    pub why: Option<String>,
}

/// What is added to each call.
#[derive(Clone)]
pub(crate) struct Headers {
    authorization: Option<AsciiMetadataValue>,
    why: Option<BinaryMetadataValue>,
}

impl Access {
    pub(crate) fn secure(&self, endpoint: Endpoint) -> Result<Endpoint> {
        if endpoint.uri().scheme_str() != Some("https") {
            return Ok(endpoint);
        }
        let authority = self
            .authority
            .as_ref()
            .ok_or(Error::BadAccess("an https URL needs the cluster's ca.pem".into()))?;
        let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)).domain_name(host);
        endpoint.tls_config(tls).map_err(|error| Error::BadAccess(format!("cannot use that ca.pem: {error}")))
    }

    pub(crate) fn headers(&self) -> Result<Headers> {
        let bearer = |token: &String| {
            let mut value: AsciiMetadataValue = format!("Bearer {}", token.trim()).parse().ok()?;
            value.set_sensitive(true);
            Some(value)
        };
        let authorization =
            self.token.as_ref().map(|token| bearer(token).ok_or(Error::BadAccess("that is no token".into())));
        let why = self.why.as_ref().map(|why| BinaryMetadataValue::from_bytes(why.as_bytes()));
        Ok(Headers { authorization: authorization.transpose()?, why })
    }
}

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> std::result::Result<Request<()>, Status> {
        let metadata = request.metadata_mut();
        self.authorization.clone().map(|value| metadata.insert("authorization", value));
        self.why.clone().map(|value| metadata.insert_bin(WHY_HEADER, value));
        Ok(request)
    }
}
