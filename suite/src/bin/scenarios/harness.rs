//! Runs scenarios in step on all ranks, and counts them.

use std::fmt::{self, Debug, Display};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use gpucomm_bootstrap::Job;

/// The lengths that every data-moving operation is tried with: none, one, odd and large.
pub const SIZES: [usize; 4] = [0, 1, 37, 70_001];

/// The error of a scenario that cannot run here. Every rank must reach the same decision.
#[derive(Debug)]
struct Skipped(String);

impl Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skipped {}

/// Ends a scenario, or a whole section, as skipped.
pub fn skip<T>(reason: impl Display) -> Result<T> {
    Err(Skipped(reason.to_string()).into())
}

/// Whether the libraries are the simulator's.
pub fn is_simulated() -> bool {
    std::env::var_os("GPUCOMM_SIMULATED").is_some()
}

/// Fails at the first element that differs.
pub fn expect_equal<T: PartialEq + Debug>(got: &[T], want: &[T]) -> Result<()> {
    ensure!(
        got.len() == want.len(),
        "got {} elements, want {}",
        got.len(),
        want.len()
    );
    match got.iter().zip(want).position(|(got, want)| got != want) {
        Some(at) => bail!(
            "element {at} of {} is {:?}, want {:?}",
            got.len(),
            got[at],
            want[at]
        ),
        None => Ok(()),
    }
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
            self.count(&name, run());
        }
    }

    fn count(&mut self, name: &str, result: Result<()>) {
        let rank = self.job.rank();
        let failure = result.as_ref().err().filter(|error| !error.is::<Skipped>());
        if let Some(error) = failure {
            eprintln!("FAILED {name} on rank {rank}: {error:#}");
        }
        let verdicts = self.job.all_gather(&[u8::from(failure.is_some())]);
        if let Err(error) = &verdicts {
            eprintln!("FAILED {name} on rank {rank}: {error}");
            std::process::exit(1);
        }
        if verdicts.iter().flatten().any(|verdict| verdict != &[0]) {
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
        let Self {
            passed,
            failed,
            skipped,
            ..
        } = self;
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
