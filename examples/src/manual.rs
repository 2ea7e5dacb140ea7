//! Compiles every Rust snippet of the manual.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/architecture.md")]
mod architecture {}

#[doc = include_str!("../../docs/doctor.md")]
mod doctor {}

#[doc = include_str!("../../docs/failures.md")]
mod failures {}

#[doc = include_str!("../../docs/frameworks.md")]
mod frameworks {}

#[doc = include_str!("../../docs/from-cudarc.md")]
mod from_cudarc {}

#[doc = include_str!("../../docs/from-pytorch.md")]
mod from_pytorch {}

#[doc = include_str!("../../docs/gdrcopy.md")]
mod gdrcopy {}

#[doc = include_str!("../../docs/getting-started.md")]
mod getting_started {}

#[doc = include_str!("../../docs/installing.md")]
mod installing {}

#[doc = include_str!("../../docs/kernels.md")]
mod kernels {}

#[doc = include_str!("../../docs/launching.md")]
mod launching {}

#[doc = include_str!("../../docs/mesh.md")]
mod mesh {}

#[doc = include_str!("../../docs/nccl.md")]
mod nccl {}

#[doc = include_str!("../../docs/nvshmem.md")]
mod nvshmem {}

#[doc = include_str!("../../docs/peer.md")]
mod peer {}

#[doc = include_str!("../../docs/performance.md")]
mod performance {}

#[doc = include_str!("../../docs/process.md")]
mod process {}

#[doc = include_str!("../../docs/running.md")]
mod running {}

#[doc = include_str!("../../docs/safety.md")]
mod safety {}

#[doc = include_str!("../../docs/status.md")]
mod status {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}
