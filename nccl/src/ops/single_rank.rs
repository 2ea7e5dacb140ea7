//! Reductions on a communicator of one rank, where NCCL scales values with a kernel of its own.
//!
//! That kernel has no FP8 form that can be launched, and before 2.29.7 it can leave out the last
//! elements without an error.

use gpucomm_buffer::DataType;

use crate::reduction::Operator;
use crate::{Error, ReduceOp, Result};

/// The kernel gives each thread block this much, and is right when it has one or all are full.
const BLOCK_BYTES: usize = 16 << 10;

/// The operator to give NCCL in place of `operator`.
#[inline]
pub(crate) fn operator(
    name: &'static str,
    operator: Operator,
    data_type: DataType,
) -> Result<Operator> {
    match (operator, data_type) {
        (Operator::BuiltIn(ReduceOp::Avg), _) => Ok(Operator::BuiltIn(ReduceOp::Sum)),
        (Operator::PreMulSum(_), DataType::F8E4M3 | DataType::F8E5M2) => Err(Error::usage(
            name,
            "NCCL cannot scale FP8 on a single rank; convert to f16 or bf16",
        )),
        _ => Ok(operator),
    }
}

/// The parts of `count` elements that the kernel scales whole: each one's byte offset and length.
pub(crate) fn parts(count: usize, data_type: DataType) -> [(u64, usize); 2] {
    let tail = count % (BLOCK_BYTES / data_type.size());
    let body = count - tail;
    [(0, body), ((body * data_type.size()) as u64, tail)]
}
