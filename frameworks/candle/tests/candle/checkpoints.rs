use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::Result;
use candle_core::DType;
use gpucomm_candle::{Comm, DataParallel, Job, ShardedAdamW};
use gpucomm_testing::{Simulation, simulate};
use nccl::Config;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::{CPU, Network, assert_close, assert_error, connect, random, shared_folder};

/// A step on the same eight batches, however many ranks share them.
fn step(comm: &Comm, network: &Network, optimizer: &mut ShardedAdamW, step: usize) -> Result<()> {
    let own = Vec::from_iter((comm.rank()..8).step_by(comm.size()));
    let loss = |batch| anyhow::Ok((network.loss(8 * step + batch, true)? / own.len() as f64)?);
    (own[1..].iter()).try_for_each(|&it| anyhow::Ok(optimizer.accumulate(&loss(it)?)?))?;
    Ok(optimizer.backward_step(&loss(own[0])?)?)
}

#[test]
fn sharded_training_resumes_on_another_number_of_ranks() {
    for dtype in [DType::F32, DType::BF16] {
        simulate(4, |job| {
            let (four, (folder, _kept)) = (connect(job)?, shared_folder(job)?);
            let [middle, end] = ["middle", "end"].map(|it| folder.join(it));
            let network = Network::new(0, dtype);
            let mut optimizer = ShardedAdamW::new(&four, &network.0, Default::default())?;
            for at in 0..4 {
                step(&four, &network, &mut optimizer, at)?;
                optimizer.save([&middle, &end][at / 3], at + 1)?;
            }

            // The first two go on together, and each of the others alone.
            let part = four
                .communicator()
                .split(Some(job.rank().max(1)), 0, &Config::new())?;
            let (fewer, resumed) = (Comm::new(&part.unwrap(), CPU)?, Network::new(9, dtype));
            let mut optimizer = ShardedAdamW::new(&fewer, &resumed.0, Default::default())?;
            assert_eq!(optimizer.load(&middle)?, 3);
            step(&fewer, &resumed, &mut optimizer, 3)?;
            let again = folder.join(format!("again-{}", job.rank().max(1)));
            optimizer.save(&again, 4)?;

            let [found, expected] =
                [again, end].map(|it| candle_core::safetensors::load(it, CPU).unwrap());
            assert_eq!(found.len(), if dtype == DType::F32 { 9 } else { 12 });
            for (name, expected) in expected {
                let tolerance = if expected.dtype() == DType::BF16 {
                    2e-3
                } else {
                    1e-6
                };
                assert_close(&found[&name], &expected, tolerance);
            }
            Ok(job.barrier()?)
        });
    }
}

#[test]
fn a_checkpoint_is_an_ordinary_file_that_candle_loads() {
    simulate(2, |job| {
        let (network, (folder, _kept)) = (Network::new(0, DType::F32), shared_folder(job)?);
        let path = folder.join("last.safetensors");
        let mut parallel = DataParallel::new(&connect(job)?, &network.0)?;
        parallel.save(&path, 1)?;
        let old = std::fs::File::open(&path)?;
        job.barrier()?;
        parallel.save(&path, 2)?;
        assert_eq!(std::fs::read_dir(&folder)?.count(), 1);
        assert_ne!(old.metadata()?.ino(), path.metadata()?.ino());
        let (_, own) = shared_folder(job)?;
        let usual = std::fs::File::create(own.path().join("usual"))?
            .metadata()?
            .mode();
        assert_eq!(path.metadata()?.mode(), usual);

        let mut other = Network::new(1, DType::F32);
        other.0.load(&path)?;
        assert_close(&other.flat(), &network.flat(), 0.0);
        assert_eq!(parallel.load(&path)?, 2);
        Ok(job.barrier()?)
    });
}

#[test]
fn a_private_checkpoint_stays_private_when_it_is_replaced() {
    simulate(1, |job| {
        let (network, folder) = (Network::new(0, DType::F32), tempfile::tempdir()?);
        let path = folder.path().join("last");
        let parallel = DataParallel::new(&connect(job)?, &network.0)?;
        parallel.save(&path, 1)?;
        std::fs::set_permissions(&path, Permissions::from_mode(0o640))?;
        parallel.save(&path, 2)?;
        assert_eq!(path.metadata()?.mode() & 0o777, 0o640);
        Ok(())
    });
}

#[test]
fn a_save_removes_what_a_killed_one_has_left() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("killed-save");
    let (path, entries) = (folder.join("last"), || std::fs::read_dir(&folder));
    let model = |job: &Job| {
        let network = Network::new(0, DType::F32);
        anyhow::Ok(DataParallel::new(&connect(job)?, &network.0)?)
    };
    Simulation::new(1).expect_failure("saved once").run(|job| {
        _ = std::fs::remove_dir_all(&folder);
        std::fs::create_dir_all(&folder)?;
        let parallel = model(job)?;
        parallel.save(&path, 1)?;
        println!("saved once");
        // The kernel kills a process whose file outgrows the limit.
        let half = path.metadata()?.len() / 2;
        for (resource, bytes) in [(Resource::Fsize, half), (Resource::Core, 0)] {
            let (current, maximum) = (Some(bytes), Some(bytes));
            setrlimit(resource, Rlimit { current, maximum })?;
        }
        Ok(parallel.save(&path, 2)?)
    });
    simulate(1, |job| {
        let mut parallel = model(job)?;
        assert_eq!(parallel.load(&path)?, 1);
        assert!(entries()?.count() > 1, "it was killed before it wrote");
        parallel.save(&path, 2)?;
        assert_eq!(entries()?.count(), 1);
        Ok(())
    });
}

#[test]
fn a_save_that_cannot_succeed_fails_on_every_rank_and_keeps_the_last_file() {
    simulate(2, |job| {
        let (network, (folder, _kept)) = (Network::new(0, DType::F32), shared_folder(job)?);
        let (parallel, path) = (
            DataParallel::new(&connect(job)?, &network.0)?,
            folder.join("last"),
        );
        parallel.save(&path, 1)?;
        let before = std::fs::read(&path)?;
        assert_error(parallel.save(&path, 2 + job.rank()), &["steps 2 to 3"]);
        assert_error(
            parallel.save(folder.join("missing/last"), 2),
            &["missing/last", "cannot write", "give a path"],
        );
        assert_error(parallel.save(path.join(".."), 2), &["cannot write"]);
        assert_eq!(
            (std::fs::read(&path)?, std::fs::read_dir(&folder)?.count()),
            (before, 1)
        );
        Ok(job.barrier()?)
    });
}

#[test]
fn a_load_that_one_rank_cannot_do_changes_no_weight() {
    simulate(2, |job| {
        let (comm, (folder, _kept)) = (connect(job)?, shared_folder(job)?);
        let path = |name: &str| folder.join(name);
        let other = Network::new(1, DType::F32);
        DataParallel::new(&comm, &other.0)?.save(path("good"), 1)?;
        DataParallel::new(&comm, &other.0)?.save(path("later"), 2)?;
        other.insert("second", &random(0, (5, 101)));
        DataParallel::new(&comm, &other.0)?.save(path("misfit"), 1)?;
        if job.rank() == 1 {
            other.0.save(path("plain"))?;
            let mut bytes = std::fs::read(path("good"))?;
            let at = bytes
                .windows(12)
                .position(|it| it == br#"version":"1""#)
                .unwrap();
            bytes[at + 10] = b'2';
            std::fs::write(path("newer"), bytes)?;
        }

        let network = Network::new(0, DType::F32);
        let (before, mut parallel) = (network.flat(), DataParallel::new(&comm, &network.0)?);
        for (name, words) in [
            ("absent", "No such file"),
            ("plain", "load other weights before"),
            ("newer", "version 2; upgrade"),
            ("later", "steps 1 to 2"),
            ("misfit", "`second` has the shape [5, 101]"),
        ] {
            assert_error(parallel.load(path(["good", name][job.rank()])), &[words]);
        }
        let mut sharded = ShardedAdamW::new(&comm, &network.0, Default::default())?;
        assert_error(sharded.load(path("good")), &["no state"]);
        assert_close(&network.flat(), &before, 0.0);
        Ok(job.barrier()?)
    });
}
