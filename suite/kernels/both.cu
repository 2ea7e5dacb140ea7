// Kernels for both libraries at once.

#include <nccl_device.h>
#include <nvshmem.h>

// Puts the first element of the previous rank's window into the next PE's inbox.
__global__ void relay(ncclDevComm comm, ncclWindow_t window, unsigned *inbox, nvshmem_team_t team) {
    const ncclCoopCta block;
    ncclLsaBarrierSession<ncclCoopCta> barrier(block, comm, ncclTeamTagLsa(), 0);
    barrier.sync(block, cuda::memory_order_acq_rel);
    const int me = nvshmem_team_my_pe(team), n = nvshmem_team_n_pes(team);
    const auto theirs = static_cast<unsigned *>(ncclGetPeerPointer(window, 0, (me + n - 1) % n));
    nvshmem_uint_p(inbox, *theirs, (me + 1) % n);
    barrier.sync(block, cuda::memory_order_acq_rel);
}
