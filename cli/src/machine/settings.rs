//! The environment and NCCL's configuration files.

use std::collections::BTreeMap;
use std::{env, fs};

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Tree;
use crate::terminal::plain;

/// What a process would start with.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Environment {
    /// Each as `NAME=value`, here and in `user_file`.
    variables: Vec<String>,
    user_file: Vec<String>,
    interfaces: Option<Vec<String>>,
}

impl Environment {
    fn read() -> Self {
        let matters = |line: &String| {
            ["NCCL_", "NVSHMEM_", "CUDA_VISIBLE_DEVICES="]
                .iter()
                .any(|start| line.starts_with(start))
        };
        let variables = env::vars_os()
            .map(|(name, value)| plain(&format!("{}={}", name.display(), value.display())));
        let file = env::var_os("NCCL_CONF_FILE")
            .map(Into::into)
            .or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
        let file = file
            .and_then(|file| fs::read_to_string(file).ok())
            .unwrap_or_default();
        let interfaces = if_addrs::get_if_addrs().ok();
        Self {
            variables: variables.filter(matters).collect(),
            user_file: file.lines().map(plain).filter(matters).collect(),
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
}

impl<'a> Settings<'a> {
    pub(crate) fn read(tree: &'a Tree) -> Result<Self> {
        let environment = tree.fact("environment", Environment::read)?;
        let is_complete = environment.is_some();
        let environment = environment.unwrap_or_default();
        let system = tree.lines("etc/nccl.conf").unwrap_or_default();
        let mut values = BTreeMap::new();
        // Later sources win.
        for (lines, file) in [
            (system, Some("/etc/nccl.conf")),
            (environment.user_file, Some("your nccl.conf")),
            (environment.variables, None),
        ] {
            let settings = lines
                .iter()
                .filter(|line| !line.starts_with('#'))
                .filter_map(|line| line.split_once('='));
            values
                .extend(settings.map(|(name, value)| (name.to_owned(), (value.to_owned(), file))));
        }
        Ok(Self {
            tree,
            values,
            interfaces: environment.interfaces,
            is_complete,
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
