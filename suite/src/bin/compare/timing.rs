//! Taking turns, and reporting medians and spread.

use std::time::Instant;

use anyhow::Result;
use cudarc::driver::CudaStream;
use nccl::Job;

/// A name, and a loop that returns its own seconds.
pub type Contender<'a> = (&'static str, Box<dyn FnMut() -> Result<f64> + 'a>);

/// A contender whose time is that of `enqueue` and one synchronize.
pub fn on_stream<'a>(
    name: &'static str,
    stream: &'a CudaStream,
    mut enqueue: impl FnMut() -> Result<()> + 'a,
) -> Contender<'a> {
    let run = move || {
        let start = Instant::now();
        enqueue()?;
        stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    };
    (name, Box::new(run))
}

/// Runs the contenders in turns and prints the time of one of their `calls`. The first round only
/// warms up, and each round starts with another contender. Ratios are to the first contender's
/// time in the same round.
pub fn time_in_turns(
    job: &Job,
    work: &str,
    rounds: usize,
    calls: usize,
    mut contenders: Vec<Contender<'_>>,
) -> Result<()> {
    let count = contenders.len();
    let mut times = vec![Vec::new(); count];
    for round in 0..=rounds {
        for turn in (0..count).map(|turn| (turn + round) % count) {
            job.barrier()?;
            let micros = contenders[turn].1()? * 1e6 / calls as f64;
            times[turn].extend((round > 0).then_some(micros));
        }
    }
    if job.rank() == 0 {
        for ((name, _), own) in contenders.iter().zip(&times) {
            let [low, median, high] = quartiles(own.iter().copied());
            let [_, ratio, _] =
                quartiles(own.iter().zip(&times[0]).map(|(own, first)| own / first));
            println!("{work:<26} {name:<20} {median:>12.3} us ({low:.3} to {high:.3}) x{ratio:.3}");
        }
    }
    Ok(())
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}
