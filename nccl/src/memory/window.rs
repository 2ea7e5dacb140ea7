//! Windows: memory that all ranks register together, and one-sided operations on it.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use gpucomm_bootstrap::backend::Direction;
use gpucomm_buffer::{Buffer, BufferMut, Element, Region};
use nccl_sys::{ncclDataType_t, ncclWindow_t};

use super::Signal;
use crate::comm::{Entry, Registered, State};
use crate::ops::Args;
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

/// A buffer of the same length on every rank, which peers may address.
///
/// Dropping it never communicates. NCCL lays windows out alike on all ranks, so they must go in
/// step: the next [`Communicator::window`], [`Communicator::device_communicator`] or
/// [`Window::deregister`] releases those that every rank has dropped. The communicator's end releases all.
#[must_use = "the window is retired when this is dropped"]
pub struct Window<T> {
    /// The address of the `ncclWindow_t`, which lies on the GPU.
    pub(crate) window: usize,
    pub(crate) region: Region,
    options: WindowOptions,
    user: Arc<()>,
    pub(crate) comm: Communicator,
    element: PhantomData<T>,
}

impl Communicator {
    /// Registers a buffer from [`alloc`](Self::alloc) as a window. Collective, blocking. Needs
    /// NCCL 2.27.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.27, and [`Error::Usage`] unless `buffer` is
    /// reference-counted. All ranks get [`Error::Usage`] if any rank's buffer is empty or not
    /// aligned to 4096 bytes, or if their sizes or options differ. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Collectives take the buffer as before, and NCCL may now choose its symmetric kernels:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// let mut activations = comm.alloc::<f32>(4096)?;
    /// let window = comm.window(&mut activations, nccl::WindowOptions::symmetric())?;
    ///
    /// comm.all_reduce_in_place(&mut activations, nccl::Sum)?;
    /// window.deregister()?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclCommWindowRegister")]
    pub fn window<T: Element>(
        &self,
        buffer: &mut impl BufferMut<Element = T>,
        options: WindowOptions,
    ) -> Result<Window<T>> {
        const NAME: &str = "window";
        let core = &self.core;
        let register = core.raw.library.ncclCommWindowRegister()?;
        let region = self.region_of(NAME, buffer)?;
        let bytes = region.num_bytes();
        let is_usable = bytes > 0 && region.ptr().is_multiple_of(ALIGNMENT);
        let _changing = core.windows.lock();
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
        core.call_together("ncclCommWindowRegister", &[State::Active], |raw| {
            // SAFETY: `raw` is locked, and the memory is kept alive until NCCL lets go of it.
            unsafe { register(raw, ptr, bytes, out, options.0 as _) }
        })?;
        let (out, region) = std::mem::ManuallyDrop::into_inner(pending);
        let (window, user) = (out.into_inner(), Arc::new(()));
        let mut registered = Registered::new(Entry::Window(window), region.clone(), &user);
        registered.is_symmetric = options.is_symmetric();
        core.raw.registered.lock().push(registered);
        core.has_registered.store(true, Ordering::Relaxed);
        Ok(Window {
            window: window.expose_provenance(),
            region,
            options,
            user,
            comm: self.clone(),
            element: PhantomData,
        })
    }

    /// Releases the windows and device communicators that every rank has retired, and returns every
    /// rank's `values`. The caller holds the lock on windows.
    pub(crate) fn release_windows<const N: usize>(
        &self,
        values: &[u64; N],
    ) -> Result<Vec<[u64; N]>> {
        let (core, raw_comm) = (&self.core, &self.core.raw);
        let deregister = raw_comm.library.ncclCommWindowDeregister()?;
        let has_no_graph = || raw_comm.graphs.load(Ordering::Acquire) == 0;
        let is_free = |it: &Registered| it.is_retired() && has_no_graph();
        let devices = Vec::from_iter(raw_comm.devices.lock().iter().map(|device| {
            let is_free = Arc::strong_count(device) == 1 && has_no_graph();
            (device.clone(), is_free)
        }));
        let windows: Vec<(ncclWindow_t, usize, bool)> = raw_comm
            .registered
            .lock()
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
            .chain(devices.iter().map(|device| device.1.into()))
            .collect();
        // Only now, since another thread may launch on one until it is retired.
        core.drain("window")?;

        // Through NCCL, since a communicator made from ids has no other way to agree.
        let mut all = self.stream().alloc_zeros::<u64>(mine.len() * self.size())?;
        self.all_gather(&self.stream().clone_htod(&mine)?, &mut all)?;
        self.synchronize()?;
        let all = self.stream().clone_dtoh(&all)?;

        let is_due = |at: usize| all.chunks(mine.len()).all(|theirs| theirs[N + at] == 1);
        for (at, (device, _)) in (windows.len()..).zip(&devices) {
            if is_due(at) {
                core.call_together("ncclDevCommDestroy", &[State::Active], |raw| {
                    // SAFETY: `raw` is locked, and every rank has finished with what it made.
                    unsafe { (device.destroy)(raw, device.words.as_ptr().cast()) }
                })?;
                (raw_comm.devices.lock()).retain(|other| !Arc::ptr_eq(other, device));
            }
        }
        for (at, &(window, key, _)) in windows.iter().enumerate() {
            if is_due(at) {
                core.call_together("ncclCommWindowDeregister", &[State::Active], |raw| {
                    // SAFETY: `raw` is locked, and every rank has finished with the window.
                    unsafe { deregister(raw, window) }
                })?;
                let is_it = |it: &mut Registered| Arc::as_ptr(&it.user).addr() == key;
                let released: Vec<_> = raw_comm.registered.lock().extract_if(.., is_it).collect();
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
    /// Another handle to the window, whose puts run on the stream of `comm`. The window is retired
    /// with its last handle.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] unless `comm` is a handle to the window's own communicator.
    pub fn on(&self, comm: &Communicator) -> Result<Self> {
        if !Arc::ptr_eq(&comm.core, &self.comm.core) {
            let problem = "the window belongs to another communicator; use a handle to that one";
            return Err(Error::usage("Window::on", problem));
        }
        Ok(Self {
            region: self.region.clone(),
            user: self.user.clone(),
            comm: comm.clone(),
            ..*self
        })
    }

    /// The number of elements on each rank.
    pub fn len(&self) -> usize {
        self.region.len()
    }

    /// Always false, since a window cannot be empty.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// The device address that NCCL has for this rank's part. Needs NCCL 2.29.2.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2, and [`Error::Usage`] unless the window is
    /// symmetric. See also the [common errors](Communicator#common-errors).
    #[doc(alias = "ncclWinGetUserPtr")]
    pub fn address(&self) -> Result<u64> {
        let (core, window) = (&self.comm.core, self.raw("address")?);
        let (get, mut ptr) = (core.raw.library.ncclWinGetUserPtr()?, std::ptr::null_mut());
        // SAFETY: `raw` is locked, the window is its own, and `ptr` is writable.
        core.call("ncclWinGetUserPtr", &[State::Active], |raw| unsafe {
            get(raw, window, &mut ptr)
        })?;
        Ok(ptr as u64)
    }

    /// Writes `src`, which lies in a window too, to `offset` in the window of the signal's peer,
    /// then adds one to that signal. Ordered on the stream of the handle that made the window.
    /// Needs NCCL 2.29.2.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2, and [`Error::Rank`] if the signal's peer does
    /// not exist. Returns [`Error::Usage`] if the window is not symmetric, `src` does not fit it at
    /// `offset`, or `src` lies in no window. See also the
    /// [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Each rank writes the first half of its window to the second half of the other's:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// use nccl::{Signal, WindowOptions};
    ///
    /// let peer = 1 - comm.rank();
    /// let mut memory = comm.alloc::<f32>(8)?;
    /// let window = comm.window(&mut memory, WindowOptions::symmetric())?;
    /// let (mut outbox, inbox) = (memory.slice(..4)?, memory.slice(4..)?);
    /// stream.memcpy_htod(&[comm.rank() as f32; 4], &mut outbox)?;
    ///
    /// window.put(&outbox, 4, Signal::peer(peer))?;
    /// comm.wait_signal(Signal::peer(peer), 1)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&inbox)?, [peer as f32; 4]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclPutSignal")]
    pub fn put(&self, src: &impl Buffer<Element = T>, offset: usize, signal: Signal) -> Result<()> {
        const NAME: &str = "put";
        let (comm, raw_comm) = (&self.comm, &self.comm.core.raw);
        let put = raw_comm.library.ncclPutSignal()?;
        let args = Args::new(comm, NAME)?;
        let (window, to) = (self.raw(NAME)?, signal.to_raw(args, 1)?);
        let mut src = args.read(src)?;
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
        if !raw_comm.registered.lock().iter().any(holds_src) {
            return Err(Error::usage(
                NAME,
                "the source is in no window; register it as one",
            ));
        }
        comm.core.channel.require_present(to.peer as usize)?;
        comm.one_sided("ncclPutSignal", to, Direction::Send, |raw| {
            src.confirm();
            let (byte, at, stream) = (
                ncclDataType_t::ncclUint8,
                offset * size_of::<T>(),
                comm.op_stream.raw.cast(),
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
    ///
    /// # Errors
    ///
    /// Returns only the [common errors](Communicator#common-errors).
    #[doc(alias = "ncclCommWindowDeregister")]
    pub fn deregister(self) -> Result<()> {
        let comm = self.comm.clone();
        drop(self);
        comm.core.check_process()?;
        let _changing = comm.core.windows.lock();
        comm.release_windows(&[0]).map(drop)
    }

    #[inline]
    pub(crate) fn raw(&self, name: &'static str) -> Result<ncclWindow_t> {
        match self.window {
            window @ 1.. if self.options.is_symmetric() => {
                Ok(std::ptr::with_exposed_provenance_mut(window))
            }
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
