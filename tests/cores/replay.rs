//! A log that one build has written, read and replayed by another.

use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;
use twinlog::{App, Table, Tx, prost::Message as _, prost_types::FileDescriptorSet, reject};
use twinlog_engine::Limits;
use twinlog_examples::ledger::{self, ACCOUNTS, Account, Deposit, Transfer};
use twinlog_proto::{
    Entry, Member, NodeState, Op, Question, Sql, Transaction, packed::Packed, question::Kind, system::CATALOG,
};
use twinlog_query::{History, Out, Replay};
use twinlog_txlog::{Folder, Log, LogJob, LogLimits, Write};

use crate::primary::Primary;

fn folder_with(entries: &[Entry]) -> (TempDir, History) {
    let folder = tempfile::tempdir().unwrap();
    let state = NodeState {
        name: "a".into(),
        members: vec![Member { name: "a".into(), witness: false }],
        ..NodeState::default()
    };
    let (mut log, _) =
        Log::open(Folder::open(folder.path()).unwrap(), LogLimits::default(), state, 1).unwrap();
    log.run([LogJob::Write(Write { entries: entries.into(), ..Write::default() })], drop).unwrap();
    let history = History::of_running(folder.path(), None, entries.len() as u64).unwrap();
    (folder, history)
}

fn lines(answer: impl FnOnce(&mut Out) -> twinlog_query::Result<()>) -> Vec<Value> {
    let mut bytes = Vec::new();
    answer(&mut Out::new(&mut |finding| {
        bytes.extend(finding.lines);
        Ok(())
    }))
    .unwrap();
    serde_json::Deserializer::from_slice(&bytes).into_iter().map(Result::unwrap).collect()
}

#[test]
fn replay_shows_each_input_that_a_changed_handler_treats_differently() {
    let mut primary = Primary::new(ledger::app(), Limits::default());
    primary.send("", [10, 20].map(|amount| Deposit { account: 1, amount }));
    primary.send("", [25, 500].map(|amount| Transfer { from: 1, to: 2, amount, memo: String::new() }));
    let (_folder, history) = folder_with(&primary.log);
    let changed = ledger::app()
        .filter(|_, deposit: &Deposit| if deposit.amount == 10 { Err(reject("too-small")) } else { Ok(()) });
    let changed = changed.transform(|_, transfer: &mut Transfer| {
        transfer.to += 1;
        Ok(())
    });
    let found = lines(|out| Replay::new(&history, |_| Some(changed))?.compare(0..=u64::MAX, out));
    let [refused, redirected, counts] = &found[..] else { panic!("{found:?}") };
    assert_eq!([&refused["recorded"]["outcome"], &refused["now"]["reason"]], ["committed", "too-small"]);
    assert_eq!([&redirected["recorded"]["writes"][1]["key"], &redirected["now"]["writes"][1]["key"]], [2, 3]);
    assert_eq!([&counts["same"], &counts["different"]], [2, 2]);
}

/// Makes a log look as if its build had called an amount `cents`.
fn rename_amounts(entry: &mut Entry) {
    let (mut transaction, mut ops) = (entry.transaction().unwrap(), Vec::new());
    for op in Op::all(&transaction.ops).flatten() {
        let Op::Put { table, key, value } = op else { continue };
        assert_eq!(table, CATALOG.id);
        let mut catalog = twinlog_proto::Catalog::decode(value).unwrap();
        let mut files = FileDescriptorSet::decode(catalog.descriptors).unwrap();
        let fields = files
            .file
            .iter_mut()
            .flat_map(|file| &mut file.message_type)
            .flat_map(|message| &mut message.field);
        fields.filter(|field| field.name() == "amount").for_each(|field| field.name = Some("cents".into()));
        catalog.descriptors = files.encode_to_vec().into();
        Op::Put { table, key, value: &catalog.encode_to_vec() }.pack(&mut ops);
    }
    transaction = Transaction { ops: ops.into(), ..transaction };
    entry.payload = transaction.encode_to_vec().into();
}

#[test]
fn records_are_decoded_by_the_schema_that_they_were_written_under() {
    let mut old = Primary::new(ledger::app(), Limits::default());
    old.send("", [Deposit { account: 1, amount: 10 }]);
    rename_amounts(&mut old.log[0]);
    // The next build also keeps something else in the table.
    let table = Table::<u64, Deposit>::new(ACCOUNTS.name());
    let keep = move |tx: &mut Tx, deposit: Deposit| {
        tx.put(table, &2, &deposit);
        Ok(Account::default())
    };
    let mut new = old.succeeded_by(
        App::new("ledger").table(table).on(keep).migration(2, table, |_, _: Account| Ok(Deposit::default())),
        Arc::default(),
    );
    new.send("", [Deposit { account: 2, amount: 20 }]);
    let (_folder, history) = folder_with(&new.log);
    let text = "SELECT message, value FROM inputs JOIN writes USING (txn)".into();
    let rows = lines(|out| {
        history.answer(Question { txn_min: 0, kind: Some(Kind::Sql(Sql { text, timeout_ms: 0 })) }, out)
    });
    let (before, after) = (r#"{"account":"1","cents":"10"}"#, r#"{"account":"2","amount":"20"}"#);
    assert_eq!(
        rows,
        [
            json!({ "message": before, "value": r#"{"balance":"10"}"# }),
            json!({ "message": after, "value": after })
        ]
    );
}
