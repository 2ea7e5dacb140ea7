//! Timing one operation at one size.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use cudarc::driver::CudaStream;
use gpucomm_bootstrap::Job;
use nccl::Communicator;
use nvshmem::World;

use super::operation::{Operation, input};

pub(super) struct Bench {
    job: Job,
    stream: Arc<CudaStream>,
    /// Each library starts when an operation first needs it.
    comm: Option<Communicator>,
    world: Option<World>,
    warmup: u32,
    iterations: u32,
}

impl Bench {
    pub(super) fn new(job: &Job, warmup: u32, iterations: u32) -> Result<Self> {
        let stream = job.device()?.new_stream()?;
        Ok(Self {
            job: job.clone(),
            stream,
            comm: None,
            world: None,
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
            if self.comm.is_none() {
                self.comm = Some(Communicator::connect(&self.job, &self.stream)?);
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
        let (rank, ranks) = (comm.rank(), comm.size());
        let src = self.stream.clone_htod(src)?;
        let mut dst = self.stream.alloc_zeros(dst_len)?;
        let call = || {
            let (src, dst) = (&src, &mut dst);
            Ok(match operation {
                Operation::AllReduce => comm.all_reduce(src, dst, nccl::Sum),
                Operation::Reduce => comm.reduce(src, Some(dst), nccl::Sum, 0),
                Operation::ReduceScatter => comm.reduce_scatter(src, dst, nccl::Sum),
                Operation::Broadcast => comm.broadcast(Some(src), dst, 0),
                Operation::AllGather => comm.all_gather(src, dst),
                Operation::AllToAll => comm.all_to_all(src, dst),
                Operation::Gather => comm.gather(src, Some(dst), 0),
                Operation::Scatter => comm.scatter(Some(src), dst, 0),
                _ => comm.group(|group| {
                    group.send(src, (rank + 1) % ranks)?;
                    group.recv(dst, (rank + ranks - 1) % ranks)
                }),
            }?)
        };
        let seconds = self.time(call, || Ok(comm.synchronize()?))?;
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
