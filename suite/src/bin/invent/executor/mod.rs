//! One rank's run of a program, through the crates under test.

mod buffers;
mod calls;
mod endings;
mod faults;
mod handles;
mod setup;
mod steps;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Error, Result};
use cudarc::driver::CudaStream;
use nccl::{Communicator, Job, process};
use parking_lot::Mutex;

use crate::journal::{Blame, Event, Journal};
use crate::program::{Program, Routine};
use buffers::Slot;
use calls::Handle;
use faults::Trap;
use handles::InFlight;
use steps::Prepared;

/// The fields are dropped in this order. No two threads ever want the same lock.
struct Rank<'a> {
    program: &'a Program,
    log: &'a Log,
    in_flight: Mutex<Option<InFlight>>,
    routines: Vec<Mutex<Option<Prepared>>>,
    buffers: Vec<Mutex<Slot>>,
    /// Absent where this rank is no member, or has dropped it.
    comms: Vec<Mutex<Option<Handle>>>,
    /// The communicators that have been split.
    parents: Mutex<Vec<Communicator>>,
    idle: Option<Communicator>,
    trap: Option<Trap>,
    streams: Vec<Arc<CudaStream>>,
    job: Job,
}

/// This rank's side of the journal.
struct Log {
    journal: Journal,
    rank: usize,
}

/// Stands for an error that is in the journal.
struct Logged;

impl Log {
    fn add(&self, event: Event) {
        self.journal.add(self.rank, event);
    }

    fn error(&self, error: Error) -> Logged {
        if !error.is::<faults::OwnError>() {
            self.add(Event::Error(blame(&error)));
        }
        Logged
    }
}

fn blame(error: &Error) -> Blame {
    let of_job = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(nccl::Error::Job(error)), _) | (_, Some(nvshmem::Error::Job(error))) => Some(error),
        _ => error.downcast_ref(),
    };
    Blame {
        culprit: of_job.and_then(gpucomm_bootstrap::Error::culprit),
        is_timeout: matches!(
            of_job,
            Some(
                gpucomm_bootstrap::Error::Timeout { .. }
                    | gpucomm_bootstrap::Error::Rendezvous { .. }
            )
        ),
        is_mismatch: matches!(of_job, Some(gpucomm_bootstrap::Error::Mismatch { .. })),
        message: format!("{error:#}"),
    }
}

pub fn be_rank(folder: &Path) -> Result<ExitCode> {
    let (journal, rank) = (Journal::open(folder)?, env::var("GPUCOMM_RANK")?.parse()?);
    let (program, log) = (journal.program()?, Arc::new(Log { journal, rank }));
    if program.is_interruptible() && program.healthy_ranks().contains(&rank) {
        // It must get the error from a call, however slow the machine is.
        process::set_grace(Duration::from_secs(3600));
    }
    let stuck = log.clone();
    process::on_stuck(move |error| stuck.add(Event::Stuck(blame(&error.clone().into()))));

    let rank = Rank::set_up(&program, &log).map_err(|error| log.error(error));
    let outcome = rank.and_then(|rank| rank.end(rank.run_phases()));
    log.add(Event::Returned);
    Ok(ExitCode::from(u8::from(outcome.is_err())))
}

impl Rank<'_> {
    /// Each thread stops at its first error, and no later phase begins.
    fn run_phases(&self) -> Result<(), Logged> {
        self.program.phases().iter().try_for_each(|phase| {
            let threads = BTreeSet::from_iter(phase.iter().map(|&it| self.program.steps[it].0));
            if threads.contains(&0) {
                return self.run_thread(phase, 0);
            }
            thread::scope(|scope| {
                let spawn = |thread| scope.spawn(move || self.run_thread(phase, thread));
                let threads = Vec::from_iter(threads.into_iter().map(spawn));
                let watched = self.watch_graphs(|| threads.iter().all(|it| it.is_finished()));
                let outcomes = Vec::from_iter(threads.into_iter().map(|it| it.join()));
                let unwind = |panic| std::panic::resume_unwind(panic);
                let outcomes = outcomes.into_iter().map(|it| it.unwrap_or_else(unwind));
                outcomes.fold(watched, Result::and)
            })
        })
    }

    /// A graph of cudarc's is this thread's work in flight, so nothing is released until it has been told.
    fn watch_graphs(&self, is_over: impl Fn() -> bool) -> Result<(), Logged> {
        let is_foreign = |it: &Routine| matches!(it, Routine::Foreign { .. });
        while self.program.routines.iter().any(is_foreign) && !is_over() {
            (self.job.check()).map_err(|error| self.log.error(error.into()))?;
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn run_thread(&self, phase: &[usize], thread: usize) -> Result<(), Logged> {
        let mut steps = phase
            .iter()
            .filter(|&&it| self.program.steps[it].0 == thread);
        steps.try_for_each(|&index| {
            self.log.add(Event::Began(index));
            self.step(index).map_err(|error| self.log.error(error))
        })
    }
}
