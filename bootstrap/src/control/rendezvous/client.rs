//! The other ranks' side of the rendezvous.

use std::{
    io, mem,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use mio::{Events, Poll};

use super::participant::{Answer, LOST, NOTICE, Participant};
use crate::{
    Error, Result,
    control::{Failure, Joined, roster::new_poll},
    net::{Connection, Credentials, Dialler, Endpoint, Frame, Port, Scope},
};

/// How long a rank whose time is up waits for rank 0 to say who is missing.
const LAST_WORD: Duration = Duration::from_secs(2);

/// How often a rank that is calling looks up.
const SPELL: Duration = Duration::from_millis(250);

/// When a rank says that rank 0's name does not resolve, which may well be a typing mistake.
const EARLY_NOTICE: Duration = Duration::from_secs(2);

/// `endpoints` are the places where rank 0 may listen.
pub(crate) fn connect(
    participant: Participant,
    endpoints: &[Endpoint],
    mut scope: Scope,
    credentials: &Credentials,
) -> Result<Joined> {
    let address = Endpoint::list(endpoints);
    let refused = |reason| Error::Refused {
        address: address.clone(),
        reason,
    };
    let (mut poll, deadline) = (new_poll()?, participant.deadline());
    let mut dialler = Dialler::new(endpoints, credentials, participant.size);
    let (mut known_root, mut has_noticed) = (None, false);
    loop {
        let call = dialler.dial(&mut poll, deadline.min(Instant::now() + SPELL));
        let Some(mut connection) = call.map_err(|rejection| refused(rejection.to_string()))? else {
            if known_root.is_some_and(|root| dialler.was_refused_at(root)) {
                return Err(Failure::rank(0, LOST).into());
            }
            if Instant::now() >= deadline {
                return Err(participant.timed_out(vec![0], address, &dialler.report()));
            }
            let notice = dialler.unresolved.as_ref().map_or(NOTICE, |_| EARLY_NOTICE);
            if participant.started.elapsed() >= notice && !mem::replace(&mut has_noticed, true) {
                participant.give_notice(&[0], &format!("{address} ({})", dialler.report()));
            }
            continue;
        };
        let Ok((_, root)) = connection.ends() else {
            continue;
        };
        known_root = Some(root);
        let (loopback, network) = match scope {
            Scope::Loopback(_) => (Port::any(scope)?, None),
            Scope::Network => (Port::any(Scope::LOCAL)?, Some(Port::any(scope)?)),
        };
        let port = network.as_ref().map(|port| port.address.port());
        let hello = participant.hello(loopback.address, port);
        connection.send(Frame::new(&hello));

        match await_answer(&mut poll, &mut connection, deadline) {
            Ok(Some(Answer::Welcome(table))) if table.peers.len() == participant.size => {
                let port = (network.filter(|_| !table.is_on_one_host)).unwrap_or(loopback);
                return Ok(Joined {
                    roster: table.into_roster(credentials, port.scope(), root.ip()),
                    port: Some(port),
                    connections: vec![(0, connection)],
                    poll,
                    earliest: hello.now,
                });
            }
            Ok(Some(Answer::NeedsPort)) => scope = Scope::Network,
            Ok(Some(Answer::Refused(reason))) => return Err(refused(reason)),
            Ok(Some(Answer::Missing(ranks))) => {
                return Err(participant.timed_out(ranks, address, ""));
            }
            Ok(Some(Answer::Failed(failure))) => return Err(failure.into()),
            // A busy listener may hang up on a rank, which then calls again.
            Err(_) if Instant::now() < deadline => {}
            _ => return Err(participant.timed_out(vec![0], address, "it stopped answering")),
        }
    }
}

/// For a rank 0 that finds its port taken. If another rank 0 waits there that the ranks cannot tell
/// from this one, it gives up, and this returns true. Some may have joined it, so neither can go on.
pub(crate) fn challenge(participant: Participant, at: Endpoint, credentials: &Credentials) -> bool {
    let converse = || {
        let (mut poll, deadline) = (new_poll().ok()?, Instant::now() + LAST_WORD / 2);
        let call = Dialler::new(&[at], credentials, 1).dial(&mut poll, deadline);
        let mut connection = call.ok()??;
        let nowhere = (Ipv4Addr::LOCALHOST, 0).into();
        connection.send(Frame::new(&participant.hello(nowhere, None)));
        await_answer(&mut poll, &mut connection, deadline).ok()?
    };
    matches!(converse(), Some(Answer::Failed(_)))
}

fn await_answer(
    poll: &mut Poll,
    connection: &mut Connection,
    mut deadline: Instant,
) -> io::Result<Option<Answer>> {
    let mut events = Events::with_capacity(4);
    let mut given_up = false;
    loop {
        connection.flush();
        if let Some(answer) = connection.receive()? {
            return Ok(Some(answer));
        }
        match deadline.checked_duration_since(Instant::now()) {
            Some(remaining) => drop(poll.poll(&mut events, Some(remaining))),
            None if given_up => return Ok(None),
            None => {
                connection.send(Frame::new(&()));
                (given_up, deadline) = (true, Instant::now() + LAST_WORD);
            }
        }
    }
}
