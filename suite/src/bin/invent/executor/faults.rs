//! The ways in which a rank fails.

use std::sync::Arc;
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::CUfunction;
use cudarc::driver::{CudaContext, CudaStream, result};

use super::Rank;
use crate::journal::Event;
use crate::program::Fault;
use crate::verdict::EXIT_STATUS;

/// What [`Fault::Return`] returns.
#[derive(Debug, thiserror::Error)]
#[error("the data file is missing")]
pub struct OwnError;

/// A way to make the GPU fault.
pub struct Trap {
    stream: Arc<CudaStream>,
    /// Absent on the simulator, which runs no kernels.
    kernel: Option<CUfunction>,
}

// SAFETY: a loaded function may be launched from any thread.
unsafe impl Sync for Trap {}

impl Trap {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let ptx = c".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry trap_kernel() { .reg .b64 %a; mov.u64 %a, 8; st.global.u64 [%a], %a; ret; }";
        let stream = context.new_stream()?;
        // SAFETY: the text is terminated, and the module is never unloaded.
        let load = || unsafe {
            let module = result::module::load_data(ptx.as_ptr().cast())?;
            result::module::get_function(module, c"trap_kernel".into())
        };
        let kernel = env::var_os("GPUCOMM_SIMULATED")
            .is_none()
            .then(load)
            .transpose()?;
        Ok(Self { stream, kernel })
    }

    fn spring(&self) -> Result<()> {
        let (context, stream) = (self.stream.context(), self.stream.cu_stream());
        context.bind_to_thread()?;
        if let Some(kernel) = self.kernel {
            // SAFETY: the kernel takes no arguments, and its store goes to no allocation.
            unsafe { result::launch_kernel(kernel, (1, 1, 1), (1, 1, 1), 0, stream, &mut []) }?;
            ensure!(self.stream.synchronize().is_err(), "the GPU did not fault");
            return Ok(());
        }
        let other = context.new_stream()?;
        // The free nearly always overtakes the write.
        while self.stream.synchronize().is_ok() {
            // SAFETY: the simulator turns a use after a free into a fault, and touches no memory.
            let _ = unsafe {
                let memory = result::malloc_async(other.cu_stream(), 8)?;
                result::memset_d8_async(memory, 0, 8, stream)?;
                result::free_async(memory, other.cu_stream())
            };
        }
        Ok(())
    }
}

impl Rank<'_> {
    pub fn strike(&self, fault: Fault) -> Result<()> {
        self.log.add(Event::Fault);
        if matches!(fault, Fault::Gpu | Fault::GpuThenStall) {
            self.trap
                .as_ref()
                .context("a program has only one fault")?
                .spring()?;
        }
        match fault {
            Fault::Exit => process::exit(EXIT_STATUS.into()),
            Fault::Quit => process::exit(0),
            Fault::Kill => gpucomm_examples::kill_self(),
            Fault::Panic => panic!("a bug in the training step"),
            Fault::Return => Err(OwnError.into()),
            Fault::Gpu | Fault::Differ => Ok(()),
            Fault::Lag => self.stall(true),
            Fault::Stall | Fault::GpuThenStall => {
                self.stall(false)?;
                process::exit(EXIT_STATUS.into())
            }
        }
    }

    /// Sleeps until the other ranks have ended. If it `wakes`, the first error of any rank will do.
    fn stall(&self, wakes: bool) -> Result<()> {
        let (journal, others) = (&self.log.journal, self.program.healthy_ranks());
        let is_error = |(_, event): &(_, Event)| matches!(event, Event::Error(_) | Event::Stuck(_));
        loop {
            let events = journal.events()?;
            // The process of rank 0 stays to serve the job for as long as this one does.
            let only_serves = events.iter().any(|it| matches!(it, (0, Event::Returned)));
            let has_ended =
                |&rank: &usize| journal.status(rank).is_some() || rank == 0 && only_serves;
            if others.iter().all(has_ended) || wakes && events.iter().any(is_error) {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(100));
        }
    }
}
