//! What an operator looks at: the dashboard with all that it calls, probes and metrics.

use axum::{
    Extension, Json, Router,
    extract::{Path, Query, rejection::QueryRejection},
    http::{HeaderMap, StatusCode, header},
    response::IntoResponse,
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};
use twinlog_client::{Access, InputId};
use twinlog_node::{Call, Reply};

use super::{Problem, parameters};
use crate::{
    Survey,
    guard::{self, Caller},
    hub::Handle,
    metrics,
};

/// The dashboard shows so many held inputs.
const HELD_MAX: usize = 100;
const POLICY: &str = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'";
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("../../dashboard/index.html")),
    ("/dashboard/style.css", "text/css", include_str!("../../dashboard/style.css")),
    ("/dashboard/app.js", "text/javascript", include_str!("../../dashboard/app.js")),
    ("/dashboard/charts.js", "text/javascript", include_str!("../../dashboard/charts.js")),
];

pub(super) fn routes(node: Handle) -> Router {
    let files = FILES.into_iter().fold(Router::new(), |routes, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, text)))
    });
    files
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(move || ready(node.clone())))
        .route("/metrics", get(scrape))
        .route("/v1/status", get(status))
        .route("/v1/held", get(held))
        .route("/v1/held/{id}/redrive", post(redrive))
}

async fn ready(node: Handle) -> Result<&'static str, Problem> {
    match node.line().call(Call::Status).await {
        Ok(Reply::Status(status)) if status.is_ready => Ok("ok\n"),
        _ => Err(Problem(
            StatusCode::SERVICE_UNAVAILABLE,
            "the node has not caught up, or is shutting down".into(),
        )),
    }
}

async fn scrape(Extension(caller): Extension<Caller>) -> Result<impl IntoResponse, Problem> {
    let text = metrics::render(&caller.setup)
        .await
        .map_err(|error| Problem(StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

async fn status(Extension(Caller { setup, .. }): Extension<Caller>) -> Result<Json<Value>, Problem> {
    let client = setup.client()?;
    Ok(Json(Survey::take(&setup.config, client).await.in_detail(client).await.to_json()))
}

async fn held(Extension(Caller { setup, .. }): Extension<Caller>) -> Result<Json<Value>, Problem> {
    let (codec, client) = (setup.codec().await?, setup.client()?.clone());
    let rows = client.rows(twinlog_proto::system::HELD.name, None).await?;
    // There may be millions, and this thread also sends the heartbeats.
    let describe = move || {
        let mut held: Vec<((String, u64), twinlog_client::Held)> = rows.decode()?;
        held.sort_by_key(|((_, seq), held)| std::cmp::Reverse((held.txn, *seq)));
        let inputs = Vec::from_iter(held.iter().take(HELD_MAX).map(|(_, held)| codec.held(held)));
        Ok(Json(json!({ "total": held.len(), "inputs": inputs })))
    };
    tokio::task::spawn_blocking(describe).await.expect("decoding does not panic")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Why {
    why: Option<String>,
}

async fn redrive(
    Extension(Caller { setup, .. }): Extension<Caller>,
    Path(id): Path<String>,
    headers: HeaderMap,
    why: Result<Query<Why>, QueryRejection>,
) -> Result<Json<Value>, Problem> {
    let id: InputId = id.parse().map_err(|why: &str| Problem(StatusCode::BAD_REQUEST, why.into()))?;
    // With the caller's own token, so that the log says who it was.
    let access = Access {
        token: guard::token(&headers).map(String::from),
        why: parameters(why)?.why,
        ..setup.access.clone()
    };
    let (codec, client) =
        (setup.codec().await?, setup.config.client(&access)?.with_timeout(super::REDRIVE_PATIENCE));
    Ok(Json(codec.redriven(&id, &client.redrive(std::slice::from_ref(&id)).await?[0])))
}
