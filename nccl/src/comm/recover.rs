//! Going on after a rank is lost.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use gpucomm_bootstrap::backend::Channel;
use nccl_sys::ncclResult_t;

use super::{Communicator, Connecting, State, Stop};
use crate::library::Status;
use crate::{Error, Job, Result};

impl Communicator {
    /// Makes a communicator of `survivors`, the job that [`Job::survivors`] gave after a failure,
    /// and frees this one. Collective among the survivors, blocking.
    ///
    /// It shrinks this communicator where every survivor can, which takes NCCL 2.28.7, a blocking
    /// communicator, and that NCCL's own threads have met no error. Otherwise it connects through
    /// a new id. Results of operations that were in flight are lost.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Job`] if another rank is lost meanwhile. Where it connects through a new
    /// id, it also fails as [`connect_with`](Self::connect_with) does.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(mut job: nccl::Job, mut comm: nccl::Communicator) -> nccl::Result<()> {
    /// if let Err(error) = comm.synchronize() {
    ///     eprintln!("going on without a rank: {error}");
    ///     job = job.survivors()?;
    ///     comm = comm.recover(&job)?;
    ///     // ... load the last checkpoint, and divide the data among `comm.size()` ranks ...
    /// }
    /// # Ok(()) }
    /// ```
    pub fn recover(&self, survivors: &Job) -> Result<Self> {
        let core = &self.core;
        core.check_process()?;
        let channel = survivors.open_channel("nccl")?;
        if !core.stop("replaced", Stop::Operations) && !core.channel.is_healthy() {
            // A rank that has not been told yet has the grace to find out, or else it ends.
            let is_released = || Ok::<_, Error>(core.channel.gpu().is_released().then_some(()));
            channel.wait("the release of the failed operations", None, is_released)?;
            core.stop("replaced", Stop::Operations);
        }

        let old = core.members.as_deref().unwrap_or_default();
        let new = survivors.original_ranks();
        let lost: Vec<_> = (0..old.len())
            .filter(|&rank| !new.contains(&old[rank]))
            .map(|rank| rank as c_int)
            .collect();
        let is_subset = !lost.is_empty() && old.iter().filter(|rank| new.contains(rank)).eq(new);
        let mut shrunk = None;
        if channel.all_agree("can shrink", is_subset && self.can_shrink())? {
            shrunk = self
                .shrink_apart(&channel, lost, new)
                .inspect_err(|error| tracing::warn!(%error, "shrinking failed"))
                .ok();
            if !channel.all_agree("did shrink", shrunk.is_some())? {
                shrunk.take().inspect(Self::abort);
            }
        }
        core.stop("replaced", Stop::Everything);
        let by_shrinking = shrunk.is_some();
        tracing::info!(size = new.len(), by_shrinking, "recovering a communicator");
        match shrunk {
            Some(comm) => Ok(comm),
            None => Self::start_on(channel, survivors, self.stream(), &core.config)?.wait(),
        }
    }

    /// A rank whose NCCL has seen the lost connection refuses to shrink, and the others then wait.
    fn can_shrink(&self) -> bool {
        let raw_comm = &self.core.raw;
        raw_comm.state.try_lock().is_some_and(|state| {
            *state == State::Revoked
                && !raw_comm.is_nonblocking.load(Ordering::Relaxed)
                // SAFETY: `state` is held and not closed.
                && matches!(unsafe { raw_comm.poll("recover") }, Ok(Status::Done))
        })
    }

    /// Shrinks on a thread and a channel of its own. If one rank fails, the others can then leave
    /// the call behind, with the parent, and `survivors` is still fit to connect anew.
    fn shrink_apart(
        &self,
        survivors: &Channel,
        mut lost: Vec<c_int>,
        members: &[usize],
    ) -> Result<Self> {
        let parent = self.core.raw.clone();
        let shrink = parent.library.ncclCommShrink()?;
        let init = Box::new(move |out| {
            let state = parent.state.lock();
            if *state != State::Revoked {
                return ncclResult_t::ncclInvalidUsage;
            }
            let (count, inherited) = (lost.len() as c_int, std::ptr::null_mut());
            // SAFETY: the parent is locked and blocking, so `out` is written before this returns.
            unsafe { shrink(parent.ptr, lost.as_mut_ptr(), count, out, inherited, 0) }
        });
        let channel = survivors.split(&Vec::from_iter(0..survivors.size()))?;
        let channel = channel.ok_or(Error::Aborted { how: "aborted" })?;
        let (members, config) = (Some(members.to_vec()), &self.core.config);
        Connecting::start(
            channel,
            self.stream(),
            members,
            config,
            Ok(("ncclCommShrink", init)),
        )?
        .wait()
    }
}
