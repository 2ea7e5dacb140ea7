//! Stopping NVSHMEM, or giving it up when the job has failed.
//!
//! Finalizing waits for the GPUs of all PEs. In the background it could deadlock with what a PE
//! has gone on to do, so it happens only while every PE is waiting for it. If one has stopped
//! waiting in its drop, all of them put it off until their next world or their exit.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use gpucomm_bootstrap::backend::{self, Ending, GpuChannel, LateWait, Waited};
use gpucomm_buffer::stream::bind;
use nvshmem_sys::Library;
use parking_lot::Mutex;

use super::release::Releases;
use super::{Runtime, claim, libraries};
use crate::{Error, Result};

static PUT_OFF: Mutex<Option<PutOff>> = Mutex::new(None);

/// What remains of a world that has no handle left.
#[derive(Clone)]
struct Shutdown {
    library: &'static Library,
    context: Arc<CudaContext>,
    channel: Arc<GpuChannel>,
}

struct PutOff {
    shutdown: Shutdown,
    releases: Releases,
    /// The wait for the other PEs to end their worlds, if the drop did not see it through.
    arrival: Option<LateWait<Result<()>>>,
}

impl Shutdown {
    /// Waits until every PE has come as far, with its GPU drained.
    fn arrive(&self) -> Result<()> {
        self.channel.drain_gpu::<Error>(&self.context)?;
        self.channel.exchange("finalize", &())?;
        Ok(())
    }

    /// Whether every PE is still waiting.
    fn vote(&self, is_waiting: bool) -> Result<bool> {
        Ok(self.channel.all_agree("finalize vote", is_waiting)?)
    }

    /// # Safety
    ///
    /// All PEs have just arrived, and this runs once.
    unsafe fn stop(&self, releases: Releases) -> Result<()> {
        bind(&self.context)?;
        let _guard = self.channel.uninterruptible("nvshmemx_hostlib_finalize");
        // SAFETY: no handle is left, so no other thread calls the library, and the GPU is idle.
        unsafe {
            releases.run(self.library, &Mutex::default());
            libraries::finalize_all();
            self.library.finalize()?();
        }
        claim::release();
        tracing::info!("NVSHMEM has stopped");
        Ok(())
    }

    fn put_off(&self, releases: Releases, arrival: Option<LateWait<Result<()>>>) {
        tracing::info!("a PE is late, so NVSHMEM stops at the next World::init or at exit");
        *PUT_OFF.lock() = Some(PutOff {
            shutdown: self.clone(),
            releases,
            arrival,
        });
        self.channel.finish_at_exit(finish_at_exit);
    }

    /// Tells the other PEs, and leaves the library running: finalizing would wait for them.
    fn abandon(&self, reason: &str) {
        self.channel.fail(reason);
        tracing::error!(reason, "NVSHMEM is not finalized");
        self.channel.finish_at_exit(|| Ending::Unfinished);
        // The library and its kernels still use the context.
        std::mem::forget(self.clone());
    }

    /// Reports a failure that no call can return.
    fn complain(&self, error: &Error) {
        let rank = self.channel.rank();
        backend::tell_user(
            rank,
            format_args!("rank {rank} cannot finalize NVSHMEM: {error}"),
        );
    }
}

impl PutOff {
    /// Waits until every PE has ended its world.
    fn join(&mut self) -> Result<()> {
        let arrival = self.arrival.take().and_then(LateWait::join);
        arrival.unwrap_or(Ok(())).inspect_err(|error| {
            self.shutdown.abandon(&error.to_string());
        })
    }

    /// Finalizes once every PE has come to do the same.
    fn finish(mut self) -> Result<()> {
        self.join()?;
        let shutdown = &self.shutdown;
        // SAFETY: all PEs have arrived, and this consumes what was left of the world.
        let stop = |()| unsafe { shutdown.stop(self.releases) };
        let outcome = shutdown.arrive().and_then(stop);
        outcome.inspect_err(|error| shutdown.abandon(&error.to_string()))
    }
}

/// Fails if a handle to an earlier world is alive, or that world has failed.
pub(crate) fn check_last_world_was_dropped() -> Result<()> {
    match backend::let_go_of_graphs_until(|| !claim::is_claimed() || PUT_OFF.lock().is_some()) {
        true => Ok(()),
        false => Err(Error::AlreadyInitialized),
    }
}

/// Finalizes an earlier world, if that was put off. Collective among its PEs.
pub(crate) fn finish_last_world() -> Result<()> {
    let put_off = PUT_OFF.lock().take();
    put_off.map_or(Ok(()), PutOff::finish)
}

fn finish_at_exit() -> Ending {
    let Some(mut put_off) = PUT_OFF.lock().take() else {
        return Ending::Unfinished;
    };
    if let Err(error) = put_off.join() {
        put_off.shutdown.complain(&error);
        return Ending::Failed;
    }
    // The world has ended well on every PE, so what has become of them since is no failure of it.
    put_off
        .finish()
        .map_or(Ending::Unfinished, |()| Ending::Clean)
}

impl Runtime {
    /// Ends the world, and waits for the other PEs to do the same. It is unusable afterwards.
    pub(crate) fn finalize(&mut self) -> Result<()> {
        self.end(|shutdown| Waited::Done(shutdown.arrive()))
    }

    fn end(&mut self, arrive: impl FnOnce(Shutdown) -> Waited<Result<()>>) -> Result<()> {
        let _span = tracing::info_span!("nvshmem_finalize", rank = self.my_pe).entered();
        let shutdown = self.shutdown();
        let ready = self.channel.check_own().map_err(Error::from);
        let ready = ready
            .and_then(|()| self.quiet_unfinished())
            .and_then(|()| self.drain_other_gpus());
        let outcome = ready.and_then(|()| {
            // A peer that waits in a collective which this PE never joined learns of it here.
            self.predefined.clear();
            let releases = self.take_releases();
            let arrival = match arrive(shutdown.clone()) {
                Waited::Late(arrival) => Some(arrival),
                Waited::Done(arrived) => {
                    if arrived.and_then(|()| shutdown.vote(true))? {
                        // SAFETY: all PEs have arrived, and without its teams the runtime is spent.
                        return unsafe { shutdown.stop(releases) };
                    }
                    None
                }
            };
            shutdown.put_off(releases, arrival);
            Ok(())
        });
        outcome.inspect_err(|error| self.abandon(&error.to_string()))
    }

    fn shutdown(&self) -> Shutdown {
        Shutdown {
            library: self.library,
            context: self.context.clone(),
            channel: self.channel.clone(),
        }
    }

    fn abandon(&mut self, reason: &str) {
        self.shutdown().abandon(reason);
        std::mem::forget(std::mem::take(&mut self.predefined));
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if self.predefined.is_empty() {
            // `World::finalize` has run.
        } else if backend::forked() {
            std::mem::forget((self.shutdown(), std::mem::take(&mut self.predefined)));
        } else if std::thread::panicking() {
            self.abandon("it panicked");
        } else {
            let was_healthy = self.channel.is_healthy();
            let arrive = |shutdown: Shutdown| {
                let late = shutdown.clone();
                let withdraw = move |arrived: Result<()>| {
                    let voted = arrived.and_then(|()| late.vote(false));
                    voted.map(drop).inspect_err(|error| {
                        late.channel.fail(&error.to_string());
                    })
                };
                backend::wait_in_drop(move || shutdown.arrive(), withdraw)
            };
            if let Err(error) = backend::unseen(|| self.end(arrive)) {
                self.shutdown().complain(&error);
                if was_healthy {
                    // Exiting at once would lose the error that `main` may be about to print.
                    self.channel.finish_at_exit(|| Ending::Failed);
                }
            }
        }
    }
}
