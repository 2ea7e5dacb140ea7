//! Shared memory and locked memory, which containers and batch systems keep small.

use anyhow::Result;

use super::check::{Finding, Section, Use, bytes};
use super::facts::Facts;
use crate::machine::Tree;

/// What NCCL's documentation asks of a container.
const ENOUGH_SHM: u64 = 1 << 30;
/// Far above any default, and above what the libraries register for themselves.
const ENOUGH_MEMLOCK: u64 = 4 << 30;

pub(super) fn check(facts: &Facts, mut section: Section) -> Result<()> {
    section.check("shm", Use::PEERS, [shared_memory(facts.tree)?]);
    section.check("memlock", &[Use::Rdma], [locked_memory(facts.tree)]);
    Ok(())
}

fn shared_memory(tree: &Tree) -> Result<Finding> {
    let measure = || {
        let stats = rustix::fs::statvfs("/dev/shm").ok()?;
        Some([stats.f_blocks, stats.f_bavail].map(|blocks| blocks.saturating_mul(stats.f_frsize)))
    };
    let measured = tree.fact("shm", measure)?.flatten();
    // A tmpfs without a limit reports a size of 0.
    let sizes = measured.or_else(|| Some([mounted_size(tree)?; 2]));
    Ok(match sizes {
        Some([0, _]) => Finding::pass("/dev/shm has no limit"),
        Some([size, _]) if size < ENOUGH_SHM => Finding::warn(
            format!(
                "/dev/shm holds {}; ranks on one host need about 1 GiB",
                bytes(size)
            ),
            "Docker: --shm-size=1g\n\
             Kubernetes: mount an emptyDir with `medium: Memory` at /dev/shm\n\
             Slurm: ask for more --mem, or for a larger /dev/shm in job_container.conf\n\
             a host: sudo mount -o remount,size=50% /dev/shm",
        ),
        Some([size, free]) if free < ENOUGH_SHM / 2 => Finding::warn(
            format!(
                "only {} of /dev/shm's {} are free",
                bytes(free),
                bytes(size)
            ),
            "remove what ended jobs have left there; see `ls -lS /dev/shm`",
        ),
        Some([size, _]) => Finding::pass(format!("/dev/shm holds {}", bytes(size))),
        None => Finding::unknown("cannot read the size of /dev/shm"),
    })
}

fn mounted_size(tree: &Tree) -> Option<u64> {
    let mounts = ["proc/mounts", "proc/self/mounts"]
        .into_iter()
        .find_map(|path| tree.lines(path))?;
    let mount = mounts
        .iter()
        .rfind(|line| line.split(' ').nth(1) == Some("/dev/shm"))?;
    let size = mount
        .split([' ', ','])
        .find_map(|option| option.strip_prefix("size="))?;
    gpucomm_locate::shared::parse_size(size)
}

fn locked_memory(tree: &Tree) -> Finding {
    let limits = tree.lines("proc/self/limits").unwrap_or_default();
    let line = limits
        .iter()
        .find_map(|line| line.strip_prefix("Max locked memory"));
    let mut values = line.unwrap_or_default().split_whitespace();
    let (soft, hard) = (values.next(), values.next());
    match (soft, soft.and_then(|soft| soft.parse().ok())) {
        (Some("unlimited"), _) => Finding::pass("unlimited"),
        (_, Some(limit)) if limit >= ENOUGH_MEMLOCK => Finding::pass(bytes(limit)),
        (_, Some(limit)) => {
            let host = match hard {
                Some("unlimited") => "this shell: ulimit -l unlimited",
                _ => {
                    "a host: add `* - memlock unlimited` to /etc/security/limits.conf and log in again"
                }
            };
            Finding::warn(
                format!(
                    "{} of locked memory is too little to register buffers for RDMA",
                    bytes(limit)
                ),
                format!(
                    "Docker: --ulimit memlock=-1\n\
                     Kubernetes: add the IPC_LOCK capability to the container's securityContext\n\
                     Slurm: srun --propagate=NONE, with LimitMEMLOCK=infinity in slurmd's unit\n{host}"
                ),
            )
        }
        _ => Finding::unknown("cannot read the limit on locked memory"),
    }
}
