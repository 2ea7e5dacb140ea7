//! Stand-ins for the kernels that the `nccl` crate ships. No other device code can run here.

use std::ffi::{CStr, c_char, c_uint};

use super::status::{INVALID_HANDLE, INVALID_VALUE, NOT_SUPPORTED};
use super::{call, context, stream};
use crate::engine;
use crate::ffi::{self, Failure, In, Out, Result, Status, ensure};
use crate::memory::{self, Address};
use crate::number::{Operator, Type};
use crate::task::Task;

/// A function's handle is its place here, from 1 on.
const KERNELS: [&str; 4] = [
    "gpucomm_copy_many",
    "gpucomm_add",
    "gpucomm_widen",
    "gpucomm_add_squares",
];

const MODULE: usize = 1;

/// The first line of the PTX. A cubin or a fatbin is longer than that too.
const SIGNATURE: &[u8] = b"// Made from kernels.cu.";

const TYPES: [Type; 12] = {
    use Type::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64]
};

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: Out<usize>, image: In<u8>) -> Status {
    if !image
        .first(SIGNATURE.len())
        .is_ok_and(|start| start == SIGNATURE)
    {
        return ffi::refuse("cuModuleLoadData", NOT_SUPPORTED);
    }
    call("cuModuleLoadData", || {
        // As on a GPU, it may have to wait for all that is running.
        let context = context::current()?.id;
        let ends = engine::lock().context_ends(context);
        engine::wait(context, ends).and_then(|()| module.set(MODULE))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<usize>,
    module: usize,
    name: *const c_char,
) -> Status {
    call("cuModuleGetFunction", || {
        ensure!(module == MODULE, INVALID_HANDLE, "{module:#x} is no module");
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let at = KERNELS.iter().position(|it| *it == name);
        function.set(1 + at.ok_or(Failure::new(INVALID_VALUE, "there is no such kernel"))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel(
    function: usize,
    _grid_x: c_uint,
    grid_y: c_uint,
    _grid_z: c_uint,
    _block_x: c_uint,
    _block_y: c_uint,
    _block_z: c_uint,
    _shared_bytes: c_uint,
    stream: stream::Handle,
    arguments: In<*const u8>,
    _extra: usize,
) -> Status {
    call("cuLaunchKernel", || {
        let name = KERNELS.get(function.wrapping_sub(1));
        let name = *name.ok_or(Failure::new(INVALID_HANDLE, "that is no kernel"))?;
        if name == "gpucomm_copy_many" {
            let rows = In::<[Address; 3]>::at(arguments.first(1)?[0]).first(grid_y as usize)?;
            let copy = |&[src, dst, bytes]: &[Address; 3]| memory::copy(dst, src, bytes);
            return stream.submit(Task::immediate(name, move || {
                rows.iter().try_for_each(copy)
            }));
        }
        let arguments = arguments.first(4)?;
        let word = |at: usize| Ok(In::<usize>::at(arguments[at]).first(1)?[0]);
        let (src, dst, len): (_, _, usize) = (word(0)?, word(1)?, word(2)?);
        let element = TYPES.get(In::<u32>::at(arguments[3]).first(1)?[0] as usize);
        let element = *element.ok_or(Failure::new(INVALID_VALUE, "the kernel lacks that type"))?;
        stream.submit(Task::immediate(name, move || {
            apply(
                name,
                element,
                &memory::read(src, len * element.size())?,
                dst,
            )
        }))
    })
}

fn apply(kernel: &str, element: Type, src: &[u8], dst: Address) -> Result {
    let values = || {
        src.chunks(element.size())
            .map(|bytes| element.decode(bytes))
    };
    let (element, addend) = match kernel {
        "gpucomm_widen" => {
            let wide = values().flat_map(|value| (value as f32).to_ne_bytes());
            return memory::write(dst, &Vec::from_iter(wide));
        }
        "gpucomm_add_squares" => {
            let sum: f64 = values().map(|value| value * value).sum();
            (Type::F64, sum.to_ne_bytes().to_vec())
        }
        _ => (element, src.to_vec()),
    };
    let mut sum = memory::read(dst, addend.len())?;
    element.combine(Operator::Sum, &mut sum, &addend);
    memory::write(dst, &sum)
}
