//! One launch of a kernel.

use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, ptr};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DeviceRepr, LaunchConfig};
use gpucomm_bootstrap::backend::{ForeignGraph, Operation};
use gpucomm_buffer::{Buffer, BufferMut};

use crate::arguments::{Arguments, Lender, Recycled};
use crate::backend::{Handle, Host, OWNER, Party, Site, Submission};
use crate::driver::Config;
use crate::error::{Error, Result};
use crate::function::Mode;
use crate::module::{Kernel, Loaded};

/// The arguments and the attributes of one launch. The launch itself reports what is wrong with them.
///
/// It keeps its buffers and handles alive until the kernel has run. On a stream that is being
/// captured, the graph keeps them, and the module too.
#[must_use = "nothing runs until it is launched"]
pub struct Launch<'a, H> {
    kernel: &'a Kernel<H>,
    stream: &'a Arc<CudaStream>,
    arguments: Recycled<'a>,
    mode: Mode,
    operation: &'a Operation,
}

impl<H: Host> Kernel<H> {
    /// Begins a launch on `stream`. Add the arguments in the kernel's order.
    #[inline(always)]
    pub fn launch_builder<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Launch<'a, H> {
        let mut arguments = Recycled::new();
        if let Some(owner) = &self.module.owner {
            arguments.involve(OWNER, owner.party(), false);
        }
        Launch {
            kernel: self,
            stream,
            arguments,
            mode: Mode::default(),
            operation: &self.function.operation,
        }
    }
}

impl<'a, H: Host> Launch<'a, H> {
    /// Adds a number, or any other value that cudarc can pass.
    #[inline(always)]
    pub fn value<T: DeviceRepr>(self, value: &'a T) -> Self {
        self.with_bytes(ptr::from_ref(value).cast(), size_of::<T>())
    }

    /// Adds a `#[repr(C)]` struct, by value. Name the buffers that it points to with
    /// [`reads`](Self::reads) and [`writes`](Self::writes).
    #[inline(always)]
    pub fn structure<T: Copy + 'static>(self, value: &'a T) -> Self {
        self.with_bytes(ptr::from_ref(value).cast(), size_of::<T>())
    }

    /// Adds a pointer to symmetric memory, or to other memory that the kernel only reads. Across
    /// streams it is ordered as a read, so two kernels that signal each other there can run at once.
    #[inline(always)]
    pub fn buffer(self, buffer: &'a impl Buffer) -> Self {
        self.with_pointer(Lender::Read(buffer))
    }

    /// Adds a pointer to memory that the kernel writes.
    #[inline(always)]
    pub fn buffer_mut(self, buffer: &'a mut impl BufferMut) -> Self {
        self.with_pointer(Lender::Write(NonNull::from(buffer)))
    }

    /// Keeps and orders a buffer as [`buffer`](Self::buffer) does, but adds no argument.
    #[inline(always)]
    pub fn reads(self, buffer: &'a impl Buffer) -> Self {
        self.with_loan(Lender::Read(buffer))
    }

    /// Keeps and orders a buffer as [`buffer_mut`](Self::buffer_mut) does, but adds no argument.
    #[inline(always)]
    pub fn writes(self, buffer: &'a mut impl BufferMut) -> Self {
        self.with_loan(Lender::Write(NonNull::from(buffer)))
    }

    /// Adds one of NCCL's device communicators as an `ncclDevComm`, or a window as an `ncclWindow_t`.
    /// Across streams, the window's memory is ordered as a write.
    #[inline(always)]
    pub fn handle(mut self, handle: &'a impl Handle) -> Self {
        let (party, bytes) = (handle.party(), handle.bytes());
        self.arguments.involve(party.key(), party, false);
        self.with_loan(Lender::Handle(handle))
            .with_bytes(bytes.as_ptr(), bytes.len())
    }

    /// Adds one of NVSHMEM's teams, as an `nvshmem_team_t`.
    #[inline(always)]
    pub fn team(self, team: &'a H::Team) -> Self
    where
        H::Team: Handle,
    {
        self.handle(team)
    }

    /// Runs the blocks in clusters of this shape, which must divide the grid. Needs Hopper or newer.
    #[inline(always)]
    pub fn cluster(mut self, blocks: (u32, u32, u32)) -> Self {
        self.mode.cluster = Some(blocks.into());
        self
    }

    /// Runs all blocks at once, so that they may wait for each other. A grid above
    /// [`Kernel::max_blocks`] is refused. A collective launch is always cooperative.
    #[inline(always)]
    pub fn cooperative(mut self) -> Self {
        self.mode.is_cooperative = true;
        self
    }

    /// Lets the kernel start before the one ahead of it on the stream has ended: a programmatic
    /// dependent launch. It must call `cudaGridDependencySynchronize` before it uses that one's memory.
    #[inline(always)]
    pub fn programmatic(mut self) -> Self {
        self.mode.is_programmatic = true;
        self
    }

    /// Has the ranks compare `operation` for a collective launch, in place of the kernel's name.
    #[doc(hidden)]
    pub fn compared_as(mut self, operation: &'a Operation) -> Self {
        self.operation = operation;
        self
    }

    /// Launches a kernel that does not wait for other ranks. Stream-ordered.
    ///
    /// # Safety
    ///
    /// The arguments have the types of the kernel's parameters, and the kernel stays within its
    /// buffers.
    ///
    /// # Errors
    ///
    /// Fails, having changed nothing, if the number or the sizes of the arguments are not the kernel's,
    /// the GPU cannot run `config`, or the stream or a buffer belongs to another CUDA context. It
    /// also has the common errors of the libraries that it uses.
    #[inline(always)]
    pub unsafe fn launch(self, config: LaunchConfig) -> Result<(), H::Error> {
        // SAFETY: the caller's promises are the same.
        Ok(unsafe { self.submit(config) }?)
    }

    /// Launches a kernel that waits for the other members of `team`, which is one of NVSHMEM's teams
    /// or an NCCL communicator. Collective, [cooperative](Self::cooperative) and stream-ordered.
    ///
    /// It counts as the team's next collective, so ranks that launch different kernels get an error,
    /// and a rank that never launches is named.
    ///
    /// # Safety
    ///
    /// As for [`Launch::launch`].
    ///
    /// # Errors
    ///
    /// As for [`Launch::launch`], and if the grid has more blocks than can run at once.
    #[doc(alias = "nvshmemx_collective_launch")]
    #[inline(always)]
    pub unsafe fn launch_collective(
        self,
        team: &H::Team,
        config: LaunchConfig,
    ) -> Result<(), H::Error> {
        let mut launch: Launch<'_, H> = self.cooperative();
        launch.arguments.involve(team.key(), team, true);
        // SAFETY: the caller's promises are the same.
        Ok(unsafe { launch.submit(config) }?)
    }

    #[inline(always)]
    fn with_bytes(mut self, start: *const u8, len: usize) -> Self {
        let parameters = self.kernel.function.parameters.as_deref();
        (self.arguments).push(parameters.unwrap_or_default(), start.cast(), len);
        self
    }

    #[inline(always)]
    fn with_pointer(mut self, memory: Lender<'a>) -> Self {
        let place = self.arguments.pointers.len();
        self.arguments.borrow(memory, Some(place));
        self.with_bytes(ptr::null(), size_of::<CUdeviceptr>())
    }

    #[inline(always)]
    fn with_loan(mut self, lender: Lender<'a>) -> Self {
        self.arguments.borrow(lender, None);
        self
    }

    /// # Safety
    ///
    /// As for [`Launch::launch`].
    #[inline(always)]
    unsafe fn submit(mut self, config: LaunchConfig) -> Result<()> {
        let (module, function) = (&self.kernel.module, &*self.kernel.function);
        let (stream, arguments) = (self.stream, &mut *self.arguments);
        let (ours, theirs) = (&module.image.context, stream.context());
        if ours.cu_ctx() != theirs.cu_ctx() {
            return Err(Error::WrongDevice(theirs.ordinal(), ours.ordinal()).into());
        }
        let parameters = function.parameters.as_deref();
        if let Some(problem) = parameters.and_then(|it| arguments.mismatch(it)) {
            return Err(function.refusal(problem));
        }
        module.bind()?;
        function.check(config, self.mode)?;

        let mut site = Site {
            kernel: function.operation.name,
            operation: self.operation,
            image: &module.image,
            stream,
            // SAFETY: the stream is borrowed, and none of the program's code runs from here on.
            graph: unsafe { ForeignGraph::of(stream.cu_stream()) }?,
            allows_slices: false,
        };
        // SAFETY: the launch is consumed.
        unsafe {
            match site.graph.is_none() && arguments.parties.len() <= 1 {
                true => arguments.lend(&site),
                false => admit(module, arguments, &mut site),
            }
        }?;
        // The leases and the parties keep what the arguments point to, and the module is unloaded only
        // after the GPU has drained.
        let mut submission = Submission {
            function,
            config: Config::new(config, stream.cu_stream()),
            mode: self.mode,
            pointers: &mut arguments.pointers,
            leases: &mut arguments.leases,
            parties: &arguments.parties,
        };
        submission.proceed(&site)
    }
}

/// Lends the arguments of a launch that has several parties, or is being captured.
///
/// # Safety
///
/// As for [`Arguments::lend`].
#[cold]
unsafe fn admit<'a>(
    module: &Arc<Loaded>,
    arguments: &mut Arguments<'a>,
    site: &mut Site<'a>,
) -> Result<()> {
    site.allows_slices = arguments.parties.iter().any(|it| it.party.allows_slices());
    // One that refused only once another had begun its collective would fail that one.
    (arguments.parties.iter()).try_for_each(|it| it.party.check(site))?;
    // SAFETY: the caller's promise is the same.
    unsafe { arguments.lend(site) }?;
    if let Some(graph) = &site.graph {
        (arguments.parties.iter()).try_for_each(|it| it.party.enter_graph(site, graph))?;
        graph.keep(module.clone())?;
    }
    Ok(())
}

impl<H> fmt::Debug for Launch<'_, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("kernel", self.kernel)
            .field("arguments", &self.arguments.pointers.len())
            .finish_non_exhaustive()
    }
}
