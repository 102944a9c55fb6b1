//! The HTTP API. It is a client of the cluster like any other, so every node can take every request.

mod log;

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{
        DefaultBodyLimit, Path, Query, Request, State,
        rejection::{BytesRejection, QueryRejection},
    },
    http::{HeaderMap, StatusCode, header, uri::Authority},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures_util::Stream;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, OnceCell},
    task::spawn_blocking,
    time::timeout,
};
use twinlog_client::{Client, Codec, CodecError, DenialKind, Error, Outcome, Producer, Stop, Stopped};
use twinlog_proto::system::{HTTP_SOURCES, NO_ROOM_FOR_KEY, STOPS};

use crate::Config;

/// How long a request waits for a primary before it is turned away untouched.
const PRIMARY_PATIENCE: Duration = Duration::from_secs(1);
/// How long a request that has been sent on waits for its outcome.
const ANSWER_PATIENCE: Duration = Duration::from_secs(3);
/// A larger body is parsed on another thread, since this one also sends the heartbeats.
const INLINE_BYTES_MAX: usize = 16 << 10;
const KEY_BYTES_MAX: usize = 255;
/// JSON can be this many times as large as the message that it describes, as when text is escaped.
const JSON_FACTOR: usize = 6;

pub(crate) fn routes(config: &Config) -> Router {
    let urls = config.nodes.iter().filter(|node| !node.witness).map(|node| node.url()).collect();
    let gateway =
        Gateway { urls, client: OnceCell::new(), codec: Mutex::default(), producer: Mutex::default() };
    Router::new()
        .route("/v1/inputs/{type}", post(post_input))
        .route("/v1/state/{table}/{key}", get(get_row))
        .route("/v1/channels/{name}", get(get_channel))
        .merge(log::routes())
        .route("/healthz", get("ok\n"))
        .layer(DefaultBodyLimit::max(JSON_FACTOR * config.max_input_size.0 as usize + 4096))
        .with_state(Arc::new(gateway))
}

/// Keeps web pages out: any page may post to loopback, and can read from it by rebinding its own name.
pub(crate) fn guard(routes: Router) -> Router {
    async fn check(request: Request, next: Next) -> Response {
        let header = || request.headers().get(header::HOST)?.to_str().ok()?.parse::<Authority>().ok();
        let is_local = request.uri().authority().cloned().or_else(header).is_none_or(|authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        });
        if is_local && !request.headers().contains_key(header::ORIGIN) {
            return next.run(request).await;
        }
        Problem(StatusCode::FORBIDDEN, "requests from web pages and for other hosts are refused".into())
            .into_response()
    }
    routes
        .fallback(async || Problem(StatusCode::NOT_FOUND, "there is no such path".into()))
        .layer(middleware::from_fn(check))
}

/// An error response.
struct Problem(StatusCode, String);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let retry = (self.0 == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        (self.0, retry, Json(json!({ "error": self.1 }))).into_response()
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Problem {
        let status = match &error {
            Error::Denied(denial) if denial.kind == DenialKind::Invalid => StatusCode::BAD_REQUEST,
            Error::Denied(denial) if denial.kind == DenialKind::NotFound => StatusCode::NOT_FOUND,
            Error::Denied(denial) if denial.kind == DenialKind::Gone => StatusCode::GONE,
            Error::Denied(denial) if denial.kind == DenialKind::OverLimit => StatusCode::UNPROCESSABLE_ENTITY,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Problem(status, error.to_string())
    }
}

impl From<CodecError> for Problem {
    fn from(error: CodecError) -> Problem {
        match error {
            CodecError::Unknown(message) => Problem(StatusCode::NOT_FOUND, message),
            CodecError::Invalid(message) => Problem(StatusCode::BAD_REQUEST, message),
        }
    }
}

struct Gateway {
    urls: Vec<String>,
    client: OnceCell<Client>,
    /// With the term of the leader that it came from. Another leader may run another build.
    codec: Mutex<Option<(u64, Arc<Codec>)>>,
    /// One anonymous source for all of this node's requests, so that they are batched together.
    producer: Mutex<Option<Producer>>,
}

impl Gateway {
    async fn client(&self) -> Result<&Client, Error> {
        self.client.get_or_try_init(async || Ok(Client::new(&self.urls)?.with_timeout(ANSWER_PATIENCE))).await
    }

    /// The codec, once there is a leader.
    async fn codec(&self) -> Result<Arc<Codec>, Problem> {
        let client = self.client().await?;
        patiently(async {
            let (mut cached, term) = (self.codec.lock().await, client.leadership().map(|leader| leader.term));
            if cached.as_ref().is_none_or(|(known, _)| Some(*known) != term) {
                let codec = client.codec().await?;
                *cached = Some((term.unwrap_or(0), Arc::new(codec)));
            }
            Ok(cached.as_ref().map(|(_, codec)| codec.clone()).expect("it has just been filled"))
        })
        .await
    }

    /// The producer, once there is a leader that takes inputs.
    async fn producer(&self) -> Result<Producer, Problem> {
        let client = self.client().await?;
        patiently(async {
            client.until_accepting().await;
            let mut cached = self.producer.lock().await;
            match cached.as_ref().filter(|producer| !producer.has_failed()) {
                Some(producer) => Ok(producer.clone()),
                None if client.get::<Stop>(STOPS.name, &Stopped::source_of(HTTP_SOURCES)).await?.is_some() => {
                    let why = "a failure has stopped all HTTP inputs, until `resume --source http`; nothing was done";
                    Err(DenialKind::Unavailable.because(why).into())
                }
                None => Ok(cached.insert(client.producer(HTTP_SOURCES).await?).clone()),
            }
        })
        .await
    }
}

async fn patiently<T>(step: impl Future<Output = Result<T, Error>>) -> Result<T, Problem> {
    let no_primary =
        |_| Problem(StatusCode::SERVICE_UNAVAILABLE, "no primary takes requests; nothing was done".into());
    Ok(timeout(PRIMARY_PATIENCE, step).await.map_err(no_primary)??)
}

fn idempotency_key(headers: &HeaderMap) -> Result<&str, Problem> {
    let mut keys = headers.get_all("idempotency-key").iter();
    let Some(key) = keys.next() else { return Ok("") };
    let key =
        key.to_str().ok().filter(|key| (1..=KEY_BYTES_MAX).contains(&key.len()) && keys.next().is_none());
    key.ok_or_else(|| {
        Problem(
            StatusCode::BAD_REQUEST,
            format!("give one Idempotency-Key of 1 to {KEY_BYTES_MAX} ASCII characters"),
        )
    })
}

async fn post_input(
    State(gateway): State<Arc<Gateway>>,
    Path(type_name): Path<String>,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<Value>, Problem> {
    let body = body.map_err(|rejection| Problem(rejection.status(), rejection.body_text()))?;
    let (key, codec) = (idempotency_key(&headers)?, gateway.codec().await?);
    let descriptor = codec.input_type(&type_name)?;
    let (kind, is_large) = (descriptor.clone(), body.len() > INLINE_BYTES_MAX);
    let encode = move || Codec::from_json(&kind, &body);
    let payload =
        if is_large { spawn_blocking(encode).await.expect("parsing does not panic") } else { encode() }?;
    let bytes_max = codec.catalog().input_bytes_max;
    if payload.len() as u64 > bytes_max {
        return Err(Problem(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the message has {} bytes, and the limit is {bytes_max}", payload.len()),
        ));
    }

    let receipt = gateway.producer().await?.send_encoded(descriptor.full_name(), key, &payload).await?;
    let answer = receipt.await.map_err(|error| {
        let advice =
            "the input may or may not have taken effect; repeat it only under the same Idempotency-Key";
        Problem(StatusCode::SERVICE_UNAVAILABLE, format!("{error}; {advice}"))
    })?;
    if answer.outcome == Outcome::Refused {
        let is_full = answer.reason() == NO_ROOM_FOR_KEY;
        let status = if is_full { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::UNPROCESSABLE_ENTITY };
        return Err(Problem(status, answer.reason().into()));
    }
    Ok(Json(json!({
        "outcome": answer.outcome.name(),
        "txn": answer.txn,
        "reply": answer.raw_reply().map(|reply| codec.typed(reply)),
        "reason": Some(answer.reason()).filter(|reason| !reason.is_empty()),
    })))
}

async fn get_row(
    State(gateway): State<Arc<Gateway>>,
    Path((table, key)): Path<(String, String)>,
    given: Result<Query<log::At>, QueryRejection>,
) -> Result<Response, Problem> {
    if let Some(at) = parameters(given)?.at {
        return log::row_at(&gateway, table, key, at).await;
    }
    let codec = gateway.codec().await?;
    let table = codec.table(&table)?;
    let rows = gateway.client().await?.rows(&table.name, Some(Codec::parse_key(table, &key)?)).await?;
    let absent = || Problem(StatusCode::NOT_FOUND, format!("table {} has no row {key}", table.name));
    let mut body = Vec::new();
    let written = codec.write_row(table, rows.txn, rows.iter().next().ok_or_else(absent)?, &mut body);
    written.map_err(|error| Problem(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ChannelQuery {
    #[serde(default)]
    from: u64,
    follow: Option<bool>,
}

async fn get_channel(
    State(gateway): State<Arc<Gateway>>,
    Path(name): Path<String>,
    query: Result<Query<ChannelQuery>, QueryRejection>,
) -> Result<Response, Problem> {
    let query = parameters(query)?;
    let mut codec = gateway.codec().await?;
    let outputs = gateway.client().await?.subscribe(&name).from(query.from);
    let mut outputs = if query.follow == Some(false) { outputs.until_end() } else { outputs };
    outputs.connect().await?;
    let chunks = async_stream::try_stream! {
        while let Some(first) = outputs.next().await? {
            codec = gateway.codec().await.unwrap_or(codec);
            let mut chunk = Vec::new();
            codec.write_output(&first, &mut chunk)?;
            while chunk.len() < 64 << 10 {
                let Some(output) = outputs.try_next()? else { break };
                codec.write_output(&output, &mut chunk)?;
            }
            yield chunk;
            // Writing JSON is slow, and this thread also sends the heartbeats.
            tokio::task::yield_now().await;
        }
    };
    Ok(lines(chunks))
}

fn parameters<T>(given: Result<Query<T>, QueryRejection>) -> Result<T, Problem> {
    given.map(|Query(given)| given).map_err(|rejection| Problem(rejection.status(), rejection.body_text()))
}

/// A response of JSON lines.
fn lines(chunks: impl Stream<Item = anyhow::Result<Vec<u8>>> + Send + 'static) -> Response {
    ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(chunks)).into_response()
}
