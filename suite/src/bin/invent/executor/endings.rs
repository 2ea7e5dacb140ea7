//! What a rank does after its last step, or its first error.

use anyhow::{Context, Result};
use nccl::{Communicator, Sum};

use super::calls::Handle;
use super::{Logged, Rank, setup};
use crate::journal::Event;
use crate::model;
use crate::program::{Ending, Resource, Step, Wait};

impl Rank<'_> {
    /// `outcome` is that of the steps. A rank that has gone on succeeds.
    pub fn end(&self, outcome: Result<(), Logged>) -> Result<(), Logged> {
        let ending = self.program.ending;
        let log = |error| self.log.error(error);
        if ending == Ending::Drop {
            return outcome;
        }
        let outcome = outcome.and_then(|()| self.settle(Wait::Poll).map_err(log));
        let healthy = self.program.healthy_ranks();
        match ending {
            Ending::Idle if healthy.contains(&self.log.rank) => {
                if outcome.is_err() {
                    self.abort_all(0);
                    self.outwait_dropped_work();
                }
                self.go_on_with_idle(healthy).map_err(log)
            }
            Ending::Survivors if healthy.contains(&self.log.rank) => {
                // A rank that did not depend on the faulty one misses it here.
                let _ = outcome.and_then(|()| self.job.barrier().map_err(|it| log(it.into())));
                self.go_on_with_survivors().map_err(log)
            }
            _ => outcome,
        }
    }

    /// Gives up the work of the steps, on the communicators from `first` on.
    fn abort_all(&self, first: usize) {
        *self.in_flight.lock() = None;
        self.routines.iter().for_each(|it| *it.lock() = None);
        self.parents.lock().iter().for_each(Communicator::abort);
        for handle in &self.comms[first..] {
            if let Some(Handle::Nccl(comm)) = &*handle.lock() {
                comm.abort();
            }
        }
    }

    /// A communicator that was dropped early cannot be aborted. Its work may yet fail, and that would
    /// spread to whatever is then in flight.
    fn outwait_dropped_work(&self) {
        let mut steps = self.program.steps.iter();
        if steps.any(|(_, step)| matches!(step, Step::Drop(Resource::Comm(_)))) {
            // Each communicator can bring one more failure.
            let mut settled = self.comms.iter().map(|_| self.settle(Wait::Poll));
            settled.any(|it| it.map_err(|error| self.log.error(error)).is_ok());
        }
    }

    fn go_on_with_idle(&self, ranks: Vec<usize>) -> Result<()> {
        self.sum_tokens(
            self.idle
                .as_ref()
                .context("there is no idle communicator")?,
            ranks,
        )
    }

    fn go_on_with_survivors(&self) -> Result<()> {
        let recovers = self.program.starts_with_world();
        let job = self.job.survivors()?;
        self.abort_all(usize::from(recovers));
        let comm = match self.communicator(0, 0)?.filter(|_| recovers) {
            Some(world) => world.recover(&job)?,
            None => Communicator::connect_with(
                &job,
                &self.streams[0],
                &setup::config(self.program, "survivors"),
            )?,
        };
        self.sum_tokens(&comm, job.original_ranks().into())
    }

    fn sum_tokens(&self, comm: &Communicator, ranks: Vec<usize>) -> Result<()> {
        let stream = comm.stream().context().new_stream()?;
        let (comm, mut sum) = (
            comm.with_stream(&stream)?,
            stream.clone_htod(&[model::token(self.log.rank)])?,
        );
        comm.all_reduce_in_place(&mut sum, Sum)?;
        comm.synchronize()?;
        self.log
            .add(Event::WentOn(ranks, stream.clone_dtoh(&sum)?[0]));
        Ok(())
    }
}
