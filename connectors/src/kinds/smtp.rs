//! Mail, for reports of failures.

use std::{convert::Infallible, fs, sync::Mutex};

use lettre::{
    AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor,
    message::{Mailbox, header::ContentType},
    transport::smtp::{
        self,
        client::{Certificate, CertificateStore, Identity, Tls, TlsParameters},
    },
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::Value;

use crate::{BuiltInRules, Error, Link, Outgoing, Outlet, Reaction, Result, Sink, async_trait, fail};

/// Every server takes 64 KB, and the transfer encoding can add a third.
const BODY_BYTES_MAX: usize = 40_000;
const SUBJECT_CHARS_MAX: usize = 150;

type Transport = AsyncSmtpTransport<Tokio1Executor>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Mail {
    from: Mailbox,
    #[serde(deserialize_with = "recipients")]
    to: Vec<Mailbox>,
    /// The last output that was sent, and to how many, so that a refused recipient does not flood those before it.
    #[serde(skip)]
    sent: Mutex<(String, usize)>,
}

fn recipients<'de, D: Deserializer<'de>>(value: D) -> std::result::Result<Vec<Mailbox>, D::Error> {
    let all = lettre::message::Mailboxes::deserialize(value).map(Vec::from_iter)?;
    if all.is_empty() { Err(D::Error::custom("a mail needs a recipient")) } else { Ok(all) }
}

#[async_trait(?Send)]
impl Sink for Mail {
    async fn write(&self, link: &Link, outlet: &mut Outlet) -> Result<Infallible> {
        let transport = &transport(link)?;
        let send = async |outgoing: Outgoing<'_>| {
            let (id, line) = (outgoing.id(), serde_json::from_slice(&outgoing.line()?)?);
            Ok(async move { self.send(transport, id, &line).await })
        };
        outlet.pump(1, send).await
    }

    fn rules(&self) -> BuiltInRules {
        &[("smtp.transient", Reaction::Reconnect)]
    }
}

impl Mail {
    /// Each recipient gets a mail of its own, since one that is refused fails the whole.
    async fn send(&self, transport: &Transport, id: String, line: &Value) -> Result<()> {
        let sent = || self.sent.lock().expect("nothing panics under this lock");
        let done = Some(sent().clone()).filter(|(last, _)| *last == id).map_or(0, |(_, count)| count);
        for (place, recipient) in self.to.iter().enumerate().skip(done) {
            let mail = Message::builder()
                .from(self.from.clone())
                .to(recipient.clone())
                .message_id(Some(format!("<{id}@{}>", self.from.email.domain())))
                .subject(subject(line))
                .header(ContentType::TEXT_PLAIN)
                .body(body(line)?)?;
            transport.send(mail).await.map_err(classify)?;
            *sent() = (id.clone(), place + 1);
        }
        *sent() = Default::default();
        Ok(())
    }
}

fn subject(line: &Value) -> String {
    let (message, text) = (&line["message"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
    let subject = match text(&line["type"]).as_str() {
        "Failure" | "twinlog.v1.Failure" => {
            format!("{}:{} failed: {}", text(&message["source"]), message["seq"], text(&message["error"]))
        }
        other => format!("{other} {}", line["seq"]),
    };
    format!("[twinlog] {subject}").replace(char::is_control, " ").chars().take(SUBJECT_CHARS_MAX).collect()
}

fn body(line: &Value) -> Result<String> {
    let mut message = line["message"].clone();
    // The payload goes last, so that it is what gets cut.
    if let Some(fields) = message.as_object_mut()
        && let Some(payload) = fields.shift_remove("payload")
    {
        fields.insert("payload".into(), payload);
    }
    let text = serde_json::to_string_pretty(&message)?;
    Ok(match text.len() {
        ..=BODY_BYTES_MAX => text,
        _ => format!(
            "{}\n\n(cut short; `log show {}` has all of it)",
            &text[..text.floor_char_boundary(BODY_BYTES_MAX)],
            line["txn"]
        ),
    })
}

/// `smtps` begins with TLS. `smtp` must turn to it if there is a password or any file for it.
fn transport(link: &Link) -> Result<Transport> {
    let (url, files) = (&link.urls()[0], link.tls(true)?);
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let parameters = || -> Result<TlsParameters> {
        let mut tls = TlsParameters::builder(host.into());
        if let Some(ca) = &files.ca {
            tls = tls
                .certificate_store(CertificateStore::None)
                .add_root_certificate(Certificate::from_pem(&fs::read(ca)?)?);
        }
        if let Some((cert, key)) = files.cert.as_ref().zip(files.key.as_ref()) {
            // With rustls, lettre takes what it is given as one certificate in DER.
            tls = tls
                .identify_with(Identity::from_pem(&CertificateDer::from_pem_file(cert)?, &fs::read(key)?)?);
        }
        Ok(tls.build()?)
    };
    let needs_tls = link.login().is_some() || *files != crate::Tls::default();
    let (tls, port) = match url.scheme() {
        "smtps" => (Tls::Wrapper(parameters()?), smtp::SUBMISSIONS_PORT),
        _ if needs_tls => (Tls::Required(parameters()?), smtp::SUBMISSION_PORT),
        _ => (Tls::Opportunistic(parameters()?), smtp::SMTP_PORT),
    };
    let builder = Transport::builder_dangerous(host).port(url.port().unwrap_or(port)).tls(tls);
    Ok(link.login().into_iter().fold(builder, |builder, login| builder.credentials(login.into())).build())
}

fn classify(error: smtp::Error) -> Error {
    let kind = match error.status().map(u16::from) {
        Some(530 | 534 | 535) => "auth",
        Some(..500) => "smtp.transient",
        Some(_) => "smtp.permanent",
        None if error.is_tls() => "tls",
        None if error.is_client() => "smtp.client",
        None => "io",
    };
    fail(kind, "the mail was not sent").caused_by(error)
}
