//! The releases that the crates support. A new release changes its library's row, and the tests of
//! `gpucomm-build` then say what the manifests and the manual lack.

use std::ops::Range;

use crate::{Component, Version};

const NCCL: Releases = Releases {
    series: &[(2, 12, 32)],
    wheels: &[
        "nvidia-nccl-cu12-2.18.3",
        "nvidia-nccl-cu13-2.28.9",
        "nvidia-nccl-cu12-2.32.7",
    ],
};

const NVSHMEM: Releases = Releases {
    series: &[(2, 6, 11), (3, 0, 9)],
    wheels: &[
        "nvidia-nvshmem-cu12-3.1.7",
        "nvidia-nvshmem-cu13-3.4.5",
        "nvidia-nvshmem-cu12-3.9.1",
    ],
};

const GDRCOPY: Releases = Releases {
    series: &[(2, 0, 6)],
    wheels: &[],
};

/// The supported releases of one library.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct Releases {
    /// Each major number, with its first and its last minor number.
    pub series: &'static [(u32, u32, u32)],
    /// The packages on PyPI that the tests run against: an old one, one between, and the newest,
    /// from which the checked-in declarations come. `scripts/tested-wheels` finds them in this file.
    pub wheels: &'static [&'static str],
}

impl Releases {
    /// The oldest supported release.
    pub const fn oldest(self) -> Version {
        let (major, first, _) = self.series[0];
        Version::new(major, first, 0)
    }

    /// The newest supported release, with no patch number.
    pub const fn newest(self) -> Version {
        let (major, _, last) = self.series[self.series.len() - 1];
        Version::new(major, last, 0)
    }
}

impl Component {
    /// This library's row.
    #[doc(hidden)]
    pub const fn releases(self) -> Releases {
        match self {
            Self::Nccl => NCCL,
            Self::Nvshmem => NVSHMEM,
            Self::Gdrcopy => GDRCOPY,
        }
    }

    /// The releases that the matrix knows.
    pub const fn supported(self) -> Range<Version> {
        let newest = self.releases().newest();
        self.releases().oldest()..Version::new(newest.major, newest.minor + 1, 0)
    }
}
