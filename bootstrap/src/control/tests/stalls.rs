//! Whom the hub blames for a timeout, when its news comes in an order that runs seldom show.

use std::time::Duration;

use crate::{
    Error,
    control::{
        failure::Overdue,
        hub::Hub,
        message::{Departure, Notice, Progress, ToHub, ToMember, Update},
    },
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A hub of four ranks, where channel `n` joins the ranks `n - 1` and `n`.
fn line_of_ranks() -> Hub {
    let mut hub = Hub::new(4, TIMEOUT);
    for (rank, name) in [(1, "a"), (2, "b"), (3, "c")] {
        let open = ToHub::Open {
            channel: rank as u64,
            kind: "test".into(),
            name: name.into(),
            members: Some(vec![rank - 1, rank]),
        };
        hub.handle(rank, open);
    }
    hub
}

fn issue(hub: &mut Hub, rank: usize, channel: u64, collectives: u64) {
    let progress = Progress {
        collectives,
        ..Progress::default()
    };
    hub.handle(rank, ToHub::About(channel, Update::Progress(progress)));
}

/// Has `rank` issue a collective that the next rank does not.
fn wait_for_next(hub: &mut Hub, rank: usize) {
    issue(hub, rank, rank as u64 + 1, 1);
}

/// Lets the deadline of the wait of `rank` pass, and gives its error.
fn time_out(hub: &mut Hub, rank: usize) -> Error {
    let channel = rank as u64 + 1;
    let overdue = Overdue {
        what: "a wait".into(),
        after: TIMEOUT,
    };
    hub.handle(rank, ToHub::About(channel, Update::Overdue(overdue)));
    for member in [rank, rank + 1] {
        let (records, waits_in) = Default::default();
        hub.handle(
            member,
            ToHub::About(channel, Update::History { records, waits_in }),
        );
    }
    match hub.outbox.pop() {
        Some((_, ToMember::About(_, Notice::Failed(failure)))) => failure.into(),
        other => panic!("the hub's last word is {other:?}"),
    }
}

#[test]
fn a_rank_that_waits_for_one_that_has_just_left_is_not_blamed() {
    for (has_failed, culprit) in [(false, 2), (true, 3)] {
        let hub = &mut line_of_ranks();
        (0..2).for_each(|rank| wait_for_next(hub, rank));
        if has_failed {
            wait_for_next(hub, 2);
            time_out(hub, 2);
        }
        let departure = Departure {
            progress: Progress::default(),
            drained: true,
            cause: None,
        };
        hub.handle(2, ToHub::About(2, Update::Leave(departure)));
        assert_eq!(time_out(hub, 0).culprit(), Some(culprit));
    }
}

#[test]
fn a_chain_through_an_earlier_failure_keeps_all_its_ranks() {
    let hub = &mut line_of_ranks();
    (0..3).for_each(|rank| wait_for_next(hub, rank));
    time_out(hub, 1);
    let error = time_out(hub, 0).to_string();
    let chain = "rank 1 waits on `b` for rank 2, which waits on `c` for rank 3";
    assert!(error.contains(chain), "{error}");
}

#[test]
fn ranks_that_wait_for_each_other_since_a_failure_blame_its_culprit() {
    for has_got_over_it in [false, true] {
        let hub = &mut line_of_ranks();
        let open = ToHub::Open {
            channel: 9,
            kind: "test".into(),
            name: "teardown".into(),
            members: Some(vec![1, 2]),
        };
        hub.handle(2, open);
        (1..3).for_each(|rank| wait_for_next(hub, rank));
        time_out(hub, 2);
        // Rank 2 skips what rank 1 waits for, and goes on to wait for rank 1.
        hub.handle(2, ToHub::Acknowledge(1));
        issue(hub, 2, 9, 1);
        if has_got_over_it {
            issue(hub, 1, 9, 1);
            issue(hub, 2, 9, 2);
        }
        let culprit = if has_got_over_it { 2 } else { 3 };
        assert_eq!(time_out(hub, 1).culprit(), Some(culprit));
    }
}
