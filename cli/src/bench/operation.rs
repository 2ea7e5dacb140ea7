//! What each operation moves, what it should give, and how its bandwidth is counted.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Operation {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllToAll,
    Gather,
    Scatter,
    SendRecv,
    Put,
    Get,
    NvshmemReduce,
    NvshmemReduceScatter,
    NvshmemBroadcast,
    NvshmemCollect,
    NvshmemAllToAll,
    PeerAllReduce,
    /// On buffers that the peers can reach
    PeerAllReduceOwn,
    PeerReduceScatter,
    PeerBroadcast,
    PeerAllGather,
    PeerAllToAll,
    /// With equal counts, which are on the GPU
    PeerDispatch,
}

use Operation::*;

/// The input of `rank` at position `at`. Sums of these are exact.
pub(super) fn input(rank: usize, at: usize) -> f32 {
    ((rank * 31 + at) % 251 + 1) as f32
}

impl Operation {
    pub(super) fn uses_nvshmem(self) -> bool {
        self.pattern() != self && !self.uses_peer() || self == Get
    }

    pub(super) fn uses_peer(self) -> bool {
        self as u8 >= PeerAllReduce as u8
    }

    /// The NCCL operation that moves data in the same way.
    pub(super) fn pattern(self) -> Self {
        match self {
            Put => SendRecv,
            NvshmemReduce | PeerAllReduce | PeerAllReduceOwn => AllReduce,
            NvshmemReduceScatter | PeerReduceScatter => ReduceScatter,
            NvshmemBroadcast | PeerBroadcast => Broadcast,
            NvshmemCollect | PeerAllGather => AllGather,
            NvshmemAllToAll | PeerAllToAll | PeerDispatch => AllToAll,
            other => other,
        }
    }

    /// The lengths of source and destination.
    pub(super) fn lengths(self, part: usize, ranks: usize) -> (usize, usize) {
        match self.pattern() {
            ReduceScatter | Scatter => (part * ranks, part),
            AllGather | Gather => (part, part * ranks),
            AllToAll => (part * ranks, part * ranks),
            _ => (part, part),
        }
    }

    /// The size that is reported: that of the larger buffer.
    pub(super) fn bytes(self, part: usize, ranks: usize) -> usize {
        let (src, dst) = self.lengths(part, ranks);
        src.max(dst) * size_of::<f32>()
    }

    /// The length of a part that comes closest to a size of `bytes`.
    pub(super) fn part(self, bytes: usize, ranks: usize) -> usize {
        (bytes / self.bytes(1, ranks)).max(1)
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub(super) fn bus_factor(self, ranks: usize) -> f64 {
        let remote_share = (ranks - 1) as f64 / ranks as f64;
        match self.pattern() {
            AllReduce => 2.0 * remote_share,
            ReduceScatter | AllGather | AllToAll | Gather | Scatter => remote_share,
            _ => 1.0,
        }
    }

    /// What `rank` should hold at `at` afterwards. The root is rank 0; a destination starts zeroed.
    pub(super) fn expected(self, part: usize, rank: usize, ranks: usize, at: usize) -> f32 {
        let sum = |at| (0..ranks).map(|rank| input(rank, at)).sum();
        match self.pattern() {
            Reduce | Gather if rank != 0 => 0.0,
            AllReduce | Reduce => sum(at),
            ReduceScatter => sum(rank * part + at),
            Broadcast => input(0, at),
            AllGather | Gather => input(at / part, at % part),
            AllToAll => input(at / part, rank * part + at % part),
            Scatter => input(0, rank * part + at),
            Get => input((rank + 1) % ranks, at),
            _ => input((rank + ranks - 1) % ranks, at),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value()
            .map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bus_bandwidth_follows_nccl_tests() {
        let factors = [
            AllReduce,
            AllGather,
            ReduceScatter,
            AllToAll,
            Broadcast,
            Reduce,
            SendRecv,
        ];
        assert_eq!(
            factors.map(|it| it.bus_factor(8)),
            [1.75, 0.875, 0.875, 0.875, 1.0, 1.0, 1.0]
        );
    }

    #[test]
    fn the_size_is_that_of_the_larger_buffer() {
        assert_eq!(AllGather.lengths(AllGather.part(1024, 4), 4), (64, 256));
        assert_eq!(AllReduce.lengths(AllReduce.part(1024, 4), 4), (256, 256));
        assert_eq!(ReduceScatter.bytes(ReduceScatter.part(1024, 3), 3), 1020);
    }
}
