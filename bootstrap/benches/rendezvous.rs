//! How the rendezvous grows from 32 to 1,024 ranks on loopback, and what a running job costs.
//!
//! ```text
//! cargo bench -p gpucomm-bootstrap
//! ```

use std::{
    env,
    error::Error,
    fs,
    hint::black_box,
    io::{self, BufRead, BufReader, Read},
    process::{Command, Stdio},
    time::{Duration, Instant, SystemTime},
};

use gpucomm_bootstrap::{Job, LocalLaunch, backend::Operation};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RUNS: usize = 15;

fn main() -> Result<()> {
    if env::var_os("GPUCOMM_RANK").is_some() {
        return rank();
    }
    // `cargo test --all-targets` starts benchmarks too, without this flag.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    limit_descriptors(2048)?;
    println!("medians of {RUNS} runs");
    println!("ranks  rendezvous (ms)  rank 0's peak memory (KiB)  barrier (µs)");
    let sizes = [2, 32, 64, 128, 256, 1024];
    let mut samples = sizes.map(|_| Vec::new());
    for _ in 0..RUNS {
        for (size, samples) in sizes.into_iter().zip(&mut samples) {
            samples.push(launch(size)?);
        }
    }
    let medians = samples.map(|samples| {
        [0, 1, 2].map(|column| {
            let mut values: Vec<f64> = samples.iter().map(|sample| sample[column]).collect();
            values.sort_by(f64::total_cmp);
            values[RUNS / 2]
        })
    });
    for (size, [time, memory, barrier]) in sizes.into_iter().zip(medians) {
        println!("{size:5}  {time:15.1}  {memory:26}  {barrier:12.0}");
    }
    let growth = |column: usize| medians[4][column] / medians[1][column];
    println!(
        "from 32 to 256 ranks: time x{:.1}, memory x{:.1}",
        growth(0),
        growth(1)
    );
    println!(
        "recording an operation, unchecked: {:.1} ns",
        recording_cost()?
    );
    Ok(())
}

/// Starts the ranks, and lets them go at once so that process start-up is not counted. The
/// rendezvous lasts until the last rank has its `Job`.
fn launch(size: usize) -> Result<[f64; 3]> {
    let launch = LocalLaunch::new(size)?;
    let (gate, opener) = io::pipe()?;
    let mut ranks = Vec::new();
    for rank in 0..size {
        let mut command = Command::new(env::current_exe()?);
        launch.configure(rank, &mut command);
        let mut child = command
            .stdin(gate.try_clone()?)
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        lines.next().ok_or("a rank did not start")??;
        ranks.push((child, lines));
    }
    let started = now()?;
    drop(opener);
    let mut reports = Vec::new();
    for (mut child, mut lines) in ranks {
        let line = lines.next().ok_or("a rank failed")??;
        reports.push(
            line.split(' ')
                .map(str::parse)
                .collect::<std::result::Result<Vec<f64>, _>>()?,
        );
        child.wait()?;
    }
    let joined = reports.iter().map(|report| report[0]).fold(0.0, f64::max);
    Ok([(joined - started) * 1e3, reports[0][1], reports[0][2]])
}

fn rank() -> Result<()> {
    const BARRIERS: u32 = 20;
    // The usual default, which is too low for rank 0 of the largest job.
    limit_descriptors(1024)?;
    println!("ready");
    io::stdin().read_to_end(&mut Vec::new())?;
    let job = Job::from_env()?;
    let joined = now()?;
    job.barrier()?;
    let started = Instant::now();
    (0..BARRIERS).try_for_each(|_| job.barrier())?;
    let barrier = (started.elapsed() / BARRIERS).as_micros();
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    println!("{joined} {} {barrier}", peak.ok_or("no VmHWM")?);
    Ok(())
}

fn recording_cost() -> Result<f64> {
    const CALLS: u32 = 1_000_000;
    let channel = Job::builder()
        .rank(0, 1)
        .checked(false)
        .connect()?
        .open_channel("bench")?;
    let mut best = Duration::MAX;
    for _ in 0..RUNS {
        let started = Instant::now();
        (0..CALLS).try_for_each(|_| channel.begin(black_box(&Operation::named("all_reduce"))))?;
        best = best.min(started.elapsed());
    }
    Ok(best.as_secs_f64() * 1e9 / f64::from(CALLS))
}

fn limit_descriptors(soft: u64) -> Result<()> {
    let (current, limit) = (Some(soft), getrlimit(Resource::Nofile));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, ..limit })?)
}

/// Seconds on a clock that all processes share.
fn now() -> Result<f64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64())
}
