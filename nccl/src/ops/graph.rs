//! CUDA graphs that keep their communicators and buffers alive.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraph, CUgraphExec, CUstreamCaptureMode};
use cudarc::driver::{CudaStream, result};
use gpucomm_bootstrap::backend;
use gpucomm_buffer::stream::{bind, order, refuse_capture};
use gpucomm_buffer::{Lease, Region};

use super::announce::{self, Announcement};
use super::group::{Batch, recycle};
use super::submit::{Purpose, abandon};
use crate::comm::{GraphUse, locked_all};
use crate::{Communicator, Error, Group, Result};

/// Operations that were captured once, and are replayed with one launch.
///
/// It keeps its buffers and communicators alive, so the handles that went into it may be dropped.
#[must_use = "a graph does nothing until it is launched"]
pub struct Graph {
    exec: CUgraphExec,
    graph: CUgraph,
    comm: Communicator,
    users: Vec<User>,
    /// Each operation, with the index of its communicator in `users`.
    operations: Vec<(usize, Announcement<'static>)>,
    /// Each buffer, and whether the graph writes it.
    regions: Vec<(Region, bool)>,
    /// The other streams that the operations would have run on.
    streams: Vec<Arc<CudaStream>>,
    /// Empty between launches; kept for its allocation.
    leases: Vec<Lease<'static>>,
}

// SAFETY: a graph may be used from any thread, one at a time, and launching takes `&mut self`.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

/// A graph's claim on a communicator.
struct User {
    // First, since the handle may be the last.
    _use: GraphUse,
    comm: Communicator,
}

/// A graph that is being captured; see [`Communicator::capture`].
pub struct Capture<'c> {
    comm: &'c Communicator,
    /// Private, so that safe code cannot capture work on buffers that the graph does not keep.
    stream: Arc<CudaStream>,
    is_open: bool,
    graph: Graph,
}

impl Communicator {
    /// Captures the steps that `record` adds. Nothing runs until [`Graph::launch`]. Every rank
    /// captures and launches alike.
    ///
    /// # Errors
    ///
    /// Returns the error of `record`, [`Error::Job`] if another rank has captured different calls,
    /// and [`Error::Usage`] if this handle's stream is [borrowed](Self::with_raw_stream). See also
    /// the [common errors](Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut gradients = nccl::Shared::new(stream.clone_htod(&[comm.rank() as f32; 1024])?);
    /// let mut graph = comm.capture(|capture| {
    ///     capture.step(|group| group.all_reduce_in_place(&mut gradients, nccl::Avg))
    /// })?;
    ///
    /// graph.launch()?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&gradients)?, [0.5; 1024]);
    /// # Ok(()) }
    /// ```
    pub fn capture(&self, record: impl FnOnce(&mut Capture<'_>) -> Result<()>) -> Result<Graph> {
        self.core.check_ready("capture")?;
        if self.op_stream.is_borrowed() {
            return Err(Error::usage(
                "capture",
                "the stream is borrowed; capture in its own framework",
            ));
        }
        self.op_stream.refuse_capture()?;
        let stream = self.stream().fork()?;
        // Relaxed, since NCCL allocates and connects during capture, as may the caller.
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let graph = Graph {
            exec: std::ptr::null_mut(),
            graph: std::ptr::null_mut(),
            comm: self.clone(),
            users: Vec::new(),
            operations: Vec::new(),
            regions: Vec::new(),
            streams: Vec::new(),
            leases: Vec::new(),
        };
        let mut capture = Capture {
            comm: self,
            stream,
            is_open: true,
            graph,
        };
        record(&mut capture)?;
        capture.finish()
    }
}

impl<'c> Capture<'c> {
    /// Adds a [group](Communicator::group) that runs after the steps before it. Its buffers must
    /// be reference-counted, as [`Shared`](crate::Shared) and symmetric memory are.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if a buffer is neither reference-counted nor a
    /// [`RawBuffer`](crate::RawBuffer), or a communicator of the group is on another GPU. It also
    /// fails as [`Communicator::group`] does.
    ///
    /// # Examples
    ///
    /// The all-gather reads what the reduce-scatter writes, so each is a step of its own:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut gradients = nccl::Shared::new(stream.clone_htod(&[1.0f32, 2.0, 3.0, 4.0])?);
    /// let mut shard = nccl::Shared::new(stream.alloc_zeros::<f32>(2)?);
    /// let mut graph = comm.capture(|capture| {
    ///     capture.step(|group| group.reduce_scatter(&gradients, &mut shard, nccl::Sum))?;
    ///     capture.step(|group| group.all_gather(&shard, &mut gradients))
    /// })?;
    ///
    /// graph.launch()?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&gradients)?, [2.0, 4.0, 6.0, 8.0]);
    /// # Ok(()) }
    /// ```
    pub fn step<'a, R>(&mut self, record: impl FnOnce(&mut Group<'_, 'a>) -> Result<R>) -> Result<R>
    where
        'c: 'a,
    {
        let mut batch = Batch::new(Some(Vec::new()));
        let output = record(&mut batch.group(self.comm))?;
        let graph = &mut self.graph;
        if batch
            .calls
            .iter()
            .any(|call| call.comm.core.context != self.comm.core.context)
        {
            return Err(Error::usage(
                "capture",
                "a graph runs on one GPU; capture one for each",
            ));
        }
        let mut operations = Vec::new();
        for (comm, announcement) in announce::of_group(&batch.calls) {
            let is_same = |user: &User| Arc::ptr_eq(&user.comm.core, &comm.core);
            let user = graph.users.iter().position(is_same).unwrap_or_else(|| {
                // Replays run on the graph's stream, so that communicator must wait for it too.
                graph.users.push(User {
                    _use: GraphUse::new(&comm.core),
                    comm: comm.with_op_stream(self.comm.op_stream.clone()),
                });
                graph.users.len() - 1
            });
            // Its replays must follow the last kernel of a substitute.
            if let Some(substitute) = &comm.substitute {
                graph.users[user].comm.substitute = Some(substitute.clone());
            }
            operations.push((user, announcement.into_owned()));
            let stream = comm.stream();
            if stream != self.comm.stream() && !graph.streams.contains(stream) {
                graph.streams.push(stream.clone());
            }
        }
        graph.regions.extend(batch.kept.take().unwrap_or_default());
        self.comm.core.context.bind_to_thread()?;
        batch.submit(Purpose::Capture(self.stream.cu_stream()))?;
        graph.operations.extend(operations);
        Ok(output)
    }

    /// The stream under capture, to add kernels between steps.
    ///
    /// # Safety
    ///
    /// Whatever is launched on it stays valid for as long as the graph can run, and the capture is
    /// not ended through it. As in any capture, cudarc's event tracking must be off.
    pub unsafe fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    fn end(&mut self) -> Result<()> {
        self.is_open = false;
        bind(&self.comm.core.context)?;
        // SAFETY: `self` owns the stream.
        self.graph.graph = unsafe { result::stream::end_capture(self.stream.cu_stream()) }?;
        Ok(())
    }

    fn finish(mut self) -> Result<Graph> {
        self.end()?;
        let graph = &mut self.graph;
        for User { comm, .. } in &graph.users {
            comm.core.channel.await_agreement()?;
        }
        // SAFETY: the graph was just captured, and `exec` is writable.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut graph.exec, graph.graph, 0) }.result()?;
        Ok(Graph {
            exec: std::mem::take(&mut graph.exec),
            graph: std::mem::take(&mut graph.graph),
            comm: graph.comm.clone(),
            users: std::mem::take(&mut graph.users),
            operations: std::mem::take(&mut graph.operations),
            regions: std::mem::take(&mut graph.regions),
            streams: std::mem::take(&mut graph.streams),
            leases: Vec::new(),
        })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if self.is_open
            && let Err(error) = self.end()
        {
            tracing::debug!(%error, "ending an abandoned capture");
        }
    }
}

impl Graph {
    /// Replays the steps on the stream of the handle that captured them. Stream-ordered, and
    /// collective if its operations are.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Buffer`] if something is capturing that stream, and the
    /// [common errors](Communicator#common-errors) of every communicator in the graph.
    ///
    /// # Examples
    ///
    /// Each replay reads what the buffers hold at that point of the stream:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// # let stream = comm.stream();
    /// let mut loss = nccl::Shared::new(stream.alloc_zeros::<f32>(1)?);
    /// let mut graph = comm.capture(|capture| {
    ///     capture.step(|group| group.all_reduce_in_place(&mut loss, nccl::Sum))
    /// })?;
    ///
    /// for own_loss in [4.0, 3.0, 2.5] {
    ///     stream.memcpy_htod(&[own_loss], &mut loss)?;
    ///     graph.launch()?;
    ///     comm.synchronize()?;
    ///     assert_eq!(stream.clone_dtoh(&loss)?, [2.0 * own_loss]);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn launch(&mut self) -> Result<()> {
        const NAME: &str = "a graph launch";
        let (comm, users) = (&self.comm, &self.users);
        comm.core.check_process()?;
        users
            .iter()
            .try_for_each(|user| user.comm.core.check_ready(NAME))?;
        comm.op_stream.refuse_capture()?;
        let mut leases: Vec<Lease<'_>> = std::mem::take(&mut self.leases);
        for (region, writes) in &self.regions {
            leases.push(region.lease_for(comm.stream(), *writes)?.tentative());
        }
        let others = self.streams.iter().map(|other| other.cu_stream());
        let (context, own) = (&comm.core.context, comm.op_stream.raw);
        // SAFETY: the graph keeps all these streams, and they are in its context.
        let order = |first, then| unsafe { order(context, first, then) };
        for other in others.clone() {
            // SAFETY: as above, and the context is current.
            unsafe { refuse_capture(other) }?;
        }
        others.clone().try_for_each(|other| order(other, own))?;
        leases.iter_mut().for_each(Lease::confirm);
        let launched = locked_all(users.iter().map(|user| &*user.comm.core), NAME, &mut || {
            for (user, operation) in &self.operations {
                operation.send(&users[*user].comm)?;
            }
            users
                .iter()
                .try_for_each(|user| user.comm.before_launch(false))?;
            // SAFETY: the communicators are locked and active, and the buffers are leased.
            unsafe { result::graph::launch(self.exec, own) }?;
            others.clone().try_for_each(|other| order(own, other))?;
            users
                .iter()
                .map(|user| user.comm.after_launch(false))
                .fold(Ok(()), Result::and)
        });
        let launched =
            launched.map_err(|error| abandon(users.iter().map(|user| &*user.comm.core), error));
        self.leases = recycle(leases);
        launched
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if backend::forked() {
            return std::mem::forget(std::mem::take(&mut self.regions));
        }
        let context = &self.comm.core.context;
        context.record_err(bind(context));
        // SAFETY: `self` owns both. CUDA frees them once the replays in flight have run.
        unsafe {
            if !self.exec.is_null() {
                context.record_err(result::graph::exec_destroy(self.exec));
            }
            if !self.graph.is_null() {
                context.record_err(result::graph::destroy(self.graph));
            }
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("operations", &self.operations.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Capture<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Capture").field(&self.graph).finish()
    }
}
