//! Mail.

use serde_json::Value;

use super::{Server, sink};
use crate::support::{Cluster, eventually};

fn start(server: &mut Server) {
    let (mut command, port) = (server.command("mailpit"), server.ports.base);
    command.args(["--smtp", &format!("127.0.0.1:{port}"), "--listen", &format!("127.0.0.1:{}", port + 1)]);
    command.args([
        "--disable-version-check",
        "--smtp-disable-rdns",
        "--smtp-auth-file",
        "logins",
        "--smtp-require-starttls",
    ]);
    command.arg("--smtp-tls-cert").arg(server.certificates.file("cert"));
    command.arg("--smtp-tls-key").arg(server.certificates.file("key"));
    server.run(command.args(["--database", "mail.db"]), port + 1);
}

fn get(server: &Server, path: &str) -> Value {
    let response = ureq::get(format!("http://127.0.0.1:{}/api/v1/{path}", server.ports.base + 1)).call();
    serde_json::from_str(&response.unwrap().body_mut().read_to_string().unwrap()).unwrap()
}

#[test]
fn a_failure_is_rolled_back_and_mailed_and_a_dead_mail_server_delays_only_the_mail() {
    let Some(mut server) = Server::new() else { return };
    server.write("logins", "me:correct-horse");
    let keys = format!(
        "type = \"smtp\"\nurl = \"smtp://localhost:{}\"\nuser = \"me\"\npassword = {{ file = \"password\" }}\n{}\n\
         from = \"twinlog <twinlog@example.com>\"\nto = [\"one@example.com\", \"two@example.com\"]",
        server.ports.base,
        server.certificates.setting()
    );
    let rule = "[[failure_rule]]\naction = \"log-and-continue\"\nreport = \"exceptions\"\n";
    let mut cluster = Cluster::init("", &(sink("mail", "exceptions", &keys) + rule));
    cluster.write("password", "wrong-horse\n");
    cluster.start_all();
    cluster.deposit(1, 100);
    let hostile = "\"drill:error:x\r\nBcc: thief@example.com\r\n\r\n.\r\n\"";
    assert_eq!(cluster.send("pay", &[(1, 2, 10, hostile), (1, 2, 1, "")]), "committed=1 skipped=1");
    assert_eq!(cluster.connector_is("mail", "reconnecting", "refused")["lag"], 1);
    cluster.fail_over();
    assert_eq!(cluster.balances(""), [(1, 99), (2, 1)].into());

    start(&mut server);
    cluster.connector_is("mail", "stopped", "auth");
    cluster.write("password", "correct-horse\n");
    cluster.run("resume").ok();
    cluster.caught_up("mail");
    let mails = eventually("there are two mails", || {
        get(&server, "messages")["messages"].as_array().filter(|all| all.len() == 2).cloned()
    });
    assert_eq!(mails[0]["MessageID"], mails[1]["MessageID"]);
    for (mail, recipient) in mails.iter().rev().zip(["one@example.com", "two@example.com"]) {
        let mail = get(&server, &format!("message/{}", mail["ID"].as_str().unwrap()));
        assert_eq!(
            (&mail["To"][0]["Address"], mail["Bcc"].as_array().map_or(0, Vec::len)),
            (&recipient.into(), 0)
        );
        assert!(mail["Subject"].as_str().unwrap().starts_with("[twinlog] pay:1 failed: x"), "{mail}");
        let report: Value = serde_json::from_str(mail["Text"].as_str().unwrap()).unwrap();
        assert_eq!(
            (&report["payload"]["amount"], &report["action"]),
            (&"10".into(), &"log-and-continue".into())
        );
    }
}
