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
/// The entries are prefixes, each with an optional `:port`. A leading `^` excludes them, and a
/// leading `=` makes them exact. A list with no entry matches every name.
pub fn selects(filter: &str, name: &str) -> bool {
    let list = filter.trim_start_matches(['^', '=']);
    let flags = &filter[..filter.len() - list.len()];
    let entries = list.split(',').filter_map(|entry| entry.split(':').next());
    let mut entries = entries.filter(|entry| !entry.is_empty());
    let matches = |entry| name == entry || !flags.contains('=') && name.starts_with(entry);
    (list.is_empty() || entries.any(matches)) != flags.contains('^')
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
