//! The work that is compared.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result};
use cudarc::nccl::{Comm, Id, ReduceOp};
use nccl::{Buckets, Communicator, Job, RawBuffer, Sum, UniqueId, Version};
use nvshmem::World;

use crate::baseline::{C, Torch};
use crate::timing::{Contender, on_stream, time_in_turns};

const ROUNDS: usize = 61;
/// Each size, with the calls in one turn.
const SIZES: [(usize, usize); 5] = [
    (8, 200),
    (1 << 10, 200),
    (64 << 10, 100),
    (1 << 20, 20),
    (64 << 20, 2),
];

pub struct Comparison {
    job: Job,
    comm: Communicator,
    cudarc: Comm,
    c: C,
    torch: Option<Torch>,
}

impl Comparison {
    pub fn new(library: &Path, torch: Option<&Path>) -> Result<Self> {
        let job = Job::from_env()?;
        let torch = torch.map(|script| Torch::start(&job, script)).transpose()?;
        let stream = job.device()?.new_stream()?;
        let comm = Communicator::connect(&job, &stream)?;
        if job.rank() == 0 {
            println!(
                "{} ranks on one {}, NCCL {}",
                job.size(),
                stream.context().name()?,
                nccl::version()?
            );
        }
        Ok(Self {
            cudarc: connect_cudarc(&job, &stream)?,
            job,
            comm,
            c: C::load(library)?,
            torch,
        })
    }

    /// With one rank an all-reduce in place launches nothing, so its time is the host's alone.
    pub fn host(&self) -> Result<()> {
        const CALLS: usize = 5000;
        if (Version::new(2, 27, 0)..Version::new(2, 29, 7)).contains(&nccl::version()?) {
            println!("skipped: the host's cost, since we bypass this NCCL on a single rank");
            return Ok(());
        }
        let context = CudaContext::new(self.stream().context().ordinal())?;
        // SAFETY: the buffers of this context are used on one stream only.
        unsafe { context.disable_event_tracking() };
        let plain = context.new_stream()?;
        let (ours, theirs) = (
            self.comm.with_stream(&plain)?,
            connect_cudarc(&self.job, &plain)?,
        );
        let second = Communicator::connect(&self.job, &plain)?;
        let per_thread = self.comm.with_stream(&per_thread_stream(self.stream())?)?;
        let buffer = self.zeros(256)?;
        let at = vec![self.address(&buffer)];
        // SAFETY: `buffer` holds 256 elements and outlives the timing.
        let mut contenders = vec![unsafe {
            self.c
                .contender(&self.comm, "all_reduce", (at.clone(), at), 256, CALLS)
        }];
        for (name, comm) in [
            ("gpucomm, untracked", &ours),
            ("gpucomm, tracked", &self.comm),
            ("gpucomm, per-thread", &per_thread),
        ] {
            let mut buffer = comm.stream().alloc_zeros::<f32>(256)?;
            contenders.push(repeat(name, comm.stream(), CALLS, move || {
                Ok(comm.all_reduce_in_place(&mut buffer, Sum)?)
            }));
        }
        for (name, comm, stream) in [
            ("cudarc, untracked", &theirs, &plain),
            ("cudarc, tracked", &self.cudarc, self.stream()),
        ] {
            let mut buffer = stream.alloc_zeros::<f32>(256)?;
            contenders.push(repeat(name, stream, CALLS, move || {
                checked(comm.all_reduce_in_place(&mut buffer, &ReduceOp::Sum))
            }));
        }
        // SAFETY: `buffer` holds 256 elements and outlives the timing.
        let mut raw = unsafe { RawBuffer::<f32>::new(self.address(&buffer), 256) };
        contenders.push(repeat("gpucomm, raw", self.stream(), CALLS, move || {
            Ok(self.comm.all_reduce_in_place(&mut raw, Sum)?)
        }));
        let mut turns = [&ours, &second].into_iter().cycle();
        let mut common = plain.alloc_zeros::<f32>(256)?;
        contenders.push(repeat("gpucomm, two in turn", &plain, CALLS, move || {
            let comm = turns.next().expect("a cycle has no end");
            Ok(comm.all_reduce_in_place(&mut common, Sum)?)
        }));
        // What each call asks CUDA: whether its context is current, and whether it is captured.
        contenders.push(repeat("context query alone", &plain, CALLS, || {
            Ok(context.bind_to_thread()?)
        }));
        contenders.push(repeat("capture query alone", &plain, CALLS, || {
            // SAFETY: the stream is live.
            Ok(unsafe { result::stream::is_capturing(plain.cu_stream()) }.map(drop)?)
        }));
        contenders.extend(self.torch("all_reduce", 1, 256, CALLS));
        time_in_turns(&self.job, "host cost of a call", ROUNDS, CALLS, contenders)
    }

    pub fn pair(&self) -> Result<()> {
        for operation in ["all_reduce", "all_gather"] {
            SIZES
                .into_iter()
                .try_for_each(|size| self.collective(operation, size))?;
        }
        self.many_tensors()?;
        let world = World::init(&self.job)?;
        SIZES
            .into_iter()
            .try_for_each(|size| self.put(&world, size))?;
        const CALLS: usize = 1000;
        let contenders = vec![
            // SAFETY: a barrier uses no buffer.
            unsafe {
                self.c
                    .contender(&self.comm, "barrier", Default::default(), 0, CALLS)
            },
            repeat("gpucomm", self.stream(), CALLS, || {
                Ok(world.barrier_all(self.stream())?)
            }),
        ];
        time_in_turns(&self.job, "barrier", ROUNDS, CALLS, contenders)
    }

    fn collective(&self, operation: &str, (bytes, calls): (usize, usize)) -> Result<()> {
        let (len, gathers) = (bytes / 4, operation == "all_gather");
        let count = if gathers { len / self.job.size() } else { len };
        let (src, dst) = (self.zeros(count)?, RefCell::new(self.zeros(len)?));
        let ends = (vec![self.address(&src)], vec![self.address(&*dst.borrow())]);
        let ours =
            |comm: &Communicator, src: &CudaSlice<f32>, dst: &mut CudaSlice<f32>| match gathers {
                true => Ok(comm.all_gather(src, dst)?),
                false => Ok(comm.all_reduce(src, dst, Sum)?),
            };
        let (stream, call) = (per_thread_stream(self.stream())?, || {
            ours(&self.comm, &src, &mut dst.borrow_mut())
        });
        let (per_thread, own_src, mut own_dst) = (
            self.comm.with_stream(&stream)?,
            stream.alloc_zeros(count)?,
            stream.alloc_zeros(len)?,
        );
        let mut contenders = vec![
            // SAFETY: the buffers have those lengths and outlive the timing.
            unsafe { self.c.contender(&self.comm, operation, ends, count, calls) },
            repeat("gpucomm", self.stream(), calls, call),
            self.untracked("gpucomm, untracked", calls, call),
            repeat("gpucomm, per-thread", &stream, calls, || {
                ours(&per_thread, &own_src, &mut own_dst)
            }),
            repeat("cudarc", self.stream(), calls, || match gathers {
                true => checked(self.cudarc.all_gather(&src, &mut *dst.borrow_mut())),
                false => checked(self.cudarc.all_reduce(
                    &src,
                    &mut *dst.borrow_mut(),
                    &ReduceOp::Sum,
                )),
            }),
        ];
        contenders.extend(self.torch(operation, 1, count, calls));
        time_in_turns(
            &self.job,
            &format!("{operation} {bytes} B"),
            ROUNDS,
            calls,
            contenders,
        )
    }

    fn many_tensors(&self) -> Result<()> {
        const TENSORS: usize = 200;
        const LEN: usize = 1024;
        const CALLS: usize = 4;
        let tensors = RefCell::new(
            (0..TENSORS)
                .map(|_| self.zeros(LEN))
                .collect::<Result<Vec<_>>>()?,
        );
        let at: Vec<_> = tensors
            .borrow()
            .iter()
            .map(|tensor| self.address(tensor))
            .collect();
        let buckets = RefCell::new(Buckets::<f32>::new(&self.comm, &[LEN; TENSORS], Sum)?);
        let separate = || Ok(buckets.borrow_mut().all_reduce(&mut tensors.borrow_mut())?);
        let mut contenders = vec![
            // SAFETY: each tensor has that length and outlives the timing.
            unsafe {
                self.c
                    .contender(&self.comm, "all_reduce", (at.clone(), at), LEN, CALLS)
            },
            repeat("gpucomm, views", self.stream(), CALLS, || {
                let mut buckets = buckets.borrow_mut();
                (0..TENSORS).try_for_each(|tensor| buckets.ready(tensor))?;
                Ok(buckets.finish()?)
            }),
            repeat("gpucomm, separate", self.stream(), CALLS, separate),
            self.untracked("the same, untracked", CALLS, separate),
            repeat("cudarc", self.stream(), CALLS, || {
                let sum = |tensor| checked(self.cudarc.all_reduce_in_place(tensor, &ReduceOp::Sum));
                tensors.borrow_mut().iter_mut().try_for_each(sum)
            }),
        ];
        contenders.extend(self.torch("all_reduce", TENSORS, LEN, CALLS));
        time_in_turns(&self.job, "200 tensors of 4 KiB", ROUNDS, CALLS, contenders)
    }

    fn put(&self, world: &World, (bytes, calls): (usize, usize)) -> Result<()> {
        let (len, calls, peer) = (bytes / 4, calls * 10, (world.my_pe() + 1) % world.n_pes());
        let (src, dst) = (world.alloc::<f32>(len)?, world.alloc::<f32>(len)?);
        let put = || Ok(dst.put(&src, peer, self.stream())?);
        let contenders = vec![
            // SAFETY: both are symmetric, have that length and outlive the timing.
            unsafe {
                self.c.contender(
                    &self.comm,
                    "put",
                    (vec![src.as_ptr()], vec![dst.as_ptr()]),
                    len,
                    calls,
                )
            },
            repeat("gpucomm", self.stream(), calls, put),
            self.untracked("gpucomm, untracked", calls, put),
        ];
        time_in_turns(
            &self.job,
            &format!("put {bytes} B"),
            ROUNDS,
            calls,
            contenders,
        )
    }

    /// A contender with cudarc's event tracking off, as in a framework that orders its streams itself.
    fn untracked<'a>(
        &'a self,
        name: &'static str,
        calls: usize,
        call: impl FnMut() -> Result<()> + 'a,
    ) -> Contender<'a> {
        let (context, (name, mut run)) = (
            self.stream().context(),
            repeat(name, self.stream(), calls, call),
        );
        // SAFETY: all streams are idle before and after a turn, which uses only one.
        let run = move || unsafe {
            context.disable_event_tracking();
            let seconds = run();
            context.enable_event_tracking();
            seconds
        };
        (name, Box::new(run))
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.comm.stream()
    }

    fn zeros(&self, len: usize) -> Result<CudaSlice<f32>> {
        Ok(self.stream().alloc_zeros(len)?)
    }

    fn address(&self, buffer: &impl DevicePtr<f32>) -> u64 {
        buffer.device_ptr(self.stream()).0
    }

    fn torch(
        &self,
        operation: &str,
        tensors: usize,
        count: usize,
        calls: usize,
    ) -> Option<Contender<'_>> {
        self.torch
            .as_ref()
            .map(|torch| torch.contender(operation, tensors, count, calls))
    }
}

fn repeat<'a>(
    name: &'static str,
    stream: &'a CudaStream,
    calls: usize,
    mut call: impl FnMut() -> Result<()> + 'a,
) -> Contender<'a> {
    on_stream(name, stream, move || (0..calls).try_for_each(|_| call()))
}

/// A stream of the same GPU, as candle's default device has it.
fn per_thread_stream(beside: &CudaStream) -> Result<Arc<CudaStream>> {
    Ok(CudaContext::new(beside.context().ordinal())?.per_thread_stream())
}

fn checked<T>(result: Result<T, cudarc::nccl::result::NcclError>) -> Result<()> {
    result.map(drop).map_err(|error| anyhow!("{error:?}"))
}

fn connect_cudarc(job: &Job, stream: &Arc<CudaStream>) -> Result<Comm> {
    let id = if job.rank() == 0 {
        UniqueId::new()?.to_bytes().to_vec()
    } else {
        Vec::new()
    };
    let id = UniqueId::from_bytes(&job.broadcast(0, &id)?)?.to_bytes();
    let id = Id::uninit(id.map(|byte| std::ffi::c_char::from_ne_bytes([byte])));
    Comm::from_rank(stream.clone(), job.rank(), job.size(), id)
        .map_err(|error| anyhow!("{error:?}"))
}
