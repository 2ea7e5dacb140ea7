//! Makes a program from a seed.
//!
//! # Why its programs cannot deadlock
//!
//! They are legal for plain NCCL and NVSHMEM, even if every call blocks the host until the GPU is
//! idle, as a first call, an allocation, a module load or a copy to pageable memory may.
//!
//! - **One order.** Every rank issues its share of the steps in the order of the list. A step waits
//!   only for the same step on its peers, and for earlier steps. So the earliest unfinished step can
//!   always finish, whichever streams and communicators the steps use. Transfers that form a ring are
//!   in one group. Those of a pipeline are not, but form a line.
//! - **Threads share nothing.** All streams are idle before threads start, and each thread gets
//!   communicators, streams and buffers of its own. So each is such a list by itself, and the threads
//!   may run in any order, which differs between the ranks.
//! - **Only thread 1 may wait for the whole GPU.** Two threads that did could each wait for the
//!   other's kernel, crosswise on two ranks. So no other thread splits, captures, makes buckets,
//!   starts a side stream or drops a communicator. No thread copies to the host before its stream is idle. The executor
//!   allocates, uploads and loads the kernels of NVSHMEM and of buckets before the first step, and NCCL is told to size
//!   the GPU's stacks when it starts, and not at the first launch of each kernel.
//! - **The program's streams do not share a hardware queue**, since they are the first that a rank
//!   makes, and CUDA has 8 queues by default.
//!
//! Any thread may make a communicator's first call, since NCCL connects on streams of its own.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use crate::program::{
    Call, Comm, Ending, Fault, Finish, Gpus, Machine, Memory, Op, Program, Resource, Routine, Step,
    Wait,
};

pub const MOST_RANKS: usize = 8;

/// The least number that every count of ranks divides.
const BLOCK: usize = 840;

/// With `shares_gpu`, the program suits ranks that are all on one real GPU.
pub fn generate(seed: u64, max_ranks: usize, shares_gpu: bool) -> Program {
    let mut rng = Rng::with_seed(seed);
    let ranks = rng.usize(2..=max_ranks).min(rng.usize(2..=max_ranks + 3));
    let fault = (rng.f32() < 0.65).then(|| fault(&mut rng));
    let is_interruptible = rng.f32() < 0.4;
    let machine = machine(&mut rng, seed, shares_gpu, fault, is_interruptible);
    let has_teams = !is_interruptible && rng.bool();
    let comms = comms(&mut rng, ranks, has_teams, machine.gpus);

    let streams = rng.usize(1..=4);
    let mut memories = vec![Memory::Slice, Memory::Shared];
    if comms.iter().any(Comm::is_team) {
        memories.extend([Memory::Symmetric; 2]);
    }
    let buffers = (0..4 + 2 * streams).map(|it| (pick(&mut rng, &memories), it % streams));
    let program = Program {
        buffers: buffers.collect(),
        ranks,
        machine,
        checked: rng.f32() < 0.85 || fault == Some(Fault::Differ),
        nonblocking: rng.f32() < 0.15,
        streams,
        default_stream: rng.f32() < 0.2,
        len: BLOCK * pick(&mut rng, &[1, 1, 1, 3, 40]),
        comms,
        routines: Vec::new(),
        steps: Vec::new(),
        ending: ending(&mut rng, fault, is_interruptible),
    };
    let mut generator = Generator::new(rng, program, is_interruptible, fault);
    generator.add_phases();
    match fault {
        Some(Fault::Differ) => _ = generator.insert_odd_call(),
        Some(fault) => generator.insert_fault(fault),
        None => {}
    }
    generator.program
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn fault(rng: &mut Rng) -> Fault {
    use Fault::*;
    let gpu = pick(rng, &[Gpu, GpuThenStall]);
    pick(
        rng,
        &[
            Exit, Quit, Kill, Panic, Return, Stall, Lag, gpu, Differ, Differ,
        ],
    )
}

fn machine(
    rng: &mut Rng,
    seed: u64,
    shares_gpu: bool,
    fault: Option<Fault>,
    is_interruptible: bool,
) -> Machine {
    use Gpus::*;
    // A client of MPS that ends with work in flight can harm the others.
    let gpus: &[_] = match (shares_gpu, fault) {
        (true, Some(_)) => &[SharedWithoutMps],
        (true, None) if is_interruptible => &[SharedWithoutMps],
        (true, None) => &[SharedWithMps, SharedWithMps, SharedWithoutMps],
        (false, _) => &[Local, Local, Multicast, Remote, SharedWithoutMps],
    };
    let is_old = !shares_gpu && !is_interruptible && rng.f32() < 0.2;
    Machine {
        gpus: pick(rng, gpus),
        sockets: seed % 2 == 1,
        nccl: if is_old { (2, 18, 3) } else { (2, 32, 7) },
        delay_ms: pick(rng, &[1, 25, 150]),
    }
}

fn comms(rng: &mut Rng, ranks: usize, has_teams: bool, gpus: Gpus) -> Vec<Comm> {
    let mut comms: Vec<Comm> = Vec::new();
    for index in 0..pick(rng, &[1, 2, 2, 3, 3, 4, 4]) {
        let mut all = Vec::from_iter(0..ranks);
        let has_world_team = comms.iter().any(|it| it.is_team() && it.parts()[0] == all);
        let mut team = all.clone();
        if gpus != Gpus::SharedWithoutMps && rng.bool() {
            let start = rng.usize(..ranks - 1);
            let stride = rng.usize(1..ranks - start).min(rng.usize(1..=3));
            team = (start..ranks).step_by(stride).collect();
            team.truncate(rng.usize(2..=ranks));
        }
        comms.push(
            if has_teams && rng.bool() && !(has_world_team && team == all) {
                Comm::Team(team)
            } else if index == 0 && rng.bool() {
                Comm::Nccl(vec![all])
            } else {
                rng.shuffle(&mut all);
                let parts = all.chunks(rng.usize(2..=ranks).min(rng.usize(2..=ranks)));
                Comm::Nccl(parts.filter(|it| it.len() > 1).map(Vec::from).collect())
            },
        );
    }
    comms
}

fn ending(rng: &mut Rng, fault: Option<Fault>, is_interruptible: bool) -> Ending {
    use Ending::*;
    let endings: &[_] = match fault {
        _ if !is_interruptible => &[Drop, Wait],
        None | Some(Fault::Differ) => &[Wait],
        Some(Fault::Exit | Fault::Quit | Fault::Return | Fault::Stall | Fault::Lag) => {
            &[Wait, Idle, Survivors]
        }
        // The other faults fail every communicator.
        Some(_) => &[Wait, Survivors],
    };
    pick(rng, endings)
}

struct Generator {
    rng: Rng,
    program: Program,
    is_interruptible: bool,
    /// Whether a framework's replays, which the job cannot count, leave the fault's culprit plain.
    may_replay: bool,
    has_handle: bool,
    /// What has not been dropped, with the thread that has it while threads run.
    owners: BTreeMap<Resource, usize>,
    /// The thread that gets the next step.
    thread: usize,
    /// The buffer that was written last, which later steps prefer to read.
    latest: usize,
}

impl Generator {
    fn new(rng: Rng, program: Program, is_interruptible: bool, fault: Option<Fault>) -> Self {
        use Fault::{Lag, Quit, Return, Stall};
        let all = (0..program.comms.len())
            .map(Resource::Comm)
            .chain((0..program.streams).map(Resource::Stream))
            .chain((0..program.buffers.len()).map(Resource::Buffer));
        Self {
            owners: all.map(|it| (it, 0)).collect(),
            rng,
            program,
            is_interruptible,
            may_replay: !matches!(fault, Some(Lag | Quit | Return | Stall)),
            has_handle: false,
            thread: 0,
            latest: 0,
        }
    }

    fn add_phases(&mut self) {
        for _ in 0..self.rng.usize(1..=3) {
            let comms = self.usable(Resource::Comm).len();
            let threads = comms.min(self.program.streams).min(3);
            if threads > 1 && self.rng.f32() < 0.4 {
                self.add_threads(threads);
            } else {
                (0..self.rng.usize(3..=9)).for_each(|_| _ = self.add_step());
            }
        }
        if self.program.ending != Ending::Drop {
            let mut buffers = self.usable(Resource::Buffer);
            buffers.retain(|&buffer| self.is_written(buffer));
            buffers.into_iter().for_each(|it| _ = self.add_read(it));
        }
    }

    fn is_written(&self, buffer: usize) -> bool {
        self.program.steps.iter().any(|(_, step)| match step {
            Step::Copy { to, .. } => *to == buffer,
            _ => self.program.calls(step).iter().any(|it| it.to == buffer),
        })
    }

    fn add_threads(&mut self, threads: usize) {
        if !self.program.steps.is_empty() {
            let in_cudarc = !self.is_interruptible && self.rng.bool();
            self.push(Step::Settle(match in_cudarc {
                true => Wait::CudarcSynchronize,
                false => Wait::Poll,
            }));
        }
        let mut comms = self.usable(Resource::Comm);
        self.rng.shuffle(&mut comms);
        for (resource, owner) in &mut self.owners {
            let turn = match *resource {
                Resource::Comm(comm) => comms.iter().position(|&it| it == comm),
                Resource::Stream(stream) => Some(stream),
                Resource::Buffer(buffer) => Some(self.program.buffers[buffer].1),
                Resource::Routine(_) => None,
            };
            *owner = turn.map_or(0, |turn| 1 + turn % threads);
        }
        // Each rank starts another of its threads first.
        let first: Vec<_> = (0..self.program.ranks)
            .map(|_| self.rng.usize(1..=threads))
            .collect();
        for thread in 1..=threads {
            self.thread = thread;
            let ranks = (0..first.len()).filter(|&it| first[it] != thread).collect();
            self.push(Step::Pause { ranks, millis: 150 });
            (0..self.rng.usize(2..=5)).for_each(|_| _ = self.add_step());
        }
        self.thread = 0;
    }

    fn insert_fault(&mut self, fault: Fault) {
        let steps = &mut self.program.steps;
        let is_read = |(_, step): &&(_, Step)| matches!(step, Step::Read { .. });
        let final_reads = steps.iter().rev().take_while(is_read).count();
        let at = self.rng.usize(..(steps.len() - final_reads).max(1));
        // Rank 0 serves the job, so it gets more than its share.
        let mut rank = self.rng.usize(..=self.program.ranks) % self.program.ranks;
        // Rank 1 of two is no majority, so it may go on only if rank 0 has ended.
        let lives_on = matches!(fault, Fault::Stall | Fault::Lag | Fault::GpuThenStall);
        if lives_on && self.program.ranks == 2 && self.program.ending == Ending::Survivors {
            rank = 1;
        }
        let thread = steps.get(at).map_or(0, |&(thread, _)| thread);
        steps.insert(at, (thread, Step::Fault(rank, fault)));
    }

    /// Has one member of a collective make another call. The collective may come a few times before,
    /// so that the other members predict it.
    fn insert_odd_call(&mut self) -> Option<()> {
        use Op::*;
        let Program { steps, comms, .. } = &mut self.program;
        let collectives = steps
            .iter()
            .enumerate()
            .filter_map(|(at, (thread, step))| match *step {
                Step::Call(call @ Call { op, comm, .. }) => {
                    let is_transfer = matches!(op, Shift(_) | Get(_) | Send(..) | Pipeline);
                    let has_no_buffers = op == Barrier && comms[comm].is_team();
                    (!is_transfer && !has_no_buffers).then_some((at, *thread, call))
                }
                _ => None,
            });
        let (at, thread, call) = self.rng.choice(Vec::from_iter(collectives))?;
        let rank = self.rng.choice(comms[call.comm].parts().concat())?;
        let repeats = (0..self.rng.usize(..4)).map(|_| Step::Call(call));
        let new = repeats.chain([Step::Fault(rank, Fault::Differ)]);
        steps.splice(at..at, new.map(|step| (thread, step)));
        Some(())
    }

    fn push(&mut self, step: Step) {
        if let Step::Drop(resource) = step {
            self.owners.remove(&resource);
            // A graph keeps its buffers, but buckets are given theirs for each round.
            for (index, routine) in self.program.routines.iter().enumerate() {
                if let Routine::Buckets { buffers, .. } = routine
                    && buffers.iter().any(|&it| Resource::Buffer(it) == resource)
                {
                    self.owners.remove(&Resource::Routine(index));
                }
            }
        }
        self.program.steps.push((self.thread, step));
    }

    /// The resources of one kind that this thread may use.
    fn usable(&self, kind: fn(usize) -> Resource) -> Vec<usize> {
        let ours = self.owners.range(kind(0)..=kind(usize::MAX));
        let ours = ours.filter(|&(_, &owner)| self.thread == 0 || owner == self.thread);
        ours.map(|(resource, _)| resource.index()).collect()
    }

    fn any(&mut self, kind: fn(usize) -> Resource) -> Option<usize> {
        let usable = self.usable(kind);
        self.rng.choice(usable)
    }

    fn any_nccl(&mut self) -> Option<usize> {
        let mut usable = self.usable(Resource::Comm);
        usable.retain(|&comm| !self.program.comms[comm].is_team());
        self.rng.choice(usable)
    }

    /// Takes one of `buffers`, and prefers the latest result.
    fn take(&mut self, buffers: &mut Vec<usize>, suits: impl Fn(Memory) -> bool) -> Option<usize> {
        let mut suited = buffers.clone();
        suited.retain(|&buffer| suits(self.program.buffers[buffer].0));
        let buffer = match suited.contains(&self.latest) && self.rng.f32() < 0.6 {
            true => self.latest,
            false => self.rng.choice(suited)?,
        };
        buffers.retain(|&it| it != buffer);
        Some(buffer)
    }

    /// Adds nothing if this thread lacks what the step that it has drawn would need.
    fn add_step(&mut self) -> Option<()> {
        let may_wait_for_gpu = self.thread <= 1;
        let has_routines = !self.usable(Resource::Routine).is_empty();
        let mut buffers = self.usable(Resource::Buffer);
        let step = match self.rng.u8(..100) {
            0..8 => Step::Group(self.group(&mut buffers, false)?),
            8..16 if may_wait_for_gpu => Step::Run(self.new_routine()?),
            16..24 if has_routines => {
                let routine = self.any(Resource::Routine)?;
                let is_foreign = matches!(self.program.routines[routine], Routine::Foreign { .. });
                (!is_foreign || self.is_alone()).then_some(Step::Run(routine))?
            }
            61..70 if may_wait_for_gpu && !self.has_handle => return self.add_handle(buffers),
            70..75 if self.may_replay && self.is_alone() => Step::Run(self.new_foreign_graph()?),
            24..30 => {
                let from = self.take(&mut buffers, |_| true)?;
                self.copy(from, &mut buffers)?
            }
            30..40 => {
                let buffer = self.take(&mut buffers, |_| true)?;
                return self.add_read(buffer);
            }
            40..45 if buffers.len() > 3 => return self.add_readers_and_drop(buffers),
            45..48 if buffers.len() > 3 => {
                Step::Drop(Resource::Buffer(self.take(&mut buffers, |_| true)?))
            }
            48..51 if has_routines => Step::Drop(Resource::Routine(self.any(Resource::Routine)?)),
            // Communicator 0 stays, since survivors recover it.
            51..54 if may_wait_for_gpu => Step::Drop(Resource::Comm(
                self.any(Resource::Comm).filter(|&it| it > 0)?,
            )),
            54..57 if may_wait_for_gpu => Step::Split(self.any_nccl().filter(|&it| it > 0)?),
            57..61 => Step::Pause {
                ranks: vec![self.rng.usize(..self.program.ranks)],
                millis: pick(&mut self.rng, &[10, 60, 300]),
            },
            _ => {
                let comm = self.any(Resource::Comm)?;
                Step::Call(self.call(comm, &mut buffers, false)?)
            }
        };
        self.push(step);
        Some(())
    }

    /// Whether all that is in flight is on the program's own streams, and this thread has them all.
    fn is_alone(&self) -> bool {
        self.thread == 0 && !self.has_handle
    }

    /// Other steps run between the start and the finish, without the handle's buffers.
    fn add_handle(&mut self, mut buffers: Vec<usize>) -> Option<()> {
        let (may_lose_buffers, comm) = (buffers.len() > 4, self.any(Resource::Comm)?);
        let call = self.call(comm, &mut buffers, true)?;
        let owned = BTreeSet::from([call.from, call.to].map(Resource::Buffer));
        let is_away = |resource: &Resource| match *resource {
            Resource::Routine(it) => (self.program.routines[it].calls().iter()).any(|it| {
                [it.from, it.to]
                    .iter()
                    .any(|&it| owned.contains(&Resource::Buffer(it)))
            }),
            _ => owned.contains(resource),
        };
        let (away, rest): (BTreeMap<_, _>, _) = self.owners.iter().partition(|it| is_away(it.0));
        self.push(Step::Start(call));
        (self.owners, self.has_handle) = (rest, true);
        (0..self.rng.usize(..4)).for_each(|_| _ = self.add_step());
        self.has_handle = false;
        // Buckets whose other buffers were dropped meanwhile must stay away.
        let is_whole = |resource: &Resource| match *resource {
            Resource::Routine(it) => self.program.routines[it].calls().iter().all(|call| {
                let buffer = Resource::Buffer(call.to);
                owned.contains(&buffer) || self.owners.contains_key(&buffer)
            }),
            _ => true,
        };
        let back = Vec::from_iter(away.into_iter().filter(|it| is_whole(&it.0)));
        self.owners.extend(back);
        let ways = [
            Finish::Join,
            Finish::Join,
            Finish::Wait,
            Finish::Await,
            Finish::Cancel,
        ];
        let way = pick(&mut self.rng, &ways[..4 + usize::from(may_lose_buffers)]);
        self.push(Step::Finish(way));
        if way == Finish::Cancel {
            owned.into_iter().for_each(|it| self.push(Step::Drop(it)));
        }
        Some(())
    }

    fn new_foreign_graph(&mut self) -> Option<usize> {
        let is_legacy = self.program.default_stream;
        let stream = self
            .any(Resource::Stream)
            .filter(|&it| it > 0 || !is_legacy)?;
        let mut buffers = self.usable(Resource::Buffer);
        buffers.retain(|&buffer| self.program.buffers[buffer].0 != Memory::Slice);
        let calls = (0..self.rng.usize(1..=3)).filter_map(|_| {
            // A team's calls have barriers, which cannot be captured without MPS.
            let has_mps = self.program.machine.gpus != Gpus::SharedWithoutMps;
            let comm = self.any(Resource::Comm);
            let comm = comm.filter(|&it| has_mps || !self.program.comms[it].is_team())?;
            let call = self.call(comm, &mut buffers.clone(), true)?;
            Some(Call { stream, ..call })
        });
        let calls = Some(Vec::from_iter(calls)).filter(|it| !it.is_empty())?;
        Some(self.add_routine(Routine::Foreign { stream, calls }))
    }

    fn add_routine(&mut self, routine: Routine) -> usize {
        let index = self.program.routines.len();
        self.program.routines.push(routine);
        self.owners.insert(Resource::Routine(index), self.thread);
        index
    }

    fn add_read(&mut self, buffer: usize) -> Option<()> {
        let stream = self.any(Resource::Stream)?;
        let comm = self.any(Resource::Comm);
        let wait = match self.rng.u8(..if self.is_interruptible { 4 } else { 8 }) {
            0 => Wait::Poll,
            1..3 => comm.map_or(Wait::Poll, Wait::Synchronize),
            3 if self.thread <= 1 => comm.map_or(Wait::Poll, Wait::Await),
            3 => Wait::Poll,
            4..6 if self.thread == 0 => Wait::CudarcCopy,
            _ => Wait::CudarcSynchronize,
        };
        self.push(Step::Read {
            stream,
            buffer,
            wait,
        });
        Some(())
    }

    /// Chance alone would seldom drop a buffer that several streams have yet to read.
    fn add_readers_and_drop(&mut self, mut buffers: Vec<usize>) -> Option<()> {
        let from = self.take(&mut buffers, |it| it != Memory::Symmetric)?;
        for _ in 0..self.rng.usize(2..=3) {
            let step = match self.any_nccl().filter(|_| self.rng.bool()) {
                None => self.copy(from, &mut buffers)?,
                Some(comm) => Step::Call(Call {
                    op: Op::Broadcast(self.rng.usize(..MOST_RANKS)),
                    comm,
                    stream: self.any(Resource::Stream)?,
                    from,
                    to: self.take(&mut buffers, |_| true)?,
                }),
            };
            self.push(step);
        }
        self.push(Step::Drop(Resource::Buffer(from)));
        Some(())
    }

    fn copy(&mut self, from: usize, buffers: &mut Vec<usize>) -> Option<Step> {
        let (stream, to) = (self.any(Resource::Stream)?, self.take(buffers, |_| true)?);
        self.latest = to;
        Some(Step::Copy { stream, from, to })
    }

    fn new_routine(&mut self) -> Option<usize> {
        let (stream, mut buffers) = (self.any(Resource::Stream)?, self.usable(Resource::Buffer));
        let count = self.rng.usize(1..=3);
        let routine = if self.rng.bool() {
            let groups = (0..count).filter_map(|_| self.group(&mut buffers.clone(), true));
            let groups = Some(Vec::from_iter(groups)).filter(|it| !it.is_empty())?;
            Routine::Graph { stream, groups }
        } else {
            Routine::Buckets {
                comm: self.any_nccl()?,
                stream,
                buffers: (0..count)
                    .map(|_| self.take(&mut buffers, |_| true))
                    .collect::<Option<_>>()?,
                per_bucket: self.rng.usize(1..=2),
                one_by_one: self.rng.bool(),
            }
        };
        Some(self.add_routine(routine))
    }

    /// No two of its calls share a buffer.
    fn group(&mut self, buffers: &mut Vec<usize>, is_captured: bool) -> Option<Vec<Call>> {
        if is_captured {
            buffers.retain(|&buffer| self.program.buffers[buffer].0 != Memory::Slice);
        }
        let calls = (0..self.rng.usize(1..=3)).filter_map(|_| {
            let comm = self.any_nccl()?;
            self.call(comm, buffers, true)
        });
        let mut calls = Vec::from_iter(calls);
        // NCCL may launch each communicator's share where the rank's first call on it stands. Not
        // every rank has a part in a send, so another order would deadlock in plain NCCL too.
        calls.sort_by_key(|call| call.comm);
        Some(calls).filter(|calls| !calls.is_empty())
    }

    fn call(&mut self, comm: usize, buffers: &mut Vec<usize>, is_grouped: bool) -> Option<Call> {
        use Op::*;
        let (is_team, gpus) = (
            self.program.comms[comm].is_team(),
            self.program.machine.gpus,
        );
        let [a, b] = [(); 2].map(|()| self.rng.usize(..MOST_RANKS));
        let mut ops = vec![Shift(a)];
        if !is_team || gpus != Gpus::SharedWithoutMps {
            ops.extend([AllReduce, AllReduce, AllReduce, Broadcast(a), AllToAll]);
        }
        match is_team {
            true => ops.extend([Get(a), Barrier]),
            false => ops.extend([Reduce(a), AllGather, ReduceScatter, Send(a, b)]),
        }
        if !is_team && !is_grouped {
            ops.extend([Pipeline, Barrier]);
        }
        let op = pick(&mut self.rng, &ops);
        let is_in_place = match op {
            Reduce(_) | AllGather | ReduceScatter | Pipeline | Barrier => true,
            AllReduce | Broadcast(_) => !is_team && self.rng.bool(),
            _ => false,
        };
        // Only a put's source and a get's destination may be ordinary memory, except over a network.
        let suits = |may_be_ordinary: bool| {
            move |memory| {
                !is_team || memory == Memory::Symmetric || may_be_ordinary && gpus != Gpus::Remote
            }
        };
        let from = self.take(buffers, suits(op == Shift(a)))?;
        let to = match is_in_place {
            true => from,
            false => self.take(buffers, suits(op == Get(a)))?,
        };
        self.latest = to;
        Some(Call {
            op,
            comm,
            stream: self.any(Resource::Stream)?,
            from,
            to,
        })
    }
}
