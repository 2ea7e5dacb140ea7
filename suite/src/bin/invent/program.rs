//! What a program is, and its text. All ranks run the same steps, each as far as they concern it.

use std::fmt;

use ron::ser::PrettyConfig;
use serde::{Deserialize, Serialize};

/// Steps name communicators, streams, buffers and routines by their index.
#[derive(Debug, Deserialize, Serialize)]
pub struct Program {
    pub ranks: usize,
    pub machine: Machine,
    pub checked: bool,
    pub nonblocking: bool,
    pub streams: usize,
    /// Whether stream 0 is CUDA's default stream.
    pub default_stream: bool,
    /// The `u32`s in every buffer. Any number of ranks divides it.
    pub len: usize,
    pub comms: Vec<Comm>,
    /// Each with the stream that allocates it.
    pub buffers: Vec<(Memory, usize)>,
    pub routines: Vec<Routine>,
    /// Each with its thread. Thread 0 is the main one, and waits while the others run side by side.
    pub steps: Vec<(usize, Step)>,
    pub ending: Ending,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Machine {
    pub gpus: Gpus,
    /// Whether ranks that share a real GPU use sockets, and not NCCL's peer transport.
    pub sockets: bool,
    /// The simulator's release of NCCL.
    pub nccl: (u8, u8, u8),
    /// How long the simulator holds back work that nobody waits for.
    pub delay_ms: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Gpus {
    Local,
    Multicast,
    Remote,
    SharedWithMps,
    /// NVSHMEM then has only its world's barrier, puts and gets.
    SharedWithoutMps,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Comm {
    /// The communicators that one split makes, each with its members in order.
    Nccl(Vec<Vec<usize>>),
    /// An NVSHMEM team, whose members are evenly spaced.
    Team(Vec<usize>),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Memory {
    Slice,
    Shared,
    Symmetric,
}

/// Work that is prepared when it first runs, and kept for later runs.
#[derive(Debug, Deserialize, Serialize)]
pub enum Routine {
    Graph {
        stream: usize,
        groups: Vec<Vec<Call>>,
    },
    /// A graph that cudarc captures and replays, with calls of both libraries.
    Foreign { stream: usize, calls: Vec<Call> },
    /// Sums the buffers in place, `one_by_one` through `pack` and `unpack`, or else in one call.
    Buckets {
        comm: usize,
        stream: usize,
        buffers: Vec<usize>,
        per_bucket: usize,
        one_by_one: bool,
    },
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Step {
    Call(Call),
    Group(Vec<Call>),
    /// Starts a call on the side stream of its own, with a handle that owns its buffers.
    Start(Call),
    /// Ends that handle. A program has one at a time.
    Finish(Finish),
    Run(usize),
    /// One of cudarc's copies.
    Copy {
        stream: usize,
        from: usize,
        to: usize,
    },
    /// Copies a buffer to the host, for the verdict.
    Read {
        stream: usize,
        buffer: usize,
        wait: Wait,
    },
    /// Waits for every stream.
    Settle(Wait),
    /// Goes on with a new communicator of the same members.
    Split(usize),
    Drop(Resource),
    Pause {
        ranks: Vec<usize>,
        millis: u64,
    },
    Fault(usize, Fault),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Finish {
    Join,
    Wait,
    Await,
    /// Polls a future once, and drops it with the buffers.
    Cancel,
}

/// An operation, which is in place if its two buffers are the same.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Call {
    pub op: Op,
    pub comm: usize,
    pub stream: usize,
    pub from: usize,
    pub to: usize,
}

/// Roots and distances are brought into range by [`Place`], since communicators differ in size.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Op {
    AllReduce,
    Reduce(usize),
    Broadcast(usize),
    AllGather,
    ReduceScatter,
    AllToAll,
    /// Every member sends, or puts, to the one at this distance ahead.
    Shift(usize),
    /// Every member gets from the one at this distance behind.
    Get(usize),
    /// One member sends to the one at this distance ahead.
    Send(usize, usize),
    /// Each member receives from the one before it, and then sends that on.
    Pipeline,
    Barrier,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Wait {
    /// Our `synchronize` on this communicator or team. A rank that is no member polls.
    Synchronize(usize),
    /// The same through a future.
    Await(usize),
    /// Polls an event and `Job::check`.
    Poll,
    CudarcSynchronize,
    /// The copy to the host is itself the wait.
    CudarcCopy,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Resource {
    Comm(usize),
    Stream(usize),
    Buffer(usize),
    Routine(usize),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Fault {
    Exit,
    /// Exits with status 0.
    Quit,
    Kill,
    Panic,
    /// Returns an error of its own, and so drops all that it has.
    Return,
    /// Stands still until all other ranks have ended.
    Stall,
    /// Stands still until another rank has an error, and then goes on.
    Lag,
    Gpu,
    /// Makes no call after the GPU's fault.
    GpuThenStall,
    /// Makes [another call](Call::differing) in place of that of the next step.
    Differ,
}

/// What the healthy ranks do after their last step, or their first error.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Ending {
    /// Drop everything, with work in flight.
    Drop,
    /// Wait for all work first.
    Wait,
    /// Go on with a communicator of the healthy ranks that was idle so far.
    Idle,
    /// Go on with `Job::survivors`.
    Survivors,
}

/// A rank's place among the members of a communicator.
#[derive(Clone, Copy)]
pub struct Place {
    pub index: usize,
    pub size: usize,
}

impl Place {
    pub fn root(self, root: usize) -> usize {
        root % self.size
    }

    /// Another member, whatever the distance.
    pub fn ahead(self, distance: usize) -> usize {
        (self.index + 1 + distance % (self.size - 1)) % self.size
    }

    /// The member that this one is [ahead](Self::ahead) of.
    pub fn behind(self, distance: usize) -> usize {
        (self.index + self.size - 1 - distance % (self.size - 1)) % self.size
    }
}

impl Comm {
    pub fn parts(&self) -> &[Vec<usize>] {
        match self {
            Self::Nccl(parts) => parts,
            Self::Team(members) => std::slice::from_ref(members),
        }
    }

    pub fn place(&self, rank: usize) -> Option<Place> {
        self.parts().iter().find_map(|members| {
            let (index, size) = (members.iter().position(|&it| it == rank)?, members.len());
            Some(Place { index, size })
        })
    }

    pub fn is_team(&self) -> bool {
        matches!(self, Self::Team(_))
    }
}

impl Routine {
    /// The calls that have the same result.
    pub fn calls(&self) -> Vec<Call> {
        match *self {
            Self::Graph { stream, ref groups } => {
                let calls = groups.iter().flatten();
                calls.map(|&call| Call { stream, ..call }).collect()
            }
            Self::Foreign { ref calls, .. } => calls.clone(),
            Self::Buckets {
                comm,
                stream,
                ref buffers,
                ..
            } => {
                let sum = |&to| Call {
                    op: Op::AllReduce,
                    comm,
                    stream,
                    from: to,
                    to,
                };
                buffers.iter().map(sum).collect()
            }
        }
    }
}

impl Resource {
    pub fn index(self) -> usize {
        let (Self::Comm(index) | Self::Stream(index) | Self::Buffer(index) | Self::Routine(index)) =
            self;
        index
    }
}

impl Call {
    /// A call on the same buffers that does not match this one. It cannot finish without every member.
    pub fn differing(self) -> Self {
        let op = match self.op {
            Op::AllReduce if self.from == self.to => Op::AllGather,
            Op::AllReduce => Op::AllToAll,
            _ => Op::AllReduce,
        };
        Self { op, ..self }
    }
}

impl Op {
    /// Whether the member at `place` writes the operation's destination.
    pub fn writes(self, place: Place) -> bool {
        match self {
            Self::Send(sender, distance) => place.behind(distance) == place.root(sender),
            Self::Pipeline => place.index > 0,
            Self::Barrier => false,
            _ => true,
        }
    }
}

impl Program {
    /// The faulty rank, and what it does.
    pub fn fault(&self) -> Option<(usize, Fault)> {
        self.steps.iter().find_map(|(_, step)| match *step {
            Step::Fault(rank, fault) => Some((rank, fault)),
            _ => None,
        })
    }

    /// The operations that a step comes to.
    pub fn calls(&self, step: &Step) -> Vec<Call> {
        match step {
            Step::Call(call) | Step::Start(call) => vec![*call],
            Step::Group(calls) => calls.clone(),
            Step::Run(routine) => self.routines[*routine].calls(),
            _ => Vec::new(),
        }
    }

    pub fn healthy_ranks(&self) -> Vec<usize> {
        let faulty = self.fault().map(|(rank, _)| rank);
        (0..self.ranks).filter(|&it| Some(it) != faulty).collect()
    }

    /// Whether only a deadline can show the fault.
    pub fn stalls(&self) -> bool {
        matches!(self.fault(), Some((_, Fault::Stall | Fault::Lag)))
    }

    pub fn has_teams(&self) -> bool {
        self.comms.iter().any(Comm::is_team)
    }

    /// Whether communicator 0 is NCCL's, with all ranks in their order.
    pub fn starts_with_world(&self) -> bool {
        matches!(&self.comms[0], Comm::Nccl(parts) if parts[0].iter().copied().eq(0..self.ranks))
    }

    pub fn has_revoke(&self) -> bool {
        self.machine.nccl >= (2, 28, 7)
    }

    /// Whether every healthy rank must get its error from a call. Otherwise the grace may end one,
    /// since neither cudarc's waits, nor NVSHMEM, nor an NCCL without revoke can be interrupted.
    pub fn is_interruptible(&self) -> bool {
        let waits_in_cudarc = self.steps.iter().any(|(_, step)| {
            matches!(step, Step::Read { wait, .. } | Step::Settle(wait)
                if matches!(wait, Wait::CudarcSynchronize | Wait::CudarcCopy))
        });
        self.has_revoke() && !waits_in_cudarc && !self.has_teams() && self.ending != Ending::Drop
    }

    /// The indices of the steps, cut where threads start and where they have all ended.
    pub fn phases(&self) -> Vec<Vec<usize>> {
        let is_main = |index: usize| self.steps[index].0 == 0;
        let all = Vec::from_iter(0..self.steps.len());
        let phases = all.chunk_by(|&a, &b| is_main(a) == is_main(b));
        phases.map(Vec::from).collect()
    }
}

/// The text has a numbered line for each step, and `ron::from_str` reads it.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let style = PrettyConfig::new().depth_limit(2).enumerate_arrays(true);
        f.write_str(&ron::ser::to_string_pretty(self, style).map_err(|_| fmt::Error)?)
    }
}
