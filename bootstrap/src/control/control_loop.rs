//! The thread that owns a rank's sockets.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use mio::{Events, Poll, Token};

use super::{
    Failure,
    hub::Hub,
    links::{Link, Links},
    member::{FAREWELL, Member},
    message::{STAYS_HELD, ToHub, ToMember},
    rendezvous::Sockets,
};
use crate::net::{Connection, Credentials, Frame, Greeting, Hello, Listener};

pub(super) const WAKE: Token = Token(usize::MAX);

const TICK: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_secs(1);

/// A silent rank is given the job's timeout, but never less than this.
const LEAST_SILENCE: Duration = Duration::from_secs(5);

/// How long a new hub waits for the other ranks to turn to it.
const TAKEOVER: Duration = Duration::from_secs(3);

const DIED: &str = "was killed, crashed or lost its connection";

fn froze() -> String {
    format!("stopped responding: its process is frozen or its host is unreachable{STAYS_HELD}")
}

enum Role {
    /// Connected to the hub. A successor's greeting is still to be read if not `greeted`.
    Spoke {
        hub: usize,
        link: Link,
        greeted: bool,
    },
    /// Next in line, and waiting for the others, so that none misses a message.
    Successor {
        waited: Duration,
    },
    Hub(Hub),
    /// Has left, and waits for any ranks that it served to hang up.
    Retired,
}

pub(super) struct ControlLoop {
    member: Arc<Member>,
    poll: Poll,
    role: Role,
    links: Links,
    standby: Option<Listener>,
    standbys: Vec<SocketAddr>,
    credentials: Credentials,
    since_heartbeat: Duration,
}

impl ControlLoop {
    pub fn new(member: Arc<Member>, sockets: Sockets) -> Self {
        let Sockets {
            poll,
            uplink,
            links,
            standby,
            standbys,
            credentials,
        } = sockets;
        let role = match uplink {
            Some(connection) => Role::Spoke {
                hub: 0,
                link: Link::new(connection),
                greeted: true,
            },
            None => Role::Successor {
                waited: Duration::ZERO,
            },
        };
        let since_heartbeat = Duration::ZERO;
        Self {
            member,
            poll,
            role,
            links,
            standby,
            standbys,
            credentials,
            since_heartbeat,
        }
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(256);
        let mut last_tick = Instant::now();
        // Events are edges, and the rendezvous may have consumed some.
        self.read_hub();
        loop {
            let elapsed = last_tick.elapsed();
            let ticks = elapsed >= TICK;
            if ticks {
                last_tick = Instant::now();
                // Time in which this process was suspended counts against nobody.
                self.tick(elapsed.min(5 * TICK));
            }
            self.take_over();
            self.relay(ticks);
            let done = matches!(self.role, Role::Retired) && self.links.len() == 0;
            if self
                .member
                .state()
                .leaving
                .is_some_and(|time| done || time >= FAREWELL)
            {
                return;
            }
            // The only error that a valid poll gives is an interruption.
            let _ = self
                .poll
                .poll(&mut events, Some(TICK.saturating_sub(last_tick.elapsed())));
            for event in &events {
                self.handle(event.token());
            }
        }
    }

    fn handle(&mut self, token: Token) {
        if matches!(&self.role, Role::Spoke { link, .. } if link.connection.token() == token) {
            self.read_hub();
        } else if let Some(rank) = self.links.rank_of(token) {
            self.read_member(rank);
        } else if let Some(listener) = &mut self.standby
            && let Ok(Some((hello, connection))) = listener.handle(token, self.poll.registry())
            && self.credentials.admits(&hello)
            && (self.member.rank + 1..self.member.size).contains(&hello.rank)
            && !self.links.contains(hello.rank)
        {
            self.links.insert(hello.rank, connection);
            self.read_member(hello.rank);
        }
    }

    fn read_hub(&mut self) {
        while let Role::Spoke { hub, link, greeted } = &mut self.role {
            let message = match *greeted {
                true => link.receive(),
                false => link.receive::<Greeting>().map(|greeting| {
                    *greeted = greeting.is_some();
                    greeting.map(|_| ToMember::Heartbeat)
                }),
            };
            let hub = *hub;
            match message {
                Ok(None) => return,
                Ok(Some(ToMember::Gone(rank))) if rank == self.member.rank => self.retire(),
                Ok(Some(ToMember::Gone(rank))) if rank == hub => self.replace_hub(hub, None),
                Ok(Some(message)) => self.member.receive(message),
                Err(_) => self.replace_hub(hub, Some(DIED)),
            }
        }
    }

    fn read_member(&mut self, rank: usize) {
        // Until this rank is the hub, messages wait in the socket.
        if matches!(self.role, Role::Spoke { .. } | Role::Successor { .. }) {
            return;
        }
        while let Some(link) = self.links.get(rank) {
            match (link.receive::<ToHub>(), &mut self.role) {
                (Ok(None), _) => return,
                (Ok(Some(message)), Role::Hub(hub)) => hub.handle(rank, message),
                (Ok(Some(_)), _) => {}
                (Err(_), role) => {
                    if let Role::Hub(hub) = role {
                        hub.lose(rank, DIED);
                    }
                    self.links.remove(rank);
                }
            }
        }
    }

    /// Turns to the lowest rank that remains. `fate` is `None` if the old hub said goodbye.
    fn replace_hub(&mut self, old: usize, fate: Option<&str>) {
        if let Some(fate) = fate {
            self.member.fail_job(Failure::rank(old, fate), &[]);
        }
        self.member.mark_gone(old);
        let rank = self.member.rank;
        let hub = (old..rank)
            .find(|next| !self.member.state().gone.contains(next))
            .unwrap_or(rank);
        self.member.follow(hub);
        self.role = Role::Successor {
            waited: Duration::ZERO,
        };
        if hub == rank {
            return;
        }
        match Connection::open(self.standbys[hub], self.poll.registry()) {
            Ok(mut connection) => {
                let token = self.credentials.token.clone();
                connection.send(Frame::new(&Hello {
                    token,
                    rank,
                    ..Hello::default()
                }));
                self.role = Role::Spoke {
                    hub,
                    link: Link::new(connection),
                    greeted: false,
                };
            }
            Err(_) => self.replace_hub(hub, Some(DIED)),
        }
    }

    fn take_over(&mut self) {
        let Role::Successor { waited } = self.role else {
            return;
        };
        let (rank, size) = (self.member.rank, self.member.size);
        let state = self.member.state();
        let living: BTreeSet<_> = (rank..size)
            .filter(|rank| !state.gone.contains(rank))
            .collect();
        drop(state);
        let others = living.iter().copied().filter(|&other| other != rank);
        let (present, absent): (Vec<_>, Vec<_>) =
            others.partition(|&rank| self.links.contains(rank));
        if absent.is_empty() || waited >= TAKEOVER {
            let mut hub = Hub::new(size, living, self.member.timeout);
            absent.into_iter().for_each(|rank| hub.lose(rank, DIED));
            self.role = Role::Hub(hub);
            self.standby = None;
            present.into_iter().for_each(|rank| self.read_member(rank));
        }
    }

    /// Passes this rank's news to the hub, and the hub's to the ranks, until there is none.
    fn relay(&mut self, with_progress: bool) {
        let rank = self.member.rank;
        if let Role::Spoke { link, .. } = &mut self.role {
            for message in self.member.report(with_progress) {
                link.connection.send(Frame::new(&message));
            }
            link.connection.flush();
        }
        while let Role::Hub(hub) = &mut self.role {
            for message in self.member.report(with_progress) {
                hub.handle(rank, message);
            }
            if hub.outbox.is_empty() {
                break;
            }
            let outbox = std::mem::take(&mut hub.outbox);
            for (audience, message) in &outbox {
                let frame = Frame::new(message);
                for &member in audience {
                    if let Some(link) = self.links.get(member) {
                        link.connection.send(frame.clone());
                    }
                }
            }
            // The others come first: once this rank has its result, it may die at any moment.
            self.links.flush();
            for (audience, message) in outbox {
                if message == ToMember::Gone(rank) {
                    self.retire();
                } else if audience.contains(&rank) {
                    self.member.receive(message);
                }
            }
        }
        self.links.flush();
    }

    /// This rank has left, or was given up for lost. In that case the watchdog still has work.
    fn retire(&mut self) {
        self.role = Role::Retired;
        self.member.state().excluded.insert(self.member.rank);
        self.member.changed.notify_all();
    }

    fn tick(&mut self, elapsed: Duration) {
        self.member.watch(elapsed);
        if let Some(time) = &mut self.member.state().leaving {
            *time += elapsed;
        }
        if let Some(listener) = &mut self.standby {
            listener.sweep();
        }
        self.since_heartbeat += elapsed;
        let beats = self.since_heartbeat >= HEARTBEAT;
        if beats {
            self.since_heartbeat = Duration::ZERO;
            self.links.send_to_all(&Frame::new(&ToMember::Heartbeat));
        }
        let patience = self.member.timeout.max(LEAST_SILENCE);
        match &mut self.role {
            Role::Spoke { hub, link, .. } => {
                link.silence += elapsed;
                if link.silence >= patience {
                    // Should the hub wake up, it must not take the closed connection for a death.
                    let hub = *hub;
                    link.connection
                        .send(Frame::new(&ToHub::Fail(Failure::rank(hub, froze()))));
                    link.connection.flush();
                    self.replace_hub(hub, Some(&froze()));
                } else if beats {
                    link.connection.send(Frame::new(&ToHub::Heartbeat));
                }
            }
            Role::Successor { waited } => *waited += elapsed,
            Role::Hub(hub) => {
                for (rank, link) in self.links.iter() {
                    link.silence += elapsed;
                    if link.silence >= patience {
                        hub.give_up_on(rank, &froze());
                    }
                }
                hub.tick(elapsed);
            }
            Role::Retired => {}
        }
    }
}

impl Drop for ControlLoop {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.member.fail_job(
                Failure::rank(self.member.rank, "lost its control thread"),
                &[],
            );
        }
        self.member.state().finished = true;
        self.member.changed.notify_all();
    }
}
