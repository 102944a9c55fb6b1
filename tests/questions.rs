//! `log show`, `trace`, `history`, `verify` and `replay`, on a cluster and on a stopped node's folder.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::FileExt,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use twinlog::client::{InputId, Question};

use crate::{
    http::request,
    support::{Cluster, eventually},
};

const RULE: &str = "[[failure_rule]]\nattempts = 2\nreport = \"exceptions\"\naction = \"dead-letter\"";

/// A cluster in which `pay:2` has failed twice, and committed when it was redriven after a failover.
fn eventful() -> Cluster {
    let mut cluster = Cluster::start("", RULE);
    cluster.deposit(1, 100);
    cluster
        .send("pay", &[(1, 2, 5, ""), (1, 2, 7, "drill:flaky:2"), (1, 3, 500, ""), (1, 3, 1, "drill:panic")]);
    cluster.fail_over();
    cluster.run("quarantine redrive pay:2").ok();
    cluster
}

fn pick(lines: &[Value], fields: &[&str]) -> Vec<String> {
    let words = |line: &Value| {
        fields.iter().filter_map(|field| line.pointer(field)).map(Value::to_string).collect::<Vec<_>>()
    };
    lines.iter().map(|line| words(line).join(" ").replace('"', "")).collect()
}

#[test]
fn a_cluster_and_a_stopped_nodes_folder_tell_the_same_story() {
    let mut cluster = eventful();
    let questions = ["log trace pay:2", "log history accounts 2", "log show 1..6", "state accounts --at 5"];
    let answers = questions.map(|question| cluster.run(&format!("{question} --json")).ok().lines());
    let [trace, history, shown, _] = &answers;
    assert_eq!(
        pick(
            trace,
            &[
                "/event",
                "/attempt",
                "/outcome",
                "/outputs/0/channel",
                "/outputs/0/seq",
                "/writes/1/value/balance"
            ]
        ),
        [
            "failure 1",
            "report exceptions 1",
            "failure 2",
            "report exceptions 2",
            "outcome dead_lettered dead-letters 1",
            "note",
            "outcome committed postings 3 12"
        ]
    );
    assert_eq!(
        pick(history, &["/source", "/seq", "/message/amount", "/value/balance"]),
        ["pay 1 5 5", "pay 2 7 12"]
    );
    assert_eq!(pick(shown, &["/txn"]), ["1", "2", "3", "4", "5", "6"]);
    assert!(cluster.run("log trace pay:3").ok().stdout.contains("rejected insufficient-funds"));
    cluster.run("log trace pay:5").fails(2, "pay:5 has not been taken in");
    cluster.run("log history acounts 2").fails(2, "the tables are accounts");

    let (primary, _) = cluster.pair();
    cluster.signal(&primary, Signal::TERM);
    assert_eq!(cluster.exit_code(&primary), Some(0));
    cluster.kill_all();
    fs::remove_file(cluster.path("twinlog.toml")).unwrap();
    for (question, answer) in questions.iter().zip(&answers) {
        assert_eq!(&cluster.run(&format!("{question} --json --data data/{primary}")).ok().lines(), answer);
    }
    let status = cluster.run(&format!("log status --json --data data/{primary}")).ok().json();
    assert!(
        status["sources"].as_array().unwrap().contains(&json!({ "source": "pay", "floor": 4 })),
        "{status}"
    );
    cluster.run("log status --data data/witness").fails(2, "is a witness");
    cluster.run("log status --data data").fails(2, "no node's data folder");
}

#[tokio::test]
async fn http_and_the_client_get_the_same_answers_and_a_backup_gives_them() {
    let cluster = eventful();
    let (primary, backup) = cluster.pair();
    let expected = cluster.run("log trace pay:2 --json").ok().lines();
    let question = Question::Trace(InputId { source: "pay".into(), seq: 2 });
    assert_eq!(
        cluster.client().ask(question).await.unwrap().collect().await.unwrap(),
        (expected.clone(), vec![])
    );

    let get = |path: &str| request(&format!("{}/v1/{path}", cluster.url(&primary)), &[], "");
    assert_eq!(get("log/trace/pay:2").lines(), expected);
    assert_eq!(get("log/query?sql=select+count(*)+n+from+failures").json(), json!({ "n": 4 }));
    assert_eq!(get("log/history/accounts/2").lines().len(), 2);
    assert_eq!(get(&format!("state/accounts/2?at={}", expected[0]["txn"])).json()["value"]["balance"], "5");
    assert_eq!(
        (get("log/status").json()["node"].clone(), get("log/verify").json()["problems"].clone()),
        (json!(backup), json!([]))
    );
    let paths = [
        "log/show/2",
        "log/show/999",
        "log/show/x",
        "log/query?sql=drop+table+inputs",
        "state/accounts/2?at=2",
    ];
    assert_eq!(paths.map(|path| get(path).status), [200, 404, 400, 400, 404]);

    cluster.signal(&backup, Signal::STOP);
    assert_eq!(cluster.run("log trace pay:2 --json").ok().lines(), expected);
}

#[test]
fn a_trace_follows_the_timers_that_an_input_set() {
    let cluster = Cluster::start("--app cards", "");
    cluster.run_with("send - --type Fund", r#"{"card": 1, "amount": 100, "daily_limit": 100}"#).ok();
    cluster.write("ask", "card,reference,amount,hold_seconds\n1,a,1,0\n1,b,2,\n1,c,3,\n");
    cluster.run("send ask --type Authorise").ok();
    cluster
        .run_with("send - --type Capture --source take", r#"{"card": 1, "reference": "b", "amount": 2}"#)
        .ok();
    eventually("a hold has expired", || cluster.read("settlements").get(1).cloned());
    let trace = |seq| {
        let events = cluster.run(&format!("log trace ask:{seq} --json")).ok().lines();
        pick(&events[1..], &["/fate", "/source", "/seq", "/outputs/0/message/released"])
    };
    assert_eq!(trace(1), ["fired $timers 1", "$timers 1 1"]);
    assert_eq!([trace(2), trace(3)], [["cancelled or replaced take 1"], ["set"]]);
}

#[test]
fn show_follows_through_a_failover() {
    let mut cluster = Cluster::start("", "");
    let mut following = cluster.command("log show 1 --follow --json").spawn().unwrap();
    cluster.deposit(1, 1);
    cluster.fail_over();
    cluster.deposit(1, 2);
    let lines = BufReader::new(following.stdout.take().unwrap()).lines();
    let mut amounts = (1..).zip(lines).filter_map(|(txn, line)| {
        let shown: Value = serde_json::from_str(&line.unwrap()).unwrap();
        assert_eq!(shown["txn"], txn);
        shown.pointer("/inputs/0/message/amount").cloned()
    });
    assert_eq!([amounts.next(), amounts.next()], [Some(json!("1")), Some(json!("2"))]);
    following.kill().and_then(|()| following.wait()).unwrap();
}

#[test]
fn verify_names_the_first_bad_record_and_other_questions_go_to_the_sound_copy() {
    let mut cluster = eventful();
    assert!(cluster.run("log verify").ok().stdout.contains("the logs and states agree"));
    let (_, backup) = cluster.pair();
    let expected = cluster.run("log trace pay:2 --json").ok().lines();
    let segment = cluster.path(&format!("data/{backup}/log-{:020}", 1));
    let place = fs::read(&segment).unwrap().windows(13).position(|bytes| bytes == b"drill:flaky:2").unwrap();
    fs::File::options().write(true).open(segment).unwrap().write_all_at(b"D", place as u64).unwrap();

    let damage = format!("transaction {} is damaged or missing in log-", expected[0]["txn"]);
    cluster.run("log verify").fails(1, &format!("{backup}: {damage}"));
    assert_eq!(cluster.run("log trace pay:2 --json").ok().lines(), expected);
    cluster.kill_all();
    cluster.run(&format!("log verify --data data/{backup}")).fails(1, &damage);
    cluster.run(&format!("log history accounts 2 --data data/{backup}")).fails(1, &damage);
}

#[test]
fn verify_notices_copies_that_are_sound_but_differ() {
    let mut cluster = Cluster::start("", "retain = \"1 MiB\"");
    cluster.deposit(1, 100);
    cluster.send("pay", &[(1, 2, 5, "the needle")]);
    let (_, backup) = cluster.pair();
    let txn = cluster.run("log trace pay:1 --json").ok().json()["txn"].clone();
    // Changes a record's payload, and gives it the right checksums again.
    let forge = |cluster: &Cluster, file: &str, old: &[u8], new: &[u8], seed: u32| {
        let path = cluster.path(&format!("data/{backup}/{file}"));
        let (mut bytes, mut start) = (fs::read(&path).unwrap(), 0);
        let place = bytes.windows(old.len()).position(|bytes| bytes == old).unwrap();
        bytes[place..][..new.len()].copy_from_slice(new);
        let end = |bytes: &[u8], start: usize| {
            start + 37 + u32::from_le_bytes(bytes[start + 25..][..4].try_into().unwrap()) as usize
        };
        while end(&bytes, start) <= place {
            start = end(&bytes, start);
        }
        let checksum = crc32fast::hash(&bytes[start + 37..end(&bytes, start)]);
        bytes[start + 29..][..4].copy_from_slice(&checksum.to_le_bytes());
        let mut hasher = crc32fast::Hasher::new_with_initial(seed);
        hasher.update(&bytes[start..][..33]);
        bytes[start + 33..][..4].copy_from_slice(&hasher.finalize().to_le_bytes());
        fs::write(path, bytes).unwrap();
    };
    let archive = twinlog_txlog::Archive::open(twinlog_txlog::Folder::read_only(
        &cluster.path(&format!("data/{backup}")),
    ));
    let (salt, segment) = (archive.unwrap().manifest().salt, format!("log-{:020}", 1));
    let mut restart_with = |file: &str, old: &[u8], new: &[u8], seed| {
        cluster.kill(&backup);
        forge(&cluster, file, old, new, seed);
        cluster.start_node(&backup);
        cluster.wait_for("protected");
        cluster.run("log verify")
    };
    let seed = (salt ^ salt >> 32) as u32;
    restart_with(&segment, b"needle", b"noodle", seed).fails(1, &format!("differ in transaction {txn}"));
    restart_with(&segment, b"noodle", b"needle", seed).ok();
    // The backup builds its state from a wrong balance, and then its log is put right.
    let (five, six) = ([2, 1, 2, 2, 8, 5], [2, 1, 2, 2, 8, 6]);
    restart_with(&segment, &five, &six, seed).fails(1, "differ in transaction");
    forge(&cluster, &segment, &six, &five, seed);
    cluster.run("log verify").fails(1, "differ in table accounts");
}

#[test]
fn replay_agrees_with_its_own_build_and_reproduces_a_failure() {
    let mut cluster = eventful();
    let counts = cluster.run("log replay --json").ok().json();
    assert_eq!(pick(&[counts], &["/same", "/different", "/left_out"]), ["6 0 0"]);
    cluster.kill_all();
    let again = cluster.run("log replay pay:4 --json --data data/a").ok();
    assert!(again.json()["now"]["reason"].as_str().unwrap().starts_with("panic: drill:panic"));
    assert!(again.stderr.contains("drill.rs"), "the panic is reported as usual: {again:?}");
    cluster.run("log replay pay:1 --data data/a").fails(2, "no failure of it");
}
