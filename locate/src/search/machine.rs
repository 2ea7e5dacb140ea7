//! The files and the environment that a search reads.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Version;
use crate::shared::follow_links;

/// The most that is read of a header or a file of settings.
const MAX_TEXT: u64 = 1 << 20;

/// The files and the environment that a search reads. Every path that it takes or gives, except in
/// [`Machine::path`], already begins with the root.
#[derive(Clone)]
pub(crate) struct Machine {
    /// The folder that stands for `/`, if that is not `/` itself.
    pub root: Option<PathBuf>,
    pub variables: HashMap<OsString, OsString>,
    pub working_dir: PathBuf,
    /// The processor, by cargo's name.
    pub arch: String,
}

/// Leaves out the environment, which may hold secrets.
impl std::fmt::Debug for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Machine")
            .field("root", &self.root)
            .field("arch", &self.arch)
            .finish_non_exhaustive()
    }
}

impl Machine {
    pub fn current() -> Self {
        Self {
            root: None,
            variables: env::vars_os().collect(),
            working_dir: env::current_dir().unwrap_or_default(),
            arch: env::consts::ARCH.to_owned(),
        }
    }

    /// Where a path of the searched machine is on this one.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path: PathBuf = self.working_dir.join(path).components().collect();
        match &self.root {
            Some(root) if !path.starts_with(root) => {
                root.join(path.strip_prefix("/").unwrap_or(&path))
            }
            _ => path,
        }
    }

    /// A variable's value. An empty one counts as unset.
    pub fn var(&self, name: &str) -> Option<&OsString> {
        self.variables
            .get(&OsString::from(name))
            .filter(|value| !value.is_empty())
    }

    /// The folder that a variable names.
    pub fn dir(&self, name: &str) -> Option<PathBuf> {
        self.var(name).map(|value| self.path(value))
    }

    /// The folders that a variable lists. An empty entry is not taken for the working folder.
    pub fn dirs(&self, name: &str) -> Vec<PathBuf> {
        let entries = self.var(name).into_iter().flat_map(env::split_paths);
        entries
            .filter(|entry| !entry.as_os_str().is_empty())
            .map(|entry| self.path(entry))
            .collect()
    }

    /// `path` without links, if it exists. An absolute link starts again at the root.
    pub fn real(&self, path: &Path) -> Option<PathBuf> {
        let Some(root) = &self.root else {
            return fs::canonicalize(path).ok();
        };
        let inside = follow_links(root, path.strip_prefix(root).ok()?, |_, _| {})?;
        Some(root.join(inside))
    }

    /// A name that opens `path`, if it exists. Links are kept where they lead to the right file.
    pub fn find(&self, path: &Path) -> Option<PathBuf> {
        if self.root.is_none() {
            return path.exists().then(|| path.to_owned());
        }
        let real = self.real(path)?;
        Some(
            if fs::canonicalize(path).ok() == fs::canonicalize(&real).ok() {
                path.to_owned()
            } else {
                real
            },
        )
    }

    /// Like [`Machine::find`] for a regular file. Opening a pipe could block for ever.
    pub fn file(&self, path: &Path) -> Option<PathBuf> {
        self.find(path).filter(|path| path.is_file())
    }

    pub fn read(&self, path: &Path) -> Option<String> {
        let mut bytes = Vec::new();
        fs::File::open(self.file(path)?)
            .ok()?
            .take(MAX_TEXT)
            .read_to_end(&mut bytes)
            .ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The entries of `dir` whose names begin with `prefix`, each with the rest of its name. The
    /// bare prefix comes first, and then the highest version.
    pub fn list(&self, dir: &Path, prefix: &str) -> Vec<(PathBuf, String)> {
        let entries = self
            .find(dir)
            .and_then(|dir| fs::read_dir(dir).ok())
            .into_iter()
            .flatten()
            .flatten();
        let mut found: Vec<_> = entries
            .filter_map(|entry| {
                let name = entry.file_name();
                Some((
                    dir.join(&name),
                    name.to_str()?.strip_prefix(prefix)?.to_owned(),
                ))
            })
            .collect();
        found.sort_by_cached_key(|(_, rest)| {
            let version = Version::leading(rest.trim_start_matches(|c: char| !c.is_ascii_digit()));
            (!rest.is_empty(), std::cmp::Reverse(version), rest.clone())
        });
        found
    }

    /// The folders under a prefix that hold libraries for this processor.
    pub fn lib_dirs(&self, prefix: &Path) -> [PathBuf; 3] {
        [&format!("lib/{}-linux-gnu", self.arch), "lib64", "lib"].map(|lib| prefix.join(lib))
    }

    /// The part of a CUDA toolkit, or of a conda environment, that is for this processor.
    pub fn cuda_target(&self, prefix: &Path) -> Option<PathBuf> {
        let sbsa = (self.arch == "aarch64").then_some("sbsa");
        let mut names = sbsa.into_iter().chain([self.arch.as_str()]);
        names.find_map(|name| self.find(&prefix.join(format!("targets/{name}-linux"))))
    }

    /// The folders in the dynamic loader's configuration.
    pub fn configured_lib_dirs(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> = self
            .list(&self.path("/etc/ld.so.conf.d"), "")
            .into_iter()
            .map(|(file, _)| file)
            .collect();
        files.retain(|file| {
            file.extension()
                .is_some_and(|extension| extension == "conf")
        });
        files.sort();
        files.push(self.path("/etc/ld.so.conf"));
        let text = files
            .iter()
            .filter_map(|file| self.read(file))
            .collect::<Vec<_>>()
            .join("\n");
        let lines = text
            .lines()
            .filter_map(|line| Some(line.split('#').next()?.trim()));
        lines
            .filter(|line| line.starts_with('/'))
            .map(|line| self.path(line))
            .collect()
    }

    /// The folders that the dynamic loader searches, in its order.
    pub fn loader_dirs(&self) -> Vec<PathBuf> {
        let system = ["/", "/usr"]
            .into_iter()
            .flat_map(|prefix| self.lib_dirs(&self.path(prefix)));
        self.dirs("LD_LIBRARY_PATH")
            .into_iter()
            .chain(self.configured_lib_dirs())
            .chain(system)
            .collect()
    }
}
