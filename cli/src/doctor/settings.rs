//! The values of settings that cannot work.

use anyhow::Result;
use gpucomm_bootstrap::backend::check_settings;
use gpucomm_locate::shared::{Filter, NVSHMEM_TRANSPORTS, parse_size, selects};
use itertools::Itertools;

use super::check::{Finding, bytes, list};
use super::facts::Facts;
use crate::machine::{MAX_CONF_BYTES, Nic};
use crate::terminal::{count, plain};

enum Rule {
    /// A whole number in a range. NCCL ignores anything else, `true` included.
    Number(i64, i64),
    /// Bytes, with an optional K, M, G or T.
    Size,
    OneOf(&'static [&'static str]),
    Transport,
    /// A path type, or its older number.
    Level,
    /// Names with `,`, `^`, and from NCCL 2.24 `function:` and `;`.
    ListOf(&'static [&'static str]),
    Interfaces,
    Adapters,
}

fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "NCCL_DEBUG" => Rule::OneOf(&["NONE", "VERSION", "WARN", "ATTN", "INFO", "ABORT", "TRACE"]),
        "NCCL_ALGO" => Rule::ListOf(&[
            "Ring",
            "Tree",
            "CollNet",
            "CollNetChain",
            "CollNetDirect",
            "NVLS",
            "NVLSTree",
            "PAT",
        ]),
        "NCCL_PROTO" => Rule::ListOf(&["LL", "LL128", "Simple"]),
        "NCCL_LAUNCH_MODE" => Rule::OneOf(&["PARALLEL", "GROUP"]),
        "NCCL_SOCKET_FAMILY" | "NCCL_IB_ADDR_FAMILY" | "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY" => {
            Rule::OneOf(&["AF_INET", "AF_INET6"])
        }
        "NCCL_P2P_LEVEL" | "NCCL_NET_GDR_LEVEL" => Rule::Level,
        "NCCL_SOCKET_IFNAME" | "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME" => Rule::Interfaces,
        "NCCL_IB_HCA" | "NVSHMEM_HCA_LIST" => Rule::Adapters,
        "NCCL_IB_GID_INDEX" | "NVSHMEM_IB_GID_INDEX" => Rule::Number(-1, 255),
        "NCCL_IB_TC" => Rule::Number(-1, 255),
        "NCCL_IB_SL" => Rule::Number(-1, 15),
        "NCCL_IB_TIMEOUT" => Rule::Number(0, 32),
        "NCCL_IB_RETRY_CNT"
        | "NCCL_BUFFSIZE"
        | "NCCL_NTHREADS"
        | "NCCL_MIN_NCHANNELS"
        | "NCCL_MAX_NCHANNELS"
        | "NCCL_SOCKET_NTHREADS"
        | "NCCL_NSOCKS_PERTHREAD"
        | "NCCL_IB_QPS_PER_CONNECTION"
        | "NVSHMEM_MAX_TEAMS" => Rule::Number(0, i64::MAX),
        "NCCL_CROSS_NIC" | "NCCL_NET_GDR_READ" | "NCCL_COMM_BLOCKING" => Rule::Number(0, 2),
        _ if name.starts_with("NCCL_")
            && (name.ends_with("_DISABLE") || name.ends_with("_ENABLE")) =>
        {
            Rule::Number(-2, 2)
        }
        "NVSHMEM_DEBUG" => Rule::OneOf(&["NONE", "VERSION", "WARN", "INFO", "ABORT", "TRACE"]),
        "NVSHMEM_BOOTSTRAP" => Rule::OneOf(&["PMI", "MPI", "SHMEM", "plugin", "UID"]),
        "NVSHMEM_BOOTSTRAP_PMI" => Rule::OneOf(&["PMI", "PMI-2", "PMI2", "PMIX"]),
        "NVSHMEM_REMOTE_TRANSPORT" => Rule::Transport,
        "NVSHMEM_SYMMETRIC_SIZE" | "NVSHMEM_MAX_MEMORY_PER_GPU" | "NVSHMEM_CUMEM_GRANULARITY" => {
            Rule::Size
        }
        _ => return None,
    })
}

pub(super) fn check(facts: &Facts) -> Result<Vec<Finding>> {
    let (settings, nics) = (&facts.settings, &facts.hardware.nics);
    let own = || Vec::from_iter(check_settings().iter().map(|it| plain(&it.to_string())));
    let own = facts.tree.fact("own-settings", own)?.into_iter().flatten();
    let mut findings = Vec::from_iter(own.map(|error| Finding::fail(error, "correct or unset it")));
    if settings.is_cut {
        let limit = bytes(MAX_CONF_BYTES as u64);
        findings.push(Finding::unknown(format!(
            "only the first {limit} of nccl.conf is read"
        )));
    }
    let mut checked = 0;
    for (name, file) in settings.names() {
        let Some(rule) = rule(name) else { continue };
        let Some(value) = settings.get(name).filter(|value| !value.is_empty()) else {
            continue;
        };
        checked += 1;
        let Some(wanted) = rule.refuses(value, settings.interfaces.as_deref(), nics) else {
            continue;
        };
        let source = file.map(|file| format!(" in {file}")).unwrap_or_default();
        let finding = match rule {
            // With these no job starts; the others are ignored, or matter only between hosts.
            Rule::Size | Rule::Interfaces | Rule::ListOf(_) => Finding::fail,
            _ if name.starts_with("NVSHMEM_BOOTSTRAP") => Finding::fail,
            _ => Finding::warn,
        };
        // A carriage return has been replaced.
        let hint = match file.is_some() && value.ends_with([' ', '\u{fffd}']) {
            true => "; the space or carriage return at the end of its line is part of it",
            false => "",
        };
        findings.push(finding(
            format!("{name}={value}{source} is not valid here{hint}"),
            format!("unset {name}, or set it to {wanted}"),
        ));
    }
    if findings.is_empty() {
        findings.push(match checked {
            _ if !settings.is_complete => {
                Finding::unknown("the saved tree does not hold the environment")
            }
            0 => Finding::pass("no NCCL_* or NVSHMEM_* setting to check"),
            _ => Finding::pass(format!("{} checked", count(checked, "setting"))),
        });
    }
    Ok(findings)
}

impl Rule {
    /// What would do instead, if `value` does not.
    fn refuses(&self, value: &str, interfaces: Option<&[String]>, nics: &[Nic]) -> Option<String> {
        const LEVELS: &[&str] = &[
            "LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS",
        ];
        let among =
            |names: &[&str], word: &str| names.iter().any(|name| name.eq_ignore_ascii_case(word));
        let one_of =
            |names: &[&str]| (!among(names, value)).then(|| format!("one of {}", names.join(", ")));
        let selects_none = |names: &[String]| !names.iter().any(|name| selects(value, name));
        match *self {
            Self::Number(least, most) => {
                let value = value.trim_matches([' ', '\u{fffd}']);
                let number = value
                    .strip_prefix("0x")
                    .map_or_else(|| value.parse(), |hex| i64::from_str_radix(hex, 16));
                let is_valid = number.is_ok_and(|number| (least..=most).contains(&number));
                (!is_valid).then(|| match most {
                    i64::MAX => "a whole number".into(),
                    _ if least == -2 => "0 or 1".into(),
                    _ => format!("a number from 0 to {most}"),
                })
            }
            Self::Size if parse_size(value).is_some() => None,
            Self::Size => Some("a size such as 512M or 4G".into()),
            Self::OneOf(names) => one_of(names),
            Self::Transport => one_of(&NVSHMEM_TRANSPORTS.map(|(name, _)| name)),
            Self::Level => one_of(LEVELS).filter(|_| value.parse::<u8>().is_err()),
            Self::ListOf(names) => {
                let lists = value.split(';').filter_map(|part| part.rsplit(':').next());
                let mut words = lists.flat_map(|list| list.trim_start_matches('^').split(','));
                let is_valid = words.all(|word| word.is_empty() || among(names, word));
                (!is_valid).then(|| format!("a list of {}", names.join(", ")))
            }
            Self::Interfaces => {
                let names = interfaces?;
                selects_none(names).then(|| format!("one of {}", names.join(", ")))
            }
            Self::Adapters if nics.is_empty() => {
                (!value.starts_with('^')).then(|| "an RDMA NIC, once there is one".into())
            }
            Self::Adapters => {
                let filter = Filter::new(value);
                let is_known = |entry: &&str| {
                    let means =
                        |nic: &Nic| nic.has_port(|port| filter.matches(entry, &nic.name, port));
                    nics.iter().any(means)
                };
                let unknown = list(filter.entries().filter(|entry| !is_known(entry)));
                let unknown = unknown.map(|entries| format!(" ({entries} matches no NIC or port)"));
                let names = nics.iter().map(|nic| &nic.name).join(", ");
                (unknown.is_some() || !nics.iter().any(|nic| nic.is_selected_by(&filter))).then(
                    || {
                        let unknown = unknown.unwrap_or_default();
                        format!("some of {names}{unknown}; see `gpucomm topo`")
                    },
                )
            }
        }
    }
}

/// CUDA stops reading the list at the first entry that it cannot use, and says nothing.
pub(super) fn visible_devices(facts: &Facts) -> Finding {
    const UNSET: &str = "unset CUDA_VISIBLE_DEVICES";
    let gpus = &facts.hardware.gpus;
    let value = match facts.settings.get("CUDA_VISIBLE_DEVICES") {
        None if facts.settings.is_complete => return Finding::pass("not set"),
        None => return Finding::unknown("the saved tree does not hold the environment"),
        Some(value) if value.trim().is_empty() => {
            return Finding::fail(
                "CUDA_VISIBLE_DEVICES is empty, which hides every GPU",
                UNSET,
            );
        }
        Some(value) => value,
    };
    let entries: Vec<_> = value
        .split(',')
        .map(str::trim)
        .filter(|entry| !entry.is_empty())
        .collect();
    let names_a_gpu = |entry: &str| match entry.parse::<usize>() {
        Ok(index) => index < gpus.len(),
        Err(_) if entry.starts_with("GPU-") => {
            let mut uuids = gpus.iter().map(|gpu| gpu.nvml.as_ref()?.uuid.as_ref());
            uuids.any(|uuid| uuid.is_none_or(|uuid| uuid.starts_with(entry)))
        }
        Err(_) => entry.starts_with("MIG-"),
    };
    let fix =
        format!("{UNSET}, or list each GPU once, by number or by its UUID in `nvidia-smi -L`");
    let setting = format!("CUDA_VISIBLE_DEVICES={value}");
    if let Some(twice) = entries.iter().duplicates().next() {
        return Finding::fail(format!("{setting} lists {twice} twice"), fix);
    }
    match entries.iter().find_position(|entry| !names_a_gpu(entry)) {
        None => {
            let all = count(gpus.len(), "GPU");
            Finding::pass(format!("{value} selects {} of {all}", entries.len()))
        }
        Some((0, bad)) => Finding::fail(
            format!("{setting} hides every GPU: `{bad}` names none"),
            fix,
        ),
        Some((_, bad)) => Finding::warn(
            format!("in {value}, `{bad}` names no GPU, so it and all after it are ignored"),
            fix,
        ),
    }
}
