//! Settings for a new communicator.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int};
use std::time::Duration;

use gpucomm_locate::Version;
use nccl_sys::{Library, ncclConfig_t};
use parking_lot::Mutex;

use crate::Result;
use crate::library::{c_int, c_string, require};

/// How NCCL spends streaming multiprocessors on communication.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CtaPolicy {
    /// As many as make communication fastest.
    Speed = 0,
    /// Fewer, where that costs little.
    Efficiency = 1,
    /// None, where copy engines can do the work.
    Zero = 2,
}

/// How a communicator will be used with CUDA graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GraphUsage {
    /// In no graph.
    None = 0,
    /// In one graph, with no other operation in flight beside it.
    Single = 1,
    /// In several graphs, or in graphs and outside them.
    Mixed = 2,
}

/// Whether NCCL's host side uses CFT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostCft {
    /// Use it.
    Enable = 1,
    /// Do not use it.
    Disable = 2,
    /// Use it where it is available.
    Fallback = 3,
}

/// Which of NVLink SHARP's host components NCCL may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NvlsHost {
    /// All of them.
    Enable = 0,
    /// All but the transport and its registered buffers.
    NoTransport = 1,
    /// All but multimem in symmetric kernels.
    NoSymmetricMultimem = 2,
    /// None.
    Disable = 0x7fff_ffff,
}

type Field = fn(&mut ncclConfig_t) -> &mut c_int;

#[derive(Clone, Debug)]
struct Setting {
    name: &'static str,
    since: Version,
    field: Field,
    value: usize,
}

/// Settings for a new communicator. Give every rank the same.
///
/// An older NCCL silently ignores settings that it does not know. Here they are an error that
/// names the version needed.
///
/// ```
/// let config = nccl::Config::new().name("data-parallel").max_ctas(8);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "ncclConfig_t")]
pub struct Config {
    settings: Vec<Setting>,
    pub(crate) name: Option<String>,
    network: Option<String>,
    pub(crate) nonblocking: bool,
    pub(crate) roots: Option<usize>,
    pub(crate) timeout: Option<Duration>,
    high_priority: Option<bool>,
}

impl Config {
    /// NCCL's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The communicator's own deadline: for its waits, and for a rank that stays behind the others.
    /// [`Duration::MAX`] means none, and a rank that dies is still reported at once.
    ///
    /// The default is that of the parent, or else of the [`Job`](crate::Job), or else
    /// `GPUCOMM_TIMEOUT`. Connecting through a job has the job's deadline.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// Whether the side streams of [`overlap`](crate::Communicator::overlap) and of
    /// [`Buckets`](crate::Buckets) have the highest priority, so that their kernels do not queue
    /// behind the computation's. They have by default.
    pub fn high_priority(self, high_priority: bool) -> Self {
        Self {
            high_priority: Some(high_priority),
            ..self
        }
    }

    pub(crate) fn has_priority(&self) -> bool {
        self.high_priority.unwrap_or(true)
    }

    /// Has NCCL work on its own threads while this crate polls it. Needs NCCL 2.14.
    ///
    /// Each call then starts a thread. In return, a call that is stuck on a dead peer ends with an
    /// error even before NCCL 2.28.7, where otherwise the process has to end. While a
    /// [`Graph`](crate::Graph) exists it still has to, since NCCL cannot abort then.
    pub fn nonblocking(self, nonblocking: bool) -> Self {
        Self {
            nonblocking,
            ..self
        }
    }

    /// Spreads the start of a large job over this many ranks. Above 1 it needs NCCL 2.23.
    #[doc(alias = "ncclCommInitRankScalable")]
    pub fn bootstrap_roots(self, roots: usize) -> Self {
        Self {
            roots: Some(roots),
            ..self
        }
    }

    /// What errors call the communicator, and from NCCL 2.27 its logs and profiles too. The default
    /// is `nccl`, and for a part of it `nccl[2,3]`, with the ranks of the job.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    /// The network module, such as `IB` or `Socket`. Needs NCCL 2.17.
    pub fn network(self, name: impl Into<String>) -> Self {
        Self {
            network: Some(name.into()),
            ..self
        }
    }

    /// The size of a thread-block cluster. Needs NCCL 2.17.
    pub fn cga_cluster_size(self, size: usize) -> Self {
        self.set("cga_cluster_size", (17, 0), |c| &mut c.cgaClusterSize, size)
    }

    /// The fewest thread blocks for a kernel. Needs NCCL 2.17.
    pub fn min_ctas(self, count: usize) -> Self {
        self.set("min_ctas", (17, 0), |c| &mut c.minCTAs, count)
    }

    /// The most thread blocks for a kernel. Needs NCCL 2.17.
    pub fn max_ctas(self, count: usize) -> Self {
        self.set("max_ctas", (17, 0), |c| &mut c.maxCTAs, count)
    }

    /// Whether communicators split from this one share its resources, and so its failure. Needs
    /// NCCL 2.18.
    pub fn split_share(self, share: bool) -> Self {
        self.set("split_share", (18, 0), |c| &mut c.splitShare, share.into())
    }

    /// The network's traffic class. Needs NCCL 2.26.
    pub fn traffic_class(self, class: u8) -> Self {
        self.set(
            "traffic_class",
            (26, 0),
            |c| &mut c.trafficClass,
            class.into(),
        )
    }

    /// Whether to reduce in the network. Needs NCCL 2.27.
    pub fn collnet(self, enable: bool) -> Self {
        self.set("collnet", (27, 0), |c| &mut c.collnetEnable, enable.into())
    }

    /// How to spend multiprocessors. Needs NCCL 2.27.
    pub fn cta_policy(self, policy: CtaPolicy) -> Self {
        self.set("cta_policy", (27, 0), |c| &mut c.CTAPolicy, policy as usize)
    }

    /// Whether communicators shrunk from this one share its resources. Needs NCCL 2.27.
    pub fn shrink_share(self, share: bool) -> Self {
        self.set(
            "shrink_share",
            (27, 0),
            |c| &mut c.shrinkShare,
            share.into(),
        )
    }

    /// The thread blocks for NVLink SHARP kernels. Needs NCCL 2.27.
    pub fn nvls_ctas(self, count: usize) -> Self {
        self.set("nvls_ctas", (27, 0), |c| &mut c.nvlsCTAs, count)
    }

    /// The channels to each peer across the network. Needs NCCL 2.28.
    pub fn channels_per_net_peer(self, count: usize) -> Self {
        self.set(
            "channels_per_net_peer",
            (28, 0),
            |c| &mut c.nChannelsPerNetPeer,
            count,
        )
    }

    /// Whether kernels are scheduled for NVLink's benefit. Needs NCCL 2.28.
    pub fn nvlink_centric_scheduling(self, enable: bool) -> Self {
        self.set(
            "nvlink_centric_scheduling",
            (28, 0),
            |c| &mut c.nvlinkCentricSched,
            enable.into(),
        )
    }

    /// How graphs will be used. Needs NCCL 2.29.
    pub fn graph_usage(self, usage: GraphUsage) -> Self {
        self.set(
            "graph_usage",
            (29, 0),
            |c| &mut c.graphUsageMode,
            usage as usize,
        )
    }

    /// The number of contexts for one-sided operations. Needs NCCL 2.29.
    pub fn rma_contexts(self, count: usize) -> Self {
        self.set("rma_contexts", (29, 0), |c| &mut c.numRmaCtx, count)
    }

    /// The most peers that transfers will address at once. Needs NCCL 2.30.
    pub fn max_p2p_peers(self, count: usize) -> Self {
        self.set("max_p2p_peers", (30, 0), |c| &mut c.maxP2pPeers, count)
    }

    /// Whether NCCL orders its kernels within a graph. Needs NCCL 2.30.5.
    pub fn graph_stream_ordering(self, enable: bool) -> Self {
        self.set(
            "graph_stream_ordering",
            (30, 5),
            |c| &mut c.graphStreamOrdering,
            enable.into(),
        )
    }

    /// Whether communicators of one GPU run in the order of their calls. Needs NCCL 2.31.
    pub fn implicit_launch_order(self, enable: bool) -> Self {
        self.set(
            "implicit_launch_order",
            (31, 0),
            |c| &mut c.launchOrderImplicit,
            enable.into(),
        )
    }

    /// The number of signals in each one-sided context. Needs NCCL 2.31.
    pub fn rma_signals(self, count: usize) -> Self {
        self.set("rma_signals", (31, 0), |c| &mut c.numRmaSig, count)
    }

    /// Whether one-sided operations are set up at once, not on first use. Needs NCCL 2.31.
    pub fn rma_eager_init(self, enable: bool) -> Self {
        self.set(
            "rma_eager_init",
            (31, 0),
            |c| &mut c.rmaEagerInit,
            enable.into(),
        )
    }

    /// Whether the host side uses CFT. Needs NCCL 2.31.
    pub fn host_cft(self, mode: HostCft) -> Self {
        self.set("host_cft", (31, 0), |c| &mut c.hostCftMode, mode as usize)
    }

    /// Which parts of NVLink SHARP to use. Needs NCCL 2.32.
    pub fn nvls_host(self, mode: NvlsHost) -> Self {
        self.set("nvls_host", (32, 0), |c| &mut c.nvlsHostMode, mode as usize)
    }

    fn set(mut self, name: &'static str, since: (u32, u32), field: Field, value: usize) -> Self {
        self.settings.push(Setting {
            name,
            since: Version::new(2, since.0, since.1),
            field,
            value,
        });
        self
    }

    /// Whether the setting of this name is switched on.
    pub(crate) fn is_on(&self, name: &str) -> bool {
        let last = self.settings.iter().rfind(|setting| setting.name == name);
        last.is_some_and(|setting| setting.value != 0)
    }

    /// The C struct for `library`, or `None` if nothing in it is set.
    pub(crate) fn to_raw(&self, library: &Library) -> Result<Option<RawConfig>> {
        if self.timeout.is_some_and(|it| it.is_zero()) {
            return Err(crate::Error::usage(
                "timeout",
                "it is zero; give a longer one",
            ));
        }
        let name = self
            .name
            .as_ref()
            .filter(|_| library.version() >= Version::new(2, 27, 0));
        let has_text = name.is_some() || self.network.is_some();
        if self.settings.is_empty() && !has_text && !self.nonblocking {
            return Ok(None);
        }
        let mut raw = ncclConfig_t::new(library.version());
        for &Setting {
            name,
            since,
            field,
            value,
        } in &self.settings
        {
            require(library, name, since)?;
            *field(&mut raw) = c_int(name, value)?;
        }
        if let Some(name) = name {
            raw.commName = intern("name", name)?.as_ptr();
        }
        if let Some(name) = &self.network {
            require(library, "a network name", Version::new(2, 17, 0))?;
            raw.netName = intern("network", name)?.as_ptr();
        }
        require(
            library,
            "a non-blocking communicator",
            Version::new(2, 14, 0),
        )?;
        // Up to 2.16 this may not be left undefined.
        raw.blocking = (!self.nonblocking).into();
        Ok(Some(RawConfig(raw)))
    }
}

/// A filled `ncclConfig_t`.
pub(crate) struct RawConfig(pub(crate) ncclConfig_t);

// SAFETY: its only pointers are to interned strings, which are immutable and never freed.
unsafe impl Send for RawConfig {}

impl RawConfig {
    /// The argument for NCCL, to which null means the defaults, or the parent's settings.
    pub(crate) fn as_ptr(config: &mut Option<Self>) -> *mut ncclConfig_t {
        config
            .as_mut()
            .map_or(std::ptr::null_mut(), |config| &raw mut config.0)
    }
}

/// NCCL keeps the pointer to a name and copies it into child communicators, so each distinct name
/// lives as long as the process.
fn intern(setting: &'static str, text: &str) -> Result<&'static CStr> {
    static NAMES: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let text = c_string(setting, text)?;
    let mut names = NAMES.lock();
    if let Some(name) = names.get(text.as_c_str()) {
        return Ok(name);
    }
    let name = Box::leak(text.into_boxed_c_str());
    names.insert(name);
    Ok(name)
}
