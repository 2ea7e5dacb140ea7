//! What a rank makes before its first step.

use anyhow::{Context, Result};
use cudarc::driver::CudaStream;
use nccl::{Communicator, Config, Job, Shared};
use nvshmem::World;
use parking_lot::Mutex;
use std::sync::Arc;

use super::buffers::{Buffer, Slot};
use super::calls::Handle;
use super::faults::Trap;
use super::{Log, Rank};
use crate::model;
use crate::program::{Comm, Ending, Fault, Memory, Program};

pub fn config(program: &Program, name: &str) -> Config {
    Config::new().name(name).nonblocking(program.nonblocking)
}

impl<'a> Rank<'a> {
    pub fn set_up(program: &'a Program, log: &'a Log) -> Result<Self> {
        let job = Job::from_env()?;
        let (context, rank) = (job.device()?, job.rank());
        let stream = |index| match index == 0 && program.default_stream {
            true => Ok(context.default_stream()),
            false => context.new_stream(),
        };
        let streams = (0..program.streams)
            .map(stream)
            .collect::<Result<Vec<_>, _>>()?;
        let has_gpu_fault =
            matches!(program.fault(), Some((it, Fault::Gpu | Fault::GpuThenStall)) if it == rank);
        let trap = has_gpu_fault.then(|| Trap::new(&context)).transpose()?;

        let world = program.has_teams().then(|| World::init(&job)).transpose()?;
        let mut buffers = Vec::new();
        for (index, &(memory, home)) in program.buffers.iter().enumerate() {
            let values = model::initial_values(rank, index, program.len);
            let buffer = upload(memory, &values, &streams[home], world.as_ref())?;
            buffers.push(Mutex::new(Slot::new(buffer)));
        }

        let has_nccl = !program.comms.iter().all(Comm::is_team);
        let connect = || Communicator::connect_with(&job, &streams[0], &config(program, "world"));
        let all = has_nccl.then(connect).transpose()?;
        let split = |parts: &[Vec<usize>], name: &str| {
            let color = parts.iter().position(|members| members.contains(&rank));
            let key = parts
                .iter()
                .flatten()
                .position(|&it| it == rank)
                .unwrap_or(0);
            let all = all.as_ref().context("the program has no communicator")?;
            anyhow::Ok(all.split(color, key, &config(program, name))?)
        };
        let mut comms = Vec::new();
        for (index, comm) in program.comms.iter().enumerate() {
            comms.push(Mutex::new(match (comm, &world) {
                _ if index == 0 && program.starts_with_world() => all.clone().map(Handle::Nccl),
                (Comm::Team(members), Some(world)) => team(world, members)?.map(Handle::Team),
                _ => split(comm.parts(), &format!("comm {index}"))?.map(Handle::Nccl),
            }));
        }
        let idle = match program.ending {
            Ending::Idle => split(&[program.healthy_ranks()], "idle")?,
            _ => None,
        };
        if let Some(world) = &world {
            load_kernels(world, program.len, &streams[0])?;
        }
        if let Some(all) = all {
            // The first buckets of a GPU load their kernels, which waits for all its work.
            drop(nccl::Buckets::<u32>::new(&all, &[], nccl::Sum)?);
        }
        context.synchronize()?;
        // The fault comes after the set-up of every rank, some of which might else never go on.
        job.barrier()?;
        Ok(Self {
            program,
            log,
            in_flight: Mutex::default(),
            routines: program.routines.iter().map(|_| Mutex::default()).collect(),
            buffers,
            comms,
            parents: Mutex::default(),
            idle,
            trap,
            streams,
            job,
        })
    }
}

fn upload(
    memory: Memory,
    values: &[u32],
    home: &Arc<CudaStream>,
    world: Option<&World>,
) -> Result<Buffer> {
    Ok(match memory {
        Memory::Slice => Buffer::Slice(home.clone_htod(values)?),
        Memory::Shared => Buffer::Shared(Shared::new(home.clone_htod(values)?)),
        Memory::Symmetric => {
            let buffer = world
                .context("symmetric memory needs a team")?
                .alloc(values.len())?;
            buffer.copy_from_host(values, home)?;
            Buffer::Symmetric(buffer)
        }
    })
}

fn team(world: &World, members: &[usize]) -> Result<Option<nvshmem::Team>> {
    if members.len() == world.n_pes() {
        return Ok(Some(world.team()));
    }
    Ok(world
        .team()
        .split_strided(members[0], members[1] - members[0], members.len())?)
}

/// CUDA loads a kernel at its first launch, and may then wait for all that are running.
fn load_kernels(world: &World, len: usize, stream: &Arc<CudaStream>) -> Result<()> {
    if !world.is_limited() {
        let (team, from, mut to) = (world.team(), world.alloc::<u32>(len)?, world.alloc(len)?);
        team.reduce(&from, &mut to, nvshmem::Sum, stream)?;
        team.broadcast(&from, &mut to, 0, stream)?;
        team.all_to_all(&from, &mut to, stream)?;
    }
    world.barrier_all(stream)?;
    Ok(world.synchronize(stream)?)
}
