//! Finding the listener of a job among several addresses.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io::ErrorKind,
    net::SocketAddr,
    time::{Duration, Instant},
};

use mio::{Events, Poll};

use super::{Connection, Credentials, Endpoint, Rejection, handshake::Outgoing};

/// Pauses that stay a small share of the time already waited, so that they add little to it.
#[derive(Debug)]
pub(crate) struct Backoff {
    started: Instant,
    longest: Duration,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self {
            started: Instant::now(),
            longest,
        }
    }

    pub fn pause(&self) -> Duration {
        (self.started.elapsed() / 16)
            .max(Duration::from_micros(50))
            .min(self.longest)
    }
}

/// Calls all addresses of some endpoints at once, again and again. An interface that drops packets
/// thus delays nothing.
pub(crate) struct Dialler<'a> {
    endpoints: &'a [Endpoint],
    credentials: &'a Credentials,
    backoff: Backoff,
    least_pause: Duration,
    addresses: Vec<SocketAddr>,
    resolved: Option<Instant>,
    /// Why a name did not resolve when it was last tried.
    pub unresolved: Option<String>,
    calls: BTreeMap<SocketAddr, Outgoing>,
    outcomes: BTreeMap<SocketAddr, Rejection>,
}

impl<'a> Dialler<'a> {
    pub fn new(endpoints: &'a [Endpoint], credentials: &'a Credentials, callers: usize) -> Self {
        Self {
            endpoints,
            credentials,
            backoff: Backoff::up_to(Duration::from_millis(250)),
            // A crowd that calls too often keeps rank 0 from the processor that it needs to start.
            least_pause: Duration::from_micros(50 * callers.min(5000) as u64),
            addresses: Vec::new(),
            resolved: None,
            unresolved: None,
            calls: BTreeMap::new(),
            outcomes: BTreeMap::new(),
        }
    }

    /// Gives the first connection that is admitted, or `None` at the deadline. It fails on a
    /// rejection that no later call would escape.
    pub fn dial(
        &mut self,
        poll: &mut Poll,
        deadline: Instant,
    ) -> Result<Option<Connection>, Rejection> {
        let mut events = Events::with_capacity(16);
        let mut next_round = Instant::now();
        loop {
            if Instant::now() >= next_round {
                self.call_all(poll);
                next_round = Instant::now() + self.backoff.pause().max(self.least_pause);
            }
            for (address, mut call) in std::mem::take(&mut self.calls) {
                match call.advance(self.credentials) {
                    Ok(true) => {
                        self.outcomes.clear();
                        self.calls.clear();
                        return Ok(Some(call.connection));
                    }
                    Ok(false) => drop(self.calls.insert(address, call)),
                    Err(fatal @ (Rejection::Protocol(_) | Rejection::Token)) => return Err(fatal),
                    Err(rejection) => drop(self.outcomes.insert(address, rejection)),
                }
            }
            if Instant::now() >= deadline {
                return Ok(None);
            }
            let wake = next_round.min(deadline);
            let pause = wake.saturating_duration_since(Instant::now());
            let _ = poll.poll(&mut events, Some(pause));
        }
    }

    /// Whether a host has said that nobody listens at `address`.
    pub fn was_refused_at(&self, address: SocketAddr) -> bool {
        let is_refusal = |it: &_| matches!(it, Rejection::Io(error) if error.kind() == ErrorKind::ConnectionRefused);
        self.outcomes.get(&address).is_some_and(is_refusal)
    }

    /// How each attempt has ended.
    pub fn report(&self) -> String {
        let silent = self.calls.keys().map(|&at| (at, "no answer".to_owned()));
        let ended = self.outcomes.iter().map(|(&at, it)| (at, it.to_string()));
        let tried = BTreeMap::from_iter(silent.chain(ended)).into_iter();
        let tried = tried.map(|(address, outcome)| format!("{address}: {outcome}"));
        Vec::from_iter(tried.chain(self.unresolved.clone())).join("; ")
    }

    fn call_all(&mut self, poll: &Poll) {
        // The name of a Kubernetes pod resolves only once the pod runs.
        if (self.resolved).is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            (self.addresses, self.unresolved) = Default::default();
            for endpoint in self.endpoints {
                match endpoint.resolve() {
                    Ok(addresses) => self.addresses.extend(addresses),
                    Err(error) => {
                        let host = &endpoint.host;
                        self.unresolved = Some(format!("{host} does not resolve yet: {error}"));
                    }
                }
            }
            self.resolved = Some(Instant::now());
            // After an outage, TCP's own retries would come late.
            self.calls.retain(|_, call| call.connection.ends().is_ok());
        }
        for &address in &self.addresses {
            if let Entry::Vacant(entry) = self.calls.entry(address) {
                match Outgoing::open(address, poll.registry()) {
                    Ok(call) => _ = entry.insert(call),
                    Err(error) => drop(self.outcomes.insert(address, error.into())),
                }
            }
        }
    }
}
