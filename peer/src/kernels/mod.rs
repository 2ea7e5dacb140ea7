//! The kernels, which are shipped as PTX, and their parameters. `kernels.cu` describes each struct.

use std::ffi::c_void;

use cudarc::driver::sys::{self, CUdeviceptr, CUstream};
use cudarc::driver::{CudaContext, DriverError};
use gpucomm_buffer::DataType;
use nccl::{Communicator, DeviceCode, Kernel, Module, Result};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

pub(crate) const MAX_RANKS: usize = 8;
pub(crate) const MAX_BLOCKS: u32 = 128;
pub(crate) const THREADS: u32 = 512;
pub(crate) const CONTROL_BYTES: u64 = 1 << 17;
pub(crate) const IN_TURN: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(u32)]
pub(crate) enum Sum {
    #[default]
    None,
    F32,
    F16,
    Bf16,
}

impl Sum {
    pub fn of(data_type: DataType) -> Option<Self> {
        match data_type {
            DataType::F32 => Some(Self::F32),
            DataType::F16 => Some(Self::F16),
            DataType::BF16 => Some(Self::Bf16),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Team {
    pub start: CUdeviceptr,
    pub stride: u64,
    pub board: CUdeviceptr,
    pub rank: u32,
    pub size: u32,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Exchange {
    pub src: CUdeviceptr,
    pub dst: CUdeviceptr,
    pub src_stride: u64,
    pub dst_stride: u64,
    pub inbox: u64,
    pub slot: u64,
    pub bytes: u32,
    pub sum: Sum,
    pub root: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Phase {
    pub from: [CUdeviceptr; MAX_RANKS],
    pub to: [CUdeviceptr; MAX_RANKS],
    pub bytes: [u32; MAX_RANKS],
    pub sources: u32,
    pub targets: u32,
    pub sum: Sum,
    pub ends_in_barrier: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Plan {
    pub phases: [Phase; 3],
    pub count: u32,
    pub starts_with_barrier: u32,
    pub half: u64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Uneven {
    pub src_rows: u64,
    pub dst_rows: u64,
    pub row_bytes: u64,
    pub stage: u64,
    pub half: u64,
    pub slot: u64,
}

#[derive(Debug)]
pub(crate) struct Kernels {
    flagged: Kernel,
    aligned: Kernel,
    unaligned: Kernel,
    pub uneven: Kernel,
    pub pause: Kernel,
    /// Whether the flagged kernel may start before the kernel ahead of it has ended.
    is_programmatic: bool,
}

impl Kernels {
    pub fn load(comm: &Communicator) -> Result<Self> {
        let is_programmatic = has_programmatic_launch(comm.stream().context())?;
        let ptx = if is_programmatic { &for_hopper() } else { PTX };
        // SAFETY: the text is whole, and terminated.
        let module = Module::load(comm, unsafe {
            DeviceCode::new("of gpucomm-peer", ptx.as_bytes())
        })?;
        let kernel = |name| module.kernel(&format!("gpucomm_{name}"));
        Ok(Self {
            flagged: kernel("flagged")?,
            aligned: kernel("aligned")?,
            unaligned: kernel("unaligned")?,
            uneven: kernel("uneven")?,
            pause: kernel("pause")?,
            is_programmatic,
        })
    }

    /// # Safety
    ///
    /// The context is current and `stream` is in it. All addresses stay valid until the kernel has run,
    /// and no other kernel of this team runs meanwhile.
    #[inline]
    pub unsafe fn exchange(
        &self,
        (team, exchange): (&Team, &Exchange),
        blocks: u32,
        stream: CUstream,
    ) -> Result<(), DriverError> {
        let (arguments, is_early) = (
            &mut [pointer(team), pointer(exchange)],
            self.is_programmatic,
        );
        // SAFETY: those are its parameters, and the caller vouches for their values.
        unsafe { (self.flagged).launch_raw((blocks, THREADS), is_early, stream, arguments) }
    }

    /// # Safety
    ///
    /// As for [`Kernels::exchange`].
    #[inline]
    pub unsafe fn follow(
        &self,
        (team, plan): (&Team, &Plan),
        blocks: u32,
        stream: CUstream,
    ) -> Result<(), DriverError> {
        let numbers = plan.phases.iter().flat_map(|phase| {
            let addresses = phase.from.into_iter().chain(phase.to);
            addresses.chain(phase.bytes.map(u64::from))
        });
        let kernel = match numbers.fold(0, |all, it| all | it) % 16 {
            0 => &self.aligned,
            _ => &self.unaligned,
        };
        let arguments = &mut [pointer(team), pointer(plan)];
        // SAFETY: those are its parameters, and the caller vouches for their values.
        unsafe { kernel.launch_raw((blocks, THREADS), false, stream, arguments) }
    }
}

fn pointer<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

/// Graphs can hold such launches from CUDA 12.3 on.
fn has_programmatic_launch(context: &CudaContext) -> Result<bool, DriverError> {
    let mut driver = 0;
    // SAFETY: `driver` is writable.
    unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
    Ok(driver >= 12_030 && context.compute_capability()?.0 >= 9)
}

/// The kernel waits for the one ahead of it before it lets the next one start, so at most two are resident.
fn for_hopper() -> String {
    let overlap = "griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;";
    PTX.replacen(
        ".version 6.0\n.target sm_70",
        ".version 7.8\n.target sm_90",
        1,
    )
    .replacen("// PROGRAMMATIC", overlap, 1)
}

#[cfg(test)]
mod tests {
    use gpucomm_testing::ptx::{assert_assembles, assert_matches_source};

    use super::*;

    const HEADER: &str = "// Made from the kernels.cu beside it.\n.version 6.0\n.target sm_70\n";

    #[test]
    #[ignore = "needs the nvcc that scripts/test installs"]
    fn the_ptx_matches_its_source_and_assembles_in_both_forms() {
        assert_matches_source(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels"), HEADER);
        let hopper = for_hopper();
        assert!(hopper.contains("griddepcontrol.wait"));
        assert_assembles(hopper.trim_end_matches('\0'), "sm_90");
    }

    #[test]
    fn each_struct_has_the_size_of_its_parameter() {
        for (parameter, size) in [
            ("flagged_param_0", size_of::<Team>()),
            ("flagged_param_1", size_of::<Exchange>()),
            ("aligned_param_1", size_of::<Plan>()),
            ("uneven_param_1", size_of::<Uneven>()),
        ] {
            assert!(
                PTX.contains(&format!("gpucomm_{parameter}[{size}]")),
                "{parameter}"
            );
        }
    }
}
