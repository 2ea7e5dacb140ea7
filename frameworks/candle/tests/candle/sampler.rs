use gpucomm_candle::Sampler;
use gpucomm_mesh::gather_values;
use gpucomm_testing::simulate;

use crate::support::{assert_error, connect};

#[test]
fn the_ranks_take_every_row_in_equal_steps() {
    simulate(3, |job| {
        let comm = connect(job)?;
        for (rows, batch) in [
            (0, 2),
            (1, 2),
            (12, 2),
            (13, 2),
            (17, 2),
            (50, 4),
            (5, usize::MAX),
        ] {
            let sampler = Sampler::new(&comm, rows, batch)?;
            let epochs = [
                sampler.in_order().collect(),
                Vec::from_iter(sampler.shuffled(1)),
            ];
            for (is_shuffled, own) in [false, true].into_iter().zip(epochs) {
                let all: Vec<Vec<Vec<usize>>> = gather_values(comm.communicator(), &own)?;
                let sizes = |it: &Vec<Vec<usize>>| Vec::from_iter(it.iter().map(Vec::len));
                assert!(all.iter().all(|it| sizes(it) == sizes(&own)));
                let steps = (0..own.len()).flat_map(|at| all.iter().flat_map(move |it| &it[at]));
                let mut taken = Vec::from_iter(steps.copied());
                assert_eq!(taken.len(), rows.next_multiple_of(3));
                taken.truncate(rows);
                assert_eq!(taken.is_sorted(), !is_shuffled || rows < 2, "{taken:?}");
                taken.sort_unstable();
                assert_eq!(taken, Vec::from_iter(0..rows));
            }
        }
        let sampler = Sampler::new(&comm, 100, 10)?;
        assert!(sampler.shuffled(1).eq(sampler.shuffled(1)));
        assert!(sampler.shuffled(1).ne(sampler.shuffled(2)));
        Ok(())
    });
}

#[test]
fn data_sets_that_differ_and_empty_batches_are_refused() {
    simulate(2, |job| {
        let comm = connect(job)?;
        assert_error(
            Sampler::new(&comm, 10 + job.rank(), 2),
            &["rank 1 samples 11 rows", "10 rows"],
        );
        assert_error(Sampler::new(&comm, 10, 0), &["at least one"]);
        Ok(())
    });
}
