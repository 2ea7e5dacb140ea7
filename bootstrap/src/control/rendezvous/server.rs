//! Rank 0's side of the rendezvous.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, TcpListener},
    time::{Duration, Instant},
};

use mio::Events;

use super::peers::{Answer, Joined, Participant, Peer, PeerTable, new_poll};
use crate::{
    Error, Result,
    control::{Failure, links::Links, message::ToHub},
    net::{self, Credentials, Frame, Hello, Listener, Scope},
};

pub(super) fn serve(
    participant: Participant,
    socket: TcpListener,
    address: String,
    credentials: &Credentials,
) -> Result<Joined> {
    let size = participant.size;
    let cannot_accept = || {
        Error::io(format!(
            "accept {size} ranks at {address} (see `ulimit -n`)"
        ))
    };
    let own_ip = socket.local_addr().map_err(cannot_accept())?.ip();
    let mut poll = new_poll()?;
    let mut listener =
        Listener::new(socket, credentials, size, poll.registry()).map_err(cannot_accept())?;
    let mut events = Events::with_capacity(256);
    let mut links = Links::default();
    let mut clients = BTreeMap::new();
    let mut refusal = String::new();
    let (mut given_up, mut noticed) = (false, false);
    let answer_all = |links: &mut Links, answer: Answer| {
        links.send_to_all(&Frame::new(&answer));
        links.flush();
    };

    while links.len() + 1 < size {
        let remaining = participant
            .deadline()
            .saturating_duration_since(Instant::now());
        let missing = || {
            (1..size)
                .filter(|&rank| !links.contains(rank))
                .collect::<Vec<_>>()
        };
        if remaining.is_zero() || given_up {
            let missing = missing();
            answer_all(&mut links, Answer::Missing(missing.clone()));
            return Err(participant.timed_out(missing, address, &refusal));
        }
        if Instant::now() >= participant.notice_time() && !std::mem::replace(&mut noticed, true) {
            participant.give_notice(&missing(), &address);
        }
        let _ = poll.poll(&mut events, Some(remaining.min(Duration::from_secs(1))));
        if events.is_empty() {
            listener.sweep();
        }
        for event in &events {
            let caller = listener.handle(event.token(), poll.registry());
            if let Some((hello, mut connection)) = caller.map_err(|error| cannot_accept()(error))? {
                if let Some(reason) = objection(&hello, credentials, size, &links) {
                    tracing::warn!(claimed_rank = hello.rank, "refused a connection: {reason}");
                    refusal = format!("a caller was refused: {reason}");
                    connection.send(Frame::new(&Answer::Refused(reason)));
                    connection.flush();
                } else if let Ok((local, peer)) = connection.ends() {
                    let ip = peer.ip().to_canonical();
                    let remote = local.ip() != peer.ip() && !ip.is_loopback();
                    links.insert(hello.rank, connection);
                    clients.insert(hello.rank, (hello, remote.then_some(ip)));
                }
            }
            let Some(rank) = links.rank_of(event.token()) else {
                continue;
            };
            match links.get(rank).map(|link| link.receive::<ToHub>()) {
                Some(Ok(Some(_))) => given_up = true,
                Some(Err(_)) => {
                    let failure = Failure::rank(rank, "was lost during the rendezvous");
                    answer_all(&mut links, Answer::Failed(failure.clone()));
                    return Err(failure.into());
                }
                _ => {}
            }
        }
    }
    // The port is free for the next job before any rank can start one.
    drop(listener);

    let own_host = net::host_name();
    let mut hosts = BTreeMap::from([(&own_host, 0)]);
    let mut peers = vec![Peer {
        host: 0,
        ip: None,
        port: 0,
    }];
    for (&rank, (hello, ip)) in &clients {
        let host = *hosts.entry(&hello.host).or_insert(rank);
        peers.push(Peer {
            host,
            ip: *ip,
            port: hello.standby_port,
        });
    }
    let checked = participant.checked || clients.values().any(|(hello, _)| hello.checked);
    let Credentials { name, token } = Credentials::random()?;
    let table = PeerTable {
        name,
        token,
        checked,
        peers,
    };
    answer_all(&mut links, Answer::Welcome(table.clone()));
    let (scope, root_ip) = match own_ip.is_loopback() {
        true => (Scope::Loopback(own_ip), own_ip),
        false => (Scope::Network, Ipv4Addr::LOCALHOST.into()),
    };
    let mut joined = table.into_joined(0, poll, scope, root_ip);
    joined.sockets.links = links;
    Ok(joined)
}

fn objection(
    hello: &Hello,
    credentials: &Credentials,
    size: usize,
    links: &Links,
) -> Option<String> {
    let rank = hello.rank;
    if !credentials.admits(hello) {
        Some("its token is not that of this launch (see GPUCOMM_TOKEN)".into())
    } else if hello.size != size || rank >= size {
        Some(format!(
            "it claims to be rank {rank} of {}, but the job has {size} ranks",
            hello.size
        ))
    } else if rank == 0 || links.contains(rank) {
        Some(format!("rank {rank} has already joined"))
    } else {
        None
    }
}
