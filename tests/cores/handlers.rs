//! What handlers have to work with: scans, savepoints, timers and async transforms.

use std::{
    collections::BTreeSet,
    ops::{Bound, RangeBounds},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use twinlog::{
    Action, App, CallLimits, Harness, Outcome, Result, SortedTable, Timer, Tx, fail,
    proptest::{collection::btree_set, prelude::*, sample::select},
    reject,
};
use twinlog_examples::ledger::{ACCOUNTS, Account, Deposit, POSTINGS, Posted, Transfer};

use crate::rules::policy;

const SORTED: SortedTable<(u64, i64), ()> = SortedTable::new("sorted");
const REMINDERS: Timer<u64, Posted> = Timer::new("reminders");
const SECOND: Duration = Duration::from_secs(1);

fn keys() -> impl Strategy<Value = (u64, i64)> + Clone {
    (select(&[0, 1, 255, 256, 65_535, u64::MAX][..]), select(&[i64::MIN, -1, 0, 1, i64::MAX][..]))
}

fn bounds() -> impl Strategy<Value = Bound<(u64, i64)>> {
    prop_oneof![Just(Bound::Unbounded), keys().prop_map(Bound::Included), keys().prop_map(Bound::Excluded)]
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn scans_agree_with_a_set(rows in btree_set(keys(), 0..20), undone in keys(), range in (bounds(), bounds())) {
        let check = move |tx: &mut Tx, _: Deposit| {
            rows.iter().for_each(|key| tx.put(SORTED, key, &()));
            let toggle = |tx: &mut Tx| {
                if rows.contains(&undone) { tx.delete(SORTED, &undone) } else { tx.put(SORTED, &undone, &()) }
                Err::<(), ()>(())
            };
            tx.savepoint(toggle).unwrap_err();
            let found: Vec<_> = tx.scan(SORTED, range).map(|row| row.unwrap().0).collect();
            assert_eq!(found, Vec::from_iter(rows.iter().copied().filter(|key| range.contains(key))));
            let found: Vec<_> = tx.scan_prefix(SORTED, &undone.0).rev().map(|row| row.unwrap().0).collect();
            assert_eq!(found, Vec::from_iter(rows.iter().copied().filter(|key| key.0 == undone.0).rev()));
            Ok(())
        };
        let answer = Harness::new(App::new("scans").table(SORTED).on(check)).send(&Deposit::default());
        prop_assert_eq!(answer.reason(), "");
    }
}

/// A deposit sets its account's timer for so many seconds, or cancels it. A timer posts its message.
fn reminders() -> App {
    let set = |tx: &mut Tx, Deposit { account, amount }| {
        match u32::try_from(amount) {
            Ok(seconds) => tx.set_timer(
                REMINDERS,
                &account,
                tx.time() + seconds * SECOND,
                &Posted { from: 0, to: account, amount },
            ),
            Err(_) => tx.cancel_timer(REMINDERS, &account),
        }
        Ok(())
    };
    let remind = |tx: &mut Tx, posted: Posted| {
        tx.send(POSTINGS, &posted);
        match posted.to {
            7 => tx.set_timer(REMINDERS, &7, tx.time() + 10 * SECOND, &posted),
            13 if tx.attempt() < 3 => return Err(fail("unlucky", "not yet")),
            _ => {}
        }
        Ok(())
    };
    App::new("reminders").table(ACCOUNTS).channel(POSTINGS).on(set).timer(REMINDERS, remind)
}

fn reminded(test: &Harness) -> Vec<(u64, i64)> {
    test.outputs(POSTINGS).iter().map(|posted| (posted.to, posted.amount)).collect()
}

#[test]
fn timers_fire_in_order_unless_replaced_or_cancelled() {
    let mut test = Harness::new(reminders());
    for (account, amount) in [(1, 30), (2, 5), (3, 6), (7, 1), (1, 4), (3, -1), (4, -1)] {
        test.send(&Deposit { account, amount });
    }
    test.advance(4 * SECOND);
    assert_eq!(reminded(&test), [(7, 1), (1, 4)]);
    test.advance(30 * SECOND);
    assert_eq!(reminded(&test)[2..], [(2, 5), (7, 1), (7, 1), (7, 1)]);
    assert_eq!(test.model().timers(REMINDERS).count(), 1);
    assert_eq!(test.send(&Posted::default()).outcome, Outcome::Refused);
}

#[test]
fn a_timer_is_retried_like_any_input_and_can_be_cancelled_while_it_waits() {
    let mut test =
        Harness::with_policy(reminders(), policy(Action::DeadLetter, "attempts = 3\ndelay = '10s'"));
    for (account, amount) in [(13, 1), (1, 2), (2, 3), (3, 4)] {
        test.send(&Deposit { account, amount });
    }
    test.advance(15 * SECOND);
    test.send(&Deposit { account: 1, amount: -1 });
    test.send(&Deposit { account: 2, amount: 20 });
    assert_eq!((reminded(&test), test.failures().len()), (vec![], 2));
    test.advance(30 * SECOND);
    assert_eq!(
        (reminded(&test), test.model().timers(REMINDERS).count()),
        (vec![(13, 1), (3, 4), (2, 20)], 0)
    );
}

#[test]
fn a_savepoint_undoes_its_own_writes_outputs_and_timers() {
    fn touch(tx: &mut Tx, key: u64) {
        let posted = Posted { to: key, ..Posted::default() };
        tx.put(ACCOUNTS, &key, &Account { balance: 1 });
        tx.send(POSTINGS, &posted);
        tx.set_timer(REMINDERS, &key, tx.time(), &posted);
    }
    let nested = |tx: &mut Tx, _: Transfer| {
        touch(tx, 1);
        tx.savepoint(|tx| {
            touch(tx, 2);
            let inner = tx.savepoint(|tx| -> Result<()> {
                touch(tx, 3);
                tx.cancel_timer(REMINDERS, &1);
                Err(reject("no"))
            });
            assert_eq!(inner.unwrap_err().rejection(), Some("no"));
            Ok(())
        })
    };
    let mut test = Harness::new(reminders().on(nested));
    assert_eq!(test.send(&Transfer::default()).outcome, Outcome::Committed);
    test.advance(SECOND);
    assert_eq!((reminded(&test), test.rows(ACCOUNTS).len()), (vec![(1, 0), (2, 0), (1, 0), (2, 0)], 2));
}

#[test]
fn an_async_transform_can_change_reject_fail_panic_or_time_out_and_runs_for_each_attempt() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let look_up = move |input: Deposit| {
        counted.fetch_add(1, SeqCst);
        async move {
            match input.account {
                1 => Err(reject("no")),
                2 => Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into()),
                3 => panic!("lost"),
                4 => std::future::pending().await,
                _ => Ok(Deposit { amount: 42, ..input }),
            }
        }
    };
    let limits = CallLimits { deadline: Duration::from_millis(10), ..CallLimits::default() };
    let app = App::new("calls").transform_async(limits, look_up).on(|_, input: Deposit| Ok(input));
    let mut test = Harness::with_policy(app, policy(Action::LogAndContinue, "attempts = 2"));
    assert_eq!(test.send(&Deposit::default()).reply::<Deposit>().unwrap().unwrap().amount, 42);
    for (account, reason) in (1..).zip(["no", "io.timed-out", "panic: lost", "timeout"]) {
        assert!(test.send(&Deposit { account, amount: 0 }).reason().starts_with(reason));
    }
    assert_eq!(calls.load(SeqCst), 2 + 3 * 2);
}

#[test]
fn calls_keep_to_their_limit_and_their_inputs_to_their_order() {
    let (under_way, most) = (Arc::new(Mutex::new(BTreeSet::new())), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    let later_ones_first = move |posted: Posted| {
        let (under_way, most) = (under_way.clone(), most.clone());
        async move {
            under_way.lock().unwrap().insert(posted.to);
            tokio::task::yield_now().await;
            most.fetch_max(under_way.lock().unwrap().len(), SeqCst);
            while under_way.lock().unwrap().last() != Some(&posted.to) {
                tokio::task::yield_now().await;
            }
            under_way.lock().unwrap().remove(&posted.to);
            Ok(posted)
        }
    };
    let limits = CallLimits { concurrency: 5, ..CallLimits::default() };
    let mut test = Harness::new(reminders().transform_async(limits, later_ones_first));
    (20..60).for_each(|account| drop(test.send(&Deposit { account, amount: 1 })));
    test.advance(SECOND);
    assert_eq!((reminded(&test), seen.load(SeqCst)), ((20..60).map(|account| (account, 1)).collect(), 5));
}
