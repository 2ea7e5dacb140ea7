//! A start that cannot work gives a typed error on every PE, where the library would crash.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gpucomm_testing::Simulation;
use nvshmem::{Bootstrap, Error, Job, Options, Transport, World};

/// The error of a start, which must mention `text`.
fn refusal(job: &Job, options: &Options, text: &str) -> Result<Error> {
    let error = World::init_with(job, options)
        .err()
        .context("NVSHMEM started")?;
    ensure!(
        error.to_string().contains(text),
        "want {text:?} in: {error}"
    );
    Ok(error)
}

fn is_refused(simulation: Simulation, text: &str, is_expected: fn(&Error) -> bool) {
    simulation.run(|job| {
        let error = refusal(job, &Options::new(), text)?;
        ensure!(is_expected(&error), "got {error:?}");
        Ok(())
    });
}

#[test]
fn a_machine_without_a_gpu_is_reported() {
    let simulation = Simulation::new(2).env("GPUCOMM_SIM_DEVICES", "0");
    is_refused(simulation, "GPU", |error| matches!(error, Error::Job(_)));
}

#[test]
fn a_missing_library_is_reported() {
    let simulation = Simulation::new(2).env("NVSHMEM_LIB_DIR", "/no/such/folder");
    is_refused(simulation, "/no/such/folder", |error| {
        matches!(error, Error::Library(_))
    });
}

#[test]
fn an_init_that_only_claims_success_is_caught() {
    let simulation = Simulation::new(2)
        .env("GPUCOMM_SIM_NVSHMEM", "3.4.5")
        .env("GPUCOMM_SIM_NVSHMEM_MODE", "failed");
    is_refused(simulation, "gpucomm doctor", |error| {
        matches!(error, Error::NotInitialized { .. })
    });
}

#[test]
fn a_malformed_setting_is_named() {
    let simulation = Simulation::new(2).env("NVSHMEM_SYMMETRIC_SIZE", "lots");
    is_refused(simulation, "NVSHMEM_SYMMETRIC_SIZE=lots", |error| {
        matches!(error, Error::Setting { .. })
    });
}

#[test]
fn a_missing_plugin_is_named() {
    let simulation = Simulation::new(2).env("NVSHMEM_BOOTSTRAP_UID_PLUGIN", "absent.so");
    is_refused(simulation, "absent.so", |error| {
        matches!(error, Error::Bootstrap { .. })
    });
}

#[test]
fn a_fixed_heap_larger_than_the_gpu_is_refused() {
    let simulation = Simulation::new(1)
        .env("NVSHMEM_DISABLE_CUDA_VMM", "1")
        .env("NVSHMEM_SYMMETRIC_SIZE", "1T");
    is_refused(simulation, "smaller heap", |error| {
        matches!(error, Error::Setting { .. })
    });
}

#[test]
fn a_bootstrap_without_its_launcher_is_refused_and_the_default_still_works() {
    Simulation::new(2).run(|job| {
        refusal(job, &Options::new().bootstrap(Bootstrap::Pmi), "PMI_FD")?;
        refusal(job, &Options::new().bootstrap(Bootstrap::Pmix), "PMIX_RANK")?;
        refusal(
            job,
            &Options::new().bootstrap(Bootstrap::Mpi),
            "nvshmem_bootstrap_mpi",
        )?;
        Ok(World::init(job)?.finalize()?)
    });
}

#[test]
fn one_pes_bad_option_is_an_error_on_all_that_names_it() {
    Simulation::new(3).run(|job| {
        let interface = if job.rank() == 1 { "no-such-nic" } else { "lo" };
        let error = refusal(
            job,
            &Options::new().interface(interface),
            "this host has lo",
        )?;
        ensure!(
            job.rank() == 1 || error.culprit() == Some(1),
            "got {error:?}"
        );
        Ok(())
    });
}

#[test]
fn different_heap_sizes_are_refused() {
    Simulation::new(3).run(|job| {
        let options = Options::new().heap_size(if job.rank() == 2 { 1 << 20 } else { 2 << 20 });
        refusal(job, &options, "rank 2 asked for").map(drop)
    });
}

#[test]
fn options_reach_the_library_and_cannot_change_afterwards() {
    Simulation::new(1)
        .env("NVSHMEM_REMOTE_TRANSPORT", "ucx")
        .run(|job| {
            World::init_with(
                job,
                &Options::new().transport(Transport::None).heap_size(4096),
            )?
            .finalize()?;
            ensure!(std::env::var("NVSHMEM_REMOTE_TRANSPORT")? == "none");
            ensure!(std::env::var("NVSHMEM_SYMMETRIC_SIZE")? == "4096");
            ensure!(std::env::var("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME")? == "lo");
            refusal(
                job,
                &Options::new().transport(Transport::Ucx),
                "once in a process",
            )
            .map(drop)
        });
}

/// The real library meets its peer through the unique id, then finds no real GPU.
#[test]
#[ignore = "needs the NVSHMEM wheels"]
fn the_real_libraries_bootstrap_and_their_failure_is_caught() {
    let wheels =
        PathBuf::from(std::env::var_os("GPUCOMM_TEST_WHEELS").expect("GPUCOMM_TEST_WHEELS"));
    for wheel in gpucomm_locate::Component::Nvshmem.releases().wheels {
        let folder = wheels.join(format!("{wheel}/nvidia/nvshmem/lib"));
        let simulation = Simulation::new(2).env("NVSHMEM_LIB_DIR", folder);
        is_refused(simulation, "NVSHMEM_DEBUG", |error| {
            matches!(
                error,
                Error::NotInitialized { status: 1, .. }
                    | Error::Call {
                        call: "nvshmemx_hostlib_init_attr",
                        ..
                    }
            )
        });
    }
}

#[test]
fn with_the_environment_off_a_world_names_the_variable_to_export() {
    Simulation::new(1)
        .env("GPUCOMM_DISABLE", "environment")
        .run(|job| {
            let before: Vec<_> = std::env::vars_os().collect();
            let error = World::init(job).unwrap_err().to_string();
            assert!(
                error.starts_with("NVSHMEM_BOOTSTRAP_UID_") && error.contains("export it"),
                "{error}"
            );
            assert!(std::env::vars_os().eq(before));
            Ok(())
        });
}
