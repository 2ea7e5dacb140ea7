//! Readings that our crates and the command must agree on. Not part of the stable interface.

use std::fs::{self, FileType};
use std::path::{Component, Path, PathBuf};

use crate::Version;

/// The values of `NVSHMEM_REMOTE_TRANSPORT`, each with the first release that takes it.
pub const NVSHMEM_TRANSPORTS: [(&str, Version); 8] = [
    ("ibrc", Version::new(2, 0, 0)),
    ("ibdevx", Version::new(2, 0, 0)),
    ("ibgda", Version::new(2, 0, 0)),
    ("ucx", Version::new(2, 0, 0)),
    ("libfabric", Version::new(2, 0, 0)),
    ("none", Version::new(2, 0, 0)),
    ("gpunetio", Version::new(3, 5, 0)),
    ("staged", Version::new(3, 5, 0)),
];

/// The limit on links in one path, which ends a loop. It is Linux's own.
const MAX_LINKS: usize = 40;

/// Reads a number of bytes as NVSHMEM does: a decimal number such as `1.5` or `1e9`, then perhaps
/// K, M, G or T for a power of 1,024. NVSHMEM ignores what follows that letter.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim_start();
    let digits = text.find(|c: char| !matches!(c, '0'..='9' | '.' | 'e' | 'E' | '+'));
    let (number, suffix) = text.split_at(digits.unwrap_or(text.len()));
    let shift = match suffix.chars().next() {
        None => 0,
        Some(letter) => 10 * (1 + "kmgt".find(letter.to_ascii_lowercase())?),
    };
    let bytes = (number.parse::<f64>().ok()? * (1u64 << shift) as f64).ceil();
    (bytes < (1u64 << 60) as f64).then_some(bytes as u64)
}

/// Whether a list of interfaces or NICs, such as `NCCL_SOCKET_IFNAME`, selects `name`.
///
/// The entries are prefixes. A leading `^` excludes them, and a `=` at the start or after that makes
/// them exact. A list with no entry matches every name.
pub fn selects(filter: &str, name: &str) -> bool {
    Filter::new(filter).selects(name, None)
}

/// A list of interfaces or NICs, as NCCL and NVSHMEM read it.
#[derive(Debug)]
pub struct Filter<'a> {
    excludes: bool,
    is_exact: bool,
    list: &'a str,
}

impl<'a> Filter<'a> {
    /// Reads a value such as `^=mlx5_0:1,mlx5_3`.
    pub fn new(text: &'a str) -> Self {
        let included = text.strip_prefix('^');
        let exact = included.unwrap_or(text).strip_prefix('=');
        Self {
            excludes: included.is_some(),
            is_exact: exact.is_some(),
            list: exact.or(included).unwrap_or(text),
        }
    }

    /// Each is a name, with an optional `:port`.
    pub fn entries(&self) -> impl Iterator<Item = &'a str> {
        let entries = self.list.split(',');
        entries.filter(|entry| !entry.is_empty() && !entry.starts_with(':'))
    }

    /// Whether an entry means that device, and that port if both give one.
    pub fn matches(&self, entry: &str, name: &str, port: Option<&str>) -> bool {
        let mut parts = entry.split(':');
        let start = parts.next().unwrap_or_default();
        let ports = parts.next().filter(|it| !["", "-1"].contains(it)).zip(port);
        (name == start || !self.is_exact && name.starts_with(start))
            && ports.is_none_or(|(wanted, port)| wanted.trim() == port)
    }

    /// Whether the device is used.
    pub fn selects(&self, name: &str, port: Option<&str>) -> bool {
        let is_empty = self.entries().next().is_none();
        (is_empty || self.entries().any(|it| self.matches(it, name, port))) != self.excludes
    }
}

/// Follows the links in `path` as if `root` were `/`, so that none leads out of it.
///
/// The result is relative to `root`, and is `None` if there is no such file. `visit` is given each
/// file on the way, also relative to `root`, with its type.
pub fn follow_links(
    root: &Path,
    path: &Path,
    mut visit: impl FnMut(&Path, FileType),
) -> Option<PathBuf> {
    let (mut at, mut rest) = (PathBuf::new(), path.to_owned());
    let mut links = 0;
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else {
            return Some(at);
        };
        let mut next = parts.as_path().to_owned();
        match part {
            Component::RootDir => at.clear(),
            Component::ParentDir => _ = at.pop(),
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) => {
                at.push(name);
                let file = root.join(&at);
                let kind = fs::symlink_metadata(&file).ok()?.file_type();
                visit(&at, kind);
                if kind.is_symlink() {
                    links += 1;
                    let target = fs::read_link(file).ok().filter(|_| links <= MAX_LINKS)?;
                    at.pop();
                    next = match target.strip_prefix(root) {
                        // A tree built by a script may link to its own folders by their full paths.
                        Ok(inside) if target.is_absolute() => Path::new("/").join(inside),
                        _ => target,
                    }
                    .join(next);
                }
            }
        }
        rest = next;
    }
}
