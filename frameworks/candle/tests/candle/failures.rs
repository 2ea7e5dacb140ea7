use candle_core::{DType, Module};
use gpucomm_candle::{DataParallel, Error, RowLinear, ShardedAdamW, Split, TensorParallel};
use gpucomm_testing::simulate;

use crate::support::{Network, assert_close, connect, random};

#[test]
fn a_failed_step_changes_no_weight_and_is_never_saved() {
    for is_sharded in [false, true] {
        simulate(3, |job| {
            let (comm, folder) = (connect(job)?, tempfile::tempdir()?);
            let (network, path) = (Network::new(0, DType::F32), folder.path().join("last"));
            let mut plain = DataParallel::new(&comm, &network.0)?;
            let mut sharded = ShardedAdamW::new(&comm, &network.0, Default::default())?;
            sharded.save(&path, 0)?;
            let (file, weights) = (std::fs::read(&path).ok(), network.flat());
            assert_eq!(file.is_some(), job.rank() == 0);
            job.barrier()?;
            if job.rank() == 2 {
                comm.communicator().clone().abort();
                return Ok(());
            }

            let loss = network.loss(job.rank(), true)?;
            let outcomes = match is_sharded {
                false => [plain.backward(&loss).map(drop), plain.save(&path, 1)],
                true => [sharded.backward_step(&loss), sharded.save(&path, 1)],
            };
            for outcome in outcomes {
                assert_eq!(outcome.unwrap_err().culprit(), Some(2));
            }
            assert_close(&network.flat(), &weights, 0.0);
            assert_eq!(std::fs::read(&path).ok(), file);
            Ok(())
        });
    }
}

#[test]
fn the_culprit_is_known_behind_candles_error() {
    simulate(2, |job| {
        let comm = connect(job)?;
        let mut parallel = TensorParallel::new(&comm)?;
        let weight = parallel.add("weight", &random(0, (3, 4)), Split::along(1))?;
        let layer = RowLinear::new(&parallel, weight, None)?;
        job.barrier()?;
        if job.rank() == 1 {
            comm.communicator().clone().abort();
            return Ok(());
        }
        let error = layer.forward(&random(0, (1, 2))).unwrap_err();
        assert!(error.to_string().contains("rank 1"), "{error}");
        assert_eq!(Error::from(error).culprit(), Some(1));
        Ok(())
    });
}
