//! Mistakes in connectors' tables.

use super::{sink, source};
use crate::support::Cluster;

#[test]
fn a_mistake_stops_start_up_with_its_line_and_without_its_secret() {
    let hook = |more: &str| {
        sink("hook", "postings", &format!("type = \"webhook\"\nurl = \"http://127.0.0.1:9\"\n{more}"))
    };
    let nats = |more: &str| source("in", &format!("type = \"nats\"\nurl = \"nats://127.0.0.1:9\"\n{more}"));
    let rule = |keys: &str| format!("[[reconnect_rule]]\n{keys}");
    let mistakes = [
        (hook("secrett = 1"), "unknown field `secrett`"),
        (hook("secret = \"whsec_horse\""), "a secret is given as"),
        (hook("password = \"horse\""), "a secret is given as"),
        (hook("secret = { env = \"TWINLOG_NO_SUCH_SECRET\" }"), "no text in TWINLOG_NO_SUCH_SECRET"),
        (hook("tls = { ca = \"absent.pem\" }"), "there is no file"),
        (
            hook("").replace("postings", "posting"),
            "its channel must be one of quarantine, dead-letters, postings",
        ),
        (hook("").replace("http://", "ftp://me:horse@"), "its url must be like https://"),
        (hook("").replace("\"webhook", "\"pigeon"), "its type must be one of"),
        (hook("").replace("\"hook", "\"my hook"), "its name is made of"),
        (hook("") + &hook(""), "another connector is named hook too"),
        (nats(""), "missing field `stream`"),
        (nats("stream = \"s\"\ninput = \"Tranfser\""), "there is no input type Tranfser"),
        (nats("stream = \"s\"\nformat = \"xml\""), "expected `json` or `protobuf`"),
        (rule("action = \"retry\""), "expected `reconnect` or `error`"),
        (rule("message = \"(\"\naction = \"error\""), "unclosed group"),
        (rule("name = \"in\"\naction = \"error\""), "no connector has that name"),
        (rule("connector = \"rabbit\"\naction = \"error\""), "no type of connector"),
    ];
    for (tables, cause) in mistakes {
        let cluster = Cluster::init("", &tables);
        for command in ["node a", "up"] {
            let stderr = cluster.run(command).fails(2, cause).stderr;
            assert!(stderr.contains("line ") && !stderr.contains("horse"), "{stderr}");
        }
    }
}
