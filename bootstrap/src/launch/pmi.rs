//! A client of the PMI-1 wire protocol, which Hydra and `srun --mpi=pmi2` serve on an inherited
//! socket.

use std::{
    collections::{BTreeSet, HashMap},
    io::{self, ErrorKind, Read},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    sync::OnceLock,
    time::{Duration, Instant},
};

use socket2::{Socket, Type};

use super::store::Store;
use crate::{
    Error, Placement, Result, control::Participant, environment::Environment, net, process,
};

const KEY: &str = "gpucomm-root";
const LONGEST_LINE: usize = 4096;

/// The socket to finalize at exit: a launcher takes a client that exits without for a crash. It
/// is not finalized sooner, because NVSHMEM's and MPI's own clients may still need it.
static USED: OnceLock<Client> = OnceLock::new();

pub(super) struct Pmi {
    fd: RawFd,
    on_one_host: bool,
}

impl Pmi {
    pub fn new(env: &Environment, placement: &Placement) -> Result<Self> {
        Ok(Self {
            fd: env.required("PMI_FD", "PMI_RANK")?,
            on_one_host: placement.is_on_one_host(),
        })
    }

    fn converse(
        &self,
        text: Option<String>,
        participant: Participant,
    ) -> io::Result<Result<String>> {
        let deadline = participant.deadline();
        let client = Client::adopt(self.fd)?;
        client.ask("cmd=init pmi_version=1 pmi_subversion=1", deadline)?;
        let client = USED.get_or_init(|| {
            process::at_exit(finalize);
            client
        });
        let space = client
            .ask("cmd=get_my_kvsname", deadline)?
            .take("kvsname")?;
        if let Some(text) = &text {
            client.ask(
                &format!("cmd=put kvsname={space} key={KEY} value={text}"),
                deadline,
            )?;
        }

        // A value shows only after a barrier, and a barrier does not say who is missing.
        let mut roll = RollCall::join(&space, participant.rank, participant.size);
        client.send("cmd=barrier_in")?;
        let mut pause = Duration::from_millis(100);
        while !client.is_readable(deadline.min(Instant::now() + pause))? {
            roll.call();
            if Instant::now() >= deadline {
                let detail = if self.on_one_host {
                    ""
                } else {
                    "or some of them: PMI shows no rank on another host"
                };
                let address = format!("the launcher's PMI barrier on {}", net::host_name());
                return Ok(Err(participant.timed_out(
                    roll.absent.into_iter().collect(),
                    address,
                    detail,
                )));
            }
            pause *= 2;
        }
        client.receive(deadline + Duration::from_secs(1))?;

        match text {
            Some(text) => Ok(Ok(text)),
            None => client
                .ask(&format!("cmd=get kvsname={space} key={KEY}"), deadline)?
                .take("value")
                .map(Ok),
        }
    }
}

impl Store for Pmi {
    fn share(&self, text: Option<String>, participant: Participant) -> Result<String> {
        self.converse(text, participant)
            .map_err(|error| Error::Launcher {
                channel: "PMI",
                problem: format!(
                    "descriptor {} (PMI_FD): {error}. A wrapper may have closed it, or an earlier \
                 program may have used it up; GPUCOMM_ROOT=HOST:PORT works without it",
                    self.fd
                ),
            })?
    }
}

fn finalize() {
    if let Some(client) = USED.get() {
        // It fails harmlessly if another client has finalized.
        let _ = client.ask("cmd=finalize", Instant::now() + Duration::from_secs(2));
    }
}

/// A duplicate of `PMI_FD`, which stays valid when another client closes that.
struct Client(Socket);

impl Client {
    fn adopt(fd: RawFd) -> io::Result<Self> {
        // SAFETY: duplicating does nothing to `fd`, and fails if it is not open.
        let duplicate = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
        if duplicate < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: `fcntl` has just made this descriptor, so nothing else owns it.
        let socket = Socket::from(unsafe { OwnedFd::from_raw_fd(duplicate) });
        match socket.r#type()? {
            Type::STREAM => Ok(Self(socket)),
            _ => Err(io::Error::other("not a stream socket")),
        }
    }

    fn ask(&self, request: &str, deadline: Instant) -> io::Result<Reply> {
        self.send(request)?;
        self.receive(deadline.max(Instant::now() + Duration::from_secs(1)))
    }

    fn send(&self, request: &str) -> io::Result<()> {
        let line = format!("{request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match self.0.send_with_flags(rest, libc::MSG_NOSIGNAL) {
                Ok(count) => rest = &rest[count..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// A reply is the only thing in flight, so reading ahead takes nothing from another client.
    fn receive(&self, deadline: Instant) -> io::Result<Reply> {
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            if line.len() > LONGEST_LINE {
                return Err(io::Error::other("the reply is too long"));
            }
            if !self.is_readable(deadline)? {
                return Err(io::Error::other("the launcher does not answer"));
            }
            let mut chunk = [0; 1024];
            match (&self.0).read(&mut chunk)? {
                0 => return Err(io::Error::other("the launcher has closed it")),
                count => line.extend_from_slice(&chunk[..count]),
            }
        }
        Reply::parse(&String::from_utf8_lossy(&line))
    }

    /// A receive timeout would be shared with the other clients of the socket, so this polls.
    fn is_readable(&self, deadline: Instant) -> io::Result<bool> {
        loop {
            let remaining = deadline.saturating_duration_since(Instant::now());
            let milliseconds = i32::try_from(remaining.as_millis() + 1).unwrap_or(i32::MAX);
            let mut request = libc::pollfd {
                fd: self.0.as_raw_fd(),
                events: libc::POLLIN,
                revents: 0,
            };
            // SAFETY: `request` is one valid `pollfd`.
            match unsafe { libc::poll(&mut request, 1, milliseconds) } {
                1.. => return Ok(true),
                0 if Instant::now() >= deadline => return Ok(false),
                0 => {}
                _ => match io::Error::last_os_error() {
                    error if error.kind() == ErrorKind::Interrupted => {}
                    error => return Err(error),
                },
            }
        }
    }
}

/// The `name=value` fields of a line.
#[derive(Debug)]
struct Reply(HashMap<String, String>);

impl Reply {
    fn parse(line: &str) -> io::Result<Self> {
        let fields = line
            .split_whitespace()
            .filter_map(|field| field.split_once('='));
        let fields: HashMap<_, _> = fields
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        match fields.contains_key("cmd") && fields.get("rc").is_none_or(|status| status == "0") {
            true => Ok(Self(fields)),
            false => Err(io::Error::other(format!(
                "the launcher answered {:?}",
                line.trim()
            ))),
        }
    }

    fn take(mut self, name: &str) -> io::Result<String> {
        self.0
            .remove(name)
            .ok_or_else(|| io::Error::other(format!("the reply has no {name}")))
    }
}

/// Finds out which ranks of this host have reached the barrier. Each holds an abstract socket
/// name while it waits there; nothing is ever sent to it.
struct RollCall<'a> {
    space: &'a str,
    absent: BTreeSet<usize>,
    _presence: io::Result<UnixDatagram>,
}

impl<'a> RollCall<'a> {
    fn join(space: &'a str, rank: usize, size: usize) -> Self {
        let _presence = Self::name(space, rank).and_then(|name| UnixDatagram::bind_addr(&name));
        Self {
            space,
            absent: (0..size).filter(|&other| other != rank).collect(),
            _presence,
        }
    }

    fn name(space: &str, rank: usize) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("gpucomm/{rank}/{space:.80}"))
    }

    fn call(&mut self) {
        let Ok(probe) = UnixDatagram::unbound() else {
            return;
        };
        let answers =
            |rank| Self::name(self.space, rank).and_then(|name| probe.connect_addr(&name));
        self.absent.retain(|&rank| answers(rank).is_err());
    }
}
