//! The path that each of a team's collectives takes to the library.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Operation;

use crate::Result;
use crate::runtime::team_state::{NODE, SAME_MYPE_NODE};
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
        submit_on([self], runtime, operation, stream, submit)
    }

    /// As [`submit`](Self::submit), for a broadcast or a kernel that may run one. If NVSHMEM runs that
    /// on the node team and the cross-node team, it counts as a collective of theirs too.
    pub fn submit_broadcast(
        &self,
        runtime: &Runtime,
        operation: Operation,
        stream: &Arc<CudaStream>,
        submit: impl FnOnce(&mut Calls) -> Result<()>,
    ) -> Result<()> {
        if !self.broadcasts_by_node {
            return self.submit(runtime, operation, stream, submit);
        }
        let [node, across] = [NODE, SAME_MYPE_NODE].map(|team| &*runtime.predefined[team as usize]);
        submit_on([self, node, across], runtime, operation, stream, submit)
    }
}

/// The collective is the first team's, and uses the counters of all.
#[inline(always)]
fn submit_on<const N: usize>(
    teams: [&TeamState; N],
    runtime: &Runtime,
    operation: Operation,
    stream: &Arc<CudaStream>,
    submit: impl FnOnce(&mut Calls) -> Result<()>,
) -> Result<()> {
    runtime.enter(stream)?;
    let (gpu, number) = (runtime.channel.gpu(), teams[0].handle as u32 + 1);
    let mut orders = teams.map(|team| team.order.lock());
    orders
        .iter()
        .try_for_each(|order| order.wait(gpu, stream))?;
    teams
        .iter()
        .try_for_each(|team| team.channel.begin(operation))?;
    runtime.in_step(|| {
        let _guard = teams[0].channel.launching();
        runtime.enqueue(stream, Some(number), |calls| {
            runtime
                .channel
                .hold_until_agreed(calls.track(gpu, stream))?;
            orders
                .iter_mut()
                .for_each(|order| order.set(calls.track(gpu, stream), number));
            submit(calls)
        })
    })
}
