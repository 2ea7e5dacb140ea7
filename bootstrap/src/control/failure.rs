//! The errors that travel between ranks.

use std::{fmt::Write, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Error;

pub(crate) type ChannelId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub cause: Cause,
    /// The channel that failed first. It tells one incident from another as the failure spreads.
    pub origin: Option<ChannelId>,
    /// The ranks through which the failure came here. Each waits for the next, and the last for
    /// the culprit.
    pub chain: Vec<Waiter>,
}

/// A rank, and the channel on which it waits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Waiter {
    pub rank: usize,
    pub channel: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Cause {
    Rank {
        rank: usize,
        reason: String,
    },
    Mismatch {
        operation: u64,
        rank: usize,
        detail: String,
    },
    Timeout {
        wait: Overdue,
        behind: Vec<usize>,
        verdict: String,
        history: String,
    },
}

/// A wait that has reached its deadline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Overdue {
    pub what: String,
    pub after: Duration,
}

impl Overdue {
    pub fn blame(self, behind: Vec<usize>, verdict: String, history: String) -> Failure {
        Failure::from(Cause::Timeout {
            wait: self,
            behind,
            verdict,
            history,
        })
    }
}

impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        Self {
            cause,
            origin: None,
            chain: Vec::new(),
        }
    }
}

impl Failure {
    /// `reason` completes "rank N …".
    pub fn rank(rank: usize, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Cause::Rank { rank, reason }.into()
    }

    pub fn mismatch(operation: u64, rank: usize, detail: String) -> Self {
        Self::from(Cause::Mismatch {
            operation,
            rank,
            detail,
        })
    }

    /// The failure with its origin, if it has none yet.
    pub fn began_on(mut self, channel: ChannelId) -> Self {
        self.origin.get_or_insert(channel);
        self
    }

    pub fn culprit(&self) -> Option<usize> {
        match &self.cause {
            Cause::Rank { rank, .. } | Cause::Mismatch { rank, .. } => Some(*rank),
            Cause::Timeout { behind, .. } => behind.first().copied(),
        }
    }

    /// The ranks that may never call again. Those of a mismatch are alive and well.
    pub fn suspects(&self) -> &[usize] {
        match &self.cause {
            Cause::Rank { rank, .. } => std::slice::from_ref(rank),
            Cause::Mismatch { .. } => &[],
            Cause::Timeout { behind, .. } => behind,
        }
    }

    /// The failure as it concerns `waiter`, whose channel has these `members`.
    pub fn seen_by(&self, waiter: Waiter, members: &[usize]) -> Self {
        let mut failure = self.clone();
        let next = self.chain.first().map(|next| next.rank).or(self.culprit());
        if let Some(at) = self.chain.iter().position(|it| it.rank == waiter.rank) {
            failure.chain.drain(..at);
        } else if self.culprit() != Some(waiter.rank)
            && next.is_some_and(|next| members.contains(&next))
        {
            failure.chain.insert(0, waiter);
        }
        failure
    }

    /// "; rank 0 waits on `data` for rank 2, which waits on `tensor` for rank 3", or nothing.
    fn describe_chain(&self) -> String {
        let mut text = String::new();
        let ranks = self.chain.iter().map(|it| it.rank).chain(self.culprit());
        for (Waiter { rank, channel }, awaited) in self.chain.iter().zip(ranks.skip(1)) {
            let subject = match text.is_empty() {
                true => format!("; rank {rank}"),
                false => ", which".into(),
            };
            let _ = write!(text, "{subject} waits on `{channel}` for rank {awaited}");
        }
        text
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let chain = failure.describe_chain();
        match failure.cause {
            Cause::Rank { rank, reason } => Self::RankFailed {
                rank,
                reason: reason + &chain,
            },
            Cause::Mismatch {
                operation,
                rank,
                detail,
            } => Self::Mismatch {
                operation,
                rank,
                detail: detail + &chain,
            },
            Cause::Timeout {
                wait: Overdue { what, after },
                behind,
                verdict,
                history,
            } => {
                let report = format!(
                    "{verdict}{chain} (GPUCOMM_TIMEOUT sets the default deadline){history}"
                );
                Self::Timeout {
                    what,
                    after,
                    behind,
                    report,
                }
            }
        }
    }
}
