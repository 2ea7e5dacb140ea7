//! The three libraries, and the names by which each is known.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// One of the libraries that this crate finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Component {
    /// NCCL.
    Nccl,
    /// NVSHMEM.
    Nvshmem,
    /// GDRCopy.
    Gdrcopy,
}

impl Component {
    /// Every library.
    pub const ALL: [Self; 3] = [Self::Nccl, Self::Nvshmem, Self::Gdrcopy];

    /// The name in lower case, as in folders and on the command line.
    pub const fn id(self) -> &'static str {
        match self {
            Self::Nccl => "nccl",
            Self::Nvshmem => "nvshmem",
            Self::Gdrcopy => "gdrcopy",
        }
    }

    /// The names that the dynamic loader knows the library by, newest first.
    #[doc(hidden)]
    pub const fn sonames(self) -> &'static [&'static str] {
        match self {
            Self::Nccl => &["libnccl.so.2"],
            Self::Nvshmem => &["libnvshmem_host.so.3", "libnvshmem_host.so.2"],
            Self::Gdrcopy => &["libgdrapi.so.2"],
        }
    }

    /// The name of a setting, such as `NCCL_HOME` for `HOME`.
    #[doc(hidden)]
    pub fn variable(self, suffix: &str) -> String {
        format!("{}_{suffix}", self.id().to_ascii_uppercase())
    }

    /// The variables in which other tools and environment modules name an install.
    #[doc(hidden)]
    pub const fn foreign_variables(self) -> [&'static str; 4] {
        match self {
            Self::Nccl => ["NCCL_ROOT", "NCCL_DIR", "NCCL_PREFIX", "EBROOTNCCL"],
            Self::Nvshmem => [
                "NVSHMEM_ROOT",
                "NVSHMEM_DIR",
                "NVSHMEM_PREFIX",
                "EBROOTNVSHMEM",
            ],
            Self::Gdrcopy => [
                "GDRCOPY_ROOT",
                "GDRCOPY_DIR",
                "GDRCOPY_PREFIX",
                "EBROOTGDRCOPY",
            ],
        }
    }

    /// The PyPI package that is built for a major version of CUDA. GDRCopy has none.
    #[doc(hidden)]
    pub fn wheel(self, cuda: u32) -> Option<String> {
        (self != Self::Gdrcopy).then(|| format!("nvidia-{}-cu{cuda}", self.id()))
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nccl => "NCCL",
            Self::Nvshmem => "NVSHMEM",
            Self::Gdrcopy => "GDRCopy",
        })
    }
}

impl FromStr for Component {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL
            .into_iter()
            .find(|c| c.id().eq_ignore_ascii_case(name));
        known.ok_or_else(|| Error::UnknownComponent {
            name: name.to_owned(),
        })
    }
}
