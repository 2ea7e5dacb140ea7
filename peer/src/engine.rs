//! Carrying out a communicator's collectives with this crate's kernels.

use std::sync::{Arc, Weak};

use cudarc::driver::DriverError;
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use gpucomm_bootstrap::backend::fingerprint;
use nccl::backend::{Collective, Substitute, Taken};
use parking_lot::RwLock;

use crate::board::Board;
use crate::kernels::{Kernels, Sum, Team};
use crate::mapping::Mapping;
use crate::plan::{self, Call, Layout, Place};
use crate::route::{self, Operation, Route, Table};

/// One rank's kernels and workspace. Its communicator keeps it until those kernels have run.
#[derive(Debug)]
pub(crate) struct Engine {
    /// The same on all ranks, and no other engine's.
    pub id: u64,
    pub kernels: Kernels,
    pub layout: Layout,
    pub team: Team,
    /// The blocks of an uneven exchange.
    pub uneven_blocks: u32,
    pub table: Table,
    board: Board,
    allocations: RwLock<Allocations>,
    _workspace: Mapping,
}

#[derive(Debug, Default)]
struct Allocations {
    count: u64,
    /// With the number that all ranks have for each, this rank's address, and the stride.
    live: Vec<(u64, Place, Weak<Mapping>)>,
}

impl Engine {
    pub fn new(
        id: u64,
        (rank, size): (usize, usize),
        [max_blocks, uneven_blocks]: [u32; 2],
        (kernels, board, workspace): (Kernels, Board, Mapping),
    ) -> Self {
        let place = Place {
            own: workspace.of(rank),
            stride: workspace.stride,
        };
        Self {
            id,
            kernels,
            layout: Layout::new(rank, size, max_blocks, place),
            team: Team {
                start: workspace.start,
                stride: workspace.stride,
                board: board.address(),
                rank: rank as u32,
                size: size as u32,
            },
            uneven_blocks,
            table: Table::default(),
            board,
            allocations: RwLock::default(),
            _workspace: workspace,
        }
    }

    /// Lets calls on this memory be direct. All ranks add theirs in one order.
    pub fn add(&self, mapping: &Arc<Mapping>) {
        let place = Place {
            own: mapping.of(self.layout.rank),
            stride: mapping.stride,
        };
        let allocations = &mut *self.allocations.write();
        allocations.count += 1;
        allocations.live.retain(|it| it.2.strong_count() > 0);
        (allocations.live).push((allocations.count, place, Arc::downgrade(mapping)));
    }

    /// If the `len` bytes at `address` are of this engine's allocator, its stride and a name for that place.
    fn find(&self, address: CUdeviceptr, len: u64) -> Option<(u64, u64)> {
        let allocations = self.allocations.read();
        allocations
            .live
            .iter()
            .find_map(|(number, place, mapping)| {
                let offset = address.checked_sub(place.own)?;
                let holds_it = offset + len <= place.stride && mapping.strong_count() > 0;
                holds_it.then(|| (place.stride, fingerprint([*number, offset].into_iter())))
            })
    }

    /// The route of a call whose parts have this size. `is_own` is asked only if that matters.
    #[inline]
    pub fn route(&self, operation: Operation, bytes: u64, is_own: impl FnOnce() -> bool) -> Route {
        let total = bytes as usize * route::parts(operation, self.layout.size);
        match self.table.get(operation, total) {
            [ordinary, own] if ordinary != own && is_own() => own,
            [ordinary, _] => ordinary,
        }
        .or_staged(self.layout.fits_lines(bytes))
    }

    /// The call and its route, with a name for all that the ranks must agree on beside its arguments.
    #[inline]
    fn choose(&self, it: &Collective) -> Option<(Call, Route, u64)> {
        let sum = match route::sums(it.operation) {
            true => Sum::of(it.data_type)?,
            false => Sum::None,
        };
        let bytes = (it.count * it.data_type.size()) as u64;
        let mut places = [it.src, it.dst].map(|own| Place { own, stride: 0 });
        let mut name = self.id;
        let route = self.route(it.operation, bytes, || {
            let len = bytes * route::parts(it.operation, self.layout.size) as u64;
            let mut reached = places
                .iter_mut()
                .zip(plan::reached(it.operation))
                .filter(|it| it.1);
            reached.all(|(place, _)| {
                let found = self.find(place.own, len);
                found
                    .inspect(|it| (place.stride, name) = (it.0, name.rotate_left(1) ^ it.1))
                    .is_some()
            })
        });
        let call = Call {
            operation: it.operation,
            root: it.root,
            sum,
            bytes,
            src: places[0],
            dst: places[1],
        };
        match route {
            Route::Nccl => None,
            Route::Direct => Some((call, route, name)),
            _ => Some((call, route, self.id + route as u64)),
        }
    }
}

impl Route {
    #[inline]
    fn or_staged(self, fits_lines: bool) -> Self {
        match self {
            Self::Flagged if !fits_lines => Self::Staged,
            route => route,
        }
    }
}

// SAFETY: the plans stay within the call's buffers and the workspaces. They reach a peer's buffer at the
// offsets of this rank's, in an allocation that has the same size on all ranks and that this rank's own
// mapping keeps alive. So even calls that differ between ranks stay within mapped memory.
unsafe impl Substitute for Engine {
    fn takes(&self, call: &Collective) -> Option<Taken> {
        let (_, route, name) = self.choose(call)?;
        let reaches_peers = route == Route::Direct;
        Some(Taken {
            name,
            reaches_peers,
        })
    }

    unsafe fn launch(&self, call: &Collective, stream: CUstream) -> Result<(), DriverError> {
        let (kernels, team) = (&self.kernels, &self.team);
        // SAFETY: the caller's promises are those that the kernels need.
        unsafe {
            match self.choose(call) {
                Some((call, Route::Flagged, _)) => {
                    let (exchange, blocks) = self.layout.exchange(&call);
                    kernels.exchange((team, &exchange), blocks, stream)
                }
                Some((call, route, _)) => (self.layout.plans(&call, route == Route::Direct))
                    .try_for_each(|(plan, blocks)| kernels.follow((team, &plan), blocks, stream)),
                None => unreachable!("the call's buffers are leased, so its route stays the same"),
            }
        }
    }

    fn give_up(&self) {
        self.board.give_up();
    }

    fn problem(&self) -> Option<String> {
        self.board.problem()
    }
}
