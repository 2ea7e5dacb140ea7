//! The locks under which NCCL is called.

use std::sync::Arc;
use std::time::Duration;

use gpucomm_buffer::stream::bind;
use nccl_sys::{ncclComm_t, ncclResult_t};
use parking_lot::{Mutex, MutexGuard};

use super::{Core, State};
use crate::{Error, Result};

impl Core {
    /// Takes a lock whose holder may be waiting for peers. A failure or the deadline ends the wait.
    #[inline(always)]
    pub(super) fn lock<'a, T>(
        &self,
        mutex: &'a Mutex<T>,
        name: &'static str,
    ) -> Result<MutexGuard<'a, T>> {
        match mutex.try_lock() {
            Some(guard) => Ok(guard),
            None => self.wait_for(mutex, name),
        }
    }

    #[cold]
    fn wait_for<'a, T>(
        &self,
        mutex: &'a Mutex<T>,
        name: &'static str,
    ) -> Result<MutexGuard<'a, T>> {
        self.channel.wait(name, None, || {
            Ok(mutex.try_lock_for(Duration::from_millis(10)))
        })
    }

    #[inline(always)]
    fn lock_family(&self, name: &'static str) -> Result<Option<MutexGuard<'_, ()>>> {
        self.sharing
            .lock
            .as_deref()
            .map(|lock| self.lock(lock, name))
            .transpose()
    }

    #[inline]
    fn family_key(&self) -> usize {
        self.sharing
            .lock
            .as_ref()
            .map_or(0, |lock| Arc::as_ptr(lock).addr())
    }

    /// Its place in the order in which all threads lock communicators.
    #[inline]
    pub(crate) fn lock_key(&self) -> (usize, usize) {
        (self.family_key(), std::ptr::from_ref(self).addr())
    }

    /// Whether a call would have to wait for another thread's.
    pub(crate) fn is_busy(&self) -> bool {
        self.raw.state.is_locked()
            || self
                .sharing
                .lock
                .as_ref()
                .is_some_and(|lock| lock.is_locked())
    }

    /// Runs `work` with the active communicator and its family locked.
    #[inline(always)]
    pub(crate) fn locked<T>(
        &self,
        name: &'static str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _family = self.lock_family(name)?;
        self.locked_alone(name, work)
    }

    #[inline(always)]
    pub(crate) fn locked_alone<T>(
        &self,
        name: &'static str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let state = self.lock(&self.raw.state, name)?;
        self.channel.gpu().note_caller();
        let _stuck = self.channel.launching();
        self.check_state(name, *state, &[State::Active])?;
        // A launch must not begin once the release may have been judged safe.
        self.channel.check_own()?;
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
        bind(&self.context)?;
        let _family = self.lock_family(name)?;
        let state = self.lock(&self.raw.state, name)?;
        channel.gpu().note_caller();
        let _stuck = channel.uninterruptible(name);
        self.check_state(name, *state, allowed)?;
        let is_revoked = *state == State::Revoked;
        let give_up = || match is_revoked {
            true => Ok(channel.check_own()?),
            false => self.check_own(),
        };
        let status = call(self.raw.ptr);
        // SAFETY: `state` is held and not closed.
        unsafe { self.raw.poll_until_done(name, status, give_up) }?;
        // A thread that a failure finds in here counts as told.
        if is_revoked { Ok(()) } else { self.check_own() }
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
    let key = |core: &&Core| core.lock_key();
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
    locked_family: Option<usize>,
    name: &'static str,
    work: &mut impl FnMut() -> Result<T>,
) -> Result<T> {
    let Some(core) = rest.next() else {
        return work();
    };
    let family = Some(core.family_key());
    let _family = (locked_family != family)
        .then(|| core.lock_family(name))
        .transpose()?;
    core.locked_alone(name, || lock_rest(rest, family, name, work))
}
