//! Every order of events in small jobs, checked with `stateright`.
//!
//! The model runs the real quorum rule, acceptors and proposals. A message can be lost, delayed or
//! repeated, and any rank can die or withdraw at any moment. The lease stands here for what it
//! guarantees: a rank that has answered a partial ballot is never proved dead.

use std::collections::BTreeSet;

use stateright::{Checker, Model, Property};

use super::paxos::{Acceptor, Ballot, Progress, Proposal, Quorum, Reply, Request, Standing, Team};

type Rule = fn(&[Standing]) -> Option<Quorum>;

struct Vote {
    size: usize,
    ballots: usize,
    rule: Rule,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Rank {
    acceptor: Acceptor,
    has_lapsed: bool,
    is_gone: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Leader {
    proposal: Option<Proposal>,
    requests: Vec<Request>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    ranks: Vec<Rank>,
    /// One for each ballot. They may begin in any order.
    leaders: Vec<Leader>,
    chosen: BTreeSet<Team>,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Die(usize),
    Withdraw(usize),
    /// A leader that believes the ranks in this bit mask to be voters begins its ballot.
    Begin(usize, u32),
    /// A rank answers a leader's first or second request. A leader's state matters only once it has
    /// all answers, so an answer that comes late needs no action of its own.
    Answer(usize, usize, usize),
}

impl Model for Vote {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State {
            ranks: vec![Rank::default(); self.size],
            leaders: vec![Leader::default(); self.ballots],
            chosen: BTreeSet::new(),
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        let is_there = |rank: &usize| !state.ranks[*rank].is_gone;
        for rank in (0..self.size).filter(is_there) {
            actions.extend([Action::Die(rank), Action::Withdraw(rank)]);
        }
        for (at, leader) in state.leaders.iter().enumerate() {
            let Some(proposal) = &leader.proposal else {
                actions.extend((1..1 << self.size).map(|voters| Action::Begin(at, voters)));
                continue;
            };
            for rank in proposal.voters() {
                let requests = 0..leader.requests.len();
                actions.extend(requests.map(|request| Action::Answer(at, request, rank)));
            }
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut state = state.clone();
        match action {
            // A death that nobody can prove looks like lost messages.
            Action::Die(rank) => state.ranks[rank].is_gone = !state.ranks[rank].has_lapsed,
            Action::Withdraw(rank) => {
                state.ranks[rank].is_gone = state.ranks[rank].acceptor.withdraw();
            }
            Action::Begin(leader, voters) => {
                let standing = |(rank, it): (usize, &Rank)| match voters >> rank & 1 {
                    1 => Standing::Voter(0),
                    _ if it.is_gone => Standing::Gone,
                    _ => Standing::Unknown,
                };
                let standings = Vec::from_iter(state.ranks.iter().enumerate().map(standing));
                let ballot = Ballot { number: 1, leader };
                let (proposal, request) = Proposal::new(ballot, (self.rule)(&standings)?);
                state.leaders[leader] = Leader {
                    proposal: Some(proposal),
                    requests: vec![request],
                };
            }
            Action::Answer(leader, request, at) => {
                let (leader, rank) = (&mut state.leaders[leader], &mut state.ranks[at]);
                let request = leader.requests[request].clone();
                rank.has_lapsed |= matches!(
                    request,
                    Request::Prepare {
                        is_partial: true,
                        ..
                    }
                );
                let reply: Reply = rank.acceptor.answer(request).filter(|_| !rank.is_gone)?;
                match leader.proposal.as_mut()?.hear(at, reply) {
                    Some(Progress::Ask(request)) => leader.requests.push(request),
                    Some(Progress::Chosen(team)) => drop(state.chosen.insert(team)),
                    Some(Progress::Outbid(_)) | None => {}
                }
            }
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("one job", |_, state: &State| state.chosen.len() <= 1),
            Property::sometimes(
                "the last rank goes on alone",
                |vote: &Self, state: &State| {
                    (state.chosen.first()).is_some_and(|team| **team == [(vote.size - 1, 0)])
                },
            ),
            Property::sometimes(
                "a silent rank is left behind",
                |vote: &Self, state: &State| {
                    state.ranks.iter().all(|rank| !rank.is_gone)
                        && (state.chosen.first()).is_some_and(|team| team.len() < vote.size)
                },
            ),
        ]
    }
}

fn explore(size: usize, ballots: usize, rule: Rule) -> impl Checker<Vote> {
    let vote = Vote {
        size,
        ballots,
        rule,
    };
    vote.checker().spawn_dfs().join()
}

#[test]
fn no_order_of_events_chooses_two_teams() {
    for (size, ballots) in [(2, 3), (3, 2), (4, 2)] {
        let checker = explore(size, ballots, Quorum::of);
        checker.assert_properties();
        let states = checker.unique_state_count();
        println!("{size} ranks and {ballots} ballots: {states} states");
    }
}

#[test]
fn without_the_majority_rule_the_check_finds_two_jobs() {
    fn anyone(standings: &[Standing]) -> Option<Quorum> {
        let voters = (0..standings.len()).filter(|&rank| standings[rank] == Standing::Voter(0));
        Some(Quorum {
            team: voters.map(|rank| (rank, 0)).collect(),
            is_partial: standings.contains(&Standing::Unknown),
        })
    }
    explore(3, 2, anyone).assert_any_discovery("one job");
}

#[test]
fn a_minority_goes_on_only_if_all_the_others_are_gone() {
    use Standing::*;
    let goes_on = |standings: &[Standing]| Quorum::of(standings).is_some();
    assert!(goes_on(&[Voter(1), Unknown]) && !goes_on(&[Unknown, Voter(1)]));
    assert!(goes_on(&[Gone, Gone, Voter(1)]) && goes_on(&[Unknown, Voter(1), Voter(1)]));
    assert!(!goes_on(&[Gone, Dismissed, Voter(1)]) && !goes_on(&[Voter(1), Gone, Unknown]));
    assert!(!goes_on(&[Gone, Gone]));
}
