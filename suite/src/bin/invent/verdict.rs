//! Holds what the ranks did against the model. Nothing here depends on how long they took.

use crate::journal::{Blame, Event};
use crate::model::{self, Expected};
use crate::program::{Ending, Fault, Program};

/// The status of a rank whose fault is to exit.
pub const EXIT_STATUS: u8 = 3;

/// What one run of a program left behind.
pub struct Run {
    pub events: Vec<(usize, Event)>,
    /// Each rank's, unless it was still running at the time limit.
    pub statuses: Vec<Option<u8>>,
    pub outputs: Vec<String>,
    pub launcher_output: String,
}

impl Run {
    pub fn events_of(&self, rank: usize) -> impl Iterator<Item = &Event> + Clone {
        self.events
            .iter()
            .filter(move |it| it.0 == rank)
            .map(|it| &it.1)
    }

    /// Whether a deadline passed before the fault struck, as it does on a machine that is too slow.
    pub fn timed_out_early(&self) -> bool {
        let before = self
            .events
            .iter()
            .take_while(|it| !matches!(it.1, Event::Fault));
        before.filter_map(|it| blame(&it.1)).any(|it| it.is_timeout)
    }
}

fn blame(event: &Event) -> Option<&Blame> {
    match event {
        Event::Error(blame) | Event::Stuck(blame) => Some(blame),
        _ => None,
    }
}

/// All that is wrong with `run`.
pub fn judge(program: &Program, run: &Run) -> Vec<String> {
    let expected = model::run(program);
    let of_rank = |rank| {
        let judge = Judge {
            program,
            expected: &expected,
            run,
            rank,
        };
        let mut wrong = Vec::from_iter(run.events_of(rank).filter_map(|it| judge.event(it)));
        wrong.extend(run.outputs[rank].lines().filter_map(|it| judge.line(it)));
        wrong.extend(judge.ending());
        wrong.into_iter().map(move |it| format!("rank {rank} {it}"))
    };
    (0..program.ranks).flat_map(of_rank).collect()
}

struct Judge<'a> {
    program: &'a Program,
    expected: &'a Expected,
    run: &'a Run,
    rank: usize,
}

impl Judge<'_> {
    fn faulty(&self) -> Option<usize> {
        self.program.fault().map(|(rank, _)| rank)
    }

    /// The rank whose call differs.
    fn odd_rank(&self) -> Option<usize> {
        let odd = self.program.fault().filter(|it| it.1 == Fault::Differ);
        odd.map(|(rank, _)| rank)
    }

    /// This rank then gets CUDA's own errors, which name no rank.
    fn has_gpu_fault(&self) -> bool {
        matches!(self.program.fault(), Some((rank, Fault::Gpu | Fault::GpuThenStall)) if rank == self.rank)
    }

    /// When one thread calls `exit`, CUDA shuts down under the others.
    fn has_outlived_cuda(&self, blame: &Blame) -> bool {
        matches!(self.program.fault(), Some((rank, Fault::Exit | Fault::Quit)) if rank == self.rank)
            && blame.message.contains("CUDA_ERROR_DEINITIALIZED")
    }

    fn event(&self, event: &Event) -> Option<String> {
        match event {
            &Event::Read(step, got) => {
                let right = self.expected.reads[&(step, self.rank)];
                (got != right).then(|| format!("got Ok and {got:?} at step {step}, not {right:?}"))
            }
            Event::WentOn(ranks, sum) => {
                let healthy = self.program.healthy_ranks();
                let right: u32 = healthy.iter().copied().map(model::token).sum();
                (*ranks != healthy || *sum != right)
                    .then(|| format!("went on with {ranks:?} and a sum of {sum}, not {right}"))
            }
            Event::Error(blame) | Event::Stuck(blame) => {
                let is_right = match (blame.culprit, self.odd_rank()) {
                    (None, _) => self.has_gpu_fault() || self.has_outlived_cuda(blame),
                    // Where the sides are equal, both are named and either may be the culprit.
                    (_, Some(rank)) => {
                        blame.is_mismatch && blame.message.contains(&format!("rank {rank} "))
                    }
                    (culprit, None) => culprit == self.faulty(),
                };
                (!is_right).then(|| format!("blamed {:?}: {}", blame.culprit, blame.message))
            }
            Event::Began(_) | Event::Fault | Event::Returned => None,
        }
    }

    /// Judges what the crates and the simulator print.
    fn line(&self, line: &str) -> Option<String> {
        let is_right = if line.starts_with("gpucomm simulator:") {
            // Nothing can revoke NVSHMEM's collectives, so those that differ meet at the release.
            line.contains("mismatched") && self.odd_rank().is_some() && self.program.has_teams()
                // Nothing else ends a failed communicator's kernels there. It has a thread of its own.
                || line.contains("ncclCommAbort blocks until the graphs")
                    && self.faulty().is_some()
                    && !self.program.has_revoke()
        } else if let Some(message) = line.strip_prefix(&format!("gpucomm[{}]", self.rank)) {
            self.faulty()
                .is_some_and(|rank| message.contains(&format!("rank {rank}")))
        } else {
            !line.contains("panicked at") || self.program.fault() == Some((self.rank, Fault::Panic))
        };
        (!is_right && !self.has_gpu_fault()).then(|| format!("printed: {line}"))
    }

    fn ending(&self) -> Option<String> {
        let Some(status) = self.run.statuses[self.rank] else {
            return Some("was still running at the time limit".into());
        };
        let has = |wanted: fn(&Event) -> bool| self.run.events_of(self.rank).any(wanted);
        let events = self.run.events_of(self.rank);
        let times_stuck = events.filter(|it| matches!(it, Event::Stuck(_))).count();
        let is_stuck = times_stuck > 0;
        let has_error = has(|it| matches!(it, Event::Error(_)));
        let has_gone_on = has(|it| matches!(it, Event::WentOn(..)));
        let has_complained = self.run.outputs[self.rank].contains("gpucomm[");
        let problem = match status {
            _ if times_stuck > 1 => "was ended more than once",
            _ if self.faulty() == Some(self.rank) => return None,
            _ if is_stuck && self.program.is_interruptible() => {
                "was ended, and not given the error"
            }
            _ if !has_gone_on && self.must_go_on() => "could not go on",
            0 if !has(|it| matches!(it, Event::Returned)) => "did not run to its end",
            0 if !has_error && self.expected.must_fail.contains(&self.rank) => {
                "was never told of the fault"
            }
            0 => return None,
            1 if self.faulty().is_some() && (has_error || is_stuck || has_complained) => {
                return None;
            }
            _ => "failed",
        };
        Some(format!("{problem}, and has status {status}"))
    }

    fn must_go_on(&self) -> bool {
        match self.program.ending {
            Ending::Survivors => true,
            // Any other end of the faulty rank may fail the whole job, and so every communicator.
            // So may any end of rank 0, which serves the job.
            Ending::Idle => self.program.fault().is_some_and(|(rank, fault)| {
                let end = (fault, self.run.statuses[rank]);
                rank != 0
                    && matches!(
                        end,
                        (Fault::Exit, Some(EXIT_STATUS)) | (Fault::Quit, Some(0))
                    )
            }),
            Ending::Drop | Ending::Wait => false,
        }
    }
}
