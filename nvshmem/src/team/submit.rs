//! The path that each of a team's collectives takes to the library.

use gpucomm_bootstrap::backend::Operation;

use crate::Result;
use crate::runtime::team_state::{NODE, SAME_MYPE_NODE};
use crate::runtime::{Calls, Target, TeamState};

impl TeamState {
    /// Numbers a collective, orders it after the team's last one, and lets `submit` enqueue it.
    #[inline(always)]
    pub fn submit(
        &self,
        operation: Operation,
        target: Target<'_>,
        submit: impl FnOnce(&mut Calls) -> Result<()>,
    ) -> Result<()> {
        submit_on([self], &operation, target, submit)
    }

    /// As [`submit`](Self::submit), for a broadcast or a kernel that may run one. If NVSHMEM runs that
    /// on the node team and the cross-node team, it counts as a collective of theirs too.
    #[inline(always)]
    pub fn submit_broadcast(
        &self,
        operation: &Operation,
        target: Target<'_>,
        submit: impl FnOnce(&mut Calls) -> Result<()>,
    ) -> Result<()> {
        match self.broadcasts_by_node {
            false => submit_on([self], operation, target, submit),
            true => self.submit_by_node(operation, target, submit),
        }
    }

    #[inline(never)]
    fn submit_by_node(
        &self,
        operation: &Operation,
        target: Target<'_>,
        submit: impl FnOnce(&mut Calls) -> Result<()>,
    ) -> Result<()> {
        let [node, across] =
            [NODE, SAME_MYPE_NODE].map(|team| &*target.runtime.predefined[team as usize]);
        submit_on([self, node, across], operation, target, submit)
    }
}

/// The collective is the first team's, and uses the counters of all.
#[inline(always)]
fn submit_on<const N: usize>(
    teams: [&TeamState; N],
    operation: &Operation,
    target: Target<'_>,
    submit: impl FnOnce(&mut Calls) -> Result<()>,
) -> Result<()> {
    let Target {
        runtime, stream, ..
    } = target;
    let (gpu, number) = (runtime.channel.gpu(), teams[0].handle as u32 + 1);
    let mut orders = teams.map(|team| team.order.lock());
    for order in &mut orders {
        // SAFETY: a target's stream is borrowed, and its context is current.
        unsafe {
            match target.capture {
                Some(_) => order.wait_captured(gpu, stream.cu_stream()),
                None => order.wait(gpu, stream.cu_stream()),
            }
        }?;
    }
    for team in teams {
        team.channel.begin(operation)?;
    }
    runtime.in_step(
        #[inline(always)]
        || {
            let _guard = teams[0].channel.launching();
            target.enqueue(
                Some(number),
                #[inline(always)]
                |calls| {
                    if target.capture.is_some() {
                        runtime.channel.await_agreement()?;
                        submit(calls)?;
                        for order in &mut orders {
                            // SAFETY: as above.
                            unsafe { order.set_captured(stream.cu_stream()) }?;
                        }
                        return Ok(());
                    }
                    runtime.channel.hold_until_agreed(calls.tracked())?;
                    submit(calls)?;
                    for order in &mut orders {
                        order.set(calls.tracked(), number)?;
                    }
                    Ok(())
                },
            )
        },
    )
}
