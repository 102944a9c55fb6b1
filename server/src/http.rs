//! The HTTP API. It is a client of the cluster like any other, so every node can take every request.

mod gateway;
mod log;
mod operate;

use std::time::Duration;

use axum::{
    Extension, Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, FromRequest, Path, Query, Request, rejection::QueryRejection},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures_util::Stream;
pub(crate) use gateway::Cache;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{task::spawn_blocking, time::timeout};
use twinlog_client::{Codec, CodecError, DenialKind, Error, Outcome};
use twinlog_proto::system::{NO_ROOM_FOR_KEY, credential_key};

use crate::{Config, guard::Caller, hub::Handle};

const REDRIVE_PATIENCE: Duration = Duration::from_secs(10);
/// A larger body is parsed on another thread, since this one also sends the heartbeats.
const INLINE_BYTES_MAX: usize = 16 << 10;
const KEY_BYTES_MAX: usize = 255;
/// JSON can be this many times as large as the message that it describes, as when text is escaped.
const JSON_FACTOR: usize = 6;

pub(crate) fn routes(config: &Config, node: Handle, grpc: Router) -> Router {
    Router::new()
        .route("/v1/inputs/{type}", post(post_input))
        .route("/v1/state/{table}/{key}", get(get_row))
        .route("/v1/channels/{name}", get(get_channel))
        .merge(log::routes())
        .merge(operate::routes(node))
        .layer(DefaultBodyLimit::max(JSON_FACTOR * config.max_input_size.0 as usize + 4096))
        .merge(grpc)
        .fallback(async || Problem(StatusCode::NOT_FOUND, "there is no such path".into()))
}

/// An error response.
pub(crate) struct Problem(pub StatusCode, pub String);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let retry = (self.0 == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        let challenge =
            (self.0 == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.0, retry, challenge, Json(json!({ "error": self.1 }))).into_response()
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
    Extension(caller): Extension<Caller>,
    Path(type_name): Path<String>,
    headers: HeaderMap,
    request: Request,
) -> Result<Json<Value>, Problem> {
    let (setup, _sending) = (&caller.setup, caller.setup.cache.begin_sending().await);
    let slow = |_| Problem(StatusCode::REQUEST_TIMEOUT, "the body has come too slowly".into());
    let body =
        timeout(setup.config.request_timeout, Bytes::from_request(request, &())).await.map_err(slow)?;
    let body = body.map_err(|rejection| Problem(rejection.status(), rejection.body_text()))?;
    let (key, codec) = (credential_key(&caller.binding(), idempotency_key(&headers)?), setup.codec().await?);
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

    let receipt =
        setup.producer(caller.name()).await?.send_encoded(descriptor.full_name(), &key, &payload).await?;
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
    Ok(Json(codec.answer(&answer)))
}

async fn get_row(
    Extension(Caller { setup, .. }): Extension<Caller>,
    Path((table, key)): Path<(String, String)>,
    given: Result<Query<log::At>, QueryRejection>,
) -> Result<Response, Problem> {
    if let Some(at) = parameters(given)?.at {
        return log::row_at(&setup, table, key, at).await;
    }
    let codec = setup.codec().await?;
    let table = codec.table(&table)?;
    let rows = setup.client()?.rows(&table.name, Some(Codec::parse_key(table, &key)?)).await?;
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
    Extension(Caller { setup, .. }): Extension<Caller>,
    Path(name): Path<String>,
    query: Result<Query<ChannelQuery>, QueryRejection>,
) -> Result<Response, Problem> {
    let query = parameters(query)?;
    let mut codec = setup.codec().await?;
    let outputs = setup.client()?.subscribe(&name).from(query.from);
    let mut outputs = if query.follow == Some(false) { outputs.until_end() } else { outputs };
    outputs.connect().await?;
    let chunks = async_stream::try_stream! {
        while let Some(first) = outputs.next().await? {
            codec = setup.codec().await.unwrap_or(codec);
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
