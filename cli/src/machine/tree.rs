//! The file system as the doctor sees it: `/`, or a folder that stands for it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpucomm_locate::shared::follow_links;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::terminal::plain;

/// Where a saved tree keeps what is not a file on the live machine.
pub(super) const FACTS: &str = "gpucomm";

const MAX_FILE: u64 = 16 << 20;

/// Something that was looked at.
pub(super) enum Entry {
    Folder,
    Link(PathBuf),
    File(Vec<u8>),
}

/// Remembers all that is read through it, so that a capture holds exactly what the checks need.
pub(crate) struct Tree {
    saved: Option<PathBuf>,
    /// By path below the root, with no link in it but the last component.
    pub(super) seen: Mutex<BTreeMap<PathBuf, Entry>>,
    /// The settings whose values a check has asked for.
    pub(super) settings_read: Mutex<BTreeSet<String>>,
}

impl Tree {
    /// The tree saved in `root`, or else this machine.
    pub(crate) fn open(root: Option<&Path>) -> Result<Self> {
        if let Some(root) = root {
            fs::read_dir(root).with_context(|| format!("cannot read {}", root.display()))?;
            ensure!(
                !has_lost_links(root),
                "the capture in {} has lost its symbolic links, as in a zip file; pack it with tar",
                root.display()
            );
        }
        Ok(Self {
            saved: root.map(Path::to_owned),
            seen: Mutex::default(),
            settings_read: Mutex::default(),
        })
    }

    pub(crate) fn is_live(&self) -> bool {
        self.saved.is_none()
    }

    pub(crate) fn root(&self) -> &Path {
        self.saved.as_deref().unwrap_or(Path::new("/"))
    }

    /// Follows links as if the root were `/`, so that none leads out of a saved tree.
    pub(crate) fn resolve(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        follow_links(self.root(), path.as_ref(), |path, kind| {
            if kind.is_dir() {
                self.record(path.into(), Entry::Folder);
            } else if let Ok(target) = fs::read_link(self.root().join(path)) {
                self.record(path.into(), Entry::Link(target));
            }
        })
    }

    fn record(&self, path: PathBuf, entry: Entry) {
        self.seen.lock().insert(path, entry);
    }

    pub(crate) fn has_folder(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path)
            .is_some_and(|metadata| metadata.is_dir())
    }

    pub(crate) fn metadata(&self, path: impl AsRef<Path>) -> Option<Metadata> {
        fs::metadata(self.root().join(self.resolve(path)?)).ok()
    }

    /// The names in a folder, with `mlx5_2` before `mlx5_10`.
    pub(crate) fn list(&self, path: impl AsRef<Path>) -> Vec<String> {
        let Some(folder) = self.resolve(path) else {
            return Vec::new();
        };
        let entries = fs::read_dir(self.root().join(&folder))
            .into_iter()
            .flatten()
            .flatten();
        let mut names = Vec::new();
        for entry in entries {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.record(folder.join(entry.file_name()), Entry::Folder);
            }
            names.extend(entry.file_name().into_string());
        }
        names.sort_by_cached_key(|name| {
            let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
            (stem.to_owned(), name[stem.len()..].parse::<u64>().ok())
        });
        names
    }

    pub(crate) fn bytes(&self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        let path = self.resolve(path)?;
        let real = self.root().join(&path);
        // Opening a pipe would block, and opening a device may change it.
        if !fs::metadata(&real).ok()?.is_file() {
            return None;
        }
        let mut bytes = Vec::new();
        File::open(real)
            .ok()?
            .take(MAX_FILE)
            .read_to_end(&mut bytes)
            .ok()?;
        self.record(path, Entry::File(bytes.clone()));
        Some(bytes)
    }

    /// A file's lines, trimmed and safe to print.
    pub(crate) fn lines(&self, path: impl AsRef<Path>) -> Option<Vec<String>> {
        let bytes = self.bytes(path)?;
        Some(
            String::from_utf8_lossy(&bytes)
                .lines()
                .map(|line| plain(line.trim()))
                .collect(),
        )
    }

    /// A file's first line, unless that is empty.
    pub(crate) fn value(&self, path: impl AsRef<Path>) -> Option<String> {
        self.lines(path)?
            .into_iter()
            .next()
            .filter(|line| !line.is_empty())
    }

    /// A fact that is no file: `ask` finds it on a live machine, and a saved tree may have it.
    pub(crate) fn fact<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        ask: impl FnOnce() -> T,
    ) -> Result<Option<T>> {
        let path = Path::new(FACTS).join(name).with_extension("json");
        if self.is_live() {
            let fact = ask();
            self.record(path, Entry::File(serde_json::to_vec(&fact)?));
            return Ok(Some(fact));
        }
        let parse = |bytes: Vec<u8>| -> Result<T> {
            let mut value = serde_json::from_slice(&bytes)?;
            edit_strings(&mut value, &mut |text| plain(text));
            Ok(serde_json::from_value(value)?)
        };
        let damaged = || format!("{} is damaged", self.root().join(&path).display());
        self.bytes(&path)
            .map(parse)
            .transpose()
            .with_context(damaged)
    }

    /// Refuses a folder that holds anything, so that a capture never overwrites or mixes.
    pub(crate) fn check_capture_folder(folder: &Path) -> Result<()> {
        let is_empty = fs::read_dir(folder).map(|mut entries| entries.next().is_none());
        ensure!(
            is_empty.unwrap_or(!folder.exists()),
            "{} already exists; capture into a new or empty folder",
            folder.display()
        );
        Ok(())
    }
}

/// A capture reaches each PCI device through a link, whose target tells where the device sits.
fn has_lost_links(root: &Path) -> bool {
    let entries = |folder| {
        fs::read_dir(root.join(folder))
            .into_iter()
            .flatten()
            .flatten()
    };
    let mut lists = ["sys/bus/pci/devices", "sys/class/infiniband"]
        .into_iter()
        .flat_map(entries);
    root.join(FACTS).is_dir()
        && entries("sys/devices").any(|it| it.file_name().as_encoded_bytes().starts_with(b"pci"))
        && !lists.any(|entry| entry.path().is_symlink())
}

pub(super) fn edit_strings(value: &mut serde_json::Value, edit: &mut impl FnMut(&str) -> String) {
    use serde_json::Value;
    match value {
        Value::String(text) => *text = edit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| edit_strings(item, edit)),
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|field| edit_strings(field, edit)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
