//! Whole jobs on a simulated network and clock. Each rank is a real [`Node`] with its hub, member
//! and recovery. Its program makes barriers, and goes on with the survivors as `Job` does.

use std::{collections::HashMap, rc::Rc, sync::Arc, thread, time::Duration};

use super::network::{Port, Wires};
use crate::{
    Error,
    control::{
        ChannelState, Failure, GpuWork, Member,
        member::Outside,
        message::Message,
        node::{Network, Node, TICK},
    },
    operation::Operation,
    recovery::{Terms, Verdict},
};

/// A job is known by the ports of its ranks, which ascend in the first job only.
type Job = Rc<Ports>;

struct Ports {
    by_rank: Vec<Port>,
    ranks: HashMap<Port, usize>,
    /// The job of its survivors, as the first rank to hear of one was told.
    successor: std::cell::OnceCell<Job>,
}

fn job_of(by_rank: Vec<Port>) -> Job {
    let ranks = by_rank.iter().copied().zip(0..).collect();
    let successor = Default::default();
    Rc::new(Ports {
        by_rank,
        ranks,
        successor,
    })
}

struct Nowhere;

impl Outside for Nowhere {
    fn wake(&self) {}

    fn announce(&self, _: usize, _: String, _: Error, _: bool) {}
}

struct Sender<'a>(&'a mut Wires, Port, &'a Job);

impl Network for Sender<'_> {
    fn send(&mut self, audience: &[usize], message: &Message) {
        let message = Rc::new(message.clone());
        for &rank in audience {
            self.0.send(self.1, self.2.by_rank[rank], &message);
        }
    }

    fn flush(&mut self) {}
}

struct Session {
    job: Job,
    port: Port,
    node: Node,
    channel: Arc<ChannelState>,
}

impl Session {
    fn member(&self) -> &Member {
        &self.node.member
    }

    /// Gives the rank GPU work of which it has not been told, with a grace that starts anew.
    fn set_untold(&self, is_untold: bool) {
        self.channel.lock().gpu = is_untold.then(|| GpuWork {
            has_callers: || false,
            monitor: thread::current(),
            untold_for: Some(Duration::ZERO),
            awaits_release: false,
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Computing,
    InBarrier(u64),
    /// Its job has failed, and it will see that at this time.
    Unaware(Duration),
    Asking,
    Finished,
    Excluded,
    Dead,
}

pub struct Process {
    sessions: Vec<Session>,
    next_port: Option<Port>,
    pub activity: Activity,
    /// The barriers that it has passed in its latest job.
    pub steps: usize,
    pub minorities: usize,
    /// Until then its program does not run, and until the other time none of its threads does.
    pub stalled_until: Duration,
    pub paused_until: Duration,
}

impl Process {
    fn latest(&self) -> &Session {
        self.sessions.last().unwrap()
    }

    pub fn jobs(&self) -> usize {
        self.sessions.len()
    }

    pub fn is_active(&self) -> bool {
        use Activity::*;
        !matches!(self.activity, Finished | Excluded | Dead)
    }

    pub fn failure(&self) -> Option<Failure> {
        self.sessions[0].member().state().failure.clone()
    }
}

pub struct World {
    pub wires: Wires,
    pub processes: Vec<Process>,
    timeout: Duration,
    /// After how many barriers the first job ends, and how many a job of survivors.
    pub steps: [usize; 2],
    /// The longest that a program takes to see a failure, in milliseconds.
    pub slowness: u64,
}

impl World {
    pub fn new(size: usize, timeout: Duration, seed: u64) -> Self {
        let mut world = Self {
            wires: Wires::new(size, seed),
            processes: Vec::new(),
            timeout,
            steps: [usize::MAX, 3],
            slowness: 0,
        };
        let job = job_of((0..size).map(|it| world.wires.listen(it)).collect());
        for &port in &job.by_rank {
            world.processes.push(Process {
                sessions: vec![world.start(&job, port, world.wires.now)],
                next_port: None,
                activity: Activity::Computing,
                steps: 0,
                minorities: 0,
                stalled_until: Duration::ZERO,
                paused_until: Duration::ZERO,
            });
        }
        world
    }

    fn start(&self, job: &Job, port: Port, earliest: Duration) -> Session {
        let (rank, size) = (job.ranks[&port], job.by_rank.len());
        let member = Arc::new(Member::new(rank, size, self.timeout, Box::new(Nowhere)));
        Session {
            channel: member.open(ChannelState::of_job(rank, size)),
            node: Node::new(
                member,
                Terms::lease_for(self.timeout),
                earliest,
                self.wires.now,
            ),
            job: Rc::clone(job),
            port,
        }
    }

    pub fn kill(&mut self, process: usize) {
        self.wires.kill(process);
        self.processes[process].activity = Activity::Dead;
    }

    /// As when a wait with a short deadline of its own runs out, and blames `culprit`.
    pub fn time_out(&mut self, process: usize, culprit: usize) {
        let session = self.processes[process].latest();
        let failure = Failure::rank(culprit % session.member().size, "is behind");
        (session.member()).fail_channel(&session.channel, failure, true);
    }

    /// The processes of the latest job of `process`.
    pub fn team(&self, process: usize) -> Vec<usize> {
        let ports = &self.processes[process].latest().job.by_rank;
        ports.iter().map(|&port| self.wires.owner(port)).collect()
    }

    pub fn is_over(&self) -> bool {
        let mut sessions = self.processes.iter().flat_map(|it| &it.sessions);
        sessions.all(|session| !self.wires.is_open(session.port))
    }

    /// Lets each program take one step, and the nodes exchange messages for so many hops at most.
    pub fn tick(&mut self, hops: usize) {
        self.wires.now += TICK;
        let mut order = Vec::from_iter(0..self.processes.len());
        order.retain(|&it| self.processes[it].paused_until <= self.wires.now);
        self.wires.random.shuffle(&mut order);
        order.iter().for_each(|&it| self.run_program(it));
        for hop in 0..hops {
            let sent = self.wires.messages;
            order.iter().for_each(|&it| self.run_nodes(it, hop == 0));
            if self.wires.messages == sent {
                break;
            }
        }
    }

    fn run_nodes(&mut self, process: usize, is_due: bool) {
        for at in 0..self.processes[process].sessions.len() {
            let (session, wires) = (&mut self.processes[process].sessions[at], &mut self.wires);
            if !wires.is_open(session.port) {
                continue;
            }
            let (news, now) = (wires.receive(session.port), wires.now);
            if news.is_empty() && !is_due {
                continue;
            }
            let was_released = session.member().state().releases.granted > 0;
            for (from, news) in news {
                session.node.handle(session.job.ranks[&from], news, now);
            }
            if !(session.node).step(now, &mut Sender(wires, session.port, &session.job)) {
                wires.close(session.port);
            }
            let is_released = session.member().state().releases.granted > 0;
            if is_released && !was_released && session.job.by_rank.len() < 100 {
                let job = Rc::clone(&session.job);
                self.check_release(&job);
            }
        }
    }

    /// A rank that has not been told may take released data for a result, unless it is left behind.
    fn check_release(&self, job: &Job) {
        let sessions = self.processes.iter().flat_map(|it| &it.sessions);
        let sessions = Vec::from_iter(sessions.filter(|it| Rc::ptr_eq(&it.job, job)));
        for (rank, &port) in job.by_rank.iter().enumerate() {
            let session = sessions.iter().find(|it| it.port == port);
            let is_told = session.is_some_and(|it| it.channel.lock().gpu.is_none());
            let is_left_behind = sessions
                .iter()
                .any(|it| it.node.recovery.is_left_behind(rank));
            assert!(
                is_told || is_left_behind || !self.wires.is_open(port),
                "work was released before rank {rank} was told"
            );
        }
    }

    fn run_program(&mut self, at: usize) {
        let (process, now) = (&mut self.processes[at], self.wires.now);
        let session = process.sessions.last().unwrap();
        if !process.is_active() {
            return;
        }
        session.set_untold(process.next_port.is_none());
        if now < process.stalled_until {
            return;
        }
        let result = |number| session.channel.lock().results.get_mut(&number)?.take();
        let unaware = Activity::Unaware(
            now + { Duration::from_millis(self.wires.random.u64(..=self.slowness)) },
        );
        process.activity = match process.activity {
            Activity::InBarrier(number) if result(number).is_some() => {
                process.steps += 1;
                Activity::Computing
            }
            Activity::Computing if process.steps == self.steps[process.jobs().min(2) - 1] => {
                Activity::Finished
            }
            Activity::Computing | Activity::InBarrier(_)
                if session.channel.failure.get().is_some() =>
            {
                unaware
            }
            Activity::Computing => match session.channel.contribute(Operation::default(), &[]) {
                Ok(number) => Activity::InBarrier(number),
                Err(failure) => {
                    (session.member()).fail_channel(&session.channel, *failure, true);
                    unaware
                }
            },
            Activity::Unaware(until) if now >= until => {
                session.set_untold(false);
                let port = (process.next_port).get_or_insert_with(|| self.wires.listen(at));
                session.member().ask_to_survive(*port);
                Activity::Asking
            }
            Activity::Asking => return self.take_verdict(at),
            waiting => waiting,
        };
        self.leave_if_over(at);
    }

    fn take_verdict(&mut self, at: usize) {
        let (now, session) = (self.wires.now, self.processes[at].latest());
        let verdict = session.member().state().verdict.take();
        match verdict {
            None => {}
            Some(Verdict::Excluded) => self.processes[at].activity = Activity::Excluded,
            Some(Verdict::Minority(_)) => {
                self.processes[at].minorities += 1;
                self.processes[at].activity = Activity::Unaware(now);
            }
            Some(Verdict::Survives { team, earliest }) => {
                let ports = team.iter().map(|&(_, port)| port);
                let job = (session.job.successor).get_or_init(|| job_of(ports.clone().collect()));
                assert!(ports.eq(job.by_rank.iter().copied()), "there are two jobs");
                let port = self.processes[at].next_port.unwrap();
                let session = self.start(job, port, earliest);
                session.set_untold(true);
                let process = &mut self.processes[at];
                process.sessions.push(session);
                (process.next_port, process.steps) = (None, 0);
                process.activity = Activity::Computing;
            }
        }
        self.leave_if_over(at);
    }

    fn leave_if_over(&mut self, at: usize) {
        let process = &mut self.processes[at];
        if !process.is_active() {
            (process.next_port.take().into_iter()).for_each(|port| self.wires.close(port));
            for session in &process.sessions {
                session.set_untold(false);
                session.member().leave(Duration::ZERO);
            }
        }
    }
}
