//! The other ranks' side of the rendezvous.

use std::{
    io,
    time::{Duration, Instant},
};

use mio::{Events, Poll};

use super::peers::{Answer, Joined, Participant, new_poll};
use crate::{
    Error, Result,
    control::{Failure, message::ToHub},
    net::{self, Connection, Credentials, Endpoint, Frame, Hello, Listener, Scope},
};

/// How long a rank whose time is up waits for rank 0 to say who is missing.
const LAST_WORD: Duration = Duration::from_secs(2);

pub(super) fn connect(
    participant: Participant,
    endpoints: &[Endpoint],
    scope: Scope,
    credentials: &Credentials,
) -> Result<Joined> {
    let Participant {
        rank,
        size,
        checked,
        ..
    } = participant;
    let address = Endpoint::list(endpoints);
    let resolve = || {
        let lists = endpoints
            .iter()
            .map(Endpoint::resolve)
            .collect::<io::Result<Vec<_>>>()?;
        Ok(lists.concat())
    };
    let cannot_listen = || Error::io("listen for the other ranks");
    let mut poll = new_poll()?;
    let mut hung_up = false;
    loop {
        // A busy listener may hang up on a rank, which then calls again. If nobody answers any
        // more, rank 0 is dead.
        let deadline = if hung_up {
            Instant::now() + LAST_WORD
        } else {
            participant.notice_time()
        };
        let mut call = net::dial(&mut poll, resolve, credentials, size, deadline);
        if let Err(detail) = &call
            && !hung_up
            && deadline < participant.deadline()
        {
            participant.give_notice(&[0], &format!("{address} ({detail})"));
            call = net::dial(
                &mut poll,
                resolve,
                credentials,
                size,
                participant.deadline(),
            );
        }
        let mut connection = match call {
            Ok(connection) => connection,
            Err(_) if hung_up => {
                return Err(Failure::rank(0, "was lost during the rendezvous").into());
            }
            Err(detail) => return Err(participant.timed_out(vec![0], address, &detail)),
        };
        hung_up = true;
        let Ok((_, root)) = connection.ends() else {
            continue;
        };
        let standby = net::listen(scope, 0, false).map_err(cannot_listen())?;
        let standby_port = standby.local_addr().map_err(cannot_listen())?.port();
        let (token, host) = (credentials.token.clone(), net::host_name());
        connection.trust();
        connection.send(Frame::new(&Hello {
            token,
            rank,
            size,
            host,
            checked,
            standby_port,
        }));

        return match await_answer(&mut poll, &mut connection, participant.deadline()) {
            Ok(Some(Answer::Welcome(table))) if table.peers.len() == size => {
                let mut joined = table.into_joined(rank, poll, scope, root.ip());
                let sockets = &mut joined.sockets;
                let listener =
                    Listener::new(standby, &sockets.credentials, size, sockets.poll.registry());
                sockets.standby = Some(listener.map_err(cannot_listen())?);
                sockets.uplink = Some(connection);
                Ok(joined)
            }
            Ok(Some(Answer::Refused(reason))) => Err(Error::Refused { address, reason }),
            Ok(Some(Answer::Missing(missing))) => Err(participant.timed_out(missing, address, "")),
            Ok(Some(Answer::Failed(failure))) => Err(failure.into()),
            Err(_) if Instant::now() < participant.deadline() => continue,
            _ => Err(participant.timed_out(vec![0], address, "it stopped answering")),
        };
    }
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
                connection.send(Frame::new(&ToHub::GiveUp));
                (given_up, deadline) = (true, Instant::now() + LAST_WORD);
            }
        }
    }
}
