//! Where an operation goes: onto a stream, or into the graph that a framework is capturing from it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;
use gpucomm_bootstrap::backend::{Captured, ForeignGraph};
use gpucomm_buffer::{Buffer, BufferMut, Lease};
use nvshmem_sys::cudaStream_t;

use super::{Calls, Runtime};
use crate::ffi::raw;
use crate::{Error, Result};

/// A stream of a healthy world, whose context is current.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target<'a> {
    pub runtime: &'a Runtime,
    pub stream: &'a Arc<CudaStream>,
    /// The capture that the stream is in. Its graph keeps the world.
    pub capture: Option<u64>,
}

impl Runtime {
    /// The checks that every stream-ordered operation passes.
    #[inline]
    pub fn enter<'a>(self: &'a Arc<Self>, stream: &'a Arc<CudaStream>) -> Result<Target<'a>> {
        let target = self.target(stream)?;
        if target.capture.is_some() {
            self.enter_graph(target)?;
        }
        Ok(target)
    }

    #[cold]
    pub fn enter_graph(self: &Arc<Self>, target: Target<'_>) -> Result<()> {
        // A captured quiet or barrier would wait for them, which spoils the capture. NVSHMEM then exits.
        if self.calls.lock().unfinished.is_some() {
            let problem = "non-blocking transfers are in flight; call `quiet` before it begins";
            return Err(Error::invalid("a capture", problem));
        }
        self.channel.gpu().enter_graph(&target.graph()?)?;
        target.keep(|| self.clone())
    }

    /// As [`enter`](Self::enter), for a call that waits on the host, and so cannot be captured.
    #[inline]
    pub fn enter_blocking<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<Target<'a>> {
        let target = self.target(stream)?;
        target.capture.map_or(Ok(target), |_| Err(Error::Capturing))
    }

    #[inline]
    fn target<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<Target<'a>> {
        self.bind()?;
        if stream.context().cu_ctx() != self.context.cu_ctx() {
            let (stream, world) = (stream.context().ordinal(), self.context.ordinal());
            return Err(Error::WrongDevice { stream, world });
        }
        Ok(Target {
            runtime: self,
            stream,
            capture: graph_of(stream)?.as_ref().map(ForeignGraph::id),
        })
    }
}

impl<'a> Target<'a> {
    /// The stream as NVSHMEM takes it.
    #[inline]
    pub fn raw(self) -> cudaStream_t {
        raw(self.stream)
    }

    /// If the operation is captured, has the graph keep `thing`.
    #[inline(always)]
    pub fn keep<T: Any + Send>(self, thing: impl FnOnce() -> T) -> Result<()> {
        match self.capture {
            None => Ok(()),
            Some(_) => Ok(self.graph()?.keep(thing())?),
        }
    }

    /// A lease that counts only once it is confirmed.
    #[inline(always)]
    pub fn read(self, buffer: &'a impl Buffer) -> Result<Lease<'a>> {
        match self.capture {
            None => Ok(buffer.lease(self.stream)?.tentative()),
            Some(_) => self.lend_to_graph(buffer, false).map(Captured::lease),
        }
    }

    #[inline(always)]
    pub fn write(self, buffer: &'a mut impl BufferMut) -> Result<Lease<'a>> {
        match self.capture {
            None => Ok(buffer.lease_mut(self.stream)?.tentative()),
            Some(_) => self.lend_to_graph(buffer, true).map(Captured::lease),
        }
    }

    #[cold]
    pub fn lend_to_graph(self, buffer: &impl Buffer, writes: bool) -> Result<Captured> {
        let allows_slices = self.runtime.allows_slices.load(Relaxed);
        Ok(self
            .graph()?
            .lend(buffer, self.stream, writes, allows_slices)?)
    }

    #[cold]
    fn graph(self) -> Result<ForeignGraph> {
        let graph = graph_of(self.stream)?.filter(|graph| Some(graph.id()) == self.capture);
        graph.ok_or(Error::Capturing)
    }

    /// Runs `work`, which enqueues on the stream, under the library's lock. `waiter` is the team whose
    /// peers it waits for, if any.
    #[inline(always)]
    pub fn enqueue(
        self,
        waiter: Option<u32>,
        work: impl FnOnce(&mut Calls) -> Result<()>,
    ) -> Result<()> {
        let channel = &self.runtime.channel;
        let (gpu, mut calls) = (channel.gpu(), self.runtime.calls.lock());
        calls.track(gpu, self.stream);
        if self.capture.is_some() {
            gpu.note_caller();
            return work(&mut calls).and_then(|()| Ok(channel.check_own()?));
        }
        gpu.before_launch(calls.tracked(), waiter);
        work(&mut calls)?;
        Ok(channel.after_launch(calls.tracked(), waiter)?)
    }

    /// Gives `work` a symmetric word for what it enqueues.
    pub fn with_word<T>(self, work: impl FnOnce(CUdeviceptr) -> Result<T>) -> Result<T> {
        let graph = self.capture.map(|capture| {
            let life = Arc::new(());
            self.graph()?.count_in(&life)?;
            Ok::<_, Error>((capture, Arc::downgrade(&life)))
        });
        (self.runtime.scratch).with_word(self.stream, graph.transpose()?, work)
    }
}

#[inline(always)]
fn graph_of(stream: &CudaStream) -> Result<Option<ForeignGraph>> {
    // SAFETY: the stream is borrowed, and no caller keeps the result across the program's own code.
    Ok(unsafe { ForeignGraph::of(stream.cu_stream()) }?)
}
