//! The NVIDIA driver, and the CUDA releases that it runs.

use std::ffi::c_int;
use std::fmt;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::Version;

/// The first driver of each branch, and the CUDA release that came with it.
const BRANCHES: &[(Version, Version)] = &[
    (Version::new(450, 80, 2), Version::new(11, 0, 0)),
    branch(455, 11, 1),
    branch(460, 11, 2),
    branch(465, 11, 3),
    branch(470, 11, 4),
    branch(495, 11, 5),
    branch(510, 11, 6),
    branch(515, 11, 7),
    branch(520, 11, 8),
    branch(525, 12, 0),
    branch(530, 12, 1),
    branch(535, 12, 2),
    branch(545, 12, 3),
    branch(550, 12, 4),
    branch(555, 12, 5),
    branch(560, 12, 6),
    branch(570, 12, 8),
    branch(575, 12, 9),
    branch(580, 13, 0),
];

const fn branch(driver: u32, major: u32, minor: u32) -> (Version, Version) {
    (Version::new(driver, 0, 0), Version::new(major, minor, 0))
}

/// An NVIDIA driver, by either of the numbers that `nvidia-smi` shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Driver {
    /// The driver's own release, such as 535.104.05.
    Release(Version),
    /// The newest CUDA release that the driver runs, such as 12.2.
    Cuda(Version),
}

impl Driver {
    /// Asks the `libcuda` that this process would use. Does not initialize CUDA.
    pub fn query() -> Option<Self> {
        let mut code: c_int = 0;
        // SAFETY: this is the function's signature. It needs no `cuInit` and writes only `code`.
        let status = unsafe {
            libcuda()?
                .get::<unsafe extern "C" fn(*mut c_int) -> c_int>(c"cuDriverGetVersion")
                .ok()?(&mut code)
        };
        (status == 0 && code > 0).then(|| Self::Cuda(Version::from_cuda_code(code.unsigned_abs())))
    }

    /// The least release that this driver can be.
    pub fn release(self) -> Version {
        match self {
            Self::Release(release) => release,
            Self::Cuda(cuda) => BRANCHES
                .iter()
                .rfind(|b| b.1 <= cuda)
                .map_or(Version::new(0, 0, 0), |b| b.0),
        }
    }

    /// The newest major version of CUDA that this driver is known to run, if that is 11 or later.
    pub fn cuda_major(self) -> Option<u32> {
        let release = self.release();
        BRANCHES.iter().rfind(|b| b.0 <= release).map(|b| b.1.major)
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Release(release) => write!(f, "driver {}", release_text(release)),
            Self::Cuda(cuda) => write!(f, "a driver for CUDA {cuda:#}"),
        }
    }
}

/// A driver's release as NVIDIA writes it.
pub(crate) fn release_text(release: Version) -> String {
    let (major, minor, patch) = (release.major, release.minor, release.patch);
    match (minor, patch) {
        (0, 0) => major.to_string(),
        (_, 0) => format!("{major}.{minor:02}"),
        _ => format!("{major}.{minor:02}.{patch:02}"),
    }
}

/// The compute capability of the current context's device, if this thread has a context.
pub(crate) fn current_gpu() -> Option<Version> {
    type GetDevice = unsafe extern "C" fn(*mut c_int) -> c_int;
    type GetAttribute = unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int;
    const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
    const COMPUTE_CAPABILITY_MINOR: c_int = 76;

    let cuda = libcuda()?;
    let [mut device, mut major, mut minor] = [0; 3];
    // SAFETY: these are the functions' signatures. They write only through their first argument,
    // and return an error before `cuInit`.
    let known = unsafe {
        let attribute = cuda.get::<GetAttribute>(c"cuDeviceGetAttribute").ok()?;
        cuda.get::<GetDevice>(c"cuCtxGetDevice").ok()?(&mut device) == 0
            && attribute(&mut major, COMPUTE_CAPABILITY_MAJOR, device) == 0
            && attribute(&mut minor, COMPUTE_CAPABILITY_MINOR, device) == 0
    };
    (known && major > 0).then(|| Version::new(major.unsigned_abs(), minor.unsigned_abs(), 0))
}

fn libcuda() -> Option<&'static Library> {
    static LIBCUDA: std::sync::OnceLock<Option<Library>> = std::sync::OnceLock::new();
    // SAFETY: the driver's initializers have no preconditions, and the static never closes it.
    LIBCUDA
        .get_or_init(|| unsafe { Library::open(Some("libcuda.so.1"), RTLD_LAZY | RTLD_LOCAL) }.ok())
        .as_ref()
}
