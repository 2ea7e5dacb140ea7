//! Devices and the path between each two, whether pasted or read from the machine.

use std::cmp::Reverse;

use itertools::Itertools;

/// The most devices that are drawn. The largest real hosts have about a hundred.
pub(super) const MAX_DEVICES: usize = 512;

/// What traffic between two PCIe devices must cross, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PciPath {
    Switch,
    Switches,
    HostBridge,
    HostBridges,
    Sockets,
}

impl PciPath {
    /// The name that `nvidia-smi` uses.
    pub(crate) fn code(self) -> &'static str {
        match self {
            Self::Switch => "PIX",
            Self::Switches => "PXB",
            Self::HostBridge => "PHB",
            Self::HostBridges => "NODE",
            Self::Sockets => "SYS",
        }
    }

    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Self::Switch => "one PCIe switch",
            Self::Switches => "several PCIe switches",
            Self::HostBridge => "slow: crosses a host bridge",
            Self::HostBridges => "slow: crosses host bridges",
            Self::Sockets => "slowest: crosses sockets",
        }
    }

    /// Whether it passes through a CPU.
    pub(crate) fn is_slow(self) -> bool {
        self >= Self::HostBridge
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Link {
    /// `None` if not known: `nvidia-smi` hides it where there are NVLinks.
    pub pci: Option<PciPath>,
    pub nvlinks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Gpu,
    Nic,
    /// A NIC with no active port.
    DownNic,
}

/// The network behind a NIC's active ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fabric {
    pub name: &'static str,
    pub gigabits: u32,
    /// Whether NCCL drives the NIC itself, and all those ports lead to this one network.
    pub suits_list: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Device {
    pub kind: Kind,
    /// `GPU0`, `mlx5_0`, or `NIC0` where the device name is not known.
    pub name: String,
    pub model: Option<String>,
    /// A pasted table does not tell.
    pub fabric: Option<Fabric>,
    pub numa_node: Option<u32>,
    pub cpus: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Topology {
    pub devices: Vec<Device>,
    links: Vec<Link>,
}

impl Topology {
    /// `link` is asked once for each pair, lower index first.
    pub(super) fn new(devices: Vec<Device>, link: impl Fn(usize, usize) -> Link) -> Self {
        let n = devices.len();
        let mut links = vec![Link::default(); n * n];
        for (a, b) in pairs(n) {
            links[a * n + b] = link(a, b);
        }
        Self { devices, links }
    }

    pub(crate) fn link(&self, a: usize, b: usize) -> Link {
        self.links[a.min(b) * self.devices.len() + a.max(b)]
    }

    pub(crate) fn gpus(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.devices.len()).filter(|&i| self.devices[i].kind == Kind::Gpu)
    }

    pub(crate) fn nics(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.devices.len()).filter(|&i| self.devices[i].kind != Kind::Gpu)
    }

    pub(crate) fn gpu_pairs(&self) -> impl Iterator<Item = (usize, usize, Link)> {
        pairs(self.devices.len())
            .filter(|&(a, b)| [a, b].iter().all(|&i| self.devices[i].kind == Kind::Gpu))
            .map(|(a, b)| (a, b, self.link(a, b)))
    }

    /// The NICs worth choosing from: those that are up, if any is. NICs of two fabrics cannot reach
    /// each other, so only the one with the most bandwidth counts.
    fn candidates(&self) -> impl Iterator<Item = usize> {
        let up = |nic: usize| self.devices[nic].kind == Kind::Nic;
        let none_up = !self.nics().any(up);
        let fabrics = self.devices.iter().filter_map(|device| device.fabric);
        let totals = fabrics
            .map(|it| (it.name, u64::from(it.gigabits) + 1))
            .into_grouping_map()
            .sum();
        let best = totals
            .into_iter()
            .max_by_key(|&(name, total)| (total, Reverse(name)));
        let best = best.map(|(name, _)| name);
        let is_on_best = move |nic: usize| {
            self.devices[nic]
                .fabric
                .is_none_or(|it| Some(it.name) == best)
        };
        self.nics()
            .filter(move |&nic| none_up || up(nic) && is_on_best(nic))
    }

    /// The first of the NICs with the shortest path.
    pub(crate) fn nearest_nic(&self, gpu: usize) -> Option<(usize, PciPath)> {
        self.candidates()
            .filter_map(|nic| Some((nic, self.link(gpu, nic).pci?)))
            .min_by_key(|&(_, path)| path)
    }

    /// A value for `NCCL_IB_HCA`. It keeps every NIC that ties for nearest, since GPUs on one
    /// switch would otherwise crowd onto one of them. The leading `=` stops `mlx5_1` from also
    /// matching `mlx5_10`. `None` without device names that are safe to paste into a shell, or if
    /// the list does not steer these NICs.
    pub(crate) fn nccl_ib_hca(&self) -> Option<String> {
        let best: Vec<_> = self
            .gpus()
            .filter_map(|gpu| Some((gpu, self.nearest_nic(gpu)?.1)))
            .collect();
        let nics: Vec<_> = self
            .candidates()
            .filter(|&nic| {
                best.iter()
                    .any(|&(gpu, path)| self.link(gpu, nic).pci == Some(path))
            })
            .map(|nic| &self.devices[nic])
            .collect();
        let names: Vec<_> = nics.iter().map(|nic| nic.name.as_str()).collect();
        let suits = nics
            .iter()
            .all(|nic| nic.fabric.is_none_or(|it| it.suits_list));
        let is_device_name = |name: &&str| {
            !is_numbered(name, "NIC")
                && name
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        };
        (suits && !names.is_empty() && names.iter().all(is_device_name))
            .then(|| format!("={}", names.join(",")))
    }

    /// The number of NVLinks between any two of three or more GPUs, if that is the same for all.
    pub(super) fn uniform_nvlinks(&self) -> Option<u32> {
        let mut counts = self.gpu_pairs().map(|(.., link)| link.nvlinks);
        let first = counts.next().filter(|&count| count > 0)?;
        (self.gpus().count() > 2 && counts.all(|count| count == first)).then_some(first)
    }

    /// The pairs whose traffic passes through a CPU: a GPU and its nearest NIC, or two GPUs with
    /// no NVLink between them.
    pub(super) fn slow_routes(&self) -> Vec<(usize, usize, PciPath)> {
        let to_nics = self
            .gpus()
            .filter_map(|gpu| self.nearest_nic(gpu).map(|(nic, path)| (gpu, nic, path)));
        let to_gpus = self.gpu_pairs().filter(|(.., link)| link.nvlinks == 0);
        to_nics
            .chain(to_gpus.filter_map(|(a, b, link)| Some((a, b, link.pci?))))
            .filter(|(.., path)| path.is_slow())
            .collect()
    }
}

/// Each two of `0..n`, lower first.
pub(super) fn pairs(n: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..n).flat_map(move |a| (a + 1..n).map(move |b| (a, b)))
}

/// Whether `name` is `prefix` and a number, such as `GPU3`.
pub(super) fn is_numbered(name: &str, prefix: &str) -> bool {
    name.strip_prefix(prefix)
        .is_some_and(|digits| !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_digit()))
}
