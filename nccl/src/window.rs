//! Windows: memory that all ranks register together, and one-sided operations on it.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use gpucomm_bootstrap::backend::{Direction, Operation};
use gpucomm_buffer::{Buffer, BufferMut, Element, Region};
use nccl_sys::{ncclComm_t, ncclDataType_t, ncclResult_t, ncclWaitSignalDesc_t, ncclWindow_t};

use crate::library::c_int;
use crate::native::{State, lock};
use crate::record::Args;
use crate::registration::{Entry, Registered};
use crate::submit::{abandon, refuse_foreign_capture};
use crate::{Communicator, Error, Result};

const ALIGNMENT: u64 = 4096;

/// How a [`Window`] is registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct WindowOptions(u32);

impl WindowOptions {
    /// Collectives use the window at the same offsets on every rank, which lets NCCL choose its
    /// symmetric kernels. One-sided operations need this.
    pub fn symmetric() -> Self {
        Self(nccl_sys::NCCL_WIN_COLL_SYMMETRIC as _)
    }

    /// Ranks may use the window at different offsets.
    pub fn asymmetric() -> Self {
        Self(0)
    }

    /// Turns off relaxed ordering on the network.
    pub fn strict_ordering(self) -> Self {
        Self(self.0 | nccl_sys::NCCL_WIN_STRICT_ORDERING as u32)
    }

    fn is_symmetric(self) -> bool {
        self.0 & Self::symmetric().0 != 0
    }
}

/// One of the counters through which two ranks signal each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Signal {
    peer: usize,
    index: usize,
    context: usize,
}

impl Signal {
    /// The first signal shared with `peer`.
    pub fn peer(peer: usize) -> Self {
        Self {
            peer,
            index: 0,
            context: 0,
        }
    }

    /// Another signal, below [`Config::rma_signals`](crate::Config::rma_signals).
    pub fn index(self, index: usize) -> Self {
        Self { index, ..self }
    }

    /// Another context, below [`Config::rma_contexts`](crate::Config::rma_contexts).
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    fn to_raw(self, args: Args<'_>, count: usize) -> Result<ncclWaitSignalDesc_t> {
        Ok(ncclWaitSignalDesc_t {
            opCnt: c_int(args.name, count)?,
            peer: c_int(args.name, args.rank(self.peer)?)?,
            sigIdx: c_int(args.name, self.index)?,
            ctx: c_int(args.name, self.context)?,
        })
    }
}

/// A buffer of the same length on every rank, which peers may address.
///
/// Dropping it never communicates. NCCL lays windows out alike on all ranks, so they must go in
/// step: the next [`Communicator::window`] or [`Window::deregister`] releases those that every
/// rank has dropped, and the communicator's end releases all.
#[must_use = "the window is retired when this is dropped"]
pub struct Window<T> {
    entry: Entry,
    region: Region,
    options: WindowOptions,
    _user: Arc<()>,
    comm: Communicator,
    element: PhantomData<T>,
}

impl Communicator {
    /// Registers a buffer from [`alloc`](Self::alloc) as a window. Collective, blocking. Needs
    /// NCCL 2.27.
    #[doc(alias = "ncclCommWindowRegister")]
    pub fn window<T: Element>(
        &self,
        buffer: &mut impl BufferMut<Element = T>,
        options: WindowOptions,
    ) -> Result<Window<T>> {
        const NAME: &str = "window";
        let handle = &self.handle;
        let register = handle.native.library.ncclCommWindowRegister()?;
        let region = self.region_of(NAME, buffer)?;
        let bytes = region.num_bytes();
        let is_usable = bytes > 0 && region.ptr().is_multiple_of(ALIGNMENT);
        let _changing = lock(&handle.windows);
        let all = self.release_windows(&[bytes as u64, options.0.into(), is_usable.into()])?;
        if let Some(rank) = all.iter().position(|theirs| theirs[2] == 0) {
            let problem = format!(
                "the buffer of rank {rank} is empty or not aligned to {ALIGNMENT} bytes; use \
                 `Communicator::alloc`"
            );
            return Err(Error::usage(NAME, problem));
        }
        if let Some(rank) = all.iter().position(|theirs| theirs[..2] != all[0][..2]) {
            let ([a, x, ..], [b, y, ..]) = (all[0], all[rank]);
            let problem = format!(
                "rank 0 gives {a} bytes with flags {x} and rank {rank} {b} bytes with flags {y}; \
                 give the same on every rank"
            );
            return Err(Error::usage(NAME, problem));
        }

        // A non-blocking communicator writes the window from its thread, so an error leaks both.
        let pending = std::mem::ManuallyDrop::new((Box::new(AtomicPtr::default()), region));
        let (out, ptr) = (pending.0.as_ptr(), pending.1.ptr() as *mut c_void);
        handle.call_together("ncclCommWindowRegister", &[State::Active], |raw| {
            // SAFETY: `raw` is locked, and the memory is kept alive until NCCL lets go of it.
            unsafe { register(raw, ptr, bytes, out, options.0 as _) }
        })?;
        let (out, region) = std::mem::ManuallyDrop::into_inner(pending);
        let (entry, user) = (Entry::Window(out.into_inner()), Arc::new(()));
        let registered = Registered {
            entry,
            region: region.clone(),
            user: user.clone(),
        };
        lock(&handle.native.registered).push(registered);
        Ok(Window {
            entry,
            region,
            options,
            _user: user,
            comm: self.clone(),
            element: PhantomData,
        })
    }

    /// Adds one to a signal on its peer. Stream-ordered. Needs NCCL 2.29.2.
    #[doc(alias = "ncclSignal")]
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let send = self.handle.native.library.ncclSignal()?;
        let to = signal.to_raw(
            Args {
                comm: self,
                name: "signal",
            },
            1,
        )?;
        self.one_sided("ncclSignal", to, Direction::Send, |raw| {
            // SAFETY: `raw` is locked, and the stream is its own.
            unsafe { send(to.peer, to.sigIdx, to.ctx, 0, raw, self.lane.raw.cast()) }
        })
    }

    /// Holds the stream until `count` more of `signal` have come from its peer, with the data that
    /// was put before them. Stream-ordered. Needs NCCL 2.29.2.
    #[doc(alias = "ncclWaitSignal")]
    pub fn wait_signal(&self, signal: Signal, count: usize) -> Result<()> {
        let wait = self.handle.native.library.ncclWaitSignal()?;
        let mut from = signal.to_raw(
            Args {
                comm: self,
                name: "wait_signal",
            },
            count,
        )?;
        if count == 0 {
            return self.handle.check_ready("wait_signal");
        }
        // SAFETY: `raw` is locked, the stream is its own, and NCCL copies the descriptor.
        self.one_sided("ncclWaitSignal", from, Direction::Receive, |raw| unsafe {
            wait(1, &mut from, raw, self.lane.raw.cast())
        })
    }

    /// Launches an operation that sends `signals` or waits for them. The job only counts those,
    /// since the peer makes no matching call.
    fn one_sided(
        &self,
        name: &'static str,
        signals: ncclWaitSignalDesc_t,
        direction: Direction,
        call: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        self.handle.check_ready(name)?;
        self.handle.context.bind_to_thread()?;
        refuse_foreign_capture(self)?;
        let operation = Operation {
            count: signals.opCnt as usize,
            ..Operation::named(name)
        };
        let channel = &self.handle.channel;
        let counted = channel.begin_signals(operation, signals.peer as usize, direction);
        counted
            .map_err(Error::from)
            .and_then(|()| self.handle.call(name, &[State::Active], call))
            .map_err(|error| abandon([&*self.handle], error))
    }

    /// Deregisters the windows that every rank has retired, and returns every rank's `values`. The
    /// caller holds the lock on windows.
    fn release_windows<const N: usize>(&self, values: &[u64; N]) -> Result<Vec<[u64; N]>> {
        let (handle, native) = (&self.handle, &self.handle.native);
        let deregister = native.library.ncclCommWindowDeregister()?;
        handle.drain("window")?;
        let is_free =
            |it: &Registered| it.is_retired() && native.graphs.load(Ordering::Acquire) == 0;
        let windows: Vec<(ncclWindow_t, usize, bool)> = lock(&native.registered)
            .iter()
            .filter_map(|it| match it.entry {
                Entry::Window(window) => Some((window, Arc::as_ptr(&it.user).addr(), is_free(it))),
                Entry::Buffer(_) => None,
            })
            .collect();
        let mine: Vec<u64> = values
            .iter()
            .copied()
            .chain(windows.iter().map(|w| w.2.into()))
            .collect();

        // Through NCCL, since a communicator made from ids has no other way to agree.
        let mut all = self.stream().alloc_zeros::<u64>(mine.len() * self.size())?;
        self.all_gather(&self.stream().clone_htod(&mine)?, &mut all)?;
        self.synchronize()?;
        let all = self.stream().clone_dtoh(&all)?;

        for (at, &(window, key, _)) in windows.iter().enumerate() {
            if all.chunks(mine.len()).all(|theirs| theirs[N + at] == 1) {
                handle.call_together("ncclCommWindowDeregister", &[State::Active], |raw| {
                    // SAFETY: `raw` is locked, and every rank has finished with the window.
                    unsafe { deregister(raw, window) }
                })?;
                let is_it = |it: &mut Registered| Arc::as_ptr(&it.user).addr() == key;
                let released: Vec<_> = lock(&native.registered).extract_if(.., is_it).collect();
                drop(released);
            }
        }
        Ok(all
            .chunks(mine.len())
            .map(|theirs| std::array::from_fn(|i| theirs[i]))
            .collect())
    }
}

impl<T: Element> Window<T> {
    /// The number of elements on each rank.
    pub fn len(&self) -> usize {
        self.region.len()
    }

    /// Always false, since a window cannot be empty.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// The device address that NCCL has for this rank's part. Needs NCCL 2.29.2.
    #[doc(alias = "ncclWinGetUserPtr")]
    pub fn address(&self) -> Result<u64> {
        let (handle, window) = (&self.comm.handle, self.raw("address")?);
        let (get, mut ptr) = (
            handle.native.library.ncclWinGetUserPtr()?,
            std::ptr::null_mut(),
        );
        // SAFETY: `raw` is locked, the window is its own, and `ptr` is writable.
        handle.call("ncclWinGetUserPtr", &[State::Active], |raw| unsafe {
            get(raw, window, &mut ptr)
        })?;
        Ok(ptr as u64)
    }

    /// Writes `src`, which lies in a window too, to `offset` in the window of the signal's peer,
    /// then adds one to that signal. Ordered on the stream of the handle that made the window.
    /// Needs NCCL 2.29.2.
    #[doc(alias = "ncclPutSignal")]
    pub fn put(&self, src: &impl Buffer<Element = T>, offset: usize, signal: Signal) -> Result<()> {
        const NAME: &str = "put";
        let (comm, native) = (&self.comm, &self.comm.handle.native);
        let put = native.library.ncclPutSignal()?;
        comm.handle.check_ready(NAME)?;
        let (window, to) = (
            self.raw(NAME)?,
            signal.to_raw(Args { comm, name: NAME }, 1)?,
        );
        let src = src.lease(comm.stream())?;
        if offset
            .checked_add(src.len())
            .is_none_or(|end| end > self.len())
        {
            let (count, len) = (src.len(), self.len());
            let problem =
                format!("{count} elements at {offset} do not fit a window of {len}; put fewer");
            return Err(Error::usage(NAME, problem));
        }
        let (from, bytes) = (src.ptr(), src.num_bytes());
        let holds_src = |Registered { entry, region, .. }: &Registered| {
            matches!(entry, Entry::Window(_))
                && region.ptr() <= from
                && from + bytes as u64 <= region.ptr() + region.num_bytes() as u64
        };
        if !lock(&native.registered).iter().any(holds_src) {
            return Err(Error::usage(
                NAME,
                "the source is in no window; register it as one",
            ));
        }
        comm.one_sided("ncclPutSignal", to, Direction::Send, |raw| {
            let (byte, at, stream) = (
                ncclDataType_t::ncclUint8,
                offset * size_of::<T>(),
                comm.lane.raw.cast(),
            );
            // SAFETY: `raw` is locked. The source is kept alive by its window, and the target
            // range fits, since all ranks agreed on the length.
            unsafe {
                put(
                    from as _, bytes, byte, to.peer, window, at, to.sigIdx, to.ctx, 0, raw, stream,
                )
            }
        })
    }

    /// Releases the window now. Collective, blocking. While a graph of the communicator exists,
    /// the release is put off.
    #[doc(alias = "ncclCommWindowDeregister")]
    pub fn deregister(self) -> Result<()> {
        let comm = self.comm.clone();
        drop(self);
        comm.handle.check_process()?;
        let _changing = lock(&comm.handle.windows);
        comm.release_windows(&[0]).map(drop)
    }

    fn raw(&self, name: &'static str) -> Result<ncclWindow_t> {
        match self.entry {
            Entry::Window(window) if !window.is_null() && self.options.is_symmetric() => Ok(window),
            _ => {
                let problem = "the window is not symmetric; use `WindowOptions::symmetric`, on \
                               GPUs and a network that support it";
                Err(Error::usage(name, problem))
            }
        }
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("len", &self.region.len())
            .finish_non_exhaustive()
    }
}
