//! A rank's membership of one job, from the rendezvous to the goodbye.

use std::{
    mem,
    net::SocketAddr,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    ChannelState, Failure, Joined, Participant, Side,
    control_loop::{ControlLoop, WAKE},
    member::{FAREWELL, Member},
    message::JOB_CHANNEL,
    rendezvous,
};
use crate::{
    Error, Result,
    net::{self, Credentials, Endpoint, Scope},
    process,
};

/// How long survivors that have just been counted take to meet again, at most.
const REUNION: Duration = Duration::from_secs(10);

/// Shared by a job and its channels. The last of them takes the rank out of the job.
pub(crate) struct Session {
    pub member: Arc<Member>,
    pub checked: bool,
    scope: Scope,
    addresses: Vec<SocketAddr>,
    credentials: Credentials,
    thread: Option<JoinHandle<()>>,
}

impl Session {
    /// Starts the control loop, with the job's own channel already open: others may use it at once.
    pub fn start(
        joined: Joined,
        rank: usize,
        timeout: Duration,
    ) -> Result<(Arc<Self>, Arc<ChannelState>)> {
        let Joined {
            checked,
            scope,
            sockets,
            ..
        } = joined;
        let (addresses, credentials) = (sockets.standbys.clone(), sockets.credentials.clone());
        let size = addresses.len();
        let waker =
            mio::Waker::new(sockets.poll.registry(), WAKE).map_err(Error::io("create a waker"))?;
        let member = Arc::new(Member::new(rank, size, timeout, waker));
        let channel = member.open(ChannelState::new(
            JOB_CHANNEL,
            "job",
            "job".into(),
            (0..size).collect(),
            rank,
            true,
        ));
        let control_loop = ControlLoop::new(Arc::clone(&member), sockets);
        let thread = thread::Builder::new()
            .name("gpucomm-control".into())
            .spawn(|| control_loop.run());
        let thread = Some(thread.map_err(Error::io("start the control thread"))?);

        member.leave_at_exit();
        Ok((
            Arc::new(Self {
                member,
                checked,
                scope,
                addresses,
                credentials,
                thread,
            }),
            channel,
        ))
    }

    /// Agrees on who is left, and meets them anew. Gives their ranks in this job, and this
    /// rank's place among them.
    pub fn regroup(&self) -> Result<(Vec<usize>, usize, Joined)> {
        let member = &self.member;
        let excluded = Error::Excluded { rank: member.rank };
        if member.state().excluded.contains(&member.rank) {
            return Err(excluded);
        }
        if member.size == 1 {
            return Ok((vec![0], 0, Joined::single_rank(self.checked)?));
        }
        let cannot_listen = || Error::io("listen for the surviving ranks");
        let listener = net::listen(self.scope, 0, false).map_err(cannot_listen())?;
        let own_address = listener.local_addr().map_err(cannot_listen())?;
        member.ask_to_regroup(own_address.port());

        // The hub decides within one timeout, but it may first have to be replaced.
        let patience = 2 * member.timeout + REUNION;
        let mut state = member.state();
        let wait = member.changed.wait_while_for(
            &mut state,
            |state| {
                state.regrouped.is_none()
                    && !state.finished
                    && !state.excluded.contains(&member.rank)
            },
            patience,
        );
        if wait.timed_out() {
            return Err(Failure::rank(state.hub, "did not say who survives").into());
        }
        let (ranks, port) = state.regrouped.take().unwrap_or_default();
        drop(state);
        let valid = ranks.iter().all(|&rank| rank < member.size);
        let rank = ranks
            .binary_search(&member.rank)
            .ok()
            .filter(|_| valid)
            .ok_or(excluded)?;

        let side = match rank {
            0 => Side::Server(listener, own_address.to_string()),
            _ => {
                let host = self.addresses[ranks[0]].ip().to_string();
                Side::Client(vec![Endpoint { host, port }], self.scope)
            }
        };
        let (size, checked, started) = (ranks.len(), self.checked, Instant::now());
        let participant = Participant {
            rank,
            size,
            checked,
            started,
            timeout: REUNION,
        };
        let joined = rendezvous(participant, side, &self.credentials)?;
        Ok((ranks, rank, joined))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        if process::forked() {
            // The thread does not exist here, and the locks may be held.
            return mem::forget(thread);
        }
        self.member.leave(FAREWELL);
        let _ = thread.join();
        process::flush_messages();
        tracing::debug!(rank = self.member.rank, "left the job");
    }
}
