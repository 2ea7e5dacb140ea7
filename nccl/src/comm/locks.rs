//! The locks under which NCCL is called.

use nccl_sys::{ncclComm_t, ncclResult_t};
use parking_lot::{Mutex, MutexGuard};

use super::{Core, State};
use crate::{Error, Result};

/// The lock on submission to each GPU. NCCL forbids parallel calls even on different communicators
/// of a device. It is never held while waiting on a stream.
static DEVICE_LOCKS: [Mutex<()>; 128] = [const { Mutex::new(()) }; 128];

impl Core {
    #[inline]
    pub(crate) fn device_slot(&self) -> usize {
        self.context.ordinal() % DEVICE_LOCKS.len()
    }

    /// Takes this GPU's lock. Its holder may be waiting for the peers of another communicator, so
    /// this one's failure or deadline ends the wait.
    #[inline]
    fn lock_device(&self, name: &'static str) -> Result<MutexGuard<'static, ()>> {
        let device = &DEVICE_LOCKS[self.device_slot()];
        device.try_lock().map_or_else(
            || self.channel.wait(name, None, || Ok(device.try_lock())),
            Ok,
        )
    }

    /// Runs `work` with the GPU and the active communicator locked.
    #[inline(always)]
    pub(crate) fn locked<T>(
        &self,
        name: &'static str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _device = self.lock_device(name)?;
        let _stuck = self.channel.launching();
        let state = self.raw.state.lock();
        self.check_state(name, *state, &[State::Active])?;
        work()
    }

    /// Makes one call that is no operation on a stream, such as a split, and sees it through.
    /// `allowed` lists the states in which NCCL accepts it.
    pub(crate) fn call(
        &self,
        name: &'static str,
        allowed: &[State],
        call: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        let channel = &self.channel;
        self.check_process()?;
        self.context.bind_to_thread()?;
        let _device = self.lock_device(name)?;
        let _stuck = channel.uninterruptible(name);
        let state = self.raw.state.lock();
        self.check_state(name, *state, allowed)?;
        let is_revoked = *state == State::Revoked;
        let give_up = || match is_revoked {
            true => Ok(channel.check()?),
            false => self.check(),
        };
        let status = call(self.raw.ptr);
        // SAFETY: `state` is held and not closed.
        unsafe { self.raw.poll_until_done(name, status, give_up) }
    }

    /// As [`Core::call`], for a call that peers take part in, so that its failure is theirs too.
    pub(crate) fn call_together(
        &self,
        name: &'static str,
        allowed: &[State],
        call: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        self.call(name, allowed, call).map_err(|error| match error {
            Error::Usage { .. } | Error::Aborted { .. } => error,
            _ => self.fail(error),
        })
    }
}

/// Each of `cores` once, in the order in which all threads lock them.
pub(crate) fn in_lock_order<'a>(
    cores: impl Iterator<Item = &'a Core> + Clone,
) -> impl Iterator<Item = &'a Core> {
    let key = |core: &&Core| (core.device_slot(), std::ptr::from_ref(*core).addr());
    let first = cores.clone().min_by_key(key);
    std::iter::successors(first, move |last| {
        cores
            .clone()
            .filter(|next| key(next) > key(last))
            .min_by_key(key)
    })
}

/// [`Core::locked`] for several communicators.
pub(crate) fn locked_all<'a, T>(
    cores: impl Iterator<Item = &'a Core> + Clone,
    name: &'static str,
    work: &mut impl FnMut() -> Result<T>,
) -> Result<T> {
    lock_rest(&mut in_lock_order(cores), None, name, work)
}

/// Recurses so that the guards live on the stack, and nothing is allocated.
fn lock_rest<'a, T>(
    rest: &mut impl Iterator<Item = &'a Core>,
    locked_device: Option<usize>,
    name: &'static str,
    work: &mut impl FnMut() -> Result<T>,
) -> Result<T> {
    let Some(core) = rest.next() else {
        return work();
    };
    let device = core.device_slot();
    let _device = (locked_device != Some(device))
        .then(|| core.lock_device(name))
        .transpose()?;
    let _stuck = core.channel.launching();
    let state = core.raw.state.lock();
    core.check_state(name, *state, &[State::Active])?;
    lock_rest(rest, Some(device), name, work)
}
