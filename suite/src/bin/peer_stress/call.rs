//! A random call, and the memory that it works on.

use anyhow::{Result, ensure};
use gpucomm_peer::{Operation, Peer};
use nccl::{DataType, Dynamic, Group, Shared, Sum};

use crate::reference;

const MEMORY_BYTES: usize = 16 << 20;

/// Around each buffer. It must not change.
const GUARD: usize = 32;
const FILLER: u8 = 0xa5;

#[derive(Debug)]
pub struct Call {
    pub operation: Operation,
    pub data_type: DataType,
    pub ranks: usize,
    pub root: usize,
    /// Of one part.
    pub count: usize,
    /// Decides the inputs.
    pub salt: u64,
    is_in_place: bool,
    /// Where the source and the destination lie.
    starts: [usize; 2],
}

pub type Buffers = [Dynamic<Shared<u8>>; 2];

impl Call {
    /// At most `count`, and as many as fit the memory.
    pub fn draw_many(random: &mut fastrand::Rng, ranks: usize, count: usize) -> Vec<Self> {
        let mut free = GUARD;
        let calls = std::iter::repeat_with(|| {
            let mut call = Self::draw(random, ranks);
            for nth in 0..2 {
                let size = call.data_type.size();
                let shift = if random.bool() {
                    0
                } else {
                    random.usize(..16 / size) * size
                };
                call.starts[nth] = free.next_multiple_of(16) + shift;
                free = call.starts[nth] + call.total() * size + GUARD;
            }
            (free <= MEMORY_BYTES).then_some(call)
        });
        calls.map_while(|call| call).take(count).collect()
    }

    fn draw(random: &mut fastrand::Rng, ranks: usize) -> Self {
        use Operation::*;
        let operation =
            [AllReduce, ReduceScatter, AllGather, Broadcast, AllToAll][random.usize(..5)];
        let types = if matches!(operation, AllReduce | ReduceScatter) {
            3
        } else {
            4
        };
        let most = match random.u32(..1000) {
            0 => (1 << 20) / ranks,
            1..30 => 40_000,
            _ => 1 << random.u32(..12),
        };
        let count = random.usize(1..=most);
        Self {
            operation,
            data_type: [DataType::F32, DataType::F16, DataType::BF16, DataType::U8]
                [random.usize(..types)],
            ranks,
            root: random.usize(..ranks),
            count: if random.bool() {
                count.next_multiple_of(16)
            } else {
                count
            },
            salt: random.u64(..),
            is_in_place: random.bool() && operation != AllToAll,
            starts: [0; 2],
        }
    }

    /// The length of the larger buffer.
    fn total(&self) -> usize {
        match self.operation {
            Operation::AllReduce | Operation::Broadcast => self.count,
            _ => self.count * self.ranks,
        }
    }

    /// The bytes of the source and of the destination.
    fn ranges(&self, rank: usize) -> [std::ops::Range<usize>; 2] {
        let short = [Operation::AllGather, Operation::ReduceScatter].map(|it| it == self.operation);
        [0, 1].map(|nth| {
            let (size, len) = (
                self.data_type.size(),
                if short[nth] { self.count } else { self.total() },
            );
            let start = match self.is_in_place {
                true => self.starts[0] + usize::from(short[nth]) * rank * self.count * size,
                false => self.starts[nth],
            };
            start..start + len * size
        })
    }

    pub fn record<'a>(
        &self,
        group: &mut Group<'_, 'a>,
        [src, dst]: &'a mut Buffers,
    ) -> nccl::Result<()> {
        match self.operation {
            Operation::AllReduce => group.all_reduce(src, dst, Sum),
            Operation::ReduceScatter => group.reduce_scatter(src, dst, Sum),
            Operation::AllGather => group.all_gather(src, dst),
            Operation::Broadcast => group.broadcast(Some(src), dst, self.root),
            _ => group.all_to_all(src, dst),
        }
    }
}

pub struct Memory(Shared<u8>);

impl Memory {
    pub fn ordinary(peer: &Peer) -> Result<Self> {
        Ok(Self(peer.stream().alloc_zeros(MEMORY_BYTES)?.into()))
    }

    pub fn own(peer: &Peer) -> Result<Self> {
        Ok(Self(peer.alloc(MEMORY_BYTES)?))
    }

    /// Gives each call its inputs.
    pub fn fill(&self, calls: &[Call], rank: usize) -> Result<Vec<Buffers>> {
        let image = before(calls, rank);
        self.0
            .stream()
            .memcpy_htod(&image, &mut self.0.slice(..image.len())?)?;
        let buffers = |call: &Call| {
            let [src, dst] = call.ranges(rank).map(|range| self.0.slice(range));
            Ok([
                Dynamic::new(src?, call.data_type)?,
                Dynamic::new(dst?, call.data_type)?,
            ])
        };
        calls.iter().map(buffers).collect()
    }

    /// Requires the right outputs, and that nothing else has changed.
    pub fn check(&self, calls: &[Call], rank: usize) -> Result<()> {
        let mut right = before(calls, rank);
        let mut got = self.0.stream().clone_dtoh(&self.0.slice(..right.len())?)?;
        for call in calls {
            let [_, dst] = call.ranges(rank);
            reference::output(call, rank, &mut right[dst.clone()]);
            reference::unify_nans(call, &mut got[dst.clone()]);
            ensure!(
                got[dst.clone()] == right[dst],
                "rank {rank} got a wrong result of {call:?}"
            );
        }
        ensure!(
            got == right,
            "rank {rank} had other bytes changed by one of {calls:?}"
        );
        Ok(())
    }
}

fn before(calls: &[Call], rank: usize) -> Vec<u8> {
    let end = |call: &Call| call.starts[1] + call.total() * call.data_type.size() + GUARD;
    let mut image = vec![FILLER; calls.last().map_or(0, end)];
    for call in calls {
        let [src, _] = call.ranges(rank);
        reference::input(call, rank, &mut image[src]);
    }
    image
}
