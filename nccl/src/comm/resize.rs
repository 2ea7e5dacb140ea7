//! Making a communicator from another: split, shrink and grow.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::Channel;
use nccl_sys::{ncclComm_t, ncclConfig_t, ncclResult_t};

use super::init::{Init, detached};
use super::unclaimed::Unclaimed;
use super::{Communicator, Connecting, State};
use crate::config::RawConfig;
use crate::library::c_int;
use crate::{Config, Error, Result, UniqueId};

const QUIET: &[State] = &[State::Active, State::Revoked];

impl Communicator {
    /// Makes one communicator of the ranks of each `color`, ordered by `key` and then by rank.
    /// A rank without a color gets none. Collective, blocking. Needs NCCL 2.18.
    ///
    /// It has this handle's stream, and the parent's settings unless `config` sets any.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.18. It refuses `config` as
    /// [`connect_with`](Self::connect_with) does. See also the
    /// [common errors](crate::Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// Lay the ranks out as a mesh, with tensor parallelism in rows of two ranks and data
    /// parallelism in the columns:
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// let (row, column) = (comm.rank() / 2, comm.rank() % 2);
    /// let config = nccl::Config::new();
    ///
    /// let tensor = comm.split(Some(row), column, &config)?.expect("this rank gave a color");
    /// let data = comm.split(Some(column), row, &config)?.expect("this rank gave a color");
    /// assert_eq!((tensor.rank(), tensor.size()), (column, 2));
    /// assert_eq!((data.rank(), data.size()), (row, comm.size() / 2));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclCommSplit")]
    pub fn split(&self, color: Option<usize>, key: usize, config: &Config) -> Result<Option<Self>> {
        const NAME: &str = "ncclCommSplit";
        let core = &self.core;
        let split = core.raw.library.ncclCommSplit()?;
        let raw_color = color.map_or(Ok(-1), |color| c_int("split", color))?;
        let raw_key = c_int("split", key)?;
        let raw_config = self.prepare("split", config)?;
        let mut members = Vec::new();
        if !core.channel.is_detached() {
            let all = core.channel.exchange("split", &(color, key))?;
            members.extend((0..self.size()).filter(|&r| color.is_some() && all[r].0 == color));
            members.sort_by_key(|&rank| all[rank].1);
        }
        let sharing = (raw_config.is_some(), core.sharing.with_splits);
        let made = self.derive(NAME, raw_config, |raw, out, config| {
            // SAFETY: `derive` locks `raw` and keeps the other pointers valid.
            unsafe { split(raw, raw_color, raw_key, out, config) }
        });
        self.adopt(made?, &members, config, sharing)
    }

    /// Makes a communicator without the ranks in `exclude`. Those need not call it, and get none
    /// if they do. Collective among the others, blocking. Needs NCCL 2.27.
    ///
    /// This is for a planned change. After a failure, use [`recover`](Self::recover).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.27, [`Error::Rank`] if `exclude` names a rank that
    /// does not exist, and [`Error::Usage`] if it is empty. It refuses `config` as
    /// [`connect_with`](Self::connect_with) does. See also the
    /// [common errors](crate::Communicator#common-errors).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Communicator) -> nccl::Result<()> {
    /// match comm.shrink(&[0], &nccl::Config::new())? {
    ///     Some(smaller) => assert_eq!(smaller.rank(), comm.rank() - 1),
    ///     None => assert_eq!(comm.rank(), 0),
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ncclCommShrink")]
    pub fn shrink(&self, exclude: &[usize], config: &Config) -> Result<Option<Self>> {
        let shrink = self.core.raw.library.ncclCommShrink()?;
        for &rank in exclude {
            self.core.check_rank("shrink", rank)?;
        }
        if exclude.is_empty() {
            return Err(Error::usage(
                "shrink",
                "no rank is excluded; name one, or use `split`",
            ));
        }
        let raw_config = self.prepare("shrink", config)?;
        if exclude.contains(&self.rank()) {
            return Ok(None);
        }
        let members: Vec<_> = (0..self.size())
            .filter(|rank| !exclude.contains(rank))
            .collect();
        let mut exclude: Vec<_> = (0..self.size())
            .filter(|rank| exclude.contains(rank))
            .map(|rank| rank as c_int)
            .collect();
        let count = exclude.len() as c_int;
        let sharing = (raw_config.is_some(), self.core.sharing.with_shrinks);
        let made = self.derive("ncclCommShrink", raw_config, |raw, out, config| {
            // SAFETY: `derive` locks `raw` and keeps its pointers valid. NCCL copies the list.
            unsafe { shrink(raw, exclude.as_mut_ptr(), count, out, config, 0) }
        })?;
        self.adopt(made, &members, config, sharing)
    }

    /// Makes the id that new ranks need to [`join`](Self::join). One rank calls it before each
    /// [`grow`](Self::grow). Needs NCCL 2.29.2.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2. See also the
    /// [common errors](crate::Communicator#common-errors).
    #[doc(alias = "ncclCommGetUniqueId")]
    pub fn growth_id(&self) -> Result<UniqueId> {
        let get = self.core.raw.library.ncclCommGetUniqueId()?;
        let mut id = UniqueId::zeroed();
        self.core.call("ncclCommGetUniqueId", QUIET, |raw| {
            // SAFETY: `raw` is locked, and `id` is writable.
            unsafe { get(raw, &mut id.0) }
        })?;
        Ok(id)
    }

    /// Makes a communicator of `size` ranks: these, with their numbers, and those that
    /// [`join`](Self::join). The rank that made the `id` passes it. Collective, blocking. Needs
    /// NCCL 2.29.2.
    ///
    /// The new ranks are in no common job, so it behaves as after [`from_ids`](Self::from_ids).
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2, and [`Error::Usage`] unless `size` is larger
    /// than the present size. It refuses `config` as [`connect_with`](Self::connect_with) does. See
    /// also the [common errors](crate::Communicator#common-errors).
    #[doc(alias = "ncclCommGrow")]
    pub fn grow(&self, size: usize, id: Option<&UniqueId>, config: &Config) -> Result<Self> {
        let grow = self.core.raw.library.ncclCommGrow()?;
        if size <= self.size() {
            let problem = format!("{size} ranks are no growth; give more than {}", self.size());
            return Err(Error::usage("grow", problem));
        }
        let timeout = config.timeout.unwrap_or(self.core.channel.timeout());
        let channel = detached("grow", self.rank(), size, &config.clone().timeout(timeout))?;
        let id = id.map_or(std::ptr::null(), |id| &raw const id.0);
        let grow = |raw, out, config| {
            // SAFETY: `derive` locks `raw` and keeps its pointers valid. NCCL copies the id.
            unsafe { grow(raw, size as c_int, id, -1, out, config) }
        };
        let raw_config = self.prepare("grow", config)?;
        let made = self.derive("ncclCommGrow", raw_config, grow);
        let made = made?.ok_or(Error::Aborted { how: "aborted" })?;
        made.claim(channel, self.op_stream.clone(), None, config.clone(), None)
    }

    /// Joins a communicator that [grows](Self::grow) to `size`, as `rank`. Collective, blocking.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] before NCCL 2.29.2, and [`Error::Rank`] unless `rank` is below
    /// `size`. It also fails as [`from_ids`](Self::from_ids) does.
    pub fn join(
        id: &UniqueId,
        rank: usize,
        size: usize,
        stream: &Arc<CudaStream>,
        config: &Config,
    ) -> Result<Self> {
        let channel = detached("join", rank, size, config)?;
        let library = nccl_sys::load()?;
        let (grow, id, mut raw) = (library.ncclCommGrow()?, *id, config.to_raw(library)?);
        let init: Init = (
            "ncclCommGrow",
            Box::new(move |out| {
                let (id, config) = (id, RawConfig::as_ptr(&mut raw));
                // SAFETY: `out` is writable, and NCCL copies the id and the settings.
                unsafe {
                    grow(
                        std::ptr::null_mut(),
                        size as c_int,
                        &id.0,
                        rank as c_int,
                        out,
                        config,
                    )
                }
            }),
        );
        Connecting::start(channel, stream, None, config, Ok(init))?.wait()
    }

    /// NCCL wants no operation in flight on a parent.
    fn prepare(&self, name: &'static str, config: &Config) -> Result<Option<RawConfig>> {
        let core = &self.core;
        core.check_process()?;
        let raw_config = config.to_raw(core.raw.library)?;
        let state = *core.lock(&core.raw.state, name)?;
        core.check_state(name, state, QUIET)?;
        if state == State::Active {
            core.drain(name)?;
        }
        Ok(raw_config)
    }

    /// Calls a constructor that takes this communicator as the parent. Its failure is the parent's.
    fn derive(
        &self,
        name: &'static str,
        mut config: Option<RawConfig>,
        make: impl FnOnce(ncclComm_t, *mut ncclComm_t, *mut ncclConfig_t) -> ncclResult_t,
    ) -> Result<Option<Unclaimed>> {
        // A non-blocking parent writes the child from its thread, so an error leaks this.
        let out = std::mem::ManuallyDrop::new(Box::new(AtomicPtr::new(std::ptr::null_mut())));
        let inherits_mode =
            config.is_none() && self.core.raw.is_nonblocking.load(Ordering::Relaxed);
        let config = RawConfig::as_ptr(&mut config);
        let (core, channel) = (&self.core, &self.core.channel);
        let fail = |error| core.fail(error);
        core.call(name, QUIET, |raw| make(raw, out.as_ptr(), config))
            .map_err(fail)?;
        let mut made = None;
        let raw = out.load(Ordering::Acquire);
        if !raw.is_null() {
            // SAFETY: NCCL made it for us.
            let child = made.insert(unsafe { Unclaimed::new(self.core.raw.library, raw) });
            let stuck = channel.uninterruptible(name);
            let ready = child.poll_until_done(name, inherits_mode, || Ok(channel.check_own()?));
            drop(stuck);
            ready.map_err(fail)?;
        }
        drop(std::mem::ManuallyDrop::into_inner(out));
        Ok(made)
    }

    /// Gives a child of `members` its channel. Every rank that made the call comes here.
    fn adopt(
        &self,
        made: Option<Unclaimed>,
        members: &[usize],
        config: &Config,
        (has_own_settings, shares): (bool, bool),
    ) -> Result<Option<Self>> {
        let parent = &self.core;
        let mut config = config.clone();
        config.timeout = config.timeout.or(parent.config.timeout);
        let config = &config;
        let sharing = parent.sharing.child(
            has_own_settings.then_some(config),
            shares,
            parent.context.ordinal(),
        );
        let channel = match (parent.channel.is_detached(), &made) {
            (false, _) => parent.channel.split_as("nccl", members, shares)?,
            (true, None) => None,
            (true, Some(made)) => {
                let (rank, size) = made.rank_and_size()?;
                Some(Channel::detached(
                    rank,
                    size,
                    config.timeout.unwrap_or(parent.channel.timeout()),
                )?)
            }
        };
        let members = parent
            .members
            .as_ref()
            .map(|all| members.iter().map(|&rank| all[rank]).collect());
        let claim = |(made, channel): (Unclaimed, _)| {
            made.claim(
                channel,
                self.op_stream.clone(),
                members,
                config.clone(),
                Some(sharing),
            )
        };
        made.zip(channel).map(claim).transpose()
    }
}
