//! What several checks need to know, gathered once.

use std::panic::resume_unwind;
use std::thread::{self, ScopedJoinHandle};

use anyhow::Result;
use gpucomm_locate::{Driver, Version};

use super::inventory::Inventory;
use crate::machine::launchers::{self, Launcher};
use crate::machine::{Cuda, CudaGpu, Gpu, Hardware, LoadedLibrary, Probe, Reading, Settings, Tree};

pub(super) struct Facts<'a> {
    pub tree: &'a Tree,
    pub hardware: Hardware,
    pub cuda: Reading<Cuda>,
    pub inventory: Inventory,
    pub nccl: Reading<LoadedLibrary>,
    pub nvshmem: Reading<LoadedLibrary>,
    pub gdrcopy: Reading<LoadedLibrary>,
    pub verbs: Reading<()>,
    pub launchers: Option<Vec<Launcher>>,
    pub settings: Settings<'a>,
    /// Linux's release.
    pub kernel: Option<String>,
    /// The names of its modules; `None` if neither procfs nor sysfs shows any.
    pub modules: Option<Vec<String>>,
    pub kernel_module: Option<KernelModule>,
}

/// NVIDIA's kernel module.
pub(super) struct KernelModule {
    pub release: String,
    pub is_open: bool,
}

impl<'a> Facts<'a> {
    /// The child processes run side by side, since each may take a second to start the driver.
    pub(super) fn gather(tree: &'a Tree) -> Result<Self> {
        thread::scope(|scope| {
            let cuda = scope.spawn(|| Probe::Cuda.read(tree));
            let verbs = scope.spawn(|| Probe::Verbs.read(tree));
            let launchers = scope.spawn(|| tree.fact("launchers", launchers::find));
            let [nccl, nvshmem, gdrcopy] = [Probe::Nccl, Probe::Nvshmem, Probe::Gdrcopy]
                .map(|probe| scope.spawn(move || probe.read(tree)));

            let hardware = Hardware::read(tree)?;
            let kernel_module = KernelModule::read(tree);
            let driver = driver(&hardware, kernel_module.as_ref());
            Ok(Self {
                tree,
                inventory: Inventory::read(tree, driver, &hardware)?,
                settings: Settings::read(tree)?,
                kernel: tree.value("proc/sys/kernel/osrelease"),
                modules: modules(tree),
                kernel_module,
                hardware,
                cuda: join(cuda)?,
                nccl: join(nccl)?,
                nvshmem: join(nvshmem)?,
                gdrcopy: join(gdrcopy)?,
                verbs: join(verbs)?,
                launchers: join(launchers)?,
            })
        })
    }

    pub(super) fn has_module(&self, name: &str) -> bool {
        self.modules.iter().flatten().any(|module| module == name)
    }

    pub(super) fn driver(&self) -> Option<Driver> {
        driver(&self.hardware, self.kernel_module.as_ref())
    }

    /// The newest CUDA that the driver supports.
    pub(super) fn driver_cuda(&self) -> Option<Version> {
        self.hardware
            .nvml
            .as_ref()
            .ok()?
            .cuda
            .map(Version::from_cuda_code)
    }

    /// What CUDA says of `gpu`, or why it says nothing.
    pub(super) fn cuda_gpu(&self, gpu: &Gpu) -> Result<&CudaGpu, String> {
        let cuda = self.cuda.as_ref().map_err(|_| "CUDA did not answer")?;
        let seen = cuda
            .gpus
            .iter()
            .find(|seen| seen.address.as_ref() == Some(&gpu.address));
        seen.ok_or_else(|| "hidden from CUDA".into())
    }
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// A forward-compatibility package makes the driver run a newer CUDA than its release would.
fn driver(hardware: &Hardware, module: Option<&KernelModule>) -> Option<Driver> {
    let nvml = hardware.nvml.as_ref().ok();
    let release = nvml
        .map(|nvml| &nvml.driver)
        .or(module.map(|module| &module.release));
    let release = release
        .and_then(|release| release.parse().ok())
        .map(Driver::Release);
    let cuda = nvml
        .and_then(|nvml| nvml.cuda)
        .map(|code| Driver::Cuda(Version::from_cuda_code(code)));
    cuda.into_iter()
        .chain(release)
        .max_by_key(|driver| driver.release())
}

fn modules(tree: &Tree) -> Option<Vec<String>> {
    let in_proc = tree.lines("proc/modules");
    let mut names = tree.list("sys/module");
    let is_known = in_proc.is_some() || tree.has_folder("sys/module");
    names.extend(
        in_proc
            .iter()
            .flatten()
            .filter_map(|line| Some(line.split(' ').next()?.to_owned())),
    );
    is_known.then_some(names)
}

impl KernelModule {
    fn read(tree: &Tree) -> Option<Self> {
        let banner = tree.value("proc/driver/nvidia/version").unwrap_or_default();
        let is_release = |word: &&str| word.contains('.') && word.parse::<Version>().is_ok();
        let release = banner
            .split_whitespace()
            .find(is_release)
            .map(str::to_owned);
        Some(Self {
            release: release.or_else(|| tree.value("sys/module/nvidia/version"))?,
            is_open: banner.contains("Open Kernel Module"),
        })
    }
}
