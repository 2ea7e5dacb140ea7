//! The compatibility matrix. Build scripts, loaders, the command line and the docs all read it.

use super::Status::{Fail, Ok, Warn};
use super::rule::{Rule, Span};
use crate::{Component, Version};

const CUDA_DOCS: &str = "CUDA documentation";
const NVSHMEM_DOCS: &str = "NVSHMEM documentation";
const GDRCOPY_DOCS: &str = "GDRCopy README";
const PYPI: &str = "NVIDIA's packages on PyPI";
const OURS: &str = "This project's requirements";

const ANY: Rule = Rule {
    library: None,
    releases: Span::ANY,
    cuda: Span::ANY,
    driver: Span::ANY,
    gpu: Span::ANY,
    status: Fail,
    fact: "",
    fix: "",
    source: "",
    unpublished: false,
};
const NVSHMEM: Rule = Rule {
    library: Some(Component::Nvshmem),
    ..ANY
};
const NCCL: Rule = Rule {
    library: Some(Component::Nccl),
    ..ANY
};
const GDRCOPY: Rule = Rule {
    library: Some(Component::Gdrcopy),
    ..ANY
};

const fn from(major: u32, minor: u32, patch: u32) -> Span {
    Span(Some(Version::new(major, minor, patch)), None)
}

const fn below(major: u32, minor: u32, patch: u32) -> Span {
    Span::ANY.below(major, minor, patch)
}

const fn series(major: u32, minor: u32) -> Span {
    from(major, minor, 0).below(major, minor + 1, 0)
}

const fn too_old(library: Component) -> Rule {
    Rule {
        library: Some(library),
        releases: Span(None, Some(library.supported().start)),
        fact: "older than any supported release",
        fix: "Use {library} {oldest} to {newest}",
        source: OURS,
        ..ANY
    }
}

const fn too_new(library: Component) -> Rule {
    Rule {
        releases: Span(Some(library.supported().end), None),
        status: Warn,
        fact: "newer than any release in this table",
        fix: "If it misbehaves, use {library} {newest}",
        ..too_old(library)
    }
}

/// A row's status is `Fail` unless it says otherwise.
pub(super) const RULES: &[Rule] = &[
    Rule {
        driver: below(450, 80, 2),
        fact: "CUDA 11 needs driver 450.80.02, and later releases a newer one",
        fix: "Upgrade the driver to 450.80.02 or newer",
        source: CUDA_DOCS,
        ..ANY
    },
    Rule {
        cuda: from(12, 0, 0).below(13, 0, 0),
        driver: below(525, 0, 0),
        fact: "CUDA 12 needs driver 525",
        fix: "Upgrade the driver to 525 or newer",
        source: CUDA_DOCS,
        ..ANY
    },
    Rule {
        cuda: from(13, 0, 0),
        driver: below(580, 0, 0),
        fact: "CUDA 13 needs driver 580",
        fix: "Upgrade the driver to 580 or newer",
        source: CUDA_DOCS,
        ..ANY
    },
    Rule {
        cuda: from(13, 0, 0),
        gpu: below(7, 5, 0),
        fact: "CUDA 13 has dropped Volta and older GPUs",
        fix: "Use a build for CUDA 12",
        source: CUDA_DOCS,
        ..ANY
    },
    Rule {
        cuda: below(11, 8, 0),
        gpu: from(9, 0, 0).below(10, 0, 0),
        status: Warn,
        fact: "CUDA compiles for Hopper from 11.8, so kernels run only if they carry PTX",
        fix: "Use a build for CUDA 11.8 or newer",
        source: CUDA_DOCS,
        ..ANY
    },
    Rule {
        cuda: below(12, 8, 0),
        gpu: from(10, 0, 0),
        status: Warn,
        fact: "CUDA compiles for Blackwell from 12.8, so kernels run only if they carry PTX",
        fix: "Use a build for CUDA 12.8 or newer",
        source: CUDA_DOCS,
        ..ANY
    },
    Rule {
        cuda: below(11, 0, 0),
        status: Warn,
        fact: "older than any CUDA in this table",
        fix: "Use CUDA 11 to 13",
        source: OURS,
        ..ANY
    },
    Rule {
        cuda: from(14, 0, 0),
        status: Warn,
        fact: "newer than any CUDA in this table",
        fix: "If it misbehaves, use CUDA 11 to 13",
        source: OURS,
        ..ANY
    },
    too_old(Component::Nvshmem),
    too_new(Component::Nvshmem),
    Rule {
        releases: from(2, 6, 0).below(2, 11, 0),
        status: Ok,
        fact: "needs the `link` feature, and starts through PMI or MPI",
        source: NVSHMEM_DOCS,
        ..NVSHMEM
    },
    Rule {
        releases: series(2, 6),
        cuda: below(11, 0, 0),
        fact: "2.6 needs CUDA 11",
        fix: "Use CUDA 11.0 to 11.8",
        source: OURS,
        ..NVSHMEM
    },
    Rule {
        releases: series(2, 6),
        cuda: from(12, 0, 0),
        fact: "2.6 needs CUDA 11",
        fix: "Use CUDA 11.0 to 11.8, or NVSHMEM 2.8 or newer",
        source: OURS,
        ..NVSHMEM
    },
    Rule {
        releases: series(2, 6),
        status: Ok,
        fact: "CUDA 11.4 is recommended",
        source: OURS,
        ..NVSHMEM
    },
    Rule {
        releases: series(2, 7),
        cuda: below(11, 4, 0),
        fact: "2.7 needs CUDA 11.4",
        fix: "Use CUDA 11.4 or newer",
        source: OURS,
        ..NVSHMEM
    },
    Rule {
        releases: series(2, 7),
        status: Ok,
        fact: "CUDA 11.8 is recommended",
        source: OURS,
        ..NVSHMEM
    },
    Rule {
        releases: from(2, 8, 0),
        cuda: below(11, 0, 0),
        fact: "needs CUDA 11.0",
        fix: "Use CUDA 11.7 or newer",
        source: NVSHMEM_DOCS,
        ..NVSHMEM
    },
    Rule {
        releases: series(2, 8),
        cuda: from(11, 0, 0).below(11, 7, 0),
        status: Warn,
        fact: "NVIDIA tested CUDA 11.0, but 11.7 is the minimum here",
        fix: "Use CUDA 11.7 or newer",
        source: OURS,
        ..NVSHMEM
    },
    Rule {
        releases: series(2, 8),
        status: Ok,
        fact: "CUDA 12.0 is recommended",
        source: OURS,
        ..NVSHMEM
    },
    Rule {
        releases: from(2, 7, 0).below(3, 3, 0),
        cuda: from(13, 0, 0),
        fact: "builds for CUDA 13 begin with 3.3.20",
        fix: "Use CUDA 12, or NVSHMEM 3.3.20 or newer",
        source: PYPI,
        unpublished: true,
        ..NVSHMEM
    },
    // Patch number 0 was never released, and is how a whole series is typed.
    Rule {
        releases: from(3, 3, 1).below(3, 3, 20),
        cuda: from(13, 0, 0),
        fact: "builds for CUDA 13 begin with 3.3.20",
        fix: "Use CUDA 12, or NVSHMEM 3.3.20 or newer",
        source: PYPI,
        unpublished: true,
        ..NVSHMEM
    },
    Rule {
        releases: from(3, 3, 0),
        cuda: from(11, 0, 0).below(12, 0, 0),
        fact: "builds for CUDA 11 end with 3.2.5",
        fix: "Use CUDA 12 or 13, or NVSHMEM 3.2.5",
        source: PYPI,
        unpublished: true,
        ..NVSHMEM
    },
    Rule {
        releases: from(3, 3, 0),
        driver: below(525, 0, 0),
        fact: "builds that this driver runs end with 3.2.5",
        fix: "Upgrade the driver to 525 or newer, or use NVSHMEM 3.2.5",
        source: PYPI,
        unpublished: true,
        ..NVSHMEM
    },
    Rule {
        releases: series(3, 3),
        status: Ok,
        fact: "tested with CUDA 12.2, 12.6, 12.9 and 13.0",
        source: NVSHMEM_DOCS,
        ..NVSHMEM
    },
    Rule {
        releases: from(3, 5, 21).below(3, 5, 22),
        status: Ok,
        fact: "tested with CUDA 12.4, 12.9, 13.0 and 13.1",
        source: NVSHMEM_DOCS,
        ..NVSHMEM
    },
    Rule {
        releases: from(3, 7, 1).below(3, 7, 2),
        status: Ok,
        fact: "tested with CUDA 12.8, 12.9, 13.2 and 13.3",
        source: NVSHMEM_DOCS,
        ..NVSHMEM
    },
    Rule {
        gpu: below(7, 0, 0),
        fact: "needs Volta or newer",
        fix: "Use a GPU of compute capability 7.0 or more",
        source: NVSHMEM_DOCS,
        ..NVSHMEM
    },
    Rule {
        releases: below(2, 7, 0),
        gpu: from(9, 0, 0).below(10, 0, 0),
        fact: "Hopper is supported from 2.7",
        fix: "Use NVSHMEM 2.7 or newer",
        source: NVSHMEM_DOCS,
        ..NVSHMEM
    },
    Rule {
        releases: below(3, 2, 0),
        gpu: from(10, 0, 0),
        fact: "Blackwell is supported from 3.2",
        fix: "Use NVSHMEM 3.2 or newer",
        source: NVSHMEM_DOCS,
        ..NVSHMEM
    },
    too_old(Component::Nccl),
    too_new(Component::Nccl),
    Rule {
        releases: below(2, 16, 0),
        cuda: from(12, 0, 0).below(13, 0, 0),
        fact: "builds for CUDA 12 begin with 2.16.2",
        fix: "Use CUDA 11, or NCCL 2.16.2 or newer",
        source: PYPI,
        unpublished: true,
        ..NCCL
    },
    Rule {
        releases: below(2, 27, 0),
        cuda: from(13, 0, 0),
        fact: "builds for CUDA 13 begin with 2.27.7",
        fix: "Use CUDA 12, or NCCL 2.27.7 or newer",
        source: PYPI,
        unpublished: true,
        ..NCCL
    },
    // Patch number 0 was never released, and is how a whole series is typed.
    Rule {
        releases: from(2, 27, 1).below(2, 27, 7),
        cuda: from(13, 0, 0),
        fact: "builds for CUDA 13 begin with 2.27.7",
        fix: "Use CUDA 12, or NCCL 2.27.7 or newer",
        source: PYPI,
        unpublished: true,
        ..NCCL
    },
    Rule {
        releases: from(2, 22, 0),
        cuda: from(11, 0, 0).below(12, 0, 0),
        fact: "builds for CUDA 11 end with 2.21.5",
        fix: "Use CUDA 12 or 13, or NCCL 2.21.5",
        source: PYPI,
        unpublished: true,
        ..NCCL
    },
    Rule {
        releases: from(2, 22, 0),
        driver: below(525, 0, 0),
        fact: "builds that this driver runs end with 2.21.5",
        fix: "Upgrade the driver to 525 or newer, or use NCCL 2.21.5",
        source: PYPI,
        unpublished: true,
        ..NCCL
    },
    Rule {
        releases: series(2, 18),
        cuda: series(12, 0),
        driver: from(525, 0, 0).below(535, 0, 0),
        status: Warn,
        fact: "links have been seen to drop",
        fix: "Upgrade the driver to 535 or newer",
        source: "One field report",
        ..NCCL
    },
    Rule {
        releases: series(2, 18),
        status: Ok,
        fact: "tested with CUDA 11.0 and 12.0 to 12.2",
        source: "NCCL release notes",
        ..NCCL
    },
    too_old(Component::Gdrcopy),
    too_new(Component::Gdrcopy),
    Rule {
        releases: from(2, 0, 0).below(2, 6, 0),
        status: Ok,
        fact: "needs the `gdrdrv` kernel module",
        source: GDRCOPY_DOCS,
        ..GDRCOPY
    },
    Rule {
        releases: series(2, 6),
        status: Ok,
        fact: "needs the `gdrdrv` kernel module, or a driver for CUDA 13.3",
        source: GDRCOPY_DOCS,
        ..GDRCOPY
    },
];
