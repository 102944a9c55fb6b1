//! Questions about the log. An answer is JSON lines, with a line `{"note"}` for what it does not cover.

use axum::{
    Extension, Json, Router,
    extract::{Path, Query, rejection::QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Deserialize;
use serde_json::json;
use twinlog_proto::{Finding, Overview, RowHistory, Show, Sql, StateAt, Terms, question::Kind};

use super::{Problem, lines, parameters};
use crate::{guard::Caller, setup::Setup};

type Answered = Result<Response, Problem>;
type Parameters<T> = Result<Query<T>, QueryRejection>;

pub(super) fn routes() -> Router {
    let plain =
        |question| get(async move |Extension(caller): Extension<Caller>| ask(&caller.setup, question).await);
    Router::new()
        .route("/v1/log/status", plain(Kind::Overview(Overview {})))
        .route("/v1/log/terms", plain(Kind::Terms(Terms {})))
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

async fn show(Extension(Caller { setup, .. }): Extension<Caller>, Path(txns): Path<String>) -> Answered {
    ask(&setup, Kind::Show(txns.parse::<Show>().map_err(bad)?)).await
}

async fn trace(Extension(Caller { setup, .. }): Extension<Caller>, Path(input): Path<String>) -> Answered {
    ask(&setup, Kind::Trace(input.parse().map_err(bad)?)).await
}

async fn history(
    Extension(Caller { setup, .. }): Extension<Caller>,
    Path((table, key)): Path<(String, String)>,
) -> Answered {
    ask(&setup, Kind::History(RowHistory { table, key })).await
}

async fn query(
    Extension(Caller { setup, .. }): Extension<Caller>,
    given: Parameters<SqlParameters>,
) -> Answered {
    let SqlParameters { sql, timeout_ms } = parameters(given)?;
    ask(&setup, Kind::Sql(Sql { text: sql, timeout_ms })).await
}

async fn table(
    Extension(Caller { setup, .. }): Extension<Caller>,
    Path(table): Path<String>,
    given: Parameters<At>,
) -> Answered {
    ask(&setup, Kind::State(StateAt { table, key: None, at: parameters(given)?.at.unwrap_or_default() }))
        .await
}

pub(super) async fn row_at(setup: &Setup, table: String, key: String, at: String) -> Answered {
    let question = Kind::State(StateAt { table, key: Some(key), at });
    let (mut rows, notes) = setup.client()?.ask(question).await?.collect().await?;
    Ok(Json(rows.pop().ok_or(Problem(StatusCode::NOT_FOUND, notes.concat()))?).into_response())
}

async fn verify(Extension(Caller { setup, .. }): Extension<Caller>) -> Answered {
    Ok(Json(setup.client()?.verify().await?).into_response())
}

/// An error that comes before the first line gets its status. A later one is a last line, and breaks the response.
async fn ask(setup: &Setup, question: Kind) -> Answered {
    let mut findings = setup.client()?.ask(question).await?;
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
