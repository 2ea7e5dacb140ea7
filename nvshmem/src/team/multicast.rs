//! The arguments that NVSHMEM's algorithms for NVLink multicast get wrong, without an error.
//!
//! The rules come from the source of 3.4.5, and apply to every release. Addresses have the
//! same alignment on every PE, so all members of a team decide alike.

use gpucomm_buffer::DataType;

/// From this size, a reduction is divided among several blocks of threads.
pub(crate) const LARGE_REDUCTION: usize = 256 << 10;
/// The same for the whole of a collect or a reduce-scatter. Up to 3.4, a large collect leaves its
/// team with too few duplicates for any later reduction.
const LARGE: usize = 1 << 20;

/// A collect rounds its block up to 16 bytes, and drops one that is not aligned to 4.
pub(crate) fn can_collect(src: u64, dst: u64, bytes: usize, n_pes: usize) -> bool {
    (src | dst | bytes as u64).is_multiple_of(16) && bytes * n_pes < LARGE
}

/// How many of `len` elements one call reduces rightly. `blocks` is how many blocks share a large
/// reduction, if the team can make one.
///
/// Each block takes an equal share, and may give each member an equal share of that. An even number
/// of 16-bit floats is taken in pairs, and those that are not aligned are skipped. An odd number
/// does not go by multicast.
pub(crate) fn reducible(
    data_type: DataType,
    addresses: u64,
    len: usize,
    n_pes: usize,
    blocks: Option<usize>,
) -> usize {
    let small = len.min(LARGE_REDUCTION / data_type.size() - 1);
    if !is_paired(data_type) {
        return if blocks.is_some() { len } else { small };
    }
    let whole_pairs = |len: usize, blocks| len - len % (2 * n_pes * blocks);
    let is_odd = !small.is_multiple_of(2);
    match blocks.map_or(0, |blocks| whole_pairs(len, blocks)) {
        _ if !is_aligned(addresses) => small - usize::from(!is_odd),
        large if large > small => large,
        _ if small < len => whole_pairs(small, 1),
        // Members get shares only of a length that they divide.
        _ if !is_odd && len.is_multiple_of(n_pes) && whole_pairs(len, 1) < len => len - 1,
        _ => len,
    }
}

/// A reduce-scatter has the same pairs, and sums 32- and 64-bit integers as if they were floats.
pub(crate) fn can_reduce_scatter(data_type: DataType, src: u64, dst: u64, bytes: usize) -> bool {
    match data_type {
        _ if bytes >= LARGE => false,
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
