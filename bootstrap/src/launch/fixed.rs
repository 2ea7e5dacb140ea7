//! Meeting at an address that every rank knows beforehand.

use std::{io, net::TcpListener, ops::Range};

use crate::{
    Error, Launcher, Placement, Result,
    control::{self, Joined, Participant},
    environment::Environment,
    fingerprint::fingerprint,
    net::{Credentials, Endpoint, Port, Scope},
};

/// Where ports that are derived from a job's name lie: below those that Linux hands out itself.
const DERIVED_PORTS: Range<u16> = 20000..29000;

/// How many derived ports rank 0 may try.
const DERIVED_CHOICES: u64 = 4;

pub(super) struct Fixed {
    host: String,
    /// Rank 0 takes the first that is free, and the others call them all.
    ports: Vec<u16>,
    /// Whether the launcher holds the port for rank 0.
    reserved: bool,
}

impl Fixed {
    pub fn explicit(Endpoint { host, port }: Endpoint) -> Self {
        Self {
            host,
            ports: vec![port],
            reserved: false,
        }
    }

    pub fn local_launch(env: &Environment) -> Result<(Self, Credentials)> {
        const NAME: &str = "GPUCOMM_LAUNCH";
        let fields: Vec<_> = env.get(NAME).unwrap_or_default().split(' ').collect();
        let [name, token, address] = fields[..] else {
            return Err(Error::setting(
                NAME,
                "not as `gpucomm run` sets it, although GPUCOMM_RANK is set",
            ));
        };
        let fixed = Self {
            reserved: true,
            ..Self::explicit(Endpoint::parse(NAME, address, None)?)
        };
        Ok((fixed, Credentials::new(name.into(), token.into())))
    }

    pub fn slurm(placement: &Placement, name: &str) -> Result<Self> {
        let host = placement
            .root_host
            .as_deref()
            .or(placement.is_on_one_host().then_some("localhost"));
        let host =
            host.ok_or_else(|| Error::setting("SLURM_STEP_NODELIST", "not set; set GPUCOMM_ROOT"))?;
        Ok(Self::derived(host, name))
    }

    /// For a launcher that names its job but passes no port.
    pub fn derived(host: &str, name: &str) -> Self {
        let ports = (0..DERIVED_CHOICES).map(|choice| {
            let hash = fingerprint([choice].into_iter().chain(name.bytes().map(u64::from)));
            DERIVED_PORTS.start + (hash % DERIVED_PORTS.len() as u64) as u16
        });
        Self {
            host: host.into(),
            ports: ports.collect(),
            reserved: false,
        }
    }

    pub fn meet(
        self,
        placement: &Placement,
        participant: Participant,
        credentials: &Credentials,
    ) -> Result<Joined> {
        let endpoint = |host: &str, port| Endpoint {
            host: host.into(),
            port,
        };
        // One port may well be forwarded, as by a container's host.
        let credentials = &Credentials {
            is_tied_to_port: self.ports.len() > 1,
            ..credentials.clone()
        };
        let named = endpoint(&self.host, self.ports[0]);
        let (scope, host) = match named.loopback() {
            Some(ip) => (Scope::Loopback(ip), ip.to_string()),
            None if placement.is_on_one_host() => (Scope::LOCAL, "127.0.0.1".into()),
            None => (Scope::Network, self.host.clone()),
        };
        if participant.rank > 0 {
            let endpoints = Vec::from_iter(self.ports.iter().map(|&port| endpoint(&host, port)));
            return control::connect(participant, &endpoints, scope, credentials);
        }
        let listen = |&port| Port::bind(scope, port, self.reserved);
        let port = first_success(self.ports.iter().map(listen)).map_err(|error| {
            let mut remedy = "GPUCOMM_ROOT=HOST:PORT chooses another address";
            let here = if scope == Scope::Network {
                "127.0.0.1"
            } else {
                &host
            };
            if participant.age.is_some()
                && control::challenge(participant, endpoint(here, named.port), credentials)
            {
                remedy = "another rank 0 of this user was waiting there, and has now given up; \
                          start the job again";
            }
            Error::io(format!("listen at {named} ({remedy})"))(error)
        })?;
        let address = endpoint(&host, port.address.port()).to_string();
        control::serve(participant, port, address, credentials)
    }
}

/// The random key that the launcher has put in the variables of all its ranks.
pub(super) fn launcher_key(env: &Environment, placement: &Placement) -> Option<String> {
    match placement.launcher {
        Launcher::Gpucomm => Some(Fixed::local_launch(env).ok()?.1.token),
        Launcher::OpenMpi => Some(env.get("OMPI_MCA_orte_precondition_transports")?.into()),
        _ => None,
    }
}

fn first_success<T>(attempts: impl Iterator<Item = io::Result<T>>) -> io::Result<T> {
    let mut last = Err(io::ErrorKind::AddrNotAvailable.into());
    for attempt in attempts {
        last = attempt;
        if last.is_ok() {
            break;
        }
    }
    last
}

pub(super) fn master_endpoint(env: &Environment) -> Result<Endpoint> {
    let missing = |name| Error::setting(name, "not set, although RANK and WORLD_SIZE are");
    let host = env
        .get("MASTER_ADDR")
        .ok_or_else(|| missing("MASTER_ADDR"))?;
    match env.number("MASTER_PORT")? {
        None => Endpoint::parse("MASTER_ADDR", host, None).map_err(|_| missing("MASTER_PORT")),
        Some(0) => Err(Error::setting("MASTER_PORT", "must not be 0")),
        port => Endpoint::parse("MASTER_ADDR", host, port),
    }
}

pub(super) fn meet_at_listener(
    listener: TcpListener,
    participant: Participant,
    credentials: &Credentials,
) -> Result<Joined> {
    if participant.rank != 0 {
        return Err(Error::setting(
            "listener",
            "is for rank 0; the other ranks pass its address as root",
        ));
    }
    let port = Port::adopt(listener).map_err(Error::io("use the given listener"))?;
    let address = port.address.to_string();
    control::serve(participant, port, address, credentials)
}
