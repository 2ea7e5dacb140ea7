//! Choosing how the ranks meet under each launcher.

use std::net::TcpListener;

use super::{
    Launcher, Placement,
    fixed::{self, Fixed},
    pmi::Pmi,
    pmix::Pmix,
    slurm,
    store::{self, Store},
    torch_store::TorchStore,
};
use crate::{
    Error, Result,
    control::{Joined, Participant},
    environment::Environment,
    net::{self, Endpoint},
    process,
};

/// Values from code, which beat the environment.
pub(crate) struct Overrides {
    pub root: Option<Endpoint>,
    pub listener: Option<TcpListener>,
    pub token: Option<String>,
}

/// Brings the ranks together in the way that suits their launcher.
pub(crate) fn meet(
    env: &Environment,
    placement: &Placement,
    overrides: Overrides,
    participant: Participant,
) -> Result<Joined> {
    let interfaces = env.get("GPUCOMM_SOCKET_IFNAME");
    if interfaces.is_some() {
        // Every rank reports a wrong name, rather than wait for a rank 0 that has given up.
        net::reachable_addresses(interfaces)?;
    }
    if placement.size == 1 {
        return Joined::single_rank(participant.checked);
    }
    if placement.launcher == Launcher::Hydra {
        process::hold_descriptors();
    }
    let token = overrides
        .token
        .or(env.get("GPUCOMM_TOKEN").map(Into::into))
        .unwrap_or_default();
    if token.len() > 256 {
        return Err(Error::setting("GPUCOMM_TOKEN", "is longer than 256 bytes"));
    }
    if let Some(listener) = overrides.listener {
        return fixed::meet_at_listener(listener, token, participant);
    }
    let root = env
        .get("GPUCOMM_ROOT")
        .map(|root| Endpoint::parse("GPUCOMM_ROOT", root, None));
    if let Some(root) = overrides.root.map(Ok).or(root) {
        return Fixed::explicit(root?, token).meet(placement, participant);
    }
    let through = |store: &dyn Store| store::meet(store, placement, interfaces, participant);
    match placement.launcher {
        Launcher::Gpucomm => Fixed::local_launch(env)?.meet(placement, participant),
        Launcher::Env => Fixed::master(env, token)?.meet(placement, participant),
        Launcher::Hydra => through(&Pmi::new(env, placement)?),
        Launcher::OpenMpi => match Fixed::open_mpi_on_one_host(env, placement) {
            Some(fixed) => fixed.meet(placement, participant),
            None => through(&Pmix::load()?),
        },
        Launcher::Torchrun => match TorchStore::new(env, placement)? {
            Some(store) => through(&store),
            None => Fixed::master(env, token)?.meet(placement, participant),
        },
        Launcher::Slurm => {
            // Given a token, the channel has nothing to add.
            if token.is_empty() && slurm::offers_pmi(env) {
                return through(&Pmi::new(env, placement)?);
            }
            if token.is_empty() && slurm::offers_pmix(env) {
                match Pmix::load() {
                    Ok(pmix) => return through(&pmix),
                    Err(error) => tracing::warn!("meeting without a token: {error}"),
                }
            }
            Fixed::slurm(env, placement, token)?.meet(placement, participant)
        }
        Launcher::None => Err(Error::setting(
            "root",
            "a job of several ranks needs the address of rank 0, in code or in GPUCOMM_ROOT",
        )),
    }
}
