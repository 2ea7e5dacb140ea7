//! Jobs that are described in code.

use std::{
    fmt,
    net::TcpListener,
    panic::resume_unwind,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use crate::{
    Error, Job, Launcher, Placement, Result,
    backend::Channel,
    control::Participant,
    environment::{Environment, LONGEST_TIMEOUT},
    job::Origin,
    launch::{self, Overrides},
    net::{Credentials, Endpoint},
    process::{self, RankMark},
};

/// Describes a [`Job`] in code. What is left out comes from the environment.
///
/// A framework with its own control plane needs no launcher:
///
/// ```no_run
/// # let (rank, size, secret) = (0, 2, "");
/// let job = gpucomm_bootstrap::Job::builder()
///     .rank(rank, size)
///     .root("node1:29500")
///     .token(secret)
///     .connect()?;
/// # Ok::<(), gpucomm_bootstrap::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct JobBuilder {
    rank: Option<(usize, usize)>,
    local: Option<(usize, usize)>,
    root: Option<String>,
    listener: Option<TcpListener>,
    token: Option<String>,
    timeout: Option<Duration>,
    checked: Option<bool>,
}

impl Job {
    /// Opens a channel among `size` ranks that are all in this process, in a job of their own.
    #[doc(hidden)]
    pub fn open_local_channels(kind: &'static str, size: usize) -> Result<Vec<Channel>> {
        let cannot_listen = || Error::io("listen on loopback for the other GPUs");
        let listener = TcpListener::bind("127.0.0.1:0").map_err(cannot_listen())?;
        let root = listener.local_addr().map_err(cannot_listen())?.to_string();
        let (token, mut listener) = (Credentials::random()?.token, Some(listener));
        thread::scope(|scope| {
            let start = |rank| {
                let mut builder = Self::builder().rank(rank, size).root(&root).token(&token);
                builder.listener = listener.take();
                let open = || builder.connect()?.open_channel(kind);
                thread::Builder::new()
                    .spawn_scoped(scope, open)
                    .map_err(Error::io("start a thread"))
            };
            let ranks = (0..size).map(start).collect::<Result<Vec<_>>>()?;
            let join = |rank: thread::ScopedJoinHandle<'_, _>| {
                rank.join().unwrap_or_else(|panic| resume_unwind(panic))
            };
            ranks.into_iter().map(join).collect()
        })
    }

    /// Joins the job that the launcher describes; with no launcher, makes a job of one rank.
    ///
    /// Collective and blocking. Each call makes a new, independent job of the same ranks, so clone
    /// the result rather than call this on some ranks only.
    ///
    /// # Errors
    ///
    /// Fails as [`JobBuilder::connect`] does: for example if a variable is malformed, or a rank
    /// does not arrive within `GPUCOMM_TIMEOUT`.
    pub fn from_env() -> Result<Self> {
        Self::builder().connect()
    }

    /// Starts to describe a job in code. What is left out comes from the environment.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }
}

impl JobBuilder {
    /// Makes this process `rank` of `size`, whatever a launcher says. More than one rank needs
    /// [`root`](Self::root).
    pub fn rank(mut self, rank: usize, size: usize) -> Self {
        self.rank = Some((rank, size));
        self
    }

    /// Makes this process `rank` of the `size` on its host. Where neither this nor the launcher
    /// says, ranks with the same host name are counted.
    pub fn local_rank(mut self, rank: usize, size: usize) -> Self {
        self.local = Some((rank, size));
        self
    }

    /// Where rank 0 listens, as `host:port` or `[v6]:port`; in place of `GPUCOMM_ROOT`. The
    /// launcher's own channel is then left untouched.
    pub fn root(mut self, address: impl Into<String>) -> Self {
        self.root = Some(address.into());
        self
    }

    /// For rank 0, a socket that already listens, so that the system can pick a free port. The
    /// other ranks pass its address to [`root`](Self::root).
    pub fn listener(mut self, listener: TcpListener) -> Self {
        self.listener = Some(listener);
        self
    }

    /// A secret of up to 256 bytes that ranks must prove to know at a [`root`](Self::root) address;
    /// in place of `GPUCOMM_TOKEN`. With neither, they use a secret in the user's home.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// The deadline of the rendezvous and of every later wait; in place of `GPUCOMM_TIMEOUT`. The
    /// default is 30 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Whether to compare each operation across ranks before it starts; in place of
    /// `GPUCOMM_CHECK`. That is the default, and is off only if all ranks switch it off.
    pub fn checked(mut self, checked: bool) -> Self {
        self.checked = Some(checked);
        self
    }

    /// Joins the job. Collective and blocking.
    ///
    /// # Errors
    ///
    /// - [`Error::Setting`] if a value or a variable is missing or malformed, if the user's secret
    ///   cannot be used, or if this process has only inherited its variables from a rank.
    /// - [`Error::Launcher`] if the launcher's own channel does not work.
    /// - [`Error::Rendezvous`] if a rank does not arrive in time.
    /// - [`Error::Refused`] if rank 0 does not admit this process, as when the two differ in their
    ///   secrets or their releases, or this one is left from an earlier launch.
    /// - [`Error::RankFailed`] if a rank is lost before all have arrived.
    /// - [`Error::Io`] if the system refuses a socket or a thread, or its limit on descriptors is
    ///   too low for the job.
    /// - [`Error::Forked`] in the child of a `fork`.
    pub fn connect(self) -> Result<Job> {
        process::start()?;
        let started = Instant::now();
        let env = Environment::current();
        let timeout = self
            .timeout
            .map_or_else(|| env.timeout(), Ok)?
            .min(LONGEST_TIMEOUT);
        if timeout.is_zero() {
            return Err(Error::setting("timeout", "must be longer than zero"));
        }
        let checked = self.checked.map_or_else(|| env.checked(), Ok)?;
        let mut placement = match self.rank {
            Some((rank, size)) => Placement::new(Launcher::None, ("rank", rank), ("size", size))?,
            None => Placement::of_this_process(&env)?,
        };
        if let Some((rank, size)) = self.local {
            placement =
                placement.on_host(("local_rank", Some(rank)), ("local_rank", Some(size)))?;
        }
        let Placement {
            launcher,
            rank,
            size,
            local_rank,
            local_size,
            ..
        } = placement;
        let _span = tracing::info_span!("rendezvous", rank, size, %launcher).entered();

        let root = self
            .root
            .map(|root| Endpoint::parse("root", &root, None))
            .transpose()?;
        let overrides = Overrides {
            root,
            listener: self.listener,
            token: self.token,
        };
        let participant = Participant {
            rank,
            size,
            checked,
            started,
            timeout,
            age: None,
        };
        let is_launched = self.rank.is_none() && size > 1;
        let mark = is_launched.then(RankMark::new).flatten().map(Arc::new);
        let joined = launch::meet(&env, &placement, overrides, participant)
            .inspect_err(|error| tracing::error!(culprit = error.culprit(), "{error}"))?;

        let counted = joined.roster.local(rank);
        let local_rank = local_rank.unwrap_or(counted.0);
        let local = (
            local_rank,
            local_size.unwrap_or(counted.1).max(local_rank + 1),
        );
        let ranks = (0..size).collect();
        let origin = Origin {
            launcher,
            ranks,
            device_slot: local_rank,
            device: OnceLock::new(),
        };
        Job::start(joined, rank, timeout, local, origin, mark)
    }
}

/// Leaves the token out.
impl fmt::Debug for JobBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobBuilder")
            .field("rank", &self.rank)
            .field("local", &self.local)
            .field("root", &self.root)
            .field("timeout", &self.timeout)
            .field("checked", &self.checked)
            .finish_non_exhaustive()
    }
}
