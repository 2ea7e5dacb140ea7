//! A network that gives the guarantees of the mesh, and no others.

use std::{
    collections::{BTreeMap, VecDeque},
    rc::Rc,
    time::Duration,
};

use fastrand::Rng;

use crate::{control::message::Message, net::News};

/// All ports of a simulation differ, so a port names a listener.
pub type Port = u16;

/// What travels from one listener to another.
#[derive(Default)]
struct Pipe {
    queue: VecDeque<(Duration, Rc<Message>)>,
    blocked_until: Duration,
    is_broken: bool,
    has_refused: bool,
}

pub struct Wires {
    pub random: Rng,
    pub now: Duration,
    /// The longest that a message is delayed, in milliseconds.
    pub delay: u64,
    /// Each port's process, and whether the port is open.
    ports: Vec<(usize, bool)>,
    /// Processes reach each other if they are on the same side.
    pub sides: Vec<u8>,
    /// By receiver and sender.
    pipes: BTreeMap<(Port, Port), Pipe>,
    pub messages: usize,
}

impl Wires {
    pub fn new(size: usize, seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            now: Duration::from_secs(1000),
            delay: 0,
            ports: Vec::new(),
            sides: vec![0; size],
            pipes: BTreeMap::new(),
            messages: 0,
        }
    }

    pub fn listen(&mut self, process: usize) -> Port {
        self.ports.push((process, true));
        Port::try_from(self.ports.len() - 1).unwrap()
    }

    pub fn owner(&self, port: Port) -> usize {
        self.ports[usize::from(port)].0
    }

    pub fn is_open(&self, port: Port) -> bool {
        self.ports[usize::from(port)].1
    }

    pub fn close(&mut self, port: Port) {
        self.ports[usize::from(port)].1 = false;
    }

    /// Closes the ports of a process, and loses the end of what it has sent.
    pub fn kill(&mut self, process: usize) {
        let own = self.ports.iter_mut().filter(|port| port.0 == process);
        own.for_each(|port| port.1 = false);
        for (&(_, from), pipe) in &mut self.pipes {
            if self.ports[usize::from(from)].0 == process {
                pipe.queue.truncate(self.random.usize(..=pipe.queue.len()));
            }
        }
    }

    /// Resets the connections of a process. Each end dials again, or finds the other out of reach.
    pub fn reset(&mut self, process: usize) {
        for (&(to, from), pipe) in &mut self.pipes {
            let [a, b] = [to, from].map(|port| self.ports[usize::from(port)].0);
            if a == process || b == process {
                pipe.blocked_until = self.now + Duration::from_millis(self.random.u64(..500));
                pipe.is_broken = self.sides[a] != self.sides[b];
            }
        }
    }

    pub fn send(&mut self, from: Port, to: Port, message: &Rc<Message>) {
        let is_late = self.random.u8(..4) == 0;
        let delay = Duration::from_millis(u64::from(is_late) * self.random.u64(..=self.delay));
        self.pipes.entry((from, to)).or_default();
        let queue = &mut self.pipes.entry((to, from)).or_default().queue;
        queue.push_back((self.now + delay, Rc::clone(message)));
        self.messages += 1;
    }

    /// All that has arrived at `to`, by sender.
    pub fn receive(&mut self, to: Port) -> Vec<(Port, News<Message>)> {
        let (mut news, side) = (Vec::new(), self.sides[self.owner(to)]);
        for (&(_, from), pipe) in self.pipes.range_mut((to, 0)..=(to, Port::MAX)) {
            let (sender, is_open) = self.ports[usize::from(from)];
            if std::mem::take(&mut pipe.is_broken) {
                news.push((from, News::Broken));
            }
            if self.sides[sender] != side || self.now < pipe.blocked_until || pipe.has_refused {
                // What a dead process has sent does not outlast an outage.
                pipe.queue.retain(|_| is_open);
                continue;
            }
            while pipe.queue.front().is_some_and(|&(due, _)| due <= self.now) {
                let message = pipe.queue.pop_front().unwrap().1;
                news.push((from, News::Message(Rc::unwrap_or_clone(message))));
            }
            if !is_open && pipe.queue.is_empty() {
                pipe.has_refused = true;
                news.push((from, News::Refused));
            }
        }
        news
    }
}
