//! Who may call what. Every request passes here, over HTTP and gRPC alike.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderName, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use tonic::Status;
use twinlog_proto::{Denial, DenialKind};

use crate::{
    Credential, NODES_CREDENTIAL, Right,
    http::Problem,
    setup::{Current, Setup},
};

/// Who has made a request.
#[derive(Clone)]
pub(crate) struct Caller {
    /// There is none in a cluster without credentials, where anybody may do anything.
    credential: Option<Credential>,
    pub setup: Arc<Setup>,
}

/// Marks the response to a caller that is known.
#[derive(Clone)]
pub(crate) struct Admitted;

impl Caller {
    pub fn under(self, setup: Arc<Setup>) -> Caller {
        Caller { setup, ..self }
    }

    pub fn name(&self) -> Option<&str> {
        self.credential.as_ref().map(|credential| credential.name.as_str())
    }

    pub fn has(&self, right: Right) -> bool {
        self.credential.as_ref().is_none_or(|credential| credential.has(right))
    }

    pub fn check(&self, right: Right) -> Result<(), Denial> {
        let lacks = || {
            format!("credential {} lacks the right {right:?}", self.name().unwrap_or_default()).to_lowercase()
        };
        self.has(right).then_some(()).ok_or_else(|| DenialKind::Forbidden.because(lacks()))
    }

    pub fn may_be_a_node(&self) -> bool {
        self.name().is_none_or(|name| name == NODES_CREDENTIAL)
    }

    /// The name that its sources and consumers are bound to. An admin has none, and may use any.
    pub fn binding(&self) -> String {
        self.name().filter(|_| !self.has(Right::Admin)).unwrap_or_default().into()
    }
}

/// What a path needs. Whatever is not named here needs the admin right.
enum Need {
    Nothing,
    AnyCredential,
    Right(Right),
}

fn need(method: &Method, path: &str) -> Need {
    match (path.strip_prefix("/twinlog.v1.Twinlog/"), path) {
        (Some("Watch" | "ReadState"), _) => Need::AnyCredential,
        (Some("Produce"), _) => Need::Right(Right::Send),
        (Some("Subscribe" | "Acknowledge" | "ReadLog" | "Ask" | "Status"), _) => Need::Right(Right::Read),
        (Some(_), _) => Need::Right(Right::Admin),
        (_, "/" | "/healthz" | "/readyz") => Need::Nothing,
        _ if path.starts_with("/dashboard/") || path.starts_with("/grpc.health.") => Need::Nothing,
        _ if path.starts_with("/grpc.reflection.") => Need::AnyCredential,
        _ if path.starts_with("/v1/inputs/") => Need::Right(Right::Send),
        _ if method == Method::GET || method == Method::HEAD => Need::Right(Right::Read),
        _ => Need::Right(Right::Admin),
    }
}

fn text(headers: &HeaderMap, name: impl Into<HeaderName>) -> Option<&str> {
    headers.get(name.into())?.to_str().ok()
}

pub(crate) fn token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Keeps other sites' pages out. Any page may post to loopback, and can read from it by rebinding its own name.
fn is_from_another_site(request: &Request, is_secure: bool) -> bool {
    let headers = request.headers();
    let host =
        request.uri().authority().cloned().or_else(|| text(headers, header::HOST)?.parse::<Authority>().ok());
    let is_loopback = |authority: &Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    };
    let origin =
        headers.get(header::ORIGIN).map(|origin| origin.to_str().ok()?.split_once("://")?.1.parse().ok());
    // A page can also have the browser fetch without an origin, as it does a picture. A link to the dashboard is fine.
    let site =
        text(headers, HeaderName::from_static("sec-fetch-site")).filter(|_| request.uri().path() != "/");
    !is_secure && !host.as_ref().is_none_or(is_loopback)
        || origin.is_some_and(|origin| origin.is_none() || origin != host)
        || site.is_some_and(|site| !matches!(site, "same-origin" | "none"))
}

pub(crate) async fn check(State(current): State<Current>, mut request: Request, next: Next) -> Response {
    let is_grpc = text(request.headers(), header::CONTENT_TYPE)
        .is_some_and(|kind| kind.starts_with("application/grpc"));
    let refuse = |status, why: &str| match (is_grpc, status) {
        (false, _) => Problem(status, why.into()).into_response(),
        (true, StatusCode::UNAUTHORIZED) => Status::unauthenticated(why).into_http(),
        (true, _) => Status::permission_denied(why).into_http(),
    };
    let (setup, need) = (current.get(), need(request.method(), request.uri().path()));
    let is_secure = setup.config.is_secure();
    if is_from_another_site(&request, is_secure) {
        return refuse(
            StatusCode::FORBIDDEN,
            "requests from other sites' web pages and for other hosts are refused",
        );
    }
    let credential = token(request.headers()).and_then(|token| setup.config.credential(token)).cloned();
    let is_known = credential.is_some() || !is_secure;
    let caller = Caller { credential, setup };
    match need {
        Need::Nothing => {}
        _ if !is_known => {
            return refuse(StatusCode::UNAUTHORIZED, "the token is missing, or is that of no credential");
        }
        Need::Right(right) if let Err(denial) = caller.check(right) => {
            return refuse(StatusCode::FORBIDDEN, &denial.message);
        }
        _ => drop(request.extensions_mut().insert(caller)),
    }
    let mut response = next.run(request).await;
    is_known.then(|| response.extensions_mut().insert(Admitted));
    response
}
