//! The cost of comparing calls: the same work on a job that compares, and on one that does not.

use std::time::Instant;

use anyhow::Result;
use nccl::{Communicator, Job, Sum};

use crate::timing::{Contender, time_in_turns};

/// The difference is far smaller than the spread of one round.
const ROUNDS: usize = 401;

/// The all-reduces of a transformer of 32 layers.
const CALLS_IN_A_STEP: usize = 64;

pub fn compare() -> Result<()> {
    let join = |checked| Job::builder().checked(checked).connect();
    let (off, on) = (join(false)?, join(true)?);
    let stream = on.device()?.new_stream()?;
    let comms = [
        ("comparing off", Communicator::connect(&off, &stream)?),
        ("comparing on", Communicator::connect(&on, &stream)?),
    ];
    // `length` gives the elements of a call from the numbers of its step and of itself.
    let time = |work, (steps, calls), length: fn(usize, usize) -> usize, per_call| {
        let contenders = comms.iter().map(|(name, comm)| {
            let (mut values, mut step) = (stream.alloc_zeros::<f32>(1 << 18)?, 0);
            let mut run = move |steps| {
                let start = Instant::now();
                for _ in 0..steps {
                    step += 1;
                    for call in 0..calls {
                        comm.all_reduce_in_place(&mut values.slice_mut(..length(step, call)), Sum)?;
                    }
                    comm.synchronize()?;
                }
                anyhow::Ok(start.elapsed().as_secs_f64())
            };
            run(2)?;
            anyhow::Ok::<Contender<'_>>((*name, Box::new(move || run(steps))))
        });
        let units = if per_call { steps * calls } else { steps };
        time_in_turns(&on, work, ROUNDS, units, contenders.collect::<Result<_>>()?)
    };
    // A call of no elements launches nothing, so its time is the host's alone.
    time("host's cost of a call", (1, 10_000), |_, _| 0, true)?;
    let step = (2, CALLS_IN_A_STEP);
    time(
        "step that repeats",
        step,
        |_, call| 1024 << (call % 7),
        false,
    )?;
    let batch = |step, _| 1024 * fastrand::Rng::with_seed(step as u64).usize(1..=64);
    time("step of changing size", step, batch, false)
}
