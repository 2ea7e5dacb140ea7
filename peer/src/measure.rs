//! Timing each route, to choose the fastest for each operation and size.

use std::sync::Arc;

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use cudarc::driver::{CudaEvent, LaunchConfig};
use nccl::{Communicator, RawBuffer, Result, Sum};

use crate::agree;
use crate::engine::Engine;
use crate::mapping::Mapping;
use crate::route::{self, OPERATIONS, Operation, ROUTES, Route, SIZES};

/// Enough that the ranks' histories predict the timed calls, which are then not held for comparing.
const WARM_CALLS: usize = 3;
const TIMED_CALLS: usize = 6;

/// Longer than the host takes to enqueue the timed calls.
const PAUSE_NS: u64 = 150_000;

/// A small call that takes this long has waited for a time slice, as on a GPU that is shared without MPS.
const SLICED_US: f32 = 200.0;

/// NCCL's sums have other bits, so noise must not choose them.
const NCCL_HANDICAP: f32 = 1.03;

const LARGEST: usize = SIZES[SIZES.len() - 1];

/// The microseconds of a call on each route, or infinity.
type Times = [f32; ROUTES.len()];

/// Fills the engine's table alike on all ranks, and returns how. `comm` has the engine.
pub(crate) fn fill_table(
    comm: &Communicator,
    engine: &Engine,
    has_exact_sums: bool,
) -> Result<String> {
    engine.table.fill(|bytes| match bytes <= SIZES[2] {
        true => [Route::Flagged; 2],
        false => [Route::Staged, Route::Direct],
    });
    let memory = match Mapping::new(comm, 2 * LARGEST)? {
        Ok(memory) => Arc::new(memory),
        Err(problem) => {
            return Ok(format!(
                "it is the default, and nothing was measured: {problem}"
            ));
        }
    };
    engine.add(&memory);
    let timer = Timer {
        comm,
        engine,
        start: memory.of(comm.rank()),
    };
    let _kept_for_the_stream = Mapping::buffer::<u8>(memory, comm, 0);
    timer.fill_table(has_exact_sums).map(String::from)
}

struct Timer<'a> {
    comm: &'a Communicator,
    engine: &'a Engine,
    /// Of a source and a destination of the largest size.
    start: u64,
}

impl Timer<'_> {
    /// It leaves the stream idle.
    fn fill_table(&self, has_exact_sums: bool) -> Result<&'static str> {
        let probe = self.enqueue(Operation::AllReduce, SIZES[0], Route::Flagged)?;
        self.comm.synchronize()?;
        let probes = agree::gather(self.comm, &microseconds(&probe)?)?;
        if probes.iter().all(|&time| time > SLICED_US) {
            return Ok("it is the default, and ranks that take turns on a GPU cannot measure");
        }
        let mut own = Vec::new();
        for (operation, bytes) in cases() {
            let part = (bytes / route::parts(operation, self.comm.size())) as u64;
            let applies = |route| match route {
                Route::Flagged => self.engine.layout.fits_lines(part),
                Route::Nccl => !(has_exact_sums && route::sums(operation)),
                _ => true,
            };
            let enqueue = |route| {
                applies(route)
                    .then(|| self.enqueue(operation, bytes, route))
                    .transpose()
            };
            let events = ROUTES
                .into_iter()
                .map(enqueue)
                .collect::<Result<Vec<_>>>()?;
            self.comm.synchronize()?;
            let mut times: Times = [f32::INFINITY; ROUTES.len()];
            for (time, events) in times.iter_mut().zip(events) {
                *time = events.as_ref().map_or(Ok(*time), microseconds)?;
            }
            own.push(times);
        }
        let all = agree::gather(self.comm, &own)?;
        for (nth, (operation, bytes)) in cases().enumerate() {
            let mean =
                |route: usize| all.iter().map(|it| it[nth][route]).sum::<f32>() / all.len() as f32;
            let times = std::array::from_fn(mean);
            tracing::debug!(?operation, bytes, ?times, "timed the routes");
            self.engine.table.set(operation, bytes, fastest(times));
        }
        Ok("it measured fastest")
    }

    /// The events before and after the timed calls.
    fn enqueue(&self, operation: Operation, bytes: usize, route: Route) -> Result<[CudaEvent; 2]> {
        let (comm, stream) = (self.comm, self.comm.stream());
        let ordinary = if route == Route::Direct {
            Route::Staged
        } else {
            route
        };
        self.engine.table.set(operation, bytes, [ordinary, route]);
        let parts = route::parts(operation, comm.size());
        // Whole packs, as most calls have them.
        let part = bytes / parts / 16 * 4;
        let (src, dst) = match operation {
            Operation::ReduceScatter => (part * parts, part),
            Operation::AllGather => (part, part * parts),
            _ => (part * parts, part * parts),
        };
        // SAFETY: each half of the memory holds that many elements, and outlives the calls.
        let (src, mut dst) = unsafe {
            let second = self.start + LARGEST as u64;
            (
                RawBuffer::<f32>::new(self.start, src),
                RawBuffer::<f32>::new(second, dst),
            )
        };
        let mut calls = |count| {
            (0..count).try_for_each(|_| match operation {
                Operation::AllReduce => comm.all_reduce(&src, &mut dst, Sum),
                Operation::ReduceScatter => comm.reduce_scatter(&src, &mut dst, Sum),
                Operation::AllGather => comm.all_gather(&src, &mut dst),
                Operation::Broadcast => comm.broadcast(Some(&src), &mut dst, 0),
                _ => comm.all_to_all(&src, &mut dst),
            })
        };
        calls(WARM_CALLS)?;
        let pause = self
            .engine
            .kernels
            .pause
            .launch_builder(stream)
            .value(&PAUSE_NS);
        let one = (1, 1, 1);
        // SAFETY: the kernel takes that number, and touches no memory.
        unsafe {
            pause.launch(LaunchConfig {
                grid_dim: one,
                block_dim: one,
                shared_mem_bytes: 0,
            })
        }?;
        // This one lines the ranks up again.
        calls(1)?;
        let before = stream.record_event(Some(CU_EVENT_DEFAULT))?;
        calls(TIMED_CALLS)?;
        Ok([before, stream.record_event(Some(CU_EVENT_DEFAULT))?])
    }
}

fn cases() -> impl Iterator<Item = (Operation, usize)> {
    OPERATIONS
        .into_iter()
        .flat_map(|operation| SIZES.map(|bytes| (operation, bytes)))
}

fn microseconds([before, after]: &[CudaEvent; 2]) -> Result<f32> {
    Ok(before.elapsed_ms(after)? * 1e3 / TIMED_CALLS as f32)
}

/// For ordinary buffers, and for the peer's own.
fn fastest(mut times: Times) -> [Route; 2] {
    times[Route::Nccl as usize] *= NCCL_HANDICAP;
    [false, true].map(|is_own| {
        let usable = ROUTES
            .into_iter()
            .filter(|&route| is_own || route != Route::Direct);
        let best = usable.min_by(|a, b| times[*a as usize].total_cmp(&times[*b as usize]));
        best.unwrap_or(Route::Nccl)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fastest_route_that_the_buffers_allow_is_chosen() {
        use Route::*;
        for (times, routes) in [
            ([3.0, 7.0, 5.0, 6.0], [Flagged, Flagged]),
            ([f32::INFINITY, 80.0, 25.0, 100.0], [Staged, Direct]),
            ([f32::INFINITY, 80.0, 25.0, 60.0], [Nccl, Direct]),
            ([f32::INFINITY, 80.0, 70.0, 79.0], [Staged, Direct]),
            ([9.0, 8.0, 7.0, 4.0], [Nccl, Nccl]),
        ] {
            assert_eq!(fastest(times), routes, "{times:?}");
        }
    }
}
