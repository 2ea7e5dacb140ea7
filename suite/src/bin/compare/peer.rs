//! `gpucomm-peer` against NCCL and PyTorch's symmetric memory.

use std::cell::RefCell;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use gpucomm_peer::{Operation, Options, Peer};
use nccl::{Communicator, DataType, Group, Job, Shared, Sum, WindowOptions, bf16};

use crate::baseline::Torch;
use crate::timing::{Contender, on_stream, time_in_turns};

const ROUNDS: usize = 9;
const SIZES: [usize; 4] = [4 << 10, 64 << 10, 1 << 20, 16 << 20];
const LEN: usize = SIZES[3] / size_of::<f32>();

/// A source and a destination of the largest size.
type Buffers = [Shared<f32>; 2];

struct Comparison<'a> {
    job: &'a Job,
    /// Those of NCCL come first.
    callers: Vec<(&'static str, &'a Communicator, &'a Buffers)>,
    torch: Option<Torch>,
}

pub fn compare(torch: Option<&Path>) -> Result<()> {
    let job = Job::from_env()?;
    let torch = torch.map(|script| Torch::start(&job, script)).transpose()?;
    let stream = job.device()?.new_stream()?;
    // SAFETY: each buffer is used on this stream alone. No contender's events then slow its calls.
    unsafe { stream.context().disable_event_tracking() };
    let comm = Communicator::connect(&job, &stream)?;
    comm.warm_up()?;
    let start = Instant::now();
    let peer = Peer::new(&comm)?;
    let set_up = start.elapsed();
    let blocks = std::env::var("NCCL_MAX_CTAS")?.parse()?;
    let limited = Peer::with_options(&comm, &Options::new().max_blocks(blocks))?;
    if job.rank() == 0 {
        println!(
            "{} ranks, {blocks} blocks for NCCL, set-up in {set_up:.0?}",
            job.size()
        );
        for bytes in SIZES {
            let route = |is_own| {
                peer.route(Operation::AllReduce, DataType::F32, bytes / 4, is_own)
                    .route
            };
            println!(
                "{bytes} B: {:?}, and {:?} on own buffers",
                route(false),
                route(true)
            );
        }
    }

    let ordinary = [
        stream.alloc_zeros(LEN)?.into(),
        stream.alloc_zeros(LEN)?.into(),
    ];
    let own = [peer.alloc(LEN)?, peer.alloc(LEN)?];
    let limited_own = [limited.alloc(LEN)?, limited.alloc(LEN)?];
    // Another communicator, since one with windows compares its calls on the host.
    let with_windows = Communicator::connect(&job, &stream)?;
    let mut windowed = [with_windows.alloc(LEN)?, with_windows.alloc(LEN)?];
    let _windows = (windowed.iter_mut())
        .map(|it| with_windows.window(it, WindowOptions::symmetric()))
        .collect::<Result<Vec<_>, _>>()?;
    let callers = vec![
        ("NCCL", &comm, &ordinary),
        ("NCCL, window", &with_windows, &windowed),
        ("peer", &*peer, &ordinary),
        ("peer, own", &*peer, &own),
        ("peer, few blocks", &*limited, &ordinary),
        ("peer, own, few", &*limited, &limited_own),
    ];
    let comparison = Comparison {
        job: &job,
        callers,
        torch,
    };
    use Operation::*;
    for operation in [AllReduce, ReduceScatter, AllGather, Broadcast, AllToAll] {
        SIZES
            .into_iter()
            .try_for_each(|bytes| comparison.replayed(operation, bytes))?;
    }
    SIZES
        .into_iter()
        .try_for_each(|bytes| comparison.eager(bytes))?;
    dispatch(&job, &peer)
}

fn calls(bytes: usize) -> usize {
    if bytes < SIZES[3] { 100 } else { 10 }
}

fn record<'a>(
    group: &mut Group<'_, 'a>,
    operation: Operation,
    [src, dst]: &'a mut Buffers,
) -> nccl::Result<()> {
    match operation {
        Operation::AllReduce => group.all_reduce_in_place(dst, Sum),
        Operation::ReduceScatter => group.reduce_scatter(src, dst, Sum),
        Operation::AllGather => group.all_gather(src, dst),
        Operation::Broadcast => group.broadcast_in_place(dst, 0),
        _ => group.all_to_all(src, dst),
    }
}

impl Comparison<'_> {
    fn parts(&self, operation: Operation, bytes: usize, [src, dst]: &Buffers) -> Result<Buffers> {
        let len = |short| {
            bytes
                / size_of::<f32>()
                / if operation == short {
                    self.job.size()
                } else {
                    1
                }
        };
        Ok([
            src.slice(..len(Operation::AllGather))?,
            dst.slice(..len(Operation::ReduceScatter))?,
        ])
    }

    fn replayed(&self, operation: Operation, bytes: usize) -> Result<()> {
        let calls = calls(bytes);
        let mut contenders: Vec<Contender<'_>> = Vec::new();
        let is_sum = operation == Operation::AllReduce;
        let is_wanted = |name: &str| is_sum || ["NCCL", "peer", "peer, own"].contains(&name);
        for &(name, comm, buffers) in self.callers.iter().filter(|it| is_wanted(it.0)) {
            let mut buffers = self.parts(operation, bytes, buffers)?;
            let mut graph = comm.capture(|capture| {
                (0..calls)
                    .try_for_each(|_| capture.step(|group| record(group, operation, &mut buffers)))
            })?;
            let run = move || {
                // The first replay lines the ranks up, and hides the launch of the second.
                let mut replay = || {
                    graph.launch()?;
                    anyhow::Ok(comm.stream().record_event(Some(CU_EVENT_DEFAULT))?)
                };
                let (start, end) = (replay()?, replay()?);
                Ok(f64::from(start.elapsed_ms(&end)?) / 1e3)
            };
            contenders.push((name, Box::new(run)));
        }
        for torch in self.torch.iter().filter(|_| is_sum) {
            for (name, kernel) in [
                ("PyTorch, one shot", "one_shot"),
                ("PyTorch, two shots", "two_shot"),
            ] {
                contenders.push((
                    name,
                    torch
                        .contender(kernel, 1, bytes / size_of::<f32>(), calls)
                        .1,
                ));
            }
        }
        time_in_turns(
            self.job,
            &format!("{operation:?} {bytes}"),
            ROUNDS,
            calls,
            contenders,
        )
    }

    fn eager(&self, bytes: usize) -> Result<()> {
        let calls = calls(bytes);
        let mut contenders: Vec<Contender<'_>> = Vec::new();
        for &(name, comm, buffers) in &self.callers[..4] {
            let [_, mut values] = self.parts(Operation::AllReduce, bytes, buffers)?;
            contenders.push(on_stream(name, comm.stream(), move || {
                Ok((0..calls).try_for_each(|_| comm.all_reduce_in_place(&mut values, Sum))?)
            }));
        }
        time_in_turns(
            self.job,
            &format!("eager AllReduce {bytes}"),
            ROUNDS,
            calls,
            contenders,
        )
    }
}

/// NCCL needs the counts on the host, so it exchanges them first and waits.
fn dispatch(job: &Job, peer: &Peer) -> Result<()> {
    const CALLS: usize = 200;
    const TOKENS: usize = 128;
    const WIDTH: usize = 7168;
    let (stream, size) = (peer.stream(), peer.size());
    let comm = Communicator::connect(job, stream)?;
    let counts = stream.clone_htod(&vec![(TOKENS / size) as u32; size])?;
    let src = stream.alloc_zeros::<bf16>(TOKENS * WIDTH)?;
    let outputs = RefCell::new((
        stream.alloc_zeros::<bf16>(TOKENS * WIDTH)?,
        stream.alloc_zeros::<u32>(2 * size)?,
    ));
    stream.memcpy_dtod(&counts, &mut outputs.borrow_mut().1.slice_mut(..size))?;
    let through_host = || {
        let (dst, both) = &mut *outputs.borrow_mut();
        comm.all_to_all(&counts, &mut both.slice_mut(size..))?;
        let lens = Vec::from_iter(
            stream
                .clone_dtoh(both)?
                .iter()
                .map(|&rows| rows as usize * WIDTH),
        );
        let (send, recv) = lens.split_at(size);
        let (src, mut dst) = (
            src.slice(..send.iter().sum::<usize>()),
            dst.slice_mut(..recv.iter().sum::<usize>()),
        );
        anyhow::Ok(comm.all_to_all_uneven(&src, send, &mut dst, recv)?)
    };
    let on_device = || {
        let (dst, both) = &mut *outputs.borrow_mut();
        peer.dispatch(&src, &counts, dst, &mut both.slice_mut(size..), WIDTH)
    };
    let contenders = vec![
        on_stream("NCCL", stream, || {
            (0..CALLS).try_for_each(|_| through_host())
        }),
        on_stream("peer", stream, || {
            Ok((0..CALLS).try_for_each(|_| on_device())?)
        }),
    ];
    time_in_turns(job, "dispatch", ROUNDS, CALLS, contenders)
}
