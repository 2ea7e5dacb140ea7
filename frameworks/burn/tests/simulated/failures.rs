use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use gpucomm_burn::{all_reduce, average_gradients, broadcast_module};
use gpucomm_testing::{Simulation, simulate};

use crate::support::{Net, connect, device};

/// A rank prints this after its checks, since the job fails in any case.
pub const TOLD: &str = "this rank was told the cause";

#[test]
fn a_death_in_any_part_of_the_average_is_an_error() {
    // The ranks compare their parameters, then their uses, and then reduce one bucket.
    for nth in 1..=3 {
        Simulation::new(2)
            .env("GPUCOMM_SIM_FAULT", format!("ncclAllReduce#{nth}@1=kill"))
            .expect_failure(TOLD)
            .run(|job| {
                let net = Net::new(0);
                let own = GradientsParams::from_grads(net.loss(0..2).backward(), &net);
                let error = average_gradients(&connect(job)?, &net, own).unwrap_err();
                assert_eq!(error.culprit(), Some(1), "{error}");
                println!("{TOLD}");
                Ok(())
            });
    }
}

#[test]
fn a_death_in_the_middle_of_a_broadcast_gives_no_module() {
    Simulation::new(2)
        .env("GPUCOMM_SIM_FAULT", "ncclBroadcast#3@1=kill")
        .expect_failure(TOLD)
        .run(|job| {
            let error = broadcast_module(&connect(job)?, Net::new(job.rank()), 1).unwrap_err();
            assert_eq!(error.culprit(), Some(1), "{error}");
            println!("{TOLD}");
            Ok(())
        });
}

#[test]
fn a_rank_that_has_left_is_named() {
    simulate(2, |job| {
        let comm = connect(job)?;
        if job.rank() == 0 {
            let error = broadcast_module(&comm, Net::new(0), 0).unwrap_err();
            assert!(error.to_string().contains("rank 1 left early"), "{error}");
        }
        Ok(())
    });
}

#[test]
fn no_rank_waits_for_one_that_is_out_of_memory() {
    let simulation = Simulation::new(2).env("GPUCOMM_SIM_MEMORY_MB", "16");
    simulation.run(|job| {
        let comm = connect(job)?;
        let _ballast = comm
            .stream()
            .alloc_zeros::<u8>(1 + job.rank() * (13 << 20))?;
        let tensor = Tensor::<1>::ones([1 << 20], &device());
        let error = all_reduce(&comm, tensor, nccl::Sum).unwrap_err();
        let words = ["aborted the communicator", "OUT_OF_MEMORY"][job.rank()];
        assert!(error.to_string().contains(words), "{error}");
        // Rank 1 stays, so it is not its leaving that tells rank 0.
        Ok(job.barrier()?)
    });
}
