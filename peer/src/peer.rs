//! A communicator whose collectives take this crate's kernels.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use nccl::{Communicator, DataType, Element, Error, Lend, Result, Shared, Work, WorkError};
use parking_lot::Mutex;

use crate::engine::Engine;
use crate::kernels::Sum;
use crate::mapping::Mapping;
use crate::options::Options;
use crate::route::{self, Choice, Operation, Route};
use crate::{agree, measure, setup};

/// A handle to a [`Communicator`] whose collectives take the fastest route inside a node.
///
/// It dereferences to that handle, so it has all its methods, and serves wherever a `&Communicator`
/// does. Its sums of `f32`, `f16` and `bf16`, all-gathers, broadcasts and all-to-alls may take this
/// crate's kernels. All else goes to NCCL, as do the calls of a group that has several.
///
/// All ranks must make a call through their `Peer`, or none of them.
#[derive(Clone, Debug)]
pub struct Peer {
    comm: Communicator,
    inner: Arc<Inner>,
}

#[derive(Debug)]
struct Inner {
    engine: Option<Arc<Engine>>,
    /// Why the calls take their routes.
    reason: String,
    /// Keeps the ranks' numbers for their allocations alike.
    allocating: Mutex<()>,
}

impl Peer {
    /// Sets the kernels up with the default [`Options`], and measures each route. Collective and blocking.
    ///
    /// Where the kernels cannot run it succeeds too, and all calls go to NCCL.
    ///
    /// # Errors
    ///
    /// Returns the communicator's [common errors](Communicator#common-errors).
    pub fn new(comm: &Communicator) -> Result<Self> {
        Self::with_options(comm, &Options::new())
    }

    /// As [`new`](Self::new), with other settings.
    ///
    /// # Errors
    ///
    /// All ranks also get [`Error::Usage`] if their options differ, or one is out of range.
    pub fn with_options(comm: &Communicator, options: &Options) -> Result<Self> {
        let (comm, engine, reason) = match setup::engine(comm, options)?.map(Arc::new) {
            Err(reason) => (comm.clone(), None, reason),
            Ok(engine) => {
                let comm = comm.with_substitute(engine.clone());
                let reason = match options.pinned {
                    None => measure::fill_table(&comm, &engine, options.has_exact_sums)?,
                    Some(route) => {
                        let ordinary = if route == Route::Direct {
                            Route::Staged
                        } else {
                            route
                        };
                        engine.table.fill(|_| [ordinary, route]);
                        format!("{route:?} is pinned")
                    }
                };
                (comm, Some(engine), reason)
            }
        };
        let inner = Inner {
            engine,
            reason,
            allocating: Mutex::default(),
        };
        Ok(Self {
            comm,
            inner: Arc::new(inner),
        })
    }

    /// Allocates zeros that the peers can reach, so that large calls need no copy through the workspace.
    /// Collective and blocking. Dropping the buffer is local.
    ///
    /// In each call, all ranks must give the same part of the same such buffer, or all give others.
    /// An allocation takes whole pages of 2 MiB, so [slice](Shared::slice) one for small tensors.
    ///
    /// # Errors
    ///
    /// All ranks get [`Error::Usage`] if their sizes differ, or a GPU has no room. See also the
    /// [common errors](Communicator#common-errors).
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Shared<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let refusal = |problem| {
            Error::usage(
                "alloc",
                format!("{problem}; give all ranks one size that fits"),
            )
        };
        self.check()?;
        let Some(engine) = self.engine() else {
            let all = agree::gather(self, &(bytes, self.stream().context().mem_get_info()?.0))?;
            if let Some(rank) = all
                .iter()
                .position(|&(theirs, free)| theirs != all[0].0 || theirs > free)
            {
                let ((first, _), (theirs, free)) = (all[0], all[rank]);
                return Err(refusal(format!(
                    "rank 0 asks for {first} bytes, and rank {rank} for {theirs} with room for {free}"
                )));
            }
            return Ok(Shared::new(self.stream().alloc_zeros(len)?));
        };
        let _allocating = self.inner.allocating.lock();
        gpucomm_buffer::sweep();
        let mapping = Arc::new(Mapping::new(self, bytes)?.map_err(refusal)?);
        engine.add(&mapping);
        Ok(Mapping::buffer(mapping, self, len))
    }

    /// The route of a call whose larger buffer has `len` elements, and why. It is the same on all ranks,
    /// and never changes. `is_own` says whether the buffers come from [`alloc`](Self::alloc).
    pub fn route(
        &self,
        operation: Operation,
        data_type: DataType,
        len: usize,
        is_own: bool,
    ) -> Choice {
        let part = len / route::parts(operation, self.size());
        let bytes = part
            .saturating_mul(data_type.size())
            .min(isize::MAX as usize / 8) as u64;
        let (route, reason) = match self.engine() {
            None => (Route::Nccl, &*self.inner.reason),
            Some(_) if bytes == 0 => (Route::Nccl, "there are no elements"),
            Some(_) if route::sums(operation) && Sum::of(data_type).is_none() => {
                (Route::Nccl, "the kernels sum only f32, f16 and bf16")
            }
            Some(engine) => (
                engine.route(operation, bytes, || is_own),
                &*self.inner.reason,
            ),
        };
        let reason = reason.to_owned();
        Choice { route, reason }
    }

    /// As [`Communicator::with_stream`]. A peer's calls run one after the other, on whatever streams.
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn with_stream(&self, stream: &Arc<CudaStream>) -> Result<Self> {
        Ok(self.through(self.comm.with_stream(stream)?))
    }

    /// As [`Communicator::overlap`], with a `Peer` for the side stream.
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn overlap<B: Lend>(
        &self,
        buffers: B,
        enqueue: impl for<'a> FnOnce(&Self, B::Lent<'a>) -> Result<()>,
    ) -> Result<Work<B>, WorkError<B>> {
        (self.comm).overlap(buffers, |side, lent| {
            enqueue(&self.through(side.clone()), lent)
        })
    }

    fn through(&self, comm: Communicator) -> Self {
        let inner = self.inner.clone();
        Self { comm, inner }
    }

    pub(crate) fn engine(&self) -> Option<&Engine> {
        self.inner.engine.as_deref()
    }
}

impl Deref for Peer {
    type Target = Communicator;

    #[inline]
    fn deref(&self) -> &Communicator {
        &self.comm
    }
}
