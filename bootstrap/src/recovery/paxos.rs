//! Single-decree Paxos among the ranks that ask to go on.
//!
//! Paxos is safe if any two quorums share a rank. A [`Quorum`] is either *complete*, with every
//! rank that can still vote, or *partial*, and then a majority. Two majorities meet. A complete
//! quorum meets a partial one too, because a rank that has joined a partial one is never written
//! off: it cannot [withdraw](Acceptor::withdraw), and it has let its lease lapse.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

/// Ranks in ascending order, each with the port on which it would listen in a new job.
pub(crate) type Team = Arc<[(usize, u16)]>;

pub(super) fn includes(team: &Team, rank: usize) -> bool {
    team.binary_search_by_key(&rank, |&(rank, _)| rank).is_ok()
}

/// What a leader knows of a rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    /// It asks to go on, at this port.
    Voter(u16),
    /// It is proved dead, or it has left and withdrawn.
    Gone,
    /// It is still in the job, but has withdrawn.
    Dismissed,
    /// It may be voting elsewhere.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Quorum {
    pub team: Team,
    pub is_partial: bool,
}

impl Quorum {
    /// The voters, if they may go on: as a majority, as the half with rank 0, or as all that remain.
    pub fn of(standings: &[Standing]) -> Option<Self> {
        let voter = |(rank, standing): (usize, &Standing)| match *standing {
            Standing::Voter(port) => Some((rank, port)),
            _ => None,
        };
        let team: Team = standings.iter().enumerate().filter_map(voter).collect();
        let is_majority = 2 * team.len() + usize::from(includes(&team, 0)) > standings.len();
        let is_partial = standings.contains(&Standing::Unknown);
        let is_alone = !is_partial && !standings.contains(&Standing::Dismissed);
        (is_majority || is_alone && !team.is_empty()).then_some(Self { team, is_partial })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub number: u64,
    pub leader: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Request {
    /// If the quorum is partial, the voter must let its lease lapse before it answers.
    Prepare {
        ballot: Ballot,
        is_partial: bool,
    },
    Accept(Ballot, Team),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Reply {
    Promise(Ballot, Option<(Ballot, Team)>),
    Accepted(Ballot),
    Outbid(Ballot),
}

/// A rank's votes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Acceptor {
    promised: Option<Ballot>,
    accepted: Option<(Ballot, Team)>,
    has_withdrawn: bool,
}

impl Acceptor {
    /// Gives up the right to vote, for good, unless it has been used. Returns whether it is gone.
    pub fn withdraw(&mut self) -> bool {
        self.has_withdrawn = self.promised.is_none();
        self.has_withdrawn
    }

    pub fn answer(&mut self, request: Request) -> Option<Reply> {
        let (Request::Prepare { ballot, .. } | Request::Accept(ballot, _)) = request;
        if self.has_withdrawn {
            return None;
        }
        if let Some(promised) = self.promised.filter(|&promised| promised > ballot) {
            return Some(Reply::Outbid(promised));
        }
        self.promised = Some(ballot);
        Some(match request {
            Request::Prepare { .. } => Reply::Promise(ballot, self.accepted.clone()),
            Request::Accept(_, team) => {
                self.accepted = Some((ballot, team));
                Reply::Accepted(ballot)
            }
        })
    }
}

/// One ballot of a leader. Each of its two phases needs the whole quorum.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Proposal {
    pub quorum: Quorum,
    ballot: Ballot,
    /// The quorum's own team, unless a voter has accepted one in an earlier ballot.
    value: (Option<Ballot>, Team),
    is_prepared: bool,
    awaited: BTreeSet<usize>,
}

/// What a leader must do next.
pub(super) enum Progress {
    /// Send this to the quorum.
    Ask(Request),
    Chosen(Team),
    Outbid(Ballot),
}

impl Proposal {
    /// Also gives the first request for the quorum.
    pub fn new(ballot: Ballot, quorum: Quorum) -> (Self, Request) {
        let is_partial = quorum.is_partial;
        let mut proposal = Self {
            value: (None, quorum.team.clone()),
            quorum,
            ballot,
            is_prepared: false,
            awaited: BTreeSet::new(),
        };
        proposal.awaited = proposal.voters().collect();
        (proposal, Request::Prepare { ballot, is_partial })
    }

    pub fn voters(&self) -> impl Iterator<Item = usize> {
        self.quorum.team.iter().map(|&(rank, _)| rank)
    }

    pub fn hear(&mut self, rank: usize, reply: Reply) -> Option<Progress> {
        match reply {
            Reply::Outbid(ballot) if ballot > self.ballot => Some(Progress::Outbid(ballot)),
            Reply::Promise(ballot, accepted) if ballot == self.ballot && !self.is_prepared => {
                if let Some((ballot, team)) = accepted.filter(|it| Some(it.0) > self.value.0) {
                    self.value = (Some(ballot), team);
                }
                self.is_last(rank).then(|| {
                    (self.is_prepared, self.awaited) = (true, self.voters().collect());
                    Progress::Ask(Request::Accept(ballot, self.value.1.clone()))
                })
            }
            Reply::Accepted(ballot) if ballot == self.ballot => {
                (self.is_last(rank)).then(|| Progress::Chosen(self.value.1.clone()))
            }
            _ => None,
        }
    }

    fn is_last(&mut self, rank: usize) -> bool {
        self.awaited.remove(&rank) && self.awaited.is_empty()
    }
}
