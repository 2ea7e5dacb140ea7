//! One launch of a kernel.

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, ptr};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DeviceRepr, LaunchConfig};
use gpucomm_bootstrap::backend::{ForeignGraph, Operation};
use gpucomm_buffer::{Buffer, BufferMut, Lease};
use smallvec::SmallVec;

use crate::arguments::{self, Argument, Memory};
use crate::backend::{Handle, Host, Party, Site};
use crate::error::Result;
use crate::function::{Function, Mode};
use crate::module::{Kernel, Loaded};

/// The arguments and the attributes of one launch. The launch itself reports what is wrong with them.
///
/// It keeps its buffers and handles alive until the kernel has run. On a stream that is being
/// captured, the graph keeps them, and the module too.
#[must_use = "nothing runs until it is launched"]
pub struct Launch<'a, H> {
    kernel: &'a Kernel<H>,
    stream: &'a Arc<CudaStream>,
    arguments: Vec<Argument<'a>>,
    mode: Mode,
}

impl<H: Host> Kernel<H> {
    /// Begins a launch on `stream`. Add the arguments in the kernel's order.
    #[inline]
    pub fn launch_builder<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Launch<'a, H> {
        let parameters = self.function.parameters.as_deref().unwrap_or_default();
        Launch {
            kernel: self,
            stream,
            arguments: Vec::with_capacity(parameters.len()),
            mode: Mode::default(),
        }
    }
}

impl<'a, H: Host> Launch<'a, H> {
    /// Adds a number, or any other value that cudarc can pass.
    pub fn value<T: DeviceRepr>(self, value: &'a T) -> Self {
        self.with(Argument::Value(ptr::from_ref(value).cast(), size_of::<T>()))
    }

    /// Adds a `#[repr(C)]` struct, by value. Name the buffers that it points to with
    /// [`reads`](Self::reads) and [`writes`](Self::writes).
    pub fn structure<T: Copy + 'static>(self, value: &'a T) -> Self {
        self.with(Argument::Value(ptr::from_ref(value).cast(), size_of::<T>()))
    }

    /// Adds a pointer to symmetric memory, or to other memory that the kernel only reads. Across
    /// streams it is ordered as a read, so two kernels that signal each other there can run at once.
    pub fn buffer(self, buffer: &'a impl Buffer) -> Self {
        self.with(Argument::Pointer(Memory::Read(buffer)))
    }

    /// Adds a pointer to memory that the kernel writes.
    pub fn buffer_mut(self, buffer: &'a mut impl BufferMut) -> Self {
        self.with(Argument::Pointer(Memory::Write(buffer)))
    }

    /// Keeps and orders a buffer as [`buffer`](Self::buffer) does, but adds no argument.
    pub fn reads(self, buffer: &'a impl Buffer) -> Self {
        self.with(Argument::Indirect(Memory::Read(buffer)))
    }

    /// Keeps and orders a buffer as [`buffer_mut`](Self::buffer_mut) does, but adds no argument.
    pub fn writes(self, buffer: &'a mut impl BufferMut) -> Self {
        self.with(Argument::Indirect(Memory::Write(buffer)))
    }

    /// Adds one of NCCL's device communicators as an `ncclDevComm`, or a window as an `ncclWindow_t`.
    /// Across streams, the window's memory is ordered as a write.
    pub fn handle(self, handle: &'a impl Handle) -> Self {
        self.with(Argument::Handle(handle))
    }

    /// Adds one of NVSHMEM's teams, as an `nvshmem_team_t`.
    pub fn team(self, team: &'a H::Team) -> Self
    where
        H::Team: Handle,
    {
        self.handle(team)
    }

    /// Runs the blocks in clusters of this shape, which must divide the grid. Needs Hopper or newer.
    pub fn cluster(mut self, blocks: (u32, u32, u32)) -> Self {
        self.mode.cluster = Some(blocks.into());
        self
    }

    /// Runs all blocks at once, so that they may wait for each other. A grid above
    /// [`Kernel::max_blocks`] is refused. A collective launch is always cooperative.
    pub fn cooperative(mut self) -> Self {
        self.mode.is_cooperative = true;
        self
    }

    /// Lets the kernel start before the one ahead of it on the stream has ended: a programmatic
    /// dependent launch. It must call `cudaGridDependencySynchronize` before it uses that one's memory.
    pub fn programmatic(mut self) -> Self {
        self.mode.is_programmatic = true;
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
    #[inline]
    pub unsafe fn launch(self, config: LaunchConfig) -> Result<(), H::Error> {
        // SAFETY: the caller's promises are the same.
        Ok(unsafe { self.submit(None, config) }?)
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
    #[inline]
    pub unsafe fn launch_collective(
        self,
        team: &H::Team,
        config: LaunchConfig,
    ) -> Result<(), H::Error> {
        // SAFETY: the caller's promises are the same.
        Ok(unsafe { self.cooperative().submit(Some(team), config) }?)
    }

    #[inline]
    fn with(mut self, argument: Argument<'a>) -> Self {
        self.arguments.push(argument);
        self
    }

    /// # Safety
    ///
    /// As for [`Launch::launch`].
    unsafe fn submit(self, team: Option<&dyn Party>, config: LaunchConfig) -> Result<()> {
        let (module, function, stream) = (&self.kernel.module, &*self.kernel.function, self.stream);
        let parties = parties(module, team, &self.arguments);
        (parties.iter()).try_for_each(|party| party.check(function.name, stream))?;
        module.bind()?;
        check(module, function, stream, &self.arguments)?;
        function.check(config, self.mode)?;

        let site = Site {
            kernel: function.name,
            image: &module.image,
            stream,
            // SAFETY: the stream is borrowed, and none of the program's code runs from here on.
            graph: unsafe { ForeignGraph::of(stream.cu_stream()) }?,
        };
        let allows_slices = site.graph.is_some() && parties.iter().any(|it| it.allows_slices());
        let mut leases = SmallVec::<[Lease<'_>; 4]>::new();
        let mut values = SmallVec::<[Value; 16]>::new();
        for argument in self.arguments {
            match argument {
                Argument::Value(value, _) => values.push(Value::At(value)),
                Argument::Handle(handle) => {
                    values.push(Value::At(handle.bytes().as_ptr().cast()));
                    leases.extend(handle.lend(&site)?);
                }
                Argument::Pointer(memory) => {
                    let lease = memory.lend(&site, allows_slices)?;
                    values.push(Value::Address(lease.ptr()));
                    leases.push(lease);
                }
                Argument::Indirect(memory) => leases.push(memory.lend(&site, allows_slices)?),
            }
        }
        if let Some(graph) = &site.graph {
            (parties.iter()).try_for_each(|party| party.enter_graph(&site, graph))?;
            graph.keep(module.clone())?;
        }

        let mut pointers: SmallVec<[_; 16]> = values.iter().map(Value::as_ptr).collect();
        let collective = team.map(|team| (team.key(), Operation::named(function.name)));
        submit_to_all(&parties, &site, collective, &mut || {
            leases.iter_mut().for_each(Lease::confirm);
            // SAFETY: the caller vouches for the kernel and its arguments. The leases and the parties
            // keep what those point to, and the module is unloaded only after the GPU has drained.
            Ok(unsafe { function.launch(config, self.mode, stream.cu_stream(), &mut pointers) }?)
        })
    }
}

/// What a parameter is given.
enum Value {
    At(*const c_void),
    Address(CUdeviceptr),
}

impl Value {
    #[inline]
    fn as_ptr(&self) -> *mut c_void {
        match self {
            Self::At(value) => value.cast_mut(),
            Self::Address(address) => ptr::from_ref(address).cast_mut().cast(),
        }
    }
}

/// All that the launch is work of, once each and in the order of their locks. The team of a collective
/// stands for the others that have its key.
#[inline]
fn parties<'a, 'borrows: 'a>(
    module: &'a Loaded,
    team: Option<&'a dyn Party>,
    arguments: &[Argument<'borrows>],
) -> SmallVec<[&'a dyn Party; 4]> {
    let mut all = SmallVec::<[&dyn Party; 4]>::new();
    let mut add = |party: &'a dyn Party| {
        if let Err(at) = all.binary_search_by(|known| known.key().cmp(&party.key())) {
            all.insert(at, party);
        }
    };
    team.into_iter().for_each(&mut add);
    module.owner.iter().for_each(|owner| add(owner.party()));
    for argument in arguments {
        if let Argument::Handle(handle) = argument {
            add(handle.party());
        }
    }
    all
}

#[inline]
fn check(
    module: &Loaded,
    function: &Function,
    stream: &CudaStream,
    arguments: &[Argument<'_>],
) -> Result<()> {
    let (ours, theirs) = (&module.image.context, stream.context());
    if ours.cu_ctx() != theirs.cu_ctx() {
        let (ours, theirs) = (ours.ordinal(), theirs.ordinal());
        return Err(function.refusal(format!(
            "it is loaded in a context on GPU {ours}, and the stream belongs to another on GPU \
             {theirs}; load the code there too"
        )));
    }
    let given = arguments.iter().filter_map(Argument::size);
    match &function.parameters {
        Some(wanted) if !given.clone().eq(wanted.iter().copied()) => {
            Err(function.refusal(arguments::mismatch(wanted, &Vec::from_iter(given))))
        }
        _ => Ok(()),
    }
}

/// Runs `launch` inside the submission of each party. One of them may have it as a `collective`.
fn submit_to_all(
    parties: &[&dyn Party],
    site: &Site<'_>,
    collective: Option<((usize, usize), Operation)>,
    launch: &mut dyn FnMut() -> Result<()>,
) -> Result<()> {
    let Some((party, rest)) = parties.split_first() else {
        return launch();
    };
    let own = collective.and_then(|(key, operation)| (key == party.key()).then_some(operation));
    party.submit(site, own, &mut || {
        submit_to_all(rest, site, collective, launch)
    })
}

impl<H> fmt::Debug for Launch<'_, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("kernel", self.kernel)
            .field("arguments", &self.arguments.len())
            .finish_non_exhaustive()
    }
}
