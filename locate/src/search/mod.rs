//! Finds installs by reading files. Nothing that is found is run or loaded.

mod admit;
mod capability;
mod install;
mod machine;
mod origin;
mod pkg_config;
mod places;
mod python;
mod report;
mod toolkit;

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub use self::capability::Capability;
pub use self::install::Install;
use self::install::{library_in, version_in_name};
pub(crate) use self::machine::Machine;
pub use self::origin::Origin;
use self::places::{Place, Places};
pub use self::report::Report;
pub use self::toolkit::Toolkit;
use crate::{ALLOW_INCOMPATIBLE, Component, Driver, Error, Version};

/// A search for libraries and toolkits. It reads files, and runs no program but `pkg-config`.
#[derive(Debug, Clone)]
#[must_use]
pub struct Search {
    machine: Machine,
    cuda: Option<u32>,
    minimum: Option<Version>,
    /// The outer `None` means that the machine's files are to be asked.
    driver: Option<Option<Driver>>,
    gpu: Option<Version>,
    building: bool,
}

impl Default for Search {
    fn default() -> Self {
        Self::new()
    }
}

impl Search {
    /// A search of this machine, with this process's environment, as a build would make it.
    pub fn new() -> Self {
        Self {
            machine: Machine::current(),
            cuda: None,
            minimum: None,
            driver: None,
            gpu: None,
            building: true,
        }
    }

    /// Lets `dir` stand for `/`, also in variables and in absolute links.
    pub fn root(mut self, dir: impl AsRef<Path>) -> Self {
        self.machine.root = None;
        self.machine.root = Some(self.machine.path(dir)).filter(|root| root != Path::new("/"));
        self
    }

    /// Forgets the process's environment, and every variable set so far.
    pub fn env_clear(mut self) -> Self {
        self.machine.variables.clear();
        self
    }

    /// Sets a variable for this search. An empty value counts as unset.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.machine.variables.insert(name.into(), value.into());
        self
    }

    /// Sets the folder that relative paths in variables start from.
    pub fn working_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.machine.working_dir = dir.into();
        self
    }

    /// Looks for builds for a processor, by cargo's name: `x86_64` or `aarch64`.
    pub fn arch(mut self, arch: impl Into<String>) -> Self {
        self.machine.arch = arch.into();
        self
    }

    /// Passes over builds for any other major version of CUDA.
    pub fn cuda(mut self, major: impl Into<Option<u32>>) -> Self {
        self.cuda = major.into();
        self
    }

    /// Passes over older releases.
    pub fn at_least(mut self, version: impl Into<Option<Version>>) -> Self {
        self.minimum = version.into();
        self
    }

    /// Judges against this driver, or against none, in place of the one that is installed.
    pub fn driver(mut self, driver: impl Into<Option<Driver>>) -> Self {
        self.driver = Some(driver.into());
        self
    }

    /// Judges against a GPU of this compute capability.
    pub fn gpu(mut self, capability: impl Into<Option<Version>>) -> Self {
        self.gpu = capability.into();
        self
    }

    /// Leaves the toolkit out of the judgement, since it plays no part at run time.
    pub(crate) fn for_loading(mut self) -> Self {
        self.building = false;
        self
    }

    /// The driver that copies are judged against. A forward-compatibility package puts a newer
    /// `libcuda` before the kernel's, so the newer of the two counts.
    pub fn detected_driver(&self) -> Option<Driver> {
        self.driver.unwrap_or_else(|| {
            let machine = &self.machine;
            let files = ["/sys/module/nvidia/version", "/proc/driver/nvidia/version"];
            let kernel = files.iter().find_map(|file| {
                let text = machine.read(&machine.path(file))?;
                text.lines()
                    .next()?
                    .split_whitespace()
                    .find_map(|word| word.parse::<Version>().ok())
            });
            let libcuda = machine
                .loader_dirs()
                .iter()
                .find_map(|dir| machine.real(&dir.join("libcuda.so.1")));
            // Jetson and WSL call theirs `libcuda.so.1.1`.
            let user = libcuda
                .and_then(|file| version_in_name(&file))
                .filter(|version| version.major > 100);
            kernel.max(user).map(Driver::Release)
        })
    }

    /// The folder that `gpucomm install` uses unless it is told otherwise.
    #[doc(hidden)]
    pub fn install_prefix(&self) -> Option<PathBuf> {
        let data = || {
            self.machine
                .dir("XDG_DATA_HOME")
                .or_else(|| Some(self.machine.dir("HOME")?.join(".local/share")))
        };
        self.machine
            .dir("GPUCOMM_PREFIX")
            .or_else(|| Some(data()?.join("gpucomm")))
    }

    /// The library that `gpucomm install` has put in its folder.
    pub(crate) fn gpucomm_install(&self, component: Component) -> Option<PathBuf> {
        let dir = self.install_prefix()?.join(component.id()).join("lib");
        library_in(&self.machine, component, &dir)
    }

    /// The variable that decides which copy is used, if one is set.
    pub(crate) fn setting(&self, component: Component) -> Option<String> {
        let mut variables = ["LIB_DIR", "HOME"]
            .into_iter()
            .map(|suffix| component.variable(suffix));
        variables.find(|variable| self.machine.var(variable).is_some())
    }

    /// The places that the deciding variable stands for, after checking that it leads somewhere.
    fn settings(&self, component: Component) -> Result<Option<Vec<Place>>, Error> {
        self.switch(ALLOW_INCOMPATIBLE)?;
        let Some(variable) = self.setting(component) else {
            return Ok(None);
        };
        let mut places = Places::of_lib_dir(self, component);
        if places.is_empty() {
            places = Places::of_home(self, component);
        }
        let mut lib_dirs = places.iter().flat_map(|place| &place.lib_dirs);
        if lib_dirs.any(|dir| library_in(&self.machine, component, dir).is_some()) {
            return Ok(Some(places));
        }
        let path = self.machine.dir(&variable).unwrap_or_default();
        Err(self.bad_setting(variable, path, component.sonames()[0]))
    }

    fn bad_setting(&self, variable: String, path: PathBuf, missing: &str) -> Error {
        let problem = match self.machine.find(&path) {
            None => "that does not exist".to_owned(),
            Some(found) if !found.is_dir() => "that is not a folder".to_owned(),
            Some(_) => format!("there is no {missing} there"),
        };
        Error::BadSetting {
            variable,
            path,
            problem,
        }
    }

    /// The copies in `places`, each file once. A copy is read only when it is reached.
    fn installs<'a>(
        &'a self,
        component: Component,
        places: impl IntoIterator<Item = impl std::borrow::Borrow<Place>> + 'a,
    ) -> impl Iterator<Item = Install> + 'a {
        let mut seen = HashSet::new();
        places.into_iter().flat_map(move |place| {
            let place = place.borrow();
            let libraries = place
                .lib_dirs
                .iter()
                .filter_map(|dir| library_in(&self.machine, component, dir));
            let unseen = libraries.filter(|library| seen.insert(self.machine.real(library)));
            unseen
                .map(|library| Install::read(&self.machine, component, place, library))
                .collect::<Vec<_>>()
        })
    }

    /// The copies that a loader may try: those of the deciding variable, or else all the usual.
    pub(crate) fn candidates(
        &self,
        component: Component,
    ) -> Result<impl Iterator<Item = Install> + '_, Error> {
        let places = self
            .settings(component)?
            .unwrap_or_else(|| Places::usual(self, component));
        Ok(self.installs(component, places))
    }

    /// The copies on `LD_LIBRARY_PATH`.
    pub(crate) fn on_library_path(&self, component: Component) -> impl Iterator<Item = Install> {
        self.installs(component, Places::on_library_path(self, component))
    }

    /// Reads the copy at a known path.
    pub(crate) fn inspect(&self, component: Component, library: &Path) -> Install {
        let place = Place {
            origin: Origin::System,
            dir: library.to_owned(),
            lib_dirs: Vec::new(),
            include_dirs: Vec::new(),
            cuda: None,
        };
        Install::read(&self.machine, component, &place, library.to_owned())
    }

    pub(crate) fn not_found(&self, component: Component) -> Error {
        let variables = [
            component.variable("LIB_DIR"),
            component.variable("HOME"),
            "LD_LIBRARY_PATH".into(),
            "VIRTUAL_ENV".into(),
            "CONDA_PREFIX".into(),
        ];
        let unset: Vec<_> = variables
            .into_iter()
            .filter(|name| self.machine.var(name).is_none())
            .collect();
        let mut tried = vec![format!("{} (not set)", unset.join(", "))];
        for place in Places::usual(self, component) {
            let include = place.include(&self.machine, component);
            let note = include.map_or(String::new(), |include| {
                format!("; headers of {} but no library", include.version)
            });
            tried.push(format!("{} ({}{note})", place.dir.display(), place.origin));
        }
        Error::NotFound {
            component,
            tried,
            remedy: self.remedy(component),
        }
    }

    /// How to install a build that fits.
    fn remedy(&self, component: Component) -> String {
        // Builds for CUDA 12 run on every driver from 525.
        let cuda = self
            .cuda
            .or_else(|| self.detected_driver()?.cuda_major())
            .unwrap_or(12);
        let home = component.variable("HOME");
        match component.wheel(cuda) {
            Some(wheel) => format!(
                "Run `gpucomm install {}` or `pip install {wheel}`, or set {home}.",
                component.id()
            ),
            None => format!(
                "Build it from https://github.com/NVIDIA/gdrcopy with `make prefix=DIR lib_install`, and set {home} to DIR."
            ),
        }
    }
}
