//! The folder that installs go into.
//!
//! `PREFIX/LIB` is a link into `PREFIX/.gpucomm`. An install fills a new folder there and then
//! replaces the link in one step, so that the old copy works until the new one does. The old copy
//! then stays, marked as replaced: a job on any host that shares the folder may still load its plugins.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpucomm_locate::Component;
use rustix::fs::{FlockOperation, flock};
use tempfile::TempDir;

const COPIES: &str = ".gpucomm";

/// A file in each copy that has been in use.
const REPLACED: &str = "replaced";

/// A prefix, locked against other installs.
pub(super) struct Store {
    prefix: PathBuf,
    _lock: File,
}

impl Store {
    pub fn open(prefix: &Path) -> Result<Self> {
        let copies = prefix.join(COPIES);
        let lock = fs::create_dir_all(&copies).and_then(|()| File::create(copies.join("lock")));
        let lock = lock.with_context(|| {
            format!(
                "cannot write to {}; choose another --prefix",
                prefix.display()
            )
        })?;
        let locked = flock(&lock, FlockOperation::NonBlockingLockExclusive);
        // Some cluster file systems have no locks, which is no reason not to install.
        ensure!(
            locked != Err(rustix::io::Errno::WOULDBLOCK),
            "another `gpucomm install` is writing to {}",
            prefix.display()
        );
        Ok(Self {
            prefix: prefix.to_owned(),
            _lock: lock,
        })
    }

    /// The folder that `X_HOME` would name.
    pub fn home(&self, library: Component) -> PathBuf {
        self.prefix.join(library.id())
    }

    /// A new, empty folder, which is removed unless it is published.
    pub fn stage(&self, library: Component) -> Result<TempDir> {
        let home = self.home(library);
        let is_ours = fs::read_link(&home).is_ok_and(|target| target.starts_with(COPIES));
        ensure!(
            is_ours || home.symlink_metadata().is_err(),
            "gpucomm did not make {}; move it, or choose another --prefix",
            home.display()
        );
        self.sweep(library);
        let name = format!("{}-", library.id());
        // Other users may run what is installed here, as far as the umask allows.
        let mode = fs::Permissions::from_mode(0o777);
        Ok(tempfile::Builder::new()
            .prefix(&name)
            .permissions(mode)
            .tempdir_in(self.prefix.join(COPIES))?)
    }

    /// Makes `home`, which lies in `staging`, the copy in use.
    pub fn publish(&self, library: Component, staging: TempDir, home: &Path) -> Result<()> {
        if let Some(old) = self.copies(library).find(|it| self.is_in_use(library, it)) {
            File::create(old.join(REPLACED))?;
        }
        let link = staging.path().join("link");
        symlink(home.strip_prefix(&self.prefix)?, &link)?;
        fs::rename(&link, self.home(library))?;
        let _ = staging.keep();
        Ok(())
    }

    /// The copies that were in use before the present one.
    pub fn replaced(&self, library: Component) -> impl Iterator<Item = PathBuf> {
        self.copies(library)
            .filter(move |copy| !self.is_in_use(library, copy) && copy.join(REPLACED).exists())
    }

    /// Removes what a killed install has left, which no job can have loaded.
    fn sweep(&self, library: Component) {
        for copy in self.copies(library) {
            if !self.is_in_use(library, &copy) && !copy.join(REPLACED).exists() {
                // What cannot be removed now only takes space, and is tried again next time.
                let _ = fs::remove_dir_all(copy);
            }
        }
    }

    fn copies(&self, library: Component) -> impl Iterator<Item = PathBuf> + use<> {
        let start = format!("{}-", library.id());
        let entries = fs::read_dir(self.prefix.join(COPIES)).into_iter();
        entries
            .flatten()
            .flatten()
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(&start))
            .map(|entry| entry.path())
    }

    fn is_in_use(&self, library: Component, copy: &Path) -> bool {
        fs::read_link(self.home(library)).is_ok_and(|home| self.prefix.join(home).starts_with(copy))
    }
}

/// Adds `NAME.so` beside each `NAME.so.N`. Linkers want those names, NVSHMEM 3.1 looks for its
/// plugins by them, and wheels leave them out.
pub(super) fn add_unversioned_names(lib_dir: &Path) -> Result<()> {
    for entry in fs::read_dir(lib_dir)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let Some((stem, _)) = name
            .split_once(".so.")
            .filter(|(stem, _)| stem.contains("nccl") || stem.contains("nvshmem"))
        else {
            continue;
        };
        let link = lib_dir.join(format!("{stem}.so"));
        if link.symlink_metadata().is_err() {
            symlink(&name, &link).with_context(|| format!("cannot create {}", link.display()))?;
        }
    }
    Ok(())
}
