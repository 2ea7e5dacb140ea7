//! Rank 0's side of the rendezvous.

use std::{
    collections::HashMap,
    mem,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use mio::{Events, Poll};

use super::{
    guests::{Guest, Guests},
    participant::{Answer, Hello, LOST, NOTICE, Participant, Table},
};
use crate::{
    Error, Result, clock,
    control::{Failure, Joined, roster::new_poll},
    net::{self, Credentials, Frame, Listener, Port, Rejection, Scope},
    process,
    recovery::Terms,
};

/// How long a rank 0 that cannot start the job stays to tell the ranks that call.
const APOLOGY: Duration = Duration::from_secs(2);

const SWEEP: Duration = Duration::from_millis(500);

/// `address` is the one that the others were given.
pub(crate) fn serve(
    participant: Participant,
    port: Port,
    address: String,
    credentials: &Credentials,
) -> Result<Joined> {
    let (size, scope, mut poll) = (participant.size, port.scope(), new_poll()?);
    let cannot_accept = || Error::io(format!("accept {size} ranks at {address}"));
    let mut listener =
        Listener::new(port, credentials, size, poll.registry()).map_err(cannot_accept())?;
    let obstacle = process::allow_descriptors(size - 1).err();
    let mut deadline = participant.deadline();
    if obstacle.is_some() {
        deadline = deadline.min(Instant::now() + APOLOGY);
    }
    let mut events = Events::with_capacity(256);
    let mut guests = Guests::new(participant);
    let (mut refusal, mut has_noticed, mut swept) = (None, false, Instant::now());
    loop {
        let until = guests.start_time().map_or(deadline, |at| at.min(deadline));
        let Some(remaining) = until.checked_duration_since(Instant::now()) else {
            break;
        };
        if participant.started.elapsed() >= NOTICE && !mem::replace(&mut has_noticed, true) {
            participant.give_notice(&guests.missing(), &address);
        }
        let _ = poll.poll(&mut events, Some(remaining.min(SWEEP)));
        if swept.elapsed() >= SWEEP {
            listener.sweep(poll.registry());
            swept = Instant::now();
        }
        for token in events.iter().map(|event| event.token()) {
            let arrival = listener.handle::<Hello>(token, poll.registry());
            match arrival.map_err(|error| cannot_accept()(error))? {
                None | Some(Err(Rejection::Io(_) | Rejection::Job { .. })) => {}
                Some(Err(rejection)) => warn_once(&mut refusal, rejection.to_string()),
                Some(Ok((hello, mut connection))) => {
                    let mut answer = |answer| connection.send_now(Frame::new(&answer));
                    if let Some(obstacle) = &obstacle {
                        answer(Answer::Refused(obstacle.to_string()));
                    } else if hello.rank == 0 {
                        let failure = Failure::rank(0, TWICE);
                        answer(Answer::Failed(failure.clone()));
                        return Err(abandon(guests, failure));
                    } else if scope == Scope::Network && hello.port.is_none() {
                        answer(Answer::NeedsPort);
                    } else if let Err(reason) = guests.seat(hello, connection) {
                        warn_once(&mut refusal, reason);
                    }
                }
            }
            let Some(guest) = guests.find(token) else {
                continue;
            };
            let (rank, may_be_leftover) = (guest.hello.rank, guest.may_be_leftover());
            match guest.connection.receive::<()>() {
                Ok(None) => {}
                Ok(Some(())) if !may_be_leftover || guests.start_time().is_some() => {
                    deadline = Instant::now();
                }
                _ if may_be_leftover => {
                    let missing = Answer::Missing(guests.missing());
                    (guests.by_rank.remove(&rank).iter_mut()).for_each(|it| it.tell(&missing));
                }
                _ => return Err(abandon(guests, Failure::rank(rank, LOST))),
            }
        }
    }
    // The port is free for the next job before any rank can start one.
    drop(listener);
    if guests.start_time().is_none() {
        let missing = guests.missing();
        guests.tell_all(&Answer::Missing(missing.clone()));
        let detail = refusal.unwrap_or_default();
        return Err(obstacle.unwrap_or_else(|| participant.timed_out(missing, address, &detail)));
    }
    welcome(participant, guests, scope, credentials, poll)
}

const TWICE: &str = "was started a second time at this address, so the first gave up. Launches \
                     that overlap need different ports, or different names in GPUCOMM_LAUNCH_ID";

fn abandon(mut guests: Guests, failure: Failure) -> Error {
    guests.tell_all(&Answer::Failed(failure.clone()));
    failure.into()
}

/// The caller may be a rank of this launch, and the job would then wait for it until the deadline.
fn warn_once(refusal: &mut Option<String>, reason: String) {
    let message = format!("a caller was refused: {reason}");
    if refusal.replace(message.clone()).is_none() {
        process::warn_user(0, message);
    }
}

fn welcome(
    participant: Participant,
    mut guests: Guests,
    scope: Scope,
    credentials: &Credentials,
    poll: Poll,
) -> Result<Joined> {
    let own_host = net::host_name();
    let remote_ip = |guest: &Guest| {
        let (local, peer) = guest.connection.ends().ok()?;
        Some(peer.ip().to_canonical()).filter(|ip| local.ip() != peer.ip() && !ip.is_loopback())
    };
    let is_near = |guest: &Guest| guest.hello.host == own_host && remote_ip(guest).is_none();
    let port = Port::any(match scope {
        Scope::Network if guests.by_rank.values().all(is_near) => Scope::LOCAL,
        scope => scope,
    })?;
    let is_on_one_host = port.scope() != Scope::Network;
    let own_ip = is_on_one_host.then_some(port.address.ip());
    let mut peers = vec![(0, own_ip, port.address.port())];
    let mut hosts = HashMap::from([(&own_host, 0)]);
    for guest @ Guest { hello, .. } in guests.by_rank.values() {
        let host = *hosts.entry(&hello.host).or_insert(hello.rank);
        peers.push(match hello.port.filter(|_| !is_on_one_host) {
            Some(port) => (host, remote_ip(guest), port),
            None => (host, Some(hello.loopback.ip()), hello.loopback.port()),
        });
    }
    let table = Table {
        name: Credentials::random()?.name,
        checked: participant.checked || guests.by_rank.values().any(|it| it.hello.checked),
        lease: Terms::lease_for(participant.timeout),
        is_on_one_host,
        peers,
    };
    let earliest = clock::now();
    guests.tell_all(&Answer::Welcome(table.clone()));
    let connections = guests.by_rank.into_iter();
    Ok(Joined {
        roster: table.into_roster(credentials, port.scope(), Ipv4Addr::LOCALHOST.into()),
        port: Some(port),
        connections: connections
            .map(|(rank, it)| (rank, it.connection))
            .collect(),
        poll,
        earliest,
    })
}
