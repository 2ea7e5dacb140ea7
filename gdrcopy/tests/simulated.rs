//! The crate against the simulator's GDRCopy, which aborts on a copy out of bounds, on two threads
//! at once, and on a release in the wrong order.

use std::thread;
use std::time::Duration;

use gdrcopy::{Backend, Caching, Error, Gdr, MapOptions, Shared, Version, alloc};
use gpucomm_testing::Simulation;

/// One rank, which must leak nothing.
fn simulation() -> Simulation {
    Simulation::new(1).env("GPUCOMM_SIM_LEAKS", "1")
}

#[test]
fn every_release_maps_an_unaligned_range_across_pages() {
    let with_gdrdrv = (0..=6).map(|minor| (minor, "gdrdrv"));
    for (minor, mode) in with_gdrdrv.chain([(6, "dma-buf")]) {
        let simulation = simulation().env("GPUCOMM_SIM_GDRCOPY", format!("2.{minor}"));
        simulation.env("GPUCOMM_SIM_GDRCOPY_MODE", mode).run(|job| {
            let stream = job.device()?.default_stream();
            let gdr = Gdr::open()?;
            let version = Version::new(2, minor, 0);
            let backend = if mode == "gdrdrv" {
                Backend::Gdrdrv(version)
            } else {
                Backend::DmaBuf
            };
            assert_eq!((gdr.version(), gdr.backend()), (version, backend));
            assert_eq!(gdr.can_force_pcie()?, minor >= 5);

            let whole = alloc::<u8>(200_000, &stream)?;
            let mapping = gdr.map(&whole.slice(131_071..131_074)?)?;
            assert_eq!(mapping.caching(), Caching::WriteCombining);
            mapping.write(0, &[1, 2, 3])?;
            assert_eq!(
                stream.clone_dtoh(&whole)?[131_070..131_075],
                [0, 1, 2, 3, 0]
            );
            Ok(())
        });
    }
}

#[test]
fn options_on_an_old_release_name_the_version_needed() {
    simulation().env("GPUCOMM_SIM_GDRCOPY", "2.4").run(|job| {
        let buffer = alloc::<u8>(1, &job.device()?.default_stream())?;
        for options in [
            MapOptions::new().force_pcie(),
            MapOptions::new().caching(Caching::WriteCombining),
        ] {
            let message = Gdr::open()?
                .map_with(&buffer, options)
                .unwrap_err()
                .to_string();
            assert!(
                message.contains("2.5") && message.contains("2.4"),
                "{message}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_kind_of_mapping_that_the_machine_lacks_is_an_error() {
    simulation().run(|job| {
        let (gdr, buffer) = (
            Gdr::open()?,
            alloc::<u8>(1, &job.device()?.default_stream())?,
        );
        let options = MapOptions::new().force_pcie();
        let offered = gdr.map_with(&buffer, options.caching(Caching::WriteCombining))?;
        assert_eq!(offered.caching(), Caching::WriteCombining);
        let lacking = gdr.map_with(&buffer, options.caching(Caching::Cached));
        assert!(matches!(
            lacking,
            Err(Error::Call {
                call: "gdr_map",
                ..
            })
        ));
        Ok(())
    });
}

#[test]
fn a_failed_open_says_what_would_work() {
    for (version, mode, advice) in [
        ("2.5", "dma-buf", "2.6 can do without gdrdrv"),
        ("2.6", "none", "DMA-BUF, needs a driver"),
    ] {
        let simulation = simulation().env("GPUCOMM_SIM_GDRCOPY", version);
        simulation.env("GPUCOMM_SIM_GDRCOPY_MODE", mode).run(|_| {
            let error = Gdr::open().unwrap_err();
            assert!(
                matches!(error, Error::Open { .. }) && error.to_string().contains(advice),
                "{error}"
            );
            Ok(())
        });
    }
}

#[test]
fn memory_that_cannot_be_mapped_is_refused_with_the_remedy() {
    simulation().run(|job| {
        let (gdr, stream) = (Gdr::open()?, job.device()?.default_stream());
        let pooled = stream.alloc_zeros::<u32>(4)?;
        assert!(matches!(gdr.map(&pooled), Err(Error::NotShared)));
        let error = gdr.map(&Shared::new(pooled)).unwrap_err();
        assert!(matches!(error, Error::Pin { .. }) && error.to_string().contains("gdrcopy::alloc"));

        assert!(matches!(
            gdr.map(&alloc::<u32>(4, &stream)?.slice(2..2)?),
            Err(Error::Empty)
        ));
        assert!(matches!(alloc::<u32>(0, &stream), Err(Error::Empty)));
        assert!(matches!(
            alloc::<u8>(usize::MAX, &stream),
            Err(Error::TooLarge { .. })
        ));
        assert!(matches!(alloc::<u8>(1 << 50, &stream), Err(Error::Cuda(_))));
        Ok(())
    });
}

#[test]
fn a_failure_at_any_step_releases_the_earlier_ones() {
    for (fault, message) in [
        ("gdr_get_attribute=5", "gdr_get_attribute failed"),
        ("gdr_driver_get_version=5", "gdr_driver_get_version failed"),
        ("cuPointerSetAttribute=1", "CUDA failed"),
        ("gdr_pin_buffer=12", "BAR1"),
        ("gdr_map=5", "gdr_map failed"),
        ("gdr_get_info_v2=5", "gdr_get_info_v2 failed"),
        ("gdr_copy_from_mapping=5", "gdr_copy_from_mapping failed"),
    ] {
        simulation().env("GPUCOMM_SIM_FAULT", fault).run(|job| {
            let stream = job.device()?.default_stream();
            let attempt = || Gdr::open()?.map(&alloc::<u8>(1, &stream)?)?.to_vec();
            let error = attempt().unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
            Ok(())
        });
    }
}

#[test]
fn memory_that_stays_mapped_is_leaked_and_not_freed() {
    let simulation = simulation().env("GPUCOMM_SIM_FAULT", "gdr_unmap=5");
    simulation
        .expect_failure("1 x GDRCopy pin, 1 x allocation")
        .run(|job| {
            Gdr::open()?.map(&alloc::<u8>(1, &job.device()?.default_stream())?)?;
            Ok(())
        });
}

#[test]
fn a_flag_outlives_its_mapping_its_buffer_and_its_handle() {
    simulation().run(|job| {
        let stream = job.device()?.default_stream();
        let flag = Gdr::open()?.map(&alloc::<u64>(2, &stream)?)?.flag(1)?;
        flag.store(7)?;
        assert_eq!(flag.load()?, 7);
        Ok(())
    });
}

#[test]
fn threads_with_separate_handles_never_meet_inside_the_library() {
    simulation().run(|job| {
        let buffer = alloc::<u32>(4, &job.device()?.default_stream())?;
        let count = |index| {
            for value in 1..=100 {
                Gdr::open()?.map(&buffer)?.flag(index)?.store(value)?;
            }
            gdrcopy::Result::Ok(())
        };
        thread::scope(|scope| {
            for index in 0..4 {
                scope.spawn(move || {
                    count(index)
                        .map_err(|error: Error| error.to_string())
                        .unwrap()
                });
            }
        });
        assert_eq!(Gdr::open()?.map(&buffer)?.to_vec()?, [100; 4]);
        Ok(())
    });
}

#[test]
fn after_fork_calls_fail_and_drop_does_nothing() {
    simulation().run(|job| {
        let stream = job.device()?.default_stream();
        let flag = Gdr::open()?.map(&alloc::<u32>(1, &stream)?)?.flag(0)?;
        // SAFETY: the child takes no lock that another thread could hold, and ends with `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let errors = [
                flag.load().err(),
                flag.store(1).err(),
                Gdr::open().err(),
                flag.wait_until(Duration::ZERO, |_| true).err(),
            ];
            let refused = errors
                .iter()
                .all(|error| matches!(error, Some(Error::Forked)));
            drop(flag);
            // SAFETY: `_exit` has no preconditions.
            unsafe { libc::_exit((!refused).into()) };
        }
        let mut status = -1;
        // SAFETY: `status` outlives the call.
        assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
        assert_eq!((status, flag.load()?), (0, 0));
        Ok(())
    });
}
