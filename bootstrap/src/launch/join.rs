//! Choosing how the ranks meet under each launcher.

use std::{
    net::TcpListener,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    Launcher, Placement, ancestry,
    fixed::{self, Fixed},
    identity::{self, Identity},
    pmi::Pmi,
    pmix::Pmix,
    secret, slurm,
    store::{self, Store},
    torch_store::TorchStore,
};
use crate::{
    Error, Result,
    control::{Joined, Participant},
    environment::Environment,
    net::{self, Credentials, Endpoint},
    process,
};

/// Values from code, which beat the environment.
pub(crate) struct Overrides {
    pub root: Option<Endpoint>,
    pub listener: Option<TcpListener>,
    pub token: Option<String>,
}

/// What is wrong with each variable that steers the meeting. No message repeats a host or a secret.
pub(crate) fn check_settings(env: &Environment) -> [Option<Error>; 5] {
    let long = |name| identity::bounded(name, env.get(name)?.into()).err();
    let root = env.get("GPUCOMM_ROOT");
    let is_bad = |root| Endpoint::parse("GPUCOMM_ROOT", root, None).is_err();
    [
        long("GPUCOMM_TOKEN"),
        long("GPUCOMM_LAUNCH_ID"),
        (env.get("GPUCOMM_LAUNCHER")).and_then(|name| Launcher::named(name).err()),
        (env.get("GPUCOMM_SOCKET_IFNAME")).and_then(|it| net::reachable_addresses(Some(it)).err()),
        (root.is_some_and(is_bad)).then(|| Error::setting("GPUCOMM_ROOT", "is not HOST:PORT")),
    ]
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
    ancestry::refuse_heir(env, placement)?;
    if placement.launcher == Launcher::Hydra {
        process::hold_descriptors();
    }
    let own_token = overrides.token.filter(|token| !token.is_empty());
    // A framework that hands out ranks and a secret may draw its processes from anywhere.
    let identity = match placement.launcher == Launcher::None && own_token.is_some() {
        true => Identity::unique(String::new()),
        false => Identity::of(env, placement)?,
    };
    let token = own_token.or(env.get("GPUCOMM_TOKEN").map(Into::into));
    let token = token.map(|it| identity::bounded("GPUCOMM_TOKEN", it));
    let (token, key) = (token.transpose()?, fixed::launcher_key(env, placement));
    let secret = || {
        token
            .clone()
            .or(key.clone())
            .map_or_else(secret::of_user, Ok)
    };
    let credentials = |token| Credentials::new(identity.name.clone(), token);
    let meet_at = |fixed: Fixed| {
        // Processes that have met once are known to be of one launch.
        static HAS_MET: AtomicBool = AtomicBool::new(false);
        let needs_age = !identity.is_unique && !HAS_MET.load(Relaxed);
        let age = identity::age(env).filter(|_| needs_age);
        let participant = Participant { age, ..participant };
        let joined = fixed.meet(placement, participant, &credentials(secret()?))?;
        HAS_MET.fetch_or(needs_age, Relaxed);
        Ok(joined)
    };
    if let Some(listener) = overrides.listener {
        return fixed::meet_at_listener(listener, participant, &credentials(secret()?));
    }
    let root = env
        .get("GPUCOMM_ROOT")
        .map(|root| Endpoint::parse("GPUCOMM_ROOT", root, None));
    if let Some(root) = overrides.root.map(Ok).or(root) {
        return meet_at(Fixed::explicit(root?));
    }
    let through = |store: &dyn Store, secret: Option<String>| {
        store::meet(store, secret, placement, interfaces, participant)
    };
    match placement.launcher {
        Launcher::Gpucomm => {
            let (fixed, credentials) = Fixed::local_launch(env)?;
            fixed.meet(placement, participant, &credentials)
        }
        Launcher::Env => meet_at(Fixed::explicit(fixed::master_endpoint(env)?)),
        Launcher::Hydra => through(&Pmi::new(env, placement)?, None),
        // With a key, they need no libpmix, which some builds hide inside a plugin.
        Launcher::OpenMpi => match key.clone().filter(|_| placement.is_on_one_host()) {
            Some(key) => {
                let fixed = Fixed::derived("localhost", &identity.name);
                fixed.meet(placement, participant, &credentials(key))
            }
            None => through(&Pmix::load()?, None),
        },
        Launcher::Torchrun => match TorchStore::new(env, placement)? {
            // Anyone can read that store.
            Some(store) => through(&store, Some(secret()?)),
            None => meet_at(Fixed::explicit(fixed::master_endpoint(env)?)),
        },
        Launcher::Slurm => {
            // Given a token, the channel has nothing to add.
            if token.is_none() && slurm::offers_pmi(env) {
                return through(&Pmi::new(env, placement)?, None);
            }
            if token.is_none() && slurm::offers_pmix(env) {
                match Pmix::load() {
                    Ok(pmix) => return through(&pmix, None),
                    Err(error) => tracing::warn!("meeting as under plain srun: {error}"),
                }
            }
            meet_at(Fixed::slurm(placement, &identity.name)?)
        }
        Launcher::Pals if !env.has("PMIX_RANK") => Err(Error::setting(
            "PALS_RANKID",
            "the ranks meet through PMIx; use `mpiexec --pmi=pmix`, or set GPUCOMM_ROOT=HOST:PORT",
        )),
        Launcher::Pals | Launcher::Pmix => through(&Pmix::load()?, None),
        Launcher::None => Err(Error::setting(
            "root",
            "a job of several ranks needs the address of rank 0, in code or in GPUCOMM_ROOT",
        )),
    }
}
