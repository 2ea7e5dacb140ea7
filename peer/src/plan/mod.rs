//! What each kernel is to do for a call. This is arithmetic alone, so the tests can check it on the host.

use cudarc::driver::sys::CUdeviceptr;

use crate::kernels::{CONTROL_BYTES, Exchange, IN_TURN, MAX_RANKS, Phase, Plan, Sum, THREADS};
use crate::route::Operation;

/// What one thread moves at a time, in the kernel with barriers and in that with flags.
const PACK: u64 = 16;
const LINE: u64 = 8;

/// The kernels count bytes in 32 bits.
const LONGEST: u64 = 1 << 30;

/// An address on this rank, and the distance from each rank's to the next one's, if peers can be reached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub own: CUdeviceptr,
    pub stride: u64,
}

/// A call with checked arguments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub operation: Operation,
    pub root: usize,
    pub sum: Sum,
    /// Of one part, which is not empty.
    pub bytes: u64,
    pub src: Place,
    pub dst: Place,
}

/// One rank's view of the workspaces. Each has its control words, two halves of lines, and two halves
/// for staging.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub rank: usize,
    pub size: usize,
    pub max_blocks: u32,
    workspace: Place,
    /// The room for one sender's lines in one half.
    line_slot: u64,
    pub stage: u64,
    pub half: u64,
}

impl Layout {
    pub fn new(rank: usize, size: usize, max_blocks: u32, workspace: Place) -> Self {
        let room = workspace.stride - CONTROL_BYTES;
        let line_slot = workspace.stride / 8 / size as u64 / 128 * 128;
        let lines = 2 * size as u64 * line_slot;
        Self {
            rank,
            size,
            max_blocks,
            workspace,
            line_slot,
            stage: CONTROL_BYTES + lines,
            half: (room - lines) / 2 / 128 * 128,
        }
    }

    /// The room for one sender's part in a half for staging.
    #[inline]
    pub fn slot(&self) -> u64 {
        self.half / self.size as u64 / PACK * PACK
    }

    /// Whether parts of this size can go with flags, which double them.
    #[inline]
    pub fn fits_lines(&self, bytes: u64) -> bool {
        bytes <= self.line_slot / 2
    }

    /// The one launch of a call that [fits the lines](Self::fits_lines), and its blocks.
    #[inline]
    pub fn exchange(&self, call: &Call) -> (Exchange, u32) {
        let (src_stride, dst_stride, root) = match call.operation {
            Operation::ReduceScatter => (call.bytes, 0, MAX_RANKS),
            Operation::AllGather => (0, call.bytes, MAX_RANKS),
            Operation::AllToAll => (call.bytes, call.bytes, MAX_RANKS),
            Operation::Broadcast => (0, 0, call.root),
            _ => (0, 0, MAX_RANKS),
        };
        let exchange = Exchange {
            src: call.src.own,
            dst: call.dst.own,
            src_stride,
            dst_stride,
            inbox: CONTROL_BYTES,
            slot: self.line_slot,
            bytes: call.bytes as u32,
            sum: call.sum,
            root: root as u32,
        };
        (exchange, self.blocks(call.bytes, LINE))
    }

    /// The launches of a call with barriers, each with its blocks. A `direct` one needs the places
    /// that [`reached`] names.
    #[inline]
    pub fn plans(&self, call: &Call, is_direct: bool) -> impl Iterator<Item = (Plan, u32)> {
        let longest = match call.operation {
            _ if is_direct => LONGEST,
            Operation::ReduceScatter | Operation::AllToAll => self.slot(),
            _ => self.slot() * self.size as u64,
        };
        (0..call.bytes).step_by(longest as usize).map(move |start| {
            let len = longest.min(call.bytes - start);
            let share = match call.operation {
                Operation::AllReduce => len.div_ceil(self.size as u64),
                _ => len,
            };
            let mut chunk = Chunk {
                layout: self,
                call,
                start,
                len,
                share: share.next_multiple_of(PACK),
                plan: Plan::default(),
            };
            if is_direct {
                chunk.direct()
            } else {
                chunk.staged()
            }
            chunk.plan.half = self.half;
            // Two packs for each thread were faster than one: fewer blocks meet at each barrier.
            (chunk.plan, self.blocks(share, 2 * PACK))
        })
    }

    /// It depends only on what all ranks agree on.
    #[inline]
    fn blocks(&self, bytes: u64, each: u64) -> u32 {
        bytes
            .div_ceil(each * u64::from(THREADS))
            .min(self.max_blocks.into()) as u32
    }
}

/// Whether a direct call reaches the peers' sources, and their destinations.
#[inline]
pub(crate) fn reached(operation: Operation) -> [bool; 2] {
    match operation {
        Operation::AllReduce => [true, true],
        Operation::ReduceScatter => [true, false],
        _ => [false, true],
    }
}

/// The `len` bytes from `start` on, of every part.
struct Chunk<'a> {
    layout: &'a Layout,
    call: &'a Call,
    start: u64,
    len: u64,
    /// How much of it one rank sums or stages, in whole packs.
    share: u64,
    plan: Plan,
}

impl Chunk<'_> {
    /// No rank touches a peer's buffer before that peer has begun, or after it has ended.
    fn direct(&mut self) {
        let (Call { src, dst, root, .. }, me) = (*self.call, self.layout.rank);
        self.plan.starts_with_barrier = 1;
        match self.call.operation {
            Operation::AllReduce => {
                let from = self.ranks().map(|rank| self.piece(src, rank, me));
                let to = self.rotated().map(|rank| self.piece(dst, rank, me));
                self.push(self.sum(from, to));
            }
            Operation::ReduceScatter => {
                let from = self.ranks().map(|rank| self.piece(src, rank, me));
                self.push(self.sum(from, [self.piece(dst, me, 0)]));
            }
            Operation::Broadcast => {
                let to = self.rotated().filter(|_| me == root);
                self.push(copy(to.map(|rank| {
                    (self.piece(src, me, 0), self.piece(dst, rank, 0), self.len)
                })));
            }
            operation => self.push(copy(self.rotated().map(|rank| {
                let part = if operation == Operation::AllToAll {
                    rank
                } else {
                    0
                };
                (
                    self.piece(src, me, part),
                    self.piece(dst, rank, me),
                    self.len,
                )
            }))),
        }
        self.plan.phases[0].ends_in_barrier = 1;
    }

    /// Peers may still read the workspace when this rank has ended. The turns make that safe.
    fn staged(&mut self) {
        let (Call { src, dst, root, .. }, me) = (*self.call, self.layout.rank);
        let peers = self.rotated().skip(1);
        let scatter = |rank| {
            (
                self.piece(src, me, rank),
                self.slot(rank, me),
                self.len_of(rank),
            )
        };
        let addend = |rank| {
            if rank == me {
                self.piece(src, me, me)
            } else {
                self.slot(me, rank)
            }
        };
        let publish = |part| {
            [self.slot(me, 0), self.piece(dst, me, part)]
                .map(|to| (self.piece(src, me, 0), to, self.len))
        };
        let fetch = |from, rank| (from, self.piece(dst, me, rank), self.len_of(rank));
        let (first, second, third) = match self.call.operation {
            Operation::AllReduce => (
                copy(peers.clone().map(scatter)),
                self.sum(
                    self.ranks().map(addend),
                    [self.slot(me, me), self.piece(dst, me, me)],
                ),
                Some(copy(peers.map(|rank| fetch(self.slot(rank, rank), rank)))),
            ),
            Operation::ReduceScatter => (
                copy(peers.map(scatter)),
                self.sum(self.ranks().map(addend), [self.piece(dst, me, 0)]),
                None,
            ),
            Operation::AllGather => (
                copy(publish(me)),
                copy(peers.map(|rank| fetch(self.slot(rank, 0), rank))),
                None,
            ),
            Operation::Broadcast if me == root => (copy(publish(0)), copy([]), None),
            Operation::Broadcast => (copy([]), copy([fetch(self.slot(root, 0), 0)]), None),
            _ => (
                copy(peers.clone().map(scatter).chain([fetch(addend(me), me)])),
                copy(peers.map(|rank| fetch(self.slot(me, rank), rank))),
                None,
            ),
        };
        [first, second]
            .into_iter()
            .chain(third)
            .for_each(|phase| self.push(phase));
    }

    fn ranks(&self) -> std::ops::Range<usize> {
        0..self.layout.size
    }

    /// All ranks, from this one on, so that they do not all turn to the same peer first.
    fn rotated(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.layout.rank..self.layout.size).chain(0..self.layout.rank)
    }

    /// This chunk of a part, in the buffer of `rank`. The parts of an all-reduce are the ranks' shares.
    fn piece(&self, place: Place, rank: usize, part: usize) -> CUdeviceptr {
        let between = match self.call.operation {
            Operation::AllReduce => self.share,
            _ => self.call.bytes,
        };
        self.on(place, rank) + self.start + part as u64 * between
    }

    fn len_of(&self, part: usize) -> u64 {
        match self.call.operation {
            Operation::AllReduce => self
                .len
                .saturating_sub(part as u64 * self.share)
                .min(self.share),
            _ => self.len,
        }
    }

    fn slot(&self, rank: usize, nth: usize) -> CUdeviceptr {
        let start = self.on(self.layout.workspace, rank) + self.layout.stage;
        IN_TURN | (start + nth as u64 * self.share)
    }

    fn on(&self, place: Place, rank: usize) -> CUdeviceptr {
        place.own + rank as u64 * place.stride - self.layout.rank as u64 * place.stride
    }

    /// Sums this rank's share.
    fn sum(
        &self,
        from: impl Iterator<Item = CUdeviceptr>,
        to: impl IntoIterator<Item = CUdeviceptr>,
    ) -> Phase {
        let mut phase = Phase {
            sum: self.call.sum,
            ..Phase::default()
        };
        for (at, address) in from.enumerate() {
            (phase.from[at], phase.bytes[at]) = (address, self.len_of(self.layout.rank) as u32);
            phase.sources += 1;
        }
        for (at, address) in to.into_iter().enumerate() {
            phase.to[at] = address;
            phase.targets += 1;
        }
        phase
    }

    /// Adds a phase behind a barrier.
    fn push(&mut self, phase: Phase) {
        let (earlier, rest) = self.plan.phases.split_at_mut(self.plan.count as usize);
        earlier.iter_mut().for_each(|it| it.ends_in_barrier = 1);
        rest[0] = phase;
        self.plan.count += 1;
    }
}

/// Each copy is a source, a target and a length.
fn copy(copies: impl IntoIterator<Item = (CUdeviceptr, CUdeviceptr, u64)>) -> Phase {
    let mut phase = Phase::default();
    let needed = copies.into_iter().filter(|(from, to, _)| from != to);
    for (at, (from, to, bytes)) in needed.enumerate() {
        (phase.from[at], phase.to[at], phase.bytes[at]) = (from, to, bytes as u32);
        phase.sources += 1;
    }
    phase
}

#[cfg(test)]
mod tests;
