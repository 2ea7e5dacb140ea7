// Sums a window over ranks that can load and store each other's memory, with NCCL's device API.

#include <nccl_device.h>

// Each rank sums one share of the `len` elements, and stores it on all ranks. So all get the same
// bits. Launch the same grid on every rank, with an LSA barrier for each block.
template <typename T>
__global__ void all_reduce(ncclDevComm comm, ncclWindow_t window, size_t len) {
    const ncclCoopCta block;
    const ncclTeam team = ncclTeamLsa(comm);
    const auto of = [&](int rank) { return static_cast<T *>(ncclGetLsaPointer(window, 0, rank)); };
    ncclLsaBarrierSession<ncclCoopCta> barrier(block, comm, ncclTeamTagLsa(), blockIdx.x);

    // After this, every rank has written its values.
    barrier.sync(block, cuda::memory_order_acq_rel);
    const size_t first = len * team.rank / team.nRanks, end = len * (team.rank + 1) / team.nRanks;
    const size_t threads = size_t{gridDim.x} * blockDim.x;
    for (size_t at = first + blockIdx.x * blockDim.x + threadIdx.x; at < end; at += threads) {
        T sum = 0;
        for (int rank = 0; rank < team.nRanks; rank++) sum += of(rank)[at];
        for (int rank = 0; rank < team.nRanks; rank++) of(rank)[at] = sum;
    }
    // No rank's kernel ends before all shares have arrived.
    barrier.sync(block, cuda::memory_order_acq_rel);
}

template __global__ void all_reduce<float>(ncclDevComm, ncclWindow_t, size_t);
template __global__ void all_reduce<unsigned>(ncclDevComm, ncclWindow_t, size_t);
