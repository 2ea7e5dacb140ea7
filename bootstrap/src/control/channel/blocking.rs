//! The clocks of C calls that cannot be interrupted.

use std::time::Duration;

/// The calls that are in progress on one channel, the oldest first.
#[derive(Default)]
pub(crate) struct BlockingCalls {
    pub calls: Vec<BlockingCall>,
    tickets: u64,
    /// The count of launches that the control loop saw last, and its ticket for one in progress.
    launch: (u64, Option<u64>),
}

pub(crate) struct BlockingCall {
    ticket: u64,
    pub what: &'static str,
    pub age: Duration,
    pub age_since_failure: Duration,
}

impl BlockingCalls {
    /// Starts the clocks of a call. The ticket stops them.
    pub fn start(&mut self, what: &'static str) -> u64 {
        self.tickets += 1;
        self.calls.push(BlockingCall {
            ticket: self.tickets,
            what,
            age: Duration::ZERO,
            age_since_failure: Duration::ZERO,
        });
        self.tickets
    }

    pub fn stop(&mut self, ticket: u64) {
        self.calls.retain(|call| call.ticket != ticket);
    }

    /// Whether a call has been in progress for so long.
    pub fn has_lasted(&self, time: Duration) -> bool {
        self.calls.first().is_some_and(|call| call.age >= time)
    }

    /// Whether a call that is no launch is in progress.
    pub fn is_in_call(&self) -> bool {
        self.calls
            .iter()
            .any(|call| Some(call.ticket) != self.launch.1)
    }

    /// Keeps a clock for the launch that `launches` shows to be in progress.
    pub fn follow(&mut self, launches: u64, what: &'static str) {
        let (seen, ticket) = self.launch;
        if launches != seen {
            ticket.into_iter().for_each(|ticket| self.stop(ticket));
            self.launch = (launches, (launches % 2 == 1).then(|| self.start(what)));
        }
    }
}
