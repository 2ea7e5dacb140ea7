//! The operators of reducing collectives.

use gpucomm_buffer::{DataType, Element};
use nccl_sys::{ncclDataType_t, ncclRedOp_t};

/// A built-in operator. The crate's root also exports the variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ncclRedOp_t")]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The largest value.
    Max,
    /// The smallest value.
    Min,
    /// [`Sum`](Self::Sum) divided by the number of ranks. Several ranks cannot average 8-bit integers,
    /// whose sum would wrap.
    Avg,
}

/// The sum of the ranks' inputs, each first multiplied by that rank's own factor.
///
/// ```no_run
/// # fn step(comm: &nccl::Communicator, sums: &mut nccl::Shared<f32>) -> nccl::Result<()> {
/// comm.all_reduce_in_place(sums, nccl::PreMulSum(0.25f32))
/// # }
/// ```
///
/// The factor has the buffer's type:
///
/// ```compile_fail,E0277
/// # fn step(comm: &nccl::Communicator, sums: &mut nccl::Shared<f32>) -> nccl::Result<()> {
/// comm.all_reduce_in_place(sums, nccl::PreMulSum(0.25f64))
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias = "ncclRedOpCreatePreMulSum")]
pub struct PreMulSum<T>(pub T);

/// An operator for elements of type `T`: a [`ReduceOp`] or a [`PreMulSum`]. Sealed.
pub trait Reduction<T>: sealed::Sealed {}

impl<T> Reduction<T> for ReduceOp {}
impl<T: Element> Reduction<T> for PreMulSum<T> {}

pub(crate) use sealed::Operator;

mod sealed {
    /// An operator with its type erased.
    #[derive(Clone, Copy, Debug)]
    pub enum Operator {
        BuiltIn(super::ReduceOp),
        /// The factor is in the first bytes.
        PreMulSum(u64),
    }

    pub trait Sealed: Copy {
        fn operator(self) -> Operator;
    }
}

impl sealed::Sealed for ReduceOp {
    #[inline]
    fn operator(self) -> Operator {
        Operator::BuiltIn(self)
    }
}

impl<T: Element> sealed::Sealed for PreMulSum<T> {
    fn operator(self) -> Operator {
        const { assert!(size_of::<T>() <= size_of::<u64>()) };
        let mut bits = 0u64;
        // SAFETY: `T` fits, is aligned to its size and has no padding.
        unsafe { (&raw mut bits).cast::<T>().write(self.0) };
        Operator::PreMulSum(bits)
    }
}

impl ReduceOp {
    #[inline]
    pub(crate) fn to_raw(self) -> ncclRedOp_t {
        match self {
            Self::Sum => ncclRedOp_t::ncclSum,
            Self::Prod => ncclRedOp_t::ncclProd,
            Self::Max => ncclRedOp_t::ncclMax,
            Self::Min => ncclRedOp_t::ncclMin,
            Self::Avg => ncclRedOp_t::ncclAvg,
        }
    }
}

impl Operator {
    #[inline]
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::BuiltIn(ReduceOp::Sum) => "sum",
            Self::BuiltIn(ReduceOp::Prod) => "prod",
            Self::BuiltIn(ReduceOp::Max) => "max",
            Self::BuiltIn(ReduceOp::Min) => "min",
            Self::BuiltIn(ReduceOp::Avg) => "avg",
            Self::PreMulSum(_) => "pre_mul_sum",
        }
    }
}

/// NCCL's name for a type that it can reduce.
#[inline]
pub(crate) fn reducible(data_type: DataType) -> Option<ncclDataType_t> {
    Some(match data_type {
        DataType::I8 => ncclDataType_t::ncclInt8,
        DataType::U8 => ncclDataType_t::ncclUint8,
        DataType::I32 => ncclDataType_t::ncclInt32,
        DataType::U32 => ncclDataType_t::ncclUint32,
        DataType::I64 => ncclDataType_t::ncclInt64,
        DataType::U64 => ncclDataType_t::ncclUint64,
        DataType::F16 => ncclDataType_t::ncclFloat16,
        DataType::BF16 => ncclDataType_t::ncclBfloat16,
        DataType::F32 => ncclDataType_t::ncclFloat32,
        DataType::F64 => ncclDataType_t::ncclFloat64,
        DataType::F8E4M3 => ncclDataType_t::ncclFloat8e4m3,
        DataType::F8E5M2 => ncclDataType_t::ncclFloat8e5m2,
        _ => return None,
    })
}
