//! Memory that every rank allocates, and that every rank maps.
//!
//! A mapping keeps the memory of all ranks alive. So a rank may drop its own at any time, or die, and no
//! peer's kernel meets freed memory.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUdeviceptr, CUmemAllocationHandleType, CUmemGenericAllocationHandle,
};
use cudarc::driver::{CudaContext, DriverError, result};
use gpucomm_bootstrap::backend::forked;
use gpucomm_buffer::stream::bind;
use nccl::{Communicator, Element, Shared};

use crate::agree::{self, Agreed};
use crate::mailbox::Mailbox;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// The size of CUDA's pages on all GPUs so far. A driver that wants larger ones refuses the allocation.
pub(crate) const PAGE: usize = 2 << 20;

/// `CUmemLocation` for a GPU. cudarc's names for the fields of these structs vary with its CUDA.
#[repr(C)]
struct Location([c_int; 2]);

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    rest: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access(Location, c_int);

/// The ranks' allocations, one after the other. No kernel may use it after its drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    context: Arc<CudaContext>,
    pub start: CUdeviceptr,
    pub stride: u64,
    ranks: usize,
    mapped: Vec<CUdeviceptr>,
}

struct Handle(CUmemGenericAllocationHandle);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle. A mapping keeps the memory.
        let _ = unsafe { sys::cuMemRelease(self.0) };
    }
}

impl Mapping {
    /// At least `bytes` of zeros on each rank. Collective and blocking.
    pub fn new(comm: &Communicator, bytes: usize) -> Agreed<Self> {
        let (context, rank) = (comm.stream().context(), comm.rank());
        let prepare = || {
            let stride = bytes
                .max(1)
                .checked_next_multiple_of(PAGE)
                .unwrap_or(usize::MAX);
            let own = Self::allocate(context, stride, rank, comm.size());
            let own = own
                .map_err(|error| format!("CUDA cannot allocate {bytes} bytes to share: {error}"))?;
            let mailbox =
                Mailbox::open().map_err(|error| format!("no socket can be made: {error}"))?;
            Ok::<_, String>((own, mailbox))
        };
        let prepared = prepare();
        let all = agree::outcomes(comm, prepared.as_ref().map(|it| (it.1.address, bytes)))?;
        let (all, ((mut mapping, file), mailbox)) = match all.and_then(|all| Ok((all, prepared?))) {
            Ok(both) => both,
            Err(problem) => return Ok(Err(problem)),
        };
        if let Some(other) = all.iter().position(|it| it.1 != all[0].1) {
            let (first, theirs) = (all[0].1, all[other].1);
            return Ok(Err(format!(
                "rank 0 asks for {first} bytes, and rank {other} for {theirs}"
            )));
        }

        let mut peers = all.iter().enumerate().filter(|it| it.0 != rank);
        let sent = peers.try_for_each(|(_, (to, _))| mailbox.send(to, rank as u8, file.as_fd()));
        let sent = sent.map_err(|error| format!("a peer's socket cannot be reached: {error}"));
        if let Err(problem) = agree::all_have(comm, sent)? {
            return Ok(Err(problem));
        }
        let imported = (1..comm.size()).try_for_each(|_| {
            let received = mailbox.receive();
            let (peer, file) =
                received.map_err(|error| format!("a peer's memory did not arrive: {error}"))?;
            let imported = mapping.import(peer.into(), &file);
            imported.map_err(|error| format!("the GPU cannot reach that of rank {peer}: {error}"))
        });

        let (own, len) = (mapping.of(rank), mapping.stride as usize);
        // SAFETY: that is this rank's memory, which is kept until the stream has been waited for.
        let filled = unsafe { result::memset_d8_async(own, 0, len, comm.stream().cu_stream()) };
        match agree::all_have(comm, imported.and(filled.map_err(|it| it.to_string()))) {
            Ok(agreed) => Ok(agreed.map(|()| mapping)),
            Err(error) => {
                // The stream may still hold the fill.
                drop(Self::buffer::<u8>(Arc::new(mapping), comm, 0));
                Err(error)
            }
        }
    }

    /// At most the first `len` elements of this rank's memory. They are freed after the stream's work.
    pub fn buffer<T: Element>(mapping: Arc<Self>, comm: &Communicator, len: usize) -> Shared<T> {
        let (own, len) = (
            mapping.of(comm.rank()),
            len.min(mapping.stride as usize / size_of::<T>()),
        );
        // SAFETY: the mapping has that much memory there, and its drop frees it.
        unsafe { Shared::from_raw(comm.stream(), own, len, mapping) }
    }

    /// The address of the memory of `rank`.
    #[inline]
    pub fn of(&self, rank: usize) -> CUdeviceptr {
        self.start + rank as u64 * self.stride
    }

    fn allocate(
        context: &Arc<CudaContext>,
        stride: usize,
        rank: usize,
        ranks: usize,
    ) -> Result<(Self, OwnedFd), DriverError> {
        bind(context)?;
        let properties = Properties {
            kind: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as c_int,
            handle_types: 1,
            location: location(context),
            rest: [0; 2],
        };
        let (mut handle, mut file, mut start) = (0, -1 as c_int, 0);
        // SAFETY: the struct has the driver's layout, and each output is writable and then ours.
        let (handle, file) = unsafe {
            sys::cuMemCreate(&mut handle, stride, ptr::from_ref(&properties).cast(), 0).result()?;
            let (handle, out) = (Handle(handle), (&raw mut file).cast());
            sys::cuMemExportToShareableHandle(out, handle.0, DESCRIPTOR, 0).result()?;
            let file = OwnedFd::from_raw_fd(file);
            sys::cuMemAddressReserve(&mut start, stride * ranks, PAGE, 0, 0).result()?;
            (handle, file)
        };
        let mut mapping = Self {
            context: context.clone(),
            start,
            stride: stride as u64,
            ranks,
            mapped: Vec::new(),
        };
        mapping.map(rank, &handle).map(|()| (mapping, file))
    }

    fn import(&mut self, rank: usize, file: &OwnedFd) -> Result<(), DriverError> {
        bind(&self.context)?;
        let (mut handle, file) = (
            0,
            ptr::without_provenance_mut::<c_void>(file.as_raw_fd() as usize),
        );
        // SAFETY: the driver takes the descriptor's number in place of a pointer, and checks it.
        unsafe { sys::cuMemImportFromShareableHandle(&mut handle, file, DESCRIPTOR) }.result()?;
        self.map(rank % self.ranks, &Handle(handle))
    }

    fn map(&mut self, rank: usize, handle: &Handle) -> Result<(), DriverError> {
        let (address, len) = (self.of(rank), self.stride as usize);
        // SAFETY: the range is reserved by `self`, and the driver refuses to map it twice.
        unsafe { sys::cuMemMap(address, len, 0, handle.0, 0) }.result()?;
        self.mapped.push(address);
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as c_int;
        let access = Access(location(&self.context), flags);
        // SAFETY: the range is mapped, and the struct has the driver's layout.
        unsafe { sys::cuMemSetAccess(address, len, ptr::from_ref(&access).cast(), 1) }.result()
    }
}

fn location(context: &CudaContext) -> Location {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
    Location([kind, context.ordinal() as c_int])
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if forked() {
            return std::mem::forget(self.context.clone());
        }
        let len = self.stride as usize;
        // SAFETY: `self` made these mappings and this reservation, and no kernel uses them any more.
        let freed = bind(&self.context).and_then(|()| unsafe {
            (self.mapped.iter()).try_for_each(|&address| sys::cuMemUnmap(address, len).result())?;
            sys::cuMemAddressFree(self.start, len * self.ranks).result()
        });
        if let Err(error) = freed {
            tracing::warn!(%error, "memory that peers could reach was not freed");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_structs_have_the_drivers_layout() {
        assert_eq!(
            size_of::<Properties>(),
            size_of::<sys::CUmemAllocationProp>()
        );
        assert_eq!(
            offset_of!(Properties, location),
            offset_of!(sys::CUmemAllocationProp, location)
        );
        assert_eq!(size_of::<Access>(), size_of::<sys::CUmemAccessDesc>());
    }
}
