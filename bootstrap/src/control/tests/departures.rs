//! Who hears of a departure from a large channel.

use std::time::Duration;

use crate::control::{
    hub::Hub,
    message::{Departure, HERALDED, Notice, Progress, ToHub, ToMember, Traffic, Update},
};

const SIZE: usize = 2 * HERALDED;

/// Gives the ranks that the hub tells of a departure in answer to an update.
fn audience(hub: &mut Hub, rank: usize, update: Update) -> Vec<usize> {
    hub.handle(rank, ToHub::About(1, update));
    let news = hub.outbox.drain(..);
    let departures =
        news.filter(|(_, message)| matches!(message, ToMember::About(_, Notice::Left(..))));
    departures.flat_map(|(audience, _)| audience).collect()
}

fn leave(collectives: u64, drained: bool) -> Update {
    let progress = Progress {
        collectives,
        ..Progress::default()
    };
    Update::Leave(Departure {
        progress,
        drained,
        cause: None,
    })
}

fn send_to(peer: usize) -> Update {
    let traffic = Traffic {
        sent: 1,
        ..Traffic::default()
    };
    Update::Progress(Progress {
        collectives: 0,
        transfers: [(peer, traffic)].into(),
    })
}

#[test]
fn a_late_departure_is_told_to_the_ranks_that_it_can_concern() {
    let hub = &mut Hub::new(SIZE, Duration::from_secs(1));
    let open = ToHub::Open {
        channel: 1,
        kind: "test".into(),
        name: "test".into(),
        members: None,
    };
    hub.handle(0, open);
    for rank in 0..HERALDED {
        assert_eq!(audience(hub, rank, leave(5, true)).len(), SIZE - rank);
    }
    let [a, b, c, d, e, f] = std::array::from_fn(|index| HERALDED + index);
    assert_eq!(audience(hub, a, leave(5, true)), [a]);
    // Transfers count whether they come after the departure or before it.
    assert_eq!(audience(hub, e, send_to(a)), [e]);
    assert!(audience(hub, f, send_to(b)).is_empty());
    assert_eq!(audience(hub, b, leave(6, true)), [f, b]);
    assert_eq!(audience(hub, c, leave(4, true)).len(), SIZE - c);
    assert_eq!(audience(hub, d, leave(5, false)).len(), SIZE - d);
}
