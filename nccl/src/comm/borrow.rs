//! The `unsafe` entry points for embedding in PyTorch or another host.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use nccl_sys::ncclComm_t;

use super::init::detached;
use super::sharing::Sharing;
use super::{Communicator, Core, OpStream, RawComm};
use crate::library::check;
use crate::{Config, Error, Result};

impl Communicator {
    /// Borrows a communicator that another framework owns. It is never aborted or freed from here,
    /// and behaves otherwise as after [`from_ids`](Self::from_ids).
    ///
    /// # Safety
    ///
    /// `raw` is a ready communicator of the library at [`library_path`](crate::library_path), and
    /// stays valid until the last handle is dropped. Its owner makes no NCCL call on that GPU
    /// during a call of ours.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if `stream` is on another GPU than the communicator,
    /// [`Error::Library`] if NCCL cannot be loaded, [`Error::Nccl`] if NCCL rejects `raw`, and
    /// [`Error::Job`] if `GPUCOMM_TIMEOUT` is malformed.
    pub unsafe fn borrow_raw(raw: ncclComm_t, stream: &Arc<CudaStream>) -> Result<Self> {
        const NAME: &str = "borrow_raw";
        let (library, config, mut device) = (nccl_sys::load()?, Config::new(), 0);
        // SAFETY: the caller vouches for `raw`.
        let raw_comm = unsafe { RawComm::new(library, raw, false) };
        // SAFETY: as above.
        let (rank, size) = unsafe { raw_comm.rank_and_size() }?;
        // SAFETY: as above, and `device` is writable.
        check(library, "ncclCommCuDevice", unsafe {
            library.ncclCommCuDevice()?(raw, &mut device)
        })?;
        let context = stream.context();
        if device as usize != context.ordinal() {
            let problem = format!("the communicator is on GPU {device}; give a stream of that GPU");
            return Err(Error::usage(NAME, problem));
        }
        let channel = detached(NAME, rank, size, &config)?;
        let sharing = Sharing::borrowed(context.ordinal());
        let core = Core::new(raw_comm, channel, context, None, config, sharing)?;
        Ok(Self::new(core, OpStream::new(stream)))
    }

    /// Passes the C communicator to `use_raw`, with its lock held.
    ///
    /// The pointer is valid only within the closure, since a peer's failure may free it at any
    /// other time. The job does not hear of operations that the closure issues.
    ///
    /// # Safety
    ///
    /// The closure must not free the communicator, leave a group open or call this crate.
    ///
    /// # Errors
    ///
    /// Returns one of the [common errors](crate::Communicator#common-errors), without calling
    /// `use_raw`, if the communicator cannot take operations.
    pub unsafe fn with_raw<R>(&self, use_raw: impl FnOnce(ncclComm_t) -> R) -> Result<R> {
        self.core.check()?;
        self.core.context.bind_to_thread()?;
        self.core.channel.gpu().expect_uncounted_work();
        self.core.locked("with_raw", || {
            self.core.channel.gpu().note_caller();
            let output = use_raw(self.core.raw.ptr);
            self.core.check_own().map(|()| output)
        })
    }

    /// A handle whose operations run on a stream that another framework owns. Operations on
    /// buffers other than [`RawBuffer`](crate::RawBuffer) are also ordered against
    /// [`stream`](Self::stream).
    ///
    /// # Safety
    ///
    /// `stream` is in the communicator's context, and outlives its last handle.
    pub unsafe fn with_raw_stream(&self, stream: CUstream) -> Self {
        self.with_op_stream(OpStream {
            stream: self.stream().clone(),
            raw: stream,
        })
    }
}
