// A host launcher, as a C project has them. It is built twice, under two names.

#include <nvshmem.h>
#include <nvshmemx.h>

static __global__ void greet(int *inbox) {
    const int me = nvshmem_my_pe(), n = nvshmem_n_pes();
    nvshmem_int_p(inbox, 100 * n + me, (me + 1) % n);
}

// Tells the next PE how many PEs this one's device code sees, and as which of them.
extern "C" int LAUNCHER(int *inbox, cudaStream_t stream) {
    greet<<<1, 1, 0, stream>>>(inbox);
    nvshmemx_barrier_all_on_stream(stream);
    return cudaGetLastError();
}
