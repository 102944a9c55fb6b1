//! HTTP webhooks, by the Standard Webhooks specification.

use std::{
    convert::Infallible,
    fs, io,
    num::NonZero,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::{
    Certificate, Client, Identity, Response,
    header::{CONTENT_TYPE, RETRY_AFTER},
    redirect,
};
use ring::hmac;
use serde::Deserialize;

use crate::{
    BuiltInRules, Format, Link, Outgoing, Outlet, Reaction, Result, Secret, Sink, async_trait, fail,
};

/// So much of a response is read, so that its connection can be used again.
const RESPONSE_BYTES_MAX: usize = 64 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Webhook {
    secret: Option<Secret>,
    /// Signs too, while receivers change from one secret to the other.
    old_secret: Option<Secret>,
    /// With more than one request at a time, outputs may arrive out of order.
    concurrency: Option<NonZero<u16>>,
}

#[async_trait(?Send)]
impl Sink for Webhook {
    async fn write(&self, link: &Link, outlet: &mut Outlet) -> Result<Infallible> {
        let secrets = self.secret.iter().chain(&self.old_secret);
        let keys = secrets.map(|secret| signing_key(&link.secret(secret)?)).collect::<Result<Vec<_>>>()?;
        let client = client(link)?;
        let post = async |outgoing: Outgoing<'_>| {
            let body = if link.settings().format == Format::Json {
                outgoing.line()?.into()
            } else {
                outgoing.body()?
            };
            let (id, timestamp) = (outgoing.id(), SystemTime::UNIX_EPOCH.elapsed()?.as_secs().to_string());
            let signed = [id.as_bytes(), timestamp.as_bytes(), &body].join(&b'.');
            let signatures =
                keys.iter().map(|key| format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(key, &signed))));
            let signature =
                (!keys.is_empty()).then(|| ("webhook-signature", Vec::from_iter(signatures).join(" ")));
            let headers = [("webhook-id", id), ("webhook-timestamp", timestamp)].into_iter().chain(signature);
            let headers = headers
                .chain(outgoing.headers())
                .chain(outgoing.plain_key()?.map(|key| ("twinlog-key", key)));

            let request = client.post(link.urls()[0].clone()).header(CONTENT_TYPE, outgoing.content_type());
            let request = headers.fold(request, |request, (name, value)| request.header(name, value));
            let request = link
                .login()
                .into_iter()
                .fold(request, |request, (user, password)| request.basic_auth(user, Some(password)));
            Ok(async move {
                // A URL's path may be its secret.
                let response =
                    request.body(body).send().await.map_err(|error| io::Error::other(error.without_url()));
                check(link, response.map_err(|error| fail("webhook", "the request failed").caused_by(error))?)
                    .await
            })
        };
        outlet.pump(self.concurrency.map_or(1, |requests| requests.get().into()), post).await
    }

    fn rules(&self) -> BuiltInRules {
        &[("http.410", Reaction::Error), ("http", Reaction::Reconnect)]
    }
}

fn signing_key(secret: &str) -> Result<hmac::Key> {
    let key = secret.strip_prefix("whsec_").and_then(|key| BASE64_STANDARD.decode(key).ok());
    let key = key.filter(|key| (24..=64).contains(&key.len()));
    let key = key
        .ok_or_else(|| fail("settings", "a webhook's secret is whsec_ and then 24 to 64 bytes in Base64"))?;
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &key))
}

fn client(link: &Link) -> Result<Client> {
    let is_https = link.urls()[0].scheme() == "https";
    let (tls, mut builder) =
        (link.tls(is_https)?, Client::builder().redirect(redirect::Policy::none()).no_proxy());
    if let Some(ca) = &tls.ca {
        builder = builder.tls_certs_only(Certificate::from_pem_bundle(&fs::read(ca)?)?);
    } else if !is_https {
        builder = builder.tls_certs_only([]);
    }
    if let Some((cert, key)) = tls.cert.as_ref().zip(tls.key.as_ref()) {
        builder = builder.identity(Identity::from_pem(&[fs::read(cert)?, fs::read(key)?].join(&b'\n'))?);
    }
    Ok(builder.user_agent("twinlog").build()?)
}

async fn check(link: &Link, mut response: Response) -> Result<()> {
    let status = response.status();
    if !status.is_success() {
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        link.retry_after(Duration::from_secs(seconds.unwrap_or(0)));
        return Err(fail(
            &format!("http.{}", status.as_u16()),
            format_args!("the receiver answered {status}"),
        ));
    }
    let mut bytes = 0;
    while let (..RESPONSE_BYTES_MAX, Ok(Some(chunk))) = (bytes, response.chunk().await) {
        bytes += chunk.len();
    }
    Ok(())
}
