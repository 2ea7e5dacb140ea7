//! Where to look, and in what order.

use std::path::{Path, PathBuf};

use super::{Machine, Origin, Search, pkg_config, python};
use crate::{Component, Include, Version};

/// Folders that may hold one install.
#[derive(Debug, Clone)]
pub(super) struct Place {
    pub origin: Origin,
    /// The folder to name in messages.
    pub dir: PathBuf,
    pub lib_dirs: Vec<PathBuf>,
    pub include_dirs: Vec<PathBuf>,
    /// The CUDA release that the folder's name stands for.
    pub cuda: Option<Version>,
}

impl Place {
    /// The first headers that are there.
    pub fn include(&self, machine: &Machine, component: Component) -> Option<Include> {
        let mut dirs = self.include_dirs.iter();
        dirs.find_map(|dir| Include::read(machine, component, dir))
    }
}

/// Lists the places for one library, best first.
pub(super) struct Places<'a> {
    search: &'a Search,
    machine: &'a Machine,
    component: Component,
    list: Vec<Place>,
}

impl<'a> Places<'a> {
    fn new(search: &'a Search, component: Component) -> Self {
        Self {
            search,
            machine: &search.machine,
            component,
            list: Vec::new(),
        }
    }

    /// The places that `X_LIB_DIR` stands for.
    pub fn of_lib_dir(search: &'a Search, component: Component) -> Vec<Place> {
        let mut places = Self::new(search, component);
        let variable = component.variable("LIB_DIR");
        if let Some(dir) = search.machine.dir(&variable) {
            places.lib_dir(&Origin::Setting(variable), &dir);
        }
        places.list
    }

    /// The places that `X_HOME` stands for: an install, a built source tree, or a folder that pip
    /// or `gpucomm install` has filled.
    pub fn of_home(search: &'a Search, component: Component) -> Vec<Place> {
        let mut places = Self::new(search, component);
        let variable = component.variable("HOME");
        if let Some(home) = search.machine.dir(&variable) {
            let origin = Origin::Setting(variable);
            places.prefix(&origin, &home);
            for inner in ["build", component.id()] {
                places.prefix(&origin, &home.join(inner));
            }
            places.site(&origin, &home);
            for site in python::sites(places.machine, &home) {
                places.site(&origin, &site);
            }
            places.lib_dir(&origin, &home.join("src"));
            places.lib_dir(&origin, &home);
        }
        places.list
    }

    /// The folders of `LD_LIBRARY_PATH`.
    pub fn on_library_path(search: &'a Search, component: Component) -> Vec<Place> {
        let mut places = Self::new(search, component);
        for dir in search.machine.dirs("LD_LIBRARY_PATH") {
            places.lib_dir(&Origin::Path("LD_LIBRARY_PATH"), &dir);
        }
        places.list
    }

    /// The places that are searched when nothing is set.
    pub fn usual(search: &'a Search, component: Component) -> Vec<Place> {
        let mut places = Self::new(search, component);
        places.list = Self::on_library_path(search, component);
        places.environment();
        places.user();
        places.system();
        places.foreign();
        places.list
    }

    /// What the shell has activated.
    fn environment(&mut self) {
        for (origin, site) in active_sites(self.machine) {
            self.site(&origin, &site);
        }
        if let Some(prefix) = self.machine.dir("CONDA_PREFIX") {
            self.prefix(&Origin::Conda, &prefix);
        }
        for dir in self.machine.dirs("PKG_CONFIG_PATH") {
            self.pkg_config(&Origin::Path("PKG_CONFIG_PATH"), &dir);
        }
    }

    /// What the user has installed.
    fn user(&mut self) {
        if let Some(prefix) = self.search.install_prefix() {
            self.prefix(&Origin::Gpucomm, &prefix.join(self.component.id()));
        }
        for (origin, site) in other_sites(self.machine) {
            self.site(&origin, &site);
        }
    }

    /// What the variables of other tools name. CMake's may lead into `lib/cmake`.
    fn foreign(&mut self) {
        let variables = self.component.foreign_variables();
        for name in variables.into_iter().chain(["CMAKE_PREFIX_PATH"]) {
            for dir in self.machine.dirs(name) {
                let cmake = dir.ancestors().take(2).find(|dir| dir.ends_with("cmake"));
                let prefix = cmake.and_then(|cmake| cmake.ancestors().nth(2));
                self.prefix(&Origin::Path(name), prefix.unwrap_or(&dir));
            }
        }
    }

    fn system(&mut self) {
        let machine = self.machine;
        for parent in ["/usr/local", "/opt"].map(|parent| machine.path(parent)) {
            let versioned = machine
                .list(&parent, self.component.id())
                .into_iter()
                .map(|(dir, _)| dir);
            for dir in [parent.join(self.component.id())]
                .into_iter()
                .chain(versioned)
            {
                self.prefix(&Origin::System, &dir);
                self.prefix(&Origin::System, &dir.join("build"));
            }
        }
        self.prefix(&Origin::System, &machine.path("/usr/local"));
        for toolkit in machine
            .dir("CUDA_HOME")
            .into_iter()
            .chain([machine.path("/usr/local/cuda")])
        {
            self.prefix(&Origin::Toolkit, &toolkit);
        }
        self.prefix(&Origin::System, &machine.path("/usr"));
        for prefix in ["/usr/local", "/usr"].map(|prefix| machine.path(prefix)) {
            for dir in machine
                .lib_dirs(&prefix)
                .into_iter()
                .chain([prefix.join("share")])
            {
                self.pkg_config(&Origin::PkgConfig, &dir.join("pkgconfig"));
            }
        }
        for dir in machine.configured_lib_dirs() {
            self.lib_dir(&Origin::System, &dir);
        }
        for release in hpc_sdk_releases(machine) {
            let libs = release.join("comm_libs");
            for (dir, cuda) in self.by_cuda(&libs) {
                self.plain(&Origin::HpcSdk, &dir.join(self.component.id()), Some(cuda));
            }
            self.plain(&Origin::HpcSdk, &libs.join(self.component.id()), None);
        }
    }

    /// A prefix, which may keep a build for each CUDA release, as deb and rpm packages of NVSHMEM
    /// do, or for each processor, as the toolkit does.
    fn prefix(&mut self, origin: &Origin, prefix: &Path) {
        let id = self.component.id();
        for lib in self.machine.lib_dirs(prefix) {
            for (dir, cuda) in self.by_cuda(&lib.join(id)) {
                let include = prefix.join(format!("include/{id}_{}", cuda.major));
                self.push(origin, &dir, vec![dir.clone()], vec![include], Some(cuda));
            }
        }
        if let Some(target) = self.machine.cuda_target(prefix) {
            self.plain(origin, &target, None);
        }
        self.plain(origin, prefix, None);
    }

    fn plain(&mut self, origin: &Origin, prefix: &Path, cuda: Option<Version>) {
        self.push(
            origin,
            prefix,
            self.machine.lib_dirs(prefix).into(),
            vec![prefix.join("include")],
            cuda,
        );
    }

    fn site(&mut self, origin: &Origin, site: &Path) {
        self.plain(origin, &site.join("nvidia").join(self.component.id()), None);
    }

    /// A folder of libraries, whose headers are likely beside it or beside its parent.
    fn lib_dir(&mut self, origin: &Origin, dir: &Path) {
        let id = self.component.id();
        let name = dir
            .file_name()
            .and_then(|name| name.to_str()?.parse::<Version>().ok());
        let cuda = name.filter(|_| dir.parent().is_some_and(|parent| parent.ends_with(id)));
        let include = cuda.map_or("include".to_owned(), |cuda| {
            format!("include/{id}_{}", cuda.major)
        });
        let is_lib = |dir: &&Path| dir.ends_with("lib") || dir.ends_with("lib64");
        let prefix = dir.ancestors().take(4).find(is_lib).unwrap_or(dir).parent();
        let include_dirs = [dir.to_owned()]
            .into_iter()
            .chain(prefix.map(|prefix| prefix.join(include)));
        self.push(
            origin,
            dir,
            vec![dir.to_owned()],
            include_dirs.collect(),
            cuda,
        );
    }

    fn pkg_config(&mut self, origin: &Origin, dir: &Path) {
        let name = if self.component == Component::Gdrcopy {
            "gdrapi"
        } else {
            self.component.id()
        };
        let file = dir.join(format!("{name}.pc"));
        let (lib_dirs, include_dirs) = pkg_config::read(self.machine, &file).unwrap_or_default();
        self.push(origin, &file, lib_dirs, include_dirs, None);
    }

    /// The subfolders that are named for a CUDA release: the toolkit's major first, then the newest.
    fn by_cuda(&self, dir: &Path) -> Vec<(PathBuf, Version)> {
        let entries = self.machine.list(dir, "").into_iter();
        let mut dirs: Vec<(_, Version)> = entries
            .filter_map(|(dir, name)| Some((dir, name.parse().ok()?)))
            .collect();
        if dirs.len() > 1 {
            let preferred = self.search.toolkit_version().map(|cuda| cuda.major);
            dirs.sort_by_key(|(_, cuda)| Some(cuda.major) != preferred);
        }
        dirs
    }

    fn push(
        &mut self,
        origin: &Origin,
        dir: &Path,
        lib_dirs: Vec<PathBuf>,
        include_dirs: Vec<PathBuf>,
        cuda: Option<Version>,
    ) {
        if !self
            .list
            .iter()
            .any(|place| place.dir == dir && place.lib_dirs == lib_dirs)
        {
            self.list.push(Place {
                origin: origin.clone(),
                dir: dir.to_owned(),
                lib_dirs,
                include_dirs,
                cuda,
            });
        }
    }
}

/// The Python package folders that the shell has activated.
pub(super) fn active_sites(machine: &Machine) -> Vec<(Origin, PathBuf)> {
    let environments = [
        (Origin::VirtualEnv, "VIRTUAL_ENV"),
        (Origin::Conda, "CONDA_PREFIX"),
    ];
    let prefixes = environments
        .into_iter()
        .filter_map(|(origin, name)| Some((origin, machine.dir(name)?)));
    let listed = machine
        .dirs("PYTHONPATH")
        .into_iter()
        .map(|site| (Origin::Path("PYTHONPATH"), site));
    listed.chain(sites_of(machine, prefixes)).collect()
}

/// The other Python package folders.
pub(super) fn other_sites(machine: &Machine) -> Vec<(Origin, PathBuf)> {
    let on_path = python::prefixes_on_path(machine)
        .into_iter()
        .map(|prefix| (Origin::Python, prefix));
    let user = machine
        .dir("PYTHONUSERBASE")
        .or_else(|| Some(machine.dir("HOME")?.join(".local")));
    let system = ["/usr/local", "/usr"].map(|prefix| (Origin::SystemSite, machine.path(prefix)));
    sites_of(
        machine,
        on_path
            .chain(user.map(|prefix| (Origin::UserSite, prefix)))
            .chain(system),
    )
}

fn sites_of(
    machine: &Machine,
    prefixes: impl Iterator<Item = (Origin, PathBuf)>,
) -> Vec<(Origin, PathBuf)> {
    let mut all = Vec::new();
    for (origin, prefix) in prefixes {
        let mut sites = python::sites(machine, &prefix);
        if sites.is_empty() {
            // Only so that a failure names the prefix among the places tried.
            sites.push(prefix.join("lib/python3*/site-packages"));
        }
        all.extend(sites.into_iter().map(|site| (origin.clone(), site)));
    }
    all
}

/// The folders of the HPC SDK's releases: the loaded module's, then the newest.
pub(super) fn hpc_sdk_releases(machine: &Machine) -> Vec<PathBuf> {
    let parent = machine.path(format!("/opt/nvidia/hpc_sdk/Linux_{}", machine.arch));
    // A folder named for a year is an alias that would sort before every release.
    let (mut releases, years): (Vec<_>, Vec<_>) = machine
        .list(&parent, "")
        .into_iter()
        .partition(|(_, name)| name.contains('.'));
    releases.extend(years);
    if releases.is_empty() {
        releases.push((parent.join("*"), String::new()));
    }
    machine
        .dir("NVHPC_ROOT")
        .into_iter()
        .chain(releases.into_iter().map(|(dir, _)| dir))
        .collect()
}
