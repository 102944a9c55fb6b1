//! The HTTP API.

use serde_json::{Value, json};

use crate::support::Cluster;

pub struct Response {
    pub status: u16,
    retry_after: bool,
    pub text: String,
}

impl Response {
    pub fn lines(&self) -> Vec<Value> {
        self.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }
}

/// Posts `body`, or gets if it is empty.
pub fn request(url: &str, headers: &[(&str, &str)], body: &str) -> Response {
    let agent: ureq::Agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let request =
        ureq::http::Request::builder().method(if body.is_empty() { "GET" } else { "POST" }).uri(url);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let mut response = agent.run(request.body(body).unwrap()).unwrap();
    let (status, retry_after) = (response.status().as_u16(), response.headers().contains_key("retry-after"));
    Response { status, retry_after, text: response.body_mut().read_to_string().unwrap() }
}

const DEPOSIT: &str = r#"{"account": 1, "amount": 10}"#;

#[test]
fn an_idempotency_key_gives_the_same_answer_on_any_node_and_after_a_failover() {
    let mut cluster = Cluster::start("", "");
    let (primary, backup) = cluster.pair();
    let [at_primary, at_backup] =
        [&primary, &backup].map(|name| format!("{}/v1/inputs/Deposit", cluster.url(name)));
    let key = [("Idempotency-Key", "k1")];
    let first = request(&at_backup, &key, DEPOSIT).json();
    assert_eq!((&first["outcome"], &first["reply"]), (&json!("committed"), &json!({ "balance": "10" })));
    assert_eq!(request(&at_primary, &key, r#"{"amount": "10", "account": 1}"#).json(), first);
    assert_eq!(request(&at_primary, &key, r#"{"account": 1, "amount": 11}"#).status, 422);

    cluster.kill(&primary);
    cluster.wait_for("degraded");
    assert_eq!(request(&at_backup, &key, DEPOSIT).json(), first);
    assert_eq!(request(&at_backup, &[], DEPOSIT).json()["reply"]["balance"], "20");
    let url = cluster.url(&backup);
    assert_eq!(
        request(&format!("{url}/v1/state/accounts/1"), &[], "").json()["value"],
        json!({ "balance": "20" })
    );
    let posting = request(&format!("{url}/v1/channels/postings?from=2&follow=false"), &[], "").json();
    assert_eq!(
        (&posting["seq"], &posting["message"]),
        (&json!(2), &json!({ "from": "0", "to": "1", "amount": "10" }))
    );

    cluster.kill("witness");
    cluster.wait_for("unavailable");
    let refused = request(&at_backup, &[], DEPOSIT);
    assert_eq!((refused.status, refused.retry_after), (503, true));
    cluster.start_node("witness");
    assert_eq!(cluster.balances("")[&1], 20);
}

#[test]
fn a_bad_request_gets_its_cause_and_changes_nothing() {
    let cluster = Cluster::start("", "");
    let large = format!(r#"{{"from": 1, "to": 2, "amount": 1, "memo": "{}"}}"#, "m".repeat(1 << 20));
    for (path, header, body, status, cause) in [
        ("inputs/Deposit", None, r#"{"acount": 1}"#, 400, "acount"),
        ("inputs/Deposit", None, r#"{"account": -1}"#, 400, "account"),
        ("inputs/Deposit", None, r#"{"account": 1, "amount": 1.5}"#, 400, "amount"),
        ("inputs/Deposit", None, r#"{"account": 1, "amount": 1} {}"#, 400, "trailing"),
        ("inputs/Deposit", None, r#"{"account": 18446744073709551616, "amount": 1}"#, 400, "out of range"),
        ("inputs/Deposit", None, r#"{"account": 1, "amount": 9007199254740993.0}"#, 400, "exactly"),
        ("inputs/Deposit", None, r#"{"account": 1, "amount": 5, "amount": 7}"#, 400, "twice"),
        ("inputs/Deposit", None, "{", 400, "EOF"),
        ("inputs/Withdraw", None, "{}", 404, "Deposit, Transfer"),
        ("inputs/Transfer", None, &large, 413, "limit"),
        ("inputs/Deposit", Some(("Idempotency-Key", "")), DEPOSIT, 400, "Idempotency-Key"),
        ("inputs/Deposit", Some(("Origin", "http://localhost")), DEPOSIT, 403, "web pages"),
        ("state/accounts/1", Some(("Host", "rebound.invalid")), "", 403, "other hosts"),
        ("state/accounts/x", None, "", 400, "whole number"),
        ("state/accounts/1", None, "", 404, "no row"),
        ("state/acounts/1", None, "", 404, "accounts"),
        ("channels/posts", None, "", 404, "postings"),
        ("channels/postings?from=x", None, "", 400, "from"),
    ] {
        let response = request(&format!("{}/v1/{path}", cluster.url("a")), header.as_slice(), body);
        assert!(
            response.status == status && response.text.contains(cause),
            "{path}: {} {}",
            response.status,
            response.text
        );
    }
    assert!(cluster.status()["counters"].as_object().unwrap().values().all(|count| count == 0));
}

#[test]
fn a_poison_request_that_is_quarantined_says_so_under_its_key() {
    let cluster = Cluster::start("", "");
    cluster.deposit(1, 10);
    let (url, key) = (format!("{}/v1/inputs/Transfer", cluster.url("b")), [("Idempotency-Key", "k")]);
    let poison = r#"{"from": 1, "to": 2, "amount": 1, "memo": "drill:error"}"#;
    assert_eq!(request(&url, &key, poison).status, 503);
    cluster.wait_for("halted");
    cluster.run("resume --quarantine").ok();
    assert_eq!(request(&url, &key, poison).json()["outcome"], "quarantined");
    assert_eq!(cluster.wait_for("protected")["counters"]["quarantined"], 1);
}
