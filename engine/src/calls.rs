//! Async transforms. The engine says which calls to make and waits for their results; its owner runs them.

use std::{
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use twinlog_proto::Held;

use crate::{
    App, Command, Result, SharedMarks,
    attempt::{Attempt, failure_of},
    batch::Batch,
    fail,
};

/// What an async transform keeps to.
#[derive(Debug, Clone, Copy)]
pub struct CallLimits {
    /// A call that takes longer is dropped, and its input fails with the kind `timeout`.
    pub deadline: Duration,
    /// At most so many calls are under way at once.
    pub concurrency: usize,
}

impl Default for CallLimits {
    fn default() -> CallLimits {
        CallLimits { deadline: Duration::from_secs(5), concurrency: 1024 }
    }
}

type Shared = Mutex<Option<Result<Vec<u8>>>>;

/// Where a call's result will be. Dropping it gives up a call that has not begun.
#[derive(Default)]
pub(crate) struct Awaited(Arc<Shared>);

impl Awaited {
    pub fn is_ready(&self) -> bool {
        self.0.lock().is_ok_and(|result| result.is_some())
    }

    pub fn take(self) -> Option<Result<Vec<u8>>> {
        self.0.lock().ok()?.take()
    }
}

struct Wanted {
    payload: Bytes,
    identity: u64,
    result: Weak<Shared>,
}

/// For each type of input, how many calls are under way and which are yet to begin.
#[derive(Default)]
pub(crate) struct Calls(BTreeMap<&'static str, (usize, VecDeque<Wanted>)>);

/// One run of an async transform.
pub struct OutsideCall {
    /// How long it may take.
    pub deadline: Duration,
    type_name: &'static str,
    wanted: Wanted,
    app: Arc<App>,
    marks: SharedMarks,
}

impl Calls {
    pub fn next(&mut self, app: &Arc<App>, marks: &SharedMarks) -> Option<OutsideCall> {
        self.0.iter_mut().find_map(|(type_name, (running, wanted))| {
            let CallLimits { deadline, concurrency } = app.route_of(type_name)?.call_limits()?;
            while wanted.pop_front_if(|wanted| wanted.result.strong_count() == 0).is_some() {}
            let wanted = wanted.pop_front_if(|_| *running < concurrency)?;
            *running += 1;
            Some(OutsideCall { deadline, type_name, wanted, app: app.clone(), marks: marks.clone() })
        })
    }

    pub fn on_done(&mut self, type_name: &'static str) {
        self.0.entry(type_name).and_modify(|(running, _)| *running -= 1);
    }
}

impl OutsideCall {
    /// Makes the call, and gives it up when `timeout` is ready. All calls must be polled on one thread.
    /// Returns what the engine is to be told.
    pub async fn run(self, timeout: impl Future) -> Command {
        let OutsideCall { deadline, type_name, wanted, app, marks } = self;
        let route = app.route_of(type_name).expect("only types with a handler are called for");
        let (mut calling, mut timeout) = (pin!(async { route.call(&wanted.payload).await }), pin!(timeout));
        let result = poll_fn(|context| {
            let mark = &(*marks).as_ref().threads[1];
            match mark.during(wanted.identity, || Ok(calling.as_mut().poll(context))) {
                Ok(Poll::Pending) => timeout.as_mut().poll(context).map(|_| {
                    Err(fail(
                        "timeout",
                        format_args!("the async transform did not finish within {deadline:?}"),
                    ))
                }),
                Ok(ready) => ready,
                Err(panic) => Poll::Ready(Err(panic)),
            }
        });
        let result = result.await;
        if let Some(shared) = wanted.result.upgrade() {
            *shared.lock().expect("nothing panics under this lock") = Some(result);
        }
        Command::Called(type_name)
    }
}

impl Batch<'_> {
    /// Asks for the call that an attempt needs, if it needs one.
    pub(crate) fn call_for(&mut self, attempt: &Attempt) -> Option<Awaited> {
        let (route, identity) =
            (attempt.kind.route.filter(|_| attempt.kind.calls_outside)?, attempt.identity());
        if let Err(conviction) = self.guard.run(identity, || Ok(())) {
            return Some(Awaited(Arc::new(Mutex::new(Some(Err(conviction))))));
        }
        let awaited = Awaited::default();
        let wanted = Wanted {
            payload: Bytes::copy_from_slice(attempt.payload),
            identity,
            result: Arc::downgrade(&awaited.0),
        };
        self.calls.0.entry(route.input()).or_default().1.push_back(wanted);
        Some(awaited)
    }

    pub(crate) fn call_for_held(&mut self, held: &Held) -> Option<Awaited> {
        self.call_for(&Attempt::at(held, &self.kind(&failure_of(held).r#type)))
    }
}
