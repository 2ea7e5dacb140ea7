//! Ranks as processes. The test binary starts itself, to run one closure of the current test.

use std::{
    env,
    ffi::OsString,
    fs::File,
    os::unix::fs::FileExt,
    process::{self, Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use gpucomm_bootstrap::LocalLaunch;

use super::{PATIENT, assert_contains};

const IN_RANK: &str = "GPUCOMM_TEST_IN_RANK";

pub struct Program(Vec<OsString>);

impl Program {
    /// In a rank, runs `main` and exits. It must therefore come first in its test.
    pub fn new(main: impl FnOnce()) -> Self {
        if env::var_os(IN_RANK).is_some() {
            main();
            process::exit(0);
        }
        let test = thread::current().name().unwrap().to_owned();
        let mut words = vec![
            "env".into(),
            format!("{IN_RANK}=1").into(),
            "RUST_BACKTRACE=0".into(),
        ];
        words.push(env::current_exe().unwrap().into());
        words.extend([&test, "--exact", "--include-ignored", "--nocapture", "-q"].map(Into::into));
        Self(words)
    }

    /// The program as a command of its own.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]);
        command
    }

    /// Starts it as the last arguments of a launcher.
    pub fn start_under(&self, launcher: &mut Command) -> Running {
        Running::start(launcher.args(&self.0))
    }

    pub fn run_under(&self, launcher: &mut Command) -> Outcome {
        self.start_under(launcher).finish()
    }

    /// Runs ranks with no help from a launcher: nothing ends them when one fails.
    pub fn run(&self, size: usize, variables: &[(&str, &str)]) -> Vec<Outcome> {
        let ranks = self.start(size, variables);
        ranks.into_iter().map(Running::finish).collect()
    }

    pub fn start(&self, size: usize, variables: &[(&str, &str)]) -> Vec<Running> {
        let launch = Arc::new(LocalLaunch::new(size).unwrap());
        let start = |rank| {
            let mut command = self.command();
            command.env("GPUCOMM_TIMEOUT", PATIENT.as_secs().to_string());
            launch.configure(rank, command.envs(variables.iter().copied()));
            let mut running = Running::start(&mut command);
            running._launch = Some(Arc::clone(&launch));
            running
        };
        (0..size).map(start).collect()
    }
}

/// A process that is ended if the test gives up on it.
pub struct Running {
    child: Child,
    output: File,
    _launch: Option<Arc<LocalLaunch>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = tempfile::tempfile().unwrap();
        if !command.get_envs().any(|(name, _)| name == "HOME") {
            // Ranks may make a secret there.
            command.env("HOME", env!("CARGO_TARGET_TMPDIR"));
        }
        command.stdin(Stdio::null());
        command
            .stdout(output.try_clone().unwrap())
            .stderr(output.try_clone().unwrap());
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self {
            child,
            output,
            _launch: None,
        }
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: sending a signal has no preconditions.
        unsafe { libc::kill(self.child.id() as i32, signal) };
    }

    pub fn await_output(&self, text: &str) {
        let started = Instant::now();
        while !self.output().contains(text) && started.elapsed() < 2 * PATIENT {
            thread::sleep(Duration::from_millis(10));
        }
        assert_contains(self.output(), text);
    }

    fn output(&self) -> String {
        let mut bytes = vec![0; self.output.metadata().unwrap().len() as usize];
        self.output.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn finish(mut self) -> Outcome {
        let deadline = Instant::now() + Duration::from_secs(90);
        let mut status = self.child.try_wait().unwrap();
        while status.is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
            status = self.child.try_wait().unwrap();
        }
        let output = self.output();
        Outcome {
            status: status.unwrap_or_else(|| panic!("it hangs:\n{output}")),
            output,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub output: String,
}

impl Outcome {
    #[track_caller]
    pub fn assert_success(&self) {
        assert!(self.status.success(), "{}:\n{}", self.status, self.output);
    }

    /// It succeeded, and no failure was announced.
    #[track_caller]
    pub fn assert_healthy(&self) {
        self.assert_success();
        assert!(!self.output.contains("gpucomm["), "{}", self.output);
    }

    #[track_caller]
    pub fn assert_failure(&self, message: &str) {
        assert!(!self.status.success(), "it succeeded:\n{}", self.output);
        assert_contains(&self.output, message);
    }

    /// Checks the output of [`tour`](super::tour), for hosts with these numbers of ranks.
    #[track_caller]
    pub fn assert_toured(&self, launcher: &str, hosts: &[usize]) {
        self.assert_healthy();
        let size: usize = hosts.iter().sum();
        let places = hosts
            .iter()
            .flat_map(|&count| (0..count).map(move |index| (index, count)));
        for (rank, (index, count)) in places.enumerate() {
            assert_contains(
                &self.output,
                &format!("{launcher} {rank}/{size} local {index}/{count} done"),
            );
        }
    }
}

/// Waits for all the ranks, each of which must have ended well and without a complaint.
pub fn assert_healthy(ranks: impl IntoIterator<Item = Running>) {
    let outcomes = Vec::from_iter(ranks.into_iter().map(Running::finish));
    outcomes.iter().for_each(Outcome::assert_healthy);
}
