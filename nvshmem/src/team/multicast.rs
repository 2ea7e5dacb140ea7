//! The arguments that NVSHMEM's algorithms for NVLink multicast get wrong, without an error.
//!
//! The rules come from the device headers of 3.4.5, and apply to every release. Addresses have the
//! same alignment on every PE, so all members of a team decide alike.

use gpucomm_buffer::DataType;

/// A collect rounds its block up to 16 bytes, and drops one that is not aligned to 4.
pub(crate) fn can_collect(src: u64, dst: u64, bytes: usize) -> bool {
    (src | dst | bytes as u64).is_multiple_of(16)
}

/// A reduction takes an even number of 16-bit floats in pairs, and skips pairs that are not
/// aligned. It may also give each member an equal share, which must then hold whole pairs.
pub(crate) fn can_reduce(
    data_type: DataType,
    src: u64,
    dst: u64,
    len: usize,
    n_pes: usize,
) -> bool {
    let splits_pairs = len.is_multiple_of(n_pes) && !(len / n_pes).is_multiple_of(2);
    !is_paired(data_type) || !len.is_multiple_of(2) || (is_aligned(src | dst) && !splits_pairs)
}

/// A reduce-scatter has the same pairs, and sums 32- and 64-bit integers as if they were floats.
pub(crate) fn can_reduce_scatter(data_type: DataType, src: u64, dst: u64) -> bool {
    match data_type {
        DataType::I32 | DataType::U32 | DataType::I64 | DataType::U64 => false,
        _ => !is_paired(data_type) || is_aligned(src | dst),
    }
}

fn is_paired(data_type: DataType) -> bool {
    matches!(data_type, DataType::F16 | DataType::BF16)
}

fn is_aligned(address: u64) -> bool {
    address.is_multiple_of(4)
}
