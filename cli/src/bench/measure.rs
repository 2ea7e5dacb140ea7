//! Timing one operation at one size.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use cudarc::driver::CudaStream;
use gpucomm_bootstrap::Job;
use gpucomm_peer::Peer;
use nccl::{Communicator, Group, Shared};
use nvshmem::World;

use super::operation::{Operation, input};

/// The calls in a graph.
const STEPS: u32 = 20;

pub(super) struct Bench {
    job: Job,
    stream: Arc<CudaStream>,
    /// Each library starts when an operation first needs it.
    comm: Option<Communicator>,
    peer: Option<Peer>,
    world: Option<World>,
    replays: bool,
    warmup: u32,
    iterations: u32,
}

impl Bench {
    pub(super) fn new(job: &Job, warmup: u32, iterations: u32, replays: bool) -> Result<Self> {
        let stream = job.device()?.new_stream()?;
        Ok(Self {
            job: job.clone(),
            stream,
            comm: None,
            peer: None,
            world: None,
            replays,
            warmup,
            iterations,
        })
    }

    /// Starts the operation's library. Returns why the operation cannot run, if so.
    pub(super) fn prepare(&mut self, operation: Operation) -> Result<Option<String>> {
        let load_error = match operation.uses_nvshmem() {
            true => nvshmem_sys::load().err(),
            false => nccl_sys::load().err(),
        };
        let load_error = load_error.map(|it| format!("{it}\n")).unwrap_or_default();
        let errors = self.job.all_gather(load_error.as_bytes())?.concat();
        if let Some(line) = String::from_utf8_lossy(&errors).lines().next() {
            return Ok(Some(line.to_owned()));
        }
        if !operation.uses_nvshmem() {
            let comm = self.comm.take();
            let comm = comm.map_or_else(|| Communicator::connect(&self.job, &self.stream), Ok)?;
            let comm = self.comm.insert(comm);
            if operation.uses_peer() && self.peer.is_none() {
                self.peer = Some(Peer::new(comm)?);
            }
            return Ok(None);
        }
        let world = self
            .world
            .take()
            .map_or_else(|| World::init(&self.job), Ok)?;
        let is_collective = !matches!(operation, Operation::Put | Operation::Get);
        let is_refused = self.world.insert(world).is_limited() && is_collective;
        Ok(is_refused.then(|| "the PEs share a GPU without MPS".into()))
    }

    /// Why the peer's operations go to NCCL, if they all do.
    pub(super) fn peer_fallback(&self) -> Option<String> {
        let route = |peer: &Peer| {
            peer.route(
                gpucomm_peer::Operation::AllReduce,
                nccl::DataType::F32,
                1,
                false,
            )
        };
        let choice = self.peer.as_ref().map(route)?;
        (choice.route == gpucomm_peer::Route::Nccl).then_some(choice.reason)
    }

    /// The mean seconds of a call over all ranks, and their total of wrong elements.
    pub(super) fn measure(&self, operation: Operation, part: usize) -> Result<(f64, u64)> {
        let (rank, ranks) = (self.job.rank(), self.job.size());
        let (src_len, dst_len) = operation.lengths(part, ranks);
        let free = self.stream.context().mem_get_info()?.0;
        if (src_len + dst_len) * size_of::<f32>() > free {
            bail!("the GPU has only {free} bytes free; lower --max-bytes");
        }
        let src: Vec<_> = (0..src_len).map(|at| input(rank, at)).collect();
        let (seconds, dst) = match operation.uses_nvshmem() {
            true => self.with_nvshmem(operation, &src, dst_len)?,
            false => self.with_nccl(operation, &src, dst_len)?,
        };
        let is_wrong =
            |&(at, &got): &(usize, &f32)| got != operation.expected(part, rank, ranks, at);
        let wrong = dst.iter().enumerate().filter(is_wrong).count() as u64;

        let mut totals = (0.0, 0);
        for theirs in self
            .job
            .all_gather(&serde_json::to_vec(&(seconds, wrong))?)?
        {
            let (seconds, wrong): (f64, u64) = serde_json::from_slice(&theirs)?;
            totals = (totals.0 + seconds / ranks as f64, totals.1 + wrong);
        }
        Ok(totals)
    }

    fn time(
        &self,
        mut call: impl FnMut() -> Result<()>,
        wait: impl Fn() -> Result<()>,
    ) -> Result<f64> {
        (0..self.warmup).try_for_each(|_| call())?;
        wait()?;
        self.job.barrier()?;
        let start = Instant::now();
        (0..self.iterations).try_for_each(|_| call())?;
        wait()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(self.iterations))
    }

    fn with_nccl(
        &self,
        operation: Operation,
        src: &[f32],
        dst_len: usize,
    ) -> Result<(f64, Vec<f32>)> {
        let comm = self.comm.as_ref().context("NCCL has not been started")?;
        let peer = self.peer.as_ref().filter(|_| operation.uses_peer());
        let (comm, ranks) = (peer.map_or(comm, |peer| peer), comm.size());
        let alloc = |len| match peer.filter(|_| operation == Operation::PeerAllReduceOwn) {
            Some(peer) => peer.alloc(len),
            None => Ok(Shared::new(self.stream.alloc_zeros(len)?)),
        };
        let (values, mut src, mut dst) = (src, alloc(src.len())?, alloc(dst_len)?);
        self.stream.memcpy_htod(values, &mut src)?;
        let wait = || Ok(comm.synchronize()?);
        let seconds = if let Some(peer) = peer.filter(|_| operation == Operation::PeerDispatch) {
            let counts = self.stream.clone_htod(&vec![1; ranks])?;
            let (mut arrived, width) = (self.stream.alloc_zeros(ranks)?, dst_len / ranks);
            self.time(
                || Ok(peer.dispatch(&src, &counts, &mut dst, &mut arrived, width)?),
                wait,
            )?
        } else if self.replays {
            let mut graph = comm.capture(|capture| {
                (0..STEPS).try_for_each(|_| {
                    capture.step(|it| record(it, comm, operation, &src, &mut dst))
                })
            })?;
            self.time(|| Ok(graph.launch()?), wait)? / f64::from(STEPS)
        } else {
            self.time(
                || Ok(comm.group(|it| record(it, comm, operation, &src, &mut dst))?),
                wait,
            )?
        };
        Ok((seconds, self.stream.clone_dtoh(&dst)?))
    }

    fn with_nvshmem(
        &self,
        operation: Operation,
        values: &[f32],
        dst_len: usize,
    ) -> Result<(f64, Vec<f32>)> {
        let world = self
            .world
            .as_ref()
            .context("NVSHMEM has not been started")?;
        let (stream, team) = (&self.stream, world.team());
        let next = (world.my_pe() + 1) % world.n_pes();
        let (src, mut dst) = (world.alloc(values.len())?, world.alloc(dst_len)?);
        src.copy_from_host(values, stream)?;
        world.barrier_all(stream)?;
        let call = || {
            let (src, dst) = (&src, &mut dst);
            Ok(match operation {
                Operation::Put => dst.put(src, next, stream),
                Operation::Get => src.get(dst, next, stream),
                Operation::NvshmemReduce => team.reduce(src, dst, nvshmem::Sum, stream),
                Operation::NvshmemReduceScatter => {
                    team.reduce_scatter(src, dst, nvshmem::Sum, stream)
                }
                Operation::NvshmemBroadcast => team.broadcast(src, dst, 0, stream),
                Operation::NvshmemCollect => team.collect(src, dst, stream),
                _ => team.all_to_all(src, dst, stream),
            }?)
        };
        let seconds = self.time(call, || {
            world.quiet(stream)?;
            Ok(world.synchronize(stream)?)
        })?;
        world.barrier_all(stream)?;
        Ok((seconds, dst.to_vec(stream)?))
    }
}

fn record<'a>(
    group: &mut Group<'_, 'a>,
    comm: &Communicator,
    operation: Operation,
    src: &'a Shared<f32>,
    dst: &'a mut Shared<f32>,
) -> nccl::Result<()> {
    match operation.pattern() {
        Operation::AllReduce => group.all_reduce(src, dst, nccl::Sum),
        Operation::Reduce => group.reduce(src, Some(dst), nccl::Sum, 0),
        Operation::ReduceScatter => group.reduce_scatter(src, dst, nccl::Sum),
        Operation::Broadcast => group.broadcast(Some(src), dst, 0),
        Operation::AllGather => group.all_gather(src, dst),
        Operation::AllToAll => group.all_to_all(src, dst),
        Operation::Gather => group.gather(src, Some(dst), 0),
        Operation::Scatter => group.scatter(Some(src), dst, 0),
        _ => {
            let (rank, ranks) = (comm.rank(), comm.size());
            group.send(src, (rank + 1) % ranks)?;
            group.recv(dst, (rank + ranks - 1) % ranks)
        }
    }
}
