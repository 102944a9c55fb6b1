//! What one run does. This is what proptest generates and shrinks.

use std::{fmt, num::NonZero, time::Duration};

use proptest::{collection::vec, option, prelude::*, sample::select, strategy::Union};
use twinlog_engine::{Action, Payload, Policy, Rule};
use twinlog_proto::Member;

use crate::connectors::SINK;

/// An input that senders draw on.
#[derive(Debug, Clone)]
pub(crate) struct Sample {
    pub type_name: String,
    pub payload: Vec<u8>,
    pub text: String,
}

#[derive(Debug, Clone)]
pub(crate) struct Scenario {
    /// Decides every delay and every other small matter of chance.
    pub seed: u64,
    pub layout: Layout,
    pub policy: Policy,
    /// Whether a handler's panic takes the process down.
    pub panics_abort: bool,
    /// Whether a few held inputs use up their budget, and engines resume by themselves.
    pub is_tight: bool,
    pub needs_two_copies: bool,
    /// Whether the named sender is a relay, and the quarantine channel has a sink.
    pub has_connectors: bool,
    /// What [`Fault::Damage`] does in this run, always to the same node, so that a sound copy remains.
    pub damage: Damage,
    pub samples: Vec<Sample>,
    pub steps: Vec<Step>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    PairAndWitness,
    Pair,
    Three,
    One,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Damage {
    RotLog,
    /// The last record rots while all nodes are down.
    RotTail,
    RotSnapshot,
    RotManifest,
    Wipe,
    /// The folder is lost while all nodes are down.
    WipeInBlackout,
    OldCopy,
    /// All other data nodes are lost for good, and an operator promotes the one that is left.
    Promote,
    /// An operator replaces the node by one of another name, and tells the others one by one.
    Replace,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Step {
    /// Since the step before.
    pub after_ms: u64,
    pub fault: Fault,
    pub target: Target,
    pub for_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    Kill,
    /// The node is told to end, and hands over first.
    Terminate,
    Handover,
    PowerLoss,
    /// All nodes lose power, and come back one by one.
    Blackout,
    Pause,
    /// The backup pauses for less than it takes to be given up on, and the primary is killed meanwhile.
    PauseBackupKillPrimary,
    Isolate,
    /// With nothing in flight, so that no uncommitted batch holds back a deposed primary's reads.
    IsolateWhenIdle,
    CutLink,
    CutLinkOneWay,
    /// Frames are lost, delayed, reordered and repeated.
    BadNetwork,
    StallDisk,
    StallEngine,
    /// A handler is slow while its node is cut off, and finishes only once the node is back.
    StallEngineAndIsolate,
    DiskError,
    DiskFull,
    /// The consumer stops until the log that it holds fills a small disk. All nodes restart, and it goes on.
    ConsumerFillsDisk,
    /// One machine's clock is an hour behind, or a year ahead.
    ClockJump,
    CutClients,
    RestartSender,
    /// The durable consumer stops reading.
    LagConsumer,
    Damage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Primary,
    Backup,
    /// The last node, which is the witness if there is one.
    Last,
}

impl Scenario {
    pub fn strategy(
        inputs: Union<BoxedStrategy<Sample>>,
        policy: Option<Policy>,
    ) -> impl Strategy<Value = Scenario> {
        use {self::Damage::*, Fault::*, Layout::*, Target::*};
        let layout =
            select(&[PairAndWitness, PairAndWitness, PairAndWitness, PairAndWitness, Pair, Three, One][..]);
        let damage = select(
            &[RotLog, RotTail, RotSnapshot, RotManifest, Wipe, WipeInBlackout, OldCopy, Promote, Replace][..],
        );
        #[rustfmt::skip]
        let fault = select(&[
            Kill, Kill, Kill, Terminate, Handover, PowerLoss, PowerLoss, Blackout, Pause, PauseBackupKillPrimary, Isolate,
            IsolateWhenIdle, CutLink, CutLinkOneWay, BadNetwork, StallDisk, StallEngine, StallEngineAndIsolate, DiskError, DiskFull,
            ConsumerFillsDisk, ClockJump, CutClients, RestartSender, LagConsumer, Fault::Damage, Fault::Damage, Fault::Damage,
        ][..]);
        let target = select(&[Primary, Primary, Primary, Backup, Last][..]);
        let milliseconds = || prop_oneof![2 => 0..50u64, 4 => 50..500u64, 1 => 500..1500u64];
        // Leaving a step out is the one way to shrink it that makes a scenario easier to read.
        let step = (milliseconds(), fault, target, milliseconds()).no_shrink();
        let step =
            step.prop_map(|(after_ms, fault, target, for_ms)| Step { after_ms, fault, target, for_ms });
        let policy = policy.map_or_else(|| policies().boxed(), |policy| Just(policy).boxed());
        let setup = (
            any::<u64>().no_shrink(),
            layout,
            policy,
            [0.15, 0.15, 0.15, 0.4].map(prop::bool::weighted),
            damage,
        );
        (vec(step, 0..24), vec(inputs.no_shrink(), 1..60), setup).prop_map(
            |(
                steps,
                samples,
                (seed, layout, policy, [two, panics_abort, is_tight, has_connectors], damage),
            )| Scenario {
                seed,
                layout,
                policy: Policy {
                    quarantine_sinks: Vec::from_iter(has_connectors.then(|| SINK.into())),
                    ..policy
                },
                has_connectors,
                panics_abort,
                is_tight,
                needs_two_copies: two && layout != One,
                damage,
                samples,
                steps,
            },
        )
    }
}

fn policies() -> impl Strategy<Value = Policy> {
    let (action, kind) =
        (|| select(&Action::ALL[..]), option::weighted(0.3, select(&["panic", "crash", "drill"][..])));
    let rule = (kind, action(), 1..4u64, select(&[0, 20, 200][..]), [prop::bool::weighted(0.3); 3]);
    let rule = rule.prop_map(|(kind, action, attempts, delay, [current, reports, is_limited])| Rule {
        kind: kind.map(String::from),
        attempts: NonZero::new(attempts),
        delay: Duration::from_millis(delay),
        action: Some(action),
        payload: if current { Payload::Current } else { Payload::Original },
        report: reports.then(|| "exceptions".into()),
        at_most: "2/1s".parse().ok().filter(|_| is_limited),
        ..Rule::default()
    });
    (action(), vec(rule, 0..3)).prop_map(|(on_failure, rules)| Policy {
        rules,
        partitions: 3,
        ..Policy::from(on_failure)
    })
}

impl Layout {
    pub fn members(self) -> Vec<Member> {
        let names: &[&str] = match self {
            Layout::PairAndWitness => &["a", "b", "witness"],
            Layout::Pair => &["a", "b"],
            Layout::Three => &["a", "b", "c"],
            Layout::One => &["a"],
        };
        names.iter().map(|name| Member { name: (*name).into(), witness: *name == "witness" }).collect()
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let copies = 1 + u8::from(self.needs_two_copies);
        writeln!(
            formatter,
            "  {:?}, on_failure = {}, min_copies = {copies}",
            self.layout, self.policy.on_failure
        )?;
        self.policy.rules.iter().try_for_each(|rule| writeln!(formatter, "  {rule:?}"))?;
        let quirks = [
            (self.panics_abort, "a panic aborts the process"),
            (self.is_tight, "little room for held inputs"),
            (self.has_connectors, "a relay, and a sink on the quarantine channel"),
        ];
        quirks
            .iter()
            .filter(|(applies, _)| *applies)
            .try_for_each(|(_, quirk)| writeln!(formatter, "  {quirk}"))?;
        self.samples
            .iter()
            .try_for_each(|sample| writeln!(formatter, "  senders draw on {}", sample.text))?;
        self.steps.iter().try_for_each(|Step { after_ms, fault, target, for_ms }| match fault {
            Fault::Damage => writeln!(formatter, "  after {after_ms} ms: {:?}, for {for_ms} ms", self.damage),
            _ => writeln!(formatter, "  after {after_ms} ms: {fault:?} at {target:?}, for {for_ms} ms"),
        })
    }
}
