//! The steps of a program.

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, DevicePtr};
use futures_lite::future::block_on;
use nccl::{Buckets, Graph, Sum};

use super::buffers::{Access, Buffer, with_type};
use super::calls::Handle;
use super::{Rank, setup};
use crate::journal::{Digest, Event};
use crate::program::{Call, Fault, Resource, Routine, Step, Wait};

/// A routine that has run before.
pub enum Prepared {
    Graph(Graph),
    Foreign(CudaGraph),
    Buckets(Box<Buckets<u32>>),
}

// SAFETY: a graph may be used from any thread, one at a time.
unsafe impl Send for Prepared {}

impl Rank<'_> {
    pub fn step(&self, index: usize) -> Result<()> {
        let step = &self.program.steps[index].1;
        if let (Step::Call(call), Some((_, Step::Fault(rank, Fault::Differ)))) =
            (step, self.program.steps[..index].last())
            && *rank == self.log.rank
        {
            self.prepare(&call.differing())?;
            return self.call(&call.differing());
        }
        let calls = self.program.calls(step);
        calls.iter().try_for_each(|call| self.prepare(call))?;
        match *step {
            Step::Call(ref call) => self.call(call)?,
            Step::Group(_) => {
                if let Some(comm) = self.first_communicator(&calls)? {
                    comm.group(self.bind_group(&calls)?.recorder()?)?;
                }
            }
            Step::Start(ref call) => self.start(call)?,
            Step::Finish(way) => self.finish(way)?,
            Step::Run(routine) => self.run_routine(routine)?,
            Step::Copy { stream, from, to } => self.copy(stream, from, to)?,
            Step::Read {
                stream,
                buffer,
                wait,
            } => {
                let values = self.read(stream, buffer, wait)?;
                self.log.add(Event::Read(index, Digest::of(&values)));
            }
            Step::Settle(wait) => self.settle(wait)?,
            Step::Split(comm) => self.split(comm)?,
            Step::Drop(resource) => self.drop_early(resource)?,
            Step::Pause { ref ranks, millis } if ranks.contains(&self.log.rank) => {
                thread::sleep(Duration::from_millis(millis));
            }
            Step::Fault(rank, fault) if rank == self.log.rank => self.strike(fault)?,
            Step::Pause { .. } | Step::Fault(..) => {}
        }
        Ok(())
    }

    fn run_routine(&self, index: usize) -> Result<()> {
        let (routine, prepared) = (
            &self.program.routines[index],
            &mut *self.routines[index].lock(),
        );
        if prepared.is_none() {
            *prepared = self.prepare_routine(routine)?;
        }
        match (prepared, routine) {
            (Some(Prepared::Graph(graph)), _) => graph.launch()?,
            // A framework must itself order its replays against its other streams.
            (Some(Prepared::Foreign(graph)), &Routine::Foreign { stream, .. }) => {
                let own = &self.streams[stream];
                self.streams.iter().try_for_each(|other| own.join(other))?;
                graph.launch()?;
                self.streams.iter().try_for_each(|other| other.join(own))?;
            }
            (
                Some(Prepared::Buckets(buckets)),
                Routine::Buckets {
                    buffers,
                    one_by_one,
                    ..
                },
            ) => {
                let mut slots = Vec::from_iter(buffers.iter().map(|&it| self.buffers[it].lock()));
                let mut tensors: Vec<_> = slots
                    .iter_mut()
                    .map(|it| it.buffer())
                    .collect::<Result<_>>()?;
                if *one_by_one {
                    (0..)
                        .zip(&tensors)
                        .try_for_each(|(index, it)| buckets.pack(index, it))?;
                    buckets.finish()?;
                    (0..)
                        .zip(&mut tensors)
                        .try_for_each(|(index, it)| buckets.unpack(index, it))?;
                } else {
                    buckets.all_reduce(&mut tensors)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives `None` if this rank takes no part.
    fn prepare_routine(&self, routine: &Routine) -> Result<Option<Prepared>> {
        if let Routine::Foreign { stream, calls } = routine {
            return Ok(self.capture(*stream, calls)?.map(Prepared::Foreign));
        }
        let Some(comm) = self.first_communicator(&routine.calls())? else {
            return Ok(None);
        };
        Ok(Some(match routine {
            Routine::Foreign { .. } => unreachable!("it needs no communicator"),
            Routine::Graph { groups, .. } => {
                const VALID: &str = "a graph is captured while its buffers and communicators exist";
                Prepared::Graph(comm.capture(|capture| {
                    groups.iter().try_for_each(|calls| {
                        capture.step(
                            self.bind_group(calls)
                                .expect(VALID)
                                .recorder()
                                .expect(VALID),
                        )
                    })
                })?)
            }
            Routine::Buckets {
                buffers,
                per_bucket,
                ..
            } => {
                let lengths = vec![self.program.len; buffers.len()];
                let bytes = per_bucket * self.program.len * size_of::<u32>();
                Prepared::Buckets(Buckets::with_bucket_size(&comm, &lengths, Sum, bytes)?.into())
            }
        }))
    }

    fn capture(&self, stream: usize, calls: &[Call]) -> Result<Option<CudaGraph>> {
        let stream = &self.streams[stream];
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let outcome = calls.iter().try_for_each(|call| self.call(call));
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags);
        outcome.and_then(|()| Ok(graph?))
    }

    fn copy(&self, stream: usize, from: usize, to: usize) -> Result<()> {
        let stream = &self.streams[stream];
        let (mut from, mut to) = (self.buffers[from].lock(), self.buffers[to].lock());
        from.prepare(Access::CudarcRead, stream)?;
        to.prepare(Access::Write, stream)?;
        let (from, to) = (&*from.buffer()?, to.buffer()?);
        Ok(with_type!(from, from => with_type!(to, to => stream.memcpy_dtod(from, to)))?)
    }

    fn read(&self, index: usize, buffer: usize, wait: Wait) -> Result<Vec<u32>> {
        let (stream, mut slot) = (&self.streams[index], self.buffers[buffer].lock());
        slot.prepare(Access::CudarcRead, stream)?;
        let buffer = &*slot.buffer()?;
        if wait != Wait::CudarcCopy {
            // This has the stream wait for the last write, so that the copy itself need not block.
            with_type!(buffer, it => drop(it.device_ptr(stream)));
            self.wait(index, wait)?;
        }
        Ok(with_type!(buffer, it => stream.clone_dtoh(it))?)
    }

    pub fn settle(&self, wait: Wait) -> Result<()> {
        (0..self.streams.len()).try_for_each(|stream| self.wait(stream, wait))?;
        self.buffers.iter().for_each(|slot| slot.lock().settle());
        Ok(())
    }

    fn wait(&self, index: usize, wait: Wait) -> Result<()> {
        let stream = &self.streams[index];
        match wait {
            Wait::Synchronize(comm) => match self.handle(comm, index)? {
                Some(Handle::Nccl(comm)) => comm.synchronize()?,
                Some(Handle::Team(team)) => team.world().synchronize(stream)?,
                None => self.wait(index, Wait::Poll)?,
            },
            Wait::Await(comm) => match self.handle(comm, index)? {
                Some(Handle::Nccl(comm)) => block_on(comm.completion()?.into_future())?,
                Some(Handle::Team(team)) => {
                    let work = team.world().overlap(stream, (), |_, ()| Ok(()));
                    let waited = work.and_then(|it| block_on(it.into_future()));
                    waited.map_err(nvshmem::Error::from)?;
                }
                None => self.wait(index, Wait::Poll)?,
            },
            Wait::Poll => {
                let end = stream.record_event(None)?;
                while !end.try_is_complete()? {
                    self.job.check()?;
                    thread::sleep(Duration::from_millis(4));
                }
            }
            Wait::CudarcSynchronize | Wait::CudarcCopy => stream.synchronize()?,
        }
        Ok(())
    }

    /// Keeps the parent, since its end would wait for the whole GPU.
    fn split(&self, index: usize) -> Result<()> {
        let handle = &mut *self.comms[index].lock();
        if let Some(Handle::Nccl(parent)) = handle {
            let config = setup::config(self.program, &format!("{}'", parent.name()));
            let child = parent.split(Some(0), parent.rank(), &config)?;
            self.parents.lock().push(parent.clone());
            *handle = child.map(Handle::Nccl);
        }
        Ok(())
    }

    fn drop_early(&self, resource: Resource) -> Result<()> {
        match resource {
            Resource::Comm(index) => *self.comms[index].lock() = None,
            Resource::Routine(index) => *self.routines[index].lock() = None,
            Resource::Buffer(index) => {
                let home = &self.streams[self.program.buffers[index].1];
                self.buffers[index]
                    .lock()
                    .drop_buffer(home, self.program.len)?;
            }
            Resource::Stream(_) => bail!("a stream cannot be dropped, since buffers keep it"),
        }
        Ok(())
    }
}
