//! A rank's membership of one job, from the rendezvous to the goodbye.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    Applicant, Failure, JOB_CHANNEL, Ledger, Meeting, Member, Venue,
    driver::{Driver, FAREWELL, WAKE},
    exit,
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
    driver: Option<JoinHandle<()>>,
}

impl Session {
    /// Starts the driver, with the job's own channel already open: others may use it at once.
    pub fn start(
        meeting: Meeting,
        rank: usize,
        timeout: Duration,
    ) -> Result<(Arc<Self>, Arc<Ledger>)> {
        let Meeting {
            checked,
            scope,
            wiring,
            ..
        } = meeting;
        let (addresses, credentials) = (wiring.standbys.clone(), wiring.credentials.clone());
        let size = addresses.len();
        let waker =
            mio::Waker::new(wiring.poll.registry(), WAKE).map_err(Error::io("create a waker"))?;
        let member = Arc::new(Member::new(rank, size, timeout, waker));
        let ledger = member.open(Ledger::new(
            JOB_CHANNEL,
            "job",
            (0..size).collect(),
            rank,
            true,
        ));
        let driver = Driver::new(Arc::clone(&member), wiring);
        let driver = thread::Builder::new()
            .name("gpucomm-control".into())
            .spawn(|| driver.run());
        let driver = Some(driver.map_err(Error::io("start the control thread"))?);

        exit::enrol(&member);
        Ok((
            Arc::new(Self {
                member,
                checked,
                scope,
                addresses,
                credentials,
                driver,
            }),
            ledger,
        ))
    }

    /// Agrees on who is left, and meets them anew. Gives their ranks in this job, and this
    /// rank's place among them.
    pub fn regroup(&self) -> Result<(Vec<usize>, usize, Meeting)> {
        let member = &self.member;
        let excluded = Error::Excluded { rank: member.rank };
        if member.state().excluded.contains(&member.rank) {
            return Err(excluded);
        }
        if member.size == 1 {
            return Ok((vec![0], 0, Meeting::alone(self.checked)?));
        }
        let cannot_listen = || Error::io("listen for the surviving ranks");
        let listener = net::listen(self.scope, 0, false).map_err(cannot_listen())?;
        let own_address = listener.local_addr().map_err(cannot_listen())?;
        member.ask_to_regroup(own_address.port());

        // The hub decides within one timeout, but it may first have to be replaced.
        let patience = 2 * member.timeout + REUNION;
        let wait = member
            .changed
            .wait_timeout_while(member.state(), patience, |state| {
                state.regrouped.is_none()
                    && !state.finished
                    && !state.excluded.contains(&member.rank)
            });
        let (mut state, wait) = wait.unwrap_or_else(PoisonError::into_inner);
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

        let venue = match rank {
            0 => Venue::Host(listener, own_address.to_string()),
            _ => {
                let host = self.addresses[ranks[0]].ip().to_string();
                Venue::Guest(vec![Endpoint { host, port }], self.scope)
            }
        };
        let (size, checked, started) = (ranks.len(), self.checked, Instant::now());
        let applicant = Applicant {
            rank,
            size,
            checked,
            started,
            timeout: REUNION,
        };
        let meeting = Meeting::hold(applicant, venue, &self.credentials)?;
        Ok((ranks, rank, meeting))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some(driver) = self.driver.take() else {
            return;
        };
        if process::forked() {
            // The thread does not exist here, and the locks may be held.
            return mem::forget(driver);
        }
        self.member.leave(FAREWELL);
        let _ = driver.join();
        tracing::debug!(rank = self.member.rank, "left the job");
    }
}
