//! Runs a test again in each rank, and judges how the ranks ended.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Context, Result, bail, ensure};
use gpucomm_bootstrap::Job;

use crate::launch::{Backend, Launch, Outcome};

/// Tells a rank which of its test's simulations it belongs to.
const WHICH: &str = "GPUCOMM_TEST_SIMULATION";

/// A test binary that runs no test also exits with 0, so each rank says that it got to the end.
const FINISHED: &str = "gpucomm-testing: this rank has finished";

thread_local! {
    /// The test harness gives each test a thread of its own.
    static SIMULATIONS_SO_FAR: Cell<usize> = const { Cell::new(0) };
}

/// Runs `rank` in each of `ranks` processes on the simulator.
///
/// # Panics
///
/// As [`Simulation::run`] does.
#[track_caller]
pub fn simulate(ranks: usize, rank: impl FnOnce(&Job) -> Result<()>) {
    Simulation::new(ranks).run(rank);
}

/// [`simulate`] with settings and expectations.
///
/// ```no_run
/// # use gpucomm_testing::Simulation;
/// #[test]
/// fn a_machine_without_gpus_is_reported() {
///     Simulation::new(2)
///         .env("GPUCOMM_SIM_DEVICES", "0")
///         .expect_failure("GPU")
///         .run(|job| Ok(job.device().map(drop)?));
/// }
/// # fn main() {}
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run` is called"]
pub struct Simulation {
    ranks: usize,
    env: Vec<(OsString, OsString)>,
    timeout: Duration,
    must_fail: bool,
    must_print: Vec<String>,
}

impl Simulation {
    /// A job of `ranks` processes, which must all succeed within two minutes.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            env: Vec::new(),
            timeout: Duration::from_secs(120),
            must_fail: false,
            must_print: Vec::new(),
        }
    }

    /// Sets a variable in every rank, such as one of the simulator's `GPUCOMM_SIM_*`.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Ends the ranks, and fails the test, after this long. A hang is never an expected failure.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Requires some rank, or the simulator, to print `text`.
    pub fn expect_output(mut self, text: impl Into<String>) -> Self {
        self.must_print.push(text.into());
        self
    }

    /// Requires some rank to fail, and `text` to be printed.
    pub fn expect_failure(mut self, text: impl Into<String>) -> Self {
        self.must_fail = true;
        self.expect_output(text)
    }

    /// Runs `rank` in each process. Their output becomes the test's, each line tagged by rank.
    ///
    /// # Panics
    ///
    /// If a rank returns an error, panics or dies and that was not expected; if an expectation is
    /// not met; at the timeout; or if this is not the thread of a `#[test]`.
    #[track_caller]
    pub fn run(self, rank: impl FnOnce(&Job) -> Result<()>) {
        let index = SIMULATIONS_SO_FAR
            .replace(SIMULATIONS_SO_FAR.get() + 1)
            .to_string();
        match env::var(WHICH) {
            Ok(wanted) if wanted == index => be_rank(rank),
            Ok(_) => {}
            Err(_) => {
                if let Err(error) = self.launch(&index).and_then(|outcome| self.judge(&outcome)) {
                    panic!("simulation of {} ranks: {error:#}", self.ranks);
                }
            }
        }
    }

    fn launch(&self, index: &str) -> Result<Outcome> {
        ensure!(self.ranks > 0, "a job needs at least 1 rank");
        let thread = thread::current();
        let test = thread.name().filter(|&name| name != "main");
        let test = test.context("call this from the thread of a #[test], whose name it needs")?;
        let program = env::current_exe().context("cannot find the test's own program")?;
        let arguments = [
            test,
            "--exact",
            "--include-ignored",
            "--nocapture",
            "--quiet",
        ];

        let mut launch = Launch::captured(program, arguments, self.timeout);
        launch.ranks = Some(self.ranks);
        launch.backend = Backend::Simulated;
        launch.env.push((WHICH.into(), index.into()));
        launch.env.extend_from_slice(&self.env);
        eprintln!("gpucomm: {}", gpucomm_simulator::NOTICE);
        let outcome = launch.run()?;
        for line in outcome.output.lines().filter(|line| !is_bookkeeping(line)) {
            println!("{line}");
        }
        Ok(outcome)
    }

    fn judge(&self, outcome: &Outcome) -> Result<()> {
        match &outcome.failure {
            Some(failure) if !self.must_fail || !failure.is_of_a_process() => bail!("{failure}"),
            Some(_) => {}
            None => {
                let finished = outcome.output.matches(FINISHED).count();
                ensure!(
                    finished == self.ranks,
                    "only {finished} of them ran the closure to its end; each must reach this call \
                     as the test did, on the thread of the #[test]"
                );
                ensure!(
                    !self.must_fail,
                    "every rank succeeded, but a failure was expected"
                );
            }
        }
        match self
            .must_print
            .iter()
            .find(|text| !outcome.output.contains(text.as_str()))
        {
            Some(text) => bail!("nothing printed {text:?}"),
            None => Ok(()),
        }
    }
}

fn be_rank(rank: impl FnOnce(&Job) -> Result<()>) -> ! {
    // The job is dropped before the process ends, so that the other ranks see an orderly leave.
    let outcome = Job::from_env()
        .map_err(Into::into)
        .and_then(|job| rank(&job));
    if let Err(error) = outcome {
        eprintln!("Error: {error:?}");
        process::exit(1);
    }
    println!("{FINISHED}");
    process::exit(0)
}

/// Whether a rank's line is ours or the test harness's, and not the test's.
fn is_bookkeeping(line: &str) -> bool {
    let text = line.split_once("] ").map_or(line, |(_tag, text)| text);
    ["", "running 1 test", FINISHED].contains(&text)
}
