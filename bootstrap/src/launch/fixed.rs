//! Meeting at an address that every rank knows beforehand.

use std::{io, net::TcpListener, ops::Range};

use super::slurm;
use crate::{
    Error, Placement, Result,
    control::{Joined, Participant, Side, rendezvous},
    environment::Environment,
    fingerprint::fingerprint,
    net::{self, Credentials, Endpoint, Scope},
};

/// Where ports that are derived from a job's name lie: below those that Linux hands out itself.
const DERIVED_PORTS: Range<u16> = 20000..29000;

/// How many derived ports rank 0 may try.
const DERIVED_CHOICES: u64 = 4;

/// The name of a job whose launcher gives it none.
const UNNAMED: &str = "unnamed";

pub(super) struct Fixed {
    host: String,
    /// Rank 0 takes the first that is free, and the others call them all.
    ports: Vec<u16>,
    /// Whether the launcher holds the port for rank 0.
    reserved: bool,
    credentials: Credentials,
}

impl Fixed {
    pub fn explicit(Endpoint { host, port }: Endpoint, token: String) -> Self {
        let credentials = Credentials {
            name: UNNAMED.into(),
            token,
        };
        Self {
            host,
            ports: vec![port],
            reserved: false,
            credentials,
        }
    }

    pub fn local_launch(env: &Environment) -> Result<Self> {
        const NAME: &str = "GPUCOMM_LAUNCH";
        let fields: Vec<_> = env.get(NAME).unwrap_or_default().split(' ').collect();
        let [name, token, address] = fields[..] else {
            return Err(Error::setting(
                NAME,
                "not as `gpucomm run` sets it, although GPUCOMM_RANK is set",
            ));
        };
        let Endpoint { host, port } = Endpoint::parse(NAME, address, None)?;
        let credentials = Credentials {
            name: name.into(),
            token: token.into(),
        };
        Ok(Self {
            host,
            ports: vec![port],
            reserved: true,
            credentials,
        })
    }

    pub fn master(env: &Environment, token: String) -> Result<Self> {
        let mut fixed = Self::explicit(master_endpoint(env)?, token);
        if let Some(run) = env.get("TORCHELASTIC_RUN_ID") {
            let restart = env.get("TORCHELASTIC_RESTART_COUNT").unwrap_or("0");
            fixed.credentials.name = format!("torchrun {run:.64}.{restart:.16}");
        }
        Ok(fixed)
    }

    pub fn slurm(env: &Environment, placement: &Placement, token: String) -> Result<Self> {
        let host = placement
            .root_host
            .as_deref()
            .or(placement.is_on_one_host().then_some("localhost"));
        let host =
            host.ok_or_else(|| Error::setting("SLURM_STEP_NODELIST", "not set; set GPUCOMM_ROOT"))?;
        Ok(Self::derived(
            host,
            Credentials {
                name: slurm::step_name(env),
                token,
            },
        ))
    }

    /// Open MPI 4 gives the ranks of a launch a random key, so on one host they need no libpmix,
    /// which some builds hide inside a plugin.
    pub fn open_mpi_on_one_host(env: &Environment, placement: &Placement) -> Option<Self> {
        let token = env.get("OMPI_MCA_orte_precondition_transports")?.into();
        let name = format!("openmpi {:.200}", env.get("OMPI_MCA_orte_hnp_uri")?);
        placement
            .is_on_one_host()
            .then(|| Self::derived("localhost", Credentials { name, token }))
    }

    /// For a launcher that names its job but passes no port.
    fn derived(host: &str, credentials: Credentials) -> Self {
        let ports = (0..DERIVED_CHOICES).map(|choice| {
            let hash = fingerprint(
                [choice]
                    .into_iter()
                    .chain(credentials.name.bytes().map(u64::from)),
            );
            DERIVED_PORTS.start + (hash % DERIVED_PORTS.len() as u64) as u16
        });
        Self {
            host: host.into(),
            ports: ports.collect(),
            reserved: false,
            credentials,
        }
    }

    pub fn meet(self, placement: &Placement, participant: Participant) -> Result<Joined> {
        let endpoint = |host: &str, port| Endpoint {
            host: host.into(),
            port,
        };
        let named = endpoint(&self.host, self.ports[0]);
        let (scope, host) = match named.loopback() {
            Some(ip) => (Scope::Loopback(ip), ip.to_string()),
            None if placement.is_on_one_host() => (Scope::LOCAL, "127.0.0.1".into()),
            None => (Scope::Network, self.host.clone()),
        };
        let side = if participant.rank == 0 {
            let listen = |&port| Ok((net::listen(scope, port, self.reserved)?, port));
            let attempts = self.ports.iter().map(listen);
            let (listener, port) = first_success(attempts).map_err(Error::io(format!(
                "listen at {named} (GPUCOMM_ROOT=HOST:PORT chooses another address)"
            )))?;
            Side::Server(listener, endpoint(&host, port).to_string())
        } else {
            Side::Client(
                self.ports
                    .iter()
                    .map(|&port| endpoint(&host, port))
                    .collect(),
                scope,
            )
        };
        rendezvous(participant, side, &self.credentials)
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
    token: String,
    participant: Participant,
) -> Result<Joined> {
    if participant.rank != 0 {
        return Err(Error::setting(
            "listener",
            "is for rank 0; the other ranks pass its address as root",
        ));
    }
    let address = listener
        .set_nonblocking(true)
        .and_then(|()| listener.local_addr());
    let address = address
        .map_err(Error::io("use the given listener"))?
        .to_string();
    let credentials = Credentials {
        name: UNNAMED.into(),
        token,
    };
    rendezvous(participant, Side::Server(listener, address), &credentials)
}
