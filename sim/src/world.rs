//! Simulated time, and the course of one run.

use std::collections::BTreeMap;

use twinlog_engine::OutsideCall;
use twinlog_node::{Call, Event, Reply, Ticket};
use twinlog_proto::{Denial, Health, system::QUEUES};

use crate::{
    Report, Simulation,
    clients::Clients,
    faults::Faults,
    machine::{Machine, Part},
    network::Network,
    operator::Operator,
    oracle::{Oracle, Verdict},
    scenario::{Layout, Scenario},
};

/// Microseconds since the run began.
pub(crate) type Time = u64;
pub(crate) const MS: Time = 1000;
pub(crate) const TICK: Time = 25 * MS;
/// The true time at which every run begins.
pub(crate) const EPOCH: Time = 1_800_000_000_000 * MS;
/// After the last fault has healed, work must never stand still for this long.
const LIVENESS: Time = 60_000 * MS;

/// Something that is going to happen.
pub(crate) enum Happening {
    /// An event reaches a node, if it is still the same process.
    Arrive {
        node: usize,
        boot: u64,
        event: Box<Event>,
    },
    Tick {
        node: usize,
        boot: u64,
    },
    /// A part of a process gets to run.
    Run {
        node: usize,
        boot: u64,
        part: Part,
    },
    /// An engine has work that is due, or an outside call ends.
    Wake {
        node: usize,
        boot: u64,
        call: Option<OutsideCall>,
    },
    /// A node that is about to crash does, whatever it is doing.
    Crash {
        node: usize,
        boot: u64,
    },
    Start {
        node: usize,
    },
    Reply(Ticket, Box<Result<Reply, Denial>>),
    /// The clients and the operator look at what there is to do.
    Act,
}

pub(crate) struct World<'a> {
    pub simulation: &'a Simulation,
    pub scenario: &'a Scenario,
    pub now: Time,
    pub random: fastrand::Rng,
    pub machines: Vec<Machine>,
    pub network: Network,
    pub clients: Clients,
    pub faults: Faults,
    pub operator: Operator,
    pub oracle: Oracle<'a>,
    agenda: BTreeMap<(Time, u64), Happening>,
    scheduled: u64,
}

impl<'a> World<'a> {
    pub fn new(simulation: &'a Simulation, scenario: &'a Scenario) -> World<'a> {
        let mut random = fastrand::Rng::with_seed(scenario.seed);
        let (machines, oracle) = (
            scenario.layout.members().into_iter().map(Machine::new).collect::<Vec<_>>(),
            Oracle::new(simulation, scenario),
        );
        World {
            simulation,
            scenario,
            now: 0,
            network: Network::default(),
            clients: Clients::new(&oracle.model.catalog, scenario.has_connectors, &mut random),
            faults: Faults::new(scenario, &mut random),
            operator: Operator::default(),
            machines,
            oracle,
            random,
            agenda: BTreeMap::new(),
            scheduled: 0,
        }
    }

    pub fn at(&mut self, time: Time, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((time.max(self.now), self.scheduled), happening);
    }

    /// Deals the faults under load, heals them, and demands that all work gets done.
    pub fn run(mut self) -> Result<Report, String> {
        (0..self.machines.len()).for_each(|node| self.at(0, Happening::Start { node }));
        self.at(0, Happening::Act);
        // Faults begin once the cluster has formed, which needs every member.
        self.run_until(|world| world.primary().is_some(), "the cluster has formed")?;
        self.clients.send_until = Time::MAX;
        for step in &self.scenario.steps {
            self.run_for(step.after_ms * MS)?;
            self.deal(*step)?;
        }
        self.clients.send_until = self.now + 100 * MS;
        self.run_until(
            |world| world.now > world.clients.send_until.max(world.faults.healed_at),
            "the faults have healed",
        )?;
        let horizon = self.oracle.model.totals.time + 1000 * MS;
        let have_fired =
            |world: &World| world.oracle.model.settlements.armed.values().all(|alarm| alarm.due > horizon);
        self.run_until(|world| world.is_done() && have_fired(world), "all work is done")?;
        self.oracle.model.check_nothing_vanished(&self.operator.discarded)?;
        self.check_final_state()?;
        Ok(self.oracle.report)
    }

    pub fn run_for(&mut self, duration: Time) -> Verdict {
        let end = self.now + duration;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((time, _), happening) = next.remove_entry();
            self.now = time;
            self.happen(happening)?;
        }
        self.now = end;
        Ok(())
    }

    pub fn run_until(&mut self, is_so: impl Fn(&World) -> bool, what: &str) -> Verdict {
        let mut deadline = self.now + LIVENESS;
        while !is_so(self) {
            let progress = self.oracle.model.settlements.progress;
            self.run_for(TICK)?;
            if self.oracle.model.settlements.progress > progress && self.now > self.clients.send_until {
                deadline = self.now + LIVENESS;
            }
            if self.now > deadline {
                return Err(format!("P9: waited in vain until {what}\n{}", self.describe()));
            }
        }
        Ok(())
    }

    pub fn describe(&self) -> String {
        self.machines
            .iter()
            .map(Machine::describe)
            .chain([self.clients.describe()])
            .collect::<Vec<_>>()
            .join("\n")
    }

    fn happen(&mut self, happening: Happening) -> Verdict {
        let is_current =
            |node: usize, boot| self.machines[node].boot == boot && self.machines[node].process.is_some();
        match happening {
            Happening::Arrive { node, boot, event } if is_current(node, boot) => self.arrive(node, *event),
            Happening::Tick { node, boot } if is_current(node, boot) => self.tick(node),
            Happening::Run { node, boot, part } if is_current(node, boot) => {
                return self.run_part(node, part);
            }
            Happening::Wake { node, boot, call } if is_current(node, boot) => self.wake_engine(node, call),
            Happening::Crash { node, boot } if is_current(node, boot) => self.crash(node),
            Happening::Start { node } => return self.start(node),
            Happening::Reply(ticket, reply) => return self.on_reply(ticket, *reply),
            Happening::Act => {
                let next = self.now + self.random.u64(..2 * TICK);
                self.at(next, Happening::Act);
                self.heal();
                self.operate();
                self.act();
            }
            _ => {}
        }
        Ok(())
    }

    /// The node that leads in the latest term.
    pub fn primary(&self) -> Option<usize> {
        let leaderships = self.machines.iter().enumerate().filter(|(_, machine)| machine.leadership.term > 0);
        leaderships
            .max_by_key(|(_, machine)| (machine.leadership.timeline, machine.leadership.term))
            .map(|(node, _)| node)
    }

    /// Whether all nodes run, and the primary finds the cluster as healthy as its layout allows.
    pub fn is_healthy(&self) -> bool {
        let best = if self.scenario.layout == Layout::One { Health::Degraded } else { Health::Protected };
        let status = self.primary().and_then(|primary| self.machines[primary].status());
        self.machines.iter().all(|machine| machine.process.is_some())
            && status.is_some_and(|status| status.health() == best)
    }

    fn is_done(&self) -> bool {
        let has_applied_all = |machine: &Machine| {
            machine.member.witness
                || machine
                    .status()
                    .and_then(|status| status.log)
                    .is_some_and(|log| log.applied_txn == self.oracle.last_txn())
        };
        self.clients.are_done(&self.oracle.model)
            && self.oracle.model.tables[QUEUES.id as usize].is_empty()
            && self.is_healthy()
            && self.machines.iter().all(has_applied_all)
    }

    /// Sends a call to a node whose reply nobody waits for.
    pub fn call_and_forget(&mut self, node: usize, call: Call) {
        let mut line = self.dial(node);
        self.send_call(&mut line, call);
    }
}
