//! Unpacks the stand-ins where the dynamic loader can find them.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::{StatVfsMountFlags, statvfs};
use tempfile::TempDir;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stand_ins.so"));

const SONAME: &str = "libcuda.so.1";

/// The loader maps a file once however many names it has, so all four libraries share their state.
const OTHER_NAMES: [&str; 5] = [
    "libcuda.so",
    "libnccl.so.2",
    "libnvshmem_host.so.3",
    "nvshmem_bootstrap_uid.so",
    "libgdrapi.so.2",
];

/// The system's temporary folder. An empty `TMPDIR` counts as unset, as it does for `mktemp`.
#[doc(hidden)]
pub fn temp_dir() -> PathBuf {
    let folder = Some(env::temp_dir()).filter(|folder| !folder.as_os_str().is_empty());
    folder.unwrap_or_else(|| "/tmp".into())
}

/// The stand-ins could not be unpacked.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot unpack the simulator in {}: {cause}; set TMPDIR to a folder that can hold programs",
    folder.display()
)]
pub struct Error {
    folder: PathBuf,
    cause: io::Error,
}

/// The stand-ins, unpacked in a private folder that is removed on drop.
///
/// The folder also holds the messages between ranks, so keep this value until they have ended.
#[derive(Debug)]
pub struct Simulator {
    folder: TempDir,
}

impl Simulator {
    /// Unpacks the libraries under the system's temporary folder.
    pub fn install() -> Result<Self, Error> {
        let folder = temp_dir();
        Self::unpack(&folder).map_err(|cause| Error { folder, cause })
    }

    fn unpack(parent: &Path) -> io::Result<Self> {
        let parent = parent.canonicalize()?;
        if parent.to_string_lossy().contains([':', ';']) {
            return Err(io::Error::other(
                "LD_LIBRARY_PATH cannot hold a name with ':' or ';'",
            ));
        }
        // The loader would pass over a library there, and might find the real driver instead.
        if statvfs(&parent)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
            return Err(io::Error::other("it is mounted noexec"));
        }
        let folder = tempfile::Builder::new()
            .prefix("gpucomm-sim-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        let image = folder.path().join(SONAME);
        fs::write(&image, IMAGE)?;
        for name in OTHER_NAMES {
            fs::hard_link(&image, folder.path().join(name))?;
        }
        fs::create_dir(folder.path().join("mail"))?;
        Ok(Self { folder })
    }

    /// The folder that holds the libraries.
    pub fn dir(&self) -> &Path {
        self.folder.path()
    }

    /// The variables that put a new process, and its children, on the simulator.
    pub fn env(&self) -> Vec<(OsString, OsString)> {
        let dir = self.dir().as_os_str();
        let mut search = dir.to_owned();
        if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
            search.push(":");
            search.push(inherited);
        }
        vec![
            ("LD_LIBRARY_PATH".into(), search),
            ("NCCL_LIB_DIR".into(), dir.into()),
            ("NVSHMEM_LIB_DIR".into(), dir.into()),
            ("GDRCOPY_LIB_DIR".into(), dir.into()),
            ("GPUCOMM_SIM_DIR".into(), dir.into()),
            ("GPUCOMM_SIMULATED".into(), "1".into()),
        ]
    }
}
