//! Checks NVSHMEM's settings before the library can crash on them, and reads the limits they set.

use std::collections::{BTreeMap, BTreeSet};

use gpucomm_locate::Version;
use gpucomm_locate::shared::{NVSHMEM_TRANSPORTS, parse_size, selects};

use crate::{Error, Result};

/// Values by variable name.
pub(crate) type Variables = BTreeMap<String, String>;

pub(crate) const HEAP_SIZE: &str = "NVSHMEM_SYMMETRIC_SIZE";
pub(crate) const MAX_MEMORY: &str = "NVSHMEM_MAX_MEMORY_PER_GPU";
pub(crate) const TRANSPORT: &str = "NVSHMEM_REMOTE_TRANSPORT";
pub(crate) const INTERFACE: &str = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";
const GRANULARITY: &str = "NVSHMEM_CUMEM_GRANULARITY";
const REDUCE_SCRATCH: &str = "NVSHMEM_REDUCE_SCRATCH_SIZE";
pub(crate) const MAX_TEAMS: &str = "NVSHMEM_MAX_TEAMS";
const MAX_BLOCKS: &str = "NVSHMEM_MAX_CTAS";

/// Settings that take a size, each with its least value.
const SIZES: &[(&str, u64)] = &[
    (HEAP_SIZE, 0),
    (MAX_MEMORY, 1 << 20),
    (GRANULARITY, 1),
    (REDUCE_SCRATCH, 1 << 10),
    ("NVSHMEM_FCOLLECT_LL_THRESHOLD", 0),
    ("NVSHMEM_FCOLLECT_LL128_THRESHOLD", 0),
    ("NVSHMEM_FCOLLECT_NVLS_THRESHOLD", 0),
    ("NVSHMEM_REDUCESCATTER_NVLS_THRESHOLD", 0),
    ("NVSHMEM_TMA_MAX_BLOCKS", 0),
];

/// Settings that take a whole number, each with its least value.
const COUNTS: &[(&str, u64)] = &[
    (MAX_TEAMS, 6),
    ("NVSHMEM_BARRIER_DISSEM_KVAL", 2),
    ("NVSHMEM_BARRIER_TG_DISSEM_KVAL", 2),
    ("NVSHMEM_BCAST_TREE_KVAL", 2),
    ("NVSHMEM_REDUCE_RECEXCH_KVAL", 2),
    ("NVSHMEM_FCOLLECT_NTHREADS", 1),
    ("NVSHMEM_REDUCE_NTHREADS", 1),
    ("NVSHMEM_REDUCESCATTER_NTHREADS", 1),
    (MAX_BLOCKS, 1),
    ("NVSHMEM_MAX_PEER_STREAMS", 1),
    ("NVSHMEM_PROXY_REQUEST_BATCH_MAX", 1),
];

/// The limits that NVSHMEM works within. Passing one ends the process or corrupts the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    /// The size of a heap that cannot grow.
    pub fixed_heap: u64,
    /// The address range of a heap that can.
    pub max_memory: u64,
    /// The steps in which it grows.
    pub granularity: u64,
    /// Whether the settings let it grow.
    pub may_grow: bool,
    /// Whether it lies in host memory.
    pub is_on_host: bool,
    /// The largest source of NVSHMEM's own reduce-scatter.
    pub reduce_scatter_bytes: u64,
    /// How many blocks share a large reduction by multicast.
    pub multicast_blocks: u64,
    /// The size of the table of teams, without multicast and with it.
    team_table: [u64; 2],
}

impl Limits {
    /// Checks `variables` as release `version` would read them.
    pub fn new(variables: &Variables, version: Version) -> Result<Self> {
        let mut numbers = BTreeMap::new();
        let sizes = SIZES.iter().map(|setting| (setting, true));
        for (&(name, least), is_size) in sizes.chain(COUNTS.iter().map(|setting| (setting, false)))
        {
            let Some(text) = variables.get(name) else {
                continue;
            };
            let (number, form) = match is_size {
                true => (parse_size(text), "a size such as 4096, 512M or 1.5G"),
                false => (text.trim().parse().ok(), "a whole number"),
            };
            let number = number.filter(|&number| number >= least).ok_or_else(|| {
                Error::setting(name, text, format!("write {form}, of at least {least}"))
            })?;
            numbers.insert(name, number);
        }
        if let Some(transport) = variables.get(TRANSPORT) {
            check_transport(transport, version)?;
        }
        if let Some(patterns) = variables.get(INTERFACE) {
            check_interface(patterns, &interfaces())?;
        }

        let number = |name, default| numbers.get(name).copied().unwrap_or(default);
        let since = |major, minor| version >= Version::new(major, minor, 0);
        let max_memory = if since(3, 9) { 256 << 30 } else { 128 << 30 };
        let team_table = match numbers.get(MAX_TEAMS) {
            Some(&slots) if slots > 64 && !since(3, 0) => {
                let problem = "NVSHMEM 2 has room for 64 teams at most";
                return Err(Error::setting(MAX_TEAMS, &slots.to_string(), problem));
            }
            Some(&slots) if since(3, 5) => [slots; 2],
            Some(&slots) => [slots, slots.max(64)],
            None if since(3, 9) => [256; 2],
            None if since(3, 6) => [32, 128],
            None => [32, 64],
        };
        // A team has room for this many duplicates.
        let multicast_blocks = number(MAX_BLOCKS, 16);
        if multicast_blocks > 128 {
            let value = multicast_blocks.to_string();
            return Err(Error::setting(MAX_BLOCKS, &value, "use 128 at most"));
        }
        let is = |name, test: fn(&str) -> bool| variables.get(name).is_some_and(|text| test(text));
        let is_on_host = is("NVSHMEM_HEAP_KIND", |kind| {
            kind.eq_ignore_ascii_case("sysmem")
        });
        Ok(Self {
            fixed_heap: number(HEAP_SIZE, 1 << 30),
            max_memory: number(MAX_MEMORY, max_memory),
            granularity: number(GRANULARITY, 512 << 20).next_multiple_of(2 << 20),
            may_grow: !is("NVSHMEM_DISABLE_CUDA_VMM", is_true) && !is_on_host,
            is_on_host,
            reduce_scatter_bytes: number(REDUCE_SCRATCH, 512 << 10) / 2,
            multicast_blocks,
            team_table,
        })
    }

    /// The slots of the table of teams that the predefined teams and their subteams leave.
    pub fn team_slots(&self, has_multicast: bool) -> u64 {
        self.team_table[usize::from(has_multicast)].saturating_sub(12)
    }
}

/// The value for `NVSHMEM_MAX_TEAMS`, where the library's default is too small: for a mesh up to
/// 2.8, and from 3.5 for the duplicates that it makes at its start when it is given more blocks.
pub(crate) fn team_table_size(variables: &Variables, version: Version) -> Option<u64> {
    if version < Version::new(2, 9, 0) {
        return Some(32);
    }
    let blocks: u64 = variables.get(MAX_BLOCKS)?.trim().parse().ok()?;
    (blocks > 16 && version >= Version::new(3, 5, 0)).then(|| blocks.clamp(32, 128) * 8)
}

fn is_true(text: &str) -> bool {
    !text.starts_with(['0', 'n', 'N', 'f', 'F'])
}

fn check_transport(transport: &str, version: Version) -> Result<()> {
    let known = NVSHMEM_TRANSPORTS.iter().filter(|it| version >= it.1);
    let known: Vec<_> = known.map(|&(name, _)| name).collect();
    // A release newer than this crate may have more.
    let is_known = |name: &&str| name.eq_ignore_ascii_case(transport);
    if known.iter().any(is_known) || version >= Version::new(3, 10, 0) {
        return Ok(());
    }
    let problem = format!("use one of {}", known.join(", "));
    Err(Error::setting(TRANSPORT, transport, problem))
}

fn check_interface(patterns: &str, interfaces: &[String]) -> Result<()> {
    if interfaces.iter().any(|name| selects(patterns, name)) {
        return Ok(());
    }
    let problem = format!(
        "no interface matches; this host has {}",
        interfaces.join(", ")
    );
    Err(Error::setting(INTERFACE, patterns, problem))
}

/// NVSHMEM can use only the interfaces that have an address.
fn interfaces() -> Vec<String> {
    let found = if_addrs::get_if_addrs().unwrap_or_default();
    let distinct: BTreeSet<_> = found.into_iter().map(|it| (it.index, it.name)).collect();
    distinct.into_iter().map(|(_, name)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(name: &str, value: &str) -> Result<Limits> {
        let variables = Variables::from([(name.to_owned(), value.to_owned())]);
        Limits::new(&variables, Version::new(3, 4, 5))
    }

    #[test]
    fn sizes_are_read_as_nvshmem_reads_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("20m", 20 << 20),
            ("3.1M", 3_250_586),
            (".5m", 512 << 10),
            ("2GB", 2 << 30),
            ("1e3", 1000),
        ] {
            assert_eq!(limits(HEAP_SIZE, text).unwrap().fixed_heap, bytes, "{text}");
        }
    }

    #[test]
    fn a_malformed_setting_is_named_with_its_value() {
        let sizes = ["", "lots", "-1", "1X", "1 G", "G", "1e99"].map(|text| (HEAP_SIZE, text));
        let others = [
            (GRANULARITY, "0"),
            (MAX_TEAMS, "many"),
            (MAX_BLOCKS, "129"),
            ("NVSHMEM_BARRIER_DISSEM_KVAL", "1"),
            (TRANSPORT, "ib"),
            (INTERFACE, "no-such-nic"),
        ];
        for (name, value) in sizes.into_iter().chain(others) {
            let message = limits(name, value).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("{name}={value} ")),
                "{message}"
            );
        }
    }

    #[test]
    fn interface_patterns_are_prefixes_unless_exact_or_excluded() {
        let host = ["lo".to_owned(), "eth0".to_owned()];
        for good in ["eth", "=eth0", "ib,eth", "^lo", "^=eth"] {
            assert!(check_interface(good, &host).is_ok(), "{good}");
        }
        for bad in ["ib", "=eth", "^lo,eth"] {
            let message = check_interface(bad, &host).unwrap_err().to_string();
            assert!(message.ends_with("lo, eth0"), "{message}");
        }
    }

    #[test]
    fn the_heap_is_fixed_without_virtual_memory_management() {
        assert!(
            limits("NVSHMEM_DISABLE_CUDA_VMM", "false")
                .unwrap()
                .may_grow
        );
        assert!(!limits("NVSHMEM_DISABLE_CUDA_VMM", "1").unwrap().may_grow);
        assert!(!limits("NVSHMEM_HEAP_KIND", "SYSMEM").unwrap().may_grow);
    }
}
