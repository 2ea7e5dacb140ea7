//! The path that each of a team's collectives takes to the library.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Operation;

use crate::Result;
use crate::runtime::{Calls, Runtime, TeamState};

impl TeamState {
    /// Numbers a collective, orders it after the team's last one, and lets `submit` enqueue it.
    #[inline]
    pub fn submit(
        &self,
        runtime: &Runtime,
        operation: Operation,
        stream: &Arc<CudaStream>,
        submit: impl FnOnce(&mut Calls) -> Result<()>,
    ) -> Result<()> {
        runtime.enter(stream)?;
        let mut order = self.order.lock();
        order.check(stream)?;
        self.channel.begin(operation)?;
        runtime.in_step(|| {
            order.enter(stream)?;
            let _guard = self.channel.launching();
            submit(&mut runtime.calls.lock())
        })
    }
}
