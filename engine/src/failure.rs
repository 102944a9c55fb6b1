//! Deciding what to do about a failed attempt, and recording it.

use prost::Message;
use twinlog_proto::{
    Cause, Failure, Number, Op,
    system::{FAILURE_TYPE, RATES},
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Action, Failed, Payload, Remedy, Rule,
    attempt::{Attempt, Scratch, check_size},
    batch::Batch,
    error::cause,
    rules::Rate,
};

/// The log has every failure. The node's own log gets only so many from each batch.
const NOTICES_MAX: usize = 16;
/// What the log gives as the action of an attempt that another follows.
const RETRY: &str = "retry";

/// A failed attempt, and what is to be done about it.
pub(crate) struct Verdict {
    pub failure: Failure,
    pub identity: u64,
    pub action: Action,
    /// When to try again, if the action has to wait for more attempts.
    pub retry_at: Option<u64>,
    pub reply: Option<(u32, Vec<u8>)>,
    /// The payload to be sent, if that is not the original.
    current: Option<Vec<u8>>,
    report: Option<u32>,
    /// The rate that the action counts towards, under its rule's hash.
    rate: Option<(u64, Rate)>,
}

impl Verdict {
    /// A verdict that no rule has a part in.
    pub fn plain(failure: Failure, identity: u64, action: Action) -> Verdict {
        Verdict {
            failure,
            identity,
            action,
            retry_at: None,
            reply: None,
            current: None,
            report: None,
            rate: None,
        }
    }

    /// Gives `send` the failure as channels are to have it.
    pub fn publish(&self, send: impl FnOnce(&Failure)) {
        match &self.current {
            Some(current) => send(&Failure { payload: current.clone().into(), ..self.failure.clone() }),
            None => send(&self.failure),
        }
    }
}

impl Batch<'_> {
    pub(crate) fn describe(&self, attempt: &Attempt, error: Vec<Cause>, action: &str) -> Failure {
        let (node, action) = (self.settings.node.clone(), action.into());
        Failure { error, node, action, attempt: attempt.number, ..attempt.untried() }
    }

    /// Asks the strategy and the rules. It changes nothing.
    pub(crate) fn judge(&self, attempt: &Attempt, mut error: Vec<Cause>, scratch: &mut Scratch) -> Verdict {
        let policy = &self.settings.policy;
        let rule = policy.rules.iter().find(|rule| rule.matches(attempt.kind.name, &error));
        let mut remedy =
            rule.map_or(Remedy::new(policy.on_failure), |rule| Remedy::of(rule, policy.on_failure));
        let mut rate = rule.and_then(|rule| Some((rule_hash(rule), rule.at_most?)));
        if rate.take_if(|(rule, rate)| self.is_beyond(*rule, *rate)).is_some() {
            remedy.action = policy.on_failure;
            error.push(cause("at-most", &"its rule has been applied too often, so on_failure is"));
        }
        let (mut failure, identity) = (self.describe(attempt, error, ""), attempt.identity());
        let current = scratch.buffers.current.take();
        let failed = Failed {
            failure: &failure,
            current: current.as_deref().unwrap_or(attempt.payload),
            by_rules: &remedy,
        };
        if let Some(own) = self.ask_strategy(&failed, identity) {
            (rate, remedy) = (rate.filter(|_| own.action == remedy.action), own);
        }

        let retry_at =
            self.state.totals.time.saturating_add(remedy.delay.as_micros().try_into().unwrap_or(u64::MAX));
        let retry_at = (attempt.number < remedy.attempts).then_some(retry_at);
        failure.action = retry_at.map_or(remedy.action.name(), |_| RETRY).into();
        let (schema, bytes_max) = (&self.desk.schema, self.settings.limits.effect_bytes_max);
        Verdict {
            retry_at,
            reply: remedy.reply.map(|(name, reply)| (schema.message(name), reply)),
            current: current
                .filter(|current| remedy.payload == Payload::Current && current.len() <= bytes_max),
            report: remedy.report.and_then(|name| schema.catalog.channel_id(&name)),
            rate: rate.filter(|_| retry_at.is_none()),
            ..Verdict::plain(failure, identity, remedy.action)
        }
    }

    /// A strategy that panics, crashes, or chooses what cannot be done leaves the choice to the rules.
    fn ask_strategy(&self, failed: &Failed, identity: u64) -> Option<Remedy> {
        let (strategy, schema) = (self.app.strategy.as_ref()?, &self.desk.schema);
        let ask = || {
            let Some(remedy) = strategy(failed) else { return Ok(None) };
            if let Some((name, reply)) = &remedy.reply {
                schema.message(name);
                check_size("the reply takes", reply.len(), self.settings.limits.effect_bytes_max)?;
            }
            let is_declared =
                remedy.report.as_ref().is_none_or(|name| schema.catalog.channel_id(name).is_some());
            Ok(is_declared.then_some(remedy))
        };
        self.guard.run(identity ^ 2, ask).ok()?
    }

    /// Puts the failure in the log, and reports it.
    pub(crate) fn record(&mut self, verdict: &Verdict) {
        self.state.record(Op::Failure(&verdict.failure.encode_to_vec()));
        if let Some(channel) = verdict.report {
            verdict.publish(|failure| self.state.send(channel, FAILURE_TYPE, failure));
        }
        if let Some((rule, rate)) = verdict.rate {
            let count = self.rate_row(rule, 0).unwrap_or(0);
            let time = Number { value: self.state.totals.time };
            self.state.set_system(RATES, &(rule, 1 + count % rate.times), Some(&time));
            self.state.set_system(RATES, &(rule, 0), Some(&Number { value: count + 1 }));
        }
        self.has_convicted |= self.guard.is_convicted(verdict.identity);
        // Under any other action it takes an operator to run the input again.
        if verdict.retry_at.is_none() && verdict.action != Action::RollbackAndStop {
            self.clear_strikes(verdict.identity);
        }
        if self.notices.len() < NOTICES_MAX {
            self.notices.push(Failure { payload: Default::default(), ..verdict.failure.clone() });
        }
    }

    fn is_beyond(&self, rule: u64, rate: Rate) -> bool {
        let oldest = self.rate_row(rule, 1 + self.rate_row(rule, 0).unwrap_or(0) % rate.times);
        oldest.is_some_and(|oldest| oldest + rate.within.as_micros() as u64 > self.state.totals.time)
    }

    fn rate_row(&self, rule: u64, place: u64) -> Option<u64> {
        self.state.system(RATES, &(rule, place)).map(|number| number.value)
    }
}

/// Tells one rule's count from another's, wherever the rules stand in the file.
fn rule_hash(Rule { kind, message, input, at_most, .. }: &Rule) -> u64 {
    let (message, times) = (message.as_ref().map(|message| message.as_str()), at_most.map(|rate| rate.times));
    let parts = [kind.as_deref(), message, input.as_deref()].map(Option::unwrap_or_default);
    xxh3_64(parts.join("\0").as_bytes()) ^ times.unwrap_or(0)
}
