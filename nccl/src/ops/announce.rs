//! What the job is told of an operation, to number it and to compare it across ranks.

use std::borrow::Cow;
use std::sync::atomic::Ordering;

use gpucomm_bootstrap::backend::{Direction, Memory, Operation, fingerprint};

use super::call::{Call, Kind};
use crate::comm::{Core, in_lock_order};
use crate::{Communicator, Result};

pub(crate) struct Announcement<'a> {
    operation: Operation,
    route: Route<'a>,
}

/// The transfers that NCCL makes of an operation. It pairs all those of two ranks in one order.
enum Route<'a> {
    None,
    One(usize, Direction),
    AllToAll,
    /// Each rank's transfer with this root, as the others see it.
    Root(usize, Direction),
    /// The counts to send, where a single one goes to every rank, and the counts to receive.
    Uneven([Cow<'a, [usize]>; 2]),
}

impl Announcement<'_> {
    #[inline(always)]
    pub(crate) fn send(&self, comm: &Communicator) -> Result<()> {
        self.route.send(self.operation, comm)
    }

    /// For a graph, which announces its operations again at each replay.
    pub(crate) fn into_owned(self) -> Announcement<'static> {
        Announcement {
            operation: self.operation,
            route: self.route.into_owned(),
        }
    }
}

impl Route<'_> {
    #[inline(always)]
    fn send(&self, operation: Operation, comm: &Communicator) -> Result<()> {
        let channel = &comm.core.channel;
        Ok(match *self {
            Route::None => channel.begin(&operation),
            Route::One(peer, direction) => {
                channel.begin_transfer(operation.spill(), peer, direction)
            }
            _ => channel.begin_with_parts(operation.spill(), self.parts(comm.rank(), comm.size())),
        }?)
    }

    fn parts(&self, rank: usize, size: usize) -> impl Iterator<Item = (usize, Direction, usize)> {
        let all = (0..size).flat_map(|peer| [(peer, Direction::Send), (peer, Direction::Receive)]);
        all.filter_map(move |(peer, direction)| {
            let count = match self {
                &Route::Root(root, way) if rank == root => (direction != way).then_some(0)?,
                &Route::Root(root, way) => (peer == root && direction == way).then_some(0)?,
                Route::Uneven(counts) => {
                    let counts = &counts[direction as usize];
                    counts[peer.min(counts.len() - 1)]
                }
                _ => 0,
            };
            Some((peer, direction, count))
        })
    }

    fn into_owned(self) -> Route<'static> {
        match self {
            Route::None => Route::None,
            Route::One(peer, direction) => Route::One(peer, direction),
            Route::AllToAll => Route::AllToAll,
            Route::Root(root, direction) => Route::Root(root, direction),
            Route::Uneven(counts) => Route::Uneven(counts.map(|it| it.into_owned().into())),
        }
    }
}

/// The announcement of each call of a group. Those of one communicator keep their order.
pub(crate) fn of_group<'a>(
    calls: &[Call<'a>],
) -> impl Iterator<Item = (&'a Communicator, Announcement<'a>)> {
    in_lock_order(calls.iter().map(|call| &*call.comm.core)).flat_map(move |core| {
        let own = calls
            .iter()
            .filter(move |call| std::ptr::eq(&*call.comm.core, core));
        // NCCL chooses one algorithm for a group's collectives, and shares its channels among them.
        let is_fused = |call: &&Call<'_>| !call.kind.is_made_of_transfers();
        let fused = own.clone().filter(is_fused).count();
        own.map(move |call| {
            let mut announcement = call.announcement(call.named_memory());
            if let Some((.., taken)) = call.substituted().filter(|_| calls.len() == 1) {
                let own = fingerprint_of(announcement.operation.memory);
                (announcement.operation.memory, announcement.route) =
                    (Memory::Route(taken.name ^ own), Route::None);
            }
            if is_fused(&call) {
                announcement.operation.others_in_group = fused - 1;
            }
            (call.comm, announcement)
        })
    })
}

/// A substitute does not use NCCL's windows, but it must not mix up buckets either.
fn fingerprint_of(memory: Memory) -> u64 {
    match memory {
        Memory::Bucket { index, set, layout } => {
            fingerprint([index.into(), set.into(), layout].into_iter())
        }
        _ => 0,
    }
}

impl<'a> Call<'a> {
    /// Tells the job. Most calls name no memory, and with that as a constant their description is built
    /// in place.
    #[inline(always)]
    pub(crate) fn announce(&self) -> Result<()> {
        if self.memory.is_some() || self.has_registered() {
            return self.spill().announce_with_memory();
        }
        let Announcement { operation, route } = self.announcement(Memory::Any);
        route.send(operation, self.comm)
    }

    #[inline(never)]
    fn announce_with_memory(&self) -> Result<()> {
        self.announcement(self.named_memory()).send(self.comm)
    }

    #[inline(always)]
    fn has_registered(&self) -> bool {
        self.comm.core.has_registered.load(Ordering::Relaxed)
    }

    fn named_memory(&self) -> Memory {
        match self.memory {
            Some(&memory) => memory,
            None if self.has_registered() => self.place_in_windows(),
            None => Memory::Any,
        }
    }

    #[inline(always)]
    fn announcement(&self, memory: Memory) -> Announcement<'a> {
        let (op, root, route) = match self.kind {
            Kind::AllReduce((op, _)) | Kind::ReduceScatter((op, _)) => {
                (op.name(), None, Route::None)
            }
            Kind::Reduce((op, _), root) => (op.name(), Some(root), Route::None),
            Kind::Broadcast(root) => ("", Some(root), Route::None),
            Kind::AllGather => ("", None, Route::None),
            Kind::AllToAll => ("", None, Route::AllToAll),
            Kind::Gather(root) => ("", Some(root), Route::Root(root, Direction::Send)),
            Kind::Scatter(root) => ("", Some(root), Route::Root(root, Direction::Receive)),
            Kind::Send(peer) => ("", None, Route::One(peer, Direction::Send)),
            Kind::Recv(peer) => ("", None, Route::One(peer, Direction::Receive)),
            Kind::AllGatherUneven(counts) => {
                let own = &counts[self.comm.rank()..][..1];
                ("", None, Route::Uneven([own.into(), counts.into()]))
            }
            Kind::AllToAllUneven { send, recv } => {
                ("", None, Route::Uneven([send.into(), recv.into()]))
            }
        };
        let operation = Operation {
            name: self.name,
            count: self.count,
            dtype: self.data_type.name(),
            op,
            root,
            others_in_group: 0,
            memory,
        };
        Announcement { operation, route }
    }

    /// In a symmetric window, NCCL reaches the peers' buffers at the offsets of this rank's.
    fn place_in_windows(&self) -> Memory {
        let reached = match self.kind {
            _ if self.count == 0 => [None, None],
            Kind::AllReduce(_) => [Some(self.src), Some(self.dst)],
            Kind::ReduceScatter(_) => [Some(self.src), None],
            Kind::AllGather | Kind::AllToAll => [None, Some(self.dst)],
            _ => [None, None],
        };
        match reached.map(|address| self.comm.core.place_in_windows(address?)) {
            [None, None] => Memory::Any,
            places => Memory::Windows(places.map(Option::unwrap_or_default)),
        }
    }
}

impl Core {
    /// The symmetric window that holds `address`, from 1 on, and the offset there.
    fn place_in_windows(&self, address: u64) -> Option<(u32, u64)> {
        let registered = self.raw.registered.lock();
        let mut windows = (1..).zip(registered.iter().filter(|it| it.is_symmetric));
        windows.find_map(|(number, window)| {
            let offset = address.checked_sub(window.region.ptr())?;
            (offset < window.region.num_bytes() as u64).then_some((number, offset))
        })
    }
}
