//! A rank's membership of one job, from the rendezvous to the goodbye.

use std::{
    mem,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    ChannelState, Joined,
    control_loop::{ControlLoop, WAKE},
    member::{FAREWELL, Member},
    node::Node,
    roster::{Roster, new_poll},
};
use crate::{
    Error, Result, clock,
    net::{Listener, Mesh, Port},
    process::{self, RankMark},
    recovery::Verdict,
};

/// Shared by a job and its channels. The last of them takes the rank out of the job.
pub(crate) struct Session {
    pub member: Arc<Member>,
    pub roster: Roster,
    /// Tells child processes that this one is the rank that their variables name.
    pub mark: Option<Arc<RankMark>>,
    /// Where this rank has offered to listen as a survivor. The offer stands once it is made.
    next_port: Mutex<Option<Port>>,
    thread: Option<JoinHandle<()>>,
}

impl Session {
    /// Starts the control loop, with the job's own channel already open: others may use it at once.
    pub fn start(
        joined: Joined,
        rank: usize,
        timeout: Duration,
        mark: Option<Arc<RankMark>>,
    ) -> Result<(Arc<Self>, Arc<ChannelState>)> {
        let (roster, poll) = (joined.roster, joined.poll);
        let (size, credentials) = (roster.hosts.len(), roster.credentials.clone());
        let waker = mio::Waker::new(poll.registry(), WAKE).map_err(Error::io("create a waker"))?;
        let listen = |port| Listener::new(port, &credentials, size, poll.registry());
        let listener = joined.port.map(listen).transpose();
        let listener = listener.map_err(Error::io("listen for the other ranks"))?;
        let member = Arc::new(Member::new(rank, size, timeout, Box::new(waker)));
        let channel = member.open(ChannelState::of_job(rank, size));
        let (addresses, links) = (roster.addresses.clone(), joined.connections);
        let (lease, earliest) = (roster.lease, joined.earliest);
        let control_loop = ControlLoop {
            node: Node::new(Arc::clone(&member), lease, earliest, clock::now()),
            mesh: Mesh::new(rank, addresses, credentials, poll, listener, links),
        };
        let thread = thread::Builder::new()
            .name("gpucomm-control".into())
            .spawn(|| control_loop.run());
        let thread = Some(thread.map_err(Error::io("start the control thread"))?);

        member.leave_at_exit();
        let session = Self {
            member,
            roster,
            mark,
            next_port: Mutex::default(),
            thread,
        };
        Ok((Arc::new(session), channel))
    }

    /// Agrees on who goes on. Gives their ranks in this job, and this rank's place in theirs.
    pub fn regroup(&self) -> Result<(Vec<usize>, usize, Joined)> {
        let (own_rank, size) = (self.member.rank, self.member.size);
        if size == 1 {
            return Ok((vec![0], 0, Joined::single_rank(self.roster.checked)?));
        }
        let (poll, mut next_port) = (new_poll()?, self.next_port.lock());
        let port = match next_port.take() {
            Some(port) => port,
            None => Port::any(self.roster.scope)?,
        };
        let offer = (own_rank, next_port.insert(port).address.port());
        self.member.ask_to_survive(offer.1);
        let (team, earliest) = match self.member.await_verdict() {
            // A rank that has failed to start at the port that it offered counts as dead.
            Verdict::Survives { team, earliest } if team.contains(&offer) => (team, earliest),
            Verdict::Minority(survivors) => return Err(Error::Minority { survivors, size }),
            _ => return Err(Error::Excluded { rank: own_rank }),
        };
        let ranks = Vec::from_iter(team.iter().map(|&(rank, _)| rank));
        let rank = ranks.partition_point(|&rank| rank < own_rank);
        let joined = Joined {
            roster: self.roster.of(&team),
            port: next_port.take(),
            connections: Vec::new(),
            poll,
            earliest,
        };
        Ok((ranks, rank, joined))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if process::forked() {
            // The thread does not exist here, the port is closed, and the locks may be held.
            return mem::forget((thread, self.next_port.get_mut().take()));
        }
        self.member.leave(FAREWELL);
        // Otherwise it goes on until it owes nothing more, and the process's exit waits for that.
        if let Some(thread) = thread.filter(|_| self.member.state().finished) {
            let _ = thread.join();
        }
        process::flush_messages();
        tracing::debug!(rank = self.member.rank, "left the job");
    }
}
