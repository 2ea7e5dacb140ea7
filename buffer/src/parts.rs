//! Ordering the uses of memory that has many handles and no home stream.
//!
//! Each handle in use has a cudarc slice, and so a read and a write event. A use also waits for the
//! events of the handles that overlap it. Parts that do not overlap never wait for each other, since
//! one may be waiting for a peer that needs the other.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use cudarc::driver::{CudaSlice, CudaStream, DriverError};
use parking_lot::Mutex;

use crate::events::{Alias, Events};
use crate::lease::{Access, check_context};
use crate::stream::{Event, bind};
use crate::{DataType, Error, Lease};

type Result<T, E = DriverError> = std::result::Result<T, E>;

/// So many slices of dropped handles are kept, for the handles that a step makes each time.
const KEPT: usize = 256;

/// The parts of one allocation that are in use.
#[derive(Debug)]
struct Whole {
    stream: Arc<CudaStream>,
    entries: Mutex<Vec<Entry>>,
}

#[derive(Debug)]
struct Entry {
    range: Range<CUdeviceptr>,
    read: Event,
    write: Event,
    /// The slice that has these events, once its handle is gone.
    idle: Option<Alias<u8>>,
    /// Whether it is idle, and known to have no use in flight.
    is_done: bool,
}

/// One handle's share of an allocation.
#[derive(Debug)]
pub struct Part {
    whole: Arc<Whole>,
    range: Range<CUdeviceptr>,
    /// Made on first use. It has no events if cudarc's tracking is switched off.
    slice: OnceLock<(Alias<u8>, Option<Events>)>,
}

impl Part {
    /// All of an allocation in the context of `stream`, to which its cudarc slices will belong.
    ///
    /// # Safety
    ///
    /// The memory outlives all parts, and is freed only once its GPU is idle.
    pub unsafe fn whole(stream: &Arc<CudaStream>, range: Range<CUdeviceptr>) -> Self {
        let whole = Whole {
            stream: stream.clone(),
            entries: Mutex::default(),
        };
        Self {
            whole: Arc::new(whole),
            range,
            slice: OnceLock::new(),
        }
    }

    /// Another handle's share.
    ///
    /// # Safety
    ///
    /// `range` lies within the allocation.
    #[inline]
    pub unsafe fn part(&self, range: Range<CUdeviceptr>) -> Self {
        Self {
            whole: self.whole.clone(),
            range,
            slice: OnceLock::new(),
        }
    }

    /// Whether uses are ordered at all. As in cudarc, that takes a stream besides the default one.
    #[inline]
    fn is_ordered(&self) -> bool {
        self.whole
            .stream
            .context()
            .is_managing_stream_synchronization()
            && !self.range.is_empty()
    }

    /// A lease of all its bytes as `data_type`, which starts after the uses that it conflicts with.
    ///
    /// # Safety
    ///
    /// The part holds whole, aligned elements of that type.
    #[inline(always)]
    pub unsafe fn lease<'a>(
        &'a self,
        stream: &'a CudaStream,
        writes: bool,
        data_type: DataType,
    ) -> Result<Lease<'a>, Error> {
        check_context(self.whole.stream.context(), stream)?;
        let mut access = None;
        if self.is_ordered()
            && let (_, Some(events)) = self.own()?
        {
            events.hold_back(stream, writes)?;
            self.wait_for_others(stream, writes)?;
            // No free depends on the read event, so one reader need not wait for the last.
            access = Some(Access::Write(if writes {
                events.write
            } else {
                events.read
            }));
        }
        let len = (self.range.end - self.range.start) as usize / data_type.size();
        // SAFETY: the memory outlasts the work of every stream, and `self` has the events.
        unsafe { Lease::tracked(self.range.start, access, len, data_type, None, stream) }
    }

    /// The slice for a use on `stream`, or on any, that is ordered after those of other handles.
    pub fn slice(&self, stream: Option<&CudaStream>, writes: bool) -> Result<&CudaSlice<u8>> {
        let (slice, events) = self.own()?;
        match (events.as_ref().filter(|_| self.is_ordered()), stream) {
            (None, _) => {}
            (Some(_), Some(stream)) => self.wait_for_others(stream, writes)?,
            (Some(events), None) => self.inherit(events.write, writes)?,
        }
        Ok(&slice.0)
    }

    /// As [`slice`](Self::slice), for writing.
    ///
    /// # Safety
    ///
    /// The slice is not replaced, since it does not own its memory.
    pub unsafe fn slice_mut(&mut self, stream: Option<&CudaStream>) -> Result<&mut CudaSlice<u8>> {
        self.slice(stream, true)?;
        Ok(&mut self.slice.get_mut().expect("it has just been made").0.0)
    }

    /// The [slice](Self::slice) if uses are ordered, for cudarc's traits. Those cannot return an error,
    /// so it is put aside for cudarc's next call.
    pub fn tracked(&self, stream: Option<&CudaStream>, writes: bool) -> Option<&CudaSlice<u8>> {
        let slice = self.is_ordered().then(|| self.slice(stream, writes))?;
        self.whole.stream.context().record_err(slice);
        slice.ok()
    }

    /// As [`tracked`](Self::tracked), for writing.
    ///
    /// # Safety
    ///
    /// As for [`slice_mut`](Self::slice_mut).
    pub unsafe fn tracked_mut(
        &mut self,
        stream: Option<&CudaStream>,
    ) -> Option<&mut CudaSlice<u8>> {
        self.tracked(stream, true)?;
        Some(&mut self.slice.get_mut()?.0.0)
    }

    fn wait_for_others(&self, stream: &CudaStream, writes: bool) -> Result<()> {
        bind(stream.context())?;
        // SAFETY: the events are live, and the stream is borrowed.
        self.for_others(writes, |event| unsafe {
            event.hold_back(stream.cu_stream())
        })
    }

    /// Makes this handle's `write` event stand for the other handles' uses too. That takes a stream,
    /// and one that was kept would tie together all that ever passed through it.
    fn inherit(&self, write: Event, writes: bool) -> Result<()> {
        bind(self.whole.stream.context())?;
        let mut joining: Option<CUstream> = None;
        // SAFETY: the events are live, and the stream is until it is destroyed, last of all.
        unsafe {
            let waited = self.for_others(writes, |event| match joining {
                _ if event.is_reached()? => Ok(()),
                Some(stream) => event.hold_back(stream),
                None => event.hold_back(*joining.insert(stream::create(StreamKind::NonBlocking)?)),
            });
            let Some(joining) = joining else {
                return waited;
            };
            let joined = waited.and_then(|()| write.hold_back(joining));
            (joined.and_then(|()| write.record(joining))).and(stream::destroy(joining))
        }
    }

    /// Visits the events of other handles that a use must wait for, while they cannot be destroyed.
    fn for_others(&self, writes: bool, mut visit: impl FnMut(Event) -> Result<()>) -> Result<()> {
        let own = self.slice.get().and_then(|it| Some(it.1.as_ref()?.write));
        for entry in self.whole.entries.lock().iter_mut() {
            let overlaps = entry.range.start < self.range.end && self.range.start < entry.range.end;
            if overlaps && own != Some(entry.write) && !entry.is_done() {
                visit(entry.write)?;
                writes.then(|| visit(entry.read)).transpose()?;
            }
        }
        Ok(())
    }

    #[inline]
    fn own(&self) -> Result<&(Alias<u8>, Option<Events>)> {
        match self.slice.get() {
            Some(own) => Ok(own),
            None => self.take_slice(),
        }
    }

    fn take_slice(&self) -> Result<&(Alias<u8>, Option<Events>)> {
        let entries = &mut *self.whole.entries.lock();
        if let Some(own) = self.slice.get() {
            return Ok(own);
        }
        let is_spare = |it: &&mut Entry| it.range == self.range && it.idle.is_some();
        if let Some(entry) = entries.iter_mut().find(is_spare)
            && let Some(slice) = entry.idle.take()
        {
            entry.is_done = false;
            let events = Events::new(entry.read, entry.write);
            return Ok(self.slice.get_or_init(|| (slice, Some(events))));
        }
        if entries.len() >= KEPT && entries.len() == entries.capacity() {
            entries.retain_mut(|entry| !entry.is_done());
            entries.reserve(entries.len());
        }
        let (home, len) = (&self.whole.stream, self.range.end - self.range.start);
        // cudarc panics below if it has put an error aside, or cannot make an event.
        let earlier = home.context().check_err();
        let own = home.context().new_event(None).map(|_| {
            // SAFETY: the memory outlives the alias, which never frees it, and keeps its events.
            unsafe {
                let slice = home.upgrade_device_ptr(self.range.start, len as usize);
                let mut slice = Alias(ManuallyDrop::new(slice));
                let events = Events::of(&mut slice.0, home);
                (slice, events)
            }
        });
        home.context().record_err(earlier);
        let own = own?;
        entries.extend(own.1.as_ref().map(|events| Entry {
            range: self.range.clone(),
            read: events.read,
            write: events.write,
            idle: None,
            is_done: false,
        }));
        Ok(self.slice.get_or_init(|| own))
    }
}

impl Drop for Part {
    #[inline]
    fn drop(&mut self) {
        if let Some((slice, Some(events))) = self.slice.take() {
            let mut entries = self.whole.entries.lock();
            let own = entries.iter_mut().find(|it| it.write == events.write);
            own.expect("only an idle entry is removed").idle = Some(slice);
        }
    }
}

impl Entry {
    fn is_done(&mut self) -> bool {
        // SAFETY: the idle slice keeps its events.
        let is_reached = |event: Event| unsafe { event.is_reached() } == Ok(true);
        self.is_done =
            self.is_done || self.idle.is_some() && is_reached(self.write) && is_reached(self.read);
        self.is_done
    }
}

impl Drop for Whole {
    /// A slice that ends makes its stream wait for its events. Nothing is freed here, so they are
    /// moved to that stream first.
    fn drop(&mut self) {
        for entry in self.entries.get_mut().iter().filter(|it| !it.is_done) {
            for event in [entry.read, entry.write] {
                // SAFETY: the idle slice keeps its events. A failure costs only that wait.
                let _ = bind(self.stream.context())
                    .and_then(|()| unsafe { event.record(self.stream.cu_stream()) });
            }
        }
    }
}
