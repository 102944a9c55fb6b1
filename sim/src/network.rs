//! The network: between nodes it loses, delays and repeats; a client's connection keeps order or breaks.

use std::collections::BTreeMap;

use twinlog_node::{Call, Event, Reply, Ticket};
use twinlog_proto::{Denial, PeerFrame};

use crate::world::{Happening, MS, Time, World};

#[derive(Default)]
pub(crate) struct Network {
    /// Nothing passes from one node to another before this time.
    pub cut_until: [[Time; 3]; 3],
    pub bad_until: Time,
    /// When the last frame on each link arrives. On a good network the next is no earlier.
    arrivals: [[Time; 3]; 3],
    /// For each client's connection: its node, and when its last reply arrives.
    pub lines: BTreeMap<Ticket, (usize, Time)>,
    tickets: Ticket,
}

/// A client's end of a connection.
pub(crate) struct Line {
    pub ticket: Ticket,
    /// When the client last heard anything.
    pub heard: Time,
    node: usize,
    boot: u64,
    arrival: Time,
}

impl World<'_> {
    fn latency(&mut self) -> Time {
        self.random.u64(20..400)
    }

    pub(crate) fn send_frame(&mut self, from: usize, to: usize, frame: PeerFrame) {
        if self.now >= self.network.bad_until {
            return self.send_in_order(from, to, Event::Frame(frame));
        }
        let copies = if self.now < self.network.cut_until[from][to] {
            0
        } else {
            [0, 1, 1, 1, 2][self.random.usize(..5)]
        };
        for _ in 0..copies {
            let (time, boot) =
                (self.now + (self.random.u64(..400 * MS) >> self.random.u32(..10)), self.machines[to].boot);
            self.at(time, Happening::Arrive { node: to, boot, event: Box::new(Event::Frame(frame.clone())) });
        }
    }

    pub(crate) fn send_in_order(&mut self, from: usize, to: usize, event: Event) {
        if self.now >= self.network.cut_until[from][to] {
            let time = (self.now + self.latency()).max(self.network.arrivals[from][to]);
            self.network.arrivals[from][to] = time;
            self.at(
                time,
                Happening::Arrive { node: to, boot: self.machines[to].boot, event: Box::new(event) },
            );
        }
    }

    pub(crate) fn dial(&mut self, node: usize) -> Line {
        self.network.tickets += 1;
        Line {
            ticket: self.network.tickets,
            heard: self.now,
            node,
            boot: self.machines[node].boot,
            arrival: 0,
        }
    }

    /// Like `dial`, for a client that wants the replies.
    pub(crate) fn connect(&mut self, node: usize, call: Call) -> Line {
        let mut line = self.dial(node);
        self.network.lines.insert(line.ticket, (node, 0));
        self.send_call(&mut line, call);
        line
    }

    pub(crate) fn send_call(&mut self, line: &mut Line, call: Call) {
        self.send_on(line, Event::Call(line.ticket, call));
    }

    pub(crate) fn hang_up(&mut self, line: Option<Line>) {
        if let Some(mut line) = line {
            let ticket = line.ticket;
            self.network.lines.remove(&ticket);
            self.send_on(&mut line, Event::Hangup(ticket));
        }
    }

    fn send_on(&mut self, line: &mut Line, event: Event) {
        line.arrival = line.arrival.max(self.now + self.latency());
        self.at(line.arrival, Happening::Arrive { node: line.node, boot: line.boot, event: Box::new(event) });
    }

    pub(crate) fn send_reply(&mut self, ticket: Ticket, reply: Result<Reply, Denial>) {
        let time = self.now + self.latency();
        if let Some((_, arrival)) = self.network.lines.get_mut(&ticket) {
            *arrival = time.max(*arrival);
            let arrival = *arrival;
            self.at(arrival, Happening::Reply(ticket, Box::new(reply)));
        }
    }
}
