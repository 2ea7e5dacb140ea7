//! A client of the TCPStore that torchrun's agent serves on `MASTER_PORT`, from PyTorch 2.2 on.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use super::{
    fixed,
    store::{self, Store},
};
use crate::{
    Error, Placement, Result,
    control::Participant,
    environment::Environment,
    net::{Backoff, Endpoint},
};

const MAGIC: u32 = 0x3C85_F7CE;
const LONGEST_VALUE: u64 = 4096;

#[derive(Clone, Copy)]
enum Query {
    Validate = 0,
    Set = 1,
    Get = 3,
    Wait = 6,
}

pub(super) struct TorchStore {
    endpoint: Endpoint,
    on_one_host: bool,
    key: Vec<u8>,
}

impl TorchStore {
    /// `None` if the agent leaves `MASTER_PORT` to rank 0.
    pub fn new(env: &Environment, placement: &Placement) -> Result<Option<Self>> {
        if env.get("TORCHELASTIC_USE_AGENT_STORE") != Some("True") {
            return Ok(None);
        }
        let run = env.get("TORCHELASTIC_RUN_ID").unwrap_or_default();
        Ok(Some(Self {
            endpoint: fixed::master_endpoint(env)?,
            on_one_host: placement.is_on_one_host(),
            key: sized(&format!("/gpucomm/{run}/root")),
        }))
    }

    fn connect(&self, deadline: Instant) -> io::Result<TcpStream> {
        let backoff = Backoff::up_to(Duration::from_millis(250));
        loop {
            let (mut addresses, mut last) = match self.endpoint.resolve() {
                Ok(addresses) => (addresses, ErrorKind::AddrNotAvailable.into()),
                Err(error) => (Vec::new(), error),
            };
            // In a container, the host's own name often does not resolve.
            addresses.extend(
                self.on_one_host
                    .then(|| SocketAddr::from((Ipv4Addr::LOCALHOST, self.endpoint.port))),
            );
            for address in addresses {
                match TcpStream::connect_timeout(
                    &address,
                    remaining(deadline).min(Duration::from_secs(3)),
                ) {
                    Ok(stream) => return Ok(stream),
                    Err(error) => last = error,
                }
            }
            if Instant::now() >= deadline {
                return Err(last);
            }
            thread::sleep(backoff.pause());
        }
    }

    /// Gives `None` if rank 0 posts nothing in time.
    fn converse(
        &self,
        text: Option<String>,
        participant: Participant,
    ) -> io::Result<Option<String>> {
        let deadline = participant.deadline();
        let mut client = Client {
            stream: self.connect(deadline)?,
            deadline,
        };
        client.stream.set_nodelay(true)?;
        client.send(Query::Validate, &[&MAGIC.to_ne_bytes()])?;

        if let Some(text) = &text {
            client.send(Query::Set, &[&self.key, &sized(text)])?;
        }
        client.send(Query::Wait, &[&1u64.to_ne_bytes(), &self.key])?;
        match client.read::<1>() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            ready => ready?,
        };
        // The store outlives a restart and each program of a worker, and the nodes count restarts
        // differently. So an address is known to be new only by the rank 0 that waits there.
        let backoff = Backoff::up_to(Duration::from_millis(250));
        loop {
            client.send(Query::Get, &[&self.key])?;
            let length = u64::from_ne_bytes(client.read()?);
            let mut value = String::new();
            (&client.stream)
                .take(length.min(LONGEST_VALUE))
                .read_to_string(&mut value)?;
            if text.is_some() || store::is_awaited(&value) || Instant::now() >= deadline {
                return Ok(Some(value));
            }
            thread::sleep(backoff.pause());
        }
    }
}

impl Store for TorchStore {
    fn share(&self, text: Option<String>, participant: Participant) -> Result<String> {
        let address = format!("torchrun's store ({})", self.endpoint);
        let text = self.converse(text, participant).map_err(|error| Error::Launcher {
            channel: "torchrun's store",
            problem: format!(
                "{}: {error}. It needs PyTorch 2.2 or later; GPUCOMM_ROOT=HOST:PORT works without it",
                self.endpoint
            ),
        })?;
        text.ok_or_else(|| participant.timed_out(vec![0], address, "it posted no address"))
    }
}

struct Client {
    stream: TcpStream,
    deadline: Instant,
}

impl Client {
    fn send(&mut self, query: Query, arguments: &[&[u8]]) -> io::Result<()> {
        self.stream
            .write_all(&[&[query as u8], &arguments.concat()[..]].concat())
    }

    fn read<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream
            .set_read_timeout(Some(remaining(self.deadline)))?;
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}

/// Never zero, which sockets refuse as a timeout.
fn remaining(deadline: Instant) -> Duration {
    deadline
        .saturating_duration_since(Instant::now())
        .max(Duration::from_millis(100))
}

/// A string as the store encodes it.
fn sized(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}
