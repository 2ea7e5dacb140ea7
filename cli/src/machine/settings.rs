//! The environment and NCCL's configuration files.

use std::collections::BTreeMap;
use std::env;
use std::path::{self, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Tree;
use crate::terminal::plain;

/// The most of a configuration file that is judged.
pub(crate) const MAX_CONF_BYTES: usize = 1 << 20;

/// The lines of a configuration file that can set something, and whether it is too large to judge.
/// NCCL trims nothing, and keeps 1,023 bytes of a value.
fn read_conf(bytes: &[u8]) -> (Vec<String>, bool) {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_CONF_BYTES)]);
    let line = |line: &str| match line.split_once('=') {
        Some((name, value)) => plain(&format!("{name}={value:.1023}")),
        None => plain(line),
    };
    let lines = text.split('\n').filter(|line| matters(line)).map(line);
    (lines.collect(), bytes.len() > MAX_CONF_BYTES)
}

fn matters(line: &str) -> bool {
    let starts = ["NCCL_", "NVSHMEM_", "CUDA_VISIBLE_DEVICES="];
    starts.iter().any(|start| line.starts_with(start))
}

/// What a process would start with.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Environment {
    /// Each as `NAME=value`, here and in `user_file`.
    variables: Vec<String>,
    user_file: Vec<String>,
    is_user_file_cut: bool,
    interfaces: Option<Vec<String>>,
}

impl Environment {
    fn read() -> Self {
        let variables = env::vars_os()
            .map(|(name, value)| plain(&format!("{}={}", name.display(), value.display())));
        let named = env::var_os("NCCL_CONF_FILE").filter(|file| !file.is_empty());
        let file = (named.map(PathBuf::from)).or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
        // A tree of its own keeps the file out of a capture.
        let bytes = file.and_then(|file| Tree::open(None).ok()?.bytes(path::absolute(file).ok()?));
        let (user_file, is_user_file_cut) = read_conf(&bytes.unwrap_or_default());
        let interfaces = if_addrs::get_if_addrs().ok();
        Self {
            variables: variables.filter(|line| matters(line)).collect(),
            user_file,
            is_user_file_cut,
            interfaces: interfaces
                .map(|all| all.iter().map(|it| plain(&it.name)).unique().collect()),
        }
    }
}

/// Tells its tree which values are read, since a capture keeps no others.
pub(crate) struct Settings<'a> {
    tree: &'a Tree,
    /// By name: the value, and the file that set it.
    values: BTreeMap<String, (String, Option<&'static str>)>,
    /// The network interfaces that have an address.
    pub interfaces: Option<Vec<String>>,
    /// False for a tree that was saved without the environment.
    pub is_complete: bool,
    /// Whether a file is larger than [`MAX_CONF_BYTES`].
    pub is_cut: bool,
}

impl<'a> Settings<'a> {
    pub(crate) fn read(tree: &'a Tree) -> Result<Self> {
        let environment = tree.fact("environment", Environment::read)?;
        let is_complete = environment.is_some();
        let environment = environment.unwrap_or_default();
        let (system, is_cut) = read_conf(&tree.bytes("etc/nccl.conf").unwrap_or_default());
        let mut values = BTreeMap::new();
        // NCCL overwrites no variable, so the first value of each name wins.
        for (lines, file) in [
            (environment.variables, None),
            (environment.user_file, Some("your nccl.conf")),
            (system, Some("/etc/nccl.conf")),
        ] {
            for (name, value) in lines.iter().filter_map(|line| line.split_once('=')) {
                let entry = values.entry(name.to_owned());
                entry.or_insert((value.to_owned(), file));
            }
        }
        Ok(Self {
            tree,
            values,
            interfaces: environment.interfaces,
            is_complete,
            is_cut: is_cut || environment.is_user_file_cut,
        })
    }

    /// The name of each setting, and the file that set it.
    pub(crate) fn names(&self) -> impl Iterator<Item = (&str, Option<&'static str>)> {
        self.values.iter().map(|(name, (_, file))| (&**name, *file))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.tree.settings_read.lock().insert(name.to_owned());
        self.values.get(name).map(|(value, _)| value.as_str())
    }
}
