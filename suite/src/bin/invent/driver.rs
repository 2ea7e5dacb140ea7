//! Runs one program through `gpucomm run`, and words the result.

use std::env;
use std::fmt::Write;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use nccl::Version;

use crate::journal::{Event, Journal, KEEPER};
use crate::program::{Gpus, Program};
use crate::verdict::{self, Run};

/// How often a stall's deadline is doubled on a machine that is too slow for it.
const MOST_RETRIES: usize = 2;

/// Ranks that share a GPU use sockets with an older NCCL, whatever the program asks for.
const PEER_TRANSPORT: Version = Version::new(2, 30, 3);

#[derive(clap::Args)]
pub struct Driver {
    /// Run on the simulator
    #[arg(long)]
    pub simulate: bool,

    /// Invent programs for ranks that share one GPU, and run them on it unless they are simulated
    #[arg(long)]
    pub share_gpu: bool,

    /// The deadline of a program that stalls. All others must end without one
    #[arg(long, value_name = "SECONDS", default_value_t = 3.0)]
    deadline: f32,

    /// How long a rank that cannot be given the error may stay stuck
    #[arg(long, value_name = "SECONDS", default_value_t = 1.0)]
    grace: f32,

    /// The time in which each program must end
    #[arg(long, value_name = "SECONDS", default_value_t = 120.0)]
    limit: f32,
}

pub struct Report {
    pub has_passed: bool,
    /// One line, and after a failure all that is known.
    pub text: String,
}

impl Driver {
    pub fn uses_mps(&self, program: &Program) -> bool {
        !self.simulate && program.machine.gpus == Gpus::SharedWithMps
    }

    pub fn check(&self, name: &str, program: &Program) -> Result<Report> {
        let start = Instant::now();
        let mut deadline = if program.stalls() {
            self.deadline
        } else {
            10.0 * self.limit
        };
        let (mut run, mut retries) = (self.run(program, deadline)?, 0);
        while run.timed_out_early() && retries < MOST_RETRIES {
            (deadline, retries) = (2.0 * deadline, retries + 1);
            run = self.run(program, deadline)?;
        }
        let wrong = verdict::judge(program, &run);
        let word = if wrong.is_empty() { "ok" } else { "FAILED" };
        let mut text = format!(
            "{word}: {name} in {:.1?}: {}",
            start.elapsed(),
            self.summary(program, &run)
        );
        if retries > 0 {
            write!(text, "; run again with a deadline of {deadline} s")?;
        }
        if !wrong.is_empty() {
            let details = details(program, &run, &wrong)?;
            details
                .lines()
                .try_for_each(|line| write!(text, "\n    {line}"))?;
        }
        Ok(Report {
            has_passed: wrong.is_empty(),
            text,
        })
    }

    fn run(&self, program: &Program, deadline: f32) -> Result<Run> {
        let (folder, this) = (tempfile::tempdir()?, env::current_exe()?);
        let journal = Journal::open(folder.path())?;
        journal.set_program(program)?;

        let mut command = Command::new(this.with_file_name("gpucomm"));
        command.args([
            "run",
            "-n",
            &program.ranks.to_string(),
            "--timeout",
            &self.limit.to_string(),
        ]);
        self.choose_machine(program, &mut command);
        let launcher = command
            .args(["--", "sh", "-c", KEEPER])
            .args([folder.path(), &this, "--rank-of".as_ref(), folder.path()])
            .env("GPUCOMM_TIMEOUT", deadline.to_string())
            .env("GPUCOMM_GRACE", self.grace.to_string())
            .env("GPUCOMM_CHECK", u8::from(program.checked).to_string())
            .env("RUST_BACKTRACE", "0")
            .stdin(Stdio::null())
            .output()
            .context("cannot run `gpucomm`, which must lie beside this program")?;
        Ok(Run {
            events: journal.events()?,
            statuses: (0..program.ranks).map(|it| journal.status(it)).collect(),
            outputs: (0..program.ranks).map(|it| journal.output(it)).collect(),
            launcher_output: String::from_utf8_lossy(&launcher.stderr).into(),
        })
    }

    fn choose_machine(&self, program: &Program, command: &mut Command) {
        let machine = &program.machine;
        if !self.simulate {
            command.arg("--share-gpu");
            command.args((!self.uses_mps(program)).then_some("--no-mps"));
            command.args(machine.sockets.then_some("--sockets"));
            // Each of NCCL's channels costs time and memory, of which many jobs on one GPU are short.
            command.env("NCCL_MAX_CTAS", "2");
            command.env("NCCL_SET_STACK_SIZE", "1");
            return;
        }
        let (major, minor, patch) = machine.nccl;
        let mode = match machine.gpus {
            Gpus::Local => "local",
            Gpus::Multicast => "multicast",
            Gpus::Remote => "remote",
            Gpus::SharedWithMps => "mps",
            Gpus::SharedWithoutMps => "shared-gpu",
        };
        command
            .arg("--simulate")
            .env("GPUCOMM_SIM_NCCL", format!("{major}.{minor}.{patch}"))
            .env("GPUCOMM_SIM_NVSHMEM_MODE", mode)
            .env("GPUCOMM_SIM_DELAY_MS", machine.delay_ms.to_string());
    }

    fn summary(&self, program: &Program, run: &Run) -> String {
        let count =
            |wanted: fn(&Event) -> bool| run.events.iter().filter(|it| wanted(&it.1)).count();
        let fault = program.fault();
        let fault = fault.map_or("no fault".into(), |(rank, it)| {
            format!("{it:?} of rank {rank}")
        });
        let transport = match program.machine.sockets {
            _ if self.simulate => "simulated",
            false if nccl::version().is_ok_and(|it| it >= PEER_TRANSPORT) => "peer",
            _ => "sockets",
        };
        format!(
            "{} ranks, {transport}, {:?}, {} steps, {fault}, {:?}; {} reads, {} errors, {} stuck, {} went on",
            program.ranks,
            program.machine.gpus,
            program.steps.len(),
            program.ending,
            count(|it| matches!(it, Event::Read(..))),
            count(|it| matches!(it, Event::Error(_))),
            count(|it| matches!(it, Event::Stuck(_))),
            count(|it| matches!(it, Event::WentOn(..))),
        )
    }
}

fn details(program: &Program, run: &Run, wrong: &[String]) -> Result<String> {
    let mut text = format!("{}\n\nWhat happened, in order:\n", wrong.join("\n"));
    for (rank, event) in &run.events {
        if !matches!(event, Event::Began(_) | Event::Read(..)) {
            writeln!(text, "rank {rank}: {event:?}")?;
        }
    }
    for rank in 0..program.ranks {
        let began = run.events_of(rank).filter_map(|event| match event {
            Event::Began(step) => Some(step),
            _ => None,
        });
        let (began, status) = (Vec::from_iter(began), run.statuses[rank]);
        writeln!(
            text,
            "rank {rank} has status {status:?}, and began steps {began:?}"
        )?;
        text += &run.outputs[rank];
    }
    text += &run.launcher_output;
    writeln!(
        text,
        "\nTo run it again, give the seed, or a file with this program:\n{program}"
    )?;
    Ok(text)
}
