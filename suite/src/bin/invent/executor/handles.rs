//! A call on a side stream, whose handle has its buffers until a later step.

use anyhow::{Context, Result};
use cudarc::driver::CudaStream;
use futures_lite::future::{block_on, poll_once};
use gpucomm_bootstrap::backend::LibraryError;
use gpucomm_bootstrap::{Work, WorkError};

use super::Rank;
use super::buffers::Buffer;
use super::calls::{Handle, call_nccl, call_team};
use crate::program::{Call, Finish};

/// The destination, and the source unless the call is in place.
type Owned = Vec<Box<Buffer>>;

pub enum InFlight {
    Nccl(Call, nccl::Work<Owned>),
    /// It only borrows its buffers, which is the other way to use a handle.
    Team(Call, nvshmem::Work<()>),
}

impl Rank<'_> {
    pub fn start(&self, call: &Call) -> Result<()> {
        *self.in_flight.lock() = match self.handle(call.comm, call.stream)? {
            Some(Handle::Nccl(comm)) => {
                let place = self.place(call).context("this rank is no member")?;
                let take = |index: usize| self.buffers[index].lock().buffer.take().map(Box::new);
                let owned = Vec::from_iter([call.to, call.from].into_iter().filter_map(take));
                let work = comm.overlap(owned, |side, mut lent| {
                    let (to, from) = lent.split_first_mut().expect("the buffers exist");
                    call_nccl(side, (call.op, place, from.first(), to))
                });
                Some(InFlight::Nccl(*call, work.map_err(nccl::Error::from)?))
            }
            Some(Handle::Team(team)) => {
                let (mut bound, mut outcome) = (self.bind(call)?, Ok(()));
                let work = team
                    .world()
                    .overlap(&self.streams[call.stream], (), |side, ()| {
                        outcome = bound.operands().and_then(|it| call_team(&team, side, it));
                        Ok(())
                    });
                outcome?;
                Some(InFlight::Team(*call, work.map_err(nvshmem::Error::from)?))
            }
            None => None,
        };
        Ok(())
    }

    pub fn finish(&self, way: Finish) -> Result<()> {
        let in_flight = self.in_flight.lock().take();
        match in_flight {
            Some(InFlight::Nccl(call, work)) => {
                let owned =
                    end(work, way, &self.streams[call.stream]).map_err(nccl::Error::from)?;
                for (index, buffer) in [call.to, call.from]
                    .into_iter()
                    .zip(owned.unwrap_or_default())
                {
                    self.buffers[index].lock().buffer = Some(*buffer);
                }
            }
            Some(InFlight::Team(call, work)) => {
                end(work, way, &self.streams[call.stream]).map_err(nvshmem::Error::from)?;
            }
            None => {}
        }
        Ok(())
    }
}

fn end<B: Send + 'static, E: LibraryError + Send>(
    work: Work<B, E>,
    way: Finish,
    stream: &CudaStream,
) -> Result<Option<B>, WorkError<B, E>> {
    match way {
        Finish::Join => work.join(stream).map(Some),
        Finish::Wait => work.wait().map(Some),
        Finish::Await => block_on(work.into_future()).map(Some),
        Finish::Cancel => block_on(poll_once(work.into_future())).transpose(),
    }
}
