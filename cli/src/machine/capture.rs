//! Saves what was read of a machine, without what would identify it.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};

use super::pci;
use super::tree::{Entry, FACTS, Tree, edit_strings};

impl Tree {
    /// Writes everything that has been read so far into `folder`, as a tree for [`Tree::open`].
    pub(crate) fn capture(&self, folder: &Path) -> Result<()> {
        const HOST_NAME: &str = "proc/sys/kernel/hostname";
        let mut scrubber = Scrubber {
            host: self.value(HOST_NAME).unwrap_or_default(),
            settings: self.settings_read.lock().clone(),
            uuids: Vec::new(),
        };
        fs::create_dir_all(folder)
            .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o700)))
            .with_context(|| format!("cannot write {}", folder.display()))?;
        let mut private = fs::File::options();
        private.write(true).create_new(true).mode(0o600);
        let mut seen = self.seen.lock();
        seen.remove(Path::new(HOST_NAME));
        let mut save = |path: &Path, entry: &Entry| {
            let target = folder.join(path);
            fs::create_dir_all(target.parent().unwrap_or(folder))?;
            match entry {
                Entry::Folder => fs::create_dir_all(target),
                Entry::Link(to) => symlink(to, target),
                Entry::File(bytes) => private.open(target)?.write_all(&scrubber.file(path, bytes)),
            }
        };
        seen.iter().try_for_each(|(path, entry)| {
            save(path, entry)
                .with_context(|| format!("cannot write {}", folder.join(path).display()))
        })
    }
}

struct Scrubber {
    host: String,
    /// The settings whose values are kept. Any other may hold a plugin's key.
    settings: BTreeSet<String>,
    /// The first digits of each GPU UUID met, whose place here numbers its stand-in.
    uuids: Vec<String>,
}

impl Scrubber {
    fn file(&mut self, path: &Path, bytes: &[u8]) -> Vec<u8> {
        let text = String::from_utf8_lossy(bytes);
        let keep = |wanted: &dyn Fn(&str) -> bool| {
            text.split_inclusive('\n')
                .filter(|line| wanted(line))
                .collect::<String>()
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let scrubbed = match &*name {
            "config" => return pci::without_serial_number(bytes),
            "cpuinfo" => keep(&|line| line.starts_with("flags"))
                .lines()
                .take(1)
                .collect(),
            "mounts" => keep(&|line| line.contains(" /dev/shm tmpfs ")),
            "information" => keep(&|line| line.starts_with("Model:")),
            "version" => text
                .lines()
                .take(1)
                .flat_map(|line| line.split('(').next())
                .collect(),
            "nccl.conf" => text
                .split('\n')
                .filter(|line| line.starts_with("NCCL_"))
                .map(|line| self.text(self.setting(line)) + "\n")
                .collect(),
            _ if path.parent().is_some_and(|folder| folder.ends_with("gids")) => gid(text.trim()),
            _ if path.starts_with(FACTS) => {
                let mut value = serde_json::from_slice(bytes).unwrap_or_default();
                if name == "environment.json" {
                    self.environment(&mut value);
                }
                edit_strings(&mut value, &mut |text| self.text(text));
                format!("{value:#}\n")
            }
            _ => return bytes.to_vec(),
        };
        scrubbed.into_bytes()
    }

    fn environment(&self, environment: &mut serde_json::Value) {
        for list in ["variables", "user_file"] {
            if let Some(lines) = environment.get_mut(list) {
                edit_strings(lines, &mut |line| self.setting(line).to_owned());
            }
        }
    }

    /// The whole of a line `NAME=value` if a check has read it, and else only the name.
    fn setting<'a>(&self, line: &'a str) -> &'a str {
        let ends_name = |c: char| !c.is_ascii_alphanumeric() && c != '_';
        let name = line.split(ends_name).next().unwrap_or_default();
        let is_read = self.settings.contains(name) && line[name.len()..].starts_with('=');
        if is_read { line } else { name }
    }

    fn text(&mut self, text: &str) -> String {
        let text = without_addresses(text);
        let in_word = |c: char| c.is_alphanumeric() || c == '-';
        let short_host = self.host.split('.').next().unwrap_or_default().to_owned();
        let text = if self.host.contains('.') {
            text.replace(&self.host, "HOST")
        } else {
            text
        };
        let mut scrubbed = String::new();
        for piece in text.split_inclusive(|c| !in_word(c)) {
            let word = piece.trim_end_matches(|c| !in_word(c));
            scrubbed += &match word.split_at_checked(4) {
                Some((kind @ ("GPU-" | "MIG-"), digits)) if is_uuid(digits) => {
                    kind.to_owned() + &self.uuid(digits)
                }
                _ if names_a_mac(word) => word[..3].to_owned() + "000000000000",
                _ if !word.is_empty() && word == short_host => "HOST".into(),
                _ => word.into(),
            };
            scrubbed += &piece[word.len()..];
        }
        scrubbed
    }

    /// `CUDA_VISIBLE_DEVICES` may give only the start of a UUID, and must still match afterwards.
    fn uuid(&mut self, digits: &str) -> String {
        let same = |known: &String| known.starts_with(digits) || digits.starts_with(known);
        let number = self.uuids.iter().position(same).unwrap_or_else(|| {
            self.uuids.push(digits.to_owned());
            self.uuids.len() - 1
        });
        format!("{number:08x}-0000-0000-0000-000000000000")
    }
}

/// An address may stand in a library's last words, or by mistake in a setting that is checked.
fn without_addresses(text: &str) -> String {
    let parts_words = |c: char| c.is_whitespace() || ",=()<>'\"".contains(c);
    let scrub = |piece: &str| {
        let word = piece
            .trim_end_matches(parts_words)
            .trim_end_matches([':', '.']);
        match word.parse::<IpAddr>().is_ok() || word.parse::<SocketAddr>().is_ok() {
            true => "ADDRESS".to_owned() + &piece[word.len()..],
            false => piece.to_owned(),
        }
    };
    text.split_inclusive(parts_words).map(scrub).collect()
}

/// Whether udev has named an interface for its hardware address, as in `enx0a1122334455`.
fn names_a_mac(word: &str) -> bool {
    word.split_at_checked(3).is_some_and(|(kind, digits)| {
        ["enx", "wlx", "wwx", "ibx"].contains(&kind)
            && digits.len() >= 12
            && digits.chars().all(|c| c.is_ascii_hexdigit())
    })
}

fn is_uuid(digits: &str) -> bool {
    !digits.is_empty() && digits.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

/// A GID holds the card's MAC or IP address. Only its kind is kept, in the ranges for examples.
fn gid(text: &str) -> String {
    let address = match text.parse::<Ipv6Addr>().unwrap_or(Ipv6Addr::UNSPECIFIED) {
        unused if unused.segments()[4..] == [0; 4] => Ipv6Addr::UNSPECIFIED,
        local if local.is_unicast_link_local() => Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1),
        other => match other.to_ipv4_mapped() {
            Some(v4) if v4.is_link_local() => Ipv4Addr::new(169, 254, 0, 1).to_ipv6_mapped(),
            Some(_) => Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped(),
            None => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1),
        },
    };
    address
        .segments()
        .map(|segment| format!("{segment:04x}"))
        .join(":")
        + "\n"
}
