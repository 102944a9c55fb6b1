//! `log query`

use serde_json::{Value, json};

use crate::support::{Cluster, Ran};

pub fn query(cluster: &Cluster, sql: &str, flags: &str) -> Ran {
    Ran::of(cluster.command(&format!("log query {flags}")).args(["--", sql]).spawn().unwrap())
}

/// The values of each row.
pub fn rows(cluster: &Cluster, sql: &str) -> Value {
    let lines = query(cluster, sql, "--json").ok().lines();
    lines.iter().map(|row| row.as_object().unwrap().values().cloned().collect::<Value>()).collect()
}

#[test]
fn the_tables_join_and_conditions_that_are_pushed_down_change_no_result() {
    let mut cluster = Cluster::start("--on-failure dead-letter", "");
    cluster.deposit(1, 100);
    for (round, name) in ["pay", "Pay", "other"].into_iter().enumerate() {
        cluster.send(name, &[(1, 2, 1 + round as i64, ""), (1, 3, 1, "drill:error"), (2, 3, 500, "")]);
        cluster.fail_over();
    }
    let sql = "SELECT i.message ->> 'amount', w.value ->> 'balance', o.seq FROM inputs i
        JOIN writes w USING (source, seq) JOIN outputs o ON (o.source, o.input_seq) = (i.source, i.seq)
        WHERE w.table_name = 'accounts' AND w.key = 2";
    assert_eq!(rows(&cluster, sql), json!([["1", "1", 2], ["2", "3", 3], ["3", "6", 4]]));
    assert_eq!(
        rows(&cluster, "SELECT source, seq, kind, action FROM failures LIMIT 1"),
        json!([["pay", 2, "drill", "dead-letter"]])
    );

    let middle = rows(&cluster, "SELECT txn, time FROM inputs WHERE source = 'Pay'")[0].clone();
    let (txn, time) = (&middle[0], middle[1].as_str().unwrap());
    let mut conditions = vec![
        "source = 'pay' COLLATE NOCASE".to_owned(),
        "source IN ('pay', 'other') AND seq > 1".into(),
        format!("txn = {txn} OR source = 'Pay' AND seq = 1 OR source = 'pay'"),
        format!("txn > -5 AND txn < {txn}.5 AND seq <= 9223372036854775807"),
        format!("time >= '{}'", &time[..10]),
    ];
    for operator in ["=", "<", "<=", ">", ">="] {
        conditions.extend([
            format!("txn {operator} {txn}"),
            format!("txn {operator} '{txn}'"),
            format!("time {operator} '{time}'"),
        ]);
        conditions.push(format!("source = 'Pay' AND seq {operator} 2"));
    }
    for condition in conditions {
        let select = |with| {
            format!(
                "WITH t AS {with} (SELECT * FROM inputs) SELECT txn, seq FROM t WHERE {condition} ORDER BY 1, 2"
            )
        };
        // SQLite pushes nothing into a subquery with a limit.
        let unpushed = select("MATERIALIZED").replace("FROM inputs", "FROM inputs LIMIT 1000");
        let expected = rows(&cluster, &unpushed);
        assert!(
            expected != json!([]) && rows(&cluster, &select("NOT MATERIALIZED")) == expected,
            "{condition}"
        );
    }
}

#[test]
fn a_query_can_only_read_and_its_text_stays_text() {
    let cluster = Cluster::start("", "");
    let file = cluster.path("made").display().to_string();
    let refused = [
        format!("ATTACH '{file}' AS other"),
        format!("VACUUM INTO '{file}'"),
        "PRAGMA hard_heap_limit = 0".into(),
        "CREATE TABLE t (x)".into(),
        "DELETE FROM inputs".into(),
        "SELECT load_extension('x')".into(),
        "SELECT 1; SELECT 2".into(),
        " ".into(),
    ];
    refused.iter().for_each(|sql| drop(query(&cluster, sql, "").fails(2, "error")));
    assert!(!cluster.path("made").exists());
    query(&cluster, "SELECT amount FROM inputs", "").fails(2, "inputs(txn, source, seq");

    let sql = "SELECT '=1+1' AS \"@x\", ' +2' a, '-3' a, -4 b, 'x;=y' c, '-1+1' d, char(27) || '[2J' e";
    let csv = "\"'@x\",\"a\",\"a:2\",\"b\",\"c\",\"d\",\"e\"\n\"'=1+1\",\"' +2\",-3,-4,\"x;=y\",\"'-1+1\",\"\u{1b}[2J\"\n";
    assert_eq!(query(&cluster, sql, "--csv").ok().stdout, csv);
    assert!(!query(&cluster, sql, "").ok().stdout.contains('\u{1b}'));
    assert_eq!(query(&cluster, "SELECT seq FROM inputs", "--csv").ok().stdout, "\"seq\"\n");
}

#[test]
fn a_runaway_query_is_ended_and_causes_no_failover() {
    let cluster = Cluster::start("", "");
    let terms = || cluster.run("log status --json").ok().json()["terms"].clone();
    let (before, endless) = (terms(), "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)");
    query(&cluster, &format!("{endless} SELECT count(*) FROM n"), "--timeout 2s")
        .fails(1, "time limit of 2s");
    let wide = format!("SELECT {}", ["randomblob(30000000)"; 5].join(", "));
    query(&cluster, &wide, "").fails(1, "MiB of memory");
    cluster.deposit(1, 1);
    assert_eq!((terms(), rows(&cluster, "SELECT count(*) FROM inputs")), (before, json!([[1]])));
}
