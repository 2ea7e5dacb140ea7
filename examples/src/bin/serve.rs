//! An async server with tensor parallelism, which idles past the job's deadline and then answers.
//!
//! usage: serve [SECONDS]      (the job's deadline; default: 5)

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_lite::future;
use futures_timer::Delay;
use gpucomm_examples::dense::{self, WIDTH};
use nccl::{Communicator, Config, Job, Sum};

fn main() -> anyhow::Result<()> {
    let seconds = std::env::args().nth(1).map_or(Ok(5), |it| it.parse())?;
    let job = Job::builder()
        .timeout(Duration::from_secs(seconds))
        .connect()?;
    let stream = job.device()?.new_stream()?;
    // A rank that dies is still reported at once.
    let config = Config::new().name("tensor").timeout(Duration::MAX);

    // Any executor will do. This one has a single thread, and another task shows how well it runs.
    let longest_pause = Cell::new(Duration::ZERO);
    let server = async {
        let comm = Communicator::connect_async(&job, &stream, &config).await?;
        for request in 0..2 {
            if job.rank() == 0 && request == 1 {
                Delay::new(job.timeout() + Duration::from_secs(2)).await;
            }
            let query = (job.rank() == 0).then(|| dense::sample(request));
            let answer = answer(&comm, query).await?;
            dense::expect_close(
                &answer,
                &dense::forward(&dense::weights(0), &dense::sample(request)),
            )?;
        }
        job.barrier_async().await?;
        anyhow::Ok(comm)
    };
    let _comm = future::block_on(future::or(server, tick(&longest_pause)))?;
    println!(
        "Rank {}: the other task waited at most {:.1?}",
        job.rank(),
        longest_pause.get()
    );
    gpucomm_examples::pass(&job)
}

/// Rank 0 has the `query`, for which the others wait. Each rank has some of the layer's columns.
async fn answer(comm: &Communicator, query: Option<Vec<f32>>) -> anyhow::Result<Vec<f32>> {
    let stream = comm.stream();
    let mut values = stream.clone_htod(&query.unwrap_or(vec![0.0; WIDTH]))?;
    comm.broadcast_in_place(&mut values, 0)?;
    comm.completion()?.await?;

    let [start, end] = [comm.rank(), comm.rank() + 1].map(|rank| rank * WIDTH / comm.size());
    let (weights, input) = (dense::weights(0), stream.clone_dtoh(&values)?);
    let own = dense::forward(&weights[start * WIDTH..end * WIDTH], &input[start..end]);
    let sum = comm.overlap(stream.clone_htod(&own)?, |side, mut own| {
        side.all_reduce_in_place(&mut own, Sum)
    })?;
    Ok(stream.clone_dtoh(&sum.await?)?)
}

async fn tick<T>(longest_pause: &Cell<Duration>) -> T {
    loop {
        let start = Instant::now();
        Delay::new(Duration::from_millis(1)).await;
        longest_pause.set(longest_pause.get().max(start.elapsed()));
    }
}
