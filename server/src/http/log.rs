//! Questions about the log. An answer is JSON lines, with a line `{"note"}` for what it does not cover.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Query, State, rejection::QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Deserialize;
use serde_json::json;
use twinlog_proto::{Finding, Overview, RowHistory, Show, Sql, StateAt, question::Kind};

use super::{Gateway, Problem, lines, parameters};

type Answered = Result<Response, Problem>;
type Parameters<T> = Result<Query<T>, QueryRejection>;

pub(super) fn routes() -> Router<Arc<Gateway>> {
    Router::new()
        .route("/v1/log/status", get(async |State(gateway)| ask(gateway, Kind::Overview(Overview {})).await))
        .route("/v1/log/show/{txns}", get(show))
        .route("/v1/log/trace/{input}", get(trace))
        .route("/v1/log/history/{table}/{key}", get(history))
        .route("/v1/log/query", get(query))
        .route("/v1/log/verify", get(verify))
        .route("/v1/state/{table}", get(table))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct At {
    pub at: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SqlParameters {
    sql: String,
    #[serde(default)]
    timeout_ms: u32,
}

fn bad(why: &str) -> Problem {
    Problem(StatusCode::BAD_REQUEST, why.into())
}

async fn show(State(gateway): State<Arc<Gateway>>, Path(txns): Path<String>) -> Answered {
    ask(gateway, Kind::Show(txns.parse::<Show>().map_err(bad)?)).await
}

async fn trace(State(gateway): State<Arc<Gateway>>, Path(input): Path<String>) -> Answered {
    ask(gateway, Kind::Trace(input.parse().map_err(bad)?)).await
}

async fn history(
    State(gateway): State<Arc<Gateway>>,
    Path((table, key)): Path<(String, String)>,
) -> Answered {
    ask(gateway, Kind::History(RowHistory { table, key })).await
}

async fn query(State(gateway): State<Arc<Gateway>>, given: Parameters<SqlParameters>) -> Answered {
    let SqlParameters { sql, timeout_ms } = parameters(given)?;
    ask(gateway, Kind::Sql(Sql { text: sql, timeout_ms })).await
}

async fn table(
    State(gateway): State<Arc<Gateway>>,
    Path(table): Path<String>,
    given: Parameters<At>,
) -> Answered {
    ask(gateway, Kind::State(StateAt { table, key: None, at: parameters(given)?.at.unwrap_or_default() }))
        .await
}

pub(super) async fn row_at(gateway: &Gateway, table: String, key: String, at: String) -> Answered {
    let question = Kind::State(StateAt { table, key: Some(key), at });
    let (mut rows, notes) = gateway.client().await?.ask(question).await?.collect().await?;
    Ok(Json(rows.pop().ok_or(Problem(StatusCode::NOT_FOUND, notes.concat()))?).into_response())
}

async fn verify(State(gateway): State<Arc<Gateway>>) -> Answered {
    Ok(Json(gateway.client().await?.verify().await?).into_response())
}

/// An error that comes before the first line gets its status. A later one is a last line, and breaks the response.
async fn ask(gateway: Arc<Gateway>, question: Kind) -> Answered {
    let mut findings = gateway.client().await?.ask(question).await?;
    let mut next = findings.next().await;
    if next.as_ref().is_ok_and(|first| first.as_ref().is_some_and(|first| !first.columns.is_empty())) {
        next = findings.next().await;
    }
    next.as_ref().map_err(Clone::clone)?;
    Ok(lines(async_stream::stream! {
        while let Ok(Some(Finding { lines, note, .. })) = next {
            yield Ok(if note.is_empty() { lines.into() } else { format!("{}\n", json!({ "note": note })).into_bytes() });
            next = findings.next().await;
        }
        if let Err(error) = next {
            yield Ok(format!("\n{}\n", json!({ "error": error.to_string() })).into_bytes());
            tokio::task::yield_now().await;
            yield Err(error.into());
        }
    }))
}
