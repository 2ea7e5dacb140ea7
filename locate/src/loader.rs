//! Chooses and opens the copy of a library that a process uses.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::loaded::{self, Loaded};
use crate::{Component, Driver, Error, Install, Search, Version, driver, trust};

static IGNORES_BUILD: AtomicBool = AtomicBool::new(false);

/// Chooses and opens the copy of a library that this process uses.
///
/// The order is: `X_LIB_DIR` or `X_HOME`, a copy that is already in the process, `LD_LIBRARY_PATH`,
/// the copy that the build saw, the usual places, and whatever the dynamic loader finds by itself.
/// The first two are final. Among the rest, a copy that does not fit gives way to the next.
#[doc(hidden)]
#[derive(Debug, Clone)]
pub struct Loader {
    /// The library to open.
    pub component: Component,
    /// Older releases are refused.
    pub minimum: Option<Version>,
    /// The file that the build saw.
    pub built_with: Option<PathBuf>,
    /// Tries the copy of `gpucomm install` before the build's. That is right where a new build
    /// would choose it too, and lets an install take effect without one.
    pub prefers_gpucomm_install: bool,
    /// The program is linked to the library, so no setting can choose another.
    pub linked: bool,
}

impl Loader {
    /// A loader for `component`.
    pub fn new(component: Component) -> Self {
        Self {
            component,
            minimum: None,
            built_with: None,
            prefers_gpucomm_install: false,
            linked: false,
        }
    }

    /// Makes every loader of this process choose as a new build would. That is for a tool which
    /// reports on the user's libraries, whichever ones were there when it was installed.
    pub fn ignore_build() {
        IGNORES_BUILD.store(true, Ordering::Relaxed);
    }

    /// Opens the library, after judging it against the driver and the current context's GPU.
    ///
    /// # Errors
    ///
    /// If a setting leads nowhere, or no copy is found that fits and can be opened.
    pub fn load(&self) -> Result<Loaded, Error> {
        let component = self.component;
        let search = Search::new()
            .for_loading()
            .at_least(self.minimum)
            .driver(Driver::query())
            .gpu(driver::current_gpu());
        let is_set = search.setting(component).is_some();
        if (self.linked || !is_set)
            && let Some(path) = loaded::already_open(component)
        {
            return accept(&search, search.inspect(component, &path));
        }

        let mut first_error = None;
        // A copy is judged by its file first, because once it is open it cannot be closed.
        let mut usable = |mut install: Install| {
            let admitted = search.admit(&mut install).map_err(|refusal| refusal.error);
            match admitted.and_then(|()| Loaded::open(component, &install.library, install.version))
            {
                Ok(loaded) => Some((install, loaded)),
                Err(error) => {
                    first_error.get_or_insert(error);
                    None
                }
            }
        };
        let follows_build = !is_set && !IGNORES_BUILD.load(Ordering::Relaxed);
        let built_with = self.built_with.clone();
        let built_with = built_with.filter(|path| follows_build && path.is_file());
        let exposed = built_with.as_deref().and_then(trust::exposed_part);
        let installed = (follows_build && self.prefers_gpucomm_install)
            .then(|| search.gpucomm_install(component))
            .flatten();
        let known = installed
            .iter()
            .chain(built_with.iter().filter(|_| exposed.is_none()))
            .map(|path| search.inspect(component, path));
        let usual = search.candidates(component)?;
        let first = follows_build.then(|| search.on_library_path(component).chain(known));
        let found = first
            .into_iter()
            .flatten()
            .chain(usual)
            .find_map(&mut usable);
        if let Some((install, loaded)) = found {
            return confirm(&search, install, loaded);
        }
        if let Some(error) = first_error {
            return Err(error);
        }
        // The program's own run path, or a loader cache that no configuration file explains.
        let opens = |name: &&str| Loaded::open(component, Path::new(name), None).is_ok();
        if component.sonames().iter().any(opens)
            && let Some(path) = loaded::already_open(component)
        {
            return accept(&search, search.inspect(component, &path));
        }
        Err(match built_with.zip(exposed) {
            Some((path, part)) => Error::Exposed {
                component,
                path,
                part,
            },
            None => search.not_found(component),
        })
    }
}

/// Takes a copy that is in the process already.
fn accept(search: &Search, install: Install) -> Result<Loaded, Error> {
    let loaded = Loaded::open(install.component, &install.library, install.version)?;
    confirm(search, install, loaded)
}

/// Judges a copy by the version that it reports, which counts for more than any file.
fn confirm(search: &Search, mut install: Install, loaded: Loaded) -> Result<Loaded, Error> {
    install.version = Some(loaded.version());
    search
        .admit(&mut install)
        .map_err(|refusal| refusal.error)?;
    for finding in install.problems() {
        tracing::warn!("{finding}");
    }
    tracing::debug!(path = %loaded.path().display(), "loaded {} {}", install.component, loaded.version());
    Ok(loaded)
}
