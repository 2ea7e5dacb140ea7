//! Runs scenarios in step on all ranks, and counts them.

use std::fmt::{Debug, Display};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream, LaunchConfig, result};
use gpucomm_bootstrap::Job;
use nccl::DeviceCode;

/// The lengths that every data-moving operation is tried with: none, one, odd and large.
pub const SIZES: [usize; 4] = [0, 1, 37, 70_001];

/// The error of a scenario that cannot run here. Every rank must reach the same decision.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Skipped(String);

/// Ends a scenario, or a whole section, as skipped.
pub fn skip<T>(reason: impl Display) -> Result<T> {
    Err(Skipped(reason.to_string()).into())
}

/// Goes on if `is_met`, and otherwise ends the scenario as skipped.
pub fn require(is_met: bool, reason: impl Display) -> Result<()> {
    if is_met { Ok(()) } else { skip(reason) }
}

/// Whether `is_true` holds on every rank.
pub fn on_all_ranks(job: &Job, is_true: bool) -> Result<bool> {
    Ok(!job.all_gather(&[is_true.into()])?.concat().contains(&0))
}

/// Runs `check` with each of [`SIZES`].
pub fn each_size(check: impl Fn(usize) -> Result<()>) -> Result<()> {
    let check = |len| check(len).with_context(|| format!("length {len}"));
    SIZES.into_iter().try_for_each(check)
}

/// Skips the scenario unless `code` can run.
pub fn require_kernels(code: DeviceCode) -> Result<()> {
    require(!is_simulated(), "the simulator runs no kernels")?;
    require(
        !code.is_empty(),
        "this program was built without that device code",
    )
}

/// A launch of `blocks` blocks in a row.
pub fn grid(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (blocks, 1, 1),
        block_dim: (threads, 1, 1),
        shared_mem_bytes: 0,
    }
}

/// Captures `calls` from `stream` as a framework would, in the strictest mode that a thread can choose.
pub fn capture(stream: &Arc<CudaStream>, calls: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let outcome = calls();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags);
    outcome.and(graph?.context("nothing was captured"))
}

/// Has `reduce` sum two buffers on two streams, one or both from a framework's graph. Rank 0's first
/// stream is late and the others' second, so only the order of the launches pairs the calls rightly.
pub fn replay_on_two_streams(
    job: &Job,
    reduce: impl Fn(usize, &Arc<CudaStream>) -> Result<()>,
    check_and_clear: impl Fn() -> Result<()>,
) -> Result<()> {
    extern "C" fn pause(_: *mut std::ffi::c_void) {
        std::thread::sleep(Duration::from_millis(30));
    }
    let context = job.device()?;
    let streams = [context.new_stream()?, context.new_stream()?];
    let mut graphs = Vec::new();
    for (nth, stream) in streams.iter().enumerate() {
        reduce(nth, stream)?;
        graphs.push(capture(stream, || reduce(nth, stream))?);
    }
    check_and_clear()?;
    for replays in [[true, false], [false, true], [true, true]] {
        job.barrier()?;
        let late = streams[job.rank().min(1)].cu_stream();
        // SAFETY: the stream is live, and the function makes no CUDA call.
        unsafe { result::stream::launch_host_function(late, pause, std::ptr::null_mut()) }?;
        for nth in 0..2 {
            match replays[nth] {
                true => graphs[nth].launch()?,
                false => reduce(nth, &streams[nth])?,
            }
        }
        for stream in &streams {
            ensure!(runs_on(stream)?, "the calls wait for each other");
        }
        check_and_clear().with_context(|| format!("with the replays {replays:?}"))?;
    }
    Ok(())
}

/// Fails unless `is_so` within some seconds.
pub fn eventually<E: Into<anyhow::Error>>(
    what: &str,
    is_so: impl Fn() -> Result<bool, E>,
) -> Result<()> {
    let start = Instant::now();
    while !is_so().map_err(E::into)? {
        ensure!(
            start.elapsed() < Duration::from_secs(5),
            "it never came true that {what}"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Whether `stream` gets to the end of what it holds now.
pub fn runs_on(stream: &CudaStream) -> Result<bool> {
    let end = stream.record_event(None)?;
    Ok(eventually("the stream ran on", || end.try_is_complete()).is_ok())
}

/// Calls the generic function `$run` for each listed type.
macro_rules! for_types {
    (integers: $run:ident $arguments:tt) => {
        for_types!($run $arguments: i8, u8, i16, u16, i32, u32, i64, u64)
    };
    (numbers: $run:ident $arguments:tt) => {{
        for_types!(integers: $run $arguments);
        for_types!($run $arguments: ::nvshmem::f16, ::nvshmem::bf16, f32, f64);
    }};
    (all: $run:ident $arguments:tt) => {{
        for_types!(numbers: $run $arguments);
        for_types!($run $arguments: ::nvshmem::F8E4M3, ::nvshmem::F8E5M2);
    }};
    ($run:ident $arguments:tt: $($type:ty),*) => {{
        $($run::<$type> $arguments;)*
    }};
}
pub(crate) use for_types;

/// Whether the libraries are the simulator's.
pub fn is_simulated() -> bool {
    std::env::var_os("GPUCOMM_SIMULATED").is_some()
}

/// Fails at the first element that differs.
pub fn expect_equal<T: PartialEq + Debug>(got: &[T], want: &[T]) -> Result<()> {
    let len = got.len();
    ensure!(len == want.len(), "got {len} elements, want {}", want.len());
    for (at, (got, want)) in got.iter().zip(want).enumerate() {
        ensure!(
            got == want,
            "element {at} of {len} is {got:?}, want {want:?}"
        );
    }
    Ok(())
}

/// Fails unless `result` is an error whose message contains `text`.
pub fn expect_error<T>(result: Result<T, impl Display>, text: &str) -> Result<()> {
    let Err(error) = result else {
        bail!("succeeded, want an error with {text:?}")
    };
    ensure!(
        error.to_string().contains(text),
        "want an error with {text:?}, got: {error}"
    );
    Ok(())
}

/// The job, the scenarios asked for and the counts so far.
pub struct Suite {
    job: Job,
    prefixes: Vec<String>,
    section: &'static str,
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Suite {
    pub fn new(job: Job) -> Self {
        let prefixes = std::env::args().skip(1).collect();
        Self {
            job,
            prefixes,
            section: "",
            passed: 0,
            failed: 0,
            skipped: 0,
        }
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    /// Runs one library's setup and scenarios, if any of them is asked for.
    pub fn section(&mut self, name: &'static str, run: fn(&mut Self) -> Result<()>) {
        let wanted =
            |prefix: &String| name.starts_with(prefix.as_str()) || prefix.starts_with(name);
        if self.prefixes.is_empty() || self.prefixes.iter().any(wanted) {
            self.section = name;
            if let Err(error) = run(self) {
                self.count(name, Err(error));
            }
        }
    }

    /// Runs the scenario `section/name`. It passes if it does so on every rank.
    pub fn scenario(&mut self, name: impl Display, run: impl FnOnce() -> Result<()>) {
        let name = format!("{}/{name}", self.section);
        if self.prefixes.is_empty() || self.prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            // It shows where a run that hangs has got to.
            if std::env::var_os("GPUCOMM_TEST_TRACE").is_some() {
                eprintln!("rank {} begins {name}", self.job.rank());
            }
            self.count(&name, run());
        }
    }

    fn count(&mut self, name: &str, result: Result<()>) {
        let rank = self.job.rank();
        let result = result.or_else(|error| match error.downcast_ref() {
            Some(nvshmem::Error::Library(missing @ gpucomm_locate::Error::Unsupported { .. })) => {
                skip(missing)
            }
            _ => Err(error),
        });
        let failure = result.as_ref().err().filter(|error| !error.is::<Skipped>());
        if let Some(error) = failure {
            eprintln!("FAILED {name} on rank {rank}: {error:#}");
        }
        let has_passed = on_all_ranks(&self.job, failure.is_none()).unwrap_or_else(|error| {
            eprintln!("FAILED {name} on rank {rank}: {error}");
            std::process::exit(1)
        });
        if !has_passed {
            self.failed += 1;
        } else if let Err(reason) = result {
            self.skipped += 1;
            if rank == 0 {
                println!("skipped {name}: {reason}");
            }
        } else {
            self.passed += 1;
        }
    }

    /// Prints the counts. A run in which no scenario was chosen is a failure.
    pub fn finish(self) -> ExitCode {
        let (passed, failed, skipped) = (self.passed, self.failed, self.skipped);
        if self.job.rank() == 0 {
            println!("scenarios: {passed} passed, {failed} failed, {skipped} skipped");
        }
        if failed == 0 && passed + skipped > 0 {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        }
    }
}
